"""A model and an acquisition as the engine wants them: in its units, and as sorted rows."""

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._engine.layout import BaselineRule, Layout, Likelihood, Scheme
from dipy_cmm._support.errors import InputError
from dipy_cmm.acquisition.table import PGSETable
from dipy_cmm.acquisition.waveforms import Waveform, paired_lobes
from dipy_cmm.models.compartments import declared_kernels
from dipy_cmm.models.encodings import ELEMENTS, encodings, first_parts
from dipy_cmm.models.parameters import ENGINE_SCALE
from dipy_cmm.models.space import ParameterSpace
from dipy_cmm.models.tables import TABLES, Table


def require_timing(space: ParameterSpace, gtab: PGSETable) -> None:
    """Raise if a compartment is restricted and the table does not give every waveform."""
    restricted = [type(c).__name__ for c in space.compartments.values() if c.restricted]
    if restricted and gtab.lacks_shape.any():
        row = int(np.argmax(gtab.lacks_shape))
        remedy = "the waveform itself (waveform_table, --waveform)"
        if not gtab.is_linear.all():
            remedy += ", with a file for each shape of b-tensor, the linear one included"
        elif not gtab.filled("cycles")[row]:
            remedy += ", or a cosine train's cycles and rise_time (--cycles, --rise_time)"
        raise InputError(
            f"{restricted[0]} depends on the shape of the gradient waveform. That of measurement "
            f"{row + 1} is no pair of plain pulses, and is not given. Give {remedy}. Gaussian "
            "models, such as zeppelin-ball, need no shape."
        )
    if restricted and not gtab.has_timing:
        raise InputError(
            f"{restricted[0]} depends on the pulse timing, which the acquisition "
            "lacks. Give small_delta and big_delta (--small_delta and --big_delta)."
        )
    space.extensions.require(gtab, restricted=bool(restricted))
    if restricted and any(waveform.turns for waveform in gtab.shapes[0]):
        for compartment in space.compartments.values():
            tables = [TABLES[name] for name in declared_kernels()[compartment.kernel].tables]
            if any(table.needs_timing and not table.may_turn for table in tables):
                raise InputError(
                    f"{type(compartment).__name__} takes only waveforms along one axis, but some "
                    "of these turn. Spheres and parallel cylinders take any."
                )


def lay_out(
    space: ParameterSpace,
    gtab: PGSETable,
    groups: NDArray | None = None,
    precision: NDArray | None = None,
    *,
    floor: NDArray | None = None,
    likelihood: Likelihood = Likelihood.GAUSSIAN,
    baseline_rule: BaselineRule = BaselineRule.FITTED,
    sigma_free: bool = False,
) -> Layout:
    """The engine's layout. Prediction needs only `space` and `gtab`.

    A fit also needs each measurement's baseline group, and σ over its noise. `floor` is its
    noise floor over the voxel's, if that does not follow the noise.
    """
    require_timing(space, gtab)
    groups = np.zeros(len(gtab), dtype=np.intp) if groups is None else groups
    precision = np.ones(len(gtab)) if precision is None else precision
    scheme = _scheme(space, gtab, groups, precision, 1 / precision if floor is None else floor)
    names = {name for t in space.structure.terms for name in declared_kernels()[t.kernel].tables}
    tables = {name: _table(TABLES[name], space, scheme) for name in names}
    if not scheme.linear:
        rows = scheme.source[scheme.row_start[:-1]]
        tables["encodings"] = encodings(
            gtab.btens[rows] * ENGINE_SCALE["s/mm²"],
            gtab.filled("waveform_axes")[rows],
            first_parts(scheme.waveforms)[scheme.waveform] * gtab.is_sampled[rows],
            _along_vectors(gtab)[rows],
        )
    return Layout(space.structure, scheme, tables, likelihood, baseline_rule, sigma_free)


def _table(table: Table, space: ParameterSpace, scheme: Scheme) -> NDArray:
    if table.by_row:
        return table.build(scheme, space.largest_radius, space.leaky_limits)
    return table.build(scheme.waveforms)


def _scheme(
    space: ParameterSpace, gtab: PGSETable, groups: NDArray, precision: NDArray, floor: NDArray
) -> Scheme:
    terms = space.structure.terms
    b = gtab.bvals * ENGINE_SCALE["s/mm²"]
    q = np.sqrt(b)[:, None] * gtab.bvecs
    echo_time = np.zeros_like(b) if gtab.echo_time is None else gtab.echo_time * ENGINE_SCALE["s"]
    restricted = any(c.restricted for c in space.compartments.values())
    waveforms, waveform = _waveforms(gtab, groups, restricted)
    tensors = gtab.filled("btens") * ENGINE_SCALE["s/mm²"]
    b_matrix = tensors[:, *ELEMENTS]
    linear = bool(_along_vectors(gtab).all())

    # What the model can tell apart, in the order by which rows are sorted.
    features = [groups, waveform]
    if any(term.relaxation is not None for term in terms):
        features.append(echo_time)
    features += [b, precision, floor, gtab.reference_mask]
    if any(declared_kernels()[term.kernel].directional and not term.isotropic for term in terms):
        features += list(b_matrix.T)
        if restricted and gtab.waveform_axes is not None:
            features += list(gtab.waveform_axes.reshape(-1, 9).T)
    elif not linear and any("powder_average" in declared_kernels()[t.kernel].tables for t in terms):
        features += list(np.linalg.eigvalsh(tensors).round(9).T)
    source = np.lexsort(features[::-1])
    is_first = np.r_[True, np.diff(np.array(features)[:, source], axis=1).any(axis=0)]
    row_start, first = np.flatnonzero(is_first), source[is_first]

    estimator = _tensor_estimator(b, tensors, precision, groups, echo_time)
    return Scheme(
        source=source.astype(np.intc),
        row_start=np.r_[row_start, len(b)].astype(np.intc),
        group_start=np.r_[0, np.cumsum(np.bincount(groups[first]))].astype(np.intc),
        b=b[first],
        q=np.ascontiguousarray(q[first]),
        b_matrix=np.ascontiguousarray(b_matrix[first]),
        linear=linear,
        echo_time=echo_time[first],
        precision=precision[first],
        floor=floor[first],
        is_reference=gtab.reference_mask[first].astype(np.intc),
        waveform=waveform[first].astype(np.intc),
        waveforms=waveforms,
        tensor_estimator=np.ascontiguousarray(np.add.reduceat(estimator.T[source], row_start)),
    )


def _along_vectors(gtab: PGSETable) -> NDArray[np.bool_]:
    """The measurements whose b and vector say all that their b-matrix does."""
    lines = gtab.gradients[:, :, None] * gtab.bvecs[:, None]
    return abs(gtab.filled("btens") - lines).max(axis=(1, 2)) <= 1e-7 * gtab.bvals


def _waveforms(
    gtab: PGSETable, groups: NDArray, restricted: bool
) -> tuple[tuple[Waveform, ...], NDArray]:
    """The waveforms and each measurement's place. One that has none borrows from its group."""
    if not restricted or not gtab.shapes[0]:
        return (paired_lobes(1.0, 1.0),), np.zeros(len(gtab), dtype=np.intp)
    waveforms, places = gtab.shapes
    spare = np.zeros(groups.max() + 1, dtype=np.intp)
    spare[groups[places >= 0]] = places[places >= 0]
    return waveforms, np.where(places >= 0, places, spare[groups])


def _tensor_estimator(
    b: NDArray, tensors: NDArray, precision: NDArray, groups: NDArray, echo_time: NDArray
) -> NDArray:
    """Weighted least squares from the log signal to the tensor, for a typical decay."""
    i, j = np.triu_indices(3)
    design = -tensors[:, i, j] * np.where(i == j, 1, 2)
    # b² absorbs the curvature of the decay, and TE the relaxation within a group.
    design = np.column_stack([design, b**2, echo_time])
    weights = precision / (1 + b) ** 2
    # Centring within groups removes their baselines.
    totals = np.stack([np.bincount(groups, weights**2 * column) for column in design.T], axis=1)
    design -= (totals / np.bincount(groups, weights**2)[:, None])[groups]
    return (np.linalg.pinv(design * weights[:, None], rtol=1e-6) * weights)[:6]
