from numpy.typing import NDArray

from .layout import Batch, Layout, SearchPlan

def search(layout: Layout, batch: Batch, plan: SearchPlan) -> NDArray: ...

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
