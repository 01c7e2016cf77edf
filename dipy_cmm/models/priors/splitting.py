"""Where to cut a class whose voxels are not normally distributed."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._engine.layout import Products

# A cut runs only along directions in which the voxels' own data gives this share of the variance.
_CLEAR_SHARE = 0.3
_FEWEST_VOXELS = 20


class Cut(NamedTuple):
    """The gain in log evidence that a split may bring, and the voxels on its far side."""

    promise: float
    beyond: NDArray


def best_cut(means: NDArray, memberships: NDArray, precision: NDArray) -> Cut:
    """Across the direction in which the posterior means are most skewed or most two-peaked.

    The candidates are the vector of third moments and the axes of the fourth (Cardoso, ICASSP
    1989). Heavy tails count for nothing, since unequal noise causes them too.
    """
    size = memberships.sum()
    no_cut = Cut(0.0, np.zeros(len(means), dtype=bool))
    if size < _FEWEST_VOXELS:
        return no_cut
    weights = memberships / size
    offsets = np.linalg.cholesky(precision).T @ (means - weights @ means).T
    clarity, axes = np.linalg.eigh(offsets * weights @ offsets.T)
    clear = clarity > _CLEAR_SHARE
    if not clear.any():
        return no_cut
    white = (axes[:, clear] / np.sqrt(clarity[clear])).T @ offsets
    weighted = white * (np.square(white).sum(axis=0) * weights)
    skew, peaks = weighted.sum(axis=1), np.linalg.eigh(weighted @ white.T)[1]
    along = np.vstack([skew / (np.linalg.norm(skew) + 1e-30), peaks.T]) @ white
    squares = along * along
    skewness, kurtosis = squares * along @ weights, squares * squares @ weights - 3
    # Half of Jarque and Bera's statistic.
    promise = size * (skewness**2 / 12 + np.minimum(kurtosis, 0) ** 2 / 48)
    best = promise.argmax()
    # Two narrow groups with this skewness have their midpoint here.
    return Cut(promise[best], along[best] > skewness[best] / 2)


def moments(found: Products, index: int, weights: NDArray) -> tuple[NDArray, NDArray]:
    """The mean and covariance of the voxels' posteriors under one class, taken together."""
    weights = weights / weights.sum()
    centre = weights @ found.mean[:, index]
    offsets = found.mean[:, index] - centre
    return centre, offsets.T * weights @ offsets + found.covariance[:, index].T @ weights
