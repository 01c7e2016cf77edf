"""Turn what files say of a sequence, beyond b, δ and Δ, into the table's fields."""

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.errors import InputError
from dipy_cmm.acquisition.btensors import axial_tensors, shortest_turns, symmetry_axes
from dipy_cmm.acquisition.files.columns import Column, Columns, Remarks
from dipy_cmm.acquisition.table import REFERENCE_B
from dipy_cmm.acquisition.validation import reference_limit
from dipy_cmm.geometry.frames import unit

# A table's columns of a b-matrix's elements, in the matrix's order.
TENSOR_COLUMNS = ("bxx", "bxy", "bxz", "bxy", "byy", "byz", "bxz", "byz", "bzz")
# md-dmri's six, whose last three are √2 times xy, xz and yz.
_PACKED_COLUMNS = ("bt1", "bt4", "bt5", "bt4", "bt2", "bt6", "bt5", "bt6", "bt3")
TENSOR_NAMES = {name: f"{name}|b{name[2]}{name[1]}" for name in TENSOR_COLUMNS} | {
    name: name for name in _PACKED_COLUMNS
}


def gather_tensors(columns: Columns) -> None:
    """Replace a table's six columns of elements by "btens", which also gives any directions."""
    for names, factor in ((TENSOR_COLUMNS, 1.0), (_PACKED_COLUMNS, 0.5**0.5)):
        found = {name: columns.pop(name) for name in set(names) if name in columns}
        if not found:
            continue
        first = next(iter(found.values()))
        if len(found) < 6:
            missing = ", ".join(sorted(set(names) - set(found)))
            raise InputError(f"{first.source} has part of a b-matrix, but lacks {missing}.")
        tensors = np.column_stack([found[name].values for name in names]).reshape(-1, 3, 3)
        tensors = tensors * np.where(np.eye(3), 1, factor)
        columns["btens"] = Column(tensors, first.source, first.lines)
        axes = symmetry_axes(tensors) * tensors.any(axis=(1, 2))[:, None]
        columns.setdefault("bvecs", Column(axes, first.source, first.lines))


def lobe_fields(columns: Columns, seconds: dict[str, NDArray], remarks: Remarks) -> None:
    """Add the cycles to `seconds`, and correct a δ that is shown to span both ramps."""
    if "frequency" in columns and "cycles" not in columns:
        column = columns["frequency"]
        if "small_delta" not in seconds:
            raise InputError(f"{column.source} gives a frequency, which needs δ and Δ.")
        seconds["cycles"] = _cycles(column, _among_declared(columns, column), seconds, remarks)
    elif "cycles" in columns:
        column = columns["cycles"]
        seconds["cycles"] = column.values * _among_declared(columns, column)
        if "frequency" in columns and "small_delta" in seconds:
            _compare_frequency(columns, seconds["small_delta"], remarks)
    plateau = seconds.pop("plateau", None)
    if plateau is not None and {"small_delta", "rise_time"} <= seconds.keys():
        small, rise = seconds["small_delta"], seconds["rise_time"]
        spans_both = (seconds.get("cycles", 0) == 0) & (abs(small - plateau - 2 * rise) < rise / 10)
        if spans_both.any():
            seconds["small_delta"] = small - rise * spans_both
            remarks.note(
                f"The plateaus in {columns['plateau'].source} show that its δ spans both ramps. "
                "Took one off, so that δ runs from the start of the rise to the start of the fall."
            )


def shaped_rows(columns: Columns) -> NDArray[np.bool_]:
    """The rows that a table names as other than pulses, or all if it names none."""
    return columns["shaped"].values > 0 if "shaped" in columns else np.ones(1, dtype=bool)


def _among_declared(columns: Columns, column: Column) -> NDArray[np.bool_]:
    """One value for a whole table does not turn the rows that it names as pulses into trains."""
    return shaped_rows(columns) if len(column) == 1 else np.ones(1, dtype=bool)


def _cycles(
    frequency: Column, rows: NDArray, seconds: dict[str, NDArray], remarks: Remarks
) -> NDArray:
    """The cycles within δ at a frequency, in those `rows` that may oscillate."""
    hertz, length = np.broadcast_arrays(_hertz(frequency) * rows, seconds["small_delta"])
    cycles = hertz * length
    # Frequencies are rounded, and ramps lengthen a train.
    halves = np.round(2 * cycles) / 2
    is_near = np.isclose(cycles, halves, rtol=0.1 if "rise_time" in seconds else 0.02)
    for row in np.flatnonzero(~np.isclose(cycles, halves, rtol=0.1))[:1].tolist():
        remarks.doubt(
            f"{frequency.where(row)}: {hertz[row]:.3g} Hz makes {cycles[row]:.2f} cycles within "
            f"δ = {1e3 * length[row]:.4g} ms, but scanners play whole or half cycles. If δ is not "
            "the length of the whole train, the fit is wrong. The frequency of a pulse must be 0."
        )
    return np.where(is_near, halves, cycles)


def _hertz(column: Column) -> NDArray:
    in_kilohertz = column.unit == "kHz" or (column.unit is None and column.peak < 2)
    return column.values * (1e3 if in_kilohertz else 1)


def _compare_frequency(columns: Columns, small_delta: NDArray, remarks: Remarks) -> None:
    """Some people count the lobes, or the cycles on both sides of the refocusing pulse."""
    cycles, hertz, length = np.broadcast_arrays(
        columns["cycles"].values, _hertz(columns["frequency"]), small_delta
    )
    differ = (cycles * hertz * length > 0) & (abs(hertz * length - cycles) > 0.3 * cycles)
    for row in np.flatnonzero(differ)[:1].tolist():
        remarks.doubt(
            f"{columns['cycles'].where(row)}: {cycles[row]:g} cycles within δ make "
            f"{cycles[row] / length[row]:.3g} Hz, but the frequency is given as {hertz[row]:.3g} "
            "Hz. The cycles were used. If they are wrong, so is the fit: give --frequency alone."
        )


def with_spherical_directions(columns: Columns, bvals: NDArray, vectors: NDArray) -> NDArray:
    """Spherical encoding needs no direction, and must not be taken for a derived trace image."""
    if "bvecs" not in columns:  # the data is direction-averaged
        return vectors
    bare = ~vectors.any(axis=1) & (bvals > REFERENCE_B)
    if "b_delta" in columns:
        return np.where((bare & (columns["b_delta"].values == 0))[:, None], [1.0, 0, 0], vectors)
    if "btens" in columns:
        tensors = columns["btens"].values
        bare &= tensors.any(axis=(1, 2)) & (bvals > reference_limit(bvals, False))
        return np.where(bare[:, None], symmetry_axes(tensors), vectors)
    return vectors


def sequence_fields(
    columns: Columns, fields: dict[str, NDArray], bvals: NDArray, remarks: Remarks
) -> dict[str, NDArray]:
    """The b-matrices, sampled waveforms and declared sequences, given the other `fields`."""
    found: dict[str, NDArray] = {
        n: columns[n].values for n in ("waveforms", "waveform_axes") if n in columns
    }
    if "btens" in columns:
        tensors = columns["btens"].values
        top = np.trace(tensors, axis1=1, axis2=2).max()
        # Their unit may not be that of b, but all units lie factors of 1000 apart.
        decades = np.log10(bvals.max() / top) if top > 0 < bvals.max() else 0
        found["btens"] = tensors * 1e3 ** np.round(decades / 3)
    elif "b_delta" in columns and ((columns["b_delta"].values != 1) & (bvals > 0)).any():
        vectors = fields.get("bvecs", np.outer(bvals > 0, [1.0, 0, 0]))
        found["btens"] = axial_tensors(bvals, vectors, columns["b_delta"].values)
    if (unknown := _still_unknown(columns, fields)).any():
        found["unknown_shape"] = unknown
        remarks.note(
            f"{columns['unknown_shape'].source} declares a sequence other than a pair of pulses. "
            "Gaussian models need only its b; those with a radius need --cycles or --waveform."
        )
    if "stimulated" in columns and "mixing_time" not in fields and "big_delta" in fields:
        found["mixing_time"] = _storage_times(fields, bvals) * columns["stimulated"].values
        remarks.note(
            f"{columns['stimulated'].source} declares a stimulated echo, but no mixing time is "
            "given. Took it as Δ − δ, which gives each diffusion time its own S0."
        )
    elif _must_be_stimulated(fields, bvals):
        found["mixing_time"] = _storage_times(fields, bvals)
        remarks.note(
            "Δ exceeds the echo time, which only a stimulated echo allows. Took the mixing time "
            "as Δ − δ, which gives each diffusion time its own S0."
        )
    return found


def _still_unknown(columns: Columns, fields: dict[str, NDArray]) -> NDArray[np.bool_]:
    """The measurements that are declared as another sequence, and that nothing describes."""
    declared = columns.get("unknown_shape")
    if declared is None or "waveform" in columns:
        return np.zeros(1, dtype=bool)
    sources = {columns[n].source for n in columns.keys() & {"cycles", "frequency", "waveforms"}}
    if sources and len(declared) == 1:
        return np.zeros(1, dtype=bool)
    is_added = bool(sources - {declared.source})
    return (declared.values > 0) & ~(is_added & np.greater(fields.get("cycles", 0), 0))


def _must_be_stimulated(fields: dict[str, NDArray], bvals: NDArray) -> bool:
    """Whether Δ outlasts the echo, in a scan whose diffusion times each have a reference."""
    if "mixing_time" in fields or not {"echo_time", "big_delta", "small_delta"} <= fields.keys():
        return False
    weighted, echo = bvals > REFERENCE_B, fields["echo_time"]
    if not np.any(weighted & (echo > 0) & (fields["big_delta"] > echo)):
        return False
    times = _storage_times(fields, bvals)
    return bool(np.isin(times[weighted], times[~weighted]).all())


def _storage_times(fields: dict[str, NDArray], bvals: NDArray) -> NDArray:
    """Δ − δ. A reference without a timing takes that of the next weighted measurement."""
    times = np.broadcast_to(fields["big_delta"] - fields["small_delta"], len(bvals)).clip(0)
    weighted = np.flatnonzero(bvals > REFERENCE_B)
    if not len(weighted):
        return times
    following = np.searchsorted(weighted, np.arange(len(bvals))).clip(max=len(weighted) - 1)
    return np.where(np.isin(times, times[weighted]), times, times[weighted[following]])


def trusted_matrices(matrices: NDArray, bvals: Column | None, vectors: NDArray) -> bool:
    """Whether a scanner's b-matrices are those of its b-values, in the frame of its directions."""
    if bvals is None or len(bvals) != len(matrices):
        return False
    along = np.einsum("ni,nij,nj->n", unit(vectors), matrices, unit(vectors))
    strong = bvals.values > bvals.peak / 2
    return bool(
        np.allclose(np.trace(matrices, axis1=1, axis2=2), bvals.values, rtol=0.02, atol=1)
        and (along[strong] > 0.8 * bvals.values[strong]).all()
        and (np.linalg.eigvalsh(matrices)[:, 0] > -0.01 * bvals.values - 0.5).all()
    )


def scanner_matrices(scanner: Columns, bvals: NDArray, vectors: NDArray) -> Column | None:
    """A sidecar's b-matrices in the frame of a converter's `vectors`, if the two correspond.

    A converter writes the directions that were asked for, or the matrices' own. Whatever then
    turned single vectors, as motion correction does, turns their matrices too.
    """
    if not {"btens", "bvals", "bvecs"} <= scanner.keys() or len(scanner["btens"]) > len(bvals):
        return None
    extra = len(bvals) - len(scanner["btens"])  # an appended trace or ADC map
    matrices = np.pad(scanner["btens"].values, ((0, extra), (0, 0), (0, 0)))
    asked = np.pad(scanner["bvecs"].values, ((0, extra), (0, 0)))
    both = vectors.any(axis=1) & asked.any(axis=1) & (bvals > REFERENCE_B)
    if not both.any():
        return None
    own = symmetry_axes(matrices)
    own *= np.where(np.sum(own * asked, axis=1) < 0, -1, 1)[:, None]
    candidates = []
    for theirs in (asked[both], own[both]):
        left, _, right = np.linalg.svd(theirs.T @ vectors[both])
        turned = theirs @ left @ right
        candidates.append((abs(np.sum(turned * vectors[both], axis=1)), turned, left @ right))
    cosines, turned, turn = max(candidates, key=lambda candidate: candidate[0].sum())
    if cosines.min() < 0.97:
        return None
    matrices = turn.T @ matrices @ turn
    small_turns = shortest_turns(turned, vectors[both])
    matrices[both] = small_turns @ matrices[both] @ small_turns.mT
    return Column(matrices, scanner["btens"].source)
