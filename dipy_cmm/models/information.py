"""What an acquisition can tell about given tissues, before any data is taken."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dipy_cmm import _engine
from dipy_cmm._engine.layout import Layout, Solution, Spread
from dipy_cmm._support.errors import InputError
from dipy_cmm.acquisition.btensors import axial_tensors
from dipy_cmm.acquisition.groups import (
    baseline_labels,
    cluster,
    independent_directions,
    mixing_labels,
    shell_labels,
    timing_labels,
)
from dipy_cmm.acquisition.table import REFERENCE_B, TIME_TOLERANCE, PGSETable
from dipy_cmm.models import signals
from dipy_cmm.models.parameters import Kind
from dipy_cmm.models.scheme import lay_out
from dipy_cmm.models.signal_model import SignalModel
from dipy_cmm.models.starts import random_starts
from dipy_cmm.models.tissue import typical_value

# Cross terms with the imaging gradients, and motion correction, turn directions by about this.
_DIRECTION_JITTER = np.radians(3)
# No model of up to five compartments lacks directions once there are this many.
_ENOUGH_DIRECTIONS = 30


def spread_at(
    model: SignalModel,
    values: Mapping[str, NDArray],
    evecs: NDArray,
    baselines: NDArray,
    sigma: float,
) -> tuple[Solution, Spread]:
    """The information in data from these tissues, and the scatter that fits of them would have.

    Parameters
    ----------
    values : mapping of name to array
        Complete, as from `signals.complete`. They are moved inside the model's bounds.
    baselines : (..., groups) ndarray
    sigma : float
        In the units of `baselines`.
    """
    _, slots, frames = signals.engine_tissue(model.space, values, evecs)
    solution = _solution_at(model, model.layout, slots, frames, baselines, sigma)
    return solution, solution.spread


def _solution_at(
    model: SignalModel,
    layout: Layout,
    slots: NDArray,
    frames: NDArray,
    baselines: ArrayLike,
    sigma: ArrayLike,
) -> Solution:
    space, count = model.space, len(slots)
    n_groups = model.groups.max() + 1
    levels = np.array(np.broadcast_to(np.reshape(baselines, (-1, n_groups)), (count, n_groups)))
    floor = model.options.noise_floor
    maps = {
        name: slots[:, space.slot_of[name]] / space.scale[space.slot_of[name]]
        for name in space.fixed
    }
    maps |= {
        "sigma": np.ravel(sigma),
        "noise_floor": np.asarray(0 if floor is None else np.nanmean(floor)),
    }
    if "s0" in model.options.fixed:
        maps["s0"] = levels[:, 0]
    # The information does not depend on the samples, only on their scale.
    data = np.ascontiguousarray(levels[:, model.groups], dtype=float)
    batch = model.options.batch(space, data, maps)
    return _engine.double.curvature_at(
        layout, batch, slots, frames, levels.astype(float, order="C")
    )


def refuse_undeterminable(model: SignalModel) -> None:
    """Raise if some change of the parameters leaves every measurement as it is, in any tissue.

    The table is judged as it was planned: what only the scanner's jitter tells apart is lost in
    any real noise.
    """
    gtab, space = model.gtab, model.space
    if len(gtab) < model.n_parameters:
        raise InputError(
            f"{model.name} has {model.n_parameters} unknowns, {model.groups.max() + 1} of them "
            f"baselines, but the acquisition has only {len(gtab)} measurements. Fix some "
            'parameters, choose a simpler model or, if echo times vary, use baseline="t2".'
        )
    n_free = len(space.free)
    if not n_free + len(space.structure.rotations):
        return
    planned = _as_planned(gtab)
    precision, rule = model.options.precision(gtab), model.layout.baseline_rule
    layout = lay_out(space, planned, model.groups, precision, baseline_rule=rule)
    slots, frames = _typical_tissues(model)
    baselines = np.full(model.groups.max() + 1, np.clip(1, *model.options.bounds.get("s0", (0, 2))))
    solution = _solution_at(model, layout, slots, frames, baselines, baselines[0])
    usable = np.isfinite(solution.sigma)
    if not usable.any():
        return
    strengths, directions = np.linalg.eigh(solution.information[usable])
    # At unit SNR, so that this is a matter of rounding alone.
    blind = strengths < 1e-14 * len(gtab) * gtab.averages.max()
    if not blind.any(axis=1).all():
        return
    tissue = blind.sum(axis=1).argmin()
    involved = np.linalg.norm(directions[tissue][:, blind[tissue]], axis=1) > 0.02
    names = [str(space.keys[s]) for s, hit in zip(space.free, involved, strict=False) if hit]
    axes = bool(involved[n_free:].any())
    raise InputError(
        f"This acquisition cannot determine {' and '.join(names + ['the axes'] * axes)} of "
        f"{model.name}. It needs {_missing(model, planned, names)}. "
        "Otherwise fix a parameter (fixed=, --fixed) or choose a simpler model."
    )


def _typical_tissues(model: SignalModel) -> tuple[NDArray, NDArray]:
    """A few unremarkable points of the parameter space."""
    space = model.space
    typical = {
        name: np.array([typical_value(values)])
        for name, values in model.options.fixed.items()
        if np.ndim(values) and name != "s0"
    }
    starts = random_starts(space, 6)
    lower, upper = space.limits(typical, len(starts.positions))
    slots = _engine.double.place(model.layout, lower, upper, 0.2 + 0.6 * starts.positions)
    return slots, starts.rotations


def _as_planned(gtab: PGSETable) -> PGSETable:
    """The table with one b for each shell, and likewise for timings and directions."""
    bvals = gtab.bvals[_firsts(shell_labels(gtab))]
    # Many scanners report b=0 as 5 or 10 s/mm².
    bvals[gtab.bvals <= min(REFERENCE_B, 0.015 * gtab.bvals.max())] = 0
    # A b=0 row may carry no timing or direction, so it must not inherit a weighting.
    bvals[gtab.bvals < 1] = 0
    directed = (bvals > 0) & gtab.bvecs.any(axis=1)
    changes: dict[str, Any] = {"bvals": bvals, "bvecs": _planned_directions(gtab.bvecs, directed)}
    if gtab.btens is not None:
        # Cross terms are jitter too, but planar and spherical encoding is planned.
        shapes = gtab.btens / np.maximum(gtab.bvals, 1)[:, None, None]
        lines = axial_tensors(bvals, changes["bvecs"])
        spread = ~gtab.is_linear[:, None, None]
        changes["btens"] = np.where(spread, shapes * bvals[:, None, None], lines)
    rows = _firsts(timing_labels(gtab))
    for name in ("small_delta", "big_delta", "rise_time", "cycles"):
        if getattr(gtab, name) is not None:
            changes[name] = getattr(gtab, name)[rows]
    if gtab.echo_time is not None:
        rows = _firsts(cluster(gtab.echo_time, absolute=TIME_TOLERANCE))
        changes["echo_time"] = gtab.echo_time[rows]
    return gtab.replace(**changes)


def _firsts(labels: NDArray) -> NDArray:
    """For each row, the first row with its label."""
    return np.unique(labels, return_index=True)[1][labels]


def _planned_directions(bvecs: NDArray, weighted: NDArray) -> NDArray:
    """Make directions that are nearly in one plane, or nearly alike, exactly so."""
    directions, pending = bvecs.copy(), weighted.copy()
    normal = np.linalg.eigh(bvecs[weighted].T @ bvecs[weighted])[1][:, 0]
    heights = bvecs[weighted] @ normal
    if np.all(abs(heights) < np.sin(_DIRECTION_JITTER)):
        directions[weighted] -= np.outer(heights, normal)
        directions[weighted] /= np.sqrt(1 - heights**2)[:, None]
    for _ in range(_ENOUGH_DIRECTIONS):
        # Opposite directions measure the same thing.
        first = directions[pending.argmax()].copy()
        alike = pending & (abs(directions @ first) > np.cos(2 * _DIRECTION_JITTER))
        directions[alike] = first
        pending &= ~alike
    return directions


def _missing(model: SignalModel, gtab: PGSETable, names: list[str]) -> str:
    """What the planned table lacks for the parameters in `names`."""
    weighted = gtab.bvals > 0
    if not weighted.any():
        return "diffusion-weighted measurements"
    n_directions = independent_directions(gtab)
    n_timings = len(set(timing_labels(gtab)[weighted]))
    n_shells = len(set(gtab.bvals[weighted]))
    kinds = {model.parameters[name].kind for name in names}
    has_radius = bool(kinds & {Kind.RADIUS, Kind.SHAPE, Kind.EXCHANGE_RATE})
    needs = []
    relaxes = kinds & {Kind.RELAXATION_TIME, Kind.RELAXATION_DIFFERENCE}
    if relaxes and len(np.unique(gtab.echo_time)) < 2:
        needs.append("a second echo time")
    elif Kind.RELAXATION_TIME in kinds and baseline_labels(gtab).max() == mixing_labels(gtab).max():
        needs.append("two echo times at one mixing time, since each mixing time has its own S0")
    if model.space.structure.rotations and n_directions < 6:
        needs.append(f"at least 6 independent gradient directions (it has {n_directions})")
    if has_radius and n_timings < 2:
        needs.append("a second diffusion time")
    if needs:
        return " and ".join(needs)
    if len(set(zip(model.groups, gtab.bvals, strict=True))) == model.groups.max() + 1:
        return "a b=0 measurement or a second b-value at each echo time"
    return f"more b-values (it has {n_shells} above 0){' or diffusion times' * has_radius}"
