"""The noise step: measure a scan's noise from its air or its tissue, whichever shows it."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from dipy.core.gradients import GradientTable
from numpy.typing import ArrayLike, NDArray

from dipy_cmm._support.errors import InputError
from dipy_cmm.acquisition.groups import baseline_labels
from dipy_cmm.acquisition.table import PGSETable, as_pgse_table
from dipy_cmm.inference.noise.air import NoAirError, find_air, measure_air
from dipy_cmm.inference.noise.denoised import allow_for_denoising
from dipy_cmm.inference.noise.direct import region_rows
from dipy_cmm.inference.noise.from_air import estimate_from_air
from dipy_cmm.inference.noise.from_tissue import IF_PROCESSED, REAL_VALUED, estimate_from_tissue
from dipy_cmm.inference.noise.result import NoiseEstimate
from dipy_cmm.inference.noise.samples import SAMPLED_VALUES, is_real_valued, sampled_rows
from dipy_cmm.inference.noise.tissue import NormalisedError, NoTissueNoiseError, measure_tissue
from dipy_cmm.inference.noise.traces import find_traces
from dipy_cmm.models.voxels import checked_data, checked_mask

# Tissue whose σ differs from the air's by this factor has noise of its own.
_UNLIKE_THE_AIR = 1.2
# Near the floor, 1% of its height moves a radius by 3%. This many voxels measure it to about that.
_PLENTY = 4000


def measure_noise(
    data: ArrayLike,
    gtab: GradientTable,
    *,
    mask: ArrayLike | None = None,
    background: ArrayLike | None = None,
    series: ArrayLike | None = None,
    magnitude_averages: bool = False,
) -> NoiseEstimate:
    """Measure the noise floor and the spread, as ``dipy_fit_cmm`` does before it fits.

    They come from the air around the object or, where there is none or the noise varies across
    the image, from the tissue. Real-valued and denoised data are recognised.

    Parameters
    ----------
    data : (..., N) array_like
        A fixed random sample of the voxels is read.
    gtab : GradientTable
    mask : (...) array_like, optional
        The tissue. The air is looked for outside it, unless it covers the whole image.
    background : (...) array_like, optional
        An empty region, to use in place of the search. It is an error if it holds no pure noise.
    series : (N,) array_like, optional
        A label for the volumes that were acquired together, and so share a gain. Volumes at
        different echo times are measured apart in any case.
    magnitude_averages : bool
        Whether the table's averages are of magnitudes, as on most clinical scanners, and not of
        complex images. This only decides where the data does not.

    Returns
    -------
    NoiseEstimate
        Its `options` are keywords for any model, and its `notes` say what was found. Its `kind`
        is "unknown" if neither air nor tissue shows the noise.

    Examples
    --------
    >>> from dipy_cmm import get_model
    >>> from dipy_cmm.simulation import tumour_phantom
    >>> scan = tumour_phantom()
    >>> noise = measure_noise(scan.data, scan.gtab)
    >>> noise.kind, round(noise.floor / scan.sigma, 1)
    ('raw', 1.0)
    >>> model = get_model("ball-sphere", scan.gtab, **noise.options)
    """
    table = as_pgse_table(gtab)
    if mask is None and isinstance(data, np.ma.MaskedArray):
        mask = ~np.ma.getmaskarray(data).all(axis=-1)
    data = checked_data(data, len(table))
    tissue = None if mask is None else checked_mask(mask, data.shape[:-1])
    tissue = None if tissue is None or tissue.all() else tissue
    sample = sampled_rows(data, tissue, SAMPLED_VALUES // 4)
    labels = _series(series, table)
    estimate = _measure(data, table, tissue, sample, background, labels, magnitude_averages)
    traces = partial(find_traces, data, table, tissue, magnitude_averages)
    return allow_for_denoising(estimate, sample, traces)


def _measure(
    data: NDArray,
    table: PGSETable,
    tissue: NDArray | None,
    sample: NDArray,
    background: ArrayLike | None,
    series: NDArray,
    magnitudes: bool,
) -> NoiseEstimate:
    outside = sampled_rows(data, None if tissue is None else ~tissue, SAMPLED_VALUES)
    signed = is_real_valued(outside, table) or is_real_valued(sample, table)
    from_tissue = partial(_from_tissue, data, table, tissue, series, magnitudes, signed)
    if signed:
        with suppress(NoTissueNoiseError):
            return from_tissue(False)
        return NoiseEstimate("real", [REAL_VALUED])
    if background is not None:
        try:
            air = measure_air(region_rows(data, background), sample, table)
        except NoAirError as reason:
            raise InputError(f"The background in the given region {reason}.") from None
        return estimate_from_air(air, sample, table)
    try:
        estimate = estimate_from_air(find_air(outside, sample, table), sample, table)
    except NoAirError as no_air:
        try:
            return from_tissue(True)
        except NormalisedError as reason:
            notes = [f"The noise was not measured: {reason}. σ is estimated in each voxel."]
            return NoiseEstimate("unknown", notes, assumed=True)
        except NoTissueNoiseError as reason:
            notes = [
                f"The noise was not measured: the background {no_air}, and {reason}.",
                "σ is estimated in each voxel, and the data is assumed to be raw magnitudes. "
                + IF_PROCESSED,
            ]
            return NoiseEstimate("unknown", notes, assumed=True)
    # Parallel imaging and intensity correction give the object other noise than the air.
    with suppress(NoTissueNoiseError):
        return _preferred(estimate, from_tissue(False), table)
    return estimate


def _series(series: ArrayLike | None, gtab: PGSETable) -> NDArray[np.intp]:
    """Label the volumes that may be taken to share a gain."""
    given = np.zeros(len(gtab)) if series is None else np.asarray(series)
    if given.shape != (len(gtab),):
        raise InputError(f"series needs one label for each of the {len(gtab)} volumes.")
    labels = np.unique(given, return_inverse=True)[1]
    with suppress(InputError):  # which volumes share an S0 is unknown, as a fit will point out
        labels = labels * len(gtab) + baseline_labels(gtab)
    return np.unique(labels, return_inverse=True)[1]


def _from_tissue(
    data: NDArray,
    gtab: PGSETable,
    mask: NDArray | None,
    series: NDArray,
    magnitudes: bool,
    signed: bool,
    look_around: bool,
) -> NoiseEstimate:
    """With `look_around`, the rest of the image adds to what the mask's voxels show."""
    measure = partial(
        measure_tissue, data, gtab, series=series, magnitudes=magnitudes, signed=signed
    )
    if mask is None or not look_around:
        return estimate_from_tissue(measure(mask), gtab, data.shape[:-1], mask)
    try:
        noise = measure(mask)
    except NormalisedError:
        raise
    except NoTissueNoiseError:
        noise = measure(None)
    if not noise.certain or (noise.n_voxels < _PLENTY and noise.field is None):
        with suppress(NoTissueNoiseError):
            wider = measure(None)
            # What lies around may have been processed differently, which its spread would show.
            change = abs(np.log(wider.spread / noise.spread)).mean()
            if noise.certain and wider.origin != "none":
                agrees = wider.origin == noise.origin and wider.field is None
                agrees &= change < 0.01 + 1 / np.sqrt(noise.n_voxels)
            else:
                agrees = change < np.log(_UNLIKE_THE_AIR) or wider.field is not None
            if agrees and wider.certain and wider.clean and wider.n_voxels > noise.n_voxels:
                noise = wider
    return estimate_from_tissue(noise, gtab, data.shape[:-1], mask)


def _preferred(air: NoiseEstimate, tissue: NoiseEstimate, gtab: PGSETable) -> NoiseEstimate:
    """The air's estimate, unless the tissue's is sound and contradicts it."""
    if not (tissue.pooled and air.floor and tissue.floor):
        return air
    if tissue.kind != air.kind or (tissue.assumed and air.kind != "raw"):
        return air
    ratio = np.median(tissue.volume_floors(gtab) / air.volume_floors(gtab))
    # After a filter, the tissue's floor and map rest on spreads that the filter changed unevenly,
    # and read low. The air's level is untouched.
    if air.kind == "processed" and air.volume_floor is None and ratio < 1:
        return air
    higher = ratio > _UNLIKE_THE_AIR
    # Denoising within a mask lowers the spread too, so only the floor can show a lower σ.
    lower = 1 / ratio > _UNLIKE_THE_AIR and not tissue.assumed
    uneven = tissue.voxel_sigma is not None and (not tissue.assumed or 1 / ratio < _UNLIKE_THE_AIR)
    if not (higher or lower or uneven):
        return air
    note = f"The background's σ of {air.floor:.4g} does not hold throughout the tissue."
    opening = tissue.notes[0] if not tissue.assumed else tissue.notes[0].split(". ")[0] + "."
    return replace(tissue, notes=[opening, *tissue.notes[1:], note], assumed=False)
