"""Turn the air's level and spread into an estimate of the noise."""

import numpy as np
from numpy.typing import NDArray

from dipy_cmm.acquisition.groups import baseline_labels
from dipy_cmm.acquisition.table import PGSETable
from dipy_cmm.inference.noise.air import RAYLEIGH_MEAN, Air
from dipy_cmm.inference.noise.direct import repeat_sigma
from dipy_cmm.inference.noise.result import NoiseEstimate

# Smaller changes between volumes hardly move a fit, and ghosts or drift can feign them.
_SMALLEST_GAIN_CHANGE = 0.1
# A ghost too faint to be picked out can still raise the air at low b by this factor.
_STRONGEST_HIDDEN_GHOST = 1.25


def estimate_from_air(air: Air, sample: NDArray, gtab: PGSETable) -> NoiseEstimate:
    """The estimate, with its notes. `sample` has rows from the tissue."""
    of_magnitudes = _averages_are_of_magnitudes(air, gtab)
    floors, varies = _pooled_floors(air, gtab.replace(averages=1) if of_magnitudes else gtab)
    floor, spread_ratio = float(floors.mean()), float(np.sqrt(np.mean(air.spread_ratio**2)))
    source = f"{air.n_voxels:,} voxels of background"
    in_tissue = repeat_sigma(sample, gtab, floors / floor) if air.is_raw else None
    kind, opening = "processed", f"Noise floor σ = {floor:.4g}, from {source}."
    if of_magnitudes:
        note = f"{opening} Their spread shows that the stated averages are of magnitudes."
        spread_ratio = float(np.sqrt(np.mean(air.spread_ratio**2 * gtab.averages)))
    elif not air.is_raw:
        note = (
            f"{opening} Their spread is {spread_ratio:.0%} of that of raw magnitudes, so the data "
            "was averaged, filtered or denoised."
        )
    elif in_tissue is not None and in_tissue < _least_repeat_sigma(sample, gtab) * floor:
        note = (
            f"{opening} Repeated b=0 volumes differ by only {in_tissue:.4g} in the tissue, so it "
            "was filtered or denoised."
        )
    else:
        kind, note = "raw", f"Noise σ = {floor:.4g}, from {source}, which are raw magnitudes."
    notes = [note]
    if kind == "processed":
        notes.append("The fit allows for that floor, and estimates the spread in each voxel.")
    if varies:
        notes.append(
            f"The noise varies between volumes, from {floors.min():.4g} to {floors.max():.4g}, as "
            "with a change of gain or averages that the acquisition does not state. Each volume "
            "is weighted by its own."
        )
    return NoiseEstimate(
        kind,
        notes,
        floor,
        floor * spread_ratio,
        volume_sigma=floors / floor if varies else None,
        n_voxels=air.n_voxels,
        volume_floor=floors / floor if of_magnitudes else None,
        # Denoisers treat air and tissue differently, so the spread is left to each voxel's fit.
        pooled=kind == "raw",
        from_air=True,
    )


def _least_repeat_sigma(sample: NDArray, gtab: PGSETable) -> float:
    """The share of the true σ below which that of these voxels' b=0 volumes does not fall."""
    freedom = gtab.reference_mask.sum() - len(np.unique(baseline_labels(gtab)[gtab.reference_mask]))
    # This is four standard errors of the logarithm of a median.
    return float(min(0.7, np.exp(-4.8 / np.sqrt(max(freedom * len(sample), 1)))))


def _averages_are_of_magnitudes(air: Air, gtab: PGSETable) -> bool:
    """Whether the stated averages narrow the air's spread, and leave its level."""
    if air.is_raw or gtab.averages.max() <= 1:
        return False
    level, halving = np.log(air.level), np.log(gtab.averages) / 2
    if halving.std() > 0.05 and min(level.std(), (level + halving).std()) < 0.05:
        return bool(level.std() < (level + halving).std())
    return bool(abs(np.log(air.spread_ratio) + halving).mean() < min(0.2, halving.mean() / 2))


def _pooled_floors(air: Air, gtab: PGSETable) -> tuple[NDArray, bool]:
    """Each volume's σ for one acquisition, pooled where they agree, and whether any differ."""
    floors = air.level * np.sqrt(gtab.averages) / RAYLEIGH_MEAN
    stderr = np.median(air.spread / air.level) / np.sqrt(air.n_voxels)
    reach = max(_SMALLEST_GAIN_CHANGE, 5 * stderr)
    # An object that moves into the air raises a volume's spread more than its level.
    invaded = air.spread_ratio > max(1, np.median(air.spread_ratio)) * (1.15 + 8 * stderr)
    floors[invaded] = np.median(floors)
    left, levels = np.ones(len(floors), dtype=bool), list[float]()
    while left.any():
        typical = np.quantile(floors[left], 0.5, method="lower")
        group = left & (abs(np.log(floors / typical)) <= reach)
        # The floor matters at high b, where there are no ghosts either.
        level = floors[group & (gtab.bvals >= np.median(gtab.bvals[group]))].mean()
        only_low_b = gtab.bvals[group].max() < np.median(gtab.bvals)
        if levels and only_low_b and 1 < level / levels[0] < _STRONGEST_HIDDEN_GHOST:
            level = levels[0]
        floors[group], left = level, left & ~group
        levels.append(level)
    return floors, len(set(levels)) > 1
