from numpy.typing import NDArray

LANES: int
RUN: int

def back_project(
    sinograms: NDArray,
    cosines: NDArray,
    sines: NDArray,
    center: float,
    first: int,
    last: int,
    slices: NDArray,
) -> None: ...
def sum_squares(
    xx_xy: NDArray, yy_xz: NDArray, yz_zz: NDArray, block: int, sums: NDArray
) -> None: ...
def count_grey_levels(
    tile: NDArray,
    origin: NDArray,
    tissue: NDArray,
    block: int,
    to_grid: NDArray,
    corner: NDArray,
    lowest: float,
    bin_width: float,
    counts: NDArray,
) -> None: ...
def score_poses(
    points: NDArray,
    fibers: NDArray,
    to_voxels: NDArray,
    rotations: NDArray,
    field: NDArray,
    scores: NDArray,
) -> None: ...
