"""How far a posterior may trust each voxel's data."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dipy_cmm import _engine
from dipy_cmm._engine.layout import Batch, Likelihood, Points, rows_of
from dipy_cmm.models.estimator import Estimator
from dipy_cmm.models.priors.mixture import Likelihoods

_MOST_RESIDUALS = 300_000
# Beyond this, as in data without noise, single precision cannot hold a site.
_HIGHEST_SNR = 60_000
_HALVES = np.geomspace(500, 0.01, 200)
_TRIGAMMAS = special.polygamma(1, _HALVES)


class Optima(NamedTuple):
    """What a posterior needs of each voxel's plain fit. It is NaN where the voxel is unusable."""

    positions: NDArray  # these four are those of `Points`
    frames: NDArray
    sigma: NDArray
    baselines: NDArray
    largest: NDArray  # of the samples, which is the unit of the four above
    variance: NDArray  # of the residuals, in the data's units or over σ² if that is given
    freedom: NDArray

    @classmethod
    def find(cls, estimator: Estimator, batch: Batch) -> Self:
        """In single precision, since those of a whole image are kept."""
        points = estimator.search(batch)
        # Sums across a few measurements are quickest with the voxels side by side.
        samples = batch.data.T.copy()
        finite = np.isfinite(samples)
        n_samples, largest = finite.sum(axis=0), samples.max(axis=0, where=finite, initial=0)
        if estimator.layout.sigma_free:
            squares = (points.sigma * largest) ** 2 * n_samples
        else:
            solution = _engine.double.polish(estimator.layout, batch, points, False)
            squares = np.maximum(solution.chi_square, 1e-6)
        freedom = np.maximum(n_samples - estimator.n_fitted, 1)
        kept = (part.astype(np.float32) for part in points)
        return cls._make((*kept, largest, squares / freedom, freedom))

    @property
    def points(self) -> Points:
        """As the engine takes them."""
        return Points(*(part.astype(float, order="C") for part in self[:4]))


@dataclass(frozen=True)
class NoiseLaw:
    """What the voxels share of their noise. By default, nothing.

    A voxel's few residuals fix its variance poorly. It is averaged with the typical `variance`,
    which counts for `freedom` residuals: many if the voxels differ only by chance.

    Attributes
    ----------
    variance : float
        In the data's units, or over σ² if that is given.
    freedom : float
    misfit : float
        The factor by which the model's own error raises the variance.
    """

    variance: float = 1.0
    freedom: float = 0.0
    misfit: float = 1.0

    @classmethod
    def learn(cls, estimator: Estimator, batch: Batch, optima: Optima) -> Self:
        """From the plain fits of a sample of usable voxels."""
        variance, freedom = optima.variance, optima.freedom
        # Match the first two moments of ln s² to those of a scaled F distribution.
        shapes, which = np.unique(freedom / 2, return_inverse=True)
        logs = np.log(variance) - (special.digamma(shapes) - np.log(shapes))[which]
        excess = logs.var() - special.polygamma(1, shapes)[which].mean()
        half = np.interp(excess, _TRIGAMMAS, _HALVES)
        typical = np.exp(logs.mean() + special.digamma(half) - np.log(half))
        law = cls(float(typical), float(2 * half))
        return replace(law, misfit=_misfit(law.likelihoods(estimator, batch, optima), optima))

    def likelihoods(self, estimator: Estimator, batch: Batch, optima: Optima) -> Likelihoods:
        """The voxels, with their σ settled."""
        own, freedom = optima.variance, optima.freedom
        variance = (self.freedom * self.variance + freedom * own) / (self.freedom + freedom)
        powers = np.full(len(own), 1 / self.misfit)
        if estimator.layout.sigma_free:
            least = optima.largest / _HIGHEST_SNR
            batch = batch._replace(sigma=np.maximum(np.sqrt(variance), least))
            # An estimated σ widens the posterior as it does Student's t.
            powers *= 1 - 2 / np.maximum(self.freedom + freedom, 4)
        else:
            powers /= np.fmax(variance, 1)
        if (prior := batch.prior) is not None:
            # The power is for the data alone.
            precision = np.ascontiguousarray(prior.precision / powers[:, None, None])
            batch = batch._replace(prior=prior._replace(precision=precision))
        layout = estimator.layout._replace(sigma_free=False)
        return Likelihoods(layout, batch, optima.points, powers)


def _misfit(voxels: Likelihoods, optima: Optima) -> float:
    """The variance of the residuals' strongest pattern, over the most that noise would give it.

    A model's error has a pattern, which more measurements do not average away. The residuals show
    only the part that the fit could not absorb, and the absorbed part is taken to be as large.
    """
    layout, batch = voxels.layout, voxels.batch
    scheme, size = layout.scheme, batch.data.shape[1]
    some = slice(None, None, -(-batch.data.size // _MOST_RESIDUALS))
    row = np.empty(size, dtype=np.intp)
    row[scheme.source] = np.arange(len(scheme.b)).repeat(np.diff(scheme.row_start))
    points, data = rows_of(voxels.optima, some), batch.data[some]
    values = _engine.double.place(layout, batch.lower[some], batch.upper[some], points.positions)
    signal = _engine.double.signals(layout, values, points.frames)
    baselines = points.baselines * optima.largest[some, None]
    signal *= baselines[:, np.searchsorted(scheme.group_start, row, "right") - 1]
    noise = batch.sigma[some, None] / scheme.precision[row]
    is_rician = layout.likelihood == Likelihood.RICIAN
    floor = noise if is_rician else batch.noise_floor[some, None] * scheme.floor[row]
    # Above twice the floor, this is the magnitudes' mean within 0.04 σ.
    residuals = (data - np.sqrt(signal**2 + floor**2)) / noise
    residuals *= np.sqrt(voxels.powers[some, None])
    residuals = np.where((signal > 2 * floor) & np.isfinite(residuals), residuals, 0)
    count = len(residuals)
    products = residuals.T @ residuals if size < count else residuals @ residuals.T
    # The upper edge of Marchenko and Pastur's law.
    by_chance = count * (1 + np.sqrt(size / count)) ** 2
    return max(float(np.linalg.eigvalsh(products)[-1] / by_chance), 1.0)
