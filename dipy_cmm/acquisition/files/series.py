"""Sort a user's files and options into series, and join their tables."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.errors import InputError
from dipy_cmm._support.file_names import is_image
from dipy_cmm._support.images import ImageFile
from dipy_cmm.acquisition.files.columns import SYMBOLS, Columns, Remarks
from dipy_cmm.acquisition.files.companions import beside_image, tables_beside
from dipy_cmm.acquisition.files.sidecars import is_sidecar, read_sidecar
from dipy_cmm.acquisition.files.sources import Sources, count_measurements, given_column
from dipy_cmm.acquisition.files.units import inferred_b_unit
from dipy_cmm.acquisition.table import REFERENCE_B, PGSETable, join_tables

Part = tuple[Path, list[Path]]  # an image, and its acquisition files


def split_files(files: Sequence[Path]) -> tuple[list[Part], Path | None]:
    """Group one subject's files into images with their acquisitions, and a mask."""
    if not files or not is_image(files[0]):
        first = files[0] if files else "missing"
        raise InputError(f"The first file must be a NIfTI image, but it is {first}.")
    parts: list[Part] = []
    for file in files:
        if not file.exists():
            raise InputError(f"{file} does not exist.")
        if is_image(file):
            parts.append((file, []))
        else:
            parts[-1][1].append(file)
    last, its_files = parts[-1]
    # A table that a mask merely inherits would not suit its one volume.
    is_mask = len(parts) > 1 and not its_files and not _has_own_table(last)
    mask = parts.pop()[0] if is_mask else None
    bare = [not named for _, named in parts]
    for image, named in parts:
        if not any(map(_holds_b, named)):
            named[:0] = _named_like(image, required=not named, alone=len(parts) == 1)
    if len(parts) > 1:
        _refuse_subjects([image for image, _ in parts], bare, [named for _, named in parts])
    return parts, mask


def _has_own_table(image: Path) -> bool:
    tables = tables_beside(image)
    return bool(tables) and (
        math.prod(ImageFile(image).shape[3:]) > 1 or image.name.startswith(f"{tables[0].stem}.")
    )


def _holds_b(file: Path) -> bool:
    return "bvals" in read_sidecar(file) if is_sidecar(file) else "bvec" not in file.suffix.lower()


def _named_like(image: Path, *, required: bool, alone: bool) -> list[Path]:
    tables = tables_beside(image)
    if not tables and required:
        raise InputError(
            f"No acquisition is given for {image}, and none of its name lies beside it. After it, "
            "name a Camino scheme, an MDT, MRtrix or text table, or bval and bvec files."
            + ("" if alone else " A mask comes last, and a pattern for subjects needs quotes.")
        )
    is_bval = required and tables[0].suffix.lower().startswith(".bval")
    return tables[:1] + (beside_image(image, [".bvec", ".bvecs"])[:1] if is_bval else [])


def _refuse_subjects(images: list[Path], bare: list[bool], files: list[list[Path]]) -> None:
    """A pattern that lost its quotes lists subjects as if they were series."""
    subjects = [set(re.findall(r"(?<![a-z\d])sub-([a-z\d]+)", i.name.lower())) for i in images]
    if all(subjects) and not set.intersection(*subjects):
        raise separate_subjects(images, "are named for different subjects")
    if any(bare) and not all(bare) and len({file for own in files for file in own}) < len(images):
        raise separate_subjects(images, "share one acquisition")


def separate_subjects(images: Sequence[Path], reason: str) -> InputError:
    """The refusal to join images that may come from several subjects."""
    return InputError(
        f"{images[0]} and {images[1]} {reason}, and look like separate subjects. Fit those with "
        "patterns in quotes. To join repeats of one scan, put them in one folder, and follow each "
        "with its acquisition."
    )


def options_by_part(given: Mapping[str, Sequence[Any]], parts: Sequence[Part]) -> list[Columns]:
    """Share out values that are given for all images, for each image or for each volume."""
    by_part: list[Columns] = [{} for _ in parts]
    counts = [count_measurements(files) for _, files in parts] if given and len(parts) > 1 else []
    for name, values in given.items():
        if len(values) == len(parts):
            columns = [None if _is_none(value) else given_column(name, value) for value in values]
        else:
            whole = given_column(name, values[0] if len(values) == 1 else values)
            if counts and len(whole) in (sum(counts), len(parts)):
                sizes = counts if len(whole) == sum(counts) else [1] * len(parts)
                stops = np.cumsum(sizes)
                columns = [
                    whole.part(slice(a, b)) for a, b in zip(stops - sizes, stops, strict=True)
                ]
            else:
                columns = [whole] * len(parts)
        for options, column in zip(by_part, columns, strict=True):
            if column is not None:
                options[name] = column
    return by_part


def _is_none(value: Any) -> bool:
    """Whether an option passes over one image, and leaves it to that image's own files."""
    return value is None or (isinstance(value, str) and value.lower() == "none")


def grid_and_count(image: ImageFile, rows: int) -> tuple[tuple[int, ...], int]:
    """The (X, Y, Z) and the number of volumes of an image whose table has `rows`."""
    shape = image.shape
    if len(shape) == 3 and shape[2] == rows > 1:  # a single slice, stored without its axis
        return (*shape[:2], 1), rows
    if sum(length > 1 for length in shape[3:]) > 1:
        raise InputError(f"{image.path} has shape {shape}, but its volumes must lie on one axis.")
    return shape[:3], math.prod(shape[3:])


def settle_b_units(series: list[Sources], levels: list[NDArray | None], remarks: Remarks) -> None:
    """Where a series' b-values are too low to show their unit, its signals or the others do."""
    unstated = [one for one in series if "bvals" in one.columns and not one.columns["bvals"].unit]
    top = max((one.columns["bvals"] for one in unstated), key=lambda c: c.peak, default=None)
    common = None if top is None else inferred_b_unit(top, {})
    for one, level in zip(series, levels, strict=True):
        if not any(one is other for other in unstated):
            continue
        column = one.columns["bvals"]
        own, unit = inferred_b_unit(column, {}), None
        if own == common is not None or column.peak <= 0.01:
            continue
        if common == "s/m2" and column.peak > 1e5:
            unit, reason = common, "like the other series"
        elif column.peak < 100 and (fall := _fall(column.values, level)) is not None:
            # Tissue keeps over half its signal at 100 s/mm², and under 90% at 0.5 ms/µm².
            is_weak = fall > (0.9 if own else 0.5)
            unit, reason = "s/mm2" if is_weak else "ms/um2", "which its signals confirm"
        elif own is None and common:
            unit, reason = common, "like the other series"
        elif own == "ms/um2" and top is not None and common:
            raise InputError(
                f"{column.source} has b up to {column.peak:g}, but another image has "
                f"{top.peak:g}. Write both in one unit. A reference image's b may be written as 0."
            )
        if unit:
            one.columns["bvals"] = replace(column, unit=unit)
            remarks.note(f"Read the b-values of {column.source} in {unit}, {reason}.")


def _fall(bvals: NDArray, levels: NDArray | None) -> float | None:
    """The signal at the highest b over that at the lowest, if those are far enough apart."""
    if levels is None or bvals.min() > bvals.max() / 2:
        return None
    lowest, highest = (np.median(levels[bvals == b]) for b in (bvals.min(), bvals.max()))
    return float(highest / lowest) if lowest > 0 else None


def join(tables: list[PGSETable], images: list[Path], bare: bool) -> PGSETable:
    """One table for all series. `bare` says that no acquisition was named for them."""
    if len(tables) == 1:
        return tables[0]
    apart = len({image.absolute().parent for image in images}) == len(images)
    runs = {re.sub(r"run-?\d+", "", image.name) for image in images}
    is_suspect = apart or (bare and len(runs) > 1)
    if is_suspect and all(_same_protocol(tables[0], table) for table in tables[1:]):
        raise separate_subjects(images, "have the same acquisition")
    if any(table.has_timing for table in tables):  # unweighted volumes need none
        tables = [
            table.replace(small_delta=0, big_delta=0)
            if not table.has_timing and table.bvals.max() <= REFERENCE_B
            else table
            for table in tables
        ]
    for name in ("small_delta", "echo_time"):
        lacking = [i for i, t in zip(images, tables, strict=True) if getattr(t, name) is None]
        if 0 < len(lacking) < len(tables):
            raise InputError(
                f"{SYMBOLS[name]} is known for some images, but not for {lacking[0]}. "
                f"Give --{name} with one value for each image."
            )
    return join_tables(tables)


def _same_protocol(first: PGSETable, second: PGSETable) -> bool:
    """Motion correction turns each subject's directions a little."""
    ours, theirs = first.to_dict(), second.to_dict()
    if len(first) != len(second) or ours.keys() != theirs.keys():
        return False
    names = ours.keys() - {"bvals", "bvecs", "btens", "waveform_axes"}
    return (
        all(np.array_equal(ours[name], theirs[name]) for name in names)
        and np.allclose(first.bvals, second.bvals, rtol=0.02, atol=5)
        and np.allclose(first.bvecs, second.bvecs, atol=0.15)
    )
