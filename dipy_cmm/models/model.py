"""A signal model made of compartments."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from dipy.core.gradients import GradientTable
from dipy.reconst.base import ReconstModel
from numpy.typing import ArrayLike, NDArray

from dipy_cmm._engine.layout import Layout
from dipy_cmm._support.errors import InputError, choose
from dipy_cmm.acquisition.groups import baseline_labels, independent_directions
from dipy_cmm.acquisition.table import PGSETable, as_pgse_table
from dipy_cmm.models import signals
from dipy_cmm.models.compartments import Compartment
from dipy_cmm.models.estimator import Estimator, Status
from dipy_cmm.models.fit import CompartmentFit
from dipy_cmm.models.information import refuse_undeterminable
from dipy_cmm.models.options import Options
from dipy_cmm.models.parameters import S0, SIGMA, Derived, Parameter
from dipy_cmm.models.posterior import Posterior
from dipy_cmm.models.sampling import Sampler
from dipy_cmm.models.scheme import arrange, restriction_tables
from dipy_cmm.models.space import Bounds, ParameterSpace, declared_parameters
from dipy_cmm.models.starts import plan_search, with_random_starts
from dipy_cmm.models.voxels import Voxels

# Free water at 37 °C diffuses at 3e-3 mm²/s, and noise and perfusion add to that.
IN_VIVO_DIFFUSIVITY = 3.5e-3


class CompartmentModel(ReconstModel):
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
    tissue : {"ex_vivo", "in_vivo"}
        Selects the default bounds.
    bounds : dict of name to (low, high), optional
    fixed : dict of name to number or map, optional
    ties : dict of name to str, optional
        Makes a parameter equal to the one named, or tortuous, as in
        ``{"ec_diffusivity2": "ec_diffusivity * (1 - ic_fraction)"}``.
    **compartments : Compartment
        Under any role names, as in ``ic=Cylinder(), ec=Zeppelin()``. A parameter is called
        ``<role>_<quantity>``, or just the quantity if there is one compartment.
    """

    # A named model declares these.
    name = "custom"
    roles: ClassVar[Mapping[str, Compartment]] = {}
    default_bounds: ClassVar[Mapping[str, Bounds]] = {}
    in_vivo_bounds: ClassVar[Mapping[str, Bounds]] = {}
    default_fixed: ClassVar[Mapping[str, float]] = {}
    default_ties: ClassVar[Mapping[str, str]] = {}
    ceilings: ClassVar[Mapping[str, str]] = {}

    def __init__(self, gtab: GradientTable, **keywords: Any) -> None:
        self.gtab: PGSETable = as_pgse_table(gtab)
        self.compartments = dict(self.roles)
        for keyword, value in keywords.items():
            if keyword in Options.names():
                continue
            if self.roles or not (isinstance(value, Compartment) and keyword.isidentifier()):
                own = "" if self.roles else ", and compartments as in ic=Cylinder()"
                valid = ", ".join(Options.names())
                raise InputError(f"Unknown option {keyword!r}. Valid options: {valid}{own}.")
            self.compartments[keyword] = value
        if not self.roles:
            self.name = "-".join(type(c).__name__.lower() for c in self.compartments.values())
        self.options = Options(**{k: v for k, v in keywords.items() if k in Options.names()})
        self.space = self._constrained_space()
        signals.require_timing(self.space, self.gtab)

    def _constrained_space(self) -> ParameterSpace:
        """Lay the user's constraints over the model's defaults."""
        options = self.options
        parameters = declared_parameters(self.compartments, options.baseline == "t2")
        valid = parameters | {"s0": S0}
        for kind in ("bounds", "fixed", "ties"):
            given = getattr(options, kind).items()
            setattr(options, kind, {choose("parameter", name, valid): v for name, v in given})
        options.bounds = {n: _checked_bounds(valid[n], b) for n, b in options.bounds.items()}
        for name, value in options.fixed.items():
            options.fixed[name] = _checked_fixed(valid[name], value, options.bounds.get(name))

        # What the user says of a parameter replaces the model's own fixed value or tie.
        told = {*options.bounds, *options.fixed, *options.ties}
        fixed = {n: v for n, v in self.default_fixed.items() if n not in told} | options.fixed
        ties = {n: v for n, v in self.default_ties.items() if n not in told} | options.ties
        in_vivo = options.tissue == "in_vivo"
        bounds = {**self.default_bounds, **(self.in_vivo_bounds if in_vivo else {})}
        for name, parameter in parameters.items():
            low, high = bounds.get(name, parameter.bounds)
            if in_vivo and parameter.unit == "mm²/s" and name not in bounds:
                high = max(high, IN_VIVO_DIFFUSIVITY)
            low, high = options.bounds.get(name, parameter.limits if name in ties else (low, high))
            ceiling = self.ceilings.get(name, parameter.ceiling)
            parameters[name] = replace(parameter, bounds=(low, high), ceiling=ceiling)
        numbers = {n: np.nan if np.ndim(v) else v for n, v in fixed.items() if n != "s0"}
        return ParameterSpace(self.compartments, parameters, numbers, ties)

    def with_options(self, gtab: GradientTable | None = None, **changes: Any) -> Self:
        """The same model with another table, or with some options replaced."""
        keywords = self.options.to_dict() | changes
        roles = {} if self.roles else self.compartments
        return type(self)(self.gtab if gtab is None else gtab, **roles, **keywords)

    def subset(self, rows: Any) -> Self:
        """The same model for some of the measurements, to fit ``data[..., rows]``."""
        changes = {}
        if self.options.volume_sigma is not None:
            changes["volume_sigma"] = self.options.volume_sigma[rows]
        elif self.options.sigma_is_per_volume(len(self.gtab)):
            changes["sigma"] = self.options.sigma[rows]
        # σ and the floor are stated for the average volume, which the subset changes.
        rescale = self.options.relative_noise(len(self.gtab))[rows].mean()
        for name in {"sigma", "noise_floor"} - set(changes):
            if getattr(self.options, name) is not None:
                changes[name] = getattr(self.options, name) * rescale
        return self.with_options(self.gtab[rows], **changes)

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The description of each entry of ``fit.params``."""
        return self.space.parameters | {"s0": S0, "sigma": SIGMA}

    @property
    def quantities(self) -> dict[str, Parameter | Derived]:
        """The description of each parameter and each derived quantity."""
        return {**self.parameters, **self.space.derived}

    @cached_property
    def groups(self) -> NDArray[np.intp]:
        """For each measurement, the index of its baseline in ``fit.baselines``."""
        if self.options.baseline != "t2":
            return baseline_labels(self.gtab)
        if self.gtab.echo_time is None:
            raise InputError('baseline="t2" needs echo times. Give echo_time (--echo_time).')
        return np.zeros(len(self.gtab), dtype=np.intp)

    @property
    def n_parameters(self) -> int:
        """The k of AIC and BIC: free parameters, angles, fitted baselines and an estimated σ."""
        baselines = int(self.groups.max()) + 1 - ("s0" in self.options.fixed)
        return (
            len(self.space.free)
            + len(self.space.structure.turns)
            + (0 if self.options.baseline == "b0" else baselines)
            + self.options.sigma_free
        )

    @cached_property
    def layout(self) -> Layout:
        """The model and the acquisition in the engine's terms."""
        options = self.options
        if options.baseline == "b0":
            unreferenced = np.setdiff1d(self.groups, self.groups[self.gtab.reference_mask])
            if len(unreferenced):
                raise InputError(
                    'baseline="b0" needs a b=0 measurement at every echo time, but measurement '
                    f"{np.argmax(self.groups == unreferenced[0]) + 1} has none. "
                    'Use baseline="per_te".'
                )
        scheme = arrange(self.gtab, self.groups, options.precision(self.gtab))
        return Layout(
            self.space.structure,
            scheme,
            restriction_tables(scheme, self.compartments.values()),
            options.likelihood,
            options.baseline_rule,
            options.sigma_free,
        )

    @cached_property
    def estimator(self) -> Estimator:
        """The default search."""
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

    @cached_property
    def _signal_layout(self) -> Layout:
        return signals.signal_layout(self.space, self.gtab)

    def fit(
        self,
        data: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        n_jobs: int = -1,
        scheduler: Any = None,
        progress: bool = True,
        n_starts: int | None = None,
        chunk_size: int | None = None,
    ) -> CompartmentFit:
        """Fit every voxel. A voxel's result depends on nothing but its own data.

        Parameters
        ----------
        data : (..., N) array_like
            Magnitudes. A NaN sample is left out of its voxel's fit.
        mask : (...) array_like, optional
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
        """
        voxels = Voxels(data, mask, len(self.gtab), self.options, self.space)
        estimator = self.estimator
        if n_starts is not None:
            plan = with_random_starts(estimator.plan, self.space, n_starts)
            estimator = replace(estimator, plan=plan)
        maps = voxels.gather(
            estimator.maps,
            chunk_size=chunk_size,
            n_jobs=n_jobs,
            progress=f"Fitting {self.name}" if progress else None,
            scheduler=scheduler,
        )
        maps["status"][~voxels.mask] = Status.OUTSIDE_MASK
        return CompartmentFit(self, maps)

    def sample(
        self,
        data: ArrayLike,
        mask: ArrayLike | None = None,
        *,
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
        seed : int
            With a voxel's place in the array, it fixes that voxel's draws.
        method : {"adaptive", "paper"}
            "adaptive" learns the proposal during burn-in. "paper" is that of Bailey 2017: one
            chain, proposals of 1% of each value, a burn-in of 5000 and every 400th step.
        n_samples : int
            Draws kept from each chain.
        n_chains, burn_in, thin : int, optional
            Replace the method's own settings. Unless `burn_in` or `thin` is given, the adaptive
            method runs a voxel whose chains have not mixed once more, seven times as long.
        keep_chains : bool
            Keep every draw, for `Posterior.chains`. Otherwise only summaries take up memory.
        """
        voxels = Voxels(data, mask, len(self.gtab), self.options, self.space)
        # Holding the baselines at their noisy b=0 values would make the posterior far too narrow.
        model = self.with_options(baseline="per_te") if self.options.baseline == "b0" else self
        sampler = Sampler.configure(
            model.estimator, method, seed, n_samples, n_chains, burn_in, thin, keep_chains
        )
        sampler.refuse_excess(int(np.prod(voxels.shape)))
        maps = voxels.gather(
            sampler.maps,
            chunk_size=sampler.chunk_size,
            n_jobs=n_jobs,
            progress=f"Sampling {self.name}" if progress else None,
            scheduler=scheduler,
        )
        return Posterior(sampler.names, maps)

    def predict(
        self,
        params: Mapping[str, ArrayLike],
        *,
        evecs: ArrayLike | None = None,
        S0: ArrayLike = 1.0,
    ) -> NDArray:
        """The noise-free signal, as (..., N). Arrays broadcast, and bounds do not apply.

        Parameters
        ----------
        params : dict of name to array_like
            Fixed and tied parameters, and one fraction, may be left out. T2 decay is applied
            only if `t2` is given.
        evecs : (..., 3, 3) array_like, optional
            ``evecs[..., :, i]`` is axis i. By default, the array axes.
        S0 : array_like
        """
        fixed = {**self.space.fixed, **self.options.fixed}
        values = signals.complete(self.space, params, {n: fixed[n] for n in fixed if n != "t2"})
        signal = self.attenuation(values, signals.checked_frames(evecs))
        if "t2" in values:
            signals.relax(signal, self.gtab, values["t2"])
        return signal if np.isscalar(S0) and S0 == 1 else signal * np.asarray(S0)[..., None]

    def attenuation(
        self, values: Mapping[str, NDArray], evecs: NDArray, gtab: PGSETable | None = None
    ) -> NDArray:
        """Σ fraction × E for a complete, trusted set of values, on this table or another."""
        layout = self._signal_layout if gtab is None else signals.signal_layout(self.space, gtab)
        return signals.attenuation(self.space, layout, values, evecs)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}: {len(self.gtab)} measurements>"


def _checked_bounds(parameter: Parameter, bounds: Any) -> Bounds:
    values = parameter.checked(bounds)
    if values.shape != (2,) or not values[0] < values[1]:
        raise InputError(
            f"The bounds of {parameter.name} must be (low, high) with low < high, not {bounds}. "
            "To hold it at one value, fix it."
        )
    return float(values[0]), float(values[1])


def _checked_fixed(parameter: Parameter, value: Any, bounds: Bounds | None) -> float | NDArray:
    values = np.array(parameter.checked(value))
    if values.ndim == 0 and not np.isfinite(values):
        raise InputError(f"{parameter.name} cannot be fixed to {value}.")
    if bounds and np.any((values < bounds[0]) | (values > bounds[1])):
        raise InputError(f"{parameter.name} is fixed outside the bounds given for it, {bounds}.")
    return values if values.ndim else float(values)
