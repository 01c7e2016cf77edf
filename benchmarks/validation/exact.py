"""Diffusion between reflecting walls without the Gaussian phase approximation.

Magnetisation is expanded in the Laplacian's eigenfunctions. Diffusion is then the diagonal matrix
Λ of their eigenvalues and the gradient is the matrix X of the coordinate along it, so a pulse
acts as exp(−δ (dΛ + iγGX)) and the pause between pulses as exp(−(Δ − δ) dΛ).
"""

from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev
from numpy.polynomial.legendre import leggauss
from scipy import linalg, optimize, special

from dipy_cmm.acquisition.table import GYROMAGNETIC_RATIO

_LARGEST_ROOT = 18  # raising it to 30 changes no signal here by more than 1e-4


@cache
def _basis(sphere):
    """Λ and X in the unit disc or ball, for the modes that a gradient can reach."""
    if sphere:
        bessel, slope = special.spherical_jn, lambda x, n: special.spherical_jn(n, x, True)
    else:
        bessel, slope = special.jv, lambda x, n: special.jvp(n, x)
    grid, modes = np.linspace(0.5, _LARGEST_ROOT, 200), [(0, 0.0)]
    for order in range(_LARGEST_ROOT):
        for i in np.flatnonzero(np.diff(np.sign(slope(grid, order)))):
            modes.append((order, optimize.brentq(slope, grid[i], grid[i + 1], args=(order,))))
    orders, roots = map(np.array, zip(*modes, strict=True))

    nodes, weights = leggauss(80)
    radius, angle = (nodes + 1) / 2, (nodes + 1) * np.pi / 2
    radial = bessel(orders[:, None], roots[:, None] * radius)
    if sphere:
        angular = special.eval_legendre(orders[:, None], np.cos(angle))
    else:
        angular = np.cos(orders[:, None] * angle)
    position = 1.0
    for shapes, measure, factor in (
        (radial, weights * radius ** (1 + sphere), radius),
        (angular, weights * np.sin(angle) ** sphere, np.cos(angle)),
    ):
        unit = shapes / np.sqrt(shapes**2 @ measure)[:, None]
        position = position * ((unit * measure * factor) @ unit.T)
    return roots**2, position


def restricted_signal(strength, small_delta, big_delta, diffusivity, radius, sphere):
    """Inside a sphere or across a cylinder, at one timing. Units: T/m, s, mm²/s and µm."""
    eigenvalues, position = _basis(sphere)
    rates = eigenvalues * diffusivity * 1e6 / radius**2

    def echo(gradients):
        phase = GYROMAGNETIC_RATIO * radius * 1e-6 * gradients[:, None, None] * position
        excited = linalg.expm(-small_delta * (np.diag(rates) + 1j * phase))[:, :, 0]
        return abs(excited) ** 2 @ np.exp(-(big_delta - small_delta) * rates)

    # The echo is smooth in G², so a few exponentials serve any number of measurements.
    squared = np.square(strength)
    return Chebyshev.interpolate(lambda s: echo(np.sqrt(s)), 14, (0, squared.max()))(squared)


def cell_signal(gtab, diffusivity, radius, axes=None):
    """Of a sphere or, for each of `axes`, of a cylinder along it."""
    along = np.zeros((1, len(gtab))) if axes is None else (axes @ gtab.bvecs.T) ** 2
    across = gtab.strength * np.sqrt((1 - along).clip(0))
    signal = np.exp(-gtab.bvals * diffusivity * along)
    timings = np.column_stack([gtab.small_delta, gtab.big_delta])
    for timing in np.unique(timings[gtab.bvals > 0], axis=0):
        rows = (timings == timing).all(axis=1)
        signal[:, rows] *= restricted_signal(
            across[:, rows], *timing, diffusivity, radius, axes is None
        )
    return signal
