"""Moves that lead from an optimum toward a better one, for any model.

Fits get stuck with their axes in the wrong order, with a compartment that has vanished or taken
another's part, or, when nearly isotropic, at an unrelated orientation. A move is a row of
characters. Under each of `COLUMNS`, a dot keeps the best value so far, and a digit puts it between
its lower bound (0) and its upper one (9). The digits after the slash rotate the frame about its
axes, in steps of 45°. `benchmarks/choose_moves.py` picked the moves in the lists, by the optima
that each finds for its cost. The first two lists join those of two runs.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from dipy_cmm._engine.layout import Origin, Starts
from dipy_cmm.models.parameters import Kind
from dipy_cmm.models.space import ParameterSpace

# The kind, whether it belongs to the cells, and how many of that kind come before it there. Shapes
# and concentrations count as other kinds.
COLUMNS = [
    (Kind.FRACTION, True, 0),
    (Kind.FRACTION, False, 0),
    *((Kind.DIFFUSIVITY, True, rank) for rank in range(3)),
    *((Kind.RADIUS, True, rank) for rank in range(2)),
    *((Kind.OTHER, True, rank) for rank in range(2)),
    *((Kind.DIFFUSIVITY, False, rank) for rank in range(3)),
    (Kind.RELAXATION_DIFFERENCE, True, 0),
    (Kind.EXCHANGE_RATE, True, 0),
]
STAY = "." * len(COLUMNS) + "/000"
# Real tissue often fits large cells, or small ones with fast water, as well as those first found.
# These two were not picked on simulations, which seldom show it.
SIZE_MOVES = [".....99......./000", "..8..33......./000"]
# For compartments whose diffusivities have ranges of their own, as in the heart.
APART = """
    ............../200  57487150..30.3/000  .0.75.7.641..1/001  .8..2.4524.8../003
    2.8.37...03.0./000  ...04..40.4.85/022  .7.58144..046./000  7..253....85../203
    48.0........../200  909083.648.045/000  ....13..0...../002  .14..16..211.2/100
    .....597..0.../000  286599.5.6.669/311  378593483..13./000  28659945.6..46/011
    .58.3.0.466977/003  698651.20.7505/303  ...5..8.....3./001  25679....61..6/211
    2474.049200.36/101  79.41.522.23.5/100  94967996274278/030  6636.1.00.05.9/003
    54687050..30.2/000  37898..43..16./000  05629.952718.1/200  ..4.3.13.38.../130
    ..202..09..438/302  5.8812.5.49138/301  ........7.8.../000  348582443.056./000
"""
# For compartments that share a range, and can trade places.
ALIKE = """
    .3807760.03.0./000  73.5971350268./000  42011225828194/000  4.95450.743.63/003
    5.6....402..../300  36026205472203/300  2.365449967439/002  ..8...8704.26./001
    43...68.033965/000  2.7..649.20.36/301  58711126179141/031  273611.9967.39/002
    388..51020..30/200  485.7979.60263/000  944.86.9.955.3/000  631410..82..58/030
    60866861532754/022  6687250735.48./100  550050.1.54.5./001  3245.76.7213.5/002
    944.86.91055.3/000  ..338.1..9795./230  ...6..7......./210  668424.7.254.8/000
    89930433831.73/100  273664.0945432/002  .0.6..716210.1/001  10..55709.395./003
    2.0.62492556.8/101  .97....3.38.../130  81421958775.32/100  57148345561954/100
    1.9.0.......2./000  4659.5418.2.50/031  55753437990064/303  .380.3.3.09.6./000
    845..631.1...8/010  ............../102  79930433.31..3/100  24046649245776/100
"""
# Likewise, if each relaxes at its own rate.
RELAXING = """
    2.3..53741378./210  5.6....402..../300  85930434851.73/100  .61..245644.3./200
    8...5.55301..1/211  ..2...6.412767/000  ............../002  35817696640525/000
    2574.3495.1.4./010  60866861732754/022  71781508297255/001  51.06291.33502/000
    .60.120564484./100  807.0..5.12767/003  6314106.82..78/030  .0.6..716210.1/001
    .68..954.6.7../210  ......1...0.2./000  0560540.773427/031  ....32..0.4.../030
    0......7.30.../011  56.0.616.7.53./000  14315131287726/023  295..8..44246./003
"""


def random_moves(count: int, seed: int) -> list[str]:
    """Moves that keep any share of the values, and that mostly rotate about one axis or none."""
    rng = np.random.default_rng(seed)
    kept = rng.random((count, len(COLUMNS))) < rng.uniform(-0.2, 1.1, (count, 1))
    places = np.where(kept, ".", rng.integers(10, size=kept.shape).astype(str))
    turns = rng.integers(1, 4, (count, 3)) * (rng.random((count, 3)) < 0.3)
    return [f"{''.join(a)}/{''.join(b)}" for a, b in zip(places, turns.astype(str), strict=True)]


def as_starts(moves: Sequence[str], space: ParameterSpace) -> Starts:
    """What each move means for the free slots of `space`."""
    digits = np.array([[np.nan if c in "./" else int(c) for c in move] for move in moves])
    # Optima gather near the bounds.
    places = np.sin((digits[:, : len(COLUMNS)] + 0.5) * np.pi / 20) ** 2
    positions = np.empty((len(moves), len(space.free)))
    for column, slot in enumerate(space.free):
        positions[:, column] = _positions(places, space, slot)
    rotations = Rotation.from_euler("xyz", 45 * digits[:, -3:], degrees=True)
    return Starts(positions, rotations.as_matrix(), np.full(len(moves), Origin.BEST))


def _positions(places: NDArray, space: ParameterSpace, slot: int) -> NDArray:
    parameter = space.parameters[str(space.keys[slot])]
    roles = sorted(space.compartments, key=lambda role: not space.compartments[role].restricted)
    inside = parameter.role in (roles[0], None)
    if parameter.kind == Kind.RELAXATION_TIME:
        # The data pins a shared T2. Separate ones move apart, as their difference would.
        lead = places[:, COLUMNS.index((Kind.RELAXATION_DIFFERENCE, True, 0))] - 0.5
        return 0.5 + (-lead if inside else lead) if parameter.role else lead * np.nan
    slots = sorted(set(space.slot_of.values()))
    earlier = filter(None, map(space.slot_parameter, slots[: slots.index(slot)]))
    rank = sum((other.kind, other.role) == (parameter.kind, parameter.role) for other in earlier)
    wishes = [(parameter.kind, inside, rank), (parameter.kind, True, rank)]
    column = next((wish for wish in wishes if wish in COLUMNS), (Kind.OTHER, True, rank % 2))
    return places[:, COLUMNS.index(column)]
