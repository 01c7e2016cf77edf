"""The result of a fit: arrays over the voxels, under names."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from dipy.core.gradients import GradientTable
from dipy.reconst.base import ReconstFit
from numpy.typing import ArrayLike, NDArray
from scipy import special

from dipy_cmm._support.errors import InputError, choose
from dipy_cmm.acquisition.groups import TIME_TOLERANCE
from dipy_cmm.acquisition.table import PGSETable, as_pgse_table
from dipy_cmm.models import orientation, signals
from dipy_cmm.models.estimator import Status
from dipy_cmm.models.uncertainty import ON_BOUND, Mark

if TYPE_CHECKING:
    from dipy.core.sphere import Sphere
    from dipy.direction.peaks import PeaksAndMetrics

    from dipy_cmm.models.model import CompartmentModel


class CompartmentFit(ReconstFit):
    """Maps from `CompartmentModel.fit`, NaN wherever no fit was made.

    Each parameter and derived quantity is an attribute, as in ``fit.ic_radius``. The role may be
    left out when only one has the quantity. Indexing gives the fit of part of the image.

    Attributes
    ----------
    evecs : (..., 3, 3) ndarray
        ``evecs[..., :, i]`` is axis i, along the array axes.
    cone : (..., 3) ndarray
        The half-angle, in degrees, that holds each axis with 95% confidence. Infinite for an
        axis that the model or the data does not determine.
    status : ndarray of `Status`
    rmse : ndarray
        Of the residuals divided by their S0.
    misfit : ndarray
        The residuals' spread over σ. Where a given σ is clearly too small for the residuals, the
        errors are widened by this factor.
    log_likelihood : ndarray
    baselines : (..., groups) ndarray
        The S0 of each of ``model.groups``.
    n_samples : ndarray
        How many samples each voxel's fit used.
    affine : (4, 4) ndarray or None
        Set by `load_fit`.
    """

    def __init__(
        self, model: "CompartmentModel", maps: Mapping[str, NDArray], affine: NDArray | None = None
    ) -> None:
        self.model, self.maps, self.affine = model, dict(maps), affine

    def __getattr__(self, name: str) -> Any:
        # Unpickling looks attributes up before `maps` exists.
        maps = self.__dict__.get("maps", {})
        matches = [name] if name in maps else [n for n in maps if n.endswith(f"_{name}")]
        if len(matches) != 1:
            known = ", ".join(self.model.quantities) if maps else "none"
            raise AttributeError(f"The fit has no single {name!r}. Its quantities: {known}.")
        return maps[matches[0]][()]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.maps]

    def __getitem__(self, index: Any) -> Self:
        index = index if isinstance(index, tuple) else (index,)
        self.maps["status"][index]  # raises for too many indices, which would reach other axes
        maps = {
            name: np.asarray(values[index + (slice(None),) * (values.ndim - len(self.shape))])
            for name, values in self.maps.items()
        }
        return type(self)(self.model, maps)

    def __repr__(self) -> str:
        return f"<CompartmentFit {self.model.name}: shape {self.shape}, {self.fitted.sum()} fitted>"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of each map."""
        return self.maps["status"].shape

    @property
    def fitted(self) -> NDArray[np.bool_]:
        """Where a fit was made."""
        return self.maps["status"] & (Status.UNUSABLE | Status.OUTSIDE_MASK) == 0

    def _named(self, names: Any, suffix: str = "") -> dict[str, NDArray]:
        return {name: self.maps[name + suffix][()] for name in names}

    @property
    def params(self) -> dict[str, NDArray]:
        """Every parameter, the fixed and tied ones, `s0` and `sigma` included."""
        return self._named(self.model.parameters)

    @property
    def derived(self) -> dict[str, NDArray]:
        """What follows from the parameters: FA, MD, dispersion angles and cellularity."""
        return self._named(self.model.space.derived)

    @property
    def stderr(self) -> dict[str, NDArray]:
        """Standard errors of `params` and `derived`: infinite if undetermined, 0 if fixed."""
        return self._named(self.model.quantities, "_stderr")

    @property
    def marks(self) -> dict[str, NDArray]:
        """The `Mark` flags of `params` and `derived`."""
        return self._named(self.model.quantities, "_marks")

    def _marked(self, mark: Mark) -> dict[str, NDArray[np.bool_]]:
        return {name: marks & mark > 0 for name, marks in self.marks.items()}

    @property
    def at_bound(self) -> dict[str, NDArray[np.bool_]]:
        """Where each parameter sits on a bound."""
        return self._marked(ON_BOUND)

    @property
    def undetermined(self) -> dict[str, NDArray[np.bool_]]:
        """Where the data does not determine each value."""
        return self._marked(Mark.UNDETERMINED)

    @property
    def leaning(self) -> dict[str, NDArray[np.bool_]]:
        """Where each value depends on another parameter's bound."""
        return self._marked(Mark.LEANING)

    @property
    def aic(self) -> NDArray:
        """Akaike's information criterion, 2k − 2 ln L."""
        return 2 * self.model.n_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> NDArray:
        """The Bayesian information criterion, k ln N − 2 ln L."""
        penalty = self.model.n_parameters * np.log(np.maximum(self.n_samples, 1))
        return penalty - 2 * self.log_likelihood

    def interval(self, name: str, level: float = 0.95) -> tuple[NDArray, NDArray]:
        """The ends of a confidence interval, by Student's t if σ was estimated."""
        name = choose("quantity", name, self.model.quantities)
        if not 0 < level < 1:
            raise InputError(f"The level must lie between 0 and 1, not {level}.")
        freedom = np.maximum(self.n_samples - self.model.n_parameters + 1, 1)
        freedoms, inverse = np.unique(freedom, return_inverse=True)
        quantile = special.ndtri((1 + level) / 2)
        if self.model.options.sigma_free:
            quantile = special.stdtrit(freedoms, (1 + level) / 2)[inverse].reshape(self.shape)
        reach = quantile * self.maps[f"{name}_stderr"]
        return self.maps[name] - reach, self.maps[name] + reach

    def predict(self, gtab: GradientTable | None = None, *, S0: ArrayLike | None = None) -> NDArray:
        """The noise-free signal in the data's units, as (..., N).

        Parameters
        ----------
        gtab : GradientTable, optional
            Other measurements. Each takes the baseline that was fitted at its echo time.
        S0 : float or map, optional
            Replaces the fitted baselines, and is needed for an echo time that the fit has not
            seen. With ``baseline="t2"`` it is the signal at TE = 0.
        """
        table = self.model.gtab if gtab is None else as_pgse_table(gtab)
        signal = self.model.attenuation(self.params, self.evecs, None if gtab is None else table)
        return self._times_baselines(signal, table, S0)

    def baseline_signal(self) -> NDArray:
        """Each measurement's S0, as (..., N)."""
        gtab = self.model.gtab
        return self._times_baselines(np.ones((*self.shape, len(gtab))), gtab, None)

    def _times_baselines(self, signal: NDArray, table: PGSETable, S0: Any) -> NDArray:
        if S0 is not None and np.ndim(S0) and np.shape(S0) != self.shape:
            raise InputError(f"S0 has shape {np.shape(S0)}, but the fit's is {self.shape}.")
        if self.model.options.baseline == "t2":
            signals.relax(signal, table, self.t2)
            S0 = self.s0 if S0 is None else S0
        if S0 is None:
            signals.scale_by_group(signal, self.baselines, _matching_groups(self.model, table))
        else:
            signal *= np.asarray(S0)[..., None]
        return signal

    def odf(self, sphere: "Sphere") -> NDArray:
        """The density of cell axes on `sphere`, as (..., vertices); 0 where no fit was made.

        This is the fitted Bingham distribution if the model has one. Otherwise it is a narrow
        lobe about the first axis.
        """
        return orientation.odf(self, sphere.vertices)

    def color_fa(self, role: str | None = None) -> NDArray:
        """The first axis as RGB, scaled by the FA of one compartment, as (..., 3)."""
        names = [name for name in self.derived if name.split("_")[-1] == "fa"]
        if not names:
            raise InputError(f"{self.model.name} has no tensor-like compartment.")
        anisotropic = [name for name in names if np.any(self.maps[name] > 1e-6)] or names
        name = anisotropic[-1] if role is None else choose("FA map", f"{role}_fa", names)
        return np.nan_to_num(abs(self.evecs[..., 0]) * self.maps[name][..., None])

    def to_pam(self, affine: ArrayLike | None = None, *, sh_order: int = 8) -> "PeaksAndMetrics":
        """Peaks and spherical harmonics for ``dipy_track`` and ``dipy.tracking``."""
        return orientation.to_pam(self, self._checked_affine(affine), sh_order)

    def save(self, folder: str | Path, affine: Any = None, *, force: bool = False) -> None:
        """Write the folder that `load_fit` reads. Nothing is replaced without `force`."""
        from dipy_cmm.models.storage import save_fit

        save_fit(self, folder, self._checked_affine(affine), force=force)

    def _checked_affine(self, affine: ArrayLike | None) -> NDArray:
        matrix = np.asarray(self.affine if affine is None else affine, dtype=float)
        if matrix.shape != (4, 4) or not np.isfinite(matrix).all():
            raise InputError("The image's 4 × 4 affine is needed.")
        return matrix


def _matching_groups(model: "CompartmentModel", gtab: PGSETable) -> NDArray[np.intp]:
    """Which fitted baseline each measurement of `gtab` shares."""
    own = model.gtab
    if gtab is own or gtab.matches(own):
        return model.groups
    by_echo_time = own.echo_time is not None and gtab.echo_time is not None
    if not by_echo_time and model.groups.max() == 0:
        return np.zeros(len(gtab), dtype=np.intp)
    if by_echo_time:
        known, wanted, groups = own.echo_time[:, None], gtab.echo_time[:, None], model.groups
    elif own.has_timing and gtab.has_timing:
        # Without echo times, a timing stands for one.
        known, wanted = (np.column_stack([t.small_delta, t.big_delta]) for t in (own, gtab))
        known, groups = known[~own.reference_mask], model.groups[~own.reference_mask]
        weighted = np.flatnonzero(~gtab.reference_mask)
        if len(weighted) and len(np.unique(wanted[gtab.reference_mask], axis=0)) < 2:
            following = np.searchsorted(weighted, np.arange(len(gtab)))
            wanted = wanted[weighted[following.clip(max=len(weighted) - 1)]]
    else:
        raise InputError("The fit has several baselines. Give the table's echo times, or S0.")
    known, first = np.unique(known, axis=0, return_index=True)
    wanted, inverse = np.unique(wanted, axis=0, return_inverse=True)
    gaps = abs(wanted[:, None] - known).max(axis=2)
    unseen = gaps.min(axis=1) > TIME_TOLERANCE
    if unseen.any():
        what = "echo time" if by_echo_time else "timing"
        times = ", ".join(f"{time * 1e3:g}" for time in wanted[unseen.argmax()])
        raise InputError(f"The fit has no baseline for the {what} {times} ms. Give S0.")
    return groups[first][gaps.argmin(axis=1)][inverse]
