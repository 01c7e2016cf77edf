"""The assumptions of a model with cells, and the rival model that relaxes each."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import StrEnum
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.errors import InputError
from dipy_cmm.acquisition.groups import timing_labels
from dipy_cmm.inference.attention.bounds import bound_contacts
from dipy_cmm.models import compartments as kinds
from dipy_cmm.models.fit import CompartmentFit
from dipy_cmm.models.model import CompartmentModel
from dipy_cmm.models.parameters import T2, Kind

Bounds = dict[str, tuple[float, float]]

_SPREAD = {kinds.Cylinder: kinds.CylinderGDR, kinds.Sphere: kinds.SphereGDR}
_TENSORS = (kinds.Ball, kinds.Zeppelin, kinds.Pancake)
# A train of oscillations is long, and leaves little time before the next one.
_SHORTEST_TRAIN, _LEAST_DUTY = 0.008, 0.6
_CYCLES = (1, 2, 4)
_MOST_TIMINGS_APART = 3
_HELD_SHARE = 0.1
_CEILINGS = 0.8 ** np.arange(7)  # to try for leaky cells, as shares of an ample one


class Assumption(StrEnum):
    """What a model takes for granted."""

    SEALED_WALLS = "sealed_walls"
    SHARED_T2 = "shared_t2"
    ONE_SIZE = "one_size"
    SIMPLE_OUTSIDE = "simple_outside"
    GAUSSIAN_PHASE = "gaussian_phase"
    PULSES = "pulses"  # that no volume has oscillating gradients unless the table says so
    NO_CROSS_TERMS = "no_cross_terms"  # with the imaging gradients, unless the table has them
    UNMIXED_VOXELS = "unmixed_voxels"  # that none has a share of its neighbours' orientations
    BOUNDS = "bounds"  # never blamed, but it competes with the others


class Fault(NamedTuple):
    """Something wrong with a scan, described by a few amplitudes that all voxels share.

    `undo` takes a model, the sample's data and the amplitudes. `step` is a small amplitude.
    """

    undo: Callable[[CompartmentModel, NDArray, NDArray], tuple[CompartmentModel, NDArray]]
    n_amplitudes: int
    step: float


class Rival(NamedTuple):
    """One way to relax an assumption. `relax` raises InputError where it does not apply."""

    assumption: Assumption
    relax: Callable[[CompartmentModel], CompartmentModel]
    fault: Fault | None = None


def relaxed(model: CompartmentModel, rivals: Iterable[Rival]) -> CompartmentModel | None:
    """The model with all these changes, unless it or the acquisition does not allow them."""
    try:
        for rival in rivals:
            model = rival.relax(model)
        model.check()
    except InputError:
        return None
    return model


def rivals_of(fit: CompartmentFit, leak_bounds: Bounds) -> Iterator[Rival]:
    """A rival for each assumption that the fit's model makes. See `bounds_for_leaks`."""
    model = fit.model
    extensions = model.options.extensions
    if not extensions.exact:
        yield Rival(Assumption.GAUSSIAN_PHASE, lambda m: m.with_options(restriction="exact"))
    if not extensions.separate:
        yield Rival(Assumption.SHARED_T2, _with_separate_t2)
    yield Rival(Assumption.ONE_SIZE, _with_spread)
    yield Rival(Assumption.SIMPLE_OUTSIDE, _with_freer_outside)
    if not extensions.exchange:
        yield _leaky(leak_bounds)
    for rows in _possible_trains(model):
        for cycles in _CYCLES:
            yield Rival(Assumption.PULSES, partial(_with_cycles, rows=rows, cycles=cycles))
    if bounds := _wider_bounds(fit):
        yield Rival(Assumption.BOUNDS, lambda m: m.with_options(bounds=m.options.bounds | bounds))


def bounds_for_leaks(fit: CompartmentFit) -> Bounds:
    """A lower ceiling on the radius, if leaky walls need one to be computed at these gradients.

    Leaky cells pass for larger sealed ones, so the ceiling may lie below the fitted radii.
    """
    model = fit.model
    radii = [name for name, each in model.parameters.items() if each.kind is Kind.RADIUS]
    if model.options.extensions.exchange or len(radii) != 1 or relaxed(model, [_leaky({})]):
        return {}
    low, high = model.parameters[radii[0]].bounds
    # A low ceiling is also much quicker.
    ample = min(2 * np.nanquantile(fit.maps.rows[radii[0]], 1 - _HELD_SHARE), high)
    for top in np.ceil(10 * ample * _CEILINGS) / 10:
        bounds = {radii[0]: (low, float(top))}
        if low < top < high and relaxed(model, [_leaky(bounds)]):
            return bounds
    return {}


def _leaky(bounds: Bounds) -> Rival:
    return Rival(
        Assumption.SEALED_WALLS,
        lambda m: m.with_options(exchange=True, bounds=m.options.bounds | bounds),
    )


def _with_separate_t2(model: CompartmentModel) -> CompartmentModel:
    if len(model.compartments) < 2:
        raise InputError("One compartment has one T2.")
    # What the user knows of the voxel's one T2 does not hold for each compartment's.
    options = model.options
    bounds, fixed = (
        {n: v for n, v in d.items() if n != T2.name} for d in (options.bounds, options.fixed)
    )
    return model.with_options(relaxation="separate", bounds=bounds, fixed=fixed)


def _with_spread(model: CompartmentModel) -> CompartmentModel:
    cells = {r: _SPREAD[type(c)]() for r, c in model.compartments.items() if type(c) in _SPREAD}
    if not cells:
        raise InputError("The model has no round cells of one size.")
    return _with_compartments(model, cells, model.default_fixed)


def _with_freer_outside(model: CompartmentModel) -> CompartmentModel:
    """A full tensor if the directions allow it, and no value that only the model itself fixes."""
    roles = [role for role, c in model.compartments.items() if type(c) in _TENSORS]
    roles = ["ec"] if "ec" in roles else roles[:1]
    fixed = {n: v for n, v in model.default_fixed.items() if model.parameters[n].role not in roles}
    tensors = {role: kinds.Tensor() for role in roles}
    for replacements in (tensors, {}):
        change = partial(_with_compartments, replacements=replacements, fixed=fixed)
        freer = relaxed(model, [Rival(Assumption.SIMPLE_OUTSIDE, change)])
        if freer and freer.n_parameters > model.n_parameters:
            return freer
    raise InputError("The space around the cells is as free as the acquisition allows.")


def _with_compartments(
    model: CompartmentModel,
    replacements: Mapping[str, kinds.Compartment],
    fixed: Mapping[str, float],
) -> CompartmentModel:
    """Other compartments and default fixed values, under the model's other constraints."""
    name, parts = model.name, model.name.split("-")
    for role, compartment in replacements.items():
        old, new = (_in_a_name(each) for each in (model.compartments[role], compartment))
        parts = [new if part == old.lower() or part == old else part for part in parts]
        name = "-".join(parts) if new in parts else f"{name}-{new}"
    kept = ("default_bounds", "in_vivo_bounds", "default_ties", "ceilings")
    declarations = {key: getattr(model, key) for key in kept}
    declarations |= {
        "name": name,
        "roles": model.compartments | dict(replacements),
        "default_fixed": fixed,
    }
    return CompartmentModel.redeclared(declarations, model.gtab, **model.options.to_dict())


def _in_a_name(compartment: kinds.Compartment) -> str:
    name = type(compartment).__name__
    return name[0].lower() + name[1:]


def _possible_trains(model: CompartmentModel) -> list[NDArray[np.bool_]]:
    """Sets of the measurements that are declared as pulses, but timed as oscillations are."""
    gtab = model.gtab
    if gtab.filled("cycles").any():
        return []  # whoever wrote the table knew of oscillations
    timed = (gtab.small_delta >= _SHORTEST_TRAIN) & (
        gtab.small_delta >= _LEAST_DUTY * gtab.big_delta
    )
    timed &= ~gtab.reference_mask & ~gtab.is_sampled & gtab.is_linear
    labels = timing_labels(gtab)
    apart = [timed & (labels == label) for label in np.unique(labels[timed])]
    return [timed] * bool(apart) + apart * (1 < len(apart) <= _MOST_TIMINGS_APART)


def _with_cycles(model: CompartmentModel, rows: NDArray, cycles: int) -> CompartmentModel:
    return model.with_options(model.gtab.replace(cycles=rows * float(cycles)))


def _wider_bounds(fit: CompartmentFit) -> Bounds:
    """Each bound that holds many voxels, moved twice as far as a finding would advise."""
    bounds: Bounds = {}
    for contact in bound_contacts(fit, {}):
        if contact.voxels < _HELD_SHARE * contact.where.size:
            continue
        for name, (low, high) in (contact.wider_bounds or {}).items():
            upper = contact.side == "upper"
            target = (high if upper else low) ** 2 / contact.value
            target = float(np.clip(target, *fit.model.parameters[name].limits))
            low, high = bounds.get(name, (low, high))
            bounds[name] = (low, target) if upper else (target, high)
    return bounds
