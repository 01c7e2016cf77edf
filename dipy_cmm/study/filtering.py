"""Trade resolution for signal, with a Butterworth low-pass filter.

It acts on magnitudes, so it keeps the noise floor and shrinks the spread. A fit measures the two
from the air, which must therefore stay noise alone. A plain low-pass would fill it with ringing
from the bright sample, many times larger than the filtered noise. So air, buffer and tissue are
each filtered apart, with the rest of the image filled in from the region's own voxels.
"""

from functools import cached_property

import numpy as np
from dipy.core.gradients import GradientTable
from numpy.typing import ArrayLike, NDArray
from scipy import fft, ndimage

from dipy_cmm._support.errors import InputError
from dipy_cmm._support.parallel import map_chunks, slices
from dipy_cmm.acquisition.table import as_pgse_table
from dipy_cmm.geometry.grids import as_series
from dipy_cmm.inference.artefacts.mixing import partial_volume
from dipy_cmm.inference.noise.air import darkest_plateau, plateau_top
from dipy_cmm.models.voxels import checked_data, checked_mask
from dipy_cmm.study.turning import TurningSignal, shows_turning

_CHUNK_VALUES = 200_000
# Over that of the signal. Axes are better determined than cells, and change faster.
_AXES_CUTOFF = 1.5


def butterworth_filter(
    data: ArrayLike,
    mask: ArrayLike | None,
    *,
    gtab: GradientTable | None = None,
    order: int = 4,
    cutoff: float = 1 / 3,
    in_plane: bool = False,
    overwrite: bool = False,
    n_jobs: int = -1,
) -> NDArray[np.float32]:
    """Low-pass each volume with the gain 1 / (1 + (f / cutoff)^(2 order)), as in Farzi 2021.

    Air is found and filtered apart from the sample. Voxels that are zero throughout, or hold a
    value that is not finite, stay as they are and do not affect the others.

    Parameters
    ----------
    data : (X, Y, Z) or (X, Y, Z, N) array_like
    mask : (X, Y, Z) array_like or None
        The tissue, as from `tissue_mask`, which is filtered apart from the buffer. None mixes
        the two as the paper does, and that biases voxels near the tissue's surface.
    gtab : GradientTable, optional
        With it and six or more directions, the tissue keeps the anisotropy that averaging over
        turning fibres would take away. Without it, a fit finds the cells of a heart too wide.
        It also finds the tissue's voxels that are part buffer, which stay as they are.
    order : int
    cutoff : float
        As a share of the Nyquist frequency.
    in_plane : bool
        Filter each slice by itself, as suits thick slices.
    overwrite : bool
        Let the result take the place of `data`. That halves the memory if it is float32 in Fortran
        order, as scans are read.
    n_jobs : int

    Returns
    -------
    ndarray
        As float32, with the shape of `data`.

    References
    ----------
    .. [1] Farzi M, et al. Assessing myocardial microstructure with biophysical models of diffusion
       MRI. IEEE Transactions on Medical Imaging 40(12), 2021. doi:10.1109/TMI.2021.3097907
    """
    series = as_series(data)
    if not (0.05 <= cutoff <= 1 and 1 <= order <= 16):
        raise InputError("cutoff must be from 0.05 to 1 of Nyquist, and order from 1 to 16.")
    shape, table = series.shape[:3], None if gtab is None else as_pgse_table(gtab)
    if table is not None:
        checked_data(series, len(table))
    tissue = checked_mask(False if mask is None else mask, shape)

    # Transposed, a volume lies in memory as NIfTI stores it, and is never rearranged.
    in_place = overwrite and series.dtype == np.float32 and series.flags.writeable
    volumes = np.array(series.T, dtype=np.float32, order="C", copy=None if in_place else True)
    rows, tissue = volumes.reshape(len(volumes), -1), tissue.T
    with np.errstate(invalid="ignore"):
        means = volumes.sum(axis=0) / len(volumes)
    usable = np.isfinite(means) & (means.all() or volumes.any(axis=0))
    air = _air(volumes, means, usable) & ~tissue
    flat = in_plane or shape[2] == 1
    margin = np.ceil(2 / cutoff * np.array([not flat, 1, 1])).astype(int)
    regions = [tissue & usable, usable & ~air & ~tissue]
    if table is not None and tissue.any():
        regions[0] &= partial_volume(volumes.T, table, tissue.T).T == 0
    layouts = [_mirrored(region, margin) for region in regions if region.any()]
    layouts += [_scattered(air)] if air.any() else []
    filters = [_RegionFilter(source, own, flat, order, cutoff) for source, own in layouts]

    turning = None
    if table is not None and shows_turning(table, int(regions[0].sum())):
        gentle = _RegionFilter(*layouts[0], flat, order, _AXES_CUTOFF * cutoff)
        turning = TurningSignal(rows, filters[0].voxels, table, filters[0].of_own, gentle.of_own)

    def filter_volumes(part: slice) -> None:
        if turning:
            (removed, kept), tissue = turning.of_volumes(part), filters[0].voxels
            rows[part, tissue] = kept + filters[0].of_own(rows[part].take(tissue, axis=1) - removed)
        for region_filter in filters[bool(turning) :]:
            region_filter.apply(rows[part])

    parts = slices(len(rows), max(_CHUNK_VALUES // rows.shape[1], 1))
    list(map_chunks(filter_volumes, parts, n_jobs=n_jobs, progress="Filtering"))
    return volumes.T.reshape(np.shape(data))


class _RegionFilter:
    """The low-pass of one region, laid out in a (Z, Y, X) box as by `_mirrored`."""

    def __init__(self, source: NDArray, own: NDArray, flat: bool, order: int, cutoff: float):
        self.source, self.own = source, np.flatnonzero(own)
        self.voxels, self.axes = source.take(self.own), (-2, -1) if flat else (-3, -2, -1)
        z, y, x = np.ix_(*map(fft.fftfreq, source.shape[:2]), fft.rfftfreq(source.shape[2]))
        squares = (x**2 + y**2 + (0 if flat else z**2)) / (cutoff / 2) ** 2
        self.gain = (1 / (1 + squares**order)).astype(np.float32)

    def apply(self, rows: NDArray) -> None:
        """Filter flattened volumes in place."""
        smooth = self._filtered(rows.take(self.source, axis=1, mode="clip"))
        for row, box in zip(rows, smooth, strict=True):
            row[self.voxels] = box.take(self.own, mode="clip")

    def of_own(self, values: NDArray) -> NDArray:
        """Filter (k, voxels) values of the region's `voxels`."""
        smooth = self._filtered(values.take(self._own_source, axis=1, mode="clip"))
        return smooth.reshape(len(values), -1).take(self.own, axis=1, mode="clip")

    @cached_property
    def _own_source(self) -> NDArray:
        return np.searchsorted(self.voxels, self.source)

    def _filtered(self, boxes: NDArray) -> NDArray:
        spectrum = fft.rfftn(boxes, axes=self.axes)
        spectrum *= self.gain
        return fft.irfftn(spectrum, boxes.shape[-len(self.axes) :], self.axes, overwrite_x=True)


def _air(volumes: NDArray, means: NDArray, usable: NDArray) -> NDArray:
    """The darkest plateau of the mean image, if it is far darker than the sample."""
    if not usable.any():
        return usable
    level = np.median(means[usable][darkest_plateau(means[usable], len(volumes))])
    air = usable & (means <= plateau_top(level, len(volumes)))
    if not air.any():  # as in signed data
        return air
    some = np.flatnonzero(usable)[:: max(usable.sum() // 5000, 1)]
    brightest = volumes[volumes.reshape(len(volumes), -1)[:, some].sum(axis=1).argmax()]
    return air & (np.median(brightest[air]) < 0.2 * np.percentile(brightest[usable], 99))


def _mirrored(region: NDArray, margin: NDArray) -> tuple[NDArray, NDArray]:
    """A box around a region: the voxel that fills each place, and where the region itself is.

    Outside the region stands its reflection in its own surface, which adds no edge to ring.
    """
    voxels = np.argwhere(region)
    corner = voxels.min(axis=0) - margin
    lengths = voxels.max(axis=0) + 1 + margin - corner
    box = [
        fft.next_fast_len(n, real=True) if m else n for n, m in zip(lengths, margin, strict=True)
    ]
    source = np.full(box, -1)
    source[tuple((voxels - corner).T)] = np.flatnonzero(region)
    own = source >= 0
    nearest = ndimage.distance_transform_edt(
        ~own, np.where(margin, 1, sum(box)), return_distances=False, return_indices=True
    )
    away = nearest - np.indices(box)
    opposite = np.ravel_multi_index(tuple(nearest + away - np.sign(away)), box, mode="clip")
    reflection = source.ravel()[opposite]
    return np.where(reflection >= 0, reflection, source[tuple(nearest)]), own


def _scattered(air: NDArray) -> tuple[NDArray, NDArray]:
    """Like `_mirrored`, but filled at random, so that the noise stays white up to the edge."""
    voxels = np.flatnonzero(air)
    source = np.random.default_rng(0).choice(voxels, air.shape)
    source[air] = voxels
    return source, air
