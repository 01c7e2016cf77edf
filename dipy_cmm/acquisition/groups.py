"""Which measurements belong together, despite the scanner's jitter."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.errors import InputError
from dipy_cmm.acquisition.btensors import anisotropies
from dipy_cmm.acquisition.table import TIME_TOLERANCE, PGSETable

SHELL_TOLERANCE = 0.08  # relative


def cluster(
    values: NDArray, *, absolute: float, relative: float = 0.0, span: float = 1.0
) -> NDArray[np.intp]:
    """Label values in rising order, so that no cluster is wider than `span` tolerances.

    Clusters part at gaps over the tolerance. A run with no such gap that is too wide is no
    jitter but a sweep, and is cut into pieces one tolerance wide.
    """
    distinct, inverse = np.unique(values, return_inverse=True)
    tolerance = np.maximum(absolute, relative * distinct)
    starts = np.r_[True, np.diff(distinct) > tolerance[:-1]][: len(distinct)]
    for first, stop in pairwise([*np.flatnonzero(starts), len(distinct)]):
        if distinct[stop - 1] - distinct[first] > span * tolerance[first]:
            while first < stop:
                starts[first] = True
                first = np.searchsorted(distinct, distinct[first] + tolerance[first], "right")
    return (np.cumsum(starts) - 1)[inverse]


def shell_labels(gtab: PGSETable, rows: NDArray | slice = slice(None)) -> NDArray[np.intp]:
    """Each measurement's b-value shell, counted from the lowest, among some rows or all."""
    # Cross terms with the imaging gradients spread a small-bore shell by nearly 20%.
    return cluster(gtab.bvals[rows], absolute=1.0, relative=SHELL_TOLERANCE, span=2.5)


def timing_labels(gtab: PGSETable) -> NDArray[np.intp]:
    """Each measurement's waveform, counted from the shortest Δ."""
    times = (gtab.big_delta, gtab.small_delta, gtab.mixing_time, gtab.rise_time)
    keys = [cluster(t, absolute=TIME_TOLERANCE) for t in times if t is not None]
    if gtab.cycles is not None:
        keys.append(cluster(gtab.cycles, absolute=0.05))
    if gtab.waveforms is not None:
        keys.append(np.where(gtab.is_sampled, gtab.shapes[1], -1))
    if not gtab.is_linear.all():
        keys.append(
            cluster(np.where(gtab.is_linear, 0, 1 - anisotropies(gtab.btens)), absolute=0.1)
        )
    return _combined(keys, len(gtab))


def sequence_name(gtab: PGSETable, row: int) -> str:
    """A few words on what sets a measurement apart from a spin echo with plain pulses, if any."""
    words = []
    if not gtab.is_linear[row]:
        anisotropy = anisotropies(gtab.btens[[row]])[0]
        named = {"planar": -0.5, "spherical": 0.0}.items()
        words += [name for name, x in named if abs(anisotropy - x) < 0.1] or [
            f"bΔ {anisotropy:.1f}"
        ]
    if gtab.waveforms is not None and gtab.waveforms[row] and gtab.bvals[row] > 0:
        places = gtab.shapes[1]
        earlier = np.unique(places[gtab.is_sampled & (places >= 0) & (places < places[row])])
        words.append(f"waveform {len(earlier) + 1}")
    elif gtab.filled("cycles")[row] and gtab.has_timing and gtab.small_delta[row]:
        words.append(f"{gtab.cycles[row] / gtab.small_delta[row]:.3g} Hz")
    elif gtab.lacks_shape[row] and not words:
        words.append("unknown shape")
    elif not (words or gtab.has_timing or gtab.is_linear.all()):
        words.append("linear")  # it has no Δ to go by
    if gtab.filled("mixing_time")[row]:
        words.append(f"TM {gtab.mixing_time[row] * 1e3:.4g} ms")
    return ", ".join(words)


def independent_directions(gtab: PGSETable) -> int:
    """How many of a tensor's six elements the gradient directions can tell apart."""
    weighted = ~gtab.reference_mask
    outer = gtab.bvecs[:, :, None] * gtab.bvecs[:, None]
    if (spread := ~gtab.is_linear).any():
        outer[spread] = gtab.btens[spread] / gtab.bvals[spread, None, None]
    rows = outer[weighted].reshape(-1, 9)
    return int(np.linalg.matrix_rank(rows, rtol=1e-3)) if len(rows) else 0


def mixing_labels(gtab: PGSETable) -> NDArray[np.intp]:
    """Spin echoes first, and then each mixing time of the stimulated echoes."""
    return cluster(gtab.filled("mixing_time"), absolute=TIME_TOLERANCE)


def _combined(keys: list[NDArray], count: int) -> NDArray[np.intp]:
    """Label the distinct combinations, in the order of the first key and then the next."""
    labels = np.zeros(count, dtype=np.intp)
    for key in keys:
        labels = np.unique(labels * (count + 1) + key, return_inverse=True)[1]
    return labels


def _duration_labels(gtab: PGSETable) -> NDArray[np.intp]:
    """Measurements whose encoding takes the same time, so that their echo times may be alike."""
    if not gtab.has_timing:
        return mixing_labels(gtab)
    lengths = np.array([w.duration * 1e-3 if w else 0 for w in gtab.filled("waveforms")])
    times = np.where(gtab.is_sampled, lengths, [gtab.big_delta, gtab.small_delta])
    keys = [cluster(t, absolute=TIME_TOLERANCE) for t in times]
    return _combined([*keys, mixing_labels(gtab)], len(gtab))


def baseline_labels(gtab: PGSETable) -> NDArray[np.intp]:
    """Label the measurements that share one S0, from the shortest echo and mixing times up.

    Without echo times, different timings are never assumed to share an S0.
    """
    if gtab.echo_time is not None:
        echoes = cluster(gtab.echo_time, absolute=TIME_TOLERANCE)
        return _combined([echoes, mixing_labels(gtab)], len(gtab))
    labels = _duration_labels(gtab)
    reference = gtab.reference_mask
    timings = np.unique(labels[~reference])
    if len(timings) < 2:
        return np.zeros(len(gtab), dtype=np.intp)

    # b=0 rows that carry one timing, or none, belong to the weighted rows that follow them.
    carried = np.isin(labels, timings) & (len(np.unique(labels[reference])) > 1)
    weighted_rows = np.flatnonzero(~reference)
    loose_rows = np.flatnonzero(reference & ~carried)
    following = np.searchsorted(weighted_rows, loose_rows)
    labels[loose_rows] = labels[weighted_rows[following.clip(max=len(weighted_rows) - 1)]]
    anchors = reference.copy()
    anchors[loose_rows[following == len(weighted_rows)]] = False
    orphans = np.setdiff1d(timings, labels[anchors])
    if len(orphans):
        row = weighted_rows[np.argmax(labels[weighted_rows] == orphans[0])]
        timing = sequence_name(gtab, row) or (
            f"δ = {gtab.small_delta[row] * 1e3:g} ms, Δ = {gtab.big_delta[row] * 1e3:g} ms"
        )
        raise InputError(
            f"No echo times are given, and the timing {timing} has no b=0 row of its own, so its "
            "S0 is unknown. Give echo_time (--echo_time): a single number says that it is constant."
        )
    return np.unique(labels, return_inverse=True)[1]
