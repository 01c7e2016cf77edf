"""The images that a command is given, singly or by the folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dipy_cmm._support.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from dipy_cmm.models import CompartmentFit


def named_images(sources: str | Sequence[str]) -> dict[str, Path]:
    """The files named, and the NIfTI images in the folders named, by name without a suffix.

    A fit's folder gives its parameters, derived quantities and axes, but not its diagnostics.
    """
    images: dict[str, Path] = {}
    for source in map(Path, [sources] if isinstance(sources, str | Path) else sources):
        found = (
            sorted([*source.glob("*.nii"), *source.glob("*.nii.gz")])
            if source.is_dir()
            else [source]
        )
        if (source / "fit.json").is_file():
            from dipy_cmm import load_fit

            found = [
                source / f"{name}.nii.gz" for name in (*load_fit(source).model.quantities, "evecs")
            ]
        if not found:
            raise InputError(f"{source} holds no NIfTI images.")
        for path in found:
            name = path.name.removesuffix(".gz").removesuffix(".nii")
            if images.setdefault(name, path) != path:
                raise InputError(
                    f"{images[name]} and {path} have the same name. Give one at a time."
                )
    return images


def primary_directions(fit: "CompartmentFit") -> "NDArray | None":
    """The first axis where the fit determines it, or None if it does nowhere."""
    import numpy as np

    determined = np.isfinite(fit.cone[..., :1])
    return np.where(determined, fit.evecs[..., 0], np.nan) if determined.any() else None


def mean_signal(fit: "CompartmentFit") -> "NDArray":
    """The predicted signal, averaged over the measurements. It has more contrast than S0."""
    import numpy as np

    if len(fit.shape) != 3:
        raise InputError(f"A fit of shape {fit.shape} is no volume, and cannot be registered.")
    return np.stack([fit[:, :, k].predict().mean(axis=-1) for k in range(fit.shape[2])], axis=-1)
