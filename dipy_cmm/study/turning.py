"""The part of a tissue's signal that follows its fibres as they turn from voxel to voxel.

A filter averages it over orientations, and a fit reads the lost anisotropy as wider cells. It is
therefore taken out before filtering, and put back afterwards. Its anisotropy is that of filtered
tensors, and its course in each shell is fitted to all voxels, so it holds little noise.

It is taken out along each voxel's own axes, since whatever an error of theirs leaves behind would
spread to the neighbours, and change their cells. It is put back along filtered axes, whose errors
only turn the voxel.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dipy_cmm.acquisition.groups import independent_directions
from dipy_cmm.acquisition.table import PGSETable
from dipy_cmm.inference.attention.sample import shell_groups

# The powers of the squared cosines to the first and the third axis.
_POWERS = [(i, j) for i in range(4) for j in range(4 - i) if i + j]
_FITTED_VOXELS, _FEWEST_VOXELS = 4000, 100
_ROUNDS = 3
_BEYOND_NOISE = 2.0  # a tensor's squared distance from the filtered one, over the median's
_NOISE_SPAN = 3.0  # the most anisotropy that noise feigns, over the noise of a tensor's element
_UPPER = np.triu_indices(3)

Filter = Callable[[NDArray], NDArray]


def shows_turning(gtab: PGSETable, n_voxels: int) -> bool:
    """Whether a scan has the directions, and a tissue the voxels, for a `TurningSignal`."""
    is_linear = bool(gtab.is_linear.all())
    return is_linear and n_voxels >= _FEWEST_VOXELS and independent_directions(gtab) == 6


class TurningSignal:
    """What the voxels' signals owe to their orientation.

    Parameters
    ----------
    rows : (N, places) ndarray
        The raw volumes, flattened.
    voxels : ndarray of int
        The tissue's places.
    gtab : PGSETable
    smooth, smooth_axes : callable
        Each filters (k, voxels) values.
    """

    def __init__(
        self, rows: NDArray, voxels: NDArray, gtab: PGSETable, smooth: Filter, smooth_axes: Filter
    ) -> None:
        self._directions = gtab.bvecs.astype(np.float32)
        shells, some = shell_groups(gtab), slice(None, None, -(-len(voxels) // _FITTED_VOXELS))
        sample = rows[:, voxels[some]]
        tensors, brightness = _tensors(rows, voxels, gtab, shells, sample)
        self._brightness = smooth(brightness[None])[0]
        self._filtered_axes, self._spans = _smooth_shapes(tensors, smooth, smooth_axes)
        self._own_axes = np.ascontiguousarray(np.linalg.eigh(tensors)[1].T[[2, 0]])

        self._weights = np.zeros((len(gtab), len(_POWERS)), np.float32)
        axes, brightness = self._filtered_axes, self._brightness[some]
        for shell in np.unique(shells[~gtab.reference_mask]):
            volumes = np.flatnonzero((shells == shell) & ~gtab.reference_mask).tolist()
            terms = np.hstack(
                [[*self._terms(n, axes, some), brightness] for n in volumes], dtype=float
            )
            right = terms @ sample[volumes].ravel()
            self._weights[volumes] = np.linalg.lstsq(terms @ terms.T, right, rcond=1e-8)[0][:-1]

    def of_volumes(self, part: slice) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Some (volumes, voxels) signals, with each voxel's own axes and with the filtered ones."""
        volumes = range(len(self._weights))[part]
        own, filtered = (
            np.array([self._weights[n] @ self._terms(n, axes, slice(None)) for n in volumes])
            for axes in (self._own_axes, self._filtered_axes)
        )
        return own, filtered

    def _terms(self, volume: int, axes: NDArray, voxels: slice) -> NDArray[np.float32]:
        cosines = self._directions[volume] @ axes[..., voxels]
        first, third = self._spans[:, voxels] * (cosines**2 - np.float32(1 / 3))
        terms = {(0, 0): self._brightness[voxels]}
        for i, j in _POWERS:
            terms[i, j] = terms[i, j - 1] * third if j else terms[i - 1, 0] * first
        return np.array([terms[powers] for powers in _POWERS])


def _tensors(
    rows: NDArray, voxels: NDArray, gtab: PGSETable, shells: NDArray, sample: NDArray
) -> tuple[NDArray, NDArray]:
    """Each voxel's (3, 3) anisotropy by weighted log-linear least squares, and its mean signal."""
    level = (np.bincount(shells, abs(sample).mean(axis=1)) / np.bincount(shells))[shells]
    outer = gtab.bvecs[:, :, None] * gtab.bvecs[:, None] - np.eye(3) / 3
    design = -gtab.bvals[:, None] * outer.reshape(-1, 9) * ~gtab.reference_mask[:, None]
    members = shells[:, None] == np.arange(shells.max() + 1)
    # Each shell has a level of its own, so only the differences between directions count.
    design -= members @ (members.T @ design / members.sum(axis=0)[:, None])
    solver = (np.linalg.pinv(level[:, None] * design, rtol=1e-6) * level).astype(np.float32)
    tensors, total = np.zeros((9, len(voxels)), np.float32), np.zeros(len(voxels), np.float32)
    for row, weights, least in zip(rows, solver.T, level / 20 + 1e-30, strict=True):
        total += (values := row[voxels])
        tensors += weights[:, None] * np.log(np.maximum(values, np.float32(least)))
    return tensors.T.reshape(-1, 3, 3), total / len(rows)


def _smooth_shapes(
    tensors: NDArray, smooth: Filter, smooth_axes: Filter
) -> tuple[NDArray, NDArray]:
    """The first and third axes as (2, 3, voxels), and their eigenvalues less the second one."""
    shaped = np.zeros_like(tensors)
    # One filtering leaves the axes at a surface leaning toward those further in.
    for _ in range(_ROUNDS):
        shaped[:, *_UPPER] += smooth_axes((tensors - shaped)[:, *_UPPER].T).T
        frames = np.linalg.eigh(shaped, "U")[1]
        values = smooth(np.sum(frames * (tensors @ frames), axis=1).T)
        shaped = frames * values.T[:, None] @ frames.mT
    rest = np.mean((tensors - shaped) ** 2, axis=(1, 2), keepdims=True)
    noise = np.median(rest)
    # Where bundles meet, the axes change faster than any filter follows.
    shaped += (tensors - shaped) * np.maximum(1 - _BEYOND_NOISE * noise / rest.clip(1e-30), 0)
    frames = np.linalg.eigh(shaped)[1]
    values = smooth(np.sum(frames * (tensors @ frames), axis=1).T)
    spans = values[[2, 0]] - values[1]
    # Where noise alone gives a tensor its shape, there is nothing to keep.
    spans *= np.maximum(1 - _NOISE_SPAN**2 * noise / np.sum(spans**2, axis=0).clip(1e-30), 0)
    return np.ascontiguousarray(frames.T[[2, 0]]), spans / max(abs(spans).mean(), 1e-30)
