"""Fit a sample of voxels under its model's rivals."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dipy_cmm.inference.assumptions import evidence
from dipy_cmm.inference.assumptions.rivals import Assumption, Fault, Rival, relaxed
from dipy_cmm.inference.assumptions.thinning import quick_estimator
from dipy_cmm.inference.attention.sample import Sample
from dipy_cmm.models.fit import CompartmentFit
from dipy_cmm.models.model import CompartmentModel
from dipy_cmm.models.residuals import expectation
from dipy_cmm.models.voxels import Voxels

_PILOT_SHARE, _NEARLY_ALL = 0.22, 0.7
# A region's pilot has at least so many measurements, within this range of voxels.
_PILOT_VALUES, _PILOT_VOXELS = 5000, (4, 10)
_MOST_ROUNDS = 3
_LEAST_PREDICTED_GAIN = 0.15  # of G in each voxel, for a step of a fault's amplitudes


class Entry(NamedTuple):
    """The sample, fitted with some assumptions relaxed. It may hold only the pilot voxels.

    `data` is what was fitted, and `amplitudes` are those of the rivals' faults, in their order.
    """

    rivals: tuple[Rival, ...]
    fit: CompartmentFit
    data: NDArray
    amplitudes: NDArray = np.zeros(0)
    is_whole: bool = True

    @property
    def assumptions(self) -> list[Assumption]:
        return [rival.assumption for rival in self.rivals]

    @property
    def cost(self) -> int:
        """Its number of parameters in each voxel. Moving the bounds counts as one."""
        return self.fit.n_parameters + (Assumption.BOUNDS in self.assumptions)

    @property
    def shared_cost(self) -> float:
        """Each voxel's share of the parameters that all have in common."""
        return len(self.amplitudes) / len(self.data)


def without_faults(
    model: CompartmentModel, data: NDArray, rivals: tuple[Rival, ...], amplitudes: NDArray
) -> tuple[CompartmentModel, NDArray]:
    """The model and the data, with those of the rivals' faults undone."""
    for fault, own in _by_fault(rivals, amplitudes).items():
        if own.any():
            model, data = fault.undo(model, data, own)
    return model, data


def _faults(rivals: tuple[Rival, ...]) -> list[Fault]:
    return [rival.fault for rival in rivals if rival.fault]


def _by_fault(rivals: tuple[Rival, ...], amplitudes: NDArray) -> dict[Fault, NDArray]:
    faults = _faults(rivals)
    ends = np.cumsum([fault.n_amplitudes for fault in faults], dtype=int)
    return dict(zip(faults, np.split(amplitudes, ends)[:-1], strict=True))


class Trials:
    """Makes the entries of a contest.

    Parameters
    ----------
    sample : Sample
        Of shape (voxels, 1). Its fit has no prior.
    labels : (voxels,) ndarray
        Each voxel's region.
    n_jobs : int

    Attributes
    ----------
    pilot : (voxels,) ndarray of bool
        A part of each region, on which slow rivals are tried first.
    """

    def __init__(self, sample: Sample, labels: NDArray, n_jobs: int) -> None:
        self.plain, self._n_jobs = Entry((), *sample), n_jobs
        self.pilot = np.zeros(len(labels), dtype=bool)
        fewest = int(np.clip(_PILOT_VALUES // sample.data.shape[-1], *_PILOT_VOXELS))
        for label in np.unique(labels):
            rows = np.flatnonzero(labels == label)
            count = min(max(round(_PILOT_SHARE * len(rows)), fewest), len(rows))
            self.pilot[rows[np.linspace(0, len(rows) - 1, count).astype(int)]] = True
        if self.pilot.mean() > _NEARLY_ALL:
            self.pilot[:] = True
        self._slopes: dict[Fault, NDArray] = {}
        self._amplitudes_alone: dict[Fault, NDArray] = {}
        self._simulations: dict[tuple[Rival, ...], Sample] = {}

    def entry(
        self, rivals: tuple[Rival, ...], rows: NDArray | None = None, start: Entry | None = None
    ) -> Entry | None:
        """Fit the sample, or some rows. `start` gives faults a first amplitude.

        None if a rival does not apply, or if the scan shows nothing of its fault.
        """
        if (model := relaxed(self.plain.fit.model, rivals)) is None:
            return None
        amplitudes = (
            self._fault_amplitudes(model, rivals, start) if _faults(rivals) else np.zeros(0)
        )
        if not all(own.any() for own in _by_fault(rivals, amplitudes).values()):
            return None
        model, data = without_faults(model, self.plain.data, rivals, amplitudes)
        return Entry(rivals, self.fit(model, data, rows), data, amplitudes, rows is None)

    def null_gain(self, reference: Entry, entry: Entry) -> float:
        """What the entry gains on average, in data that is simulated from the reference."""

        def refitted(own: Entry, signal: NDArray) -> CompartmentFit:
            return self.fit(evidence.to_simulate(own.fit, own.data).fit.model, signal, None)

        if reference.rivals not in self._simulations:
            signal = evidence.simulated(reference.fit, reference.data)
            self._simulations[reference.rivals] = Sample(refitted(reference, signal), signal)
        fit, signal = self._simulations[reference.rivals]
        rival = refitted(entry, signal)
        return float(evidence.gains(fit, rival, np.zeros(len(signal), np.intp)).mean())

    def fit(self, model: CompartmentModel, data: NDArray, rows: NDArray | None) -> CompartmentFit:
        """Fit some or all of `data` for its optimum alone."""
        mask = None if rows is None else rows[:, None]
        voxels = Voxels(data, mask, len(model.gtab), model.options, model.space)
        estimator = quick_estimator(model)
        return CompartmentFit(model, voxels.gather(estimator.maps, n_jobs=self._n_jobs))

    def _fault_amplitudes(
        self, model: CompartmentModel, rivals: tuple[Rival, ...], start: Entry | None
    ) -> NDArray:
        """Gauss-Newton on the pilot's residuals, with every voxel fitted anew at each step."""
        faults = _faults(rivals)
        known = _by_fault(start.rivals, start.amplitudes) if start else {}
        first = self._amplitudes_alone | known
        amplitudes = np.concatenate(
            [first.get(fault, np.zeros(fault.n_amplitudes)) for fault in faults]
        )
        slopes = np.hstack([self._slopes_of(fault) for fault in faults])
        # Leaky walls are slow, and keep the amplitudes that a quicker model found.
        rounds = (
            int(len(known) < len(faults)) if model.options.extensions.exchange else _MOST_ROUNDS
        )
        for _ in range(rounds):
            residuals = self._residuals(*without_faults(model, self.plain.data, rivals, amplitudes))
            step = -np.linalg.lstsq(slopes, residuals, rcond=1e-3)[0]
            gain = np.sum((slopes @ step) ** 2) / np.mean(residuals**2).clip(1e-30) - len(step)
            if not gain > _LEAST_PREDICTED_GAIN * self.pilot.sum():
                break
            amplitudes = amplitudes + step
        if len(rivals) == 1:
            self._amplitudes_alone[faults[0]] = amplitudes
        return amplitudes

    def _slopes_of(self, fault: Fault) -> NDArray:
        """How each amplitude changes the residuals, once the tissue has adapted to it."""
        if fault not in self._slopes:
            model, data = self.plain.fit.model, self.plain.data
            before = self._residuals(model, data)
            steps = fault.step * np.eye(fault.n_amplitudes)
            after = np.array([self._residuals(*fault.undo(model, data, step)) for step in steps])
            self._slopes[fault] = (after - before).T / fault.step
        return self._slopes[fault]

    def _residuals(self, model: CompartmentModel, data: NDArray) -> NDArray:
        """Those of a fit to the pilot, over the noise that the plain fit has there."""
        plain = self.plain.fit
        is_plain = model is plain.model and data is self.plain.data
        fit = plain if is_plain else self.fit(model, data, self.pilot)
        rows = np.flatnonzero(self.pilot)
        expected = expectation(fit.at(rows), data[rows, 0])
        noise = (plain.sigma * np.maximum(plain.misfit, 1))[rows]
        noise = noise / model.options.precision(model.gtab)
        return np.nan_to_num((expected.data - expected.mean) / noise, posinf=0, neginf=0).ravel()
