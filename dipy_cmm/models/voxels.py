"""Cut an image into chunks for the engine, and gather the results into maps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import joblib
import numpy as np
from numpy.typing import ArrayLike, NDArray

from dipy_cmm._engine.layout import Batch
from dipy_cmm._support.errors import InputError
from dipy_cmm._support.parallel import map_chunks, slices
from dipy_cmm.models.options import Options
from dipy_cmm.models.space import ParameterSpace

# About a tenth of a second of fitting: Ctrl-C is prompt, and Python's share stays small.
SAMPLES_PER_CHUNK = 150_000


class Voxels:
    """The voxels of an image that are to be fitted, with the maps that constrain them."""

    def __init__(
        self,
        data: ArrayLike,
        mask: ArrayLike | None,
        n_measurements: int,
        options: Options,
        space: ParameterSpace,
    ) -> None:
        if isinstance(data, np.ma.MaskedArray):
            data = np.ma.filled(data.astype(float), np.nan)
        data = np.asarray(data)
        if data.dtype.kind not in "iuf":
            raise InputError(f"The data must be real magnitudes, not {data.dtype}.")
        if data.shape[-1:] != (n_measurements,):
            raise InputError(
                f"The acquisition has {n_measurements} measurements, but the data has shape "
                f"{data.shape}. Measurements go along the last axis."
            )
        self.shape = data.shape[:-1]
        self.space, self.options = space, options
        # A leading axis lets one voxel be indexed like many.
        self._data = data[None]
        maps = options.maps(self.shape, n_measurements)
        self._maps = {n: self._on_grid(n, m) for n, m in maps.items()}
        chosen = self._on_grid("The mask", np.asarray(True if mask is None else mask))
        chosen = np.nan_to_num(chosen) != 0
        self.mask = chosen[0]
        # Visiting voxels in the order of memory keeps reading quick.
        order: Any = "F" if data.flags.f_contiguous else "C"
        index = np.unravel_index(np.flatnonzero(chosen.ravel(order)), chosen.shape, order)
        self.flat_index = np.ravel_multi_index(index, chosen.shape)

    def _on_grid(self, name: str, values: NDArray) -> NDArray:
        if values.ndim and values.shape != self.shape:
            raise InputError(f"{name} has shape {values.shape}, but the data's is {self.shape}.")
        return np.broadcast_to(values, (1, *self.shape))

    def batch(self, flat_index: NDArray) -> Batch:
        """The engine's input for some voxels."""
        index = np.unravel_index(flat_index, self._data.shape[:-1])
        data = np.ascontiguousarray(self._data[index], dtype=float)
        maps = {name: values[index] for name, values in self._maps.items()}
        return self.options.batch(self.space, data, maps)

    def gather(
        self,
        function: Callable[[Batch, NDArray], Mapping[str, NDArray]],
        *,
        chunk_size: int | None = None,
        n_jobs: int = -1,
        progress: str | None = None,
        scheduler: Any = None,
    ) -> dict[str, NDArray]:
        """Apply ``function(batch, flat_index)`` to every chunk, and put its arrays on the grid.

        Outside the mask, floats are NaN and integers are 0.
        """
        count, size = len(self.flat_index), int(np.prod(self.shape))
        if chunk_size is None:
            chunk_size = int(np.clip(SAMPLES_PER_CHUNK // self._data.shape[-1], 4, 2048))
            if scheduler is None:
                chunk_size = min(chunk_size, max(-(-count // joblib.cpu_count()), 32))
            else:
                chunk_size *= 4  # each task also pays for its journey
        if chunk_size < 1:
            raise InputError("chunk_size must be at least 1.")
        # An empty mask still needs one chunk, to learn the shapes of the results.
        chunks = [_Chunk(self, self.flat_index[s]) for s in slices(count, chunk_size) or [slice(0)]]
        results = map_chunks(
            partial(_apply, function), chunks, n_jobs=n_jobs, progress=progress, scheduler=scheduler
        )
        maps: dict[str, NDArray] = {}
        for chunk, result in zip(chunks, results, strict=True):
            for name, values in result.items():
                if name not in maps:
                    blank = np.nan if values.dtype.kind == "f" else 0
                    maps[name] = np.full((size, *values.shape[1:]), blank, dtype=values.dtype)
                maps[name][chunk.flat_index] = values
        return {name: m.reshape(self.shape + m.shape[1:]) for name, m in maps.items()}


@dataclass
class _Chunk:
    """Reads its voxels only when it is run, or sent to another machine."""

    source: Voxels | Batch
    flat_index: NDArray

    def batch(self) -> Batch:
        return self.source if isinstance(self.source, Batch) else self.source.batch(self.flat_index)

    def __reduce__(self) -> tuple:
        return _Chunk, (self.batch(), self.flat_index)


def _apply(function: Callable, chunk: _Chunk) -> Mapping[str, NDArray]:
    return function(chunk.batch(), chunk.flat_index)
