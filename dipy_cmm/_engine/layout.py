"""What passes between Python and the engine. Units: ms, µm, µm²/ms and ms/µm²."""

from enum import IntEnum
from typing import NamedTuple

from numpy.typing import NDArray

LANES = 8
MAX_COMPARTMENTS = 5
MAX_CEILINGS = 2


class Kernel(IntEnum):
    """The signal equations in kernels.pxi, with their inputs."""

    TENSOR = 0  # d1, d2, d3
    CYLINDER = 1  # d, r2, r3
    SPHERE = 2  # d, r
    GAMMA_CYLINDER = 3  # d, mean r, shape
    GAMMA_SPHERE = 4  # d, mean r, shape
    BINGHAM_CYLINDER = 5  # d, r, κ2, κ3
    ASTROSTICKS = 6  # d


class Geometry(IntEnum):
    """Which Gaussian phase series a kernel looks up."""

    CYLINDER = 0
    SPHERE = 1


class Rule(IntEnum):
    """How a slot gets its value: see slots.pxi."""

    INTERVAL = 0
    FRACTION = 1
    TORTUOUS = 2


class Likelihood(IntEnum):
    GAUSSIAN = 0
    RICIAN = 1
    RICIAN_MEAN = 2


class BaselineRule(IntEnum):
    FITTED = 0
    MEASURED = 1  # the mean b=0 signal
    DIVIDED = 2  # the same, with residuals taken after dividing by it


class Origin(IntEnum):
    """The frame that a start turns."""

    TENSOR = 0
    BEST = 1
    MIRROR = 2  # plus 0, 1 or 2: the best point's, mirrored along that array axis


class Slot(NamedTuple):
    """One physical value. Fractions come first, and `others` name only earlier slots."""

    rule: Rule
    free: bool
    others: tuple[int, ...]
    warp: float


class Term(NamedTuple):
    """One compartment: its kernel, and the slots of its fraction and the kernel's inputs."""

    kernel: Kernel
    fraction: int
    inputs: tuple[int, ...]
    oriented: bool


class Structure(NamedTuple):
    slots: tuple[Slot, ...]
    terms: tuple[Term, ...]
    turns: tuple[int, ...]  # the axes about which a turn changes the signal
    axes: tuple[int, ...]  # the axes that differ from both others
    t2_slot: int


class Scheme(NamedTuple):
    """The acquisition, sorted and padded as structures.pxi describes."""

    n_measurements: int
    source: NDArray
    rows: NDArray  # x, y, z, b, TE, precision, whether it is a reference
    group_start: NDArray
    run_start: NDArray
    run_table: NDArray
    run_log_delta: NDArray
    ratios: NDArray  # Δ/δ of each table
    tensor_estimator: NDArray  # log signal to Dxx, Dxy, Dxz, Dyy, Dyz, Dzz


class Layout(NamedTuple):
    structure: Structure
    scheme: Scheme
    tables: dict[Geometry, NDArray]
    likelihood: Likelihood
    baseline_rule: BaselineRule
    sigma_free: bool


class SearchPlan(NamedTuple):
    starts: NDArray  # as models/starts.py describes
    least: int  # how many of them every voxel gets
    caution: int  # a factor on the further starts that a doubtful voxel gets
    race: bool  # whether a descent is dropped once it cannot win


class Batch(NamedTuple):
    """Contiguous float64 arrays with a row for each voxel."""

    data: NDArray
    lower: NDArray  # of each slot; equal to `upper` where it is fixed
    upper: NDArray
    settings: NDArray  # σ, the noise floor, and the first baseline's two bounds


class Solution(NamedTuple):
    """A row for each voxel, NaN where it is unusable.

    The unknowns are the free slots' positions, the turns and, in a Rician fit that estimates
    it, ln σ. Baselines vary by relative changes.
    """

    states: NDArray  # positions, frame, then σ and baselines over the voxel's peak
    values: NDArray
    baselines: NDArray
    stiffness: NDArray  # each baseline's own information; 0 if it is held
    summary: NDArray  # σ, log-likelihood, rmse, samples used, converged, χ²
    slopes: NDArray  # (slot, position)
    quadratic: NDArray  # the information with free baselines eliminated, then the gradient
    coupling: NDArray  # per baseline: its information with each unknown, its gradient, its own
    scatter: NDArray  # the covariance of the gradient, if the data was divided; else empty
