"""A prior that the user states: a normal distribution for each of some parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dipy_cmm._engine.layout import Batch, Prior
from dipy_cmm._support.errors import InputError
from dipy_cmm.models.extensions import choose_parameter
from dipy_cmm.models.space import ParameterSpace

Stated = dict[str, tuple[float, float]]


def checked_statement(prior: Mapping[str, Any], space: ParameterSpace) -> Stated:
    """Each parameter's mean and standard deviation, under its proper name."""
    if not prior:
        raise InputError('The prior names no parameter. Write it as in {"ic_radius": (8, 2)}.')
    stated = {}
    for given, pair in prior.items():
        name = choose_parameter(given, space.parameters)
        parameter = space.parameters[name]
        try:
            mean, deviation = map(float, () if isinstance(pair, str) else pair)
        except (TypeError, ValueError):
            raise InputError(
                f"The prior of {name} must be two numbers, (mean, sd), not {pair!r}."
            ) from None
        if not space.varies[space.slot_of[name]]:
            raise InputError(f"{name} is fixed, so it cannot have a prior. Give it bounds too.")
        if not 0 < deviation < np.inf:
            raise InputError(
                f"The prior's standard deviation of {name} must be positive and finite, not "
                f"{deviation:g}. To hold it at one value, fix it."
            )
        parameter.checked(mean)
        low, high = parameter.bounds
        if not low <= mean <= high:
            raise InputError(
                f"The prior's mean of {name}, {mean:g}, lies outside its bounds, {low:g} to "
                f"{high:g} {parameter.unit}".rstrip()
                + "."
            )
        stated[name] = mean, deviation
    return stated


def check_samplable(prior: str | Stated) -> Stated:
    """A checked prior, unless it is one that the sampler cannot use."""
    if isinstance(prior, str):
        raise InputError(
            f"The sampler cannot use a {prior} prior, and the fit with that prior already gives "
            "posterior means and intervals. Sample without a prior, or with a stated one."
        )
    return prior


def under_prior(
    function: Callable[..., Any], stated: Stated, space: ParameterSpace, batch: Batch, *others: Any
) -> Any:
    """``function(batch, *others)``, with the prior in the batch."""
    return function(batch._replace(prior=on_slots(stated, space, batch)), *others)


def on_slots(stated: Stated, space: ParameterSpace, batch: Batch) -> Prior:
    """The prior as the engine takes it. Tied parameters share a slot, and multiply their priors."""
    precision, pull = np.zeros((2, len(space.keys)))
    for name, (mean, deviation) in stated.items():
        slot = space.slot_of[name]
        weight = (deviation * space.scale[slot]) ** -2
        precision[slot] += weight
        pull[slot] += weight * mean * space.scale[slot]
    parts = pull / np.where(precision > 0, precision, 1), np.diag(precision)
    return Prior(*(np.broadcast_to(part, (len(batch.data), *part.shape)) for part in parts))
