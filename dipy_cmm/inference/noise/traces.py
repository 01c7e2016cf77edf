"""The raw σ of a denoised or smoothed image, from the traces that it leaves in the tissue.

A filter that keeps the mean keeps the noise's power at the lowest spatial frequencies. So the raw
variance is that of what is left, times the sum of its correlations over all offsets. This holds for
MP-PCA too, which leaves each patch's mean. It is measured along directions in the volumes' space
that no tissue's signal takes.

Patch2Self mixes volumes and not voxels. It keeps the noise of the components that hold the signal,
where it shows as their roughness from voxel to voxel.

Either way, no signal lies below the floor, which bounds σ from above.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dipy_cmm.acquisition.table import PGSETable
from dipy_cmm.inference.noise.air import RAYLEIGH_MEAN, is_blank
from dipy_cmm.inference.noise.lost_detail import lost_detail
from dipy_cmm.inference.noise.narrowing import narrowing
from dipy_cmm.inference.noise.samples import sampled_places
from dipy_cmm.inference.noise.unused import FEWEST_VOLUMES, some_volumes, unused_directions

_VOXELS, _FEWEST_PAIRS = 1200, 40
_MOST_DIRECTIONS, _FEW_VOLUMES = 20, 48
_REACH = 6  # voxels
# Of next neighbours, along the unused directions and the very weakest components. Raw scans stay
# near 0 in the second, and a Gaussian of 0.6 voxels gives 0.45 and 0.3.
_SMOOTH, _SHARED = 0.3, 0.18
_WHITE = 0.06  # in the second; a Gaussian of 0.45 voxels gives twice this
# Zero-filling makes further neighbours correlate negatively. It lowers neither spread nor floor.
_ZERO_FILLED = -0.1
# Under a Gaussian, the correlation two voxels away is the fourth power of the nearest. Denoisers
# that work on patches, and keep edges, leave more than this on top.
_PATCHES = 0.1
_NO_NOISE = 3e-4  # of the signal, in the weakest component
# With few volumes, some signal reaches the unused directions. Unsmoothed noise fills them by at
# most this much more than it does the weaker half of the components.
_FULLEST = 2.0
_DARKEST_SHARE = 0.02
# A component that varies this much more than its noise passes a denoiser nearly whole.
_STRONG = 3.5
_MAD = 0.6745  # of a standard normal variable


class Traces(NamedTuple):
    """What an image shows of the σ of one raw acquisition."""

    spread: float
    ceiling: float  # the highest σ whose floor lies below the darkest signal
    is_smooth: bool  # whether neighbours share their noise, as after a filter
    levels: NDArray  # some signals, on the scale of `ceiling`
    volume_floor: NDArray | None
    n_voxels: int
    lost_detail: NDArray | None  # the error that the filter itself adds to each voxel

    def sigma(self) -> float:
        """That of magnitudes, whose spread narrows near the floor."""
        sigma = self.spread
        for _ in range(3):
            sigma = self.spread / np.sqrt(narrowing(self.levels, np.array(sigma)).mean())
        return float(min(sigma, self.ceiling))


def find_traces(
    data: NDArray,
    gtab: PGSETable,
    mask: NDArray | None,
    magnitudes: bool,
    volume_sigma: NDArray | None,
) -> Traces | None:
    """None for a list of voxels, and for an image that is tiny, normalised or without noise.

    `magnitudes` says whether the table's averages are of magnitudes.
    """
    axes = [axis for axis, length in enumerate(data.shape[:-1]) if length > 1]
    if len(axes) < 2:
        return None
    gains = np.ones(len(gtab)) if volume_sigma is None else volume_sigma
    sample = _Sample(data, mask, np.sqrt(gtab.averages) / gains)
    if len(sample.rows) < 3 * _FEWEST_PAIRS or not np.ptp(sample.rows, 0).all():
        return None
    # One b=0 image is often copied into every series.
    some = some_volumes(gtab)
    read = some[np.sort(np.unique(sample.rows[:16, some], axis=1, return_index=True)[1])]
    if len(read) < max(FEWEST_VOLUMES, len(some) / 2 + 1):
        return None
    own = sample.rows[:, read] - (mean := sample.rows[:, read].mean(axis=0))
    unused = unused_directions(gtab, read, sample.precision)[:, :_MOST_DIRECTIONS]
    weak = _weak_components(own)
    if np.std(own @ weak[:, 0]) < _NO_NOISE * abs(mean).mean():
        return None

    # Artefacts reach the unused directions too, but never the image's own weakest components.
    directions = unused, _very_weakest(weak)
    correlations, shared = found = np.zeros((2, len(axes), _REACH))
    for k, lag in np.ndindex(len(axes), _REACH):
        beside = sample.beside(axes[k], lag + 1, read) - mean
        found[:, k, lag] = [_correlation(own @ each, beside @ each) for each in directions]
    blurred = correlations[correlations[:, 0] > _SMOOTH, :3]
    is_smooth = len(blurred) and blurred.min() > _ZERO_FILLED and shared[:, 0].max() > _SHARED
    left = np.std(own @ unused)
    if not is_smooth and left > _FULLEST * np.std(own @ weak):
        return None
    near = np.logical_and.accumulate(correlations > 0, axis=1)
    spread = left * np.sqrt(np.prod(1 + 2 * np.sum(correlations * near, axis=1)))

    axis = axes[correlations[:, 0].argmax()]
    around = np.add(*(sample.beside(axis, step, np.arange(len(gtab))) for step in (-1, 1)))
    if not is_smooth:
        spread = max(spread, _roughness(sample, axes, read))
    scale = 1 / np.sqrt(gtab.averages) if magnitudes else 1
    levels = sample.rows * scale
    ceiling = _darkest(levels, around * scale) / RAYLEIGH_MEAN
    volume_floor = gains if magnitudes else None
    lost, (near_one, near_two) = None, correlations[correlations[:, 0].argmax(), :2]
    if is_smooth and mask is not None and near_two < near_one**4 + _PATCHES:
        # Under a Gaussian of width w, next neighbours correlate by exp(−1 / 4w²).
        widths = np.zeros(data.ndim - 1)
        widths[axes] = 0.5 / np.sqrt(-np.log(correlations[:, 0].clip(1e-9, 0.95)))
        lost = lost_detail(data, gtab, mask, widths, sample.precision)
    return Traces(
        float(spread), ceiling, bool(is_smooth), levels[::8], volume_floor, len(own), lost
    )


def has_white_noise(data: NDArray, mask: NDArray) -> bool:
    """Whether an image's weakest components show that neighbours share no noise."""
    sample, every = _Sample(data, mask, np.ones(data.shape[-1])), np.arange(data.shape[-1])
    if len(sample.rows) < 3 * _FEWEST_PAIRS or len(every) < FEWEST_VOLUMES:
        return False
    mean, weak = sample.rows.mean(axis=0), _very_weakest(_weak_components(sample.rows))
    own = (sample.rows - mean) @ weak
    return all(
        _correlation(own, (sample.beside(axis, 1, every) - mean) @ weak) < _WHITE
        for axis in range(mask.ndim)
    )


class _Sample:
    """Voxels of the tissue, with every volume scaled to the noise of one acquisition."""

    def __init__(self, data: NDArray, mask: NDArray | None, precision: NDArray) -> None:
        self._data, self._mask, self.precision = data, mask, precision
        places = sampled_places(data.shape[:-1], mask, _VOXELS)
        rows = data[None][*places]
        self._places = places[1:, ~is_blank(rows)]
        self.rows = rows[~is_blank(rows)] * precision

    def beside(self, axis: int, step: int, volumes: NDArray) -> NDArray:
        """The voxels so far away, and NaN where there are none."""
        moved, wanted = self._places.copy(), self._places[axis] + step
        moved[axis] = np.clip(wanted, 0, self._data.shape[axis] - 1)
        rows = self._data[*moved[..., None], volumes] * self.precision[volumes]
        missing = (moved[axis] != wanted) | is_blank(rows)
        # What lies around a thin mask was processed like the tissue.
        if self._mask is not None and np.sum(self._mask[*moved] & ~missing) >= _FEWEST_PAIRS:
            missing |= ~self._mask[*moved]
        rows[missing] = np.nan
        return rows


def _weak_components(rows: NDArray) -> NDArray:
    """The weaker half, of a few of the volumes. Among many, they would be the roughest noise."""
    some = np.eye(rows.shape[1])[:, :: -(-rows.shape[1] // _FEW_VOLUMES)]
    return some @ np.linalg.eigh(np.cov((rows @ some).T))[1][:, : some.shape[1] // 2]


def _very_weakest(weak: NDArray) -> NDArray:
    return weak[:, : max(weak.shape[1] // 3, 2)]


def _correlation(first: NDArray, second: NDArray) -> float:
    paired = np.isfinite(second).all(axis=1)
    if paired.sum() < _FEWEST_PAIRS:
        return 0.0
    first, second = first[paired], second[paired]
    return float(2 * np.sum(first * second) / np.sum(first**2 + second**2).clip(1e-300))


def _roughness(sample: _Sample, axes: list[int], volumes: NDArray) -> float:
    """The σ that second differences imply in the strong components, where they are least rough."""
    own = sample.rows[:, volumes]
    variances, components = np.linalg.eigh(np.cov(own.T))
    found = []
    for axis in axes:
        bends = sample.beside(axis, -1, volumes) + sample.beside(axis, 1, volumes) - 2 * own
        bends = bends[np.isfinite(bends).all(axis=1)]
        if len(bends) >= _FEWEST_PAIRS:
            found.append(np.median(abs(bends @ components), axis=0) / _MAD / np.sqrt(6))
    if not found:
        return 0.0
    sigmas = np.min(found, axis=0)
    strong = sigmas[variances > (_STRONG * sigmas) ** 2]
    return float(np.median(strong)) if len(strong) else float(sigmas.max())


def _darkest(levels: NDArray, beside: NDArray) -> float:
    """The mean of the darkest samples. Their neighbours choose them, so that their noise cannot."""
    paired = np.isfinite(levels + beside)
    if not paired.any():
        return np.inf
    levels, beside = levels[paired], beside[paired]
    return float(levels[beside <= np.quantile(beside, _DARKEST_SHARE)].mean())
