"""What passes between Python and the engine. Units: ms, µm, µm²/ms and ms/µm²."""

from enum import IntEnum
from typing import Any, NamedTuple

from numpy.typing import NDArray

MAX_COMPARTMENTS = 5
MAX_CEILINGS = 2
# Keeps the information invertible: as if each position were known to ten times its range.
RIDGE = 0.01


class Kernel(NamedTuple):
    """What a file in kernels/ declares of itself."""

    inputs: tuple[str, ...]
    tables: tuple[str, ...]
    directional: bool


class Rule(IntEnum):
    """How a slot gets its value: see slots.pxi."""

    INTERVAL = 0
    FRACTION = 1
    TORTUOUS = 2
    RECIPROCAL = 3


class Likelihood(IntEnum):
    GAUSSIAN = 0
    RICIAN = 1
    RICIAN_MEAN = 2


class BaselineRule(IntEnum):
    FITTED = 0
    MEASURED = 1  # the mean b=0 signal
    DIVIDED = 2  # the same, with residuals taken after dividing by it


class Origin(IntEnum):
    """The frame that a start rotates."""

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
    """fraction × exp(−relaxation × TE) × kernel(inputs), where each of these is a slot."""

    kernel: str
    fraction: int
    inputs: tuple[int, ...]
    relaxation: int | None
    oriented: bool  # whether some rotation of the frame changes it
    isotropic: bool  # whether it is a Gaussian pool with one diffusivity


class Structure(NamedTuple):
    slots: tuple[Slot, ...]
    terms: tuple[Term, ...]
    rotations: tuple[int, ...]  # the axes about which a rotation changes the signal
    axes: tuple[int, ...]  # the axes that differ from both others
    relative: bool = False  # whether the sum of the terms is divided by its value at b = 0


class Scheme(NamedTuple):
    """The acquisition as rows: measurements that the model cannot tell apart share one.

    Rows are sorted by baseline group, then by waveform, then by b.
    """

    source: NDArray  # the measurements, in the rows' order
    row_start: NDArray  # each row's first place in `source`, then the end
    group_start: NDArray  # each group's first row, then the end
    b: NDArray
    q: NDArray  # √b × direction
    b_matrix: NDArray  # xx, yy, zz, yz, zx, xy
    linear: bool  # whether every b-matrix is q qᵀ
    echo_time: NDArray
    precision: NDArray  # σ over the row's noise
    floor: NDArray  # the σ that sets the row's floor, over the batch's `noise_floor`
    is_reference: NDArray
    waveform: NDArray  # the row's place in `waveforms`
    waveforms: Any  # a sequence that only models/tables.py reads
    tensor_estimator: NDArray  # from the rows' log signal to Dxx, Dxy, Dxz, Dyy, Dyz, Dzz


class Layout(NamedTuple):
    structure: Structure
    scheme: Scheme
    tables: dict[str, NDArray]
    likelihood: Likelihood
    baseline_rule: BaselineRule
    sigma_free: bool


class Starts(NamedTuple):
    """Where descents begin, a row each."""

    positions: NDArray  # NaN keeps the best point's
    rotations: NDArray  # (3, 3) matrices, applied to the frame of the origin
    origins: NDArray  # of `Origin`


class Patience(NamedTuple):
    """How many starts a voxel gets. Those `for` a sign of doubt in its first optimum add up."""

    least: int
    for_each_bound: int = 0  # of up to two
    for_loose_value: int = 0
    for_vanishing_compartment: int = 0
    for_soft_axis: int = 0
    for_loose_axis: int = 0
    after_win: int = 0  # counted from a start that finds a better optimum
    after_near_miss: int = 0  # in all, once a start finds another that is nearly as good
    hope: float = 3.5  # the rest of a descent seldom gains more than this many times its next step


class SearchPlan(NamedTuple):
    starts: Starts
    patience: Patience
    race: bool  # whether a descent is dropped once it cannot win
    tolerance: float = 0.0  # in log-likelihood, where a rough optimum will do


class Prior(NamedTuple):
    """A Gaussian on each voxel's slot values. It enters the information, but not the likelihood."""

    mean: NDArray  # (voxel, slot)
    precision: NDArray  # (voxel, slot, slot), symmetric; 0 for the slots that it leaves alone


class Batch(NamedTuple):
    """Float64 arrays with a row for each voxel. They may be broadcast."""

    data: NDArray
    lower: NDArray  # of each slot; equal to `upper` where it is fixed
    upper: NDArray
    sigma: NDArray
    noise_floor: NDArray
    lowest_s0: NDArray  # the bounds of the first baseline
    highest_s0: NDArray
    prior: Prior | None = None


class Points(NamedTuple):
    """Places in the solver's coordinates, NaN for a voxel that is unusable."""

    positions: NDArray  # of the free slots, each in [0, 1]
    frames: NDArray  # frames[..., i, :] is axis i
    sigma: NDArray  # this and the baselines are over the voxel's largest sample
    baselines: NDArray


class Spread(NamedTuple):
    """The local uncertainty of each voxel of a `Solution`, at its σ."""

    slots: NDArray  # covariance
    rotations: NDArray  # covariance of rotations about the three axes; 0 where they do not matter
    first_baseline: NDArray  # relative variance
    extra_freedom: NDArray  # what measuring the baselines adds to the expected χ²
    responses: NDArray  # (slot, unknown): how the unknowns follow a change of the slot
    held_share: NDArray  # of each slot's variance that is left if the bounds reached are held
    newton_shift: NDArray  # of each slot without those bounds, in standard errors


class Solution(NamedTuple):
    """A row for each voxel; NaN or 0 where it is unusable.

    The unknowns are the free slots' positions, the rotations and, in a Rician fit that estimates
    it, ln σ. Baselines vary by relative changes.
    """

    points: Points
    values: NDArray
    baselines: NDArray
    sigma: NDArray
    log_likelihood: NDArray
    rmse: NDArray
    n_samples: NDArray
    converged: NDArray
    chi_square: NDArray
    slopes: NDArray  # (slot, position)
    information: NDArray  # of the unknowns, with the free baselines eliminated
    gradient: NDArray  # likewise
    coupling: NDArray  # (baseline, unknown): the information between them
    baseline_information: NDArray
    baseline_variance: NDArray  # its reciprocal, or 0 for a baseline that is held
    spread: Spread


class Rivals(NamedTuple):
    """The search fills these (voxel, slot, 2) arrays from the points that fit nearly as well."""

    values: NDArray  # the lowest and the highest
    gaps: NDArray  # how much more each of them costs than the best; 0 if there is none
    widest_gap: float


class ProfilePlan(NamedTuple):
    """Which ends of which intervals to find, for each voxel of a batch."""

    points: Points
    values: NDArray
    responses: NDArray  # as in `Spread`
    reaches: NDArray  # (slot, 2): the distances to try first, down and up; 0 to leave an end out
    thresholds: NDArray  # the rise of the cost at an interval's end


class Gaussians(NamedTuple):
    """Priors over the positions, as (Gaussian, ...)."""

    mean: NDArray
    precision: NDArray


class Sites(NamedTuple):
    """The likelihood near each of some posterior means, as (voxel, Gaussian, ...)."""

    cost: NDArray  # the negative log-likelihood, less that of the voxel's own optimum
    centre: NDArray  # positions
    gradient: NDArray
    information: NDArray


class SitePlan(NamedTuple):
    """How the centres of `Sites` are sought, and whether the sites are then averaged."""

    most_steps: int = 4
    tolerance: float = 1.0  # of a step's squared length, in the data's standard errors
    starts: NDArray | None = None  # (voxel, Gaussian, position), if the centres are roughly known
    averaged: bool = False  # for these two, see `average_site` in pooling.pxi
    stiffened: bool = False
    first_is_flat: bool = True  # its site is then sought from the optimum alone, and not averaged


class Products(NamedTuple):
    """Each of the `Sites` times its Gaussian."""

    log_evidence: NDArray
    mean: NDArray
    covariance: NDArray


class Tally(NamedTuple):
    """Sums over some voxels' posteriors in each class of a mixture, weighted by membership."""

    log_evidence: NDArray  # of each voxel, under the whole mixture
    sizes: NDArray
    offsets: NDArray  # of the posterior means from `cut_means`
    scatter: NDArray  # of the offsets' outer products
    covariance: NDArray
    cut_means: NDArray  # these two are no sums, but each class's own moments within the box
    cut_spreads: NDArray


class Neighbourhood(NamedTuple):
    """A region's voxels, each with what it tells the others."""

    grid: NDArray  # each place's row or −1, flattened, with a margin that no step can leave
    places: NDArray  # of the rows in the grid
    steps: NDArray  # from a place to its neighbours
    weights: NDArray  # of the steps
    stiffness: NDArray  # the precision of a voxel's positions, given the tissue around it
    messages: NDArray  # float32 rows of h and H, for the likelihood exp(h·x − x·H·x/2)
    estimates: NDArray  # float32 rows of the positions' means and variances


def rows_of(record: Any, rows: NDArray | slice) -> Any:
    """Some rows of an array, or of a record of arrays such as a `Batch`."""
    if not isinstance(record, tuple):
        return None if record is None else record[rows]
    return type(record)(*(rows_of(part, rows) for part in record))
