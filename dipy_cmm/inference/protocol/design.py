"""Design the protocol that measures chosen parameters best, within a scanner's limits.

The measurements are first shared freely among a grid of shells. Shells that get too few for a
set of directions are then dropped, a few at a time, and the rest are shared again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from dipy_cmm import _engine
from dipy_cmm._engine.approximations import ARGUMENT_SCALE, noise_polynomials
from dipy_cmm._support.errors import InputError, choose
from dipy_cmm.acquisition.protocols import spread_directions
from dipy_cmm.acquisition.summary import describe
from dipy_cmm.acquisition.table import MAX_MEASUREMENTS, PGSETable
from dipy_cmm.inference.protocol.allocation import Problem, whole_counts
from dipy_cmm.inference.protocol.conditions import DEFAULT_T1, Conditions
from dipy_cmm.inference.protocol.precision import Assessment, assess_protocol
from dipy_cmm.inference.protocol.scanner import TIMING, ScannerLimits
from dipy_cmm.models import signals
from dipy_cmm.models.catalogue import get_model
from dipy_cmm.models.information import refuse_undeterminable
from dipy_cmm.models.model import CompartmentModel
from dipy_cmm.models.parameters import Kind
from dipy_cmm.models.scheme import lay_out

MAX_BANDS = 5
_TISSUES = 96
_PROBES = 12  # directions that stand for a whole shell
_MOST_DIRECTIONS = 64  # spreading takes time as the square; larger shells take several sets
_RESERVED = 0.3  # the share of measurements that secures the diffusion times, or the shells


@dataclass(frozen=True)
class Design:
    """The result of `design_protocol`. Save it with ``write_scheme(design.gtab, path)``.

    Attributes
    ----------
    gtab : PGSETable
    targets : list of str
    assessment : Assessment
        On other tissues, from the same ranges, than those that shaped the design.
    minutes : float or None
        The scan time, if the repetition time is known.
    """

    gtab: PGSETable
    targets: list[str]
    assessment: Assessment
    minutes: float | None = None

    def __str__(self) -> str:
        length = f", in {self.minutes:.3g} minutes" if self.minutes else ""
        title = f"Designed for {', '.join(self.targets)}{length}"
        return f"{title}: {describe(self.gtab)}\n{self.assessment}"


def design_protocol(
    model: str | CompartmentModel,
    limits: ScannerLimits,
    n_measurements: int | None = None,
    *,
    minutes: float | None = None,
    targets: Sequence[str] | Mapping[str, float] | None = None,
    snr: float = 50.0,
    t2: float | tuple[float, float] | None = None,
    ranges: Mapping[str, Any] | None = None,
    snr_echo_time: float | None = None,
    min_times: int = 3,
    min_shells: int = 3,
    seed: int = 0,
    t1: float = DEFAULT_T1,
) -> Design:
    """Minimise the targets' standard deviations, on average over a range of tissues.

    Parameters
    ----------
    model : str or CompartmentModel
        A name, or a model with the options that the fit will use. Its table is ignored.
    limits : ScannerLimits
    n_measurements : int, optional
        With the b=0 ones.
    minutes : float, optional
        The scan time, in place of `n_measurements`. It needs the limits' repetition time.
    targets : sequence of str, or dict of str to weight, optional
        By default the radii, any exchange rate and the first compartment's fraction or, without
        those, everything. With weights of 3 and 1, a gain of 1% in the first is worth a loss of 3%
        in the second.
    snr, t2, ranges, seed, t1
        As for `assess_protocol`.
    snr_echo_time : float, optional
        Where `snr` holds, in s. By default the shortest echo time that the limits allow.
    min_times, min_shells : int
        Keep at least this many well-separated diffusion times and b-values, from 1 to 5. The best
        protocol on paper has fewer, and is then at the mercy of the model's errors.

    Returns
    -------
    Design
    """
    if not 1 <= min(min_times, min_shells) <= max(min_times, min_shells) <= MAX_BANDS:
        raise InputError(f"min_times and min_shells must be from 1 to {MAX_BANDS}.")
    if minutes is not None and n_measurements is None:
        n_measurements = limits.measurements_in(minutes)
    elif minutes is not None or n_measurements is None:
        raise InputError("Give either n_measurements or minutes.")
    n_bands = min_times + min_shells
    if n_measurements % 1 or not 2 * n_bands <= n_measurements <= MAX_MEASUREMENTS:
        raise InputError(
            f"n_measurements must be a whole number from {2 * n_bands} to {MAX_MEASUREMENTS:,} "
            f"with these min_times and min_shells, not {n_measurements}"
            + (f", which is what {minutes:g} minutes hold." if minutes else ".")
        )
    shells = limits.shells()
    probes = _table(shells, [spread_directions(_PROBES)] * len(shells))
    model = _on_table(model, probes)
    # The allocation needs the shells of one baseline together.
    order = np.argsort(model.groups[::_PROBES], kind="stable")
    weights = _target_weights(model, targets)
    conditions = Conditions.draw(model, ranges, t2, snr, snr_echo_time, _TISSUES, seed, t1)

    slopes = conditions.spread(model)[0].slopes
    gradients = slopes[:, [model.space.slot_of[name] for name in weights]].mT
    problem = Problem(
        _information(model, conditions, slopes)[order],
        model.groups[::_PROBES][order],
        np.pad(gradients, ((0, 0), (0, len(model.space.structure.rotations)), (0, 0))),
        np.array(list(weights.values())) / sum(weights.values()),
        np.zeros((0, len(shells)), dtype=bool),
        _RESERVED / max(min_times, min_shells, 3),
    )
    shells = shells[order]
    problem = _with_bands(problem, shells, n_measurements, min_times, min_shells)
    # Three directions keep an isotropic model's shell from leaning on one axis of the tissue.
    shell_size = min(6 if model.space.structure.rotations else 3, n_measurements // n_bands - 1)
    kept, counts = _choose_shells(problem, shells, int(n_measurements), int(shell_size))
    rng = np.random.default_rng(seed)
    gtab = _table(shells[kept], [_directions(count, rng) for count in counts])
    model = model.with_options(gtab)
    try:
        refuse_undeterminable(model)
    except InputError as error:
        raise InputError(f"No design with {n_measurements} measurements serves. {error}") from None
    assessment = assess_protocol(
        model,
        snr=snr,
        t2=t2,
        ranges=ranges,
        snr_echo_time=conditions.snr_echo_time,
        seed=seed + 1,
        t1=t1,
    )
    return Design(gtab, list(weights), assessment, limits.minutes_for(len(gtab)))


def _table(shells: NDArray, directions: Sequence[NDArray]) -> PGSETable:
    b, *timing = np.repeat(shells, list(map(len, directions)), axis=0).T
    return PGSETable(b, bvecs=np.concatenate(directions), **dict(zip(TIMING, timing, strict=True)))


def _directions(count: int, rng: np.random.Generator) -> NDArray:
    """Even sets, each turned at random so that the shells fill each other's gaps."""
    sets = np.array_split(np.arange(count), -(-count // _MOST_DIRECTIONS))
    turns = Rotation.from_quat(rng.normal(size=(len(sets), 4))).as_matrix()
    return np.concatenate([spread_directions(len(s)) @ t for s, t in zip(sets, turns, strict=True)])


def _on_table(model: str | CompartmentModel, gtab: PGSETable) -> CompartmentModel:
    if isinstance(model, str):
        return get_model(model, gtab)
    options = model.options
    if options.baseline == "b0":
        raise InputError('A design is for fitted baselines. Use baseline="per_te" or "t2".')
    if options.volume_sigma is not None or options.sigma_is_per_volume(len(model.gtab)):
        raise InputError("A σ for each volume belongs to the old table. Leave it out.")
    return model.with_options(gtab)


def _target_weights(
    model: CompartmentModel, targets: Sequence[str] | Mapping[str, float] | None
) -> dict[str, float]:
    space = model.space
    unknown = [name for name, slot in space.slot_of.items() if space.varies[slot]]
    if targets is None:
        fractions = [name for name in unknown if space.parameters[name].kind == Kind.FRACTION]
        walls = (Kind.RADIUS, Kind.EXCHANGE_RATE)
        others = [name for name in unknown if space.parameters[name].kind in walls]
        targets = fractions[:1] + others or unknown
    if not isinstance(targets, Mapping):
        targets = dict.fromkeys([targets] if isinstance(targets, str) else targets, 1.0)
    if not targets or not all(0 < weight < np.inf for weight in targets.values()):
        raise InputError("A design needs at least one target, and positive weights.")
    return {choose("target", name, unknown): weight for name, weight in targets.items()}


def _with_bands(
    problem: Problem, shells: NDArray, total: int, min_times: int, min_shells: int
) -> Problem:
    """Reserve measurements across the times and b that are of use, however far the limits go."""
    counts = problem.allocate(total, np.zeros(len(shells)), np.ones(len(shells)))
    used = counts >= counts.max() / 10
    b, small_delta, big_delta, _, cycles, *_ = shells.T
    # A train's diffusion time is a quarter of its period.
    time, weighted = np.where(cycles > 0, small_delta / (4 * cycles.clip(1)), big_delta), b > 0
    longest = max(time[used].max(), 4 * time[weighted].min())
    times = _bands(np.log(time), weighted, np.log(longest), min_times, "min_times")
    strengths = _bands(b, weighted, b[used].max(), min_shells, "min_shells")
    return replace(problem, bands=np.r_[times, strengths])


def _bands(values: NDArray, weighted: NDArray, top: float, count: int, option: str) -> NDArray:
    """`count` sets of shells up to about `top`, with as much room between them as within."""
    distinct = np.unique(values[weighted])
    if count == 1:
        return weighted[None]
    # Where the grid is too coarse to part them below `top`, they reach further.
    for end in distinct[distinct >= distinct[distinct <= top].max(initial=distinct[0])]:
        centres, spacing = np.linspace(distinct[0], end, count, retstep=True)
        distance = np.where(weighted, abs(values - centres[:, None]), np.inf)
        bands = distance <= np.maximum(spacing / 4, distance.min(axis=1, keepdims=True))
        if bands.sum(axis=0).max() == 1:
            return bands
    raise InputError(
        f"These limits leave no room for {option} = {count}. Widen them, or lower it. Any "
        "repetition_time must be long enough for the echo and mixing times too."
    )


def _information(model: CompartmentModel, conditions: Conditions, slopes: NDArray) -> NDArray:
    """Of one measurement on each shell, about the fit's unknowns and then its baseline."""
    space, gtab = model.space, model.gtab
    _, slots, frames = signals.engine_tissue(space, conditions.params, conditions.evecs)
    engine = _engine.double
    # Only then does the engine's signal hold the decay from TE = 0.
    decays = bool(space.own_t2) and model.options.baseline == "t2"
    layout, levels = lay_out(space, gtab), conditions.unweighted_snr(gtab, relaxed=not decays)
    n_slots = slots.shape[1]
    information = []
    for tissue, level in enumerate(levels):
        one = slice(tissue, tissue + 1)
        columns = engine.signals(layout, slots[one], frames[one], derivatives=True)[0] * level
        snr, by_slot, by_rotation = columns[:1], columns[1 : 1 + n_slots], columns[1 + n_slots :]
        jacobian = np.r_[slopes[tissue].T @ by_slot, by_rotation, snr]
        if model.options.noise == "rician":
            jacobian *= np.sqrt(_rician_efficiency(snr))
        by_shell = jacobian.T.reshape(-1, _PROBES, len(jacobian))
        information.append(by_shell.mT @ by_shell / _PROBES)
    return np.stack(information, axis=1)


def _rician_efficiency(snr: NDArray) -> NDArray:
    """The share of a complex sample's information about the signal that its magnitude keeps."""
    squared = snr**2
    argument = 2 / (1 + squared / ARGUMENT_SCALE) - 1
    odds = squared * np.polyval(noise_polynomials(16).information, argument)
    return odds / (1 + odds)


def _choose_shells(
    problem: Problem, shells: NDArray, total: int, shell_size: int
) -> tuple[NDArray, NDArray]:
    """Which shells to measure, and how often. Each of their timings keeps a b=0."""
    timing = np.unique(shells[:, 1:], axis=0, return_inverse=True)[1]
    weighted = shells[:, 0] > 0
    least = np.where(weighted, shell_size, 1)
    kept, counts = np.ones(len(shells), dtype=bool), np.ones(len(shells))
    while True:
        counts[kept] = problem.among(kept).allocate(total, 0 * least[kept], counts[kept])
        # The smallest shell always goes, unless it is large enough and all fit.
        crowded = least[kept].sum() > total
        doubtful = np.flatnonzero(kept & weighted & ((counts < shell_size / 2) | crowded))
        dropped = 0
        for shell in doubtful[counts[doubtful].argsort()]:
            if dropped and counts[shell] > 1e-3 * total / shell_size:
                break
            kept[shell] = False
            kept[shell] = not problem.bands[:, kept].any(axis=1).all()
            dropped += not kept[shell]
        kept &= np.isin(timing, timing[kept & weighted])
        if not dropped:
            return kept, whole_counts(
                problem.among(kept).allocate(total, least[kept], counts[kept])
            )
