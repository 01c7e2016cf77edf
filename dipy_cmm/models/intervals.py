"""Confidence intervals that look beyond the curvature at the optimum, where it is in doubt.

Each end starts from the standard error. It moves out to any point that the search met and that
fits nearly as well, and to where the profile likelihood says if the value is not sharp.

An unknown that the data hardly determines, such as a faint compartment's diffusivity, is free to
fit the noise, and the likelihood ratio then outgrows χ² with one degree of freedom (Davies,
Biometrika 1977). Such voxels, and all rival optima, are judged with two, and voxels with four
such unknowns with three.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dipy_cmm import _engine
from dipy_cmm._engine.layout import Batch, Layout, Likelihood, ProfilePlan, Rivals, Rule, Solution
from dipy_cmm.models.parameters import Kind
from dipy_cmm.models.space import ParameterSpace

LEVEL = 0.95
# The cost is close to a parabola while every interval is under this share of its value.
_LOOSE = 0.27
# Beyond this share the cost is skewed, and ends without a profile get a margin at this rate.
_UNSKEWED, _SKEW = 0.06, 0.5
# Beyond this share, a value is free to fit the noise.
_HARDLY_DETERMINED = 0.6
# Beside a loose value, one that is this sharp goes without a profile. The limit falls to the
# second share as the other value becomes free to fit the noise.
_SHARP = 0.15, 0.025
# The threshold over that of one degree of freedom, by the number of unknowns that are so free.
_THRESHOLDS = special.chdtri([1, 2, 2, 2, 3], 1 - LEVEL) / special.chdtri(1, 1 - LEVEL)
_TWO_DEGREES = _THRESHOLDS[1]
_LOOSE_ROTATION = np.radians(5)


@lru_cache(maxsize=16)
def _t_quantiles(most_freedom: int, level: float) -> NDArray:
    return special.stdtrit(np.arange(most_freedom + 1).clip(1), (1 + level) / 2)


def quantile(freedom: NDArray, sigma_free: bool, level: float = LEVEL) -> NDArray:
    """An interval's half-width in standard errors: by Student's t if σ was estimated."""
    if not sigma_free:
        return np.full(freedom.shape, special.ndtri((1 + level) / 2))
    freedom = np.maximum(freedom, 1).astype(np.intp)
    return _t_quantiles(int(freedom.max(initial=1)), level)[freedom]


def no_rivals(layout: Layout, count: int, n_fitted: int) -> Rivals:
    """Room for the search to note the optima that lie within an interval's threshold."""
    size = np.array([len(layout.scheme.source)])
    freedom = np.maximum(size - n_fitted, 1)
    rise = quantile(freedom, layout.sigma_free) ** 2 / 2 * (size / freedom) ** layout.sigma_free
    values, gaps = np.zeros((2, len(layout.structure.slots), 2, count)).transpose(0, 3, 1, 2)
    return Rivals(values, gaps, _in_cost(layout, _TWO_DEGREES * rise, size)[0])


def _in_cost(layout: Layout, rise: NDArray, n_samples: NDArray) -> NDArray:
    """A rise of χ²/2 as one of the cost, which is χ²'s logarithm if σ follows the residuals."""
    if layout.sigma_free and layout.likelihood != Likelihood.RICIAN:
        return n_samples / 2 * np.log1p(2 * rise / n_samples)
    return rise


def slot_reaches(
    space: ParameterSpace,
    layout: Layout,
    batch: Batch,
    solution: Solution,
    *,
    reach: NDArray,
    rise: NDArray,
    rivals: Rivals,
    wanted: NDArray,
) -> tuple[NDArray, NDArray]:
    """How far each slot's interval reaches.

    Parameters
    ----------
    reach : (slot, voxel) ndarray
        The half-width that the curvature gives.
    rise : (voxel,) ndarray
        Of χ²/2 at that half-width.
    rivals : Rivals
    wanted : (slot, voxel) ndarray of bool
        The values that are worth a profile.

    Returns
    -------
    distances : (slot, 2, voxel) ndarray
        From each value to its interval's ends.
    widening : (slot, voxel) ndarray
        The factor by which the standard error falls short of what was found.
    """
    values, varying = solution.values.T, np.flatnonzero(space.varies).tolist()
    sizes = {slot: _size(space, layout, slot, values[slot]) for slot in _profiled_slots(space)}
    loosest, n_free = _looseness(space, solution, reach, sizes)
    sharp = np.interp(loosest + n_free, (_LOOSE, _HARDLY_DETERMINED), _SHARP, left=np.inf)
    factor = _THRESHOLDS.take(n_free, mode="clip")
    wider, tried = reach * np.sqrt(factor), np.zeros((len(values), 2, len(rise)))
    for slot, size in sizes.items():
        value, doubtful = values[slot], wider[slot] > sharp * size
        if _kind(space, slot) == Kind.RELAXATION_TIME:
            doubtful |= wider[slot] > _LOOSE * value
        doubtful &= wanted[slot]
        # An interval that passes a bound already holds all that lies on that side.
        tried[slot, 0] = wider[slot] * (doubtful & (value - wider[slot] > batch.lower[:, slot]))
        tried[slot, 1] = wider[slot] * (doubtful & (value + wider[slot] < batch.upper[:, slot]))

    own_rise, rival_rise = (
        _in_cost(layout, times * rise, solution.n_samples) for times in (factor, _TWO_DEGREES)
    )
    responses, firsts = solution.spread.responses, tried.transpose(2, 0, 1)
    plan = ProfilePlan(solution.points, solution.values, responses, firsts, own_rise)
    found = _engine.single.profile(layout, batch, plan).transpose(1, 2, 0)
    for slot in varying:
        np.maximum(found[slot], wider[slot], out=found[slot])
        _reach_rivals(found[slot], rivals, slot, values[slot], wider[slot], own_rise, rival_rise)
    if len(space.compartments) == 2:
        found[1], tried[1] = found[0, ::-1], tried[0, ::-1]

    widening = np.ones(reach.shape)
    margin = _SKEW * (loosest.clip(_UNSKEWED, _LOOSE) - _UNSKEWED)
    for slot in varying:
        np.fmax(found[slot].sum(axis=0) / (2 * reach[slot]), 1, out=widening[slot])
        np.maximum(found[slot], reach[slot] * (1 + margin * (tried[slot] == 0)), out=found[slot])
    return found, widening


def _looseness(
    space: ParameterSpace, solution: Solution, reach: NDArray, sizes: dict[int, NDArray]
) -> tuple[NDArray, NDArray]:
    """Each voxel's largest reach over its size, and how many unknowns are free to fit the noise."""
    loosest, n_free = np.zeros(reach.shape[1]), np.zeros(reach.shape[1], np.uint8)
    for slot, size in sizes.items():
        looseness = reach[slot] / size
        np.fmax(loosest, looseness, out=loosest)
        # The signal is linear in the fractions, so they keep to χ².
        if space.structure.slots[slot].rule != Rule.FRACTION:
            n_free += looseness > _HARDLY_DETERMINED
    for axis in space.structure.rotations:
        n_free += solution.spread.rotations[:, axis, axis] > _LOOSE_ROTATION**2
    return loosest, n_free


def _reach_rivals(
    ends: NDArray,
    rivals: Rivals,
    slot: int,
    value: NDArray,
    reach: NDArray,
    own_rise: NDArray,
    rival_rise: NDArray,
) -> None:
    """Move a slot's two `ends` out to the other optima, in place.

    The best optimum's profile accounts for a rival on its slopes. Any other has an interval of its
    own, taken to be as wide.
    """
    gap, distance = rivals.gaps[:, slot].T, rivals.values[:, slot].T - value
    distance[0] *= -1
    apart = (gap > 0) & (distance > (0.1 + 1.2 * np.sqrt(gap / own_rise)) * ends)
    np.fmax(ends, apart * (distance + reach * np.sqrt(1 - gap / rival_rise)), out=ends)


def _kind(space: ParameterSpace, slot: int) -> Kind | None:
    parameter = space.slot_parameter(slot)
    return parameter.kind if parameter else None


def _size(space: ParameterSpace, layout: Layout, slot: int, value: NDArray) -> NDArray:
    """The distance over which the signal bends: that to 0, or to 1 for a fraction."""
    kind = _kind(space, slot)
    if kind in (Kind.RELAXATION_DIFFERENCE, Kind.RELAXATION_TIME):
        # The signal bends with the rate, for which 0 is nothing special.
        per_rate = value**2 if kind == Kind.RELAXATION_TIME else np.ones(value.shape)
        return per_rate / layout.scheme.echo_time.std().clip(min=1e-3)
    is_fraction = space.structure.slots[slot].rule == Rule.FRACTION
    return np.minimum(value, 1 - value) if is_fraction else abs(value)


def _profiled_slots(space: ParameterSpace) -> list[int]:
    """The slots that vary and are reported. Of two fractions, the second mirrors the first."""
    slots = {slot for slot in space.slot_of.values() if space.varies[slot]}
    return sorted(slots - {1} if len(space.compartments) == 2 else slots)
