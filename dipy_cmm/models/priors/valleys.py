"""The error that a class's voxels share, along a valley of their likelihood.

Pulses alone, for example, can trade a cell's radius against its diffusivity. Sites from different
places in such a curved valley cross, and so seem to fix a mean that the data leaves open. The
information at the class's mean alone shows how open it is. Where one voxel's standard error exceeds
the whole range, the sites' own errors outweigh the data of any number of voxels.
"""

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._engine.layout import Gaussians, Rule, SitePlan
from dipy_cmm.models.priors.mixture import Likelihoods, Mixture

_PROBED_VOXELS = 16
_LEAST_INFORMATION = 1.0
_ANYWHERE = 1 / 12  # the variance of a uniform position


def shared_errors(mixture: Mixture, sample: Likelihoods) -> NDArray:
    """For each class, the covariance of its mean along the directions that are left open."""
    slots = sample.layout.structure.slots
    # The signal is linear in the fractions, so such a valley takes two other positions.
    if sum(slot.free and slot.rule != Rule.FRACTION for slot in slots) < 2:
        return np.zeros(mixture.spreads.shape)
    means, identity = mixture.means[1:], np.eye(mixture.means.shape[1])
    few = sample[np.linspace(0, len(sample) - 1, _PROBED_VOXELS).astype(int)]
    plan = SitePlan(most_steps=0, starts=np.tile(means, (len(few), 1, 1)), first_is_flat=False)
    sites, _ = few.sites(Gaussians(means, np.tile(1e6 * identity, (len(means), 1, 1))), plan)
    values, vectors = np.linalg.eigh(np.nan_to_num(sites.information).mean(axis=0))
    is_open = values < _LEAST_INFORMATION
    errors = _ANYWHERE * (vectors * is_open[:, None]) @ vectors.mT
    # Further on, the valley may bend toward any position whose optima gather at both bounds.
    scatter = sample.optima.positions.var(axis=0)
    errors[is_open.any(axis=1)] += np.diag(scatter * (scatter > _ANYWHERE))
    return np.concatenate([0 * errors[:1], errors])
