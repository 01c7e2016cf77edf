"""Recognise an image that was denoised, whose residuals understate its errors.

Noise fills every dimension of the volumes' space alike, and still does after averaging or a light
filter. A denoiser empties most dimensions, but keeps the noise of those that hold the signal. The
residuals lie in the first, and a fit's errors come from the second.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dipy_cmm.inference.noise.air import is_blank
from dipy_cmm.inference.noise.result import NoiseEstimate
from dipy_cmm.inference.noise.traces import Traces

_FEWEST_VOLUMES, _MOST_VOLUMES, _VOXELS_PER_VOLUME = 16, 320, 3
# Raw and averaged scans of many volumes stay under 1.1. MP-PCA and Patch2Self reach 1.8 to 4, and a
# Gaussian filter passes this at a width of about 1.2 voxels.
_UNEVEN = 1.6
# MP-PCA of 20 volumes reaches only 1.3, but leaves the air as smooth as few filters do.
_SLIGHTLY_UNEVEN, _SMOOTH_AIR = 1.25, 0.2
_ROUNDING = 1e-12  # of a volume's variance
_DENOISED = "The image was denoised or smoothed"


def allow_for_denoising(
    estimate: NoiseEstimate, sample: NDArray, find_traces: Callable[[NDArray | None], Traces | None]
) -> NoiseEstimate:
    """The estimate, changed if the tissue was denoised or smoothed.

    `sample` has rows of it, and `find_traces` takes each volume's relative noise.
    """
    if estimate.kind == "raw" and estimate.pooled and not estimate.assumed:
        return estimate
    is_emptied = _has_empty_dimensions(estimate, sample)
    # What a denoiser leaves says little of the volumes' noise.
    traces = find_traces(None if is_emptied else estimate.volume_sigma)
    if is_emptied and estimate.from_air and estimate.kind == "processed":
        found = _with_raw_sigma(estimate, estimate.floor, f"{estimate.n_voxels:,} voxels of air")
        return replace(found, lost_detail=None if traces is None else traces.lost_detail)
    if traces is None or not (is_emptied or traces.is_smooth):
        return _without_traces(estimate) if is_emptied else estimate
    return replace(_from_traces(estimate, traces, is_emptied), lost_detail=traces.lost_detail)


def _from_traces(estimate: NoiseEstimate, traces: Traces, is_emptied: bool) -> NoiseEstimate:
    sigma, source = traces.sigma(), "what is left of the noise in the tissue"
    if estimate.kind == "real":
        note = f"{_DENOISED}. The fit takes its raw σ for {traces.spread:.4g}, from {source}."
        kept = NoiseEstimate("real") if is_emptied else estimate
        notes = [estimate.notes[0], note]
        return replace(kept, notes=notes, spread=traces.spread, pooled=True, denoised=True)
    if estimate.kind == "processed" and estimate.floor and not (is_emptied or estimate.assumed):
        # Averages may have come before the filter, so the floor can exceed the raw spread.
        floor = estimate.floor if estimate.from_air else max(estimate.floor, sigma)
        spread = min(traces.spread, floor)
        note = (
            f"Noise floor σ = {floor:.4g}. Neighbouring voxels share their noise, so the image was "
            f"smoothed. The fit takes the spread from before that, {spread:.4g}."
        )
        return replace(
            estimate, notes=[note], floor=floor, spread=spread, pooled=True, denoised=True
        )
    found = NoiseEstimate("processed", volume_floor=traces.volume_floor, n_voxels=traces.n_voxels)
    if not is_emptied:
        found = replace(found, volume_sigma=estimate.volume_sigma)
    return _with_raw_sigma(found, sigma, source)


def _with_raw_sigma(estimate: NoiseEstimate, sigma: float | None, source: str) -> NoiseEstimate:
    note = (
        f"Noise floor σ = {sigma:.4g}, from {source}. {_DENOISED}, so the fit takes that σ for "
        "the spread too."
    )
    return replace(estimate, notes=[note], floor=sigma, spread=sigma, pooled=True, denoised=True)


def _without_traces(estimate: NoiseEstimate) -> NoiseEstimate:
    """For a list of voxels, which has no neighbours to compare."""
    if estimate.kind == "processed":
        return _with_raw_sigma(estimate, estimate.floor, f"{estimate.n_voxels:,} voxels")
    note = (
        "The image seems to have been denoised or heavily smoothed, and keeps no trace of its raw "
        "noise. Give the raw images' σ as sigma (--sigma), or fit the raw scan."
    )
    if estimate.kind == "real":
        return NoiseEstimate("real", [estimate.notes[0], note], denoised=True)
    return NoiseEstimate("unknown", [note], assumed=True, denoised=True)


def _has_empty_dimensions(estimate: NoiseEstimate, sample: NDArray) -> bool:
    rows = _distinct_volumes(sample)
    if rows.shape[1] < _FEWEST_VOLUMES:
        return False
    floor, spread = (estimate.floor, estimate.spread) if estimate.kind == "processed" else (0, 0)
    # In few volumes, real tissue at a high SNR fills half of the dimensions by itself.
    limit = max(_UNEVEN, 1.2 + 30 / rows.shape[1])
    if floor and spread and spread < _SMOOTH_AIR * floor:
        limit = _SLIGHTLY_UNEVEN
    white = np.random.default_rng(0).standard_normal(rows.shape)
    return _steepness(rows, bool(floor)) >= limit * _steepness(white, True)


def _distinct_volumes(sample: NDArray) -> NDArray:
    """One b=0 image is often copied into every series, and a normalised one is constant."""
    rows = sample[~is_blank(sample)].astype(float)
    if not len(rows):
        return rows[:, :0]
    distinct = np.unique(rows[:: len(rows) // 64 + 1], axis=1, return_index=True)[1]
    distinct = np.random.default_rng(0).permutation(distinct[np.ptp(rows, axis=0)[distinct] > 0])
    return rows[:, distinct[: min(_MOST_VOLUMES, len(rows) // _VOXELS_PER_VOLUME)]]


def _steepness(rows: NDArray, had_noise: bool) -> float:
    """The median singular value over the first decile.

    Each volume is scaled by what the others cannot predict of it, which is its own noise.
    """
    correlation = np.corrcoef(rows.T) + _ROUNDING * np.eye(rows.shape[1])
    # A denoiser with few patches leaves most dimensions empty, but so does a clean simulation.
    empty = np.mean(np.linalg.eigvalsh(correlation) < 100 * _ROUNDING)
    if empty > (0.5 if had_noise else 0):
        return np.inf if had_noise else 1.0
    scale = np.sqrt(abs(np.diag(np.linalg.inv(correlation))))
    variances = abs(np.linalg.eigvalsh(correlation * np.outer(scale, scale)))
    decile, median = np.quantile(variances, [0.1, 0.5])
    return float(np.sqrt(median / decile))
