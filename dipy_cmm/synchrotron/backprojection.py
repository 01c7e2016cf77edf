"""Filtered back-projection of parallel beams.

At angle θ, the pixel in line y and column x of a slice projects onto the detector column
center + (x − m) cos θ − (y − m) sin θ, where m = (n − 1) / 2 is the middle of the slice.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from dipy_cmm._support.parallel import map_chunks, slices
from dipy_cmm._support.simd import load_build

_kernels = load_build("dipy_cmm.synchrotron.kernels")
SLICES_AT_ONCE: int = _kernels.LANES
_OVERHANG = 32  # pixels by which the kernel's squares can pass the inscribed circle
_LINES = 64  # of a slice, for one thread at a time


class BackProjector:
    """Reconstructs `SLICES_AT_ONCE` slices in one pass, sharing all arithmetic on positions."""

    def __init__(self, angles: NDArray, width: int, center: float) -> None:
        self.width = width
        # The sinogram is continued at its edge value, which suits samples wider than the beam.
        reach = int(np.ceil(width / 2 + abs(center - (width - 1) / 2))) + _OVERHANG
        self._length = fft.next_fast_len(max(2 * width, 2 * reach + 4), real=True)
        self._before = (self._length - width) // 2
        half_span = width // 2 + _OVERHANG
        first = int(center) - half_span
        self._kept = slice(self._before + first, self._before + first + 2 * half_span + 1)
        self._center = center - first
        self._ramp = _ramp(self._length)
        self._weights = _angle_weights(angles).astype(np.float32)[:, None]
        radians = np.radians(np.pad(angles, (0, -len(angles) % _kernels.RUN)))
        self._cosines, self._sines = np.cos(radians), np.sin(radians)
        self._filtered = _aligned_zeros((len(radians), 2 * half_span + 1, SLICES_AT_ONCE))
        offsets = (np.arange(width) - (width - 1) / 2) ** 2
        self._outside = offsets[:, None] + offsets > (width / 2) ** 2

    def __call__(self, sinogram: Callable[[int], NDArray], which: range, *, n_jobs: int) -> NDArray:
        """Reconstruct ``sinogram(i)`` for each i in `which`. Outside the circle, all is 0."""
        filtered = list(map_chunks(lambda i: self._filter(sinogram(i)), which, n_jobs=n_jobs))
        for angles in slices(len(self._weights), 4):  # few enough to stay in the cache
            stack = np.stack([one[angles] for one in filtered])
            self._filtered[angles, :, : len(which)] = stack.transpose(1, 2, 0)
        filtered.clear()
        images = np.zeros((SLICES_AT_ONCE, self.width, self.width), dtype=np.float32)

        def project(lines: slice) -> None:
            geometry = self._cosines, self._sines, self._center
            _kernels.back_project(self._filtered, *geometry, lines.start, lines.stop, images)
            np.copyto(images[:, lines], 0, where=self._outside[lines])

        list(map_chunks(project, slices(self.width, _LINES), n_jobs=n_jobs))
        return images[: len(which)]

    def _filter(self, sinogram: NDArray) -> NDArray:
        padding = self._before, self._length - self._before - self.width
        spectrum = fft.rfft(np.pad(sinogram, ((0, 0), padding), mode="edge"))
        spectrum *= self._ramp
        return fft.irfft(spectrum, self._length)[:, self._kept] * self._weights


def _ramp(length: int) -> NDArray:
    """The transform of the band-limited ramp's own samples. Sampling |u| would bias the mean."""
    distance = np.minimum(np.arange(length), length - np.arange(length))
    kernel = np.where(distance % 2, -1 / (np.pi * distance.clip(min=1)) ** 2, 0)
    kernel[0] = 0.25
    return fft.rfft(kernel).real.astype(np.float32)


def _angle_weights(angles: NDArray) -> NDArray:
    """Each projection's share of half a turn, in radians, so that repeats do not count twice."""
    directions, which, repeats = np.unique(
        np.round(angles % 180, 6) % 180, return_inverse=True, return_counts=True
    )
    gaps = np.diff(directions, append=directions[0] + 180)
    # The two projections beside a missing wedge cannot stand in for all of it.
    gaps = gaps.clip(max=10 * 180 / len(directions))
    shares = (gaps + np.roll(gaps, 1)) * (np.pi / 2 / gaps.sum())
    return (shares / repeats)[which]


def _aligned_zeros(shape: tuple[int, ...]) -> NDArray:
    """Zeros that start on a cache line, so that no group of lanes straddles two."""
    size = int(np.prod(shape))
    buffer = np.zeros(size + 16, dtype=np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + size].reshape(shape)
