"""Search a long acquisition on some of its measurements, and finish on them all.

The search takes most of a fit's time, and a few hundred measurements show it the same optima.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._engine.layout import Batch, Points, Rivals
from dipy_cmm._support.errors import InputError
from dipy_cmm.acquisition.groups import timing_labels
from dipy_cmm.models.estimator import Estimator
from dipy_cmm.models.model import CompartmentModel

_SEARCHED = 250


@dataclass(frozen=True, kw_only=True)
class _ThinnedEstimator(Estimator):
    thinned: Estimator
    rows: NDArray

    def search(self, batch: Batch, rivals: Rivals | None = None) -> Points:
        data = np.ascontiguousarray(batch.data[:, self.rows])
        points = self.thinned.search(batch._replace(data=data))
        # A point's σ and baselines are over its voxel's largest sample.
        scale = np.fmax.reduce(data, axis=1) / np.fmax.reduce(batch.data, axis=1).clip(1e-300)
        baselines = points.baselines * scale[:, None]
        return points._replace(sigma=points.sigma * scale, baselines=baselines)


def is_long(model: CompartmentModel) -> bool:
    """Whether its acquisition is worth thinning."""
    return len(model.gtab) > 2 * _SEARCHED


def quick_estimator(model: CompartmentModel) -> Estimator:
    """The model's own, without the profile likelihoods that would take a third of the time."""
    whole = replace(model.estimator, follows_profiles=False)
    if not is_long(model):
        return whole
    rows = _spread_rows(model)
    try:
        return _ThinnedEstimator(**vars(whole), thinned=model.subset(rows).estimator, rows=rows)
    except InputError:  # those rows do not determine the model
        return whole


def _spread_rows(model: CompartmentModel) -> NDArray[np.intp]:
    """Evenly through the b-values of each timing, with every baseline's lowest and highest."""
    gtab = model.gtab
    # Directions that take turns must not fall in step with the choice.
    shuffled = np.random.default_rng(0).permutation(len(gtab))
    order = np.lexsort([shuffled, gtab.bvals, timing_labels(gtab), model.groups])
    edges = np.flatnonzero(np.diff(model.groups[order]))
    places = np.r_[np.linspace(0, len(gtab) - 1, _SEARCHED).astype(int), edges, edges + 1]
    return np.unique(order[places])
