"""The acquisition as the engine wants it: in its units, sorted, and padded to whole vectors."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from dipy_cmm import _engine
from dipy_cmm._engine.approximations import gpd_roots
from dipy_cmm._engine.layout import LANES, Geometry, Scheme
from dipy_cmm.acquisition.table import PGSETable
from dipy_cmm.models.compartments import Compartment
from dipy_cmm.models.parameters import ENGINE_SCALE


def arrange(gtab: PGSETable, groups: NDArray, precision: NDArray) -> Scheme:
    """Lay out a table, given each measurement's baseline group and its σ's reciprocal."""
    b = gtab.bvals * ENGINE_SCALE["s/mm²"]
    echo_time = np.zeros_like(b) if gtab.echo_time is None else gtab.echo_time * ENGINE_SCALE["s"]
    timings, timing = np.unique(_timings(gtab, groups), axis=0, return_inverse=True)
    order = np.lexsort((b, timing, groups))

    counts = np.bincount(groups)
    padded = -(-counts // LANES) * LANES
    group_start = np.r_[0, np.cumsum(padded)]
    within = np.arange(group_start[-1]) - np.repeat(group_start[:-1], padded)
    is_padding = within >= np.repeat(counts, padded)
    # Padding repeats its group's last measurement, so it extends the last run.
    row = order[np.cumsum(~is_padding) - 1]

    run_start = np.flatnonzero(np.diff(timing[row], prepend=-1))
    small_delta, big_delta = timings[timing[row[run_start]]].T
    ratios, run_table = np.unique((big_delta / small_delta).round(9), return_inverse=True)
    rows = np.column_stack([gtab.bvecs, b, echo_time, precision, gtab.reference_mask])
    estimator = _tensor_estimator(b, gtab.bvecs, precision, groups, echo_time)
    return Scheme(
        n_measurements=len(b),
        source=np.where(is_padding, -1, row).astype(np.intc),
        rows=rows[row],
        group_start=group_start.astype(np.intc),
        run_start=np.r_[run_start, len(row)].astype(np.intc),
        run_table=run_table.astype(np.intc),
        run_log_delta=np.log(small_delta),
        ratios=ratios,
        tensor_estimator=np.ascontiguousarray(estimator[:, row] * ~is_padding),
    )


def restriction_tables(
    scheme: Scheme, compartments: Iterable[Compartment]
) -> dict[Geometry, NDArray]:
    """The Gaussian phase tables that these compartments look up."""
    geometries = {c.geometry for c in compartments if c.geometry is not None}
    return {geometry: _tables(geometry, scheme.ratios.tobytes()) for geometry in geometries}


@lru_cache(maxsize=4)
def _tables(geometry: Geometry, ratios: bytes) -> NDArray:
    roots, weights = gpd_roots(geometry == Geometry.SPHERE)
    return _engine.double.gpd_tables(roots, weights, np.frombuffer(ratios))


def _timings(gtab: PGSETable, groups: NDArray) -> NDArray:
    """Each measurement's (δ, Δ). An unweighted one borrows a timing from its group."""
    if not gtab.has_timing:
        return np.ones((len(gtab), 2))
    timings = np.column_stack([gtab.small_delta, gtab.big_delta]) * ENGINE_SCALE["s"]
    timed = (gtab.bvals > 0) & (timings[:, 0] > 0) & (timings[:, 0] <= timings[:, 1])
    spare = np.ones((groups.max() + 1, 2))
    spare[groups[timed]] = timings[timed]
    return np.where(timed[:, None], timings, spare[groups])


def _tensor_estimator(
    b: NDArray, bvecs: NDArray, precision: NDArray, groups: NDArray, echo_time: NDArray
) -> NDArray:
    """Weighted least squares from the log signal to the tensor, for a typical decay."""
    i, j = np.triu_indices(3)
    design = -b[:, None] * bvecs[:, i] * bvecs[:, j] * np.where(i == j, 1, 2)
    # b² absorbs the curvature of the decay, and TE the relaxation within a group.
    design = np.column_stack([design, b**2, echo_time])
    weights = precision / (1 + b) ** 2
    # Centring within groups removes their baselines.
    totals = np.stack([np.bincount(groups, weights**2 * column) for column in design.T], axis=1)
    design -= (totals / np.bincount(groups, weights**2)[:, None])[groups]
    return (np.linalg.pinv(design * weights[:, None], rtol=1e-6) * weights)[:6]
