from numpy.typing import NDArray

from .layout import Batch, Layout

def search(layout: Layout, batch: Batch, starts: NDArray, race: bool) -> NDArray: ...

class Chain:
    def __init__(self, layout: Layout, batch: Batch) -> None: ...
    def walk(
        self,
        index: int,
        start: NDArray,
        factor: NDArray,
        normal: NDArray,
        exponential: NDArray,
        thin: int,
    ) -> tuple[NDArray, NDArray, float]: ...
