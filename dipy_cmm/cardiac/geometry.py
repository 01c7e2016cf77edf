"""The left ventricle's long axis, transmural depth and local directions, from its wall's mask.

Every normal of a surface of revolution meets its axis, so the axis is the line that best meets
the wall's normals. Unlike the mask's principal axes, this holds when the ventricle is as wide
as it is long, or is cut by the edge of the image.

The surface is then split into endocardium, epicardium and cut faces such as the base, by whether
it faces the axis, faces away or does neither. Distances to the first two give the depth, and the
gradient of their difference gives the direction through the wall.
"""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage
from scipy.linalg import null_space

from dipy_cmm._support.errors import InputError

_SMOOTHING = 1.5  # voxels: enough to hide a mask's staircase
_FACING = 0.6  # the cosine past which a surface faces the axis; a base cut 30° askew has 0.5
_MARGIN = 2  # voxels kept around the wall, for its surface and the gradient there


@dataclass(frozen=True)
class Ventricle:
    """The geometry of a left ventricle. Vectors are in world coordinates, lengths in mm.

    Attributes
    ----------
    mask : (X, Y, Z) ndarray
        The wall.
    affine : (4, 4) ndarray
    long_axis : (3,) ndarray
        A unit vector from apex to base if `oriented`, and otherwise either way.
    centre : (3,) ndarray
        The point of the long axis that is level with the wall's centroid.
    oriented : bool
        Whether the apex is known, from a closed end or from the user.
    cavity_tip : float or None
        Where the cavity ends, along `long_axis` from `centre`. None without one closed end.
    depth : (X, Y, Z) ndarray
        From 0 at the endocardium to 1 at the epicardium, and NaN outside the wall.
    directions : (mask.sum(), 3, 3) ndarray
        For each voxel of the wall, the circumferential, longitudinal and radial unit vectors,
        as columns.
    """

    mask: NDArray
    affine: NDArray
    long_axis: NDArray
    centre: NDArray
    oriented: bool
    cavity_tip: float | None
    depth: NDArray
    directions: NDArray

    def to_map(self, values: NDArray) -> NDArray:
        """Spread one value for each voxel of the wall over the image, with NaN elsewhere."""
        return _to_map(values, self.mask)


def ventricle_geometry(
    mask: ArrayLike, affine: ArrayLike, long_axis: ArrayLike | None = None
) -> Ventricle:
    """Find the long axis, the transmural depth and the local directions of a left ventricle.

    Parameters
    ----------
    mask : (X, Y, Z) array_like
        The left ventricle's wall, without the cavity or the right ventricle.
    affine : (4, 4) array_like
    long_axis : (3,) array_like, optional
        From apex to base, in world coordinates. By default it is estimated, and the apex is
        the closed end of the wall.
    """
    mask, affine = _checked_grid(mask, affine)
    given_axis = None if long_axis is None else _checked_axis(long_axis)
    corners = [(max(i.min() - _MARGIN, 0), i.max() + _MARGIN + 1) for i in np.nonzero(mask)]
    cropped = mask[tuple(slice(*ends) for ends in corners)]
    wall = _without_holes(cropped)
    linear, spacing = affine[:3, :3], voxel_sizes(affine)
    sigmas = _sigmas(wall, spacing)

    # Positions are relative to the cropped grid until the end.
    points = np.argwhere(wall) @ linear.T
    shell = np.argwhere(ndimage.binary_dilation(wall) & ~wall)
    if len(shell) < 12:
        raise InputError("The mask has too little surface to be the wall of a ventricle.")
    surface, normals = shell @ linear.T, _normals(wall, shell, linear, sigmas)
    centroid = points.mean(axis=0)
    guess, fixed = _first_guess(points - centroid) if given_axis is None else (given_axis, True)
    axis, offset = _fit_axis(surface - centroid, normals, guess, fixed=fixed)
    centre = centroid + offset
    closed_side, tip, radius = _closed_end(points - centre, axis, spacing)

    # The wall surrounds a line that stops short of the closed end.
    heights = (surface - centre) @ axis
    if closed_side:
        heights = closed_side * np.minimum(closed_side * heights, closed_side * tip - radius)
    outward = unit(surface - centre - heights[:, None] * axis)
    facing = np.vecdot(normals, outward)
    endocardium, epicardium = shell[facing < -_FACING], facing > _FACING
    steps = outward[epicardium] @ np.linalg.inv(linear).T
    epicardium = shell[epicardium][_escapes(wall, shell[epicardium], steps)]
    if len(endocardium) < max(0.02 * len(epicardium), 1) or not len(epicardium):
        raise InputError(
            "The mask surrounds no cavity. It must be the left ventricle's wall alone, "
            "without the blood or buffer inside."
        )
    depth, radial = _through_wall(wall, endocardium, epicardium, linear, sigmas)
    depth, radial = depth[cropped[wall]], radial[cropped[wall]]

    if given_axis is None and closed_side > 0:
        axis, tip = -axis, -tip
    longitudinal = unit(axis - (radial @ axis)[:, None] * radial)
    return Ventricle(
        mask=mask,
        affine=affine,
        long_axis=axis,
        centre=centre + apply_affine(affine, [start for start, _ in corners]),
        oriented=given_axis is not None or closed_side != 0,
        cavity_tip=tip if closed_side else None,
        depth=_to_map(depth, mask),
        directions=np.stack([np.cross(longitudinal, radial), longitudinal, radial], axis=-1),
    )


def unit(vectors: NDArray) -> NDArray:
    """Scale vectors along the last axis to length 1. A zero vector stays zero."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-30)


def _to_map(values: NDArray, mask: NDArray) -> NDArray:
    volume = np.full(mask.shape, np.nan)
    volume[mask] = values
    return volume


def _checked_grid(mask: ArrayLike, affine: ArrayLike) -> tuple[NDArray, NDArray]:
    wall, matrix = np.nan_to_num(mask) != 0, np.asarray(affine, dtype=float)
    if wall.ndim != 3:
        raise InputError(f"The mask must have three axes, but has shape {wall.shape}.")
    if not wall.any():
        raise InputError("The mask is empty.")
    if matrix.shape != (4, 4) or not np.isfinite(matrix).all() or not np.linalg.det(matrix):
        raise InputError("The affine must be an invertible 4 × 4 matrix.")
    return wall, matrix


def _checked_axis(long_axis: ArrayLike) -> NDArray:
    axis = np.asarray(long_axis, dtype=float)
    if axis.shape != (3,) or not np.isfinite(axis).all() or not axis.any():
        raise InputError("long_axis must be three numbers, not all zero: apex to base, in x y z.")
    return unit(axis)


def _without_holes(wall: NDArray) -> NDArray:
    """Fill vessels and dropped voxels, whose surfaces would pass for the ventricle's."""
    gaps, _ = ndimage.label(~wall)
    small = np.bincount(gaps.ravel()) < 0.01 * wall.sum()
    return wall | small[gaps]


def _sigmas(wall: NDArray, spacing: NDArray) -> NDArray:
    """The smoothing in voxels. It is the same in mm along each axis, so normals are not bent."""
    width = _SMOOTHING * np.median(spacing)
    if spacing.max() > width:
        # Join thick slices, as far as that leaves the wall's two sides apart.
        half_thickness = ndimage.distance_transform_edt(wall, sampling=spacing).max()
        width = max(width, min(spacing.max(), half_thickness))
    return width / spacing


def _gradient(volume: NDArray, where: tuple[NDArray, ...], linear: NDArray) -> NDArray:
    """The world gradient at some voxels. It is zero across a single slice."""
    along_axes = [
        np.gradient(volume, axis=axis)[where] if length > 1 else np.zeros(len(where[0]))
        for axis, length in enumerate(volume.shape)
    ]
    return np.stack(along_axes, axis=-1) @ np.linalg.inv(linear)


def _normals(wall: NDArray, shell: NDArray, linear: NDArray, sigmas: NDArray) -> NDArray:
    # Repeating the edge keeps the image's border from counting as a surface.
    smooth = ndimage.gaussian_filter(wall.astype(np.float32), sigmas, mode="nearest")
    return -unit(_gradient(smooth, tuple(shell.T), linear))


def _first_guess(points: NDArray) -> tuple[NDArray, bool]:
    """The direction in which the view from the origin is clearest, and whether to keep it."""
    spreads, axes = np.linalg.eigh(points.T @ points)
    if spreads[0] < 0.02 * spreads[1]:  # a slice or two say nothing of the wall's slope
        return axes[:, 0], True
    steps = np.arange(600)
    z, azimuth = 1 - (2 * steps + 1) / len(steps), steps * np.pi * (3 - 5**0.5)
    rho = np.sqrt(1 - z**2)
    candidates = np.stack([rho * np.cos(azimuth), rho * np.sin(azimuth), z], axis=1)
    sample = unit(np.random.default_rng(0).choice(points, 2000))
    return candidates[np.quantile(candidates @ sample.T, 0.98, axis=1).argmin()], False


def _fit_axis(
    points: NDArray, normals: NDArray, guess: NDArray, *, fixed: bool
) -> tuple[NDArray, NDArray]:
    """The direction of the line that best meets the normals, and its point nearest the origin.

    A normal n at x meets the line along a through p when a·(x × n) + (p × a)·n = 0. That is
    linear in a and p × a, each of which has two components across the current direction.
    Reweighting discounts papillary muscles.
    """
    # The base is left out: its normals meet any line at right angles to it, however it was cut.
    sides = normals @ guess < 0.7
    points, normals = points[sides], normals[sides]
    moments = np.cross(points, normals)
    axis, weights = guess, np.ones(len(points))
    for _ in range(30):
        across = null_space(axis[None])
        design = np.hstack([normals @ across, moments @ across * (not fixed)])
        solution = np.linalg.lstsq(design * weights[:, None], -moments @ axis * weights, 1e-6)[0]
        residuals = moments @ axis + design @ solution
        weights = 1 / (1 + (residuals / (3 * np.median(abs(residuals)) + 1e-9)) ** 2)
        axis = unit(axis + across @ solution[2:])
    return axis, np.cross(axis, across @ solution[:2])


def _closed_end(points: NDArray, axis: NDArray, spacing: NDArray) -> tuple[int, float, float]:
    """Which end the axis pierces (±1, or 0), where it enters it, and the cavity's radius."""
    heights = points @ axis
    radii = np.linalg.norm(points - heights[:, None] * axis, axis=1)
    typical_radius = float(np.median(radii))
    core = heights[radii < max(0.1 * typical_radius, 0.87 * np.median(spacing))]
    quarter = np.ptp(heights) / 4
    low, high = (core < heights.min() + quarter).any(), (core > heights.max() - quarter).any()
    side = int(high) - int(low)
    if not side:
        return 0, 0.0, 0.0
    # A stray voxel in the cavity is not part of the apex.
    inward = np.sort(-side * core)
    gaps = np.flatnonzero(np.diff(inward) > 2 * spacing.max())
    tip = -side * (inward[gaps[0] if len(gaps) else -1] + spacing.min() / 2)
    return side, float(tip), typical_radius / 2


def _escapes(wall: NDArray, starts: NDArray, steps: NDArray) -> NDArray:
    """Whether each ray leaves without meeting the wall, as one behind a papillary muscle would."""
    steps, free = unit(steps), np.ones(len(starts), dtype=bool)
    for distance in range(2, max(wall.shape) // 2, 2):
        voxels = np.rint(starts + distance * steps).T
        free &= ~ndimage.map_coordinates(wall, voxels, order=0)
    return free


def _through_wall(
    wall: NDArray, endocardium: NDArray, epicardium: NDArray, linear: NDArray, sigmas: NDArray
) -> tuple[NDArray, NDArray]:
    """Each wall voxel's depth and outward direction."""
    spacing, distances = np.linalg.norm(linear, axis=0), []
    for surface in (endocardium, epicardium):
        elsewhere = np.ones(wall.shape, dtype=bool)
        elsewhere[tuple(surface.T)] = False
        distances.append(ndimage.distance_transform_edt(elsewhere, sampling=spacing))
    # The nearest voxel outside the wall lies, on average, a third of a voxel past its surface.
    inner, outer = (distance[wall] - spacing.min() / 3 for distance in distances)

    field = np.zeros((*wall.shape, 3), dtype=np.float32)
    field[wall] = _gradient(distances[0] - distances[1], np.nonzero(wall), linear)
    smooth = ndimage.gaussian_filter(field, sigmas, mode="nearest", axes=(0, 1, 2))
    return inner / (inner + outer), unit(smooth[wall].astype(float))
