"""The error that a blur adds where the tissue changes, in the units of the noise.

What a second, equal blur changes is a measure of what the first one did. Only the shells' means
over their S0 count: a change of brightness or T2 moves no cell, and turning fibres are left to the
test of assumptions. Nor does what lies outside the mask, which may have been filtered apart.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dipy_cmm.acquisition.groups import cluster
from dipy_cmm.acquisition.table import TIME_TOLERANCE, PGSETable
from dipy_cmm.inference.attention.sample import shell_groups

# The second blur finds less to remove than the first did.
_FIRST_BLUR = 1.5


def lost_detail(
    data: NDArray, gtab: PGSETable, mask: NDArray, widths: NDArray, precision: NDArray
) -> NDArray:
    """Each voxel's error, after a Gaussian blur of `widths` voxels along the axes."""
    total = np.zeros(data.shape[:-1], np.float32)
    echoes = np.zeros(len(gtab), np.intp)
    if gtab.echo_time is not None:
        echoes = cluster(gtab.echo_time, absolute=TIME_TOLERANCE)
    shells = shell_groups(gtab)
    for echo in np.unique(echoes):
        # The sums of squares and products of the signal, and of its change.
        signal, product, change = np.zeros((3, *total.shape), np.float32)
        for shell in np.unique(shells[echoes == echo]):
            volumes = np.flatnonzero((shells == shell) & (echoes == echo))
            own = data[..., volumes] @ precision[volumes] / np.sqrt(len(volumes))
            own = np.where(mask & np.isfinite(own), own, 0)
            shift = ndimage.gaussian_filter(own, widths) - own
            signal, product, change = signal + own**2, product + own * shift, change + shift**2
        total += (change - product**2 / signal.clip(1e-30)) * (signal > 0)
    # The usual voxel's is the noise that the first blur left.
    inside = total > 0
    usual = np.median(total[inside]) if inside.any() else 0
    return _FIRST_BLUR * np.sqrt((total - usual).clip(0))
