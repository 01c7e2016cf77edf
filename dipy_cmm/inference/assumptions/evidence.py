"""Whether a sample of voxels prefers one fit to another, where, and which values that moves.

A voxel's gain is G = 2 (ln L of the rival − ln L of the reference). If the reference is right, G
has a mean of about 1 for each added parameter, and the sum over voxels is about χ². Bounds, low SNR
and few measurements change that mean, so it is measured on data simulated from the reference.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dipy_cmm.inference.attention.bounds import varying_parameters
from dipy_cmm.inference.attention.sample import Sample, voxels_at
from dipy_cmm.inference.outliers import expected_magnitude
from dipy_cmm.models.fit import CompartmentFit
from dipy_cmm.models.parameters import Derived, Kind, Parameter

_FALSE_ALARMS = 1e-5  # for one rival in one region
_PILOT_ALARMS = 0.01
_DECISIVE_LOSS = 14.0  # a likelihood ratio of 1,000
_NULL_ERROR = 0.1  # of its simulated mean
_MUCH_OF_THE_TISSUE, _FAR_PLAINER = 0.25, 10.0
# No model follows tissue more closely than this share of S0, so a closer fit is no evidence.
_FINEST_RMSE = 6e-4
_SIMULATED_VOXELS = (32, 192)  # the fewer a sample has, the less the null's own error matters
# A few odd voxels, such as vessels, must not speak for their region.
_ORDINARY_GAIN, _ORDINARY_SHARE = 7.0, 0.8
_CLEAR_OF_SCATTER = 4.0  # standard errors
# A bias of half a standard error takes the misses of a 95% interval from 5% to 8%.
MOVE_IN_ERRORS, _LEAST_MOVE, _UNDETERMINED_MOVE = 0.5, 0.02, 0.2
_MOVED_SHARE = 0.4
# A change of nothing but other values is not worth the user's attention.
_DECISIVE_KINDS = (Kind.FRACTION, Kind.RADIUS)

# For each quantity, the regions in which it moves.
Moves = dict[str, NDArray[np.bool_]]


class Null(NamedTuple):
    """The gain that noise alone brings, for a rival with `added` more parameters.

    However many voxels there are, their mean gain must exceed it by `margin`.
    """

    mean: float
    added: int
    margin: float

    def limit(self, count: NDArray | float, false_alarms: float = _FALSE_ALARMS) -> NDArray:
        """The mean gain of `count` voxels that noise does not reach."""
        stretch = max(self.mean / max(self.added, 1), 1)
        freedom = count * (self.mean / stretch + _NULL_ERROR)
        by_chance = stretch * special.chdtri(freedom, false_alarms) / count
        return np.maximum(by_chance, self.mean + self.margin)


def raw_gains(reference: CompartmentFit, rival: CompartmentFit) -> NDArray:
    """Each sampled voxel's G, and 0 where either fit failed."""
    gains = 2 * (rival.log_likelihood - reference.log_likelihood).ravel()
    before, after = (np.maximum(fit.rmse.ravel(), _FINEST_RMSE) for fit in (reference, rival))
    most = len(rival.model.gtab) * 2 * abs(np.log(before / after))
    gains = np.where(np.minimum(before, after) == _FINEST_RMSE, gains.clip(-most, most), gains)
    return np.where(np.isfinite(gains), gains, 0)


def gains(reference: CompartmentFit, rival: CompartmentFit, labels: NDArray) -> NDArray:
    """G in units of the noise that is really there, without the wildest values of each region."""
    values = raw_gains(reference, rival)
    added = max(rival.n_parameters - reference.n_parameters, 0)
    variances = rival.misfit.ravel() ** 2
    freedom = max(len(rival.model.gtab) - rival.n_parameters, 1)
    for label in np.unique(labels):
        rows = np.flatnonzero((labels == label) & np.isfinite(variances))
        if not len(rows):
            continue
        # Small residuals do not show that σ is less. Denoising leaves the part of the noise that
        # passes for signal, and so does a rival with as many unknowns as there are shells.
        dispersion = max(np.median(variances[rows]), 1)
        is_off = np.log(dispersion) > 4 * np.sqrt(2 / (freedom * len(rows)))
        if is_off and not rival.model.options.sigma_free:
            values[rows] /= dispersion
        most = np.maximum(
            _ORDINARY_GAIN + 2 * added, np.quantile(abs(values[rows]), _ORDINARY_SHARE)
        )
        values[rows] = values[rows].clip(-most, most)
    return values


def to_simulate(fit: CompartmentFit, data: NDArray) -> Sample:
    """The voxels of a sample that `simulated` imitates. Those of a small one are repeated."""
    count = np.clip(2 * len(data), *_SIMULATED_VOXELS)
    rows = np.linspace(0, len(data) - 1, count).round().astype(int)
    return voxels_at(fit, data, rows[:, None])


def simulated(reference: CompartmentFit, data: NDArray) -> NDArray:
    """Noisy signals from the reference's own values, with the same samples missing."""
    fit, real = to_simulate(reference, data)
    options = fit.model.options
    spread = fit.sigma[..., None] / options.precision(fit.model.gtab)
    noise = spread * np.random.default_rng(1).standard_normal((2, *real.shape))
    if options.noise == "rician" and options.noise_floor is None:
        signal = np.hypot(fit.predict() + noise[0], noise[1])
    else:
        signal = expected_magnitude(fit, n_jobs=1) + noise[0]
    signal[~np.isfinite(real)] = np.nan
    return signal


def highest_null(rival: CompartmentFit, added: int) -> float:
    """A mean gain that neither bounds nor a fitted σ bring about in data without the effect."""
    count = len(rival.model.gtab)
    freedom = max(count - rival.n_parameters, 1) if rival.model.options.sigma_free else count
    return (added + 1) * count / freedom


def doubtful_regions(
    values: NDArray, labels: NDArray, null: Null, *, lenient: bool
) -> NDArray[np.bool_]:
    """The regions that a pilot's gains do not clear. If `lenient`, a hint in one is enough."""
    counts = np.bincount(labels)
    limits = null.limit(counts, _PILOT_ALARMS if lenient else _FALSE_ALARMS)
    everywhere = values.mean() > null.mean + null.margin - 2 * values.std() / np.sqrt(len(values))
    return everywhere | (np.bincount(labels, values) / counts > limits)


def failing_regions(
    values: NDArray, labels: NDArray, shares: NDArray, null: Null
) -> NDArray[np.bool_]:
    """The regions in which the gains reject the reference, or might, given that others do.

    `shares` are the regions' sizes over that of the tissue. If much of the tissue fails, a region
    is cleared only if it would have shown a failure like that of the rest.
    """
    counts = np.bincount(labels)
    means = np.bincount(labels, values) / counts
    rejected = means > null.limit(counts)
    if not (rejected.any() or values.mean() > null.limit(len(values))):
        return rejected
    excess, variance = means - null.mean, 2 * max(null.mean, 0.5)
    failing = rejected | (excess > np.maximum(3 * np.sqrt(variance / counts), null.margin))
    # A hint in a large region is no part of a small one's far plainer failure.
    is_hint = (
        ~rejected & (shares > _MUCH_OF_THE_TISSUE / 2) & (excess < excess.max() / _FAR_PLAINER)
    )
    failing &= ~is_hint
    if rejected.any() and shares @ failing < _MUCH_OF_THE_TISSUE:
        # The rest must then fail by itself, with each of its regions weighed by its size.
        weights = shares * ~failing / (shares @ ~failing)
        if weights @ means < null.limit(1 / np.sum(weights**2 / counts)):
            return failing
    typical = max(np.median(excess[labels]), null.margin)
    # The variance is that of a noncentral χ².
    return failing | (excess > typical - 3 * np.sqrt((variance + 4 * typical) / counts))


def moved_values(
    reference: CompartmentFit,
    rival: CompartmentFit,
    labels: NDArray,
    *,
    among: NDArray | bool = True,
    one_way: bool = False,
    errors: float = MOVE_IN_ERRORS,
) -> Moves:
    """For each quantity of both fits, the regions in which they differ by enough to matter.

    Only the regions `among` count. With `one_way`, most of a region's voxels must move, all up or
    all down. `errors` is the least move that matters, in standard errors.
    """
    found, counts, share = {}, np.bincount(labels), 0.5 if one_way else _MOVED_SHARE
    among = np.broadcast_to(among, counts.shape)

    def often(moves: NDArray, voters: NDArray) -> NDArray[np.bool_]:
        moved = np.bincount(labels, moves)
        if one_way or not (overall := moved[among].sum()) > share * voters[among].sum():
            return among & (moved > share * voters)
        # What moves in the tissue as a whole moves in each region that is not clearly unlike it.
        usual = overall / voters[among].sum()
        least = usual * voters - 3 * np.sqrt(usual * (1 - usual) * voters)
        return among & (moved > np.minimum(share * voters, least))

    for name, quantity in reference.quantities.items():
        if name not in rival.quantities or quantity.kind is Kind.NOISE:
            continue
        value, error = reference.maps[name].ravel(), reference.stderr[name].ravel()
        known, least = np.isfinite(error), least_move(quantity, value, error, errors)
        shift = (rival.maps[name].ravel() - value) * (error != 0)
        n_known, found[name] = np.bincount(labels, known).clip(counts / 4), counts < 0
        for moves in (shift > least, shift < -least) if one_way else (abs(shift) > least,):
            found[name] |= often(moves, counts)
            # The values that would otherwise pass for sound have a vote of their own.
            found[name] |= often(moves & known, n_known)
    return found


def least_move(
    quantity: Parameter | Derived, value: NDArray, error: NDArray, errors: float = MOVE_IN_ERRORS
) -> NDArray:
    """The smallest change of each value that matters."""
    # Near 0, a fraction's own size is no measure of what matters.
    size = np.maximum(value, 0.5) if quantity.kind is Kind.FRACTION else abs(value)
    least = np.maximum(errors * error, _LEAST_MOVE * size)
    return np.where(np.isfinite(error), least, _UNDETERMINED_MOVE * size)


def median_shifts(
    reference: CompartmentFit, rival: CompartmentFit, rows: NDArray[np.bool_]
) -> dict[str, float]:
    """For each quantity of both fits, its change in the median one of some voxels."""
    rows = rows & reference.fitted.ravel() & rival.fitted.ravel()
    return {
        name: float(np.median((rival.maps[name] - reference.maps[name]).ravel()[rows]))
        for name, quantity in reference.quantities.items()
        if name in rival.quantities and quantity.kind is not Kind.NOISE and rows.any()
    }


def decisive_names(fit: CompartmentFit) -> list[str]:
    """The fractions and radii that are not fixed."""
    parameters = fit.model.parameters
    return [n for n in varying_parameters(fit.model) if parameters[n].kind in _DECISIVE_KINDS]


def matters(fit: CompartmentFit, moves: Moves) -> bool:
    """Whether a fraction or radius moves."""
    return any(w.any() and fit.quantities[n].kind in _DECISIVE_KINDS for n, w in moves.items())


def moves_one_way(
    reference: CompartmentFit,
    rival: CompartmentFit,
    rows: NDArray[np.bool_],
    errors: float = MOVE_IN_ERRORS,
) -> bool:
    """Whether some voxels, taken together, have a fraction or radius that moves."""
    moves = moved_values(reference, rival, rows.astype(np.intp), one_way=True, errors=errors)
    return matters(reference, {name: where[1:] for name, where in moves.items()})


def is_steady(values: NDArray) -> bool:
    """Whether the mean of some gains stands clear of their own scatter."""
    return bool(values.sum() > _CLEAR_OF_SCATTER * values.std() * np.sqrt(len(values)))


def is_worse(values: NDArray, inflation: float) -> bool:
    """Whether differences of G between two rivals show the first to be the worse.

    Smoothing multiplies them by `inflation`, and leaves that many times fewer independent.
    """
    count = len(values)
    by_scatter = 4 * inflation + 3 * values.std() * np.sqrt(inflation * count)
    # The scatter of a few unlike voxels is no noise. A true model seldom loses by more than this.
    by_likelihood = inflation * (_DECISIVE_LOSS + 6 * np.sqrt(count) + count / 2)
    return bool(values.sum() < -min(by_scatter, by_likelihood))
