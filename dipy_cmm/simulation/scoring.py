"""Compare a fit with a phantom's truth."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.errors import InputError
from dipy_cmm._support.images import load_map
from dipy_cmm.models.fit import CompartmentFit


def load_truth(folder: str | Path, shape: tuple[int, ...]) -> dict[str, NDArray]:
    """The maps in a phantom's truth folder, which must have the image's `shape`."""
    truth = {p.name.removesuffix(".nii.gz"): load_map(p)[0] for p in Path(folder).glob("*.nii.gz")}
    if "evecs" not in truth or any(values.shape[:3] != shape[:3] for values in truth.values()):
        raise InputError(f"{folder} is not the truth folder of a phantom of shape {shape[:3]}.")
    return truth


def error_table(
    fit: CompartmentFit, truth: Mapping[str, NDArray]
) -> tuple[list[str], list[list[str]]]:
    """A header and rows of text: each fitted parameter's error, and how often the bars hold it."""
    rows = []
    for name, parameter in fit.model.space.parameters.items():
        known = fit.fitted & np.isfinite(truth.get(name, np.nan))
        if known.any() and fit.stderr[name][known].any():  # a fixed value has no interval
            true, (low, high) = truth[name][known], fit[known].interval(name)
            error = fit.maps[name][known] - true
            figures = [np.median(true), np.median(error), np.median(abs(error))]
            held = np.mean((low <= true) & (true <= high))
            rows.append([name, parameter.unit, *(f"{x:.3g}" for x in figures), f"{held:.1%}"])
    known = fit.fitted & np.isfinite(truth["evecs"][..., 0, 0])
    cosines = abs(np.sum(fit.evecs[known] * truth["evecs"][known], axis=-2))
    angles = np.degrees(np.arccos(np.minimum(cosines, 1)))
    for axis in fit.model.space.structure.axes if known.any() else ():
        held = np.mean(angles[:, axis] <= fit.cone[known, axis])
        rows.append(
            [f"axis {axis + 1}", "°", "", "", f"{np.median(angles[:, axis]):.3g}", f"{held:.1%}"]
        )
    return ["quantity", "unit", "truth", "bias", "median error", "within 95% interval"], rows
