"""Orientation distributions and peaks of a fit, for tractography."""

import warnings
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dipy_cmm._support.errors import InputError
from dipy_cmm._support.parallel import map_chunks, slices
from dipy_cmm.models.compartments import CylinderBDA

if TYPE_CHECKING:
    from dipy.direction.peaks import PeaksAndMetrics

    from dipy_cmm.models.fit import CompartmentFit

# The concentration of the lobe that stands in for undispersed cells: an rms tilt of 7°.
UNDISPERSED_KAPPA = 32.0


def concentrations(fit: "CompartmentFit") -> NDArray:
    """(κ2, κ3) in each fitted voxel, as (voxels, 2)."""
    space = fit.model.space
    for role, compartment in space.compartments.items():
        if isinstance(compartment, CylinderBDA):
            names = [space.prefixes[role] + quantity for quantity in ("kappa2", "kappa3")]
            return np.column_stack([fit.maps[name][fit.fitted] for name in names])
    # A pancake alone gives a girdle, and an isotropic model a uniform density.
    spread_out = [0 not in space.structure.axes, not space.structure.axes]
    return np.tile(np.where(spread_out, 0, UNDISPERSED_KAPPA), (int(fit.fitted.sum()), 1))


def _exponent(evecs: NDArray, kappas: NDArray, vertices: NDArray) -> NDArray:
    """−κ2 (n·u2)² − κ3 (n·u3)², as one matrix product."""
    scatter = (evecs[..., 1:] * kappas[:, None]) @ evecs[..., 1:].mT
    products = (vertices[:, :, None] * vertices[:, None]).reshape(-1, 9)
    return -scatter.reshape(-1, 9).astype(vertices.dtype) @ products.T


def _normaliser(kappas: NDArray) -> NDArray:
    """∫ exp(−κ2 y² − κ3 z²) over the sphere. Around axis 1 that is a Bessel function."""
    distinct, inverse = np.unique(kappas, axis=0, return_inverse=True)
    nodes, weights = np.polynomial.legendre.leggauss(48)
    sine = np.sin((nodes + 1) * np.pi / 4)
    low, high = distinct.min(axis=1)[:, None], distinct.max(axis=1)[:, None]
    ring = np.exp(-low * sine**2) * special.i0e((high - low) / 2 * sine**2)
    return (np.pi**2 * ring @ (weights * sine))[inverse]


def odf(fit: "CompartmentFit", vertices: NDArray) -> NDArray:
    """The density per steradian at `vertices`."""
    kappas = concentrations(fit)
    density = np.zeros((*fit.shape, len(vertices)))
    exponent = _exponent(fit.maps["evecs"][fit.fitted], kappas, vertices)
    density[fit.fitted] = np.exp(exponent, out=exponent) / _normaliser(kappas)[:, None]
    return density


@cache
def _projection(sh_order: int) -> tuple[NDArray, NDArray]:
    """Points on a hemisphere, and the quadrature from values there to harmonics.

    Harmonics are in the basis that ``dipy_track`` assumes: descoteaux07, legacy.
    """
    from dipy.reconst.shm import real_sh_descoteaux

    # A spiral this dense resolves κ = 128 to a fraction of a degree.
    count = 1200
    steps = np.arange(count)
    theta, phi = np.arccos((steps + 0.5) / count), steps * np.pi * (3 - 5**0.5) % (2 * np.pi)
    points = np.column_stack(
        [np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)]
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PendingDeprecationWarning)
        basis = real_sh_descoteaux(sh_order, theta, phi, legacy=True)[0]
    quadrature = basis @ np.linalg.inv(basis.T @ basis)
    return points.astype(np.float32), quadrature.astype(np.float32)


def to_pam(fit: "CompartmentFit", affine: NDArray, sh_order: int) -> "PeaksAndMetrics":
    """One peak of value 1 along the first axis, and the ODF as harmonics."""
    from dipy.data import default_sphere
    from dipy.io.peaks import niftis_to_pam

    if len(fit.shape) > 3:
        raise InputError(f"Peaks need at most three image axes, not shape {fit.shape}.")
    if sh_order < 2 or sh_order > 16 or sh_order % 2:
        raise InputError("sh_order must be even, from 2 to 16.")
    points, quadrature = _projection(sh_order)
    evecs, kappas = fit.maps["evecs"][fit.fitted], concentrations(fit)
    rows = np.flatnonzero(fit.fitted)
    size = int(np.prod(fit.shape))
    directions, values = np.zeros((size, 1, 3)), np.zeros((size, 1))
    indices = np.full((size, 1), -1, dtype=np.int32)
    harmonics = np.zeros((size, quadrature.shape[1]), dtype=np.float32)

    def fill(chunk: slice) -> None:
        exponent = _exponent(evecs[chunk], kappas[chunk], points)
        # The floor keeps single precision clear of its slow subnormal numbers.
        coefficients = np.exp(np.maximum(exponent, -40, out=exponent), out=exponent) @ quadrature
        harmonics[rows[chunk]] = coefficients / (coefficients[:, :1] * np.sqrt(4 * np.pi))
        if 0 in fit.model.space.structure.axes:
            fibre = evecs[chunk, :, 0]
            directions[rows[chunk], 0], values[rows[chunk]] = fibre, 1
            indices[rows[chunk], 0] = abs(fibre @ default_sphere.vertices.T).argmax(axis=1)

    for _ in map_chunks(fill, slices(len(rows), 256)):
        pass
    grid = (*fit.shape, 1, 1, 1)[:3]
    return niftis_to_pam(
        affine,
        directions.reshape(*grid, 1, 3),
        values.reshape(*grid, 1),
        indices.reshape(*grid, 1),
        shm_coeff=harmonics.reshape(*grid, -1),
        sphere=default_sphere,
    )
