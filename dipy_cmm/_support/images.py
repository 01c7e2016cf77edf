"""Read and write NIfTI maps."""

from pathlib import Path

import nibabel as nib
import numpy as np
from numpy.typing import ArrayLike, NDArray

from dipy_cmm._support.errors import InputError


def load_map(path: str | Path) -> tuple[NDArray, NDArray]:
    """Return an image's values, with at least three axes, and its affine."""
    try:
        image = nib.load(path)
        values = np.asarray(image.dataobj)
    except (OSError, EOFError, nib.filebasedimages.ImageFileError) as error:
        raise InputError(f"Cannot read {path} as an image: {error}") from error
    return np.atleast_3d(values), image.affine


def load_mask(path: str | Path, shape: tuple[int, ...], affine: ArrayLike) -> NDArray[np.bool_]:
    """Read a mask that must lie on the given grid."""
    values, mask_affine = load_map(path)
    check_same_grid(str(path), values.shape, mask_affine, shape, affine)
    return np.nan_to_num(values) != 0


def check_same_grid(
    name: str,
    shape: tuple[int, ...],
    affine: ArrayLike,
    expected_shape: tuple[int, ...],
    expected_affine: ArrayLike,
) -> None:
    """Raise unless the image called `name` has the expected voxel grid."""
    if tuple(shape[:3]) != tuple(expected_shape[:3]):
        raise InputError(f"{name} has shape {shape[:3]}, but {expected_shape[:3]} is needed.")
    if not np.allclose(affine, expected_affine, atol=1e-3):
        raise InputError(f"{name} lies on another grid: its affine differs.")


def save_map(path: str | Path, values: ArrayLike, affine: ArrayLike) -> None:
    """Write an image. Floats are stored as float32 and booleans as uint8."""
    values = np.asarray(values)
    dtype = {"f": np.float32, "b": np.uint8}.get(values.dtype.kind, values.dtype)
    image = nib.Nifti1Image(values.astype(dtype, copy=False), np.asarray(affine), dtype=dtype)
    image.header.set_xyzt_units("mm")
    nib.save(image, path)
