"""Fit without the outlying measurements and spoiled frames.

After a plain fit, the voxels that have any are fitted again without them. Every measurement is
then judged anew, since an outlier drags the fit away from its innocent neighbours.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dipy_cmm._support.parallel import map_chunks, slices
from dipy_cmm.acquisition.groups import shell_labels
from dipy_cmm.models.fit import LEFT_OUT_BITS, CompartmentFit
from dipy_cmm.models.maps import Region
from dipy_cmm.models.residuals import expectation, noise_scale, outlying
from dipy_cmm.models.spoiled_frames import spoiled_frames
from dipy_cmm.models.voxels import SAMPLES_PER_CHUNK, Voxels, checked_data, options_in

# The share of clean voxels that may lose a measurement by chance.
_FALSE_ALARMS = 0.002
_ROUNDS = 4
_CHUNKS_PER_REFIT = 64  # a refit copies its voxels
# A shell is crowded by this many outliers, at this many times their rate elsewhere.
_CROWD, _CROWDING = 4, 5
_VOXELS_PER_SLICE, _LEAST_SNR = 400, 5
# A voxel keeps this share of its measurements, and this many more than the model has unknowns.
_LEAST_KEPT, _LEAST_FREEDOM = 2 / 3, 4
# With fewer weighted shells at an echo time, nothing can stand in for its b=0.
_SHELLS_FOR_BASELINE = 3
_SEARCH_OPTIONS = ("n_jobs", "scheduler", "progress", "n_starts", "chunk_size")


def fit_robustly(
    model: Any, data: ArrayLike, mask: ArrayLike | None, **options: Any
) -> CompartmentFit:
    """``model.fit(data, mask, robust=True, **options)``."""
    data = checked_data(data, len(model.gtab))
    # A baseline that is read off a bad b=0 would blame all the other measurements.
    judge = model.with_options(baseline="per_te") if model.options.baseline == "b0" else model
    search = {name: value for name, value in options.items() if name in _SEARCH_OPTIONS}
    fit = judge.fit(data, mask, **search)
    voxels = Voxels(data, mask, len(model.gtab), judge.options, judge.space)
    left_out, frames = _Trial(fit, voxels, search).run()
    record = {
        LEFT_OUT_BITS: left_out,
        "outliers": np.bitwise_count(left_out).sum(axis=1, dtype=np.int32),
    }
    fit.maps = fit.maps.with_rows(record)
    fit.settings |= {
        "robust": True,
        "spoiled_frames": tuple(map(tuple, np.argwhere(frames).tolist())),
    }
    if judge is model and all(options[name] is None for name in options.keys() - search.keys()):
        return fit
    return with_left_out(model.fit(without_left_out(fit, data), mask, **options), fit)


def fit_alike(
    models: Sequence[Any], data: NDArray, mask: ArrayLike | None, **options: Any
) -> list[CompartmentFit]:
    """Robust fits that can be compared: all leave out what the most flexible model does."""
    judge = most_flexible(models)
    robust = judge.fit(data, mask, robust=True, **options)
    kept = without_left_out(robust, data)
    return [
        robust if model is judge else with_left_out(model.fit(kept, mask, **options), robust)
        for model in models
    ]


def most_flexible(models: Sequence[Any]) -> Any:
    """The model that is least likely to take the tissue's own signal for an outlier."""
    return max(models, key=lambda model: model.n_parameters)


def without_left_out(fit: CompartmentFit, data: NDArray, *, in_place: bool = False) -> NDArray:
    """The data with NaN for what a robust fit left out, so that other fits leave it out too."""
    rows = np.flatnonzero(fit.maps.rows["outliers"])
    if not len(rows):
        return data
    if not in_place:
        data = data.astype(np.result_type(data.dtype, np.float32), order="K")
    grid = data if fit.shape else data[None]
    for part in slices(len(rows), max(SAMPLES_PER_CHUNK // data.shape[-1], 1)):
        voxel, measurement = np.nonzero(np.unpackbits(fit.maps.rows[LEFT_OUT_BITS][rows[part]], 1))
        places = Region(fit.shape, fit.maps.region.flat_index[rows[part]][voxel]).coordinates()
        grid[*places, measurement] = np.nan
    return data


def with_left_out(fit: CompartmentFit, robust: CompartmentFit) -> CompartmentFit:
    """Give a fit of `without_left_out` data the robust fit's record of what that lacks."""
    rows = robust.maps.region.rows_of(fit.maps.region.flat_index)
    fit.maps = fit.maps.with_rows(
        {n: robust.maps.rows[n][rows] for n in (LEFT_OUT_BITS, "outliers")}
    )
    fit.settings |= {name: robust.settings[name] for name in ("robust", "spoiled_frames")}
    return fit


class _Trial:
    """Judges the measurements of a plain fit, and changes its maps in place."""

    def __init__(self, fit: CompartmentFit, voxels: Voxels, options: dict[str, Any]) -> None:
        self.fit, self.flat, self.voxels, self.options = fit, fit.flattened(), voxels, options
        self.gtab, region = fit.model.gtab, fit.maps.region
        is_image = len(fit.shape) == 3
        self.n_slices = fit.shape[2] if is_image else 1
        self.slices = region.flat_index % max(self.n_slices, 1)
        # Packed in bits, as bytes would be a quarter of the scan's size.
        self.outlying = np.zeros((len(region), -(-len(self.gtab) // 8)), dtype=np.uint8)
        self.sample = self._sample()
        self.residuals = np.full((len(self.sample), len(self.gtab)), np.nan, np.float32)
        self.signals = self.residuals.copy()
        self.shells = shell_labels(self.gtab)
        self.references = self._needed_references()
        unknowns = fit.model.n_parameters - fit.model.options.sigma_free
        self.least_kept = max(_LEAST_KEPT * len(self.gtab), unknowns + _LEAST_FREEDOM)

    def run(self) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
        """The bits of each voxel's measurements, and the (slices, N) frames that were left out."""
        left_out, rows = np.zeros_like(self.outlying), np.flatnonzero(self.flat.fitted)
        frames = np.zeros((self.n_slices, len(self.gtab)), dtype=bool)
        is_fitted, step = self.flat.fitted, max(SAMPLES_PER_CHUNK // len(self.gtab), 1)
        # Counted before any is left out.
        spare = self.flat.n_samples - self.least_kept
        for _ in range(_ROUNDS if len(rows) and self.least_kept < len(self.gtab) else 0):
            parts = [rows[part] for part in slices(len(rows), step)]
            list(map_chunks(self._judge, parts, n_jobs=self.options.get("n_jobs", -1)))
            earlier, frames = frames, self._frames()
            pending = (earlier != frames).any(axis=1)[self.slices] & is_fitted
            pending[rows] |= (self.outlying[rows] != left_out[rows]).any(axis=1)
            rows, before = np.flatnonzero(pending), left_out.copy()
            for part in slices(len(rows), step):
                own = rows[part]
                verdict = self._verdict(own, frames[self.slices[own]], spare[own])
                left_out[own] = np.packbits(verdict, axis=1)
            rows = np.flatnonzero((left_out != before).any(axis=1))
            if not len(rows):
                break
            for part in slices(len(rows), _CHUNKS_PER_REFIT * step):
                self._refit(rows[part], self._unpacked(left_out[rows[part]]))
        return left_out, frames

    def _unpacked(self, bits: NDArray[np.uint8]) -> NDArray[np.bool_]:
        return np.unpackbits(bits, axis=1, count=len(self.gtab)).view(bool)

    def _sample(self) -> NDArray[np.intp]:
        """The rising rows, a few hundred in each slice, that speak for its frames."""
        flat = self.flat
        clear = np.flatnonzero(np.fmax.reduce(flat.baselines, axis=1) > _LEAST_SNR * flat.sigma)
        sizes = np.bincount(self.slices[clear], minlength=self.n_slices)[self.slices[clear]]
        # By place, so that the choice does not depend on the order of the data's memory.
        draws = self.fit.maps.region.flat_index[clear] * 0.6180339887498949 % 1
        return clear[draws * sizes < _VOXELS_PER_SLICE]

    def _needed_references(self) -> list[NDArray[np.intp]]:
        """The b=0 measurements of each baseline that cannot do without them all."""
        groups, is_reference = self.fit.model.groups, self.gtab.reference_mask
        return [
            np.flatnonzero(is_reference & (groups == group))
            for group in np.unique(groups[is_reference])
            if len(np.unique(self.shells[~is_reference & (groups == group)])) < _SHELLS_FOR_BASELINE
        ]

    def _judge(self, rows: Any) -> None:
        fit = self.flat.at(rows)
        expected = expectation(fit, self.voxels.read(rows))
        found = outlying(fit, expected, _FALSE_ALARMS)
        many = np.flatnonzero(found.sum(axis=1) >= _CROWD)
        found[many] &= ~self._crowded(found[many] & (expected.data[many] > expected.mean[many]))
        distances = abs(expected.data[many] - expected.mean[many])
        found[many] = self._without_the_dragged(found[many], distances)
        self.outlying[rows] = np.packbits(found, axis=1)
        _, own, places = np.intersect1d(rows, self.sample, assume_unique=True, return_indices=True)
        data, mean, spread = (part[own] for part in expected[:3])
        # In noise-free data, rounding is all that is left.
        spread = np.maximum(spread, 1e-4 * mean.max(axis=1, keepdims=True))
        spread *= np.maximum(noise_scale(fit, abs(data - mean) / spread)[0], 0.1)
        self.residuals[places], self.signals[places] = (data - mean) / spread, mean / spread

    def _without_the_dragged(
        self, found: NDArray[np.bool_], distances: NDArray
    ) -> NDArray[np.bool_]:
        """Where most of a baseline's measurements are outlying, the furthest have dragged it."""
        groups = self.fit.model.groups
        for group in np.unique(groups):
            own = found & (groups == group)
            is_most = 2 * own.sum(axis=1, keepdims=True) > np.count_nonzero(groups == group)
            furthest = distances.max(axis=1, where=own, initial=0, keepdims=True)
            found = found & ~(own & is_most & (2 * distances < furthest))
        return found

    def _crowded(self, bright: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Spikes fall anywhere. Those that crowd in one shell are signal that the model lacks."""
        members = np.eye(self.shells.max() + 1, dtype=np.float32)[self.shells]
        counts, sizes = bright @ members, members.sum(axis=0)
        others = counts.sum(axis=1, keepdims=True) - counts + 0.5
        elsewhere = others / np.maximum(len(self.gtab) - sizes, 1)
        is_crowded = (counts >= _CROWD) & (counts / sizes > _CROWDING * elsewhere)
        return bright & is_crowded[:, self.shells]

    def _frames(self) -> NDArray[np.bool_]:
        evidence = self.residuals, self.signals, self.slices[self.sample]
        frames = spoiled_frames(self.gtab, *evidence, self.n_slices)
        for references in self.references:
            frames[:, references] &= ~frames[:, references].all(axis=1, keepdims=True)
        return frames & (len(self.gtab) - frames.sum(axis=1, keepdims=True) >= self.least_kept)

    def _verdict(self, rows: NDArray, frames: NDArray, spare: NDArray) -> NDArray[np.bool_]:
        """What these voxels leave out: all that is outlying, if they can spare it."""
        verdict = self._unpacked(self.outlying[rows]) | frames
        for references in self.references:
            lost = np.flatnonzero(verdict[:, references].all(axis=1))
            verdict[np.ix_(lost, references)] = frames[np.ix_(lost, references)]
        is_too_much = verdict.sum(axis=1) > spare
        verdict[is_too_much] = (frames & (frames.sum(axis=1) <= spare)[:, None])[is_too_much]
        return verdict

    def _refit(self, rows: Any, left_out: NDArray) -> None:
        model, region = (
            self.fit.model,
            Region(self.fit.shape, self.fit.maps.region.flat_index[rows]),
        )
        if any(map(np.ndim, model.options.maps(region.shape, len(self.gtab)).values())):
            model = model.with_options(**options_in(region, model.options, len(self.gtab)))
        data = np.where(left_out, np.float32(np.nan), self.voxels.read(rows))
        again = model.fit(data[:, None], **self.options).maps
        places = rows[again.region.flat_index]
        for name, values in again.rows.items():
            self.fit.maps.rows[name][places] = values
