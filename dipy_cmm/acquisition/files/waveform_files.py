"""Files of gradient waveforms: Camino's, and the normalised shapes that scanners play."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.errors import InputError
from dipy_cmm._support.text import plain_signs, read_table, read_text
from dipy_cmm.acquisition.btensors import anisotropies, shortest_turns, symmetry_axes
from dipy_cmm.acquisition.files.columns import Column, Columns, Remarks
from dipy_cmm.acquisition.sampled import knot_table, waveform_table
from dipy_cmm.acquisition.table import MeasurementError, PGSETable
from dipy_cmm.acquisition.waveforms import moments

CAMINO_VERSION = "GRADIENT_WAVEFORM"
_DATA_LINE = re.compile(r'[\s"]*[-+]?\.?\d[-+\d.eE\s,;"]*')
_NUMBER = re.compile(r"[-+]?\.?\d[-+\d.eE]*")
_HALF = re.compile(r"(?<=[_\-. ])[ab]$", re.IGNORECASE)
# All that a sampled waveform settles of its measurement.
_FIELDS = ("bvals", "bvecs", "small_delta", "big_delta", "btens", "waveforms", "waveform_axes")


def is_camino_waveform(path: str | Path) -> bool:
    """Whether a file declares that it holds each measurement's sampled gradient."""
    return bool(re.search(rf"(?im)^\W*version\W*{CAMINO_VERSION}", read_text(path)))


def _data_lines(path: str | Path) -> dict[int, str]:
    """The lines below any titles, without comments."""
    lines: dict[int, str] = {}
    for number, line in enumerate(plain_signs(read_text(path)).split("\n"), 1):
        line = line.partition("#")[0]
        if line.strip(' \t,;"') and not line.startswith("```") and (lines or _starts_data(line)):
            lines[number] = line
    return lines


def _starts_data(line: str) -> bool:
    """A damaged first row must be refused later, not be taken for a title."""
    words = re.findall(r'[^\s,;"]+', line[:1000])
    count = sum(bool(_NUMBER.fullmatch(word)) for word in words)
    return bool(_DATA_LINE.fullmatch(line)) or count >= max(4, len(words) - 2)


def _number_lines(path: str | Path) -> dict[int, NDArray]:
    """The lines that hold numbers alone, which need not be equally many. Titles may come first."""
    rows: dict[int, NDArray] = {}
    for number, line in _data_lines(path).items():
        # Beside another separator, a comma within a number is its decimal point.
        is_decimal = "." not in line and re.search(r"\d[\s;]+[-+\d]", line)
        cells = re.sub(r'[,;"]', " ", line.replace(",", ".") if is_decimal else line).split()
        try:
            rows[number] = np.asarray_chkfinite(cells, dtype=float)
        except ValueError:
            raise InputError(f"{path}, line {number}: expected only numbers.") from None
    if not rows:
        raise InputError(f"{path} holds no rows of numbers.")
    return rows


def _camino_table(path: str | Path) -> tuple[PGSETable, NDArray]:
    rows = _number_lines(path)
    for number, row in rows.items():
        if len(row) != 2 + 3 * row[0]:
            raise InputError(
                f"{path}, line {number}: found {len(row)} values, but a waveform has K, the time "
                f"step and three values for each of its K = {row[0]:g} samples."
            )
    lines = np.array(list(rows))
    try:
        samples = [row[2:].reshape(-1, 3) for row in rows.values()]
        return waveform_table(samples, [row[1] for row in rows.values()]), lines
    except MeasurementError as error:
        raise InputError(f"{path}, line {lines[error.row]}: {error.fault}.") from None


def read_camino_waveforms(path: str | Path) -> Columns:
    """Rows of K, the time step in s, and K samples of the effective gradient in T/m."""
    gtab, lines = _camino_table(path)
    units = {"bvals": "s/mm2", "small_delta": "s", "big_delta": "s"}
    return {
        name: Column(values, str(path), lines, units.get(name))
        for name in _FIELDS
        if (values := getattr(gtab, name)) is not None
    }


def with_waveforms(
    gtab: PGSETable, paths: Sequence[Path], rows: NDArray, shaped: NDArray, remarks: Remarks
) -> PGSETable:
    """Give a table the waveforms in some files. `rows` are its places among their measurements.

    A file of one normalised shape serves each measurement that has the same b-tensor shape, or
    all of them if none is stated. Linear ones that are not `shaped` keep their pulses.
    """
    remarks.files += paths
    path = paths[0]
    if len(paths) == 1 and is_camino_waveform(path):
        sampled = _camino_table(path)[0]
        if len(sampled) <= rows.max() or not np.allclose(
            sampled.bvals[rows], gtab.bvals, rtol=0.1, atol=50
        ):
            raise InputError(f"The waveforms in {path} do not give the table's b-values.")
        sampled = sampled[rows]
        return gtab.replace(**{name: getattr(sampled, name) for name in _FIELDS})
    if not gtab.has_timing:
        raise InputError(
            f"{path} holds a shape but no times. Give the length of the waveform's first half as "
            "--small_delta, and the time from its start to the second half's as --big_delta."
        )
    fields = {name: np.array(gtab.filled(name)) for name in _FIELDS}
    weighted = ~gtab.reference_mask & (gtab.bvals > 0) & (shaped | ~gtab.is_linear)
    served = np.zeros(len(gtab), dtype=bool)
    # A user may name both halves of a waveform.
    for files in dict.fromkeys(map(_pair, paths)):
        remarks.files += files
        own = _lay_shape(files, gtab, weighted, fields)
        if weighted.any() and not own.any():
            raise InputError(
                f"No measurement has the b-tensor shape that {files[0]} gives. For linear "
                "encoding, give a file with one column, or with zeros in the other two."
            )
        if (own & served).any():
            raise InputError(
                f"{files[0]} and another waveform both suit measurement "
                f"{rows[np.argmax(own & served)] + 1}. Give one for each image, or one for each "
                "shape of b-tensor that the table states."
            )
        served |= own
        remarks.note(f"Took the waveform of {own.sum()} measurements from {files[0]}.")
    fields["unknown_shape"] = weighted & ~fields["waveforms"].astype(bool)
    is_turning = any(waveform.turns for waveform in fields["waveforms"] if waveform)
    return gtab.replace(**fields | ({} if is_turning else {"btens": gtab.btens}))


def _lay_shape(
    files: tuple[Path, ...], gtab: PGSETable, weighted: NDArray, fields: dict[str, NDArray]
) -> NDArray[np.bool_]:
    """Put a normalised shape into `fields` for the measurements that it suits, and return those."""
    halves, served = _halves(files), np.zeros(len(gtab), dtype=bool)
    timings = np.column_stack([gtab.small_delta, gtab.big_delta])
    for timing in np.unique(timings[weighted], axis=0):
        try:
            shape = knot_table([_knots(halves, *timing)])
        except MeasurementError as error:
            raise InputError(f"{files[0]}: {error.fault}.") from None
        chosen = weighted & (timings == timing).all(axis=1)
        if not gtab.is_linear.all():
            chosen &= abs(anisotropies(gtab.btens) - anisotropies(shape.filled("btens"))) < 0.15
        turns = _orientations(shape, gtab, chosen)
        fields["waveforms"][chosen] = shape.waveforms[0]
        fields["waveform_axes"][chosen] = turns @ shape.filled("waveform_axes")
        if shape.btens is not None:
            scales = gtab.bvals[chosen, None, None] / shape.bvals
            fields["btens"][chosen] = scales * turns @ shape.btens @ turns.mT
        served |= chosen
    return served


def _pair(path: Path) -> tuple[Path, ...]:
    """One file or, where its name ends in A or B, it and its partner."""
    if letter := _HALF.search(path.stem):
        letters = "AB" if letter[0].isupper() else "ab"
        pair = tuple(path.with_stem(path.stem[:-1] + other) for other in letters)
        if all(file.is_file() for file in pair):
            return pair
    return (path,)


def _halves(paths: tuple[Path, ...]) -> list[NDArray]:
    """The points of each file, on one scale."""
    halves = []
    for file in paths:
        points = _points(file)
        if len(points) < 3 or {len(point) for point in points} not in ({1}, {3}):
            raise InputError(
                f"{file} is no waveform, which has a row of x, y and z for each point."
            )
        halves.append(np.pad(points, ((0, 0), (0, 3 - len(points[0])))))
    if not any(half.any() for half in halves):
        raise InputError(f"The waveform in {paths[0]} is zero throughout.")
    return [0.1 * half / max(abs(other).max() for other in halves) for half in halves]


def _points(path: Path) -> list[NDArray]:
    """A shape's rows, in the order x, y, z if a header names those."""
    first, *rest = [*_data_lines(path).values()] or [""]
    if re.fullmatch(rf'[\s"]*{len(rest)}(\.0*)?[\s,;"]*', first):  # it counts the points
        return list(_number_lines(path).values())[1:]
    table = read_table(path)
    axes = [c for axis in "xyz" if (c := table.column(axis, f"g{axis}")) is not None]
    # Remarks may be left out, but not further numbers, which could be uneven times.
    has_more = any(_NUMBER.fullmatch(c) for i, c in enumerate(table.cells[0]) if i not in axes)
    return list(table.numbers(axes if len(axes) == 3 and not has_more else None))


def _knots(halves: list[NDArray], small_delta: float, big_delta: float) -> tuple[NDArray, NDArray]:
    """The effective gradient of two halves, of one that is repeated, or of a whole waveform."""

    def left_over(times: NDArray, levels: NDArray) -> float:
        q = np.linalg.norm(moments(times, levels), axis=1)
        return q[-1] / q.max() if q.any() else np.inf

    whole = np.linspace(0, big_delta + small_delta, len(halves[0]))
    if len(halves) == 1 and left_over(whole, halves[0]) < 0.05:
        return whole, halves[0]
    # Both halves lie on one raster, and each starts and ends with a jump from and to zero.
    step = small_delta / (len(halves[0]) - 1)
    first, second = (np.pad(half, ((1, 1), (0, 0))) for half in (halves[0], halves[-1]))
    own = [np.pad(np.arange(len(half) - 2) * step, 1, "edge") for half in (first, second)]
    times = np.maximum.accumulate(np.r_[own[0], big_delta + own[1]])
    # The refocusing pulse reverses the second half, unless the file has done so already.
    reversed_, as_written = (np.r_[first, sign * second] for sign in (-1, 1))
    is_effective = left_over(times, as_written) < 0.05 < left_over(times, reversed_)
    return times, as_written if is_effective else reversed_


def _orientations(shape: PGSETable, gtab: PGSETable, rows: NDArray) -> NDArray:
    """Rotations that take a waveform's x axis to each direction, or its b-tensor to each given."""
    source, targets = np.array([[1.0, 0, 0]]), gtab.bvecs[rows]
    if shape.btens is not None and not gtab.is_linear.all() and anisotropies(shape.btens) < -0.1:
        source, targets = symmetry_axes(shape.btens), symmetry_axes(gtab.btens[rows])
    return shortest_turns(np.broadcast_to(source, targets.shape), targets)
