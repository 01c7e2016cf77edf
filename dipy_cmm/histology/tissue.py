"""Tell tissue from slide, whatever the stain, bit depth or padding."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dipy_cmm._support.errors import InputError, import_extra

cv2 = import_extra("cv2", "imaging")

# Tissue differs from the slide by at least this share of the brightest value. JPEG artefacts and
# scanner noise stay below it once smoothed.
_FAINTEST_STAIN = 0.025


def shrink(image: NDArray, factor: int) -> NDArray:
    """Average squares of `factor` pixels, dropping an incomplete last row and column."""
    if factor == 1:
        return image
    rows, columns = image.shape[0] // factor or 1, image.shape[1] // factor or 1
    whole = image[: rows * factor, : columns * factor]
    return cv2.resize(whole, (columns, rows), interpolation=cv2.INTER_AREA)


def shrink_factor(shape: tuple[int, ...], longest: int) -> int:
    """The smallest factor that leaves no side longer than `longest`."""
    return -(-max(shape[:2]) // longest)


def enlargement(factor: float) -> NDArray:
    """The 3×3 matrix from pixels of an image shrunk by `factor` to those of the original."""
    offset = (factor - 1) / 2
    return np.array([[factor, 0, offset], [0, factor, offset], [0, 0, 1]])


def warp(
    image: NDArray, matrix: NDArray, shape: tuple[int, ...], fill: float | list = 0
) -> NDArray:
    """Sample `image` at ``matrix @ (x, y, 1)`` for each pixel of an output of `shape`."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, matrix[:2], (shape[1], shape[0]), flags=flags, borderValue=fill)


def blur(image: NDArray, sigma: float) -> NDArray:
    """Smooth with a Gaussian, `sigma` in pixels."""
    return cv2.GaussianBlur(image, (0, 0), sigma)


def grey(image: ArrayLike) -> NDArray[np.float32]:
    """The mean of the colour channels. Transparent and NaN pixels are black, like padding."""
    image = np.asarray(image)
    if image.ndim == 2:
        image = image[..., None]
    if image.ndim != 3 or image.shape[2] > 4 or min(image.shape[:2]) < 16:
        raise InputError(
            "A section must be (rows, columns) or (rows, columns, up to 4 channels), "
            f"at least 16 pixels a side, not {image.shape}."
        )
    colours = 3 if image.shape[2] >= 3 else 1
    values = image[..., 0].astype(np.float32)
    for channel in range(1, colours):
        values += image[..., channel]
    values /= colours
    if image.shape[2] > colours:
        values[image[..., -1] == 0] = 0
    return np.nan_to_num(values, copy=False, posinf=0, neginf=0)


def find_tissue(image: ArrayLike) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Measure how far each pixel of a section differs from the empty slide.

    Parameters
    ----------
    image : array (rows, columns) or (rows, columns, channels)
        Dark tissue on a bright slide, or bright tissue on a dark one.

    Returns
    -------
    stain : array (rows, columns)
        About 0 on the slide, and 1 at the tissue's median, so that pale and dark sections compare.
    tissue : boolean array (rows, columns)
        Empty for a blank slide.
    """
    values = grey(image)
    scanned = _away_from(_joined_to_edge(values == 0))  # scanners and rotation pad with black
    if not scanned.any():
        scanned[:] = True
    rim = scanned & ~erode(scanned, 2)
    darkest, bright, brightest = np.quantile(_some(values[scanned]), [0.002, 0.9, 0.998])
    slide = np.median(values[rim])
    # A black surround is padding around a bright slide, or else the dark slide itself.
    padded = scanned.mean() < 0.98
    if slide >= (0.9 * brightest if padded else darkest + 0.25 * (brightest - darkest)):
        stain = np.float32(max(slide, bright)) - values
        stain[~scanned] = 0
    else:
        stain = values - np.float32(0 if padded else slide)
    np.maximum(stain, 0, out=stain)

    smooth = blur(stain, 2)
    floor = _FAINTEST_STAIN * (brightest - min(darkest, 0))
    stained = smooth[smooth > floor]
    if stained.size < 0.002 * stain.size:  # dust at most
        return np.zeros_like(stain), np.zeros_like(scanned)
    tissue = smooth > max(floor, 0.25 * np.median(_some(stained)))
    stain /= np.median(_some(smooth[tissue]))
    return stain, tissue


def small_grey(image: ArrayLike, longest: int) -> tuple[NDArray[np.float32], int]:
    """A grey copy of at most `longest` pixels a side, and the factor that it shrank by."""
    values = grey(image)
    factor = min(shrink_factor(values.shape, longest), min(values.shape) // 16)
    return shrink(values, factor), factor


def unpadded(values: NDArray) -> NDArray[np.bool_]:
    """Leave out any perfectly even surround, whatever its shade."""
    even = cv2.morphologyEx(values, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) == 0
    return _away_from(_joined_to_edge(even))


def convex_hull(mask: NDArray[np.bool_]) -> NDArray:
    """The (x, y) corners of the smallest convex outline around a mask."""
    outlines = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.convexHull(np.concatenate(outlines[0])).reshape(-1, 2)


def fill_holes(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """A mask with what it encloses, such as fat and ducts, which take no stain."""
    return ~_joined_to_edge(~mask)


def erode(mask: NDArray[np.bool_], pixels: int) -> NDArray[np.bool_]:
    """Peel a mask, at the edge of the picture too."""
    square = np.ones((2 * pixels + 1,) * 2, np.uint8)
    return cv2.erode(mask.astype(np.uint8), square, borderValue=0) > 0


def _joined_to_edge(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    framed = np.pad(mask, 1, constant_values=True).astype(np.uint8, order="C")
    cv2.floodFill(framed, None, (0, 0), 2)
    return framed[1:-1, 1:-1] == 2


def _away_from(padding: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Interpolation and compression mix padding into the pixels next to it."""
    return cv2.dilate(padding.astype(np.uint8), np.ones((7, 7), np.uint8)) == 0


def _some(values: NDArray) -> NDArray:
    """Enough of the values for a quantile."""
    return values[:: values.size // 50_000 + 1]
