"""Learn a mixture prior from a sample of voxels.

Looking at the signal costs far more than a step of the mixture, so the likelihoods are expanded
only five times: under the flat prior, twice under one class, and twice under all. In between,
classes are added on borrowed sites for as long as they raise the evidence enough.

Where a likelihood's valley is curved, a site whose information is averaged over the posterior is
stiffer than the valley, as in a variational bound. That keeps the classes' means steady, but makes
them far too thin. So the last expansion, which settles the spreads, is not stiffened, and the means
then move only a little.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dipy_cmm import _engine
from dipy_cmm._engine.layout import Products, SitePlan, Sites, Tally
from dipy_cmm.models.priors.mixture import Likelihoods, Mixture, bounded
from dipy_cmm.models.priors.splitting import best_cut, moments
from dipy_cmm.models.priors.update import LONGEST_STEP, improved

# The last is kept for a small group, such as a lesion.
_MOST_CLASSES = 5
_N_FIRST_STEPS, _N_STEPS, _MOST_LAST_STEPS = 4, 3, 6
_LEAST_GAIN = 0.002  # in log evidence, for each voxel
_LEARNED = slice(1, None)


@dataclass(frozen=True)
class _Draft:
    """A mixture on its way, with the sites that stand for the sample's likelihoods.

    Attributes
    ----------
    alone : Products
        The posteriors under the flat class.
    parts : ndarray
        Which of the sites each learned class uses.
    """

    sample: Likelihoods
    alone: Products
    mixture: Mixture
    sites: Sites
    parts: NDArray

    def products(self) -> Products:
        """The posteriors under each learned class."""
        gaussians = self.mixture.gaussians(_LEARNED)
        return _engine.single.combine(self.sites, gaussians, self.parts, roughly=True)

    def tally(self, mixture: Mixture) -> Tally:
        """The sums of the posteriors under a mixture near the draft's."""
        flat = self.alone.log_evidence[:, 0] + np.log(mixture.shares[0])
        gaussians, shares = mixture.gaussians(_LEARNED), mixture.shares[1:]
        return _engine.single.tally(self.sites, gaussians, self.parts, shares, flat)

    def climbed(self, n_steps: int) -> Self:
        """Toward the nearest maximum."""
        draft = self
        for _ in range(n_steps):
            draft = draft.stepped(draft.tally(draft.mixture))
        return draft

    def stepped(self, sums: Tally) -> Self:
        """One step on, given the draft's own tally."""
        return replace(self, mixture=improved(self.mixture, sums))

    def loosened(self) -> Mixture:
        """Let the spreads grow while that clearly helps. Smaller gains are the sites' errors."""
        mixture, reached = self.mixture, -np.inf
        for _ in range(_MOST_LAST_STEPS):
            sums = self.tally(mixture)
            if sums.log_evidence.mean() < reached + _LEAST_GAIN:
                break
            mixture, reached = improved(mixture, sums, LONGEST_STEP / 5), sums.log_evidence.mean()
        return mixture

    def renewed(self, *, stiffened: bool = True) -> Self:
        """With sites that are averaged over the present posteriors."""
        starts = self.products().mean
        plan = SitePlan(starts=starts, averaged=True, stiffened=stiffened, first_is_flat=False)
        sites, _ = self.sample.sites(self.mixture.gaussians(_LEARNED), plan)
        return replace(self, sites=sites, parts=np.arange(len(self.parts)))

    def with_class(self, mixture: Mixture, parent: int) -> Self:
        """With a mixture whose last class is new, and borrows the sites of a learned one."""
        return replace(self, mixture=mixture, parts=np.append(self.parts, self.parts[parent]))


def growing_mixtures(sample: Likelihoods) -> Iterator[Mixture]:
    """Ever better mixtures, of which the last is the one to use."""
    count, size = sample.optima.positions.shape
    flat = Mixture.flat(size)
    sites, _ = sample.sites(flat.gaussians(), SitePlan())
    alone = _engine.single.combine(sites, flat.gaussians(), roughly=True)
    _, spread = moments(alone, 0, np.ones(count))
    # Along a valley, the posteriors' mean would only repeat the middle of the bounds.
    centre = np.median(sample.optima.positions, axis=0)
    # Over a narrow class the signal is nearly linear, so it is safer to widen than to shrink.
    first = flat.with_class(0.9, centre, bounded(spread / 16))
    # Noise may have put a voxel's optimum in the wrong valley, which it can leave here.
    sites, _ = sample.sites(first.gaussians(_LEARNED), SitePlan(first_is_flat=False))
    best = _Draft(sample, alone, first, sites, np.zeros(1, np.intp)).climbed(_N_FIRST_STEPS)
    yield best.mixture
    best = _with_all_classes(best.renewed())
    yield best.mixture
    best = best.renewed().climbed(_N_STEPS)
    yield best.mixture
    yield best.renewed(stiffened=False).loosened()


def _with_all_classes(draft: _Draft) -> _Draft:
    """Climb, and add classes for as long as one is worth its price."""
    candidates: Iterable[tuple[_Draft, float]] = [(draft, 0.0)]
    reached = -np.inf
    while True:
        for candidate, price in candidates:
            # Only a winner takes its last step.
            grown = candidate.climbed(_N_STEPS - 1)
            sums = grown.tally(grown.mixture)
            if sums.log_evidence.sum() > reached + price:
                draft, reached = grown.stepped(sums), sums.log_evidence.sum()
                break
        else:
            return draft
        candidates = _candidates(draft, sums) if len(draft.parts) < _MOST_CLASSES else ()


def _candidates(draft: _Draft, sums: Tally) -> Iterator[tuple[_Draft, float]]:
    """Drafts with one more class, each with the gain in log evidence that would justify it."""
    mixture, (count, size) = draft.mixture, draft.sample.optima.positions.shape
    # Akaike's price is the number of a class's parameters.
    price = (size + 1) * (size + 2) / 2
    if len(draft.parts) < _MOST_CLASSES - 1 and (split := _split(draft, sums, price)):
        # A split also profits from the errors of the sites, so it pays twice.
        yield split, 2 * price

    # The voxels that fit no class, such as a small lesion's.
    odds = np.exp((draft.alone.log_evidence[:, 0] - sums.log_evidence).clip(-50, 50))
    strays = np.minimum(mixture.shares[0] * odds, 1) ** 2
    if strays.sum() > 2:
        centre, spread = moments(draft.alone, 0, strays)
        grown = mixture.with_class(min(strays.sum() / count, 0.5), centre, bounded(spread / 4))
        nearest = np.linalg.norm(mixture.means[1:] - centre, axis=1).argmin()
        yield draft.with_class(grown, int(nearest)), price


def _split(draft: _Draft, sums: Tally, price: float) -> _Draft | None:
    """Cut the class in two that promises the most, if that exceeds the price."""
    mixture, found = draft.mixture, draft.products()
    odds = np.exp((found.log_evidence - sums.log_evidence[:, None]).clip(-50, 50))
    memberships = (odds * mixture.shares[1:]).T
    cuts = list(map(best_cut, found.mean.swapaxes(0, 1), memberships, mixture.precisions[1:]))
    chosen = max(range(len(cuts)), key=lambda k: cuts[k].promise)
    promise, beyond = cuts[chosen]
    if not promise > price:
        return None
    order = np.append(np.arange(len(mixture.shares)), chosen + 1)
    shares, means, spreads, errors = (part[order] for part in mixture.parts())
    for k, side in ((chosen + 1, ~beyond), (-1, beyond)):
        own = memberships[chosen] * side + 1e-12
        means[k], spreads[k] = moments(found, chosen, own)
        shares[k] *= own.sum() / memberships[chosen].sum()
    return draft.with_class(Mixture(shares, means, bounded(spreads), errors), chosen)
