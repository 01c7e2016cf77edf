"""Run each voxel's Metropolis chains, tuning the proposal during burn-in.

A step holds the free slots' positions, the turns, ln σ and each ln baseline. It is `factor`
times a standard normal vector. The steps themselves are taken in `_engine/sampler.pxi`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dipy_cmm import _engine
from dipy_cmm._engine.layout import Batch, Solution
from dipy_cmm._support.errors import InputError, choose
from dipy_cmm.models.estimator import Estimator
from dipy_cmm.models.posterior import PROBABILITIES, UNMIXED_RHAT, summarise

# Chains, burn-in and thinning.
METHODS = {"adaptive": (2, 3000, 20), "paper": (1, 5000, 400)}
MAX_KEPT_BYTES = 8e9

_PAPER_STEP = 0.01
_BEST_ACCEPTANCE = 0.25
# Chains that are unmixed, or have too small a share of effective draws, are
# run again this many times longer: about the paper's length.
_FEWEST_EFFECTIVE, _SECOND_RUN = 0.1, 7
# The variance of a uniform position: no posterior is wider.
_WIDEST = 1 / 12
# Random numbers are drawn for this many steps at a time, which bounds memory.
_STEPS_PER_CALL = 10_000

Walk = Callable[[NDArray, NDArray, int, int], tuple[NDArray, NDArray, float]]


@dataclass(frozen=True)
class Sampler:
    """The settings of `CompartmentModel.sample`, with the work that they describe."""

    estimator: Estimator
    adaptive: bool
    seed: int
    n_samples: int
    n_chains: int
    burn_in: int
    thin: int
    keep_chains: bool
    rerun_unmixed: bool

    @classmethod
    def configure(
        cls,
        estimator: Estimator,
        method: str,
        seed: int,
        n_samples: int,
        n_chains: int | None,
        burn_in: int | None,
        thin: int | None,
        keep_chains: bool,
    ) -> Self:
        """Fill in the method's own settings, and check them."""
        method = choose("sampling method", method, METHODS)
        adaptive = method == "adaptive"
        rerun = adaptive and burn_in is None and thin is None
        n_chains, burn_in, thin = (
            default if given is None else given
            for given, default in zip((n_chains, burn_in, thin), METHODS[method], strict=True)
        )
        if n_samples < 8 or min(n_chains, thin) < 1 or min(burn_in, seed) < 0:
            raise InputError(
                "Sampling needs n_samples ≥ 8, n_chains ≥ 1, thin ≥ 1, burn_in ≥ 0 and seed ≥ 0."
            )
        settings = n_samples, n_chains, burn_in, thin
        return cls(estimator, adaptive, seed, *settings, keep_chains, rerun)

    @cached_property
    def names(self) -> list[str]:
        """The quantities that are summarised."""
        return self.estimator.space.quantity_names

    @property
    def chunk_size(self) -> int:
        """As many voxels as take about a fifth of a second."""
        steps = self.n_chains * (self.burn_in + self.n_samples * self.thin)
        return max(int(3e7 / (steps * max(len(self.estimator.layout.scheme.source), 100))), 1)

    def refuse_excess(self, n_voxels: int) -> None:
        """Raise if the kept chains would not fit in memory."""
        size = 4 * n_voxels * self.n_chains * self.n_samples * len(self.names)
        if self.keep_chains and size > MAX_KEPT_BYTES:
            raise InputError(
                f"The chains of {n_voxels:,} voxels would take {size / 1e9:.0f} GB, over the limit "
                f"of {MAX_KEPT_BYTES / 1e9:.0f} GB. Keep them for data[mask] or a smaller part."
            )

    def maps(self, batch: Batch, flat_index: NDArray) -> dict[str, NDArray]:
        """The arrays of a `Posterior`, for the voxels of `batch`."""
        count, n_names = len(flat_index), len(self.names)
        maps: dict[str, NDArray] = {
            key: np.full((count, n_names), np.nan) for key in ("mean", "std", "ess", "rhat")
        }
        maps["quantiles"] = np.full((count, len(PROBABILITIES), n_names), np.nan, np.float32)
        maps["acceptance"] = np.full(count, np.nan)
        if self.keep_chains:
            shape = (count, self.n_chains, self.n_samples, n_names)
            maps["chains"] = np.full(shape, np.nan, np.float32)
        solution = self.estimator.solve(batch)
        chain = _engine.single.Chain(self.estimator.layout, batch)
        for index in np.flatnonzero(np.isfinite(solution.summary[:, 0])):
            rng = np.random.default_rng([self.seed, flat_index[index]])
            optimum = Solution(*(part[index] for part in solution))
            summaries = self._summaries(partial(_walk, chain, int(index), rng), optimum)
            for key, values in maps.items():
                values[index] = summaries[key]
        return maps

    @cached_property
    def _varying(self) -> NDArray[np.bool_]:
        """Which of `names` are not known to be fixed."""
        space = self.estimator.space
        varies = {name: space.varies[slot] for name, slot in space.slot_of.items()}
        varies["sigma"] = self.estimator.layout.sigma_free
        return np.array([varies.get(name, True) for name in self.names], dtype=bool)

    def _summaries(self, walk: Walk, optimum: Solution) -> dict[str, Any]:
        """One voxel's entry of each map."""
        draws, acceptance = self._draws(walk, optimum)
        summaries: dict[str, Any] = {**summarise(draws), "acceptance": acceptance, "chains": draws}
        ess, rhat = summaries["ess"], summaries["rhat"]
        if acceptance == 0:
            # A chain that never moved must not pass for an exact answer.
            ess[self._varying], rhat[self._varying] = 1, np.inf
        unmixed = (rhat > UNMIXED_RHAT) | (ess < _FEWEST_EFFECTIVE * self.n_chains * self.n_samples)
        if self.rerun_unmixed and unmixed[: len(self.estimator.space.parameters)].any():
            burn_in, thin = _SECOND_RUN * self.burn_in, _SECOND_RUN * self.thin
            longer = replace(self, burn_in=burn_in, thin=thin, rerun_unmixed=False)
            return longer._summaries(walk, optimum)
        return summaries

    def _draws(self, walk: Walk, optimum: Solution) -> tuple[NDArray, float]:
        """One voxel's (chain, draw, quantity) array, and its acceptance rate."""
        chains, rates = [], []
        for _ in range(self.n_chains):
            if self.adaptive:
                state, factor = self._adapt(walk, optimum)
            else:
                state, factor = optimum.states, self._paper_factor(optimum)
                if self.burn_in:
                    state = walk(state, factor, 1, self.burn_in)[0][-1]
            _, values, rate = walk(state, factor, self.n_samples, self.thin)
            chains.append(values)
            rates.append(rate)
        space = self.estimator.space
        slots, sigma, s0 = np.split(np.array(chains), len(space.keys) + np.arange(3), axis=2)[:3]
        named = space.named(slots) | {"s0": s0[..., 0], "sigma": sigma[..., 0]}
        named |= space.derived_values(slots)
        return np.stack([named[name] for name in self.names], axis=-1), float(np.mean(rates))

    def _adapt(self, walk: Walk, optimum: Solution) -> tuple[NDArray, NDArray]:
        """Start from the Fisher information, then learn the chain's own covariance."""
        prior = self._fisher_covariance(optimum)
        moving = np.ix_(*[np.diag(prior) > 0] * 2)
        dimension = max(len(moving[0]), 1)
        state, scale, visited = optimum.states, 2.38 / np.sqrt(dimension), []
        factor = np.zeros_like(prior)
        factor[moving] = np.linalg.cholesky(prior[moving])
        # Short rounds find the scale. Long ones learn the shape, and the last rescales for it.
        for round_index, share in enumerate((0.03, 0.03, 0.06, 0.18, 0.25, 0.35, 0.1)):
            states, _, rate = walk(state, scale * factor, int(share * self.burn_in / 5) + 1, 5)
            state = states[-1]
            scale *= np.sqrt(np.clip(rate / _BEST_ACCEPTANCE, 0.1, 3))
            visited.append(self._coordinates(states, optimum.states))
            if 3 <= round_index <= 5:
                points = np.concatenate(visited[2:])
                # About one independent point in 3 × dimension steps; the prior counts as many.
                weight = 1 / (1 + 3 * dimension**2 / (5 * len(points)))
                learnt = np.cov(points, rowvar=False) if len(points) > 1 else prior
                blend = weight * learnt + (1 - weight) * prior * (scale / 2.38) ** 2 * dimension
                factor[moving] = np.linalg.cholesky(blend[moving])
                scale = 2.38 / np.sqrt(dimension) if round_index == 3 else scale
        return state, scale * factor

    def _fisher_covariance(self, optimum: Solution) -> NDArray:
        """Of a whole step, with zeros for what is held."""
        layout = self.estimator.layout
        n_physical = len(self.estimator.space.free) + len(layout.structure.turns)
        information = optimum.quadratic[:n_physical, :n_physical]
        # A position that presses on its bound falls off exponentially, at the gradient's rate.
        pressure = optimum.quadratic[:n_physical, -1] ** 2
        added = 1 / _WIDEST + pressure + 1e-9 * abs(np.diag(information))
        covariance = np.linalg.inv(information + np.diag(added))
        compliance = np.divide(
            1, optimum.stiffness, where=optimum.stiffness > 0, out=0 * optimum.stiffness
        )
        drag = -optimum.coupling[:, :n_physical] * compliance[:, None]
        response = np.r_[np.eye(n_physical), np.zeros((1, n_physical)), drag]
        of_sigma = layout.sigma_free / (2 * optimum.summary[3])
        own = np.r_[np.zeros(n_physical), of_sigma, np.minimum(compliance, 1)]
        return response @ covariance @ response.T + np.diag(own)

    def _paper_factor(self, optimum: Solution) -> NDArray:
        """Independent steps of 1% of each value, and of 0.01 rad for the turns."""
        layout, free = self.estimator.layout, self.estimator.space.free
        turns = np.ones(len(layout.structure.turns))
        factor = np.diag(np.r_[np.ones(len(free)), turns, layout.sigma_free, optimum.stiffness > 0])
        positions = np.linalg.pinv(optimum.slopes[free]) * optimum.values[free]
        factor[: len(free), : len(free)] = positions
        return _PAPER_STEP * factor

    def _coordinates(self, states: NDArray, reference: NDArray) -> NDArray:
        """States in the coordinates of a step, with turns measured from the optimum's frame."""
        n_free, turns = len(self.estimator.space.free), self.estimator.layout.structure.turns
        frame = slice(n_free, n_free + 9)
        overlap = states[:, frame].reshape(-1, 3, 3) @ reference[frame].reshape(3, 3).T
        angles = [(overlap[:, k - 2, k - 1] - overlap[:, k - 1, k - 2]) / 2 for k in turns]
        scales = np.log(np.maximum(states[:, n_free + 9 :], 1e-300))
        return np.column_stack([states[:, :n_free], *angles, scales])


def _walk(
    chain: Any,
    index: int,
    rng: np.random.Generator,
    state: NDArray,
    factor: NDArray,
    n_kept: int,
    thin: int,
) -> tuple[NDArray, NDArray, float]:
    """Keep `n_kept` points, `thin` steps apart: their states, their values, and the acceptance."""
    states, values, accepted = [], [], 0.0
    per_call = max(_STEPS_PER_CALL // thin, 1)
    for done in range(0, n_kept, per_call):
        count = min(per_call, n_kept - done)
        normal = rng.standard_normal((count * thin, len(factor)), dtype=np.float32)
        exponential = rng.standard_exponential(count * thin, dtype=np.float32)
        path, kept, rate = chain.walk(index, state[None], factor, normal, exponential, thin)
        state = path[-1]
        states.append(path)
        values.append(kept)
        accepted += rate * count
    return np.concatenate(states), np.concatenate(values), accepted / n_kept
