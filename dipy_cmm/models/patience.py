"""How many starts a voxel gets.

A sharp optimum inside the box seldom has a rival, least of all if the first rivals rejoin it. These
counts trade time against the misses that benchmarks/optima.py measures.
"""

from dipy_cmm._engine.layout import Patience
from dipy_cmm.models.space import ParameterSpace

_USUAL = Patience(
    least=3,
    for_each_bound=2,
    for_loose_value=1,
    for_vanishing_compartment=5,
    for_soft_axis=1,
    for_loose_axis=6,
    after_win=14,
    after_near_miss=16,
    hope=4.5,
)
# Compartments that can trade places make more optima.
_TRADING = Patience(
    least=7,
    for_each_bound=4,
    for_loose_value=3,
    for_vanishing_compartment=7,
    for_soft_axis=4,
    for_loose_axis=8,
    after_win=22,
    after_near_miss=22,
    hope=6,
)
# Gaussian pools can trade along any one axis, each way a sharp optimum.
_TWO_POOLS = _TRADING._replace(
    least=18, for_each_bound=8, for_loose_value=8, after_win=52, after_near_miss=52
)
# Separate rates make each start dearer, so more of the starts go to the doubtful voxels.
_RELAXING = _TRADING._replace(
    least=5,
    for_each_bound=7,
    for_loose_value=8,
    for_vanishing_compartment=12,
    after_near_miss=30,
    hope=9,
)
# Fast exchange blurs two compartments into one, which many tissues fit nearly alike.
_LEAKY = _TRADING._replace(after_win=30, after_near_miss=34)
# Few unknowns and few measurements make few optima.
_SHORT = Patience(least=7, for_vanishing_compartment=5, after_win=18, after_near_miss=14)


def patience_for(space: ParameterSpace, n_measurements: int, *, trading: bool) -> Patience:
    """For a model whose compartments can trade places, or cannot."""
    if not trading:
        return _USUAL
    if _has_two_pools(space):
        return _TWO_POOLS
    if space.extensions.exchange:
        return _LEAKY
    if space.extensions.separate:
        return _RELAXING
    n_unknowns = len(space.free) + len(space.structure.rotations)
    return _SHORT if n_unknowns <= 4 and n_measurements <= 40 else _TRADING


def _has_two_pools(space: ParameterSpace) -> bool:
    pools = [c for c in space.compartments.values() if c.gaussian and c.parameters and not c.thin]
    return len(pools) > 1 and bool(space.structure.axes)
