"""What a protocol can measure: the Cramér-Rao bound over a range of tissues.

The information and its inverse are the very ones behind a fit's standard errors, so they allow
for the noise model, the fitted baselines and an estimated σ.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.errors import InputError
from dipy_cmm._support.text import aligned
from dipy_cmm.acquisition.groups import cluster, shell_labels, timing_labels
from dipy_cmm.acquisition.table import REFERENCE_B, TIME_TOLERANCE, PGSETable
from dipy_cmm.inference.protocol.conditions import DEFAULT_T1, MAX_SAMPLES, Conditions
from dipy_cmm.models.information import refuse_undeterminable
from dipy_cmm.models.model import CompartmentModel
from dipy_cmm.models.parameters import Kind
from dipy_cmm.models.signals import complete
from dipy_cmm.models.uncertainty import cones, derived_quantities

RESOLVED = 0.2  # a radius counts as resolved if its standard deviation is under this share of it
TRADE = 0.8  # the correlation from which two parameters are named as trading
_RADII, _TISSUES_PER_RADIUS = 40, 32


class RadiusCurve(NamedTuple):
    """Precision against radius, with the other parameters spread over the tissue range."""

    radii: NDArray  # µm, across the model's bounds
    relative_sd: NDArray  # the median over tissues

    @property
    def resolved(self) -> tuple[float, float] | None:
        """The stretch of radii, around the best one, that are measured to within 20%."""
        best = int(self.relative_sd.argmin())
        poor = np.flatnonzero(np.r_[True, ~(self.relative_sd < RESOLVED), True]) - 1
        if best in poor:
            return None
        first, last = poor[poor < best].max() + 1, poor[poor > best].min() - 1
        return float(self.radii[first]), float(self.radii[last])


@dataclass(frozen=True)
class Assessment:
    """The result of `assess_protocol`. Print it for a summary.

    Attributes
    ----------
    model : CompartmentModel
    conditions : Conditions
        The tissues that were drawn.
    values, sd : dict of name to (tissues,) ndarray
        Each unknown parameter and derived quantity, and its expected standard deviation. That
        ignores the bounds, so it may exceed their range. It is infinite if no SNR would help.
    undetermined : dict of name to float
        For each parameter, the share of tissues in which `sd` is over half of its bounds' range.
    cone : (tissues, 3) ndarray
        As `CompartmentFit.cone`.
    correlation : dict of (name, name) to float
        Between the errors of two parameters: the median over tissues.
    radius_curves : dict of name to RadiusCurve
    cautions : list of str
    """

    model: CompartmentModel
    conditions: Conditions
    values: dict[str, NDArray]
    sd: dict[str, NDArray]
    undetermined: dict[str, float]
    cone: NDArray
    correlation: dict[tuple[str, str], float]
    radius_curves: dict[str, RadiusCurve]
    cautions: list[str]

    @property
    def median_sd(self) -> dict[str, float]:
        """The expected standard deviations in the median tissue."""
        return {name: float(np.median(sd)) for name, sd in self.sd.items()}

    @cached_property
    def relative_sd(self) -> dict[str, NDArray]:
        """`sd` over `values`."""
        return {
            name: sd / np.maximum(abs(self.values[name]), 1e-30) for name, sd in self.sd.items()
        }

    @property
    def trades(self) -> list[tuple[str, str, float]]:
        """The pairs whose errors correlate by 0.8 or more, the strongest first."""
        strong = [(a, b, r) for (a, b), r in self.correlation.items() if abs(r) >= TRADE]
        return sorted(strong, key=lambda trade: -abs(trade[2]))

    def table(self) -> tuple[list[str], list[list[Any]]]:
        """A header, and a row for each quantity."""
        header = [
            "quantity",
            "unit",
            "tissue from",
            "tissue to",
            "median SD",
            "worst tenth",
            "SD %",
        ]
        rows = []
        for name, sd in self.sd.items():
            values = self.values[name]
            relative = 100 * np.median(self.relative_sd[name])
            spread = np.percentile(sd, [50, 90]) if np.isfinite(sd).all() else [np.inf] * 2
            numbers = values.min(), values.max(), *spread, relative
            rows.append([name, self.model.quantities[name].unit, *map(float, numbers)])
        return header, rows

    def findings(self) -> list[str]:
        """The axes, the trades and the resolved radii, in sentences."""
        sentences = []
        for axis in self.model.space.structure.axes:
            cone = np.median(self.cone[:, axis])
            found = f"is found to within {cone:.2g}° (95%)" if cone < np.inf else "is undetermined"
            sentences.append(f"Axis {axis + 1} {found}.")
        pairs = "; ".join(f"{a} and {b} ({r:+.2f})" for a, b, r in self.trades)
        sentences.append(f"These trade against each other: {pairs}." if pairs else "")
        for name, curve in self.radius_curves.items():
            if curve.resolved is None:
                sentences.append(f"{name} is not resolved to {RESOLVED:.0%} at any size.")
                continue
            low, high = (
                f"{end:.3g} µm" + " (its bound)" * (end in curve.radii[[0, -1]])
                for end in curve.resolved
            )
            sizes = f"only near {low}" if low == high else f"from {low} to {high}"
            sentences.append(f"{name} is resolved to {RESOLVED:.0%} {sizes}.")
        return list(filter(None, sentences))

    def setting(self) -> str:
        """What was assessed, in a sentence."""
        conditions, gtab = self.conditions, self.model.gtab
        text = f"{self.model.name} on {len(gtab)} measurements, at SNR {conditions.snr:g} for b=0"
        if gtab.echo_time is None:
            return f"{text}. There are no echo times, so T2 decay is left out."
        t2 = conditions.params["t2"] * 1e3
        span = " to ".join(dict.fromkeys(f"{end:.3g}" for end in (t2.min(), t2.max())))
        t1 = f" and T1 = {conditions.t1:g} s" * (gtab.mixing_time is not None)
        return f"{text} and TE = {conditions.snr_echo_time * 1e3:.3g} ms, with T2 = {span} ms{t1}."

    def __str__(self) -> str:
        header, rows = self.table()
        table = aligned(header, ([*row[:2], *(f"{n:.3g}" for n in row[2:])] for row in rows))
        cautions = [f"Caution: {caution}" for caution in self.cautions]
        return "\n".join([self.setting(), table, *self.findings(), *cautions])


def assess_protocol(
    model: CompartmentModel,
    *,
    snr: float = 50.0,
    t2: float | tuple[float, float] | None = None,
    ranges: Mapping[str, Any] | None = None,
    snr_echo_time: float | None = None,
    n_tissues: int = 256,
    seed: int = 0,
    t1: float = DEFAULT_T1,
) -> Assessment:
    """Predict how precisely a model's acquisition measures each parameter.

    Parameters
    ----------
    model : CompartmentModel
        With the acquisition and the options that the fit will use.
    snr : float
        Of one acquisition at b=0 and `snr_echo_time`.
    t2 : float or (float, float), optional
        In s; by default 0.05. It sets the decay between echo times, for any model.
    ranges : dict of name to (low, high) or number, optional
        The tissues expected. Other parameters cover the middle 60% of their bounds, but exchange
        rates 2 to 20/s, and differences in relaxation rate ±15/s.
    snr_echo_time : float, optional
        In s; by default the shortest. Give the same one for protocols that are to be compared.
    n_tissues : int
        How many are drawn, each with a random frame.
    seed : int
    t1 : float
        In s. A stimulated echo has half a spin echo's signal, and decays with it while stored.

    Returns
    -------
    Assessment
    """
    if not isinstance(model, CompartmentModel):
        raise InputError("Give a model with its acquisition, as get_model(name, gtab) makes it.")
    if not model.space.free:
        raise InputError(f"Every parameter of {model.name} is fixed: there is nothing to assess.")
    conditions = Conditions.draw(model, ranges, t2, snr, snr_echo_time, n_tissues, seed, t1)
    space, (solution, spread) = model.space, conditions.spread(model)
    slot_sd = _deviations(spread.slots)

    # The last fraction of two repeats the first, and a tied parameter its source.
    shown = [*space.free, *([len(space.compartments) - 1] * (len(space.compartments) > 2))]
    slots = {n: s for n, s in space.slot_of.items() if s in shown and n not in space.source}
    slots = {name: slot for name, slot in slots.items() if space.varies[slot]}
    values = {name: conditions.params[name] for name in slots}
    sd = {name: slot_sd[:, slot] / space.scale[slot] for name, slot in slots.items()}
    no_marks = np.zeros(slot_sd.shape, dtype=np.uint8)
    derived = derived_quantities(space, solution.values, spread.slots, no_marks)
    for name, (value, error, _) in derived.items():
        # Leave out constants, such as a stick's FA, and copies, such as a ball's MD.
        is_copy = any(np.allclose(value, other, atol=0) for other in values.values())
        if np.any(error > 1e-7 * abs(value) + 1e-12) and value.max() > 1e-7 and not is_copy:
            values[name], sd[name] = value, error

    if _refusal(model):
        # Where there is no information, all that keeps the inverse finite is the engine's ridge.
        clear = replace(conditions, snr=1000 * conditions.snr).spread(model)[1].slots
        limits = {n: _deviations(clear)[:, slot] / space.scale[slot] for n, slot in slots.items()}
        of_derived = derived_quantities(space, solution.values, clear, no_marks)
        limits |= {name: error for name, (_, error, _) in of_derived.items()}
        sd = {n: np.where(np.median(limits[n] / own) > 0.5, np.inf, own) for n, own in sd.items()}

    lower, upper = space.limits({}, 1)
    loose = ~(slot_sd < (upper - lower) / 2)
    undetermined = {name: float(loose[:, slot].mean()) for name, slot in slots.items()}
    correlation = {
        (a, b): float(np.median(spread.slots[:, i, j] / (slot_sd[:, i] * slot_sd[:, j] + 1e-300)))
        for (a, i), (b, j) in combinations(slots.items(), 2)
    }
    radii = [name for name in slots if space.parameters[name].kind == Kind.RADIUS]
    return Assessment(
        model,
        conditions,
        values,
        sd,
        undetermined,
        cones(spread.rotations, 1, space.structure.axes),
        correlation,
        {name: _radius_curve(model, conditions, name, radii) for name in radii},
        _cautions(model, conditions, undetermined, bool(radii)),
    )


def _deviations(covariance: NDArray) -> NDArray:
    return np.sqrt(abs(np.diagonal(covariance, axis1=1, axis2=2)))


def _radius_curve(
    model: CompartmentModel, conditions: Conditions, name: str, radius_names: list[str]
) -> RadiusCurve:
    space, slot = model.space, model.space.slot_of[name]
    low, high = (ends[0, slot] for ends in space.limits({}, 1))
    high = high if np.isfinite(high) else 2 * conditions.params[name].max()
    radii = np.geomspace(max(low, high / 1000), high, _RADII)
    count = min(
        len(conditions.evecs), _TISSUES_PER_RADIUS, MAX_SAMPLES // _RADII // len(model.gtab)
    )
    rows = np.tile(np.arange(count), _RADII)
    params = {key: values[rows] for key, values in conditions.params.items()}
    # An elliptical cell keeps its shape as it grows.
    growth = np.repeat(radii, count) / params[name]
    role = space.parameters[name].role
    params |= {n: params[n] * growth for n in radius_names if space.parameters[n].role == role}
    swept = replace(conditions, params=params, evecs=conditions.evecs[rows])
    solution, spread = swept.spread(model)
    sd = _deviations(spread.slots)[:, slot]
    return RadiusCurve(radii, np.median((sd / solution.values[:, slot]).reshape(_RADII, -1), 1))


def _count_diffusion_times(gtab: PGSETable) -> int:
    """Each Δ of the pulses counts once, and so does each other waveform."""
    is_pulse = (gtab.filled("cycles") == 0) & ~gtab.is_sampled
    separations = cluster(gtab.big_delta[is_pulse], absolute=TIME_TOLERANCE)
    return len(set(separations)) + len(set(timing_labels(gtab)[~is_pulse]))


def _refusal(model: CompartmentModel) -> str | None:
    try:
        refuse_undeterminable(model)
    except InputError as error:
        return str(error)
    return None


def _cautions(
    model: CompartmentModel, conditions: Conditions, undetermined: Mapping[str, float], sized: bool
) -> list[str]:
    gtab, cautions = model.gtab, []
    if refusal := _refusal(model):
        cautions.append(f"A fit would be refused. {refusal}")
    if loose := [f"{name} ({share:.0%})" for name, share in undetermined.items() if share > 0.25]:
        cautions.append(
            f"In many of these tissues the bounds, and not the data, would set {', '.join(loose)}."
        )
    weighted = gtab.bvals > REFERENCE_B
    if not weighted.any():
        return cautions
    n_times = _count_diffusion_times(gtab[weighted]) if sized else 3
    if n_times < 3:
        cautions.append(
            f"There is only {'one diffusion time' if n_times == 1 else 'a pair of diffusion times'}"
            ". The radius may look precise here and still be biased in real tissue: fitted to one "
            "Δ at a time, it drifts from 4.9 µm at 10 ms to 8.5 µm at 50 ms (Farzi 2021, Table V). "
            "Use three or more."
        )
    n_shells = len(set(shell_labels(gtab, weighted)))
    if n_shells < 3 and len(model.compartments) > 1:
        cautions.append(
            f"There is only {'one shell' if n_shells == 1 else 'a pair of shells'}. Fractions "
            "come from the curvature of the decay with b: fitted to one shell at a time, the "
            "cell fraction drifts from 62% to 34% (Farzi 2021, Table IV). Use three or more."
        )
    params = complete(model.space, conditions.params, {})
    snr = model.attenuation(params, conditions.evecs) * conditions.unweighted_snr(gtab)
    snr /= model.unweighted(params)
    faint = np.mean(snr * model.options.precision(gtab) < 2)
    if faint > 1 / 3:
        cautions.append(
            f"{faint:.0%} of the measurements have an SNR under 2. They add little, and a fit "
            "may scatter more than is predicted here."
        )
    return cautions
