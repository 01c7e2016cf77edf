import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import dipy_cmm as cmm
from dipy_cmm import _engine
from dipy_cmm._engine.layout import Gaussians, Neighbourhood, Sites
from dipy_cmm._support.errors import InputError
from dipy_cmm.models import draw_tissue
from dipy_cmm.models.estimator import Status
from dipy_cmm.models.priors.mixture import Mixture
from dipy_cmm.models.priors.splitting import best_cut
from dipy_cmm.models.priors.update import improved
from dipy_cmm.simulation import add_rician_noise

CLINICAL = cmm.pgse_table(
    np.outer([90, 500, 1500, 2000, 3000], [0, 1, 1, 1]).ravel(),
    bvecs=np.tile(np.eye(4, 3, -1), (5, 1)),
    small_delta=np.repeat([0.004, 0.011, 0.024, 0.014, 0.019], 4),
    big_delta=np.repeat([0.024, 0.031, 0.044, 0.034, 0.039], 4),
    echo_time=np.repeat([0.05, 0.065, 0.09, 0.071, 0.08], 4),
)
MODEL = cmm.get_model("verdict-isotropic", CLINICAL)
LESION = np.zeros((40, 40, 2), dtype=bool)
LESION[10:15, 20:25] = True


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


def covered(fit, name, truth):
    low, high = fit.interval(name)
    return np.mean((low < truth[name]) & (truth[name] < high))


@pytest.fixture(scope="module")
def gland():
    rng = np.random.default_rng(0)
    wave = np.sin(np.arange(40) / 4)[:, None, None] * np.ones(LESION.shape)
    truth = {
        "ic_fraction": np.where(LESION, 0.55, 0.2) + 0.07 * wave,
        "ic_radius": np.where(LESION, 7.0, 9.0) + 0.5 * rng.normal(size=LESION.shape),
        "stick_fraction": 0.12 + 0.02 * rng.normal(size=LESION.shape),
    }
    data = add_rician_noise(MODEL.predict(truth), 0.05, seed=1)
    fits = {prior: MODEL.fit(data, prior=prior) for prior in (None, "learned", "spatial")}
    return truth, data, fits


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.floats(-0.5, 1.5), st.floats(0.01, 0.25))
def test_a_cut_gaussian_has_scipys_moments(mean, deviation):
    nothing = Sites(np.zeros((1, 1)), *np.zeros((2, 1, 1, 1)), np.zeros((1, 1, 1, 1)))
    prior = Gaussians(np.full((1, 1), mean), np.full((1, 1, 1), deviation**-2))
    found = _engine.single.combine(nothing, prior)
    exact = stats.truncnorm(-mean / deviation, (1 - mean) / deviation, mean, deviation)
    assert abs(found.mean.item() - exact.mean()) < 0.05 * exact.std()
    assert np.sqrt(found.covariance.item()) == pytest.approx(exact.std(), rel=0.08)


def test_a_site_times_a_gaussian_matches_quadrature():
    information, precision = np.array([[300.0, 200], [200, 200]]), np.diag([40.0, 90])
    centre, gradient, mean = np.array([[0.1, 0.9], [6, -3], [0.3, 0.8]])
    axis = (np.arange(600) + 0.5) / 600
    points = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    steps = points - centre
    density = np.exp(-1.5 - steps @ gradient - np.sum(steps @ information * steps, axis=1) / 2)
    prior = stats.multivariate_normal(mean, np.linalg.inv(precision)).pdf(points)
    density *= prior / prior.mean()
    site = Sites(*(np.array([[part]]) for part in (1.5, centre, gradient, information)))
    found = _engine.single.combine(site, Gaussians(mean[None], precision[None]))
    assert found.log_evidence.item() == pytest.approx(np.log(density.mean()), abs=0.02)
    np.testing.assert_allclose(found.mean[0, 0], np.average(points, 0, density), atol=0.003)
    np.testing.assert_allclose(found.covariance[0, 0], np.cov(points.T, aweights=density), 0.1)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(1, 70), st.integers(1, 6), st.integers(0, 1000))
def test_the_sums_of_a_mixture_follow_bayess_rule(count, size, seed):
    rng, identity = np.random.default_rng(seed), np.eye(size)
    centres, means = (rng.normal(0.5, 0.02, (n, size)) for n in (count, 2))
    shares, noise, spread = np.array([0.6, 0.3]), 0.03**2, 0.02**2
    information = np.tile(identity / noise, (count, 1, 1, 1))
    sites = Sites(np.zeros((count, 1)), centres[:, None], np.zeros((count, 1, size)), information)
    classes = Gaussians(means, np.stack([identity / spread] * 2))
    sums = _engine.single.tally(sites, classes, np.zeros(2, np.intp), shares, np.full(count, -3.0))

    gaps, kept = centres[:, None] - means, spread / (spread + noise)
    odds = shares * (1 - kept) ** (size / 2) * np.exp(-np.sum(gaps**2, 2) / 2 / (spread + noise))
    evidence = odds.sum(axis=1) + np.exp(-3)
    weights, offsets = odds / evidence[:, None], kept * gaps
    np.testing.assert_allclose(sums.log_evidence, np.log(evidence), atol=1e-3)
    np.testing.assert_allclose(sums.sizes, weights.sum(axis=0), rtol=1e-3)
    np.testing.assert_allclose(sums.offsets, np.einsum("vk,vki->ki", weights, offsets), atol=1e-4)
    scatter = np.einsum("vk,vki,vkj->kij", weights, offsets, offsets)
    np.testing.assert_allclose(sums.scatter, scatter, atol=1e-6)
    covariance = np.multiply.outer(sums.sizes, kept * noise * identity)
    np.testing.assert_allclose(sums.covariance, covariance, atol=1e-6)


def test_a_voxel_hears_its_neighbours_through_their_departure():
    rng, count, departure = np.random.default_rng(0), 21, np.array([[2e-3, 1e-3], [1e-3, 3e-3]])
    roots, pulls = rng.normal(0, 20, (count, 2, 2)), rng.normal(0, 100, (count, 2))
    information, means = roots @ roots.mT, rng.uniform(0, 1, (count, 2))
    hood = Neighbourhood(
        grid=np.r_[-1, :count, -1].astype(np.int32),
        places=np.arange(count) + 1,
        steps=np.array([-1, 1]),
        weights=np.array([0.3, 1]),
        stiffness=np.linalg.inv(departure),
        messages=np.c_[pulls, information.reshape(count, 4)].astype(np.float32),
        estimates=np.c_[means, np.full((count, 2), 1e-8)].astype(np.float32),
    )
    rows, around = np.arange(count, dtype=np.int32), 0.3 * np.eye(count, k=-1) + np.eye(count, k=1)
    both = np.tensordot(around, np.dstack([pulls, information]), 1)
    both = np.linalg.solve(np.eye(2) + both[..., 1:] @ departure, both)
    sites = _engine.single.listen(hood, rows, False)
    np.testing.assert_allclose(sites.information[:, 0], both[..., 1:], atol=0.05)
    np.testing.assert_allclose(sites.information[:, 1], both[..., 1:] + information, atol=0.05)
    gradient = np.einsum("vij,vj->vi", both[..., 1:], means) - both[..., 0]
    np.testing.assert_allclose(sites.gradient[:, 0], gradient, atol=0.05)
    # These estimates differ by thousands of standard errors, so every step crosses an edge.
    assert abs(_engine.single.listen(hood, rows, True).information[:, 0]).max() < 1e-3


@pytest.mark.parametrize("share", [0.5, 0.1])
def test_a_cut_parts_two_groups_and_spares_one(share):
    rng = np.random.default_rng(0)
    means, second = rng.normal(size=(2000, 3)), rng.random(2000) < share
    assert best_cut(means, np.ones(2000), np.eye(3)).promise < 10
    means += np.outer(second, [4, -4, 2])
    promise, beyond = best_cut(means, np.ones(2000), np.linalg.inv(np.cov(means.T)))
    assert promise > 50
    assert abs(np.corrcoef(beyond, second)[0, 1]) > 0.9


def test_a_value_that_the_data_leaves_open_has_the_interval_of_its_bounds():
    fixed = {"ic_fraction": 0, "stick_fraction": 0.1}
    model = MODEL.with_options(bounds={"ic_fraction": (0, 1e-4)}, fixed={"stick_fraction": 0.1})
    data = add_rician_noise(MODEL.predict(fixed | {"ic_radius": 5}), 0.05, seed=0)
    low, high = model.fit(data, prior={"ic_radius": (9, 1)}).interval("ic_fraction")
    assert low < 0.06e-4 < 0.94e-4 < high


def test_intervals_hold_where_the_likelihood_is_a_curved_valley():
    # Cells this large look much like the free water around them.
    model, rng = cmm.BallSphereModel(cmm.breast_protocol()), np.random.default_rng(8)
    laws = {"ic_fraction": (0.67, 0.05), "ic_radius": (11.6, 0.45)}
    laws |= {"ic_diffusivity": (8.2e-4, 1.2e-4), "ec_diffusivity": (4.3e-4, 9e-5)}
    truth = {name: rng.normal(*law, 1000) for name, law in laws.items()}
    data = add_rician_noise(model.predict(truth), 0.02 / np.sqrt(model.gtab.averages), seed=9)
    fit = model.fit(data, prior="learned")
    assert min(covered(fit, name, truth) for name in truth) > 0.88


@pytest.mark.parametrize("prior", ["learned", "spatial"])
def test_pooling_lowers_the_error_and_keeps_a_lesion(gland, prior):
    truth, _, fits = gland
    fit = fits[prior]
    for name in ("ic_fraction", "ic_radius"):
        errors = [rms(each.params[name] - truth[name]) for each in (fits[None], fit)]
        assert errors[0] > 2.5 * errors[1]
        assert covered(fit, name, truth) > 0.85
    found, true = (
        f[LESION].mean() - f[~LESION].mean() for f in (fit.ic_fraction, truth["ic_fraction"])
    )
    assert found == pytest.approx(true, rel=0.2)
    cells = truth["ic_fraction"] / (4 / 3 * np.pi * (truth["ic_radius"] / 1e3) ** 3)
    assert fit.ic_cellularity.mean() == pytest.approx(cells.mean(), rel=0.35)
    np.testing.assert_allclose(fit.ic_fraction + fit.ec_fraction + fit.stick_fraction, 1)
    assert np.median(fit.prior_share["ic_radius"]) > 0.7
    assert np.mean(fit.log_likelihood < fits[None].log_likelihood + 0.01) > 0.99


def test_neighbours_help_only_where_there_is_spatial_order(gland):
    truth, data, fits = gland
    errors = {p: rms(fits[p].ic_fraction - truth["ic_fraction"]) for p in ("learned", "spatial")}
    assert errors["spatial"] < 0.9 * errors["learned"]
    order = np.random.default_rng(2).permutation(LESION.size).reshape(LESION.shape)
    shuffled = MODEL.fit(data.reshape(-1, 20)[order], prior="spatial")
    assert rms(shuffled.ic_fraction - truth["ic_fraction"].ravel()[order]) < 1.1 * errors["learned"]


def test_chunks_threads_and_memory_order_change_nothing(gland):
    _, data, fits = gland
    other = MODEL.fit(np.asfortranarray(data), prior="spatial", chunk_size=333, n_jobs=2)
    np.testing.assert_allclose(other.ic_radius, fits["spatial"].ic_radius, rtol=1e-3)


def test_an_oriented_model_learns_too():
    model, rng = cmm.CylinderPancakeModel(cmm.heart_protocol()), np.random.default_rng(3)
    truth = {"ic_fraction": rng.normal(0.6, 0.02, 300), "ic_radius": rng.normal(7, 0.2, 300)}
    truth |= {"ic_diffusivity": 1.2e-3, "ec_diffusivity": 2.4e-3, "ec_diffusivity3": 1e-3}
    evecs = stats.special_ortho_group.rvs(3, 300, random_state=4)
    data = add_rician_noise(model.predict(truth, evecs=evecs), 0.1, seed=5)
    plain, pooled = model.fit(data), model.fit(data, prior="learned")
    for name in ("ic_fraction", "ic_radius"):
        assert rms(pooled.params[name] - truth[name]) < rms(plain.params[name] - truth[name]) / 2
        assert covered(pooled, name, truth) > 0.85
    assert np.median(abs(np.sum(pooled.evecs[..., 0] * evecs[..., 0], axis=1))) > 0.98


@pytest.mark.parametrize("prior", ["learned", "spatial", {"ic_radius": (12, 3)}])
def test_clean_data_owes_nothing_to_the_prior(prior):
    rng = np.random.default_rng(6)
    truth = {"ic_fraction": rng.uniform(0.2, 0.7, 200), "ic_radius": rng.uniform(5, 11, 200)}
    fit = MODEL.fit(MODEL.predict(truth | {"stick_fraction": 0.1}), prior=prior)
    np.testing.assert_allclose(fit.ic_radius, truth["ic_radius"], rtol=0.01)
    assert np.median(fit.prior_share["ic_radius"]) < 0.05


@pytest.mark.parametrize("seed", range(6))
def test_a_heart_without_noise_can_be_pooled(seed):
    model = cmm.CylinderPancakeModel(cmm.heart_protocol())
    truth, evecs = draw_tissue(model, 100, seed=seed)
    fit = model.fit(model.predict(truth, evecs=evecs), prior="learned")
    assert np.median(abs(fit.ic_fraction - truth["ic_fraction"])) < 0.01


@pytest.mark.parametrize("prior", ["learned", "spatial"])
def test_clean_data_that_leaves_the_axis_open_can_be_pooled(prior):
    model = cmm.get_model("cylinderGDR-ball", CLINICAL, noise="gaussian")
    for seed in range(12):
        truth, evecs = draw_tissue(model, 100, seed=seed)
        data = add_rician_noise(model.predict(truth, evecs=evecs), 1e-5, seed=seed)
        fit = model.fit(data.reshape(10, 10, -1), prior=prior)
        assert np.isfinite(fit.ic_radius).all()


def test_a_stated_prior_gives_the_posterior_of_quadrature():
    fixed = {"ic_fraction": 0.4, "stick_fraction": 0.1, "s0": 1}
    gtab = cmm.pgse_table(
        CLINICAL.bvals, bvecs=CLINICAL.bvecs, small_delta=0.015, big_delta=0.035, echo_time=0.07
    )
    model = cmm.get_model("verdict-isotropic", gtab, fixed=fixed, noise="gaussian", sigma=0.1)
    data, radii = model.predict({"ic_radius": 7}), np.linspace(2, 16, 1000)
    cost = np.sum((model.predict({"ic_radius": radii}) - data) ** 2, axis=1) / 0.1**2 / 2
    density = np.exp(-cost) * stats.norm.pdf(radii, 9, 0.8)
    mean = np.average(radii, weights=density)
    deviation = np.sqrt(np.average((radii - mean) ** 2, weights=density))
    fit = model.fit(data, prior={"IC_radius": (9, 0.8)})
    assert abs(fit.ic_radius - mean) < 0.1 * deviation
    assert fit.stderr["ic_radius"] == pytest.approx(deviation, rel=0.1)
    assert fit.prior_share["ic_radius"] == pytest.approx(deviation**2 / 0.8**2, abs=0.08)
    posterior = model.sample(data, prior={"ic_radius": (9, 0.8)}, n_samples=5000)
    assert abs(posterior.mean["ic_radius"] - mean) < 0.15 * deviation
    assert posterior.std["ic_radius"] == pytest.approx(deviation, rel=0.1)


@pytest.mark.parametrize("prior", ["learned", "spatial"])
def test_the_sampler_refuses_a_learned_prior(prior):
    with pytest.raises(InputError, match=f"cannot use a {prior} prior"):
        MODEL.sample(np.ones(20), prior=prior)


def test_what_no_voxel_shows_keeps_a_wide_interval():
    signal = MODEL.predict({"ic_fraction": 0, "ic_radius": 5, "ec_fraction": 0.8})
    fit = MODEL.fit(add_rician_noise(np.tile(signal, (300, 1)), 0.002, seed=7), prior="learned")
    low, high = fit.interval("ic_radius")
    assert np.median(high - low) > 8


@pytest.mark.parametrize("prior", ["learned", "spatial", {"ic_radius": (9, 1)}])
def test_empty_voxels_missing_samples_and_tiny_masks(gland, prior):
    data = gland[1][:6, :6].copy()
    data[0, 0], data[1, 1], data[2, 2, :, 5] = 0, np.nan, np.nan
    fit = MODEL.fit(data, prior=prior)
    assert np.all(fit.status[[0, 1], [0, 1]] == Status.UNUSABLE)
    assert np.isfinite(fit.ic_radius).sum() == fit.fitted.sum() == 68
    assert not MODEL.fit(data, np.zeros((6, 6, 2)), prior=prior).fitted.any()
    assert 0 < MODEL.fit(data[3, 3, 0], prior=prior).ic_fraction < 1


@pytest.mark.parametrize(
    "options",
    [
        {"baseline": "b0", "noise": "gaussian"},
        {"baseline": "t2"},
        {"sigma": 0.05, "noise_floor": 0.05},
    ],
)
def test_other_estimators(gland, options):
    truth, data, _ = gland
    fit = MODEL.with_options(**options).fit(data[:16], prior="learned")
    assert rms(fit.ic_fraction - truth["ic_fraction"][:16]) < 0.08


def test_a_pooled_fit_is_saved_whole(gland, tmp_path):
    fit = MODEL.fit(gland[1][:4], prior={"ic_radius": (9, 1)})
    fit.save(tmp_path, np.eye(4))
    loaded = cmm.load_fit(tmp_path)
    assert loaded.settings["prior"] == {"ic_radius": (9, 1)}
    np.testing.assert_array_equal(loaded.interval("ic_radius"), fit.interval("ic_radius"))
    np.testing.assert_array_equal(loaded.prior_share["ic_radius"], fit.prior_share["ic_radius"])
    assert not gland[2][None].prior_share


@pytest.mark.parametrize(
    ("prior", "cause"),
    [
        ("lerned", "learned, spatial"),
        (True, "must be"),
        ({}, "no parameter"),
        ({"ic_radius": 8}, "two numbers"),
        ({"ic_radius": (8, 0)}, "positive"),
        ({"ic_radius": (8e-6, 1e-6)}, "implausible"),
        ({"ic_radius": (30, 2)}, "outside its bounds"),
        ({"ec_diffusivity": (2e-3, 1e-4)}, "fixed"),
    ],
)
def test_a_bad_prior_names_its_cause(prior, cause):
    with pytest.raises(InputError, match=cause):
        MODEL.fit(np.ones(20), prior=prior)


def test_a_flat_class_that_takes_every_voxel_leaves_the_others_a_share():
    mixture = Mixture.flat(2).with_class(0.5, np.full(2, 0.5), 0.01 * np.eye(2))
    sites = Sites(np.full((4, 1), 500.0), *np.zeros((2, 4, 1, 2)), np.zeros((4, 1, 2, 2)))
    learned = mixture.gaussians(slice(1, None))
    sums = _engine.single.tally(sites, learned, np.arange(1), np.ones(1), np.zeros(4))
    shares = improved(mixture, sums).shares
    assert shares.min() > 0
    assert shares.sum() == pytest.approx(1)


def test_a_curved_valley_does_not_feign_precision():
    b = np.linspace(0, 2900, 7)
    timings = ({"small_delta": 0.02, "big_delta": big, "echo_time": 0.1} for big in (0.025, 0.07))
    gtab = cmm.join_tables([cmm.pgse_table(b, **timing) for timing in timings])
    model = cmm.get_model("impulsed", gtab, sigma=0.01)
    truth = {"ic_fraction": 0.55, "ic_radius": 6, "ic_diffusivity": 1.5e-3, "ec_diffusivity": 12e-4}
    data = add_rician_noise(np.tile(model.predict(truth), (1500, 1)), 0.01, seed=0)
    fit = model.fit(data, prior="learned")
    assert min(covered(fit, name, truth) for name in truth) > 0.6


def test_a_radius_that_only_many_voxels_determine_stays_unmarked():
    signal = MODEL.predict({"ic_fraction": 0.12, "ic_radius": 9, "stick_fraction": 0.1})
    data = add_rician_noise(np.tile(signal, (3000, 1)), 0.1, seed=0)
    fit = MODEL.fit(data, prior="learned")
    assert np.mean(fit.marks["ic_radius"] > 0) < 0.2
    assert covered(fit, "ic_radius", {"ic_radius": 9}) > 0.8
