"""Build a table from a user's acquisition files and options."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from dipy.utils.logging import logger
from numpy.typing import ArrayLike, NDArray

from dipy_cmm._support.errors import InputError, choose
from dipy_cmm.acquisition.files.columns import SYMBOLS, TIMES, Column, Remarks, weighting
from dipy_cmm.acquisition.files.conventions import (
    FRAMES,
    frame_by_bvec,
    frames_differ,
    to_array_axes,
)
from dipy_cmm.acquisition.files.directions import (
    settle_directionless,
    settle_lengths,
    zero_b_of_zero_vectors,
)
from dipy_cmm.acquisition.files.scanner_record import (
    match_count,
    scanner_b,
    scanner_order,
    with_effective_weighting,
)
from dipy_cmm.acquisition.files.sequences import (
    lobe_fields,
    scanner_matrices,
    sequence_fields,
    shaped_rows,
    with_spherical_directions,
)
from dipy_cmm.acquisition.files.sources import Sources, gather_sources, given_column
from dipy_cmm.acquisition.files.units import b_values, times_in_seconds
from dipy_cmm.acquisition.files.waveform_files import with_waveforms
from dipy_cmm.acquisition.table import TIME_TOLERANCE, MeasurementError, PGSETable


@dataclass(frozen=True)
class Reading:
    """One series' table, and how it was read.

    Attributes
    ----------
    gtab : PGSETable
    rows : array of int
        The rows of the files that it holds.
    derived : array of int
        The rows left out for having a weighting but no direction.
    frame : {"fsl", "scanner", "array"} or None
        The frame in which the directions were read, if there are any.
    frame_basis : {"stated", "convention", "assumed"}
        Whether the user or the files gave that frame, the format prescribes it, or neither.
    """

    gtab: PGSETable
    rows: NDArray[np.intp]
    derived: NDArray[np.intp]
    frame: str | None
    frame_basis: str


def read_scheme(
    path: str | Path,
    bvecs: str | Path | None = None,
    *,
    affine: ArrayLike | None = None,
    small_delta: ArrayLike | Path | None = None,
    big_delta: ArrayLike | Path | None = None,
    echo_time: ArrayLike | Path | None = None,
    averages: ArrayLike | Path | None = None,
    rise_time: ArrayLike | Path | None = None,
    cycles: ArrayLike | Path | None = None,
    frequency: ArrayLike | Path | None = None,
    mixing_time: ArrayLike | Path | None = None,
    waveform: str | Path | Sequence[str | Path] | None = None,
    sidecar: str | Path | None = None,
    b_unit: str | None = None,
    time_unit: str | None = None,
    bvec_frame: str | None = None,
    bvec_lengths: str | None = None,
) -> PGSETable:
    """Read an acquisition. Whatever had to be inferred is reported through DIPY's logger.

    `read_scan` reads it together with its image, and can then check and settle much more.

    Parameters
    ----------
    path : path
        A Camino scheme, MDT protocol, MRtrix table, text table, bval file, Bruker ``method``
        or Agilent ``procpar``.
    bvecs : path, optional
        The bval file's directions. By default, the bvec file beside it, if there is one.
    affine : (4, 4) array_like, optional
        The image's, needed to turn FSL and MRtrix directions to the array axes.
        Without it, directions are left as they are written.
    small_delta, big_delta, echo_time, averages : float, (N,) array_like or path, optional
        These replace what the files say. Numbers are in s; a file may be in s or ms.
    rise_time, cycles, frequency, mixing_time : float, (N,) array_like or path, optional
        Likewise, as in `pgse_table`. A frequency in Hz stands for cycles over δ.
    waveform : path or sequence of path, optional
        A text file of the gradient's shape, or the first of two that end in A and B. δ is then
        the length of the first half, and Δ the time from its start to that of the second.
        A table with several shapes of b-tensor takes a file for each.
    sidecar : path, optional
        A BIDS sidecar, Bruker ``method`` or Agilent ``procpar`` that gives δ, Δ and TE.
        "ignore" leaves out the sidecars beside `path`.
    b_unit : {"s/mm2", "ms/um2", "s/m2", "T/m", "mT/m", "G/cm"}, optional
        Unit of the file's b-values or gradient strengths, if their size leaves it open.
    time_unit : {"s", "ms", "us"}, optional
        Likewise for the files' times.
    bvec_frame : {"fsl", "scanner", "array"}, optional
        The frame of the file's directions, if it is not its format's own.
    bvec_lengths : {"normalize", "scale", "ignore"}, optional
        What vectors that are not of length 1 mean, if the files leave it open: nothing, a b
        multiplied by their squared length, or direction-averaged data.

    Returns
    -------
    PGSETable
        In s/mm² and s, whatever units the files use.

    Examples
    --------
    >>> gtab = read_scheme("heart.scheme")  # doctest: +SKIP
    >>> gtab = read_scheme("dwi.bval", "dwi.bvec", affine=affine)  # doctest: +SKIP
    """
    given = {
        "small_delta": small_delta,
        "big_delta": big_delta,
        "echo_time": echo_time,
        "averages": averages,
        "rise_time": rise_time,
        "cycles": cycles,
        "frequency": frequency,
        "mixing_time": mixing_time,
        "waveform": waveform,
    }
    gtab, remarks = read_acquisition(
        [Path(file) for file in (path, bvecs) if file is not None],
        {name: value for name, value in given.items() if value is not None},
        sidecars=[] if sidecar is None else [sidecar],
        affine=affine,
        b_unit=b_unit,
        time_unit=time_unit,
        bvec_frame=bvec_frame,
        bvec_lengths=bvec_lengths,
    )
    for note in remarks.notes:
        logger.info(note)
    for doubt in remarks.doubts:
        logger.warning(doubt)
    return gtab


def read_acquisition(
    files: Sequence[Path], given: dict[str, Any], *, sidecars: Sequence[Any], **options: Any
) -> tuple[PGSETable, Remarks]:
    """Read an acquisition that has no image. The `options` are those of `build_table`."""
    remarks = Remarks()
    columns = {name: given_column(name, value) for name, value in given.items()}
    sources = gather_sources(files, columns, remarks, sidecars=sidecars)
    match_count(sources, None, remarks)
    reading = build_table(sources, remarks, **options)
    if len(reading.derived):  # a shorter table would no longer suit the user's array
        raise InputError(
            f"{sources.columns['bvecs'].where(reading.derived[0])}: the volume is weighted, but "
            "has no direction, like a trace or an ADC map. Remove its row, or read the table "
            "together with its image (read_scan in Python), which leaves such volumes out."
        )
    affine = options.get("affine")
    if affine is not None and reading.frame_basis == "assumed" and frames_differ(affine):
        remarks.doubt(unknown_frame(sources.path))
    return reading.gtab, remarks


def unknown_frame(path: Path) -> str:
    """The doubt about a table that could be in either of those frames."""
    return (
        f"The frame of the directions in {path} is unknown. They were read along the array axes, "
        "but a table made from a bvec file is in FSL's frame, which negates x on this image. "
        "Sizes and fractions are unaffected, but orientations may be mirrored. Say --bvec_frame "
        "fsl or array, or put the bvec file beside the table."
    )


def build_table(
    sources: Sources,
    remarks: Remarks,
    *,
    affine: ArrayLike | None = None,
    levels: NDArray | None = None,
    excluded: NDArray[np.bool_] | None = None,
    b_unit: str | None = None,
    time_unit: str | None = None,
    bvec_frame: str | None = None,
    bvec_lengths: str | None = None,
) -> Reading:
    """Settle units, order and directions, and validate. A fault is named by its file and line.

    `levels` holds each volume's mean signal, and `excluded` marks the volumes to leave out.
    """
    columns, count = sources.columns, len(sources)
    _check_complete(sources)
    fields = times_in_seconds(columns, time_unit, remarks.notes)
    lobe_fields(columns, fields, remarks)
    try:
        bvals = b_values(columns, fields, b_unit, remarks.notes)
    except MeasurementError as error:
        raise InputError(f"{weighting(columns).where(error.row)}: {error.fault}.") from None
    if "averages" in columns:
        fields["averages"] = columns["averages"].values
    if "echo_time" in fields:
        fields["echo_time"] = _complete_echo_times(columns["echo_time"], fields["echo_time"])
    bvals, vectors, derived = _weighting(sources, bvals, fields, levels, bvec_lengths, remarks)
    frame, basis = None, "stated"
    if vectors.any():
        frame, basis = _frame(sources, bvec_frame, affine, remarks)
        fields["bvecs"] = vectors
    if "btens" not in columns and (matrices := scanner_matrices(sources.scanner, bvals, vectors)):
        remarks.note(f"Took each volume's b-matrix from {matrices.source}.")
        columns = columns | {"btens": matrices}
    fields |= sequence_fields(columns, fields, bvals, remarks)
    excluded = np.zeros(count, dtype=bool) if excluded is None else excluded
    rows = np.flatnonzero(~derived & ~excluded)
    fields = {name: v[rows] if len(v) == count else v for name, v in fields.items()}
    try:
        gtab = PGSETable(bvals[rows], **fields)
    except MeasurementError as error:
        column = columns.get(error.field, weighting(columns))
        raise InputError(f"{column.where(rows[error.row])}: {error.fault}.") from None
    except InputError as error:
        raise InputError(f"{weighting(columns).source}: {error}") from None
    if "waveform" in columns:
        shaped = np.broadcast_to(shaped_rows(columns), count)[rows]
        gtab = with_waveforms(gtab, columns["waveform"].files, rows, shaped, remarks)
    if frame and affine is not None:
        gtab = gtab.transformed(to_array_axes(frame, affine))
    zeroed = bvals[rows][(gtab.bvals == 0) & (bvals[rows] >= 1)]
    if len(zeroed):
        remarks.note(
            f"{len(zeroed)} rows with b up to {zeroed.max():.3g} s/mm² have no pulse timing, "
            "and count as b=0."
        )
    return Reading(gtab, rows, np.flatnonzero(derived & ~excluded), frame, basis)


def _check_complete(sources: Sources) -> None:
    columns = sources.columns
    for name, column in columns.items():
        if len(column) != len(sources) and (len(column) > 1 or name in ("bvecs", "btens")):
            what = "directions" if name == "bvecs" else f"values of {SYMBOLS.get(name, name)}"
            raise InputError(
                f"{column.source} has {len(column)} {what}, "
                f"but {weighting(columns).source} has {len(sources)} b-values."
            )
    for name, other in (TIMES[:2], TIMES[1::-1]):
        if name in columns and other not in columns:
            raise InputError(
                f"{columns[name].source} gives {SYMBOLS[name]}, but {SYMBOLS[other]} is missing. "
                f"Give it with --{other} ({other} in Python)."
            )


def _weighting(
    sources: Sources,
    bvals: NDArray,
    fields: dict[str, NDArray],
    levels: NDArray | None,
    lengths: str | None,
    remarks: Remarks,
) -> tuple[NDArray, NDArray, NDArray[np.bool_]]:
    """Each volume's b and vector, in the file's frame, and whether it is derived."""
    vectors = np.zeros((len(bvals), 3))
    if "bvecs" in sources.columns:
        times = [np.broadcast_to(fields.get(name, 0.0), len(bvals)) for name in TIMES[:2]]
        timing = np.unique(np.column_stack(times).round(4), axis=0, return_inverse=True)[1]
        bvals, vectors = settle_lengths(
            bvals,
            sources.columns["bvecs"],
            remarks,
            timing=timing,
            scanner_b=scanner_b(sources),
            choice=lengths,
        )
    vectors = with_spherical_directions(sources.columns, bvals, vectors)
    bvals = zero_b_of_zero_vectors(bvals, vectors, str(sources.path), remarks)
    order = scanner_order(sources, bvals, vectors, levels, remarks)
    bvals, vectors = with_effective_weighting(sources, bvals[order], vectors[order], remarks)
    return bvals, *settle_directionless(bvals, vectors, str(sources.path), remarks)


def _complete_echo_times(column: Column, seconds: NDArray) -> NDArray:
    """A TE of 0 is a blank, which only a constant TE can fill."""
    known = seconds[seconds != 0]
    if len(known) and (len(known) == len(seconds) or np.ptp(known) <= TIME_TOLERANCE):
        return np.where(seconds == 0, known[0], seconds)
    raise InputError(f"{column.where(int(np.argmax(seconds == 0)))}: the echo time is 0.")


def _frame(
    sources: Sources, option: str | None, affine: ArrayLike | None, remarks: Remarks
) -> tuple[str, str]:
    """The frame of the directions, and on what that rests."""
    column = sources.columns["bvecs"]
    stated = choose("vector frame", option, FRAMES) if option else column.unit
    frame = stated or column.usual_unit or "array"
    if affine is None:
        if frame != "array":
            remarks.note("With no image to go by, directions are left as they are written.")
        return frame, "stated"
    if frame not in FRAMES:
        raise InputError(
            f"{column.source} gives directions along the read, phase and slice axes, and how "
            "those lie in the image depends on its converter. Give the converter's bval and bvec "
            "files, with this one as --sidecar. If they are the array axes, say --bvec_frame array."
        )
    if not stated and sources.bvec is not None:
        matching = frame_by_bvec(column.values, sources.bvec.values, affine, frame)
        if matching:
            remarks.note(f"Read directions {FRAMES[matching]}, as {sources.bvec.source} shows.")
            return matching, "convention"
        remarks.note(f"Ignored {sources.bvec.source}, whose directions are not those of the table.")
    if frame != "array":
        remarks.note(f"Read directions {FRAMES[frame]}.")
    return frame, "stated" if stated else "convention" if column.usual_unit else "assumed"
