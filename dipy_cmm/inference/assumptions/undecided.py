"""Assumptions that the data neither refutes nor confirms, and on which the values depend."""

import numpy as np
from numpy.typing import NDArray

from dipy_cmm.inference.assumptions import evidence
from dipy_cmm.inference.assumptions.leaky_sizes import with_common_spread
from dipy_cmm.inference.assumptions.rivals import Assumption, Rival
from dipy_cmm.inference.assumptions.trials import Entry, Trials
from dipy_cmm.inference.attention.sample import over_baseline
from dipy_cmm.models.extensions import EXCHANGE_RATE

# In 1/s. Water stays in most cells for 50 to 500 ms, and this is 100 ms.
_COMMON_EXCHANGE = 10.0
_RULED_OUT = -4.0  # a sum of G: the 95% limit of a likelihood ratio
# A region borrows evidence from those in which exchange would show at most this much more plainly.
_ALIKE = 4.0
_LEAST_OPEN_SHARE = 0.3
_FEWEST = 24
_IN_FAVOUR = 10.0  # a sum of G that hardly any of eight regions reaches by chance
# Of S0. The leaky model may miss even ideal, packed cells by this much, so it counts as noise.
_LEAKY_ERROR = 0.002


def exact_walls_matter(plain: Entry, exact: Entry, labels: NDArray) -> bool:
    """Exact walls need no evidence. They count unless the data prefers the approximation."""
    gains = evidence.gains(plain.fit, exact.fit, labels)
    moved = _moved_parts(plain, exact, labels, labels >= 0)
    return bool(moved.any()) and all(
        own.mean() >= -own.std() / np.sqrt(len(own)) for own in (gains, gains[moved])
    )


def open_exchange(
    trials: Trials, free: Entry, labels: NDArray, among: NDArray | bool = True
) -> tuple[Entry, NDArray[np.bool_]] | None:
    """A fit with the exchange that cells commonly have, and the regions that cannot rule it out.

    None unless it moves a fraction or radius there. `free` has its rate fitted to each voxel.
    Only the regions `among` are judged.
    """
    plain, pilot = trials.plain, trials.pilot
    counts = np.bincount(labels[pilot])
    # A likelihood that is flat so far leaves many of the fitted rates high.
    high = free.fit.maps[EXCHANGE_RATE.name].ravel()[pilot] > _COMMON_EXCHANGE / 2
    if not np.any(among & (np.bincount(labels[pilot], high) > _LEAST_OPEN_SHARE * counts)):
        return None
    fixed = plain.fit.model.options.fixed | {EXCHANGE_RATE.name: _COMMON_EXCHANGE}
    options = {"exchange": True, "fixed": fixed, "bounds": free.fit.model.options.bounds}
    leaky = Rival(Assumption.SEALED_WALLS, lambda m: m.with_options(**options))
    found = None
    # The pilot may settle it, but only the whole sample can leave it open.
    for rows in [None] if pilot.all() else [pilot, None]:
        if (entry := trials.entry((leaky,), rows)) is None:
            return None
        found = entry, _not_ruled_out(plain, entry, labels, among)
        if not _moved_parts(plain, entry, labels, found[1][labels]).any():
            return None
    return found


def open_spread(
    trials: Trials, leaky: Entry, labels: NDArray, rows: NDArray | None = None
) -> tuple[Entry, NDArray[np.bool_]]:
    """A leaky model's fit with a common spread of sizes, and the regions that allow it."""
    entry = with_common_spread(trials, leaky, rows)
    variance = np.nan_to_num(entry.fit.rmse.ravel() ** 2)
    gains = evidence.gains(leaky.fit, entry.fit, labels)
    sums = np.bincount(labels, gains * variance / (variance + _LEAKY_ERROR**2))
    return entry, (sums.sum() > _RULED_OUT) | (sums > _IN_FAVOUR)


def _not_ruled_out(
    plain: Entry, entry: Entry, labels: NDArray, among: NDArray | bool
) -> NDArray[np.bool_]:
    sums = np.bincount(labels, evidence.gains(plain.fit, entry.fit, labels))
    gaps = np.square(over_baseline(plain.fit, entry.fit.predict() - plain.fit.predict()))
    gaps = gaps.mean(axis=-1).ravel()
    plainness = np.bincount(labels, np.nan_to_num(gaps)) / np.bincount(labels, gaps >= 0).clip(1)
    allowed = (plainness <= _ALIKE * plainness[:, None]) @ (sums * among) > _RULED_OUT
    # A sealed organ cannot speak for a lesion whose own data favours leaks. It may be in pieces.
    in_favour = among & (sums > 0)
    by_chance = _IN_FAVOUR * max(len(sums) / 8, 1)  # a short list has a region for each voxel
    return among & allowed | in_favour & (sums[in_favour].sum() > by_chance)


def _moved_parts(plain: Entry, entry: Entry, labels: NDArray, rows: NDArray) -> NDArray[np.bool_]:
    """Of some voxels, those of the parts in which a fraction or radius moves one way."""
    rows = rows & entry.fit.fitted.ravel()
    # With no evidence to go by, a single region must be large and move by a whole error.
    large = np.flatnonzero(np.bincount(labels, rows) >= _FEWEST)
    parts = [(rows & (labels == label), 1.0) for label in large]
    parts += [(rows, evidence.MOVE_IN_ERRORS)] * bool(rows.any())
    moved = [p for p, errors in parts if evidence.moves_one_way(plain.fit, entry.fit, p, errors)]
    return np.any([np.zeros_like(rows), *moved], axis=0)
