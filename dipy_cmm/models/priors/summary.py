"""From posteriors over the positions to the maps of a fit: values, errors, intervals and marks."""

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dipy_cmm import _engine
from dipy_cmm._engine.layout import Batch, Layout, Points, Sites, Solution
from dipy_cmm.models.estimator import Estimator, Status, finished_maps
from dipy_cmm.models.parameters import Kind
from dipy_cmm.models.priors.mixture import Mixture, Posteriors
from dipy_cmm.models.space import ParameterSpace
from dipy_cmm.models.uncertainty import Mark, cones, flags

_NUDGE = 1e-6
_QUANTILE_95 = special.ndtri(0.975)
# Of the range between the bounds. A uniform distribution has 0.29.
_WIDEST_ERROR = 0.22
# Paulson's approximation holds for shapes down to 0.7.
_WIDEST_BETA = 1 / (9 * 0.7)


def summarise(
    estimator: Estimator,
    batch: Batch,
    own: Sites,
    found: Posteriors,
    points: Points,
    shared_errors: NDArray,
) -> dict[str, NDArray]:
    """Every array of a `CompartmentFit`.

    The `own` sites hold nothing from other voxels. `shared_errors` has a covariance for each class.
    """
    space = estimator.space
    positions, covariance, within = _moments(found)
    covariance += np.einsum("vk,kij->ijv", found.memberships, shared_errors)
    slots = _placed(estimator.layout, batch, positions)
    alone = _covariance_alone(own, found.memberships, positions, batch, slots)
    values, ranges = space.named(slots) | space.derived_values(slots), _ranges(space, batch)
    maps, loose = {}, np.zeros(len(batch.data), dtype=bool)
    for name, nudged in values.items():
        value, slope = nudged[0], (nudged[1:] - nudged[0]) / _NUDGE
        varies = name not in space.slot_of or space.varies[space.slot_of[name]]
        error = np.sqrt(_variance(slope, covariance)) if varies else np.zeros(len(value))
        low, high = ranges[name]
        wide = error > np.where(np.isinf(high), abs(value), _WIDEST_ERROR * (high - low)) + 1e-12
        maps[name], maps[f"{name}_stderr"] = value, np.where(wide, np.inf, error)
        maps[f"{name}_marks"] = flags(wide, Mark.UNDETERMINED)
        if varies:
            maps[f"{name}_lower"], maps[f"{name}_upper"] = _interval(value, error, low, high)
            kept = (_variance(slope, within) + 1e-100) / (_variance(slope, alone) + 1e-100)
            maps[f"{name}_prior_share"] = (1 - kept).clip(0, 1).astype(np.float32)
        loose |= wide

    # Only the axes, the baselines and σ are left to fit.
    held = batch._replace(lower=slots[0], upper=slots[0], prior=None)
    solution = estimator.descend(held, points)
    maps |= _signal_maps(estimator, batch, solution)
    loose |= np.isinf(maps["cone"][:, list(space.structure.axes)]).any(axis=1)
    is_unusable = np.isnan(solution.sigma + found.log_evidence)
    return finished_maps(maps, flags(loose, Status.UNDETERMINED), is_unusable, batch)


def _signal_maps(estimator: Estimator, batch: Batch, solution: Solution) -> dict[str, NDArray]:
    """All that does not describe the tissue."""
    freedom = np.maximum(solution.n_samples - estimator.n_fitted, 1)
    excess, sigma_free = np.maximum(solution.chi_square, 0) / freedom, estimator.layout.sigma_free
    inflation, s0 = np.maximum(excess, 1), solution.baselines[:, 0].copy()
    s0_variance = abs(solution.spread.first_baseline) * (batch.lowest_s0 < batch.highest_s0)
    axes = estimator.space.structure.axes if estimator.axes_are_unique else ()
    return {
        "s0": s0,
        "s0_stderr": s0 * np.sqrt(s0_variance * inflation),
        "s0_marks": np.zeros(len(s0), np.uint8),
        "sigma": solution.sigma.copy(),
        "sigma_stderr": solution.sigma / np.sqrt(2 * freedom) * sigma_free,
        "sigma_marks": np.zeros(len(s0), np.uint8),
        "evecs": solution.points.frames.mT,
        "cone": cones(solution.spread.rotations, inflation, axes),
        "baselines": solution.baselines,
        "noise_floor": batch.noise_floor.copy(),
        "rmse": solution.rmse,
        "misfit": np.sqrt(excess),
        "log_likelihood": solution.log_likelihood,
        "n_samples": solution.n_samples.astype(np.int32),
    }


def _moments(found: Posteriors) -> tuple[NDArray, NDArray, NDArray]:
    """The positions' mean, their covariance, and its part within classes. Voxels come last."""
    weights, positions, spread = (
        np.moveaxis(part, 0, -1) for part in (found.memberships, *found.classes[1:])
    )
    mean = np.einsum("kv,kiv->iv", weights, positions)
    offsets = positions - mean
    within = np.einsum("kv,kijv->ijv", weights, spread)
    return mean, within + np.einsum("kiv,kjv->ijv", offsets * weights[:, None], offsets), within


def _placed(layout: Layout, batch: Batch, positions: NDArray) -> NDArray:
    """The slots' values at the positions, and then with each position nudged."""
    positions = np.minimum(positions, 1 - _NUDGE)
    nudges = _NUDGE * np.eye(len(positions) + 1, len(positions), -1)
    limits = batch.lower, batch.upper
    return np.stack([_engine.double.place(layout, *limits, positions.T + n).T for n in nudges]).mT


def _covariance_alone(
    sites: Sites, memberships: NDArray, positions: NDArray, batch: Batch, slots: NDArray
) -> NDArray:
    """What the positions' covariance would be, about the same place, under the flat prior."""
    size, count = positions.shape
    information = np.einsum("vk,vkij->ijv", memberships, sites.information, order="C")
    if batch.prior is not None:
        slopes = (slots[1:] - slots[0]) / _NUDGE
        stated = np.einsum("ivs,vss,jvs->ijv", slopes, batch.prior.precision, slopes)
        values, vectors = np.linalg.eigh(np.nan_to_num(information - stated).T)
        information = ((vectors * values.clip(0)[:, None]) @ vectors.mT).T.copy()
    site = Sites(
        np.zeros((count, 1)),
        positions.T[:, None],
        np.zeros((count, 1, size)),
        np.moveaxis(information, -1, 0)[:, None],
    )
    alone = _engine.single.combine(site, Mixture.flat(size).gaussians()).covariance
    return np.moveaxis(alone[:, 0], 0, -1)


def _variance(slope: NDArray, covariance: NDArray) -> NDArray:
    return abs(np.einsum("iv,iv->v", slope, np.einsum("ijv,jv->iv", covariance, slope)))


def _ranges(space: ParameterSpace, batch: Batch) -> dict[str, tuple[NDArray, NDArray]]:
    """What each parameter and derived quantity cannot leave."""
    lows, highs = space.named(batch.lower), space.named(batch.upper)
    ranges = {name: (lows[name], highs[name]) for name in lows}
    for name, quantity in space.derived.items():
        ranges[name] = np.zeros(1), np.full(1, 1 if quantity.kind is Kind.ANISOTROPY else np.inf)
    return ranges


def _interval(value: NDArray, error: NDArray, low: NDArray, high: NDArray) -> tuple[NDArray, ...]:
    """Of the Beta distribution with this mean and error, or the log-normal if the range is open."""
    if not error.any():
        return value.copy(), value.copy()
    below, z = np.maximum(value - low, 1e-100), _QUANTILE_95
    if np.isinf(high).all():
        factor = np.exp(np.minimum(z * np.sqrt(np.log1p((error / below) ** 2)), 50))
        return low + below / factor, low + below * factor
    above = np.maximum(high - value, 1e-100)
    # By Paulson's cube root (Ann Math Stat 1942), with 1/9 over each of the two shapes.
    scale = (below + above) * error**2 / np.maximum(9 * (below * above - error**2), 1e-100)
    a, b = (np.minimum(scale / room, _WIDEST_BETA) for room in (below, above))
    middle = (1 - a) * (1 - b)
    half = z * np.sqrt((1 - a) ** 2 * b + (1 - b) ** 2 * a - z**2 * a * b)
    roots = ((middle + side * half) / ((1 - b) ** 2 - z**2 * b) for side in (-1, 1))
    odds = (below * (root * root * root) for root in roots)
    return tuple(low + (below + above) * each / (each + above) for each in odds)
