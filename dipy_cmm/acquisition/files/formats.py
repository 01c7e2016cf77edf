"""Text formats: Camino, MDT, MRtrix, FSL and plain tables."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.errors import InputError
from dipy_cmm._support.text import TextTable, check_text_file, read_table, read_text
from dipy_cmm.acquisition.files.columns import (
    TIMES,
    Column,
    Columns,
    Remarks,
)
from dipy_cmm.acquisition.files.conventions import FRAMES
from dipy_cmm.acquisition.files.headers import column_name, named_columns
from dipy_cmm.acquisition.files.sequence_names import declare_rows, with_blanks_as_zero
from dipy_cmm.acquisition.files.sequences import gather_tensors
from dipy_cmm.acquisition.files.waveform_files import is_camino_waveform, read_camino_waveforms

# Camino's formats have no column for these, so `write_scheme` keeps them in comments.
COMMENTED = {"averages": None, "echo_time": "s", "mixing_time": "s"}
FRAME_COMMENT = "# bvec_frame:"

_STEJSKAL_TANNER = ["x", "y", "z", "strength", "big_delta", "small_delta", "echo_time"]
_B_VECTOR = ["x", "y", "z", "bvals"]
_CAMINO_VERSIONS = {
    "stejskaltanner": _STEJSKAL_TANNER,
    "1": _STEJSKAL_TANNER,
    "bvector": _B_VECTOR,
    "2": _B_VECTOR,
}
_VERSION = re.compile(r'^[ \t"]*version[ \t]*:[ \t,;"]*(\w+)', re.IGNORECASE | re.MULTILINE)
_SI_UNITS = {"strength": "T/m", **dict.fromkeys(TIMES, "s")}


def read_values(path: str | Path) -> Column:
    """Read one row or one column of numbers."""
    return _values(read_table(path))


def read_quantity(name: str, path: str | Path) -> Column:
    """Read a file that holds one quantity. A waveform's waits for the timing that it needs."""
    if name == "waveform":
        check_text_file(path)
        return Column(np.zeros(1), str(path), files=(Path(path),))
    if name != "btens":
        return read_values(path)
    table = read_table(path)
    if table.shape[1] != 9:
        raise InputError(f"{path} has {_size(table)}, but b-matrices need nine values a row.")
    return Column(table.numbers().reshape(-1, 3, 3), str(path), np.array(table.lines))


def read_vectors(path: str | Path) -> Column:
    """Read a bvec file, of three rows or three columns."""
    table = read_table(path)
    values = table.numbers(allow_nan=True)  # some converters write NaN for b=0
    has_xyz_header = [column_name(cell)[0] for cell in (table.headers or [[]])[-1]] == [
        "x",
        "y",
        "z",
    ]
    # Three by three is FSL's layout, unless only the rows are unit vectors.
    by_rows = values.shape[1] == 3 and (
        len(values) != 3 or has_xyz_header or (_are_unit(values) and not _are_unit(values.T))
    )
    if by_rows:
        return Column(values, str(path), np.array(table.lines), usual_unit="fsl")
    if len(values) != 3:
        raise InputError(
            f"{path} has {_size(table)}, but directions need three rows or three columns."
        )
    return Column(values.T, str(path), usual_unit="fsl")


def read_columns(path: str | Path, remarks: Remarks) -> Columns:
    """Read a scheme, a protocol, a gradient table or a bval file, told apart by content."""
    if is_camino_waveform(path):
        comments = re.findall(r'(?m)^"?#.*', read_text(path))
        return _with_comments(read_camino_waveforms(path), comments, path)
    layout = _camino_layout(path)
    table = read_table(path).with_units_in_header()
    if layout is None and _lies_in_rows(table):
        table = table.transposed()
        remarks.note(f"Read {path} with one row for each quantity.")
    named, ignored = named_columns(table)
    if layout is None and not named and 1 in table.shape and not _is_one_measurement(table):
        return {"bvals": _b_values(table)}
    if named and named.keys() >= set(layout or ()):
        columns = _columns(with_blanks_as_zero(table, named), named)
        read = declare_rows(table, columns, {index for index, _ in named.values()}, remarks)
        labels = {repr(header[index][:40]) for header in table.headers for index in read}
        ignored = [label for label in ignored if label not in labels]
        ignored += [f"{label[:40]!r} (empty)" for label in table.empty_columns]
        if ignored:
            remarks.note(f"Ignored these columns of {path}: {', '.join(ignored)}.")
    elif layout is None:
        columns = _unnamed_columns(table)
    elif table.shape[1] == len(layout):
        columns = _columns(table, {name: (index, None) for index, name in enumerate(layout)})
    else:
        raise InputError(
            f"{table.where(0)}: found {table.shape[1]} values, but this version of Camino "
            f"scheme has {len(layout)} a row."
        )
    is_mdt = Path(path).suffix.lower() == ".prtcl"
    if layout or is_mdt:
        usual = _SI_UNITS | ({"bvals": "s/m2"} if is_mdt else {})
        columns = {name: replace(c, usual_unit=usual.get(name)) for name, c in columns.items()}
    elif set(columns) == {"bvals", "bvecs"} and _is_mrtrix(table, columns):
        columns["bvecs"] = replace(columns["bvecs"], usual_unit="scanner")
    return _with_comments(columns, table.preamble, path)


def _lies_in_rows(table: TextTable) -> bool:
    """Whether each row is a quantity: by the rows' labels or, failing those, by their values."""
    height, width = table.shape
    labels = [column_name(row[0])[0] for row in table.cells[:12]]
    if height <= 12 and {"bvals", "strength"} & set(labels) and width > 1:
        return True
    if not 3 <= height <= 7 or height == 5 or width < 4 or named_columns(table)[0]:
        return False
    values = np.nan_to_num(table.numbers(allow_nan=True))
    if _is_timed_b(values.T):
        return True
    has_vectors = [_are_unit(v[:, :3]) or _are_unit(v[:, 1:4]) for v in (values, values.T)]
    return height > 3 and (width > 7 or (has_vectors[1] and not has_vectors[0]))


def _is_timed_b(values: NDArray) -> bool:
    """Whether the columns are b, δ, Δ and perhaps TE: past b, none is 0 where b is not."""
    if values.shape[1] not in (3, 4) or (values < 0).any() or not values[:, 0].any():
        return False
    times = values[values[:, 0] > 0, 1:]
    in_order = (times[:, 0] < times[:, 1]).all() or (times[:, 0] > times[:, 1]).all()
    is_direction = values[:, :3].max() <= 1
    return bool(times.all() and in_order and not is_direction and not _are_unit(values[:, -3:]))


def _size(table: TextTable) -> str:
    return "{} rows of {} values".format(*table.shape)


def _comma_hint(table: TextTable) -> str:
    may_be_decimal = table.separator == "," and table.shape[1] == 2
    return " If its commas are decimal, write points." if may_be_decimal else ""


def _values(table: TextTable) -> Column:
    if 1 not in table.shape:
        raise InputError(
            f"{table.path} has {_size(table)}, not one row or one column.{_comma_hint(table)}"
        )
    values = table.numbers().ravel()
    return Column(values, str(table.path), np.broadcast_to(table.lines, len(values)))


def _b_values(table: TextTable) -> Column:
    column = _values(table)
    # The diffusion time, the number of measurements, and then three numbers for each.
    if len(column) > 4 and 0 < column.values[0] < 1 and len(column) == 2 + 3 * column.values[1]:
        raise InputError(
            f"{table.path} has Camino's old headerless layout, which holds no pulse timing. "
            "Write it as a 'VERSION: STEJSKALTANNER' scheme, or as bval and bvec files."
        )
    return column


def _camino_layout(path: str | Path) -> list[str] | None:
    text = read_text(path)
    found = _VERSION.search(text)
    if not found:
        return None
    version = found[1].lower()
    line = text.count("\n", 0, found.start()) + 1
    where = f"{path}, line {line}"
    if version == "3":
        raise InputError(
            f"{where} declares a twice-refocused sequence, whose layout is not read. Write it as a "
            "GRADIENT_WAVEFORM scheme or, for Gaussian models, as bval and bvec files."
        )
    if version not in _CAMINO_VERSIONS:
        raise InputError(
            f"{where}: unknown scheme version {found[1]!r}. STEJSKALTANNER, BVECTOR and "
            "GRADIENT_WAVEFORM are read."
        )
    return _CAMINO_VERSIONS[version]


def _columns(table: TextTable, named: dict[str, tuple[int, str | None]]) -> Columns:
    source, lines = str(table.path), np.array(table.lines)
    # Read together, the columns show whether the file's commas are decimal.
    values = table.numbers([index for index, _ in named.values()], allow_nan=True)
    by_name = dict(zip(named, values.T, strict=True))
    columns = {
        name: Column(by_name[name], source, lines, unit)
        for name, (_, unit) in named.items()
        if name not in ("x", "y", "z")
    }
    for name, column in columns.items():
        if np.isnan(column.values).any():
            table.numbers([named[name][0]])  # raises, and names the line
    if "x" in named:
        vectors = np.column_stack([by_name[axis] for axis in "xyz"])
        columns["bvecs"] = Column(vectors, source, lines)
    gather_tensors(columns)
    return columns


def _are_unit(vectors: NDArray) -> bool:
    norms = np.linalg.norm(np.nan_to_num(vectors), axis=1)
    return bool(((norms == 0) | (abs(norms - 1) <= 0.02)).all())


def _is_one_measurement(table: TextTable) -> bool:
    """Tell an MRtrix table of one row from a bval file of four values."""
    return table.shape == (1, 4) and table.path.suffix.lower() == ".b"


def _unnamed_columns(table: TextTable) -> Columns:
    width = table.shape[1]
    if width in (3, 4) and _is_timed_b(values := np.nan_to_num(table.numbers(allow_nan=True))):
        times = ["small_delta", "big_delta"][
            :: 1 if values[:, 1].max() < values[:, 2].max() else -1
        ]
        layout = ["bvals", *times, "echo_time"][:width]
    elif width == 4:
        values = abs(np.nan_to_num(table.numbers(allow_nan=True)))
        b_first = _are_unit(values[:, 1:]) and not _are_unit(values[:, :3])
        layout = ["bvals", "x", "y", "z"] if b_first else _B_VECTOR
    elif width in (6, 7) and table.shape[0] != 3:
        says_strength = any("|G|" in line for line in table.preamble)
        layout = _STEJSKAL_TANNER[:width]
        layout[3] = "strength" if says_strength else "weighting"
    else:
        hint = " If it holds directions, give the bval file too." if 3 in table.shape else ""
        hint += _comma_hint(table)
        raise InputError(
            f"{table.path} has {_size(table)}, and no header that names b or G. Expected "
            f"b-values alone, 'x y z b', or 'b δ Δ' or 'x y z b Δ δ' with or without TE.{hint}"
        )
    return _columns(table, {name: (index, None) for index, name in enumerate(layout)})


def _is_mrtrix(table: TextTable, columns: Columns) -> bool:
    """Not DIPY's `b x y z`, and not in s/m², as a Camino scheme without its version is."""
    first = table.numbers([0], allow_nan=True)[:, 0]
    b_first = not table.headers and np.array_equal(first, columns["bvals"].values)
    return not b_first and columns["bvals"].peak < 1e7


def _with_comments(columns: Columns, lines: list[str], path: str | Path) -> Columns:
    """Add the frame and the quantities that comments state, as `write_scheme` does."""
    text = "\n".join(lines)
    frame = re.search(rf"bvec_frame:[\s,;\"]*({'|'.join(FRAMES)})\b", text, re.IGNORECASE)
    if frame and "bvecs" in columns:
        columns["bvecs"] = replace(columns["bvecs"], unit=frame[1].lower())
    for name, unit in COMMENTED.items():
        found = re.search(rf'(?im)^"?# {name}:([-+\d.e \t,;"]+)$', text)
        if found and name not in columns:
            values = re.findall(r"\d+(?:\.\d*)?(?:e[-+]?\d+)?", found[1])
            columns[name] = Column(np.array(values, dtype=float), str(path), usual_unit=unit)
    return columns
