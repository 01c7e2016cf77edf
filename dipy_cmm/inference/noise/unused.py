"""The directions in the space of a scan's volumes that no tissue's signal takes.

Only noise lies along them. They follow from the table alone: an image's own weakest components
would not do, since a smoothed image has so few independent voxels that those hold no noise either.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from dipy_cmm.acquisition.table import PGSETable
from dipy_cmm.inference.attention.sample import shell_groups

FEWEST_VOLUMES, _MOST_VOLUMES = 9, 320
_UNUSED_SHARE = 1 / 3
_TISSUES = 1000
_HIGHEST_DECAY, _SHORTEST_T2, _HIGHEST_FLOOR = 8.0, 0.02, 0.1  # b D, seconds, and a share of S0
_FREE_WATER = 3e-3  # mm²/s
_SHELL_SCATTER = 0.2  # of S0; it stands for any course of the shells' means


def some_volumes(gtab: PGSETable) -> NDArray[np.intp]:
    """All, or as many of a long scan's as are quickly decomposed."""
    return np.sort(np.random.default_rng(0).permutation(len(gtab))[:_MOST_VOLUMES])


def unused_directions(gtab: PGSETable, volumes: NDArray, precision: NDArray) -> NDArray:
    """Orthonormal columns, for some `volumes` of signals that were multiplied by `precision`."""
    signals = (_any_tissues(gtab) * precision)[:, volumes]
    return np.linalg.eigh(signals.T @ signals)[1][:, : int(_UNUSED_SHARE * len(volumes))]


def _any_tissues(gtab: PGSETable) -> NDArray:
    """Signals of random tensors that change with the timing, above random floors."""
    rng, shells = np.random.default_rng(0), shell_groups(gtab)
    cosines = Rotation.from_quat(rng.normal(size=(_TISSUES, 4))).as_matrix() @ gtab.bvecs.T
    highest = max(_HIGHEST_DECAY, _FREE_WATER * gtab.bvals.max())
    decays = highest * rng.random((_TISSUES, 3, 1)) ** 2
    for times in (gtab.small_delta, gtab.big_delta) if gtab.has_timing else ():
        times = np.maximum(times, 1e-4)
        decays = decays * (times / np.median(times)) ** -(rng.random((_TISSUES, 3, 1)) ** 3)
    signals = np.exp(-gtab.bvals / max(gtab.bvals.max(), 1) * np.sum(decays * cosines**2, axis=1))
    if gtab.echo_time is not None:
        later = gtab.echo_time - gtab.echo_time.min()
        signals *= np.exp(-rng.random((_TISSUES, 1)) * later / _SHORTEST_T2)
    signals = np.hypot(signals, _HIGHEST_FLOOR * rng.random((_TISSUES, 1)))
    return signals + _SHELL_SCATTER * rng.normal(size=(_TISSUES, shells.max() + 1))[:, shells]
