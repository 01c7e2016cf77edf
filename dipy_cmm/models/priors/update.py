"""One step of a mixture toward the greatest marginal likelihood of a sample of voxels.

Under a class N(μ, Σ) with precision P, a voxel's posterior is N(m, C). Its evidence has the
gradient u = P (m − μ) by μ, and the information W = P − P C P. With the sums A = Σ r u uᵀ and
B = Σ r W over the memberships r, μ moves by Newton's step B⁻¹ Σ r u, and the new Σ′ solves
Σ′ B Σ′ = Σ A Σ. Where single voxels say little, this is far quicker than the EM update. Near a
bound, the moments of the class as the box cuts it take the place of μ and Σ.

The likeliest Σ is often singular, which would make intervals vanish. A weak Wishart prior keeps it
about as wide as the sample cannot rule out.
"""

import numpy as np

from dipy_cmm._engine.layout import Tally
from dipy_cmm.models.priors.mixture import (
    FLAT_VARIANCE,
    Mixture,
    bounded,
    matrix_function,
)

# The flat class never has less, so that a lesion which the sample missed keeps its own values.
_LEAST_FLAT_SHARE = 0.01
# How far a class is expected to lie from the largest, before its voxels have been seen.
_CLASS_VARIANCE = 0.12**2
# Of a mean, as a share of the range. Sites are trusted no further.
LONGEST_STEP = 0.1
_WISHART_WEIGHT = 0.3  # in voxels


def improved(mixture: Mixture, sums: Tally, longest: float = LONGEST_STEP) -> Mixture:
    """One step for every class but the flat one, in which no mean moves over `longest`."""
    sizes, counts = sums.sizes, sums.sizes[:, None, None]
    means, precision, spread = mixture.means[1:], mixture.precisions[1:], mixture.spreads[1:]
    explained = counts * sums.cut_spreads - sums.covariance
    # Against a face of the box that difference can fail, and the scatter then gives a floor.
    offsets = sums.offsets[..., None]
    least = (sums.scatter - offsets * offsets.mT / (counts + 1e-9)) / 25
    information = matrix_function(
        precision @ (explained - least) @ precision, lambda v: np.maximum(v, 0)
    )
    information += precision @ least @ precision
    identity = np.eye(means.shape[1])
    # Where a small class's own voxels say little, it is expected to resemble the largest.
    largest = mixture.shares[1:].argmax()
    scale = spread[largest] + mixture.errors[1 + largest] + _CLASS_VARIANCE * identity
    belief = np.linalg.inv(scale)[None].repeat(len(means), axis=0)
    astray = means - means[largest]
    astray[largest], belief[largest] = means[largest] - 0.5, identity / FLAT_VARIANCE

    pull = precision @ offsets - belief @ astray[..., None]
    information += belief
    errors = np.linalg.inv(information)
    held = ((means <= 0) & (pull[..., 0] < 0)) | ((means >= 1) & (pull[..., 0] > 0))
    free = np.linalg.inv(information + 1e20 * held[..., None] * identity) if held.any() else errors
    step = (free @ pull)[..., 0]
    step /= np.maximum(abs(step).max(axis=1, keepdims=True) / longest, 1)

    # The box pushes each class's own mean away from μ.
    push = (sums.cut_means - means)[..., None]
    slope = precision @ push
    information += counts * slope * slope.mT
    scatter = sums.scatter + push * (offsets + counts * push).mT + offsets * push.mT
    scatter += _WISHART_WEIGHT * spread
    values, vectors = np.linalg.eigh(information)
    scales = np.sqrt(abs(values))[:, None]
    root, inverse_root = vectors * scales, vectors / scales
    middle = matrix_function(root.mT @ scatter @ root, lambda v: np.sqrt(abs(v)))
    spread = bounded(inverse_root @ middle @ inverse_root.mT)
    # Nor may it take every voxel, which would leave the other classes no weight at all.
    flat_share = 1 - sizes.sum() / len(sums.log_evidence)
    flat_share = min(max(flat_share, _LEAST_FLAT_SHARE), 1 - _LEAST_FLAT_SHARE)
    shares = (1 - flat_share) * (sizes + 0.1) / (sizes + 0.1).sum()
    learned = shares, (means + step).clip(0, 1), spread, errors
    flat = np.array([flat_share]), mixture.means[:1], mixture.spreads[:1], mixture.errors[:1]
    return Mixture(*(np.concatenate(both) for both in zip(flat, learned, strict=True)))
