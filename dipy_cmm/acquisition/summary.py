"""Show an acquisition as it was understood, and choose a part of it."""

from collections.abc import Iterator

import numpy as np
from dipy.core.gradients import GradientTable
from numpy.typing import ArrayLike, NDArray

from dipy_cmm._support.errors import InputError
from dipy_cmm._support.text import aligned
from dipy_cmm.acquisition.btensors import axial_tensors
from dipy_cmm.acquisition.groups import (
    SHELL_TOLERANCE,
    baseline_labels,
    cluster,
    sequence_name,
    shell_labels,
    timing_labels,
)
from dipy_cmm.acquisition.table import TIME_TOLERANCE, PGSETable, as_pgse_table

_MAX_ROWS = 16
_MAX_SHELLS = 10


def acquisition_table(gtab: GradientTable) -> tuple[list[str], list[list[str]]]:
    """The header and rows of `describe`: one row for each timing, or ranges if they are many.

    "b=0" counts the reference measurements that share the row's S0.

    Parameters
    ----------
    gtab : GradientTable

    Returns
    -------
    header : list of str
    rows : list of list of str
    """
    gtab = as_pgse_table(gtab)
    reference, baselines = gtab.reference_mask, _baselines(gtab)
    shown = ~reference if not reference.all() else reference
    keys = timing_labels(gtab) * len(gtab) + baselines
    rows, sequences = [], []
    for name, members in _table_rows(gtab, shown, keys):
        sequences.append(name)
        times = (gtab.small_delta, gtab.big_delta, gtab.echo_time)
        rows.append(
            [
                *(
                    "?" if t is None else _span(t[members] * 1e3, TIME_TOLERANCE * 1e3)
                    for t in times
                ),
                str(np.count_nonzero(reference & np.isin(baselines, baselines[members]))),
                _shell_text(gtab, members),
            ]
        )
    header = ["δ (ms)", "Δ (ms)", "TE (ms)", "b=0", "b (s/mm²) × measurements"]
    if not any(sequences):
        return header, rows
    named = [
        [name or ("pulses" if gtab.has_timing else "linear"), *row]
        for name, row in zip(sequences, rows, strict=True)
    ]
    return ["sequence", *header], named


def _table_rows(gtab: PGSETable, shown: NDArray, keys: NDArray) -> Iterator[tuple[str, NDArray]]:
    """Each row's sequence and measurements. Ranges never mix kinds of sequence."""
    if len(np.unique(keys[shown])) <= _MAX_ROWS:
        for key in np.unique(keys[shown]):
            members = shown & (keys == key)
            yield sequence_name(gtab, int(members.argmax())), members
        return
    kinds = {
        "b-tensors": ~gtab.is_linear,
        "waveforms": gtab.is_sampled,
        "unknown shape": gtab.lacks_shape,
        "oscillating": gtab.filled("cycles") > 0,
        "stimulated": gtab.filled("mixing_time") > 0,
    }
    names = np.select([*kinds.values()], [*kinds], "")
    present = np.unique(names[shown])
    for name in present:
        own = shown & (names == name)
        distinct = np.unique(keys[own])
        for some in np.array_split(distinct, np.clip(4 // len(present), 1, len(distinct))):
            yield str(name), own & np.isin(keys, some)


def describe(gtab: GradientTable) -> str:
    """A few lines of text that show an acquisition's timings, echo times and shells.

    Parameters
    ----------
    gtab : GradientTable

    Returns
    -------
    str
        The text that the commands print before they fit.
    """
    gtab = as_pgse_table(gtab)
    title = f"{len(gtab)} measurements"
    if gtab.has_timing:
        title += f", gradients up to {gtab.strength.max() * 1e3:.0f} mT/m"
    if gtab.rise_time is not None:
        title += f", ramps of {_span(gtab.rise_time[gtab.rise_time > 0] * 1e3, 0)} ms"
    lines = axial_tensors(gtab.bvals, gtab.bvecs)
    if gtab.waveforms is None and not np.allclose(gtab.filled("btens"), lines):
        title += ", with b-matrices"
    if (gtab.averages != 1).any():
        title += f", {_span(gtab.averages, 0)} averages"
    return f"{title}\n{aligned(*acquisition_table(gtab))}"


def select_measurements(
    gtab: GradientTable, bvals: ArrayLike | None = None, big_deltas: ArrayLike | None = None
) -> NDArray[np.bool_]:
    """Mark the measurements of some shells or diffusion times, and the b=0 rows that they need.

    Parameters
    ----------
    gtab : GradientTable
    bvals : array_like, optional
        Shells to keep, in s/mm². At each timing, the nearest shell within 8% is kept.
    big_deltas : array_like, optional
        Pulse separations Δ to keep, in s.

    Returns
    -------
    (N,) ndarray of bool
        An index for both the table and the last axis of the data.

    Examples
    --------
    >>> from dipy_cmm import heart_protocol
    >>> gtab = heart_protocol()
    >>> len(gtab[select_measurements(gtab, big_deltas=[0.01, 0.03])])
    122
    """
    gtab = as_pgse_table(gtab)
    if bvals is None and big_deltas is None:
        return np.ones(len(gtab), dtype=bool)
    reference = gtab.reference_mask
    keep = ~reference
    if big_deltas is not None:
        keep = _at_times(gtab, keep, np.ravel(big_deltas))
    if bvals is not None:
        keep = _in_shells(gtab, keep, np.ravel(bvals))
    if not keep.any():
        raise InputError("The selection holds no diffusion-weighted measurement.")
    baselines = _baselines(gtab)
    keep |= reference & np.isin(baselines, baselines[keep])
    if gtab.echo_time is None:
        # Row order may be all that ties a b=0 to its timing. Drop those that would change sides.
        before, after, weighted = baselines[keep], _baselines(gtab[keep]), ~reference[keep]
        pairs = before * len(gtab) + after
        keep[keep] = np.isin(pairs, pairs[weighted])
    return keep


def _at_times(gtab: PGSETable, among: NDArray, wanted: NDArray) -> NDArray[np.bool_]:
    if not gtab.has_timing:
        raise InputError("The acquisition has no diffusion times to choose from.")
    keep = np.zeros_like(among)
    for time in wanted:
        matches = among & (abs(gtab.big_delta - time) <= TIME_TOLERANCE)
        if not matches.any():
            times = gtab.big_delta[among]
            means, _ = _means(times, cluster(times, absolute=TIME_TOLERANCE))
            raise InputError(f"No measurement has Δ = {time:g} s. There are: {_listed(means)} s.")
        keep |= matches
    return keep


def _in_shells(gtab: PGSETable, among: NDArray, wanted: NDArray) -> NDArray[np.bool_]:
    timings, shell_b = timing_labels(gtab), np.full(len(gtab), np.inf)
    for timing in np.unique(timings[among]):
        rows = np.flatnonzero(among & (timings == timing))
        labels = shell_labels(gtab, rows)
        shell_b[rows] = _means(gtab.bvals[rows], labels)[0][labels]
    keep = np.zeros_like(among)
    for b in wanted:
        distance, nearest = abs(shell_b - b), np.full(timings.max() + 1, np.inf)
        np.minimum.at(nearest, timings, distance)
        matches = (distance == nearest[timings]) & (distance <= max(SHELL_TOLERANCE * b, 1.0))
        if not matches.any() and b != 0:
            shells = _listed(np.unique(shell_b[among].round()))
            raise InputError(f"No shell has b = {b:g} s/mm². There are: {shells} s/mm².")
        keep |= matches
    return keep


def _baselines(gtab: PGSETable) -> NDArray[np.intp]:
    """Even a table that cannot be fitted as it stands can be shown and cut."""
    try:
        return baseline_labels(gtab)
    except InputError:
        return np.zeros(len(gtab), dtype=np.intp)


def _means(values: NDArray, labels: NDArray) -> tuple[NDArray, NDArray]:
    counts = np.bincount(labels)
    return np.bincount(labels, values) / counts, counts


def _listed(values: NDArray) -> str:
    texts = [f"{value:g}" for value in values]
    return ", ".join(texts if len(texts) <= 50 else [*texts[:25], "…", *texts[-25:]])


def _span(values: NDArray, tolerance: float) -> str:
    if np.ptp(values) <= tolerance:
        return f"{values.mean():.4g}"
    return f"{values.min():.4g}–{values.max():.4g}"


def _shell_text(gtab: PGSETable, members: NDArray) -> str:
    means, counts = _means(gtab.bvals[members], shell_labels(gtab, members))
    if len(means) > _MAX_SHELLS:
        return f"{means[0]:.0f}–{means[-1]:.0f} × {counts.sum()}, in {len(means)} shells"
    if len(means) > 1 and np.ptp(counts) == 0:
        return f"{', '.join(f'{b:.0f}' for b in means)} × {counts[0]} each"
    return ", ".join(f"{b:.0f} × {count}" for b, count in zip(means, counts, strict=True))
