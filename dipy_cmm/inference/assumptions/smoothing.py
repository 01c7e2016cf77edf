"""Whether an image was smoothed, interpolated or denoised, and what that does to its signals."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dipy_cmm.inference.attention.sample import voxels_at
from dipy_cmm.inference.noise.traces import has_white_noise
from dipy_cmm.inference.outliers import standardised_residuals
from dipy_cmm.models.fit import CompartmentFit

_VOXELS, _FEWEST_PAIRS = 96, 16
_LEAST_CORRELATION = 0.15


class Smoothing(NamedTuple):
    """What neighbouring voxels share.

    Attributes
    ----------
    inflation : float
        The variance of the raw noise over that which is left. Every gain is that much too large.
    turning : (axes, voxels, 1, N) ndarray or None
        For each axis of the image, the signal that a voxel would have with its two neighbours'
        orientations, less its own. None if the model has no orientation, or if voxels do not mix.
    """

    inflation: float = 1.0
    turning: NDArray | None = None


def find_smoothing(fit: CompartmentFit, data: NDArray, flat_index: NDArray) -> Smoothing:
    """Judge by the residuals of a sample of voxels, and those of their neighbours."""
    axes = [axis for axis, length in enumerate(fit.shape) if length > 1]
    if len(axes) < 2:
        return Smoothing()
    some = flat_index[:: -(-len(flat_index) // _VOXELS)]
    own = _residuals(fit, data, some)
    correlations = np.zeros(len(axes))
    for k, axis in enumerate(axes):
        beside = _neighbours(fit, some, axis, 1)
        if np.count_nonzero(paired := beside != some) >= _FEWEST_PAIRS:
            products = own[paired] * _residuals(fit, data, beside[paired])
            correlations[k] = products.sum(axis=1).mean()
    if correlations.max() < _LEAST_CORRELATION:
        return Smoothing()
    part, options = voxels_at(fit, data, flat_index[:, None]).fit, fit.model.options
    # A misfit that all the voxels share is no smoothing.
    shared = min(np.sum(own * np.roll(own, len(own) // 2, axis=0)) / len(own), 0.99)
    inflation = np.prod(1 + 2 * ((correlations - shared) / (1 - shared)).clip(0))
    if options.noise_floor is not None:
        inflation = np.nanmedian(part.noise_floor / part.sigma) ** 2
    elif not options.sigma_free:
        # A σ above the residuals is the raw one already.
        inflation *= min(np.nanmedian(part.misfit), 1) ** 2
    turning = None
    # Neighbours may also share a misfit that follows their fibres, but only a filter shares noise.
    if fit.model.space.structure.axes and not has_white_noise(data, fit.fitted):
        turning = np.array([_turning(fit, part, flat_index, axis) for axis in axes])
    return Smoothing(max(float(inflation), 1.0), turning)


def _residuals(fit: CompartmentFit, data: NDArray, flat_index: NDArray) -> NDArray:
    """Those of each voxel, as a unit vector."""
    part, signals = voxels_at(fit, data, flat_index[:, None])
    signals[part.left_out] = np.nan
    residuals = np.nan_to_num(standardised_residuals(part, signals, n_jobs=1)[:, 0])
    return residuals / np.linalg.norm(residuals, axis=1, keepdims=True).clip(1e-30)


def _neighbours(fit: CompartmentFit, flat_index: NDArray, axis: int, step: int) -> NDArray:
    """The next fitted voxel along an axis. One that has none stands for it, as in a mirror."""
    places = list(np.unravel_index(flat_index, fit.shape))
    places[axis] = places[axis] + step
    beside = np.ravel_multi_index(places, fit.shape, mode="clip")
    return np.where(fit.at(beside).fitted, beside, flat_index)


def _turning(fit: CompartmentFit, part: CompartmentFit, flat_index: NDArray, axis: int) -> NDArray:
    def signal(step: int) -> NDArray:
        frames = fit.at(_neighbours(fit, flat_index, axis, step)[:, None]).evecs
        return part.model.attenuation(part.params, frames)

    centre = signal(0)
    return (signal(1) + signal(-1) - 2 * centre) * part.predict() / centre.clip(1e-30)
