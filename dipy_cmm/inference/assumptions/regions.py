"""Sort a fit's voxels into kinds of tissue, and draw enough from each, however small it is.

A voxel's kind must not depend on its own noise, or a kind would gather the voxels whose noise looks
like some failure. In an image it is read from the neighbours' signals, and in a list of voxels from
the fitted signal.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.vq import vq

from dipy_cmm._support.parallel import slices
from dipy_cmm._support.progress import with_progress
from dipy_cmm.inference.attention.sample import shell_groups
from dipy_cmm.models.fit import CompartmentFit
from dipy_cmm.models.maps import Region
from dipy_cmm.models.voxels import SAMPLES_PER_CHUNK

_KINDS, _FEATURES = 8, 8
_SMALLEST_KIND = 8
_MOST_ALONE = 128  # a shorter list has a region for each voxel
_ROUNDS = 6
_DRAWN_VALUES, _DRAWN_VOXELS = 140_000, (80, 1024)
_FEW_VOXELS = 40
_EVEN_SHARE = 0.6  # of the sample, which the kinds share alike; the rest goes by their sizes


class Regions(NamedTuple):
    """Voxels with a label each, and the rows of those that are tested."""

    voxels: Region
    labels: NDArray[np.intp]
    drawn: NDArray[np.intp]


def draw_regions(
    fit: CompartmentFit, data: NDArray, voxels: Region, progress: bool, *, few: bool
) -> Regions:
    """Label `voxels`, and draw the sample, which may be of `few`. It is always the same one."""
    count, rng = len(voxels), np.random.default_rng(0)
    is_image = np.count_nonzero(np.greater(voxels.shape, 1)) > 1
    if count <= (2 * _SMALLEST_KIND if is_image else _MOST_ALONE):
        return Regions(voxels, np.arange(count), np.arange(count))
    features = _features(fit, data if is_image else None, voxels, rng, progress)
    labels = _kinds(_of_neighbours(features, voxels) if is_image else features)
    sizes, total = np.bincount(labels), np.clip(_DRAWN_VALUES // data.shape[-1], *_DRAWN_VOXELS)
    total = _FEW_VOXELS if few else total
    quotas = total * (_EVEN_SHARE / len(sizes) + (1 - _EVEN_SHARE) * sizes / count)
    drawn = [rng.permutation(np.flatnonzero(labels == k))[: int(n)] for k, n in enumerate(quotas)]
    return Regions(voxels, labels, np.sort(np.concatenate(drawn)))


def _features(
    fit: CompartmentFit,
    data: NDArray | None,
    voxels: Region,
    rng: np.random.Generator,
    progress: bool,
) -> NDArray[np.float32]:
    """The leading components of the shells' mean signals, whatever the voxel's brightness."""
    shells = shell_groups(fit.model.gtab)
    members = (shells[:, None] == np.arange(shells.max() + 1)).astype(np.float32)

    def profiles(rows: slice | NDArray) -> NDArray:
        index = voxels.flat_index[rows]
        signal = fit.at(index).predict() if data is None else Region(fit.shape, index).take(data)
        finite = np.isfinite(signal)
        if not finite.all():
            signal = np.where(finite, signal, fit.at(index).predict())
        # Each shell weighs by its precision.
        sums = signal.astype(np.float32) @ members / np.sqrt(members.sum(axis=0))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-30)

    step = max(SAMPLES_PER_CHUNK // len(shells), 64)
    some = profiles(rng.permutation(len(voxels))[:step])
    centre = some.mean(axis=0)
    components = np.linalg.svd(some - centre, full_matrices=False)[2][:_FEATURES].T
    parts = slices(len(voxels), step)
    shown = with_progress(parts, "Sorting the tissue") if progress else parts
    return np.concatenate([(profiles(part) - centre) @ components for part in shown])


def _of_neighbours(features: NDArray, voxels: Region) -> NDArray:
    """The mean over the voxels that share a face with each. One that has none keeps its own."""
    sums, counts = np.zeros_like(features), np.zeros((len(voxels), 1), features.dtype)
    for axis, place in enumerate(voxels.coordinates()):
        stride = int(np.prod(voxels.shape[axis + 1 :]))
        rows = np.flatnonzero(place + 1 < voxels.shape[axis])
        following = voxels.rows_of(voxels.flat_index[rows] + stride)
        rows, following = rows[following >= 0], following[following >= 0]
        for own, other in ((rows, following), (following, rows)):
            sums[own] += features[other]
            counts[own] += 1
    return np.where(counts > 0, sums / counts.clip(1), features)


def _kinds(points: NDArray) -> NDArray[np.intp]:
    """k-means from the points that lie farthest apart, so that a rare kind keeps a centre."""
    centres = points.mean(axis=0, keepdims=True)
    for _ in range(_KINDS - 1):
        # The very farthest may be a lone odd voxel.
        rank = -_SMALLEST_KIND // 2
        far = np.argpartition(vq(points, centres)[1], rank)[rank]
        centres = np.vstack([centres, points[far]])
    for _ in range(_ROUNDS):
        labels = vq(points, centres)[0]
        centres = np.array([points[labels == k].mean(axis=0) for k in np.unique(labels)])
    sizes = np.bincount(vq(points, centres)[0], minlength=len(centres))
    labels = vq(points, centres[sizes >= min(_SMALLEST_KIND, sizes.max())])[0]
    return np.unique(labels, return_inverse=True)[1]
