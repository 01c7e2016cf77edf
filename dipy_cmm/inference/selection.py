"""Choose among models, voxel by voxel, with information criteria."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from dipy.core.gradients import GradientTable
from numpy.typing import ArrayLike, NDArray

from dipy_cmm._support.errors import InputError, choose
from dipy_cmm._support.images import save_map, with_three_axes
from dipy_cmm._support.parallel import map_chunks
from dipy_cmm.models.catalogue import get_model, model_names
from dipy_cmm.models.estimator import Status
from dipy_cmm.models.fit import CompartmentFit
from dipy_cmm.models.model import CompartmentModel

CRITERIA = ("aic", "bic")
FORMAT_VERSION = 1
_MAPS = ("best", "weights", "relative_aic", "relative_bic")
SELECTION_FILES = (*(f"{name}.nii.gz" for name in _MAPS), "selection.json")


@dataclass(frozen=True)
class Selection:
    """Fits of several models to the same data, and which explains each voxel best.

    The maps are NaN, and `best` is −1, in voxels that lie outside any fit's mask or that no
    model could fit. Where only some models could be fitted, the others have no weight.

    Attributes
    ----------
    fits : list of CompartmentFit
    criterion : {"aic", "bic"}
        What `best` and `weights` go by.
    """

    fits: list[CompartmentFit]
    criterion: str

    @property
    def names(self) -> list[str]:
        """The models' names. A repeated name is numbered, as in "ball", "ball_2"."""
        given = [fit.model.name for fit in self.fits]
        repeats = [given[:index].count(name) for index, name in enumerate(given)]
        return [f"{name}_{n + 1}" if n else name for name, n in zip(given, repeats, strict=True)]

    @cached_property
    def relative_aic(self) -> NDArray:
        """Each model's AIC less the voxel's lowest, as (..., models)."""
        return self._relative("aic")

    @cached_property
    def relative_bic(self) -> NDArray:
        """Each model's BIC less the voxel's lowest, as (..., models)."""
        return self._relative("bic")

    @cached_property
    def weights(self) -> NDArray:
        """Akaike (or Schwarz) weights, as (..., models). They sum to 1."""
        weights = np.exp(getattr(self, f"relative_{self.criterion}") / -2)
        return weights / weights.sum(axis=-1, keepdims=True)

    @cached_property
    def best(self) -> NDArray[np.int16]:
        """The index of each voxel's best model, or −1."""
        is_best = getattr(self, f"relative_{self.criterion}") == 0
        return np.where(is_best.any(axis=-1), is_best.argmax(axis=-1), -1).astype(np.int16)[()]

    def _relative(self, criterion: str) -> NDArray:
        scores = np.stack([getattr(fit, criterion) for fit in self.fits], axis=-1)
        lowest = np.where(_in_every_mask(self.fits), np.fmin.reduce(scores, axis=-1), np.nan)
        scores[np.isnan(scores)] = np.inf
        scores -= lowest[..., None]
        return scores

    def write(self, folder: str | Path, affine: ArrayLike) -> None:
        """Write `SELECTION_FILES` into an empty folder. Volumes follow the order of `names`."""
        shape = self.fits[0].shape
        images = {name: np.asarray(getattr(self, name)) for name in _MAPS}

        def write_map(name: str) -> None:
            save_map(Path(folder, f"{name}.nii.gz"), with_three_axes(images[name], shape), affine)

        list(map_chunks(write_map, _MAPS))
        wins = np.bincount(np.ravel(self.best) + 1, minlength=len(self.fits) + 1)[1:]
        manifest = {
            "format_version": FORMAT_VERSION,
            "criterion": self.criterion,
            "models": self.names,
            "n_parameters": [int(fit.model.n_parameters) for fit in self.fits],
            "voxels_won": wins.tolist(),
        }
        text = json.dumps(manifest, indent=2) + "\n"
        Path(folder, "selection.json").write_text(text, encoding="utf-8")


def select_model(
    models: Iterable[CompartmentModel | str],
    data: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    criterion: str = "aic",
    gtab: GradientTable | None = None,
    **fit_options: Any,
) -> Selection:
    """Fit each model, and compare them in every voxel.

    Parameters
    ----------
    models : sequence of CompartmentModel or str
        They must share their acquisition, noise options and baseline. A name, "heart" or
        "breast" stands for models with default options on `gtab`.
    data : (..., N) array_like
    mask : (...) array_like, optional
    criterion : {"aic", "bic"}
    gtab : GradientTable, optional
        Needed only with names.
    **fit_options
        Passed to each model's ``fit``.
    """
    criterion = choose("criterion", criterion, CRITERIA)
    candidates: list[CompartmentModel] = []
    for model in [models] if isinstance(models, str | CompartmentModel) else models:
        if isinstance(model, CompartmentModel):
            candidates.append(model)
        elif isinstance(model, str) and gtab is not None:
            candidates += [get_model(name, gtab) for name in model_names(model)]
        else:
            raise InputError(f"Expected a model, or its name and gtab=, but got {model!r}.")
    refuse_incomparable(candidates)
    for model in candidates:
        model.estimator  # noqa: B018  (refuses what the table cannot determine, before any fit)
    data = np.asarray(data)
    return compare_fits([model.fit(data, mask, **fit_options) for model in candidates], criterion)


def compare_fits(fits: Iterable[CompartmentFit], criterion: str = "aic") -> Selection:
    """Compare finished fits, such as those from `load_fit`, in the voxels that they share."""
    criterion, fits = choose("criterion", criterion, CRITERIA), list(fits)
    refuse_incomparable([fit.model for fit in fits])
    if len({fit.shape for fit in fits}) > 1:
        shapes = " and ".join(dict.fromkeys(str(fit.shape) for fit in fits))
        raise InputError(f"The fits were made on different data, of shapes {shapes}.")
    shared = _in_every_mask(fits)
    for fit in fits[1:]:
        if count := np.count_nonzero((fit.checksum != fits[0].checksum) & shared):
            raise InputError(
                f"{fits[0].model.name} and {fit.model.name} were fitted to different data, in "
                f"{count:,} voxels, so they cannot be compared."
            )
    return Selection(fits, criterion)


def refuse_incomparable(models: Sequence[CompartmentModel]) -> None:
    """Raise unless the models' likelihoods are densities of the same samples, in the same form."""
    if not models:
        raise InputError("There are no models to compare.")
    first = models[0]
    for model in models[1:]:
        differences = [] if model.gtab.matches(first.gtab) else ["acquisition"]
        differences += [
            name
            for name in ("noise", "baseline", "sigma", "volume_sigma", "noise_floor")
            if not _same(getattr(model.options, name), getattr(first.options, name))
        ]
        if differences:
            raise InputError(
                f"{first.name} and {model.name} differ in their {' and '.join(differences)}, so "
                "they cannot be compared. Give all models the same."
            )


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.array_equal(first, second, equal_nan=True)
    return np.array_equal(first, second)


def _in_every_mask(fits: Sequence[CompartmentFit]) -> NDArray[np.bool_]:
    return np.all([fit.status & Status.OUTSIDE_MASK == 0 for fit in fits], axis=0)
