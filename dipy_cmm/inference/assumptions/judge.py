"""Decide which entries of a contest beat which, and in what regions."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from dipy_cmm.inference.assumptions import evidence
from dipy_cmm.inference.assumptions.regions import Regions
from dipy_cmm.inference.assumptions.rivals import Assumption, Rival
from dipy_cmm.inference.assumptions.thinning import is_long
from dipy_cmm.inference.assumptions.trials import Entry, Trials

# The mean gain above the null's that counts. Each rival is itself only near the truth, and a second
# one can make up for that, so it needs more.
FIRST_MARGIN, _LATER_MARGIN = 0.4, 1.5
# Leaks and separate T2 look alike, and real leaks follow our model of them less closely. T2 must
# win by this much a voxel to be named alone.
_LEAK_ALLOWANCE = 2.5
_PROCESSING_FAVOUR = 3.0  # how much less evidence it takes to blame processing itself
_SYNERGY = 2.0  # the most that a rival gains beside another, over what it gains alone


class Judge:
    """Compares entries by their likelihoods.

    Parameters
    ----------
    trials : Trials
    regions : Regions
        From which their sample was drawn.
    inflation : float
        As in `Smoothing`.
    """

    def __init__(self, trials: Trials, regions: Regions, inflation: float) -> None:
        self._trials, self.inflation = trials, inflation
        self.plain, self.labels = trials.plain, regions.labels[regions.drawn]
        self.shares = np.bincount(regions.labels) / len(regions.labels)

    def winners(self, reference: Entry, entries: list[Entry]) -> list[tuple[Entry, NDArray]]:
        """The entries that beat the reference, best first, each with the regions where it does."""
        found: dict[tuple[Rival, ...], tuple[Entry, NDArray]] = {}
        for entry in (entry for entry in entries if entry.is_whole):
            null = self._null(reference, entry)
            regions = self._failing(reference, entry, null)
            if null.added and regions.any():
                # The null is simulated only where its height could change the verdict.
                highest = null._replace(mean=evidence.highest_null(entry.fit, null.added))
                certain = self._failing(reference, entry, highest)
                if certain.any() and is_long(entry.fit.model):
                    regions = certain  # the few that are in doubt do not repay the time
                elif (certain != regions).any():
                    mean = max(null.mean, self._trials.null_gain(reference, entry))
                    regions = self._failing(reference, entry, null._replace(mean=mean))
            if reference.rivals and regions.any():
                # Where nothing fails, the reference may merely have had bad luck.
                regions = regions & self._failing(self.plain, entry, self._null(self.plain, entry))
            rows = regions[self.labels]
            if not rows.any():
                continue
            if exact := self._merely_exact(entry, entries, rows):
                found.setdefault(exact.rivals, (exact, regions))
                continue
            # With σ from a few residuals, either of two models of one size may gain much by chance.
            is_chancy = not null.added and entry.fit.model.options.sigma_free
            gains = evidence.gains(reference.fit, entry.fit, self.labels)
            if not is_chancy or evidence.is_steady(gains[rows]):
                found[entry.rivals] = entry, regions
        if not found:
            return []
        rows = np.any([regions for _, regions in found.values()], axis=0)[self.labels]
        return [found[e.rivals] for e in self.ranked((e for e, _ in found.values()), rows)]

    def stands_a_chance(self, reference: Entry, entry: Entry, others: list[Entry]) -> bool:
        """Whether the pilot leaves it possible that an entry beats the reference and the others."""
        pilot, null = self._trials.pilot, self._null(reference, entry)
        gains = self._gains(reference, entry, null)[pilot]
        is_first = not reference.rivals
        regions = evidence.doubtful_regions(gains, self.labels[pilot], null, lenient=is_first)
        rows = pilot & regions[self.labels]
        return bool(rows.any()) and not any(
            self.is_worse(entry, other, rows)
            for other in others
            if other.is_whole and Assumption.BOUNDS not in other.assumptions
        )

    def is_hopeless(self, reference: Entry, added: Entry, others: list[Entry]) -> bool:
        """Whether adding a rival cannot catch up with another entry, by what it gains alone."""
        whole = [self._scores(other) for other in others if other.is_whole]
        if not (whole and reference.is_whole and added.is_whole):
            return False
        alone = self._scores(added) - self._scores(self.plain)
        hope = self._scores(reference) + _SYNERGY * alone.clip(0) + _LATER_MARGIN * self.inflation
        return any(own.sum() > hope.sum() for own in whole)

    def ranked(self, entries: Iterable[Entry], rows: NDArray) -> list[Entry]:
        """The entries from best to worst, on some voxels of the sample."""
        return sorted(entries, key=lambda entry: -self.gain(entry, rows))

    def gain(self, entry: Entry, rows: NDArray) -> float:
        """What an entry gains over the plain fit in some voxels, on average, beyond its cost."""
        rows = rows & (self._trials.pilot | entry.is_whole)  # the pilot has a part of every region
        return float((self._scores(entry) - self._scores(self.plain))[rows].mean())

    def is_worse(self, entry: Entry, other: Entry, rows: NDArray[np.bool_]) -> bool:
        """Whether an entry clearly loses to another in some voxels."""
        rows = rows & (self._trials.pilot | (entry.is_whole and other.is_whole))
        differences = (self._scores(entry) - self._scores(other))[rows]
        excess = 1.0
        if not other.fit.model.options.sigma_free:
            excess = np.fmax(np.nanmedian(other.fit.misfit[rows]) ** 2, 1)
        own, others = {*entry.assumptions}, {*other.assumptions}
        if (own - others, others - own) == ({Assumption.SEALED_WALLS}, {Assumption.SHARED_T2}):
            differences = differences + _LEAK_ALLOWANCE * self.inflation
        return evidence.is_worse(differences, self.inflation * excess)

    def _scores(self, entry: Entry) -> NDArray:
        """Each voxel's G, less what the entry's freedom would gain from any data."""
        return evidence.raw_gains(self.plain.fit, entry.fit) - entry.cost - entry.shared_cost

    def _null(self, reference: Entry, entry: Entry) -> evidence.Null:
        added = max(entry.cost - reference.cost, 0)
        # A parameter that can move only one way gains half as much. A T2 can move both ways.
        is_two_sided = {*entry.assumptions} - {*reference.assumptions} == {Assumption.SHARED_T2}
        return evidence.Null(
            added / (2 - is_two_sided) + max(entry.shared_cost - reference.shared_cost, 0),
            added,
            _LATER_MARGIN if reference.rivals else FIRST_MARGIN,
        )

    def _gains(self, reference: Entry, entry: Entry, null: evidence.Null) -> NDArray:
        """As the raw scan would have them. Processing misshapes the signal below its noise."""
        gains = evidence.gains(reference.fit, entry.fit, self.labels)
        inflation = self.inflation
        if {*entry.assumptions} - {*reference.assumptions} == {Assumption.UNMIXED_VOXELS}:
            inflation = max(inflation / _PROCESSING_FAVOUR, 1)
        return null.mean + (gains - null.mean) / inflation

    def _failing(self, reference: Entry, entry: Entry, null: evidence.Null) -> NDArray[np.bool_]:
        gains = self._gains(reference, entry, null)
        return evidence.failing_regions(gains, self.labels, self.shares, null)

    def _merely_exact(self, entry: Entry, others: list[Entry], rows: NDArray) -> Entry | None:
        """Leaky walls are exact too. This is the entry with sealed ones, if it does as well."""
        if Assumption.SEALED_WALLS not in entry.assumptions:
            return None
        swap = {Assumption.SEALED_WALLS: Assumption.GAUSSIAN_PHASE}
        sealed = {swap.get(each, each) for each in entry.assumptions}
        twins = (e for e in others if e is not entry and e.is_whole and {*e.assumptions} == sealed)
        return next((twin for twin in twins if not self.is_worse(twin, entry, rows)), None)
