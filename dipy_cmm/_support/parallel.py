"""Spread chunks of work over threads or a Dask cluster, through DIPY's ``paramap``."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import joblib
from dipy.utils.parallel import paramap
from tqdm import tqdm

from dipy_cmm._support.errors import InputError, import_extra

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")


def slices(length: int, step: int) -> list[slice]:
    """Cut ``range(length)`` into pieces of at most `step`."""
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def map_chunks(
    function: Callable[[Chunk], Result],
    chunks: Sequence[Chunk],
    *,
    n_jobs: int = -1,
    progress: str | None = None,
    scheduler: Any = None,
) -> Iterator[Result]:
    """Yield ``function(chunk)`` for each chunk, in order.

    Parameters
    ----------
    function : callable
        Should release the GIL, since local work runs on threads.
    chunks : sequence
        Small descriptions of the work, such as slices.
    n_jobs : int
        Number of threads; -1 is every available core.
    progress : str, optional
        Label of a bar that counts finished chunks, shown on a terminal once a second has passed.
    scheduler : str or distributed.Client, optional
        A Dask cluster to use in place of the local threads.
    """
    if n_jobs == 0:
        raise InputError("n_jobs must be a positive number of threads, or -1 for every core.")
    with ExitStack() as stack:
        results: Iterator[Result]
        if scheduler is None and len(chunks) < 2:
            # Starting a pool takes longer than fitting a voxel.
            results = map(function, chunks)
        else:
            backend = "threading" if scheduler is None else _dask_backend(scheduler, stack)
            results = paramap(
                function,
                chunks,
                engine="joblib",
                backend=backend,
                n_jobs=n_jobs,
                return_as="generator",
            )
        if progress:
            results = iter(tqdm(results, progress, total=len(chunks), disable=None, delay=1))
        yield from results


def _dask_backend(scheduler: Any, stack: ExitStack) -> Any:
    distributed = import_extra("distributed", "cluster")
    client = scheduler
    if isinstance(scheduler, str):
        client = stack.enter_context(distributed.Client(scheduler, set_as_default=False))
    # paramap does not find Dask's backend by name, but accepts the object.
    return stack.enter_context(joblib.parallel_config(backend="dask", client=client))["backend"]
