"""Fit an image with a prior."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._engine.layout import Batch, SitePlan, rows_of
from dipy_cmm._support.errors import InputError, choose
from dipy_cmm._support.parallel import one_blas_thread
from dipy_cmm._support.progress import with_progress
from dipy_cmm.models.estimator import Estimator
from dipy_cmm.models.maps import VoxelMaps
from dipy_cmm.models.priors import spatial
from dipy_cmm.models.priors.caution import cautious
from dipy_cmm.models.priors.learning import growing_mixtures
from dipy_cmm.models.priors.mixture import Mixture, posteriors
from dipy_cmm.models.priors.noise import NoiseLaw, Optima
from dipy_cmm.models.priors.stated import Stated, checked_statement, under_prior
from dipy_cmm.models.priors.summary import summarise
from dipy_cmm.models.priors.valleys import shared_errors
from dipy_cmm.models.space import ParameterSpace
from dipy_cmm.models.voxels import Voxels

LEARNED_PRIORS = ("learned", "spatial")
_SAMPLE_SIZES = 768, 4096
_SAMPLED_ROWS = 60_000
# Under a stated prior the posterior may be wide, and its mean far from its mode.
_ONE_CLASS = SitePlan(most_steps=8, tolerance=0.1)


def checked_prior(prior: Any, space: ParameterSpace) -> str | Stated:
    """One of `LEARNED_PRIORS`, or a mean and a standard deviation for some parameters."""
    if not space.free:
        raise InputError("Every parameter is fixed, so a prior has nothing to act on.")
    if isinstance(prior, Mapping):
        return checked_statement(prior, space)
    if not isinstance(prior, str):
        raise InputError(
            'The prior must be "learned", "spatial" or as in {"ic_radius": (mean, sd)}, '
            f"not {prior!r}."
        )
    return choose("prior", prior, LEARNED_PRIORS)


@dataclass(frozen=True)
class Pooler:
    """All that a worker needs besides the voxels and their `Optima`."""

    estimator: Estimator
    noise: NoiseLaw
    mixture: Mixture
    shared_errors: NDArray
    plan: SitePlan

    def messages(self, batch: Batch, _flat_index: NDArray, *optima: NDArray) -> dict[str, NDArray]:
        """What each voxel tells its neighbours."""
        voxels = self.noise.likelihoods(self.estimator, batch, Optima(*optima))
        return spatial.messages(voxels, self.mixture)

    def maps(self, batch: Batch, _flat_index: NDArray, *known: NDArray) -> dict[str, NDArray]:
        """Every array of a `CompartmentFit`, given the optima and any message from neighbours."""
        optima, heard = known[: len(Optima._fields)], known[len(Optima._fields) :]
        voxels = self.noise.likelihoods(self.estimator, batch, Optima(*optima))
        own, points = voxels.sites(self.mixture.gaussians(), self.plan)
        sites = spatial.with_heard(own, spatial.Heard(*heard)) if heard else own
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            found = posteriors(sites, self.mixture)
            return summarise(self.estimator, batch, own, found, points, self.shared_errors)


def fit_with_prior(
    estimator: Estimator, voxels: Voxels, prior: str | Stated, progress: str | bool, **parallel: Any
) -> VoxelMaps:
    """The maps of a fit. `progress` names the model, and `parallel` is for `Voxels.gather`."""

    def label(doing: str) -> str | None:
        return f"{doing} {progress}" if progress else None

    space = estimator.space
    flat = Mixture.flat(len(space.free))
    pooler = Pooler(estimator, NoiseLaw(), flat, flat.errors, _ONE_CLASS)
    if not isinstance(prior, str):
        fit = partial(under_prior, partial(_fit_alone, pooler), prior, space)
        return voxels.gather(fit, progress=label("Fitting"), **parallel)
    found = voxels.gather(partial(_optima, estimator), progress=label("Fitting"), **parallel)
    optima = Optima(**found.rows)
    heard: list[NDArray] = []
    if len(rows := _sample(estimator, voxels, optima)):
        sample = voxels.batch(rows), rows_of(optima, rows)
        with one_blas_thread():
            pooler = _learn(estimator, *sample, label("Learning the prior of"))
        if prior == "spatial":
            told = voxels.gather(
                pooler.messages, beside=optima, progress=label("Classifying"), **parallel
            )
            heard += spatial.from_neighbours(
                told, pooler.mixture, parallel["n_jobs"], label("Comparing neighbours in")
            )
    beside = *optima, *heard
    return voxels.gather(pooler.maps, beside=beside, progress=label("Pooling"), **parallel)


def _optima(estimator: Estimator, batch: Batch, _flat_index: NDArray) -> dict[str, NDArray]:
    return Optima.find(estimator, batch)._asdict()


def _fit_alone(pooler: Pooler, batch: Batch, flat_index: NDArray) -> dict[str, NDArray]:
    return pooler.maps(batch, flat_index, *Optima.find(pooler.estimator, batch))


def _learn(estimator: Estimator, batch: Batch, optima: Optima, progress: str | None) -> Pooler:
    noise = NoiseLaw.learn(estimator, batch, optima)
    sample = noise.likelihoods(estimator, batch, optima)
    steps = growing_mixtures(sample)
    *_, learned = with_progress(steps, progress) if progress else steps
    mixture = cautious(learned, len(sample))
    return Pooler(estimator, noise, mixture, shared_errors(mixture, sample), SitePlan())


def _sample(estimator: Estimator, voxels: Voxels, optima: Optima) -> NDArray[np.intp]:
    """Rows of usable voxels to learn from, whatever the order of the data's memory."""
    order = np.argsort(voxels.region.flat_index)
    order = order[np.isfinite(optima.variance[order])]
    # Learning costs a few plain fits of the sample, so a long protocol gets a smaller one.
    count = len(order)
    size = np.clip(_SAMPLED_ROWS // len(estimator.layout.scheme.b), count // 6, count // 2)
    size = np.clip(size, *_SAMPLE_SIZES)
    # Multiples of the golden ratio give every lesion its fair share, and follow no grid.
    turns = np.arange(count) * (1 + np.sqrt(5)) / 2
    return order[turns % 1 * count < size]
