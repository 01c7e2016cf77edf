"""Find the image files of serial sections, put them in order, and read them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.errors import InputError, import_extra
from dipy_cmm._support.text import natural_key, read_table

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".svs", ".ndpi")
SUFFIXES = (".png", ".jpg", ".jpeg", *TIFF_SUFFIXES)
MAX_PIXELS = 80_000_000
MAX_PLANES = 10_000
_DEFAULT_SIDE = 4096  # of the pyramid level that is read if none is named
_NUMBERS_ADVICE = (
    "Give --numbers order if the files are consecutive sections in natural order, "
    "or --numbers with a table of file and number."
)

Paths = str | Path | Sequence[str | Path]


def list_sections(sources: Paths) -> list[Path]:
    """The images among files, folders and patterns, in natural order: 2 comes before 10."""
    files: list[Path] = []
    for source in map(Path, [sources] if isinstance(sources, str | Path) else sources):
        if source.is_file():
            files.append(source)
            continue
        found = source.iterdir() if source.is_dir() else source.parent.glob(source.name)
        images = [f for f in found if f.suffix.lower() in SUFFIXES and not f.name.startswith(".")]
        if not images:
            fault = "holds no PNG, JPEG or TIFF image" if source.is_dir() else "does not exist"
            raise InputError(f"{source} {fault}.")
        files += images
    return sorted({file.absolute() for file in files}, key=lambda file: (_pieces(file), file))


def _pieces(file: Path) -> list[Any]:
    """Text and numbers in turn."""
    return natural_key(file.with_suffix(""))


def number_sections(files: Sequence[Path], numbers: str | Path = "names") -> dict[int, Path]:
    """Give each file its plane in the stack, from 0. Planes that are left out are missing sections.

    Parameters
    ----------
    files : sequence of Path
        In natural order.
    numbers : "names", "order" or path
        With "names", the first number that differs among all the names is the section's, and the
        smallest step in it is one plane. Without such a number, or with "order", the files are
        consecutive. A table has the columns ``file`` and ``number``, and a step of 1 is one plane.
    """
    rule = str(numbers).lower()
    if rule in ("names", "order"):
        given = _numbers_in_names(files) if rule == "names" else None
        planes = list(range(len(files))) if given is None else _regular_planes(given)
    else:
        planes = _numbers_in_table(files, numbers)
    first = min(planes)
    if max(planes) - first >= MAX_PLANES:
        raise InputError(f"A stack may have {MAX_PLANES:,} planes, missing sections included.")
    return dict(sorted(zip((plane - first for plane in planes), files, strict=True)))


def _numbers_in_names(files: Sequence[Path]) -> list[int] | None:
    """Slide or batch numbers may come before the section's, and need not rise with it."""
    pieces = [_pieces(file) for file in files]
    for index in range(1, min(map(len, pieces)), 2):
        given = [each[index] for each in pieces]
        if len(set(given)) == len(files):
            return given
    return None


def _regular_planes(given: list[int]) -> list[int]:
    ordered = sorted(given)
    gaps = np.diff(np.array(ordered, dtype=object))
    step = min(gaps, default=1)
    if any(gaps % step) or ordered[-1] - ordered[0] >= 3 * step * len(given):
        listed = ", ".join(map(str, ordered[:8])) + (", …" if len(given) > 8 else "")
        raise InputError(
            f"The numbers in the file names ({listed}) are too uneven to tell which sections "
            f"are missing. {_NUMBERS_ADVICE}"
        )
    return [(number - ordered[0]) // step for number in given]


def _numbers_in_table(files: Sequence[Path], path: str | Path) -> list[int]:
    table = read_table(path)
    names, numbers = table.column("file"), table.column("number")
    if names is None or numbers is None:
        raise InputError(f"{path} needs the columns 'file' and 'number'.")
    planes: dict[int, int] = {}
    for row, number in enumerate(table.numbers([numbers])[:, 0]):
        index = find_file(files, table.cells[row][names], table.where(row))
        if number % 1 or number in planes.values() or index in planes:
            raise InputError(f"{table.where(row)}: each file needs one whole number of its own.")
        planes[index] = int(number)
    for index, file in enumerate(files):
        if index not in planes:
            raise InputError(f"{path} gives no number for {file.name}.")
    return [planes[index] for index in range(len(files))]


def find_file(files: Sequence[Path], name: str, where: str) -> int:
    """Which file a table means by `name`, with or without its suffix and in any letter case."""
    wanted = name.casefold()
    found = [i for i, f in enumerate(files) if wanted in (f.name.casefold(), f.stem.casefold())]
    if len(found) != 1:
        raise InputError(f"{where}: {len(found) or 'no'} sections are named {name!r}.")
    return found[0]


def check_section(path: str | Path, level: int | None = None) -> float:
    """Check a file's header, and return the scale that `read_section` would."""
    with _opened(Path(path), level) as (_, scale):
        return scale


def read_section(path: str | Path, level: int | None = None) -> tuple[NDArray, float]:
    """Read a PNG, JPEG or TIFF image, or just one level of a pyramid.

    Parameters
    ----------
    path : path
    level : int, optional
        0 is full resolution. By default, the finest with no side over 4,096 pixels.

    Returns
    -------
    image : array (rows, columns) or (rows, columns, channels)
    scale : float
        The width of its pixels, in those of full resolution.
    """
    with _opened(Path(path), level) as (decode, scale):
        return decode(), scale


@contextmanager
def _opened(path: Path, level: int | None) -> Iterator[tuple[Any, float]]:
    """Yield a function that decodes the image, and its scale."""
    pillow = import_extra("PIL.Image", "imaging")
    try:
        if path.suffix.lower() in TIFF_SUFFIXES:
            with import_extra("tifffile", "imaging").TiffFile(path) as tiff:
                levels = tiff.series[0].levels
                sizes = [(each.keyframe.imagewidth, each.keyframe.imagelength) for each in levels]
                chosen, scale = _choose_level(path, sizes, level)
                if set(levels[chosen].axes) - set("YXSC"):
                    raise InputError(f"{path} holds several images. Save one file a section.")
                yield lambda: _decode_tiff(levels[chosen]), scale
        else:
            with pillow.open(path, formats=["PNG", "JPEG"]) as image:
                _choose_level(path, [image.size], level)
                yield lambda: _decode_picture(image), 1
    except InputError:
        raise
    except pillow.DecompressionBombError:
        raise InputError(f"{path} has over {MAX_PIXELS:,} pixels, the limit.") from None
    except (OSError, ValueError, IndexError, RuntimeError, SyntaxError) as error:
        raise InputError(f"Cannot read {path} as a PNG, JPEG or TIFF image: {error}") from error


def _choose_level(path: Path, sizes: list[tuple[int, int]], level: int | None) -> tuple[int, float]:
    listed = ", ".join(f"{index} ({w}×{h})" for index, (w, h) in enumerate(sizes))
    if level is None:
        level = min(sum(max(size) > _DEFAULT_SIDE for size in sizes), len(sizes) - 1)
    if not 0 <= level < len(sizes):
        raise InputError(f"{path} has no level {level}. Its levels are: {listed}.")
    width, height = sizes[level]
    if width * height > MAX_PIXELS or min(width, height) < 16:
        raise InputError(
            f"Level {level} of {path} must have at least 16 pixels a side, and at most "
            f"{MAX_PIXELS:,} in all. Its levels are: {listed}."
        )
    scale = max(sizes[0]) / max(width, height)
    # A level's size is rounded, so that halving 1001 pixels gives 500 or 501.
    return level, round(scale) if abs(
        max(sizes[0]) / round(scale) - max(width, height)
    ) < 1 else scale


def _decode_tiff(series: Any) -> NDArray:
    values = series.asarray(maxworkers=1)
    values = np.moveaxis(values, [series.axes.index("Y"), series.axes.index("X")], [0, 1])
    if series.keyframe.photometric.name == "PALETTE":
        return (series.keyframe.colormap.T >> 8).astype(np.uint8)[values]
    if values.ndim > 2 and series.axes.strip("YX") != "S" and values.shape[2:] != (3,):
        # Fluorescence channels: none of them is transparency.
        return values.reshape(*values.shape[:2], -1).mean(axis=2, dtype=np.float32)
    return values


def _decode_picture(image: Any) -> NDArray:
    import_extra("PIL.ImageOps", "imaging").exif_transpose(image, in_place=True)
    if image.mode in ("P", "PA", "CMYK", "1"):
        image = image.convert("RGBA")
    return np.asarray(image)
