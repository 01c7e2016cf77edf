"""The noise of scans with no air in view, made here from NumPy's normal deviates."""

import numpy as np
import pytest
from dipy.denoise.localpca import mppca
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, signal
from scipy.spatial.transform import Rotation

from dipy_cmm import InputError, get_model, heart_protocol, pgse_table
from dipy_cmm.inference import measure_noise
from tests.scans import AVERAGES, GAINS, LESION, MASK, SERIES, VERDICT, X, clean_gland, magnitudes

CLEAN = clean_gland()
STATED = VERDICT.replace(averages=AVERAGES)


def spreads(estimate, gtab):
    return estimate.spread / get_model("ball", gtab, **estimate.options).options.precision(gtab)


@pytest.mark.parametrize("sigma", [4, 15, 30])
@pytest.mark.parametrize("outside", [1, 0], ids=["whole", "masked"])
def test_raw_magnitudes(sigma, outside):
    data = magnitudes(CLEAN, sigma) * np.where(MASK, 1, outside)[..., None]
    estimate = measure_noise(data, VERDICT, mask=MASK)
    assert estimate.options == {"sigma": pytest.approx(sigma, rel=0.04)}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("expected", [True, False])
def test_each_series_of_averaged_magnitudes_has_its_floor_and_spread(seed, expected):
    data = magnitudes(CLEAN, 40, AVERAGES, seed) * GAINS
    estimate = measure_noise(data, STATED, mask=MASK, magnitude_averages=expected)
    assert estimate.volume_floors(STATED) == pytest.approx(40 * GAINS, rel=0.05)
    assert spreads(estimate, STATED) == pytest.approx(40 * GAINS / AVERAGES**0.5, rel=0.05)
    assert "4 to 6 averages are of magnitudes" in estimate.notes[0]


def test_complex_averages_are_told_from_those_of_magnitudes():
    data = magnitudes(CLEAN, 40 / AVERAGES**0.5)
    estimate = measure_noise(data, STATED, mask=MASK, magnitude_averages=True)
    assert estimate.options == {"sigma": pytest.approx(40, rel=0.04)}


@pytest.mark.parametrize(("count", "sigma"), [(3, 30), (6, 40), (16, 50)])
def test_the_floor_is_found_when_nothing_states_the_averages(count, sigma):
    estimate = measure_noise(magnitudes(CLEAN, sigma, count), VERDICT, mask=MASK)
    assert estimate.volume_floors(VERDICT) == pytest.approx(sigma, rel=0.1)
    assert estimate.spread == pytest.approx(sigma / count**0.5, rel=0.04)


def test_shells_that_were_averaged_unequally_keep_one_floor():
    gtab = pgse_table(np.r_[0, np.repeat([50, 400, 800, 1400, 2000], 3)])
    counts = np.r_[1, np.repeat([1, 2, 4, 8, 12], 3)]
    clean = CLEAN[..., :1] * np.exp(-gtab.bvals * np.where(LESION, 0.7e-3, 1.3e-3)[..., None])
    estimate = measure_noise(magnitudes(clean, 12, counts), gtab, mask=MASK)
    assert estimate.volume_floors(gtab) == pytest.approx(12, rel=0.25)
    assert spreads(estimate, gtab)[4:] == pytest.approx(12 / counts[4:] ** 0.5, rel=0.1)


@pytest.mark.parametrize("nuisance", ["anisotropy", "interpolation", "pulsation"])
def test_what_is_not_noise_does_not_raise_the_floor(nuisance):
    rng, clean, shape = np.random.default_rng(1), CLEAN, None
    if nuisance == "anisotropy":
        powers = np.tile(1 + np.r_[0, 1, 1, 1] * 0.2 * rng.normal(size=(*MASK.shape, 4)), 5)
        unweighted = np.repeat(CLEAN[..., ::4], 4, axis=-1)
        clean = unweighted * (CLEAN / unweighted) ** powers
    elif nuisance == "pulsation":
        clean = CLEAN * (1 + 0.03 * rng.normal(size=CLEAN.shape))
    else:

        def shape(noise):
            smooth = ndimage.gaussian_filter(noise, 0.7, mode="wrap", axes=(0, 1))
            return smooth / smooth.std()

    estimate = measure_noise(magnitudes(clean, 15, shape=shape), VERDICT, mask=MASK)
    assert estimate.volume_floors(VERDICT) == pytest.approx(15, rel=0.1)


@pytest.mark.parametrize("air", [True, False])
@pytest.mark.parametrize(("counts", "option"), [(1, "sigma"), (6, "noise_floor")])
def test_noise_that_varies_across_the_image_is_mapped(air, counts, option):
    sigma = 12 * counts**0.5 * (1 + np.exp(-((X / 0.45) ** 2)))
    data = magnitudes(CLEAN * (MASK | (not air))[..., None], sigma[..., None], counts)
    gtab = VERDICT.replace(averages=counts)
    estimate = measure_noise(data, gtab, mask=MASK, magnitude_averages=True)
    assert np.quantile(abs(estimate.options[option] / sigma - 1)[MASK], 0.9) < 0.12


def test_tissue_may_be_noisier_than_even_air():
    data = magnitudes(CLEAN * MASK[..., None], np.where(MASK, 24, 12)[..., None])
    estimate = measure_noise(data, VERDICT, mask=MASK)
    assert estimate.options == {"sigma": pytest.approx(24, rel=0.05)}


@pytest.mark.parametrize(("air", "sigma"), [(True, 15), (False, 15), (False, 7)])
def test_real_valued_data_is_fitted_by_least_squares(air, sigma):
    noise = sigma * np.random.default_rng(0).normal(size=CLEAN.shape)
    estimate = measure_noise(CLEAN * (MASK | (not air))[..., None] + noise, VERDICT, mask=MASK)
    assert estimate.options == {"noise": "gaussian", "sigma": pytest.approx(sigma, rel=0.04)}


@pytest.mark.parametrize("order", [3, 5])
def test_a_few_negatives_from_interpolation_do_not_make_data_real(order):
    volumes = np.moveaxis(magnitudes(CLEAN * MASK[..., None], 15), 3, 0)
    data = np.stack([ndimage.shift(v, (0.4, 0.3, 0), order=order, mode="wrap") for v in volumes], 3)
    assert data.min() < 0
    estimate = measure_noise(data, VERDICT, mask=MASK)
    assert estimate.kind != "real"
    assert estimate.floor == pytest.approx(15, rel=0.2)


@pytest.mark.parametrize("air", [True, False])
def test_nor_do_those_from_a_fourier_shift(air):
    spectrum = np.fft.fftn(magnitudes(CLEAN * (MASK | (not air))[..., None], 30))
    data = np.fft.ifftn(ndimage.fourier_shift(spectrum, (0.4, 0.4, 0, 0))).real
    assert measure_noise(data, VERDICT, mask=MASK).kind != "real"


def test_what_a_denoiser_leaves_is_not_taken_for_the_noise():
    denoised = mppca(
        magnitudes(CLEAN, 25)[8:32, 8:32], patch_radius=[2, 2, 1], suppress_warning=True
    )
    estimate = measure_noise(denoised, VERDICT)
    assert estimate.denoised
    assert estimate.options["sigma"] == pytest.approx(25, rel=0.25)
    assert estimate.options["noise_floor"] == estimate.options["sigma"]


@pytest.mark.parametrize("directions", [1, 3])
@pytest.mark.parametrize(("counts", "sigma"), [(1, 16), (AVERAGES, 40)])
def test_the_mean_of_several_directions_keeps_the_floor(directions, counts, sigma):
    rows, counts = np.arange(20) % 4 < 2, counts * np.ones(20, dtype=int)
    gtab = VERDICT.replace(bvecs=None, averages=counts)[rows]
    data = magnitudes(CLEAN, sigma, counts * np.where(VERDICT.bvals > 0, directions, 1))[..., rows]
    estimate = measure_noise(data, gtab, mask=MASK, magnitude_averages=True)
    assert estimate.volume_floors(gtab)[gtab.bvals > 1000] == pytest.approx(sigma, rel=0.1)


def test_a_copied_volume_does_no_harm():
    data = magnitudes(CLEAN, 15)
    data[..., 2] = data[..., 1]
    assert measure_noise(data, VERDICT).options == {"sigma": pytest.approx(15, rel=0.04)}


def test_series_at_one_echo_time_are_measured_apart():
    gtab, data = VERDICT.replace(echo_time=0.08), magnitudes(CLEAN, 8 * GAINS)
    estimate = measure_noise(data, gtab, mask=MASK, series=SERIES)
    assert spreads(estimate, gtab) == pytest.approx(8 * GAINS, rel=0.08)
    with pytest.raises(InputError, match="one label for each"):
        measure_noise(data, gtab, series=[0, 1])


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (CLEAN, "behaves as noise"),
        (magnitudes(CLEAN, 15)[18:22, 18:22], "too few voxels"),
        (magnitudes(CLEAN, 15) / magnitudes(CLEAN, 15)[..., :1], "normalised"),
    ],
)
def test_the_notes_say_why_nothing_was_measured(data, reason):
    estimate = measure_noise(data, VERDICT)
    assert estimate.options == {}
    assert reason in estimate.notes[0]


@settings(max_examples=8)
@given(st.floats(-6, 9), st.permutations(range(20)))
def test_neither_units_nor_the_order_of_volumes_matter(exponent, order):
    data = magnitudes(CLEAN, 40, AVERAGES)[..., order] * GAINS[order] * 10**exponent
    floors = measure_noise(data, STATED[order], magnitude_averages=True).volume_floors(
        STATED[order]
    )
    assert floors == pytest.approx(40 * GAINS[order] * 10**exponent, rel=0.05)


def fibres():
    """A slab of turning fibres, on a third of the heart's volumes, with nothing around it."""
    gtab, (x, y, _) = heart_protocol()[np.arange(0, 305, 3)], np.indices((24, 24, 5))
    frames = Rotation.from_euler("xz", np.column_stack([x.ravel(), y.ravel()]) * [0.2, 0.1])
    tissue = {"ic_fraction": 0.6, "ic_radius": 7, "ic_diffusivity": 1.2e-3}
    tissue |= {"ec_diffusivity": 2.3e-3, "ec_diffusivity3": 1e-3}
    rows = get_model("cylinder-pancake", gtab).predict(tissue, evecs=frames.as_matrix())
    return 1000 * rows.reshape(*x.shape, -1), gtab


def from_the_other_volumes(image):
    """Each volume as the others predict it, which is the idea of Patch2Self."""
    rows = image.reshape(-1, image.shape[-1])
    centred = rows - rows.mean(axis=0)
    inverse = np.linalg.inv(centred.T @ centred)
    return (rows - centred @ inverse / np.diag(inverse)).reshape(image.shape)


@pytest.mark.parametrize("sigma", [15, 50])
@pytest.mark.parametrize(
    "denoise",
    [
        lambda image: ndimage.gaussian_filter(image, (0.6, 0.6, 0.6, 0)),
        lambda image: ndimage.gaussian_filter(image, (1.2, 1.2, 0, 0)),
        from_the_other_volumes,
    ],
    ids=["light blur", "blur in the plane", "regression"],
)
def test_the_raw_sigma_is_found_after_denoising(denoise, sigma):
    clean, gtab = fibres()
    options = measure_noise(denoise(magnitudes(clean, sigma)), gtab).options
    # Some signal passes for noise in so few volumes, which errs on the side of caution.
    assert 0.8 * sigma < np.median(options["noise_floor"]) < 1.6 * sigma
    assert 0.8 * sigma < np.median(options["sigma"]) < 1.6 * sigma


@pytest.mark.parametrize("count", [24, 44, 102])
def test_smooth_tissue_is_not_taken_for_smoothed_noise(count):
    clean, gtab = fibres()
    rows = np.linspace(0, len(gtab) - 1, count).astype(int)
    assert measure_noise(clean[..., rows], gtab[rows]).options == {}
    assert (measure_noise(magnitudes(clean, 3)[..., rows], gtab[rows]).floor or 0) < 4.5


def test_zero_filling_is_not_taken_for_smoothing():
    data = magnitudes(CLEAN, 40, AVERAGES)
    data = signal.resample(signal.resample(data, 60, axis=0), 60, axis=1)
    assert not measure_noise(data, STATED, magnitude_averages=True).denoised


def test_a_blur_widens_the_errors_at_a_lesions_edge():
    blurred = ndimage.gaussian_filter(magnitudes(CLEAN, 3), (1, 1, 0, 0))
    options = measure_noise(blurred, VERDICT, mask=MASK).options
    edge = LESION & ~ndimage.binary_erosion(LESION, border_value=1)
    assert np.median(options["sigma"][edge]) > 2 * np.median(options["sigma"][MASK])
    assert np.ptp(options["noise_floor"]) < np.median(options["noise_floor"]) < 6
