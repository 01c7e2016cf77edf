"""The model that users fit and sample."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

from dipy.core.gradients import GradientTable
from numpy.typing import ArrayLike

from dipy_cmm.acquisition.groups import independent_directions
from dipy_cmm.models.absence import refuse_absent
from dipy_cmm.models.description import ModelHelp
from dipy_cmm.models.estimator import Estimator
from dipy_cmm.models.fit import CompartmentFit
from dipy_cmm.models.information import refuse_undeterminable
from dipy_cmm.models.posterior import Posterior
from dipy_cmm.models.priors.pooling import checked_prior, fit_with_prior
from dipy_cmm.models.priors.stated import check_samplable, under_prior
from dipy_cmm.models.robust import fit_robustly
from dipy_cmm.models.sampling import Sampler
from dipy_cmm.models.signal_model import SignalModel
from dipy_cmm.models.starts import plan_search, with_random_starts
from dipy_cmm.models.voxels import Voxels


class CompartmentModel(SignalModel):
    """S = S0 Σ fraction × E, over compartments that share one frame of axes.

    Parameters
    ----------
    gtab : PGSETable or GradientTable
        Restricted compartments need its δ and Δ.
    noise : {"rician", "gaussian"}
        The likelihood. "gaussian" is least squares.
    baseline : {"per_te", "b0", "t2"}
        S0 is fitted for each echo time, taken from the mean b=0 signal of each echo time, or
        fitted as ``s0 * exp(-TE / t2)``.
    sigma : float or array_like, optional
        The noise of one acquisition, in the data's units: a number, a map, or one value per
        volume. By default it is estimated in each voxel.
    volume_sigma : (N,) array_like, optional
        The relative noise of each volume, when `sigma` is a map or is estimated.
    noise_floor : float or array_like, optional
        For averaged, filtered or denoised magnitudes: the σ of the raw images, which sets
        their floor. The fit is then to the Rician mean, and `sigma` is the spread about it.
        It is a number, a map, or each volume's own value, which `averages` does not divide.
    volume_floor : (N,) array_like, optional
        Factors that turn `noise_floor` into each volume's own. By default the floor follows the
        spread, as it does with a gain or with complex averages.
    tissue : {"ex_vivo", "in_vivo"}
        Selects the default bounds.
    restriction : {"gaussian_phase", "exact"}
        The signal inside spheres and round cylinders: the papers' approximation, or the solution
        of the Bloch-Torrey equation.
    exchange : bool
        Lets water cross the wall of a sphere or round cylinder, which is then exact. Adds
        `exchange_rate` (1/s), and derives `permeability` (µm/s) and `residence_time` (s).
    relaxation : {"shared", "separate"}
        "separate" gives each compartment its own rate, and fractions are then those at TE = 0.
        It adds ``<role>_t2`` with ``baseline="t2"``, and otherwise ``<role>_r2_difference``
        (1/s): the compartment's 1/T2 less that of the space around the cells.
    bounds : dict of name to (low, high), optional
    fixed : dict of name to number or map, optional
    ties : dict of name to str, optional
        Makes a parameter equal to the one named, or tortuous, as in
        ``{"ec_diffusivity2": "ec_diffusivity * (1 - ic_fraction)"}``.
    **compartments : Compartment
        Under any role names, as in ``ic=Cylinder(), ec=Zeppelin()``. A parameter is called
        ``<role>_<quantity>``, or just the quantity if there is one compartment.

    References
    ----------
    Farzi et al., IEEE Trans Med Imaging 2021, doi 10.1109/TMI.2021.3097907.

    Bailey et al., NMR Biomed 2017, doi 10.1002/nbm.3679.

    Examples
    --------
    >>> import dipy_cmm as cmm
    >>> model = cmm.CompartmentModel(cmm.heart_protocol(), ic=cmm.Sphere(), ec=cmm.Ball())
    >>> tissue = dict(ic_fraction=0.6, ic_radius=7, ic_diffusivity=1e-3, ec_diffusivity=2e-3)
    >>> print(model.fit(model.predict(tissue)).ic_radius.round(2))
    7.0
    """

    _declarations: Mapping[str, Any] = {}

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if cls.roles:
            # The options are documented once, above.
            options = inspect.cleandoc(CompartmentModel.__doc__ or "").partition("----------\n")[2]
            cls.__doc__ = ModelHelp(cls.__doc__, options.partition("\n**")[0])  # type: ignore[assignment]

    @classmethod
    def redeclared(
        cls, declarations: Mapping[str, Any], gtab: GradientTable, **options: Any
    ) -> Self:
        """A model that departs from its class's declarations, as that of a saved fit may.

        Parameters
        ----------
        declarations : mapping
            Values for class attributes such as `roles`, `default_bounds` and `ceilings`.
        gtab, **options
            As for the class.

        Returns
        -------
        CompartmentModel
        """
        model = cls.__new__(cls)
        vars(model).update(declarations, _declarations=declarations)
        cls.__init__(model, gtab, **options)
        return model

    def with_options(self, gtab: GradientTable | None = None, **changes: Any) -> Self:
        """The same model with another table, or with some options replaced.

        Parameters
        ----------
        gtab : GradientTable, optional
        **changes
            Any of the class's options.

        Returns
        -------
        CompartmentModel
        """
        if not self._declarations:
            return super().with_options(gtab, **changes)
        table, options = self.gtab if gtab is None else gtab, self.options.to_dict() | changes
        return self.redeclared(self._declarations, table, **options)

    @cached_property
    def estimator(self) -> Estimator:
        """The default search."""
        refuse_absent(self)
        refuse_undeterminable(self)
        return Estimator(
            self.layout,
            self.space,
            plan_search(self.space, self.gtab),
            n_fitted=self.n_parameters - self.options.sigma_free,
            axes_are_unique=independent_directions(self.gtab) == 6,
        )

    def check(self) -> None:
        """Raise what `fit` would, if the acquisition cannot determine this model."""
        _ = self.estimator

    def fit(
        self,
        data: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        prior: str | Mapping[str, tuple[float, float]] | None = None,
        robust: bool = False,
        n_jobs: int = -1,
        scheduler: Any = None,
        progress: bool = True,
        n_starts: int | None = None,
        chunk_size: int | None = None,
    ) -> CompartmentFit:
        """Fit every voxel. By default, a voxel's result depends on nothing but its own data.

        Parameters
        ----------
        data : (..., N) array_like
            Magnitudes. A NaN or masked sample is left out of its voxel's fit.
        mask : (...) array_like, optional
            The voxels to fit. Only they take up memory in the result.
        prior : {"learned", "spatial"} or dict of name to (mean, sd), optional
            Give each voxel its posterior mean and interval. "learned" takes the prior from the
            mask's other voxels, and "spatial" adds help from each voxel's neighbours. A dict
            states normal priors of your own. See ``fit.prior_share``.
        robust : bool
            Leave out each voxel's outlying measurements, and the frames that are spoiled in much
            of a slice, which the slice's voxels decide together. See ``fit.left_out``.
        n_jobs : int
            Number of threads; -1 is every available core.
        scheduler : str or distributed.Client, optional
            A Dask cluster to fit on.
        progress : bool
            Whether a long fit shows a bar on the terminal.
        n_starts : int, optional
            Add this many random starts, and follow each to its end. This is slow, and serves to
            check the default search.
        chunk_size : int, optional
            Voxels per task.

        Returns
        -------
        CompartmentFit
        """
        prior = None if prior is None else checked_prior(prior, self.space)
        if robust:
            options = {"n_jobs": n_jobs, "scheduler": scheduler, "progress": progress}
            options |= {"n_starts": n_starts, "chunk_size": chunk_size, "prior": prior}
            return fit_robustly(self, data, mask, **options)
        voxels = Voxels(data, mask, len(self.gtab), self.options, self.space)
        # A posterior must allow for the noise of the baselines.
        refits = prior is not None and self.options.baseline == "b0"
        estimator = (self.with_options(baseline="per_te") if refits else self).estimator
        if n_starts is not None:
            plan = with_random_starts(estimator.plan, self.space, n_starts)
            estimator = replace(estimator, plan=plan)
        parallel: dict[str, Any] = {
            "n_jobs": n_jobs,
            "scheduler": scheduler,
            "chunk_size": chunk_size,
            "quick": len(estimator.plan.starts.origins) < 8 and not self.options.exchange,
        }
        if prior is not None:
            maps = fit_with_prior(estimator, voxels, prior, progress and self.name, **parallel)
            return CompartmentFit(self, maps, settings={"n_starts": n_starts, "prior": prior})
        label = f"Fitting {self.name}" if progress else None
        maps = voxels.gather(estimator.maps, progress=label, **parallel)
        return CompartmentFit(self, maps, settings={"n_starts": n_starts})

    def sample(
        self,
        data: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        prior: Mapping[str, tuple[float, float]] | None = None,
        seed: int = 0,
        method: str = "adaptive",
        n_samples: int = 500,
        n_chains: int | None = None,
        burn_in: int | None = None,
        thin: int | None = None,
        keep_chains: bool = False,
        n_jobs: int = -1,
        scheduler: Any = None,
        progress: bool = True,
    ) -> Posterior:
        """Draw from each voxel's posterior by Metropolis sampling, starting at its optimum.

        The prior is uniform over the values that the bounds allow, over orientations and over
        positive baselines, and uniform in ln σ. Baselines are sampled even with ``baseline="b0"``.

        Parameters
        ----------
        data, mask, n_jobs, scheduler, progress
            As for `fit`.
        prior : dict of name to (mean, sd), optional
            Normal priors that multiply the uniform one. A learned or spatial prior is refused.
        seed : int
            With a voxel's place in the array, it fixes that voxel's draws.
        method : {"adaptive", "paper"}
            "adaptive" learns the proposal during burn-in. "paper" is that of Bailey 2017: one
            chain, proposals of 1% of each value, a burn-in of 5000 and every 400th step.
        n_samples : int
            Draws kept from each chain.
        n_chains, burn_in, thin : int, optional
            Replace the method's own settings. Unless `burn_in` or `thin` is given, the adaptive
            method runs a voxel whose chains have not mixed again, and for longer.
        keep_chains : bool
            Keep every draw, for `Posterior.chains`. Otherwise only summaries take up memory.

        Returns
        -------
        Posterior
        """
        stated = None if prior is None else check_samplable(checked_prior(prior, self.space))
        voxels = Voxels(data, mask, len(self.gtab), self.options, self.space)
        # Holding the baselines at their noisy b=0 values would make the posterior far too narrow.
        model = self.with_options(baseline="per_te") if self.options.baseline == "b0" else self
        sampler = Sampler.configure(
            model.estimator, method, seed, n_samples, n_chains, burn_in, thin, keep_chains
        )
        sampler.refuse_excess(len(voxels.region))
        maps = voxels.gather(
            partial(under_prior, sampler.maps, stated, model.space) if stated else sampler.maps,
            chunk_size=sampler.chunk_size,
            n_jobs=n_jobs,
            progress=f"Sampling {self.name}" if progress else None,
            scheduler=scheduler,
        )
        return Posterior(sampler.names, maps)
