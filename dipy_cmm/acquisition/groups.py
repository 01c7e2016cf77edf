"""Which measurements belong together, despite the scanner's jitter."""

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.errors import InputError
from dipy_cmm.acquisition.table import PGSETable

TIME_TOLERANCE = 0.25e-3  # s; at a T2 of 50 ms, S0 changes by 0.5% over it
SHELL_TOLERANCE = 0.08  # relative


def cluster(values: NDArray, *, absolute: float, relative: float = 0.0) -> NDArray[np.intp]:
    """Label values in rising order, so that no cluster is wider than the tolerance."""
    distinct, inverse = np.unique(values, return_inverse=True)
    labels = np.empty(len(distinct), dtype=np.intp)
    label, limit = -1, -np.inf
    for index, value in enumerate(distinct):
        if value > limit:
            label, limit = label + 1, value + max(absolute, relative * value)
        labels[index] = label
    return labels[inverse]


def shell_labels(gtab: PGSETable) -> NDArray[np.intp]:
    """Each measurement's b-value shell, counted from the lowest."""
    return cluster(gtab.bvals, absolute=1.0, relative=SHELL_TOLERANCE)


def timing_labels(gtab: PGSETable) -> NDArray[np.intp]:
    """Each measurement's (Δ, δ) pair, counted from the shortest Δ."""
    if not gtab.has_timing:
        return np.zeros(len(gtab), dtype=np.intp)
    pairs = [cluster(t, absolute=TIME_TOLERANCE) for t in (gtab.big_delta, gtab.small_delta)]
    return np.unique(pairs[0] * len(gtab) + pairs[1], return_inverse=True)[1]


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
