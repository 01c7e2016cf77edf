"""Fits that leave out outlying measurements and spoiled frames."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dipy_cmm as cmm
from dipy_cmm.models.spoiled_frames import spoiled_frames

GTAB, SIGMA, SHAPE = cmm.heart_protocol(), 20.0, (6, 6, 2)
MODEL = cmm.get_model("cylinder-pancake", GTAB, sigma=SIGMA)
TISSUE = {
    "ic_fraction": 0.6,
    "ic_diffusivity": 1.2e-3,
    "ic_radius": 7,
    "ec_diffusivity": 2.3e-3,
    "ec_diffusivity3": 1e-3,
}
SIGNAL = np.broadcast_to(MODEL.predict(TISSUE, S0=1000), (*SHAPE, len(GTAB)))
B0, WEIGHTED = np.flatnonzero(GTAB.bvals == 0), np.flatnonzero(abs(GTAB.bvals - 600) < 100)


def noisy(signal, seed=0):
    noise = np.random.default_rng(seed).normal(0, SIGMA, (2, *signal.shape))
    return np.hypot(signal + noise[0], noise[1])


def test_clean_voxels_keep_their_plain_fit():
    data = noisy(SIGNAL)
    plain, robust = MODEL.fit(data), MODEL.fit(data, robust=True)
    untouched = robust.outliers == 0
    assert untouched.mean() > 0.9
    assert not robust.spoiled_frames
    assert np.array_equal(robust.ic_radius[untouched], plain.ic_radius[untouched])
    assert not plain.left_out.any()


def test_judging_a_few_voxels_at_a_time_changes_nothing(monkeypatch):
    signal = SIGNAL.copy()
    signal[..., B0[2]] *= 0.7
    data = noisy(signal)
    whole = MODEL.fit(data, robust=True)
    monkeypatch.setattr("dipy_cmm.models.robust.SAMPLES_PER_CHUNK", len(GTAB))
    pieces = MODEL.fit(data, robust=True)
    assert whole.left_out[..., B0[2]].all()
    assert np.array_equal(pieces.left_out, whole.left_out)
    assert np.array_equal(pieces.ic_radius, whole.ic_radius)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.sets(st.integers(0, len(GTAB) - 1), min_size=1, max_size=12))
def test_a_voxel_is_fitted_as_if_its_spikes_were_missing(spikes):
    data = noisy(SIGNAL[0, 0, 0])
    data[list(spikes)] += 500
    fit = MODEL.fit(data, robust=True)
    assert set(np.flatnonzero(fit.left_out)) == spikes
    assert fit.ic_radius == pytest.approx(MODEL.fit(np.where(fit.left_out, np.nan, data)).ic_radius)


@pytest.mark.parametrize("options", [{}, {"sigma": None}, {"baseline": "b0"}])
def test_a_bad_b0_and_a_dropout_in_one_slice_are_left_out(options, tmp_path):
    signal = SIGNAL.copy()
    signal[..., B0[2]] *= 0.7
    signal[:3, :, 1, WEIGHTED[3]] *= 0.6
    data = np.asfortranarray(noisy(signal))
    fit = MODEL.with_options(**options).fit(data, robust=True)
    assert set(fit.spoiled_frames) == {(0, B0[2]), (1, B0[2]), (1, WEIGHTED[3])}
    assert np.median(fit.ic_fraction) == pytest.approx(0.6, abs=0.04)
    # A baseline that is read off its b=0 takes its other 60 measurements along.
    lost = fit.left_out.sum(axis=-1) + 60 * ("baseline" in options)
    assert np.median(len(GTAB) - lost - fit.n_samples) == 0
    assert not np.isnan(data).any()
    fit.save(tmp_path, np.eye(4))
    loaded = cmm.load_fit(tmp_path)
    assert loaded.spoiled_frames == fit.spoiled_frames
    assert np.array_equal(loaded.left_out, fit.left_out)


@pytest.mark.parametrize("name", ["ball", "tensor"])
def test_a_wrong_model_spoils_no_frame(name):
    assert not cmm.get_model(name, GTAB).fit(noisy(SIGNAL), robust=True).spoiled_frames


def test_maps_of_options_follow_the_voxels_that_are_refitted():
    radii = np.linspace(5, 9, np.prod(SHAPE)).reshape(SHAPE)
    data = noisy(MODEL.predict(TISSUE | {"ic_radius": radii}, S0=1000))
    data[1::2, ..., 40] += 600
    model = MODEL.with_options(fixed={"ic_radius": radii}, sigma=np.full(SHAPE, SIGMA))
    fit = model.fit(data, radii > 6, robust=True)
    assert fit.left_out[3, ..., 40].all()
    assert np.allclose(fit.ic_radius[radii > 6], radii[radii > 6])


def test_a_short_protocol_keeps_what_it_cannot_spare():
    directions = [[0, 0, 0], [1, 1, 0], [1, -1, 0], [1, 0, 1], [1, 0, -1], [0, 1, 1], [0, 1, -1]]
    gtab = cmm.pgse_table([0] + [1000] * 6, bvecs=np.divide(directions, 2**0.5))
    data = noisy(np.broadcast_to(1000 * np.exp(-1e-3 * gtab.bvals), (*SHAPE, 7)))
    data[..., 3] /= 3
    assert not cmm.get_model("tensor", gtab, sigma=SIGMA).fit(data, robust=True).outliers.any()


def test_models_that_are_compared_leave_out_the_same_measurements():
    data = noisy(SIGNAL[:2, :2])
    data[..., 40] += 600
    simple, full = cmm.select_model(
        [cmm.BallModel(GTAB, sigma=SIGMA), MODEL], data, robust=True
    ).fits
    assert full.left_out[..., 40].all()
    assert np.array_equal(simple.left_out, full.left_out)


def test_an_empty_mask_and_a_signal_without_noise_lose_nothing():
    assert not MODEL.fit(SIGNAL, np.zeros(SHAPE), robust=True).fitted.any()
    assert not MODEL.with_options(sigma=None).fit(SIGNAL, robust=True).outliers.any()


@pytest.mark.parametrize("sigma", [None, 2])
def test_outliers_that_drag_their_baseline_are_found(sigma):
    gtab, dips = cmm.breast_protocol(), [2, 6, 10, 14, 18]
    noise = np.random.default_rng(0).normal(0, 2, len(gtab)) / np.sqrt(gtab.averages)
    data = 1000 * np.exp(-gtab.bvals * 1e-4) + noise
    data[dips] = 300
    fit = cmm.get_model("ball", gtab, sigma=sigma).fit(data, robust=True)
    assert np.flatnonzero(fit.left_out).tolist() == dips


def test_one_voxels_outlier_does_not_spoil_a_small_slices_frame():
    gtab = cmm.pgse_table(np.repeat([0, 500, 1000], 10))
    residuals = np.random.default_rng(0).normal(size=(12, 30))
    residuals[:, 15] = np.r_[-300, np.tile([1.3, -1.3], 6)[1:]]
    signals, slices = np.full((12, 30), 400.0), np.zeros(12, int)
    assert not spoiled_frames(gtab, residuals, signals, slices, 1).any()
    residuals[:, 15] = -300
    assert np.flatnonzero(spoiled_frames(gtab, residuals, signals, slices, 1)).tolist() == [15]
