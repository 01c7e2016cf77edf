"""The --prior option of dipy_fit_cmm, and the step that writes pooled/."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.errors import InputError, choose
from dipy_cmm.models.extensions import choose_parameter
from dipy_cmm.models.fit import CompartmentFit
from dipy_cmm.models.model import CompartmentModel
from dipy_cmm.models.parameters import Kind
from dipy_cmm.models.priors.pooling import LEARNED_PRIORS, checked_prior
from dipy_cmm.models.robust import with_left_out
from dipy_cmm.report.finding import Cause, Finding
from dipy_cmm.workflows.fit_study import Subject, notable_fits, subfolder
from dipy_cmm.workflows.model_options import Words, parse_ranges

POOLED = "pooled"
_UNDETERMINED_SHARE = 0.1
# Fewer voxels have next to nothing to teach one another.
_FEWEST_VOXELS = 10


def read_prior(words: Words, models: Sequence[CompartmentModel], sampled: bool) -> dict[str, Any]:
    """Each model's `prior`, by name. It takes the stated ones of the parameters that it has."""
    text = words if isinstance(words, str) else " ".join(words or [])
    if "=" not in text:
        word = choose("prior", text.strip(), (*LEARNED_PRIORS, "none"))
        if sampled and word != "none":
            raise InputError(
                f"--mcmc cannot use --prior {word}, whose maps are posterior means and intervals "
                "already. Leave one of them out, or state a prior, as in --prior ic_radius=8,2."
            )
        wanted: list[Any] = [None if word == "none" else word] * len(models)
    else:
        stated = parse_ranges(text, example="8,2")
        for name in stated:
            choose_parameter(name, dict.fromkeys(n for m in models for n in m.space.parameters))
        wanted = [{n: p for n, p in stated.items() if n in m.space.parameters} for m in models]
    return {
        model.name: checked_prior(prior, model.space) if prior else None
        for model, prior in zip(models, wanted, strict=True)
    }


def pool(subject: Subject) -> None:
    """Without --prior, fit again with a learned one if a fraction or radius often needs it."""
    if subject.study.priors is not None:
        return
    for fit, where in notable_fits(subject):
        if not (name := _most_undetermined(fit, where)):
            continue
        mask, parallel = subject.plan.scan.mask, subject.study.parallel
        pooled = fit.model.fit(subject.data, mask=mask, prior="learned", **parallel)
        if subject.robust is not None:
            pooled = with_left_out(pooled, subject.robust)
        subject.save_further_fit(fit, POOLED, pooled)
        share = np.nanmedian(pooled.maps.rows[f"{name}_prior_share"])
        text = (
            f"{(subfolder(subject.plan, fit.model) / POOLED).as_posix()}/ holds the fit with a "
            f"prior learned from the other voxels, as {name} is often undetermined. In the median "
            f"voxel, {share:.0%} of it then comes from that prior."
        )
        subject.add_finding(fit, Finding(Cause.REMARK, text))


def _most_undetermined(fit: CompartmentFit, where: NDArray | None) -> str | None:
    """The fraction or radius that is undetermined most often, if that is often enough."""
    shares = undetermined_shares(fit, where)
    name = max(shares, key=shares.__getitem__, default=None)
    return name if name and shares[name] > _UNDETERMINED_SHARE else None


def undetermined_shares(fit: CompartmentFit, where: NDArray | None) -> dict[str, float]:
    """How often each fraction and radius is undetermined, unless the voxels are very few."""
    flat = fit.flattened()
    chosen = flat.fitted if where is None else flat.fitted & fit.maps.region.take(where)
    if np.count_nonzero(chosen) < _FEWEST_VOXELS:
        return {}
    return {
        name: float(flat.undetermined[name][chosen].mean())
        for name, parameter in fit.model.parameters.items()
        if parameter.kind in (Kind.FRACTION, Kind.RADIUS)
    }
