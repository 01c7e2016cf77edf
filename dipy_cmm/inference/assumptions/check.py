"""Test a fit's assumptions, and mark the values that depend on one that fails."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dipy_cmm._support.errors import InputError
from dipy_cmm.inference.artefacts.marks import Artefact
from dipy_cmm.inference.assumptions import evidence
from dipy_cmm.inference.assumptions.contest import Contest, Outcome
from dipy_cmm.inference.assumptions.judge import FIRST_MARGIN
from dipy_cmm.inference.assumptions.regions import Regions, draw_regions
from dipy_cmm.inference.assumptions.rivals import Assumption, Bounds, bounds_for_leaks, relaxed
from dipy_cmm.inference.assumptions.smoothing import find_smoothing
from dipy_cmm.inference.assumptions.thinning import is_long
from dipy_cmm.inference.assumptions.trials import Entry, Trials, without_faults
from dipy_cmm.inference.attention.residuals import shell_score
from dipy_cmm.inference.attention.sample import Sample, above_noise, shell_groups, voxels_at
from dipy_cmm.models.estimator import Status
from dipy_cmm.models.fit import CompartmentFit
from dipy_cmm.models.maps import Region, VoxelMaps
from dipy_cmm.models.model import CompartmentModel
from dipy_cmm.models.uncertainty import Mark
from dipy_cmm.models.voxels import checked_data, checked_mask

# The key of ``fit.settings`` under which a checked fit keeps `AssumptionCheck.record`.
SETTING = "assumptions"


@dataclass(frozen=True)
class AssumptionCheck:
    """What `check_assumptions` found.

    Attributes
    ----------
    failed : tuple of Assumption
        Those that the best rival relaxes. Empty if all hold, or if no fraction or radius moves.
        Unless ``record["preferred"]``, the data merely cannot rule that rival out.
    tested : tuple of Assumption
        Those that the model makes, and that the acquisition can test.
    extended : CompartmentModel or None
        The best rival, to be fitted to the same data. None if nothing failed, or if the cause is
        smoothing or undeclared oscillations.
    dependent : VoxelMaps or None
        For each quantity that moves, where it does.
    record : dict
        The evidence as plain values: see the manual's page on assumptions.
    disputed : VoxelMaps or None
        Like `dependent`, for the values of `extended` that an equally good rival would move.
    shifts : dict of str to float
        How far the best rival moves each quantity, in the median voxel where anything moves.
    """

    failed: tuple[Assumption, ...] = ()
    tested: tuple[Assumption, ...] = ()
    extended: CompartmentModel | None = None
    dependent: VoxelMaps | None = None
    record: dict[str, Any] = field(default_factory=dict)
    disputed: VoxelMaps | None = None
    shifts: dict[str, float] = field(default_factory=dict)

    def mark(self, fit: CompartmentFit) -> None:
        """Set `Mark.MODEL_DEPENDENT` and `Status.MODEL_DEPENDENT`, and keep `record` in a fit.

        Parameters
        ----------
        fit : CompartmentFit
            Of the same model and scan, such as one with a prior. It is changed in place, and loses
            the marks of any earlier check.
        """
        _mark(fit, self.dependent, self.shifts if fit.settings.get("prior") else {})
        fit.settings[SETTING] = self.record

    def mark_extended(self, fit: CompartmentFit) -> None:
        """Mark the values that depend on a choice between rivals which the data cannot make.

        Parameters
        ----------
        fit : CompartmentFit
            Of `extended`, to the same scan. It is changed in place.
        """
        _mark(fit, self.disputed, {})


def _mark(fit: CompartmentFit, dependent: VoxelMaps | None, shifts: dict[str, float]) -> None:
    if dependent is not None and fit.shape != dependent.region.shape:
        raise InputError(
            f"The fit has shape {fit.shape}, but the scan's is {dependent.region.shape}."
        )
    rows, fitted, changes = fit.maps.rows, fit.flattened().fitted, {}
    anywhere = np.zeros(len(fitted), dtype=bool)
    had_marks = (rows["status"] & Status.MODEL_DEPENDENT).any()
    affected = np.zeros(len(fitted), dtype=bool)
    if shifts and dependent is not None:
        for name in dependent.rows:
            affected |= fit.maps.region.take(dependent[name]) & fitted
    for name in fit.quantities:
        where = np.zeros(len(fitted), dtype=bool)
        if dependent is not None and name in dependent:
            where = fit.maps.region.take(dependent[name]) & fitted
        if name in shifts:
            # A prior narrows the errors, so a shift that the plain fit's hide can matter.
            value, error = rows[name], rows[f"{name}_stderr"]
            least = evidence.least_move(fit.quantities[name], value, error)
            where = where | affected & (error > 0) & (abs(shifts[name]) > least)
        if had_marks or where.any():
            marks = f"{name}_marks"
            changes[marks] = _flagged(rows[marks], where, Mark.MODEL_DEPENDENT)
            anywhere |= where
    changes["status"] = _flagged(rows["status"], anywhere, Status.MODEL_DEPENDENT)
    fit.maps = fit.maps.with_rows(changes)


def _flagged(flags: NDArray, where: NDArray, flag: int) -> NDArray:
    return flags & ~np.uint8(flag) | where * np.uint8(flag)


def check_assumptions(
    fit: CompartmentFit,
    data: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    mark: bool = True,
    n_jobs: int = -1,
    progress: bool = True,
) -> AssumptionCheck:
    """Ask whether the data prefers a model that assumes less, and mark the values that would move.

    The rivals have leaky walls, separate T2s, a spread of sizes, a freer space around the cells,
    or exact walls. Others blame the scan: oscillating gradients in place of long pulses, cross
    terms with the imaging gradients, or smoothing. They are fitted to a few hundred voxels, drawn
    from each kind of tissue in the image. A model without cells is not tested.

    Parameters
    ----------
    fit : CompartmentFit
    data : (..., N) array_like
        What was fitted.
    mask : (...) array_like, optional
        Judge and mark only these voxels.
    mark : bool
        Whether to change `fit`: its values gain `Mark.MODEL_DEPENDENT`, and `findings` then names
        the cause.
    n_jobs : int
        Number of threads; -1 is every available core.
    progress : bool
        Whether a long check shows its progress.

    Returns
    -------
    AssumptionCheck

    Examples
    --------
    >>> import dipy_cmm as cmm
    >>> model = cmm.CylinderPancakeModel(cmm.heart_protocol())
    >>> tissue = dict(ic_fraction=0.6, ic_radius=7, ic_diffusivity=1e-3, ic_r2_difference=20)
    >>> tissue |= dict(ec_diffusivity=2.4e-3, ec_diffusivity3=1e-3)
    >>> data = model.with_options(relaxation="separate").predict(tissue)
    >>> check = check_assumptions(model.fit(data), data)
    >>> [assumption.name for assumption in check.failed]
    ['SHARED_T2']
    >>> print(check.extended.fit(data).ic_fraction.round(2))
    0.6
    """
    data = checked_data(data, len(fit.model.gtab), fit.shape)
    chosen = above_noise(fit, None if mask is None else checked_mask(mask, fit.shape))
    # What spoils these is already known, and would pass for a property of the tissue.
    chosen = chosen & (fit.maps["status"] & Status.ARTEFACT == 0)
    check = AssumptionCheck()
    if any(c.restricted for c in fit.model.compartments.values()) and np.any(chosen):
        bounds = bounds_for_leaks(fit)
        # Leaky walls are then slow, but each voxel has much to say.
        few = bool(bounds) and is_long(fit.model)
        regions = draw_regions(fit, data, Region.of_mask(chosen), progress, few=few)
        check = _judge(fit, data, regions, bounds, n_jobs, progress)
    if mark:
        check.mark(fit)
    return check


def _judge(
    fit: CompartmentFit,
    data: NDArray,
    regions: Regions,
    leak_bounds: Bounds,
    n_jobs: int,
    progress: bool,
) -> AssumptionCheck:
    drawn = regions.voxels.flat_index[regions.drawn]
    part, signals = voxels_at(fit, data, drawn[:, None])
    signals[part.left_out] = np.nan
    model = _with_fitted_baselines(part.model)
    if model.options.noise_floor is None and not np.any(signals <= 0):
        # Least squares leaves the floor of magnitudes to be explained by the tissue.
        model = model.with_options(noise="rician")
    plain = model.fit(signals, n_jobs=n_jobs, progress=False)
    trials = Trials(Sample(plain, signals), regions.labels[regions.drawn], n_jobs)
    smoothing = find_smoothing(fit, data, drawn)
    contest = Contest(trials, regions, smoothing, leak_bounds, progress)
    outcome = contest.outcome(spoiled=_is_spoiled(fit))
    tested = [each for each in contest.tested if each is not Assumption.BOUNDS]
    record: dict[str, Any] = {"tested": [each.value for each in tested], "failed": []}
    if not (failed := outcome.best.assumptions):
        return AssumptionCheck(tested=tuple(tested), record=record)
    moves, disputed = (
        {name: where[regions.labels] for name, where in each.items() if where.any()}
        for each in (outcome.moves, outcome.disputed)
    )
    affected = np.any(list(moves.values()), axis=0)
    record |= _evidence(contest, outcome, affected[regions.drawn])
    record |= {"moved": list(moves), "voxels": int(affected.sum()), "judged": len(affected)}
    return AssumptionCheck(
        failed=tuple(failed),
        tested=tuple(tested),
        extended=_extended(fit.model, contest, outcome),
        dependent=VoxelMaps(regions.voxels, moves),
        record=record,
        disputed=VoxelMaps(regions.voxels, disputed),
        shifts=evidence.median_shifts(plain, outcome.best.fit, affected[regions.drawn]),
    )


def _extended(
    model: CompartmentModel, contest: Contest, outcome: Outcome
) -> CompartmentModel | None:
    """The best rival for the whole image, unless only the user can put the cause right."""
    best, model = outcome.best, _with_fitted_baselines(model)
    if Assumption.PULSES in best.assumptions or best.assumptions == [Assumption.UNMIXED_VOXELS]:
        return None
    if model.options.extensions.exchange and Assumption.ONE_SIZE in best.assumptions:
        return None  # no model has both
    if not outcome.preferred:
        # That entry may hold the rate of exchange at a common value.
        best = next(e for e in contest.singles if e.assumptions == best.assumptions)
    if (extended := relaxed(model, best.rivals)) is None:
        return None
    return without_faults(extended, best.data, best.rivals, best.amplitudes)[0]


def _is_spoiled(fit: CompartmentFit) -> bool:
    """Whether artefacts were found that also touch the voxels that they do not mark."""
    found = fit.maps.rows.get("artefacts", np.zeros(1, np.uint8))
    return bool(np.any(found & (Artefact.MOTION | Artefact.RINGING)))


def _with_fitted_baselines(model: CompartmentModel) -> CompartmentModel:
    """A rival would take the noise of measured baselines for a feature of the tissue."""
    return model.with_options(baseline="per_te") if model.options.baseline == "b0" else model


def _evidence(contest: Contest, outcome: Outcome, rows: NDArray[np.bool_]) -> dict[str, Any]:
    """The fits of the sampled voxels in which something moves, as plain values."""
    plain, best = contest.plain, outcome.best
    shown = evidence.decisive_names(plain.fit)

    def summary(entry: Entry) -> dict[str, Any]:
        fitted = entry.fit.fitted.ravel()
        medians = {name: np.nanmedian(entry.fit.maps[name][rows]) for name in shown}
        return {
            "relaxes": [each.value for each in entry.assumptions],
            "gain": float(evidence.raw_gains(plain.fit, entry.fit)[rows & fitted].mean()),
            "medians": {
                name: float(value) for name, value in medians.items() if np.isfinite(value)
            },
        }

    others = [*outcome.ties, *filter(None, [outcome.faint])]
    entries = {tuple(e.assumptions): e for e in contest.judge.ranked(contest.singles, rows)[::-1]}
    entries |= {tuple(entry.assumptions): entry for entry in others}
    entries.pop(tuple(best.assumptions), None)
    entries.pop((Assumption.BOUNDS,), None)
    before, *after = (shell_score(entry.fit, entry.data) for entry in (plain, best, *others))
    # Many voxels would show a misfit that is too faint to count against any rival.
    faint = 1 + FIRST_MARGIN * len(rows) / (shell_groups(plain.fit.model.gtab).max() + 1)
    gtab = best.fit.model.gtab
    trains = gtab.filled("cycles") != plain.fit.model.gtab.filled("cycles")
    return {
        "failed": [each.value for each in best.assumptions],
        "preferred": outcome.preferred,
        "ties": [
            [each.value for each in own]
            for own in (*(entry.assumptions for entry in outcome.ties), *outcome.untried)
        ],
        "faint": [each.value for each in outcome.faint.assumptions] if outcome.faint else [],
        "sampled": int(rows.sum()),
        "fits": [
            summary(entry) for entry in (plain, best, *contest.judge.ranked(entries.values(), rows))
        ],
        "explains_misfit": bool(min(after) <= max(before / 4, 2, faint)),
        "oscillating": np.flatnonzero(trains).tolist(),
    }
