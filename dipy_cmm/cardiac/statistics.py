"""Agreement between two measurements, and differences between two groups of voxels."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dipy_cmm._support.errors import InputError


@dataclass(frozen=True)
class BlandAltman:
    """Agreement of paired values. Differences are ``a - b``.

    Attributes
    ----------
    means, differences : (count,) ndarray
        Of the pairs in which both values are finite.
    bias, std : float
        The mean and sample standard deviation of the differences.
    slope : float
        Of the differences against the means: far from 0, the bias depends on the value.
    """

    means: NDArray
    differences: NDArray
    bias: float
    std: float
    slope: float

    @property
    def count(self) -> int:
        """The number of pairs."""
        return len(self.means)

    @property
    def limits(self) -> tuple[float, float]:
        """The 95% limits of agreement."""
        return self.bias - 1.96 * self.std, self.bias + 1.96 * self.std


@dataclass(frozen=True)
class GroupTest:
    """A two-sided t-test. Each pair holds the first group's value, then the second's."""

    counts: tuple[int, int]
    means: tuple[float, float]
    stds: tuple[float, float]
    t: float
    p_value: float


def bland_altman(a: ArrayLike, b: ArrayLike) -> BlandAltman:
    """Bias and limits of agreement of two measurements of the same things.

    Parameters
    ----------
    a, b : array_like
        Of one shape. Pairs with a value that is not finite are left out.
    """
    first, second = _same_shape(a, b)
    paired = np.isfinite(first) & np.isfinite(second)
    if paired.sum() < 2:
        raise InputError("Bland-Altman statistics need at least two pairs of finite values.")
    first, second = first[paired].astype(float), second[paired].astype(float)
    means, differences = (first + second) / 2, first - second
    centred = means - means.mean()
    slope = centred @ differences / (centred @ centred) if np.ptp(means) else np.nan
    return BlandAltman(
        means, differences, float(differences.mean()), float(differences.std(ddof=1)), float(slope)
    )


def two_group_test(a: ArrayLike, b: ArrayLike, *, equal_variance: bool = False) -> GroupTest:
    """Test whether two groups of values share a mean, as in Table III of Farzi 2021.

    The test takes values as independent. Neighbouring voxels of a filtered image are not, and
    the p-value is then too small.

    Parameters
    ----------
    a, b : array_like
        The groups. Values that are not finite are left out.
    equal_variance : bool
        Use Student's test in place of Welch's.
    """
    from scipy.stats import ttest_ind_from_stats  # slow to import, and seldom needed

    first, second = (np.asarray(group, dtype=float) for group in (a, b))
    first, second = first[np.isfinite(first)], second[np.isfinite(second)]
    counts = len(first), len(second)
    if min(counts) < 2:
        raise InputError(
            f"Each group needs at least two finite values, but they have {counts[0]} "
            f"and {counts[1]}."
        )
    means = float(first.mean()), float(second.mean())
    stds = float(first.std(ddof=1)), float(second.std(ddof=1))
    with np.errstate(divide="ignore", invalid="ignore"):  # a fixed parameter has no spread
        t, p_value = ttest_ind_from_stats(
            means[0], stds[0], counts[0], means[1], stds[1], counts[1], equal_var=equal_variance
        )
    return GroupTest(counts, means, stds, float(t), float(p_value))


def dice(a: ArrayLike, b: ArrayLike) -> float:
    """The overlap of two masks, from 0 to 1. Two empty masks give 1."""
    first, second = (np.nan_to_num(mask) != 0 for mask in _same_shape(a, b))
    total = first.sum() + second.sum()
    return float(2 * (first & second).sum() / total) if total else 1.0


def _same_shape(a: ArrayLike, b: ArrayLike) -> tuple[NDArray, NDArray]:
    if np.shape(a) != np.shape(b):
        raise InputError(f"The two arrays differ in shape: {np.shape(a)} and {np.shape(b)}.")
    return np.asarray(a), np.asarray(b)
