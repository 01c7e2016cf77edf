"""Where the descents begin.

A start is a row: each free slot's position (NaN keeps the best point's), a rotation, and the
`Origin` of the frame that it turns.
"""

from collections import Counter
from itertools import combinations, cycle, islice

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from dipy_cmm._engine.layout import Origin, SearchPlan
from dipy_cmm._support.errors import InputError
from dipy_cmm.acquisition.groups import independent_directions
from dipy_cmm.acquisition.table import PGSETable
from dipy_cmm.models.compartments import Stick, Tensor
from dipy_cmm.models.space import ParameterSpace

N_STARTS = 64
MAX_STARTS = 10_000
_DECLARED = 4  # by each Parameter
_FAR_TURNS, _NEAR_TURNS = 64, 20

# Fits get stuck with their axes in the wrong order, with a compartment that has vanished or taken
# another's part, or, when nearly isotropic, at an unrelated orientation. Each move is what to keep
# of the best point so far, and how to turn its frame. "major" gives one compartment nearly all
# of the signal.
_MOVES = [
    ("all", "swap"),
    ("none", "about 1"),
    ("all", "about 3"),
    ("major", "about 3"),
    ("one", "any"),
    ("major", "same"),
    ("one major", "about 3"),
    ("none", "swap"),
    ("one", "about 1"),
    ("major", "any"),
    ("none", "same"),
]
_SWAPS = [(0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)]
# With one distinct axis, only the choice of that one matters.
_AXIAL_SWAPS = [(1, 2, 0), (2, 0, 1)]


def plan_search(space: ParameterSpace, gtab: PGSETable) -> SearchPlan:
    """The default search. It goes down its list of starts as far as a voxel needs."""
    starts, terms = _likeliest_first(space, gtab), space.structure.terms
    # Compartments whose diffusivities share a range can trade places, which makes more optima.
    lower, upper = (limits[0] for limits in space.limits({}, 1))
    pairs = combinations({term.inputs[0] for term in terms}, 2)
    caution = 2 if any(max(lower[[a, b]]) < min(upper[[a, b]]) for a, b in pairs) else 1

    # A stick is seen only by gradients nearly across it. With nothing else to set the axis, or
    # with few directions, each direction makes its own optimum, however sharp the first one is.
    oriented = [
        c for c, term in zip(space.compartments.values(), terms, strict=True) if term.oriented
    ]
    if oriented and (
        all(isinstance(c, Stick) for c in oriented) or independent_directions(gtab) < 6
    ):
        starts = np.r_[starts[:27], _orientation_sweep(space), starts[27:]]
        return SearchPlan(starts, 27 + _FAR_TURNS + _NEAR_TURNS, caution, race=True)
    # Two Gaussian pools can swap their diffusivities along any one axis, and at a high SNR each
    # such optimum is sharp.
    n_pools = sum(
        isinstance(c, Tensor) and not isinstance(c, Stick) for c in space.compartments.values()
    )
    return SearchPlan(starts, 24 if n_pools > 1 else _DECLARED, caution, race=True)


def with_random_starts(plan: SearchPlan, space: ParameterSpace, count: int) -> SearchPlan:
    """A long search, which follows every start of `plan` and `count` more to its end."""
    if not 0 <= count <= MAX_STARTS:
        raise InputError(f"n_starts must lie between 0 and {MAX_STARTS:,}.")
    starts = np.r_[plan.starts, random_starts(space, count)]
    return SearchPlan(starts, len(starts), plan.caution, race=False)


def _likeliest_first(space: ParameterSpace, gtab: PGSETable) -> NDArray:
    terms, axes = space.structure.terms, space.structure.axes
    n_free = len(space.free)
    starts = random_starts(space, N_STARTS)
    positions, rotations, origins = starts[:, :n_free], starts[:, n_free:-1], starts[:, -1]
    # Optima gather near the bounds.
    positions[:] = np.sin(_even_points(N_STARTS, n_free) * np.pi / 2).clip(0.14, 0.99) ** 2
    fractions = [column for column, slot in enumerate(space.free) if slot < len(terms)]
    swaps = _SWAPS if len(axes) == 3 else _AXIAL_SWAPS
    moves = [(keep, turn) for keep, turn in _MOVES if axes or keep != "all"]
    uses: Counter[str] = Counter()
    for index, (keep, turn) in enumerate(
        islice(cycle(moves), N_STARTS - _DECLARED), start=_DECLARED
    ):
        favoured = terms[(uses[keep] + uses[keep] // 4) % len(terms)]
        if keep == "all":
            positions[index] = np.nan
        if "one" in keep.split() and len(terms) > 1:
            positions[index, np.isin(space.free, favoured.inputs)] = np.nan
        if "major" in keep:
            positions[index, fractions] = np.where(
                np.equal(fractions, favoured.fraction), 0.95, 0.05
            )
        if turn != "any":
            rotations[index] = _rotation(turn, uses[turn], swaps).ravel()
        origins[index] = Origin.BEST
        uses.update([keep, turn])

    rotations[:_DECLARED] = np.eye(3).ravel()
    for column, slot in enumerate(space.free):
        parameter = space.parameters[str(space.keys[slot])]
        positions[:_DECLARED, column] = parameter.starts
        # Where the first compartment starts slow the others start fast, and the reverse.
        if parameter.unit == "mm²/s" and not parameter.ceiling and slot not in terms[0].inputs:
            positions[:_DECLARED, column] = 1 - positions[:_DECLARED, column]
        if slot == space.structure.t2_slot:
            positions[1:, column] = np.nan

    # Gradients along the array axes cannot tell a frame from its mirror images.
    if axes and np.sum(abs(gtab.bvecs).max(axis=1) > 0.999) > np.count_nonzero(gtab.bvals) / 4:
        mirrors = [[*[np.nan] * n_free, *np.eye(3).flat, Origin.MIRROR + k] for k in range(3)]
        starts = np.insert(starts, np.repeat([_DECLARED, 16, 32], 3), mirrors * 3, axis=0)
    return starts


def _orientation_sweep(space: ParameterSpace) -> NDArray:
    """Keep the best point's values, and turn its frame anywhere, then by 7° to 25°."""
    sweep = random_starts(space, _FAR_TURNS + _NEAR_TURNS, seed=1)
    sweep[:, : len(space.free)] = np.nan
    steps = np.arange(_NEAR_TURNS)
    heading, angle = steps * np.pi * (3 - 5**0.5), np.radians(np.linspace(25, 7, _NEAR_TURNS))
    tilts = angle[:, None] * np.column_stack([0 * steps, np.cos(heading), np.sin(heading)])
    sweep[_FAR_TURNS:, -10:-1] = Rotation.from_rotvec(tilts).as_matrix().reshape(-1, 9)
    sweep[_FAR_TURNS:, -1] = Origin.BEST
    return sweep


def _rotation(turn: str, earlier_uses: int, swaps: list[tuple[int, int, int]]) -> NDArray:
    if turn == "swap":
        rotation = np.eye(3)[list(swaps[earlier_uses % len(swaps)])]
        rotation[2] *= np.linalg.det(rotation)
        return rotation
    axis = {"same": (0, 0, 0), "about 1": (1, 0, 0), "about 3": (0, 0, 1)}[turn]
    # Golden-ratio steps never repeat an angle, and 0.2 to 0.8 of a half-turn is a real change.
    angle = np.pi * (0.2 + 0.6 * ((0.4 + 0.618 * earlier_uses) % 1))
    return Rotation.from_rotvec(angle * np.array(axis)).as_matrix()


def random_starts(space: ParameterSpace, count: int, seed: int = 0) -> NDArray:
    """Starts that are uniform over the box and over orientations, the same for each seed."""
    rng = np.random.default_rng([seed, count])
    positions = rng.uniform(0.01, 0.99, (count, len(space.free)))
    rotations = Rotation.from_quat(rng.normal(size=(count, 4))).as_matrix().reshape(-1, 9)
    return np.column_stack([positions, rotations, np.zeros(count)])


def _even_points(count: int, dimension: int) -> NDArray:
    """A Kronecker sequence in the unit box, from the square roots of primes."""
    primes = [n for n in range(2, 120) if all(n % factor for factor in range(2, n))]
    return np.outer(np.arange(1, count + 1), np.sqrt(primes[:dimension])) % 1
