"""A fit on disk: one NIfTI image a map, and fit.json to describe them. Nothing is pickled."""

import errno
import json
import os
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.errors import InputError
from dipy_cmm._support.images import load_map, save_map, with_three_axes
from dipy_cmm._support.parallel import map_chunks
from dipy_cmm._support.staging import staged_outputs
from dipy_cmm.acquisition.table import PGSETable
from dipy_cmm.models.catalogue import MODELS
from dipy_cmm.models.compartments import compartment_classes
from dipy_cmm.models.estimator import map_names
from dipy_cmm.models.fit import CompartmentFit
from dipy_cmm.models.model import CompartmentModel

FORMAT_VERSION = 1
MANIFEST = "fit.json"
PEAKS = "peaks.pam5"
# Options that are maps. They stay apart from the results, whose shape they need not have.
OPTION_MAPS = "option_maps.npz"


def replaced_files(model: CompartmentModel, folder: str | Path) -> list[str]:
    """The files that a fit of `model` writes, and those of an earlier fit in `folder`."""
    try:
        earlier = [
            Path(name).name for name in _manifest(Path(folder))["files"] if Path(name).suffix
        ]
    except (InputError, KeyError):
        earlier = []
    maps = [*map_names(model.space), "aic", "bic"]
    return [MANIFEST, PEAKS, *(f"{name}.nii.gz" for name in maps), *earlier]


def save_fit(fit: CompartmentFit, folder: str | Path, affine: NDArray, *, force: bool) -> None:
    """Write `fit`. With `force`, it takes the place of an earlier fit and all its maps."""
    with staged_outputs(folder, replaced_files(fit.model, folder), force=force) as staging:
        write_fit(fit, staging, affine)


def write_fit(
    fit: CompartmentFit, folder: Path, affine: NDArray, extra: dict[str, NDArray] | None = None
) -> None:
    """Write `fit` into an empty folder, with `extra` maps that belong to it."""
    if len(fit.shape) > 5 or 0 in fit.shape:
        raise InputError(f"A fit of shape {fit.shape} cannot be saved as NIfTI images.")
    images = {**fit.maps, "aic": fit.aic, "bic": fit.bic, **(extra or {})}

    def write(name: str) -> None:
        values = with_three_axes(images[name], fit.shape)
        # Double precision lets a loaded fit equal the saved one, bounds included.
        exact = name not in (extra or {})
        save_map(folder / f"{name}.nii.gz", values, affine, exact=exact)

    for _ in map_chunks(write, list(images)):
        pass
    if len(fit.shape) <= 3:
        _write_peaks(fit, folder / PEAKS, affine)
    arrays: dict[str, Any] = {}
    options = _without_arrays(fit.model.options.to_dict(), "", arrays)
    if arrays:
        np.savez_compressed(folder / OPTION_MAPS, **arrays)
    table = fit.model.gtab.to_dict()
    manifest = {
        "format_version": FORMAT_VERSION,
        "model": fit.model.name,
        "compartments": {role: type(c).__name__ for role, c in fit.model.compartments.items()},
        "named_model": type(fit.model) is MODELS.get(fit.model.name),
        "options": options,
        "constraints": _constraints(fit.model),
        "units": {name: quantity.unit for name, quantity in fit.model.quantities.items()},
        "versions": {name: version(name) for name in ("dipy_cmm", "dipy", "numpy", "scipy")},
        "shape": fit.shape,
        "affine": affine.tolist(),
        "maps": {name: values.shape[len(fit.shape) :] for name, values in fit.maps.items()},
        "files": sorted(path.name for path in folder.iterdir()),
        "acquisition": {name: None if v is None else v.tolist() for name, v in table.items()},
    }
    lines = [f"{json.dumps(k)}: {json.dumps(v, allow_nan=False)}" for k, v in manifest.items()]
    (folder / MANIFEST).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def _write_peaks(fit: CompartmentFit, path: Path, affine: NDArray) -> None:
    from dipy.io.peaks import save_pam

    pam = fit.to_pam(affine)
    # HDF5 crashes the process if the disk fills under it. Its chunks overhang the arrays.
    arrays = (pam.shm_coeff, pam.peak_dirs, pam.peak_values, pam.peak_indices)
    if shutil.disk_usage(path.parent).free < 1.5 * sum(array.nbytes for array in arrays) + 1e5:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
    save_pam(path, pam, affine=affine)


def load_fit(folder: str | Path) -> CompartmentFit:
    """Read a folder that ``fit.save`` or ``dipy_fit_cmm`` wrote."""
    folder = Path(folder)
    manifest = _manifest(folder)
    try:
        model = _model(manifest, folder)
        maps = {}
        for name in map_names(model.space):
            values, _ = load_map(folder / f"{name}.nii.gz")
            maps[name] = values.reshape(manifest["shape"] + manifest["maps"][name])
        return CompartmentFit(model, maps, np.array(manifest["affine"]))
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, OSError) as error:
        raise InputError(f"The fit in {folder} is damaged: {error!r}") from error


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        found = manifest["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} does not hold a readable {MANIFEST}: {error}") from error
    if found != FORMAT_VERSION:
        raise InputError(
            f"{folder} holds a fit in format {found}, but this release reads format "
            f"{FORMAT_VERSION}. Upgrade dipy_cmm."
        )
    return manifest


def _constraints(model: CompartmentModel) -> dict[str, Any]:
    """What applied, the model's defaults included."""
    space = model.space
    return {
        "bounds": {n: _without_arrays(p.bounds, "", {}) for n, p in space.parameters.items()},
        "fixed": {name: value for name, value in space.fixed.items() if not np.isnan(value)},
        "ties": space.source | {n: f"{d}*(1-{f})" for n, (d, f) in space.tortuous.items()},
    }


def _without_arrays(value: Any, key: str, arrays: dict[str, NDArray]) -> Any:
    """Make `value` plain JSON: arrays move to `arrays`, and an infinite bound becomes null."""
    if isinstance(value, dict):
        return {k: _without_arrays(v, f"{key}.{k}".lstrip("."), arrays) for k, v in value.items()}
    if isinstance(value, np.ndarray):
        arrays[key] = value
        return {"array": key}
    if isinstance(value, tuple):
        return [None if np.isinf(end) else end for end in value]
    return value


def _with_arrays(value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return tuple(np.inf if end is None else end for end in value)
    if not isinstance(value, dict):
        return value
    if "array" in value:
        with np.load(folder / OPTION_MAPS, allow_pickle=False) as arrays:
            return arrays[value["array"]]
    return {key: _with_arrays(item, folder) for key, item in value.items()}


def _model(manifest: dict[str, Any], folder: Path) -> CompartmentModel:
    gtab = PGSETable(**manifest["acquisition"])
    options = _with_arrays(manifest["options"], folder)
    if manifest["named_model"]:
        return MODELS[manifest["model"]](gtab, **options)
    classes = compartment_classes()
    unknown = set(manifest["compartments"].values()) - set(classes)
    if unknown:
        raise InputError(f"Declare the compartment {unknown.pop()} before loading {folder}.")
    # A user's own subclass is rebuilt from the constraints that it declared.
    constraints = _with_arrays(manifest["constraints"], folder)
    held = {*constraints["fixed"], *options["fixed"]}
    bounds = {name: ends for name, ends in constraints["bounds"].items() if name not in held}
    options["bounds"] = bounds | options["bounds"]
    options["fixed"], options["ties"] = constraints["fixed"] | options["fixed"], constraints["ties"]
    roles = {role: classes[name]() for role, name in manifest["compartments"].items()}
    model = CompartmentModel(gtab, **roles, **options)
    model.name = manifest["model"]
    return model
