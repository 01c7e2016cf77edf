"""Fit one chunk of voxels, and turn the engine's answer into named maps."""

from dataclasses import dataclass
from enum import IntFlag
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dipy_cmm import _engine
from dipy_cmm._engine.layout import (
    Batch,
    Layout,
    Likelihood,
    Points,
    Rivals,
    SearchPlan,
    Solution,
    rows_of,
)
from dipy_cmm.models.intervals import no_rivals, quantile, slot_reaches
from dipy_cmm.models.parameters import Kind
from dipy_cmm.models.space import ParameterSpace
from dipy_cmm.models.uncertainty import (
    ON_BOUND,
    Mark,
    cones,
    derived_quantities,
    flags,
    mark_slots,
    mark_wide_intervals,
)


class Status(IntFlag):
    """What happened in a voxel. Flags combine, and 0 is a clean fit."""

    FITTED = 0
    NOT_CONVERGED = 1
    AT_BOUND = 2
    UNUSABLE = 4  # no signal, too few finite samples, or a map without a usable value
    OUTSIDE_MASK = 8
    UNDETERMINED = 16
    LEANING = 32
    MODEL_DEPENDENT = 64
    ARTEFACT = 128  # motion, ringing or partial volume


# These go with an inverse power of a parameter, so their errors are ratios.
INVERSE_KINDS = (Kind.CELLULARITY, Kind.RESIDENCE_TIME)


class _Estimate(NamedTuple):
    """One quantity in each voxel, with the distances to its 95% interval's ends if they differ."""

    value: NDArray
    stderr: NDArray
    marks: NDArray
    down: NDArray | None = None
    up: NDArray | None = None


@dataclass(frozen=True)
class Estimator:
    """All that a worker needs besides the voxels. It holds no maps, so it travels lightly.

    Attributes
    ----------
    n_fitted : int
        The number of unknowns that shape the signal, which leaves out σ.
    axes_are_unique : bool
        False if too few directions leave each axis with mirror images that fit as well.
    follows_profiles : bool
        False saves time where only the optimum matters. Intervals then follow the curvature.
    """

    layout: Layout
    space: ParameterSpace
    plan: SearchPlan
    n_fitted: int
    axes_are_unique: bool
    follows_profiles: bool = True

    def solve(self, batch: Batch, rivals: Rivals | None = None) -> Solution:
        """Search in single precision, then finish the best descent in double.

        With `rivals`, which the search fills, the solution has its spread but not its curvature.
        """
        return _engine.double.polish(self.layout, batch, self.search(batch, rivals), rivals is None)

    def search(self, batch: Batch, rivals: Rivals | None = None) -> Points:
        """Each voxel's optimum, in single precision."""
        first = None
        if self.layout.likelihood == Likelihood.RICIAN and self.layout.sigma_free:
            # Least squares needs no σ, and a rough optimum gives the first one.
            least_squares = self.layout._replace(likelihood=Likelihood.GAUSSIAN)
            first = _engine.single.search(least_squares, batch, self._one_descent(tolerance=1.5))
        return _engine.single.search(self.layout, batch, self.plan, first, rivals)

    def descend(self, batch: Batch, points: Points) -> Solution:
        """The optimum that lies nearest to each point, without its curvature."""
        points = _engine.single.search(self.layout, batch, self._one_descent(), points)
        return _engine.double.polish(self.layout, batch, points, False)

    def _one_descent(self, tolerance: float = 0.0) -> SearchPlan:
        return self.plan._replace(starts=rows_of(self.plan.starts, slice(1)), tolerance=tolerance)

    def maps(self, batch: Batch, _flat_index: NDArray) -> dict[str, NDArray]:
        """Every array of a `CompartmentFit`, for the voxels of `batch`."""
        rivals = no_rivals(self.layout, len(batch.data), self.n_fitted)
        solution = self.solve(batch, rivals)
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            maps, marks = self._parameter_maps(batch, solution, rivals)
        status = (
            flags(solution.converged == 0, Status.NOT_CONVERGED)
            | flags(marks & np.uint8(ON_BOUND) > 0, Status.AT_BOUND)
            | flags(marks & np.uint8(Mark.UNDETERMINED) > 0, Status.UNDETERMINED)
            | flags(marks & np.uint8(Mark.LEANING) > 0, Status.LEANING)
        )
        maps |= {
            "evecs": solution.points.frames.mT,
            "baselines": solution.baselines,
            "noise_floor": batch.noise_floor.copy(),
            "rmse": solution.rmse,
            "log_likelihood": solution.log_likelihood,
            "n_samples": solution.n_samples.astype(np.int32),
        }
        return finished_maps(maps, status, np.isnan(solution.sigma), batch)

    def _parameter_maps(
        self, batch: Batch, solution: Solution, rivals: Rivals
    ) -> tuple[dict, NDArray]:
        """Values, errors, intervals and marks by name, and all the marks of each voxel combined."""
        spread, n_samples, sigma_free = solution.spread, solution.n_samples, self.layout.sigma_free
        freedom = np.maximum(n_samples - self.n_fitted + spread.extra_freedom, 1)
        excess = np.maximum(solution.chi_square, 0) / freedom
        if sigma_free:
            # The likeliest σ is too small, as the fit has absorbed part of the noise.
            inflation = n_samples / freedom
        else:
            # Residuals that the given σ cannot explain would make the errors look too small.
            inflation = np.where(excess > 1 + 4 * np.sqrt(2 / freedom), excess, 1)
        t = quantile(n_samples - self.n_fitted, sigma_free)
        estimates = self._tissue_estimates(batch, solution, rivals, inflation, t)
        estimates["s0"] = _s0_estimate(batch, solution, inflation)
        sigma_error = solution.sigma / np.sqrt(2 * freedom) * sigma_free
        estimates["sigma"] = _Estimate(solution.sigma, sigma_error, np.zeros(len(t), np.uint8))

        axes, combined = self.space.structure.axes, np.zeros(len(t), np.uint8)
        cone = cones(spread.rotations, inflation, axes if self.axes_are_unique else ())
        maps = {"cone": cone, "misfit": np.sqrt(excess)}
        for axis in axes:
            combined |= flags(np.isinf(cone[:, axis]), Mark.UNDETERMINED)
        for name, (value, stderr, marks, down, up) in estimates.items():
            maps |= {name: value, f"{name}_marks": marks, f"{name}_stderr": stderr}
            if marks.any():
                combined |= marks
                # 0 or infinity, without the branches that a mask would take.
                unbounded = 1 / (marks & np.uint8(Mark.UNDETERMINED) == 0) - 1
                maps[f"{name}_stderr"] = np.fmax(stderr, unbounded)
                if down is not None and up is not None:
                    down, up = np.fmax(down, unbounded), np.fmax(up, unbounded)
            if down is not None and up is not None:
                maps |= {f"{name}_lower": value - down, f"{name}_upper": value + up}
        return maps, combined

    def _tissue_estimates(
        self, batch: Batch, solution: Solution, rivals: Rivals, inflation: NDArray, t: NDArray
    ) -> dict[str, _Estimate]:
        """Of the slots' parameters, and of the quantities derived from them."""
        space, covariance = self.space, solution.spread.slots
        varying, stderr = np.flatnonzero(space.varies).tolist(), np.zeros(solution.values.T.shape)
        for slot in varying:
            stderr[slot] = np.sqrt(abs(covariance[:, slot, slot]) * inflation)
        marks, reach = mark_slots(space, batch, solution, stderr.T).T, stderr * t
        reaches, widening = slot_reaches(
            space,
            self.layout,
            batch,
            solution,
            reach=reach,
            rise=t**2 * inflation / 2,
            rivals=rivals,
            wanted=(marks & np.uint8(Mark.UNDETERMINED) == 0) & self.follows_profiles,
        )
        mark_wide_intervals(space, batch, solution, marks, reaches, widening)

        estimates = {}
        for name, slot in space.slot_of.items():
            unit = 1 / space.scale[slot]
            ends = reaches[slot] * unit if space.varies[slot] else ()
            error = stderr[slot] * widening[slot] * unit
            estimates[name] = _Estimate(solution.values[:, slot] * unit, error, marks[slot], *ends)
        derived = derived_quantities(space, solution.values, covariance, marks.T, widening.T)
        for name, quantity in space.derived.items():
            value, error, inherited = derived[name]
            estimates[name] = _Estimate(value, error * np.sqrt(inflation), inherited)
            if quantity.kind in INVERSE_KINDS:
                ratio = np.exp(t * estimates[name].stderr / np.maximum(value, 1e-300))
                down = np.maximum(value - value / ratio, np.minimum(t * error, value))
                estimates[name] = estimates[name]._replace(down=down, up=value * (ratio - 1))
        return estimates


def finished_maps(
    maps: dict[str, NDArray], status: NDArray, is_unusable: NDArray, batch: Batch
) -> dict[str, NDArray]:
    """Blank the unusable voxels in place, and add the status and the data's checksum."""
    unusable = np.flatnonzero(is_unusable)
    for values in maps.values() if len(unusable) else ():
        values[unusable] = np.nan if values.dtype.kind == "f" else 0
    status[unusable] = Status.UNUSABLE
    return maps | {"status": status, "checksum": checksums(batch.data)}


def _s0_estimate(batch: Batch, solution: Solution, inflation: NDArray) -> _Estimate:
    s0, is_free = solution.baselines[:, 0].copy(), batch.lowest_s0 < batch.highest_s0
    marks = flags(s0 <= batch.lowest_s0 * (1 + 1e-12), Mark.AT_LOWER_BOUND | Mark.UNDETERMINED)
    marks |= flags(s0 >= batch.highest_s0 * (1 - 1e-12), Mark.AT_UPPER_BOUND | Mark.UNDETERMINED)
    stderr = s0 * np.sqrt(abs(solution.spread.first_baseline * inflation))
    return _Estimate(s0, stderr * is_free, marks * is_free)


def map_names(space: ParameterSpace) -> list[str]:
    """The keys of `Estimator.maps`."""
    varying = [name for name, slot in space.slot_of.items() if space.varies[slot]]
    varying += [name for name, q in space.derived.items() if q.kind in INVERSE_KINDS]
    return [
        *(name + suffix for name in varying for suffix in ("_lower", "_upper")),
        *(name + suffix for name in space.quantity_names for suffix in ("", "_stderr", "_marks")),
        *("evecs", "cone", "baselines", "noise_floor", "rmse", "misfit", "log_likelihood"),
        *("n_samples", "status", "checksum"),
    ]


def checksums(data: NDArray) -> NDArray[np.int32]:
    """A fingerprint of each row of float64 samples, to tell whether two fits saw the same data."""
    bits = data.view(np.uint64)
    multipliers = np.arange(1, 2 * data.shape[1], 2, dtype=np.uint64) * np.uint64(
        0x9E3779B97F4A7C15
    )
    mixed = bits >> 32
    mixed ^= bits
    return (np.einsum("ij,j->i", mixed, multipliers) >> 33).astype(np.int32)
