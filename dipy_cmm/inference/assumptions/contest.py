"""Let the rivals of a model compete on a sample of voxels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import combinations, product

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.progress import with_progress
from dipy_cmm.inference.assumptions import evidence, leaky_sizes, undecided
from dipy_cmm.inference.assumptions.evidence import Moves
from dipy_cmm.inference.assumptions.judge import Judge
from dipy_cmm.inference.assumptions.regions import Regions
from dipy_cmm.inference.assumptions.rivals import Assumption, Bounds, Rival, relaxed, rivals_of
from dipy_cmm.inference.assumptions.scan_faults import scan_rivals
from dipy_cmm.inference.assumptions.smoothing import Smoothing
from dipy_cmm.inference.assumptions.trials import Entry, Trials

_MOST_RELAXED = 3
# Leaky walls with one well-mixed pool outside may leave this share of what they explain.
_FAINT = 0.15
_STRONG = 0.2  # of the best rival's gain
_SMOOTHED, _BORDERS = 2.0, 0.25  # an inflation, and a share of the tissue
_LOOKALIKE = 0.75  # a rival that gains this share of what another does may be its true cause

# A leaky wall is exact already. With a spread of sizes, exact walls are slow to fit, and move the
# values by far less than their errors.
_NEEDLESS = (
    {Assumption.GAUSSIAN_PHASE, Assumption.SEALED_WALLS},
    {Assumption.GAUSSIAN_PHASE, Assumption.ONE_SIZE},
)


@dataclass
class Outcome:
    """The best entry, those that did as well, and the regions in which each value moves.

    Attributes
    ----------
    preferred : bool
        False if the data merely cannot rule the best entry out.
    untried : list of list of Assumption
        Rivals that might do as well, but that cannot be fitted.
    faint : Entry or None
        An addition that gains, but no more than the approximations of leaky walls could leave.
    blamed_share : float
        The share of the voxels in which the tissue, and not the scan, departs from the model.
    disputed : dict
        The moves from the best entry to all those others.
    """

    best: Entry
    ties: list[Entry] = field(default_factory=list)
    moves: Moves = field(default_factory=dict)
    preferred: bool = True
    untried: list[list[Assumption]] = field(default_factory=list)
    faint: Entry | None = None
    blamed_share: float = 0.0
    disputed: Moves = field(default_factory=dict)

    @property
    def regions(self) -> NDArray[np.bool_]:
        """Those in which any value moves."""
        return np.asarray(np.any(list(self.moves.values()), axis=0))


class Contest:
    """Fits a sample with one assumption relaxed at a time, and then with the next that helps.

    Parameters
    ----------
    trials : Trials
    regions : Regions
        From which their sample was drawn.
    smoothing : Smoothing
    leak_bounds : dict
        Those that the rival with leaky walls has in place of the model's.
    progress : bool
    """

    def __init__(
        self,
        trials: Trials,
        regions: Regions,
        smoothing: Smoothing,
        leak_bounds: Bounds,
        progress: bool,
    ) -> None:
        self._trials, self._progress = trials, progress
        self.judge = Judge(trials, regions, smoothing.inflation)
        self.plain, self.labels = trials.plain, self.judge.labels
        self._made: dict[frozenset[Rival], Entry | None] = {}
        faults = list(scan_rivals(self.plain.fit.model.gtab, smoothing))
        rivals = [*rivals_of(self.plain.fit, leak_bounds), *faults]
        self.singles = self._entries(self.plain, [(rival,) for rival in rivals])
        tested = [entry.rivals[0] for entry in self.singles] + faults
        if self.plain.fit.model.options.extensions.exchange:
            tested.append(leaky_sizes.RIVAL)
        self.tested = [each for each in Assumption if any(r.assumption is each for r in tested)]

    def outcome(self, *, spoiled: bool) -> Outcome:
        """What the data prefers. Nothing moves if the assumptions hold, or if they don't matter.

        In a scan that is `spoiled` by motion or ringing, rivals gain by following the artefact up
        in some voxels and down in others. Only a change that goes one way counts there.
        """
        outcome, entries = Outcome(self.plain), self.singles
        winners = self.judge.winners(self.plain, entries)
        if self._only_bounds_fail(winners):
            return self._leaks_instead(*winners[0])
        winners = [each for each in winners if Assumption.BOUNDS not in each[0].assumptions]
        # One rival can pass for two others, so pairs without the first winner compete too.
        first = _one_each(entry for entry, _ in winners)
        pairs = list(combinations(self._strong(winners), 2))
        while winners and self._advance(outcome, *winners[0], entries):
            if len(outcome.best.rivals) == _MOST_RELAXED:
                break
            chosen = outcome.best.rivals
            further = self._additions(outcome.best) + [p for p in pairs if not {*chosen} <= {*p}]
            entries, pairs = self._entries(outcome.best, further), []
            winners = self.judge.winners(outcome.best, entries)
        if len(outcome.best.rivals) > 1:
            self._try_lookalikes(outcome, first)
        matters = self._matters(outcome.moves)
        if matters and self._may_be_a_border(outcome):
            outcome.untried.append([Assumption.UNMIXED_VOXELS])
        if matters and spoiled:
            affected = outcome.regions[self.labels]
            matters = evidence.moves_one_way(self.plain.fit, outcome.best.fit, affected)
        if matters and Assumption.SEALED_WALLS in outcome.best.assumptions:
            self._add_open_regions(outcome)
            self._dispute_sizes(outcome)
        return outcome if matters else self._undecided()

    def _dispute_sizes(self, outcome: Outcome) -> None:
        """Leaky walls may stand in part for a spread of sizes."""
        best, pilot = outcome.best, self._trials.pilot
        entry, regions = undecided.open_spread(self._trials, best, self.labels, pilot)
        moves = evidence.moved_values(best.fit, entry.fit, self.labels, among=regions)
        outcome.disputed = _united([outcome.disputed, moves])

    def _add_open_regions(self, outcome: Outcome) -> None:
        """Where some cells leak, mark the other regions too if they cannot rule it out."""
        rest = ~outcome.regions
        leaky = self._single(Assumption.SEALED_WALLS)
        if leaky and (found := undecided.open_exchange(self._trials, leaky, self.labels, rest)):
            outcome.moves = _united([outcome.moves, self._allowed(*found).moves])

    def _may_be_a_border(self, outcome: Outcome) -> bool:
        """Whether a smoothed image fails in so small a part that it may be where tissues meet."""
        return self.judge.inflation > _SMOOTHED and 0 < outcome.blamed_share < _BORDERS

    def _entries(
        self, reference: Entry, changes: Sequence[tuple[Rival, ...]], start: Entry | None = None
    ) -> list[Entry]:
        """Leaky walls are slow, so they go beyond the pilot only if they stand a chance."""
        changes = [c for c in changes if not any({r.assumption for r in c} >= x for x in _NEEDLESS)]
        changes.sort(key=self._is_slow)
        entries: list[Entry] = []
        pilot = None if self._trials.pilot.all() else self._trials.pilot
        for rivals in with_progress(changes, "Testing assumptions") if self._progress else changes:
            if (key := frozenset(rivals)) not in self._made:
                if self._is_hopeless(reference, rivals, entries):
                    continue
                rows = pilot if self._is_slow(rivals) else None
                entry = self._trials.entry(rivals, rows, start or reference)
                is_pilot = rows is not None
                if entry and is_pilot and self.judge.stands_a_chance(reference, entry, entries):
                    entry = self._trials.entry(rivals, None, entry)
                self._made[key] = entry
            entries += filter(None, [self._made[key]])
        return entries

    def _is_hopeless(
        self, reference: Entry, rivals: tuple[Rival, ...], others: list[Entry]
    ) -> bool:
        """Whether a slow addition to the reference is not even worth a pilot."""
        if not (reference.rivals and rivals[:-1] == reference.rivals and self._is_slow(rivals)):
            return False
        alone = self._made.get(frozenset(rivals[-1:]))
        return alone is not None and self.judge.is_hopeless(reference, alone, others)

    def _is_slow(self, rivals: tuple[Rival, ...]) -> bool:
        leaks = any(rival.assumption is Assumption.SEALED_WALLS for rival in rivals)
        return leaks or self.plain.fit.model.options.extensions.exchange

    def _strong(self, winners: list[tuple[Entry, NDArray]]) -> list[Rival]:
        """The rivals that gain enough alone to be half of a better pair."""
        gains = [self.judge.gain(entry, winners[0][1][self.labels]) for entry, _ in winners]
        strong = zip(winners, gains, strict=True)
        return _one_each(entry for (entry, _), gain in strong if gain >= _STRONG * gains[0])

    def _additions(self, entry: Entry) -> list[tuple[Rival, ...]]:
        done = {*entry.assumptions, Assumption.BOUNDS}
        ranked = _one_each(self.judge.ranked(self.singles, self.labels >= 0))
        return [(*entry.rivals, rival) for rival in ranked if rival.assumption not in done]

    def _only_bounds_fail(self, winners: list[tuple[Entry, NDArray]]) -> bool:
        """Whether wider bounds fit best, and leave no assumption to blame."""
        if not winners or (best := winners[0][0]).assumptions != [Assumption.BOUNDS]:
            return False
        return not any(
            self._matters(self._moves(best, entry, regions))
            for entry, regions in self.judge.winners(
                best, self._entries(best, self._additions(best))
            )
        )

    def _advance(
        self, outcome: Outcome, best: Entry, regions: NDArray, entries: list[Entry]
    ) -> bool:
        """Take the best of `entries`, unless it adds to an earlier one and changes nothing."""
        reference, rows = outcome.best, regions[self.labels]
        if reference.rivals:
            if not self._matters(moves := self._moves(reference, best, regions)):
                return False
            if self._is_faint(reference, best, rows):
                outcome.faint, outcome.disputed = best, _united([outcome.disputed, moves])
                outcome.moves = _united([outcome.moves, moves])
                return False
        if any(not rival.fault for rival in {*best.rivals} - {*reference.rivals}):
            outcome.blamed_share = max(outcome.blamed_share, float(self.judge.shares @ regions))
        self._take(outcome, best, regions, entries)
        return True

    def _is_faint(self, reference: Entry, entry: Entry, rows: NDArray) -> bool:
        is_addition = {*reference.rivals} < {*entry.rivals} and not len(entry.amplitudes)
        before, after = (self.judge.gain(each, rows) for each in (reference, entry))
        leaks = Assumption.SEALED_WALLS in reference.assumptions
        return leaks and is_addition and after - before < _FAINT * before

    def _take(self, outcome: Outcome, best: Entry, regions: NDArray, entries: list[Entry]) -> None:
        rows, ties = regions[self.labels], dict[frozenset[Assumption], Entry]()
        for entry in self.judge.ranked(entries, rows):
            is_other = {*entry.assumptions} not in ({*best.assumptions}, {Assumption.BOUNDS})
            is_other &= entry.is_whole and entry.cost <= best.cost
            if is_other and not self.judge.is_worse(entry, best, rows):
                ties.setdefault(frozenset(entry.assumptions), entry)
        moves = [self._moves(outcome.best, entry, regions) for entry in (best, *ties.values())]
        if Assumption.UNMIXED_VOXELS in best.assumptions:
            # Only the orientations were put right, but tissues are mixed just as much.
            moves.append(dict.fromkeys(evidence.decisive_names(self.plain.fit), regions))
        elif self._may_be_leaks(best, rows):
            moved = np.any([where for each in moves for where in each.values()], axis=0)
            moves.append(dict.fromkeys(evidence.decisive_names(self.plain.fit), regions & moved))
        outcome.moves = _united([outcome.moves, *moves])
        outcome.disputed = _united(self._moves(best, entry, regions) for entry in ties.values())
        outcome.best, outcome.ties = best, list(ties.values())

    def _may_be_leaks(self, best: Entry, rows: NDArray) -> bool:
        """Whether leaks and separate T2 both gain, as for leaks that follow another law than ours.

        Those move the fraction and the radius by amounts that neither rival shows.
        """
        pair = Assumption.SEALED_WALLS, Assumption.SHARED_T2
        if len(best.rivals) > 1 or best.assumptions[0] not in pair:
            return False
        least = _STRONG * self.judge.gain(best, rows)
        return all(e and self.judge.gain(e, rows) > least for e in map(self._single, pair))

    def _try_lookalikes(self, outcome: Outcome, winners: list[Rival]) -> None:
        """Swap each rival of the best entry for those that did nearly as well alone."""
        best, regions = outcome.best, outcome.regions
        if not (rows := regions[self.labels]).any():
            return
        alone = {entry.rivals[0]: entry for entry in self.singles}
        swaps, gain = [], self.judge.gain
        for own, other in product(best.rivals, winners):
            if own.fault or other.fault or other.assumption in best.assumptions:
                continue
            swap = tuple(other if rival is own else rival for rival in best.rivals)
            if relaxed(self.plain.fit.model, swap) is None:
                if not self.judge.is_worse(alone[other], alone[own], rows):
                    outcome.untried.append([rival.assumption for rival in swap])
            elif gain(alone[other], rows) > _LOOKALIKE * gain(alone[own], rows):
                swaps += [] if self._has_lost(swap, best.rivals, rows) else [swap]
        if found := [e for e in self._entries(self.plain, swaps, best) if e.is_whole]:
            entries = self.judge.ranked([best, *outcome.ties, *found], rows)
            self._take(outcome, entries[0], regions, entries)
        if outcome.untried:
            unknown = dict.fromkeys(evidence.decisive_names(outcome.best.fit), regions)
            outcome.disputed = _united([outcome.disputed, unknown])

    def _has_lost(self, swap: Sequence[Rival], best: Sequence[Rival], rows: NDArray) -> bool:
        """Whether a slow swap was clearly the worse before the faults of the scan were undone."""
        own, other = (self._made.get(frozenset(r for r in x if not r.fault)) for x in (swap, best))
        if own is None or other is None or not self._is_slow(own.rivals):
            return False
        return self.judge.gain(own, rows) < _LOOKALIKE * self.judge.gain(other, rows)

    def _moves(self, reference: Entry, entry: Entry, regions: NDArray | bool) -> Moves:
        moves = evidence.moved_values(reference.fit, entry.fit, self.labels, among=regions)
        return {n: where for n, where in moves.items() if n in self.plain.fit.quantities}

    def _matters(self, moves: Moves) -> bool:
        return evidence.matters(self.plain.fit, moves)

    def _single(self, assumption: Assumption) -> Entry | None:
        return next((entry for entry in self.singles if entry.assumptions == [assumption]), None)

    def _undecided(self) -> Outcome:
        """What real cells have, if it would move the values and the data allows it."""
        if self.plain.fit.model.options.extensions.exchange:
            return self._allowed(*undecided.open_spread(self._trials, self.plain, self.labels))
        leaky, exact = map(self._single, (Assumption.SEALED_WALLS, Assumption.GAUSSIAN_PHASE))
        found = undecided.open_exchange(self._trials, leaky, self.labels) if leaky else None
        if found and (outcome := self._allowed(*found)).moves:
            return outcome
        if exact and undecided.exact_walls_matter(self.plain, exact, self.labels):
            return self._allowed(exact, True)
        return Outcome(self.plain)

    def _leaks_instead(self, wider: Entry, regions: NDArray) -> Outcome:
        """Leaky cells pass for larger ones, so a wider bound must beat them to take the blame."""
        leaky = self._single(Assumption.SEALED_WALLS)
        if leaky is None or self.judge.is_worse(leaky, wider, regions[self.labels]):
            return Outcome(self.plain)
        whole = leaky if leaky.is_whole else self._trials.entry(leaky.rivals)
        return self._allowed(whole or leaky, regions)

    def _allowed(self, entry: Entry, regions: NDArray | bool) -> Outcome:
        moves = self._moves(self.plain, entry, regions)
        return Outcome(entry, [], moves, False) if self._matters(moves) else Outcome(self.plain)


def _united(moves: Iterable[Moves]) -> Moves:
    found: Moves = {}
    for name, where in (item for each in moves for item in each.items()):
        found[name] = found.get(name, False) | where
    return found


def _one_each(entries: Iterable[Entry]) -> list[Rival]:
    """Of entries with one rival, the first for each assumption."""
    found: dict[Assumption, Rival] = {}
    for entry in entries:
        found.setdefault(entry.rivals[0].assumption, entry.rivals[0])
    return list(found.values())
