"""Which measurements belong together, despite the scanner's jitter."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.errors import InputError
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
    """Each measurement's (Δ, δ) pair, counted from the shortest Δ."""
    if not gtab.has_timing:
        return np.zeros(len(gtab), dtype=np.intp)
    pairs = [cluster(t, absolute=TIME_TOLERANCE) for t in (gtab.big_delta, gtab.small_delta)]
    return np.unique(pairs[0] * len(gtab) + pairs[1], return_inverse=True)[1]


def independent_directions(gtab: PGSETable) -> int:
    """How many of a tensor's six elements the gradient directions can tell apart."""
    vectors = gtab.bvecs[~gtab.reference_mask]
    outer = (vectors[:, :, None] * vectors[:, None]).reshape(-1, 9)
    return int(np.linalg.matrix_rank(outer, rtol=1e-3)) if len(outer) else 0


def baseline_labels(gtab: PGSETable) -> NDArray[np.intp]:
    """Label the measurements that share one S0, from the shortest echo time up.

    Without echo times, different timings are never assumed to share an S0.
    """
    if gtab.echo_time is not None:
        return cluster(gtab.echo_time, absolute=TIME_TOLERANCE)
    labels = timing_labels(gtab)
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
        raise InputError(
            f"No echo times are given, and the timing δ = {gtab.small_delta[row] * 1e3:g} ms, "
            f"Δ = {gtab.big_delta[row] * 1e3:g} ms has no b=0 row of its own, so its S0 is "
            "unknown. Give echo_time (--echo_time): a single number says that it is constant."
        )
    return np.unique(labels, return_inverse=True)[1]
