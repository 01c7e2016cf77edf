import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import expm
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

import dipy_cmm as cmm
from dipy_cmm._support.errors import InputError
from dipy_cmm.inference import check_assumptions
from dipy_cmm.inference.assumptions import evidence
from dipy_cmm.inference.assumptions.evidence import Null, failing_regions
from dipy_cmm.models import Mark, Status
from dipy_cmm.report import findings
from dipy_cmm.simulation import add_rician_noise

GTAB, SIGMA = cmm.heart_protocol(), 0.02
MODEL = cmm.CylinderPancakeModel(GTAB, sigma=SIGMA)
HEART = {"ic_fraction": 0.62, "ic_radius": 7.0, "ic_diffusivity": 1.2e-3}
HEART |= {"ec_diffusivity": 2.3e-3, "ec_diffusivity3": 1e-3}
CELLS = {"ic_fraction": 0.6, "ic_radius": 6.0, "ic_diffusivity": 1e-3, "ec_diffusivity": 2e-3}


def noisy(signal, shape=(10, 10), sigma=SIGMA):
    return add_rician_noise(np.broadcast_to(signal, (*shape, signal.shape[-1])), sigma, seed=0)


def with_t2(difference):
    return MODEL.with_options(relaxation="separate").predict(
        HEART | {"ic_r2_difference": difference}
    )


def is_dependent(fit, name="ic_fraction"):
    return fit.marks[name] & Mark.MODEL_DEPENDENT > 0


def spheres_table(cycles):
    """Pulses at two diffusion times, and a long lobe that oscillates `cycles` times."""
    b = np.tile(np.linspace(0, 1500, 7), 3)
    small, big, n = np.repeat([[0.01, 0.01, 0.04], [0.03, 0.1, 0.045], [0, 0, cycles]], 7, axis=1)
    timing = {"small_delta": small, "big_delta": big, "cycles": n, "echo_time": 0.12}
    return cmm.pgse_table(b, bvecs=np.tile([0, 1, 0], (len(b), 1)), **timing)


@pytest.fixture(scope="module")
def unequal_t2():
    data = noisy(with_t2(19))
    fit = MODEL.fit(data)
    return fit, data, findings(fit, data), check_assumptions(fit, data)


def test_sound_tissue_is_left_alone():
    data = noisy(MODEL.predict(HEART))
    fit = MODEL.fit(data)
    status = fit.status.copy()
    check = check_assumptions(fit, data)
    assert not check.failed
    assert check.extended is None
    assert {"sealed_walls", "shared_t2", "one_size", "simple_outside"} <= set(check.tested)
    assert np.array_equal(fit.status, status)


def test_separate_t2_is_marked_and_mended(unequal_t2):
    fit, data, _, check = unequal_t2
    assert check.failed == ("shared_t2",)
    assert is_dependent(fit).all()
    assert is_dependent(fit, "ic_radius").all()
    assert np.all(fit.status & Status.MODEL_DEPENDENT)
    assert not is_dependent(fit, "sigma").any()
    assert np.median(check.extended.fit(data).ic_fraction) == pytest.approx(0.62, abs=0.04)


def test_the_cause_replaces_the_advice_to_move_a_bound(unequal_t2, tmp_path):
    fit, data, before, _ = unequal_t2
    after = findings(fit, data)
    assert "--bounds" in " ".join(before)
    assert "--bounds" not in " ".join(after)
    assert after[0].startswith("The data prefers separate T2")
    assert (
        f"{np.median(fit.ic_fraction):.2f}, {np.median(fit.ic_radius):.1f} µm as fitted" in after[0]
    )
    fit.save(tmp_path, np.eye(4))
    assert findings(cmm.load_fit(tmp_path), data)[0] == after[0]


def test_marks_go_only_to_a_fit_of_the_same_shape(unequal_t2):
    fit, _, _, check = unequal_t2
    with pytest.raises(InputError, match="shape"):
        check.mark(fit[:3])


def test_a_spread_of_sizes_keeps_the_users_constraints(tmp_path):
    data = noisy(cmm.CylinderGDRPancakeModel(GTAB).predict(HEART | {"ic_radius_shape": 3}))
    options = {
        "sigma": np.full((10, 10), SIGMA),
        "fixed": {"ic_diffusivity": np.full((10, 10), 1.2e-3)},
    }
    fit = MODEL.with_options(**options).fit(data)
    check = check_assumptions(fit, data)
    assert check.failed == ("one_size",)
    assert not is_dependent(fit, "ic_diffusivity").any()
    check.extended.fit(data).save(tmp_path, np.eye(4))
    extended = cmm.load_fit(tmp_path)
    assert extended.model.name == "cylinderGDR-pancake"
    assert extended.model.parameters["ec_diffusivity"].bounds == (2e-3, 3e-3)
    assert np.allclose(extended.ic_diffusivity, 1.2e-3)
    assert np.median(extended.ic_fraction) == pytest.approx(0.62, abs=0.04)


def test_a_bound_that_is_the_cause_is_still_named():
    data = noisy(MODEL.predict(HEART | {"ec_diffusivity": 1.5e-3}))
    fit = MODEL.fit(data)
    assert not check_assumptions(fit, data).failed
    assert "--bounds ec_diffusivity" in findings(fit, data)[0]


def test_a_lesion_is_judged_apart():
    lesion = np.zeros((40, 40), dtype=bool)
    lesion[10:16, 20:26] = True
    model = cmm.BallSphereModel(spheres_table(2), sigma=0.005)
    clean = model.with_options(exchange=True).predict(CELLS | {"exchange_rate": 20.0 * lesion})
    data = noisy(clean, lesion.shape, 0.005)
    fit = model.with_options(restriction="exact").fit(data)
    assert check_assumptions(fit, data).failed == ("sealed_walls",)
    assert is_dependent(fit)[lesion].mean() > 0.8
    assert is_dependent(fit)[~lesion].mean() < 0.1

    again = check_assumptions(fit, data, ~lesion)
    assert not again.failed
    assert not is_dependent(fit).any()


def test_oscillations_passed_off_as_pulses_are_named():
    data = noisy(cmm.BallSphereModel(spheres_table(2)).predict(CELLS), sigma=0.01)
    fit = cmm.BallSphereModel(spheres_table(0)).fit(data)
    check = check_assumptions(fit, data)
    assert check.failed == ("pulses",)
    assert check.extended is None
    assert "δ = 40, Δ = 45 ms" in findings(fit, data)[0]


def test_exact_walls_count_unless_the_data_prefers_the_approximation():
    for restriction, failed in (("exact", ("gaussian_phase",)), ("gaussian_phase", ())):
        data = noisy(MODEL.with_options(restriction=restriction).predict(HEART), sigma=0.01)
        fit = MODEL.with_options(sigma=0.01).fit(data)
        assert check_assumptions(fit, data, mark=False).failed == failed
        assert not is_dependent(fit, "ic_radius").any()


@pytest.mark.parametrize("options", [{"baseline": "b0", "noise": "gaussian"}, {"baseline": "t2"}])
def test_other_estimators_and_missing_samples(options):
    data = noisy(with_t2(19) * np.exp(-(GTAB.echo_time - GTAB.echo_time.min()) / 0.06), (5, 6))
    data[..., 7], data[0, 0] = np.nan, 0
    fit = cmm.CylinderPancakeModel(GTAB, **options).fit(data)
    assert check_assumptions(fit, data).failed[0] == "shared_t2"
    assert fit.status[0, 0] == Status.UNUSABLE
    assert is_dependent(fit).mean() > 0.8


def test_nothing_to_test():
    data = noisy(MODEL.predict(HEART), (2, 2))
    assert not check_assumptions(cmm.TensorModel(GTAB).fit(data), data).tested
    assert not check_assumptions(MODEL.fit(data), data, np.zeros((2, 2), dtype=bool)).tested


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 10_000), st.integers(1, 3), st.integers(1, 80))
def test_chi_square_gains_fail_only_where_they_are_raised(seed, added, each):
    labels, shares = np.repeat(np.arange(8), each), np.array([0.01, *[0.99 / 7] * 7])
    gains, null = np.random.default_rng(seed).chisquare(added, len(labels)), Null(added, added, 0.4)
    assert not failing_regions(gains, labels, shares, null).any()
    assert failing_regions(gains + 40 * (labels == 0), labels, shares, null)[0]


def test_a_denoised_scan_is_judged_by_its_raw_noise():
    # Denoising leaves little noise, but the same in neighbouring voxels.
    clean = MODEL.predict(HEART)
    shared = (with_t2(2) - clean) + np.random.default_rng(0).normal(0, SIGMA / 10, len(GTAB))
    data = noisy(clean + shared, sigma=SIGMA / 10)
    model = MODEL.with_options(noise="gaussian")
    assert "shared_t2" not in check_assumptions(model.fit(data), data).failed


def test_no_rival_is_preferred_for_leaving_no_residuals():
    b, big = [0, 700, 2400] * 2, np.repeat([0.014, 0.04], 3)
    gtab = cmm.pgse_table(b, small_delta=0.009, big_delta=big)
    model = cmm.BallSphereModel(gtab, sigma=0.005, fixed={"ic_diffusivity": 1e-3})
    data = noisy(model.predict(CELLS), (16, 16), sigma=0.005)
    assert not check_assumptions(model.fit(data), data).record.get("preferred")


def test_cross_terms_are_not_blamed_on_the_tissue():
    q = GTAB.bvecs * np.sqrt(GTAB.bvals)[:, None] + np.outer(GTAB.big_delta**0.5, [9, -12, 0])
    b = np.sum(q**2, axis=1)
    scanner = MODEL.with_options(GTAB.replace(bvals=b, bvecs=q / np.sqrt(b)[:, None]))
    data = noisy(scanner.predict(HEART, evecs=Rotation.random(40, rng=0).as_matrix()), (40,), 0.01)
    fit = MODEL.with_options(sigma=0.01).fit(data)
    check = check_assumptions(fit, data)
    assert check.failed == ("no_cross_terms",)
    assert "imaging gradients" in findings(fit, data)[0]
    extended = check.extended.fit(data)
    assert np.median(extended.misfit) < 1.05 < np.median(fit.misfit)
    assert np.median(extended.ic_radius) == pytest.approx(7, abs=0.2)


def test_smoothing_is_not_blamed_on_the_tissue():
    angles = np.radians(25 * np.arange(10))[:, None]
    frames = Rotation.from_rotvec(angles * [0, 0.6, 0.8]).as_matrix()
    data = gaussian_filter(noisy(MODEL.predict(HEART, evecs=frames), (8, 10)), (0.8, 0.8, 0))
    fit = cmm.CylinderPancakeModel(GTAB, noise_floor=SIGMA).fit(data)
    check = check_assumptions(fit, data)
    assert check.failed == ("unmixed_voxels",)
    assert check.extended is None
    assert is_dependent(fit, "ic_radius").all()
    assert "smoothing" in findings(fit, data)[0]


@pytest.mark.parametrize(("rate", "failed"), [(12, ("sealed_walls",)), (0, ())])
def test_large_leaky_cells_are_marked_from_pulses_alone(rate, failed):
    timing = {"small_delta": 0.011, "big_delta": np.repeat([0.034, 0.104], 11), "echo_time": 0.12}
    b = np.tile(np.linspace(0, 2000, 11), 2)
    model = cmm.BallSphereModel(cmm.pgse_table(b, bvecs=np.eye(3)[[0] * 22], **timing), sigma=SIGMA)
    cells = CELLS | {"ic_radius": 9.5 if rate else 7, "exchange_rate": rate}
    data = noisy(model.with_options(exchange=True).predict(cells), (100,))
    fit = model.fit(data)
    assert check_assumptions(fit, data).failed == failed
    assert is_dependent(fit).mean() == pytest.approx(float(rate > 0), abs=0.3)
    assert not rate or "--bounds" not in " ".join(findings(fit, data))


@pytest.mark.parametrize(("sizes", "failed"), [([4, 5, 6, 7, 8], ("one_size",)), ([6], ())])
def test_a_leaky_fit_is_marked_if_a_spread_of_sizes_would_move_it(sizes, failed):
    model = cmm.BallSphereModel(spheres_table(2), exchange=True, sigma=0.002)
    cells = CELLS | {"ic_radius": np.array(sizes), "exchange_rate": 60 / np.array(sizes)}
    data = noisy(model.predict(cells).mean(axis=0), (40,), 0.002)
    fit = model.fit(data)
    check = check_assumptions(fit, data)
    assert (check.failed, check.extended) == (failed, None)
    assert is_dependent(fit, "ic_radius").mean() == pytest.approx(len(failed), abs=0.3)
    assert ("vary in size" in " ".join(findings(fit, data))) == bool(failed)

    sealed = check_assumptions(model.with_options(exchange=False).fit(data), data)
    assert "sealed_walls" in sealed.failed
    sealed.mark_extended(fit := sealed.extended.fit(data))
    assert is_dependent(fit, "ic_radius").mean() == pytest.approx(len(failed), abs=0.3)


def test_causes_that_fit_alike_are_all_named():
    # Halfway between the signals of two rivals, neither can win.
    leaky = MODEL.with_options(exchange=True).predict(HEART | {"exchange_rate": 15})
    twin = MODEL.with_options(relaxation="separate", sigma=1e-3).fit(leaky).predict()
    data = noisy((leaky + twin) / 2, (30,))
    fit = MODEL.fit(data)
    check = check_assumptions(fit, data)
    first = findings(fit, data)[0].split(" Values are marked")[0]
    assert all(words in first for words in ("leaky walls", "separate T2", "cannot tell which"))
    extended = check.extended.fit(data)
    check.mark_extended(extended)
    assert is_dependent(extended, "ic_radius").mean() > 0.5


def test_the_noise_floor_of_least_squares_is_not_blamed_on_the_tissue():
    data = noisy(MODEL.predict(HEART) * np.exp(-GTAB.echo_time / 0.036), sigma=0.03)
    fit = cmm.CylinderPancakeModel(GTAB, noise="gaussian").fit(data)
    assert not check_assumptions(fit, data).record.get("preferred")


def test_leaks_are_found_under_gradients_too_strong_for_the_default_bounds():
    gtab = cmm.pgse_table(
        np.tile([0, 1000, 3000, 6000, 12_000, 25_000], 4),
        small_delta=0.005,
        big_delta=np.repeat([0.012, 0.03, 0.06, 0.12], 6),
        echo_time=0.13,
    )
    with pytest.raises(cmm.InputError, match="radii up to"):
        cmm.get_model("ball-sphere", gtab, exchange=True).check()
    leaky = cmm.get_model("ball-sphere", gtab, exchange=True, bounds={"ic_radius": (1, 5)})
    tissue = {"ic_fraction": np.full(20, 0.5), "ic_radius": 2, "ic_diffusivity": 1e-3}
    signal = leaky.predict(tissue | {"ec_diffusivity": 1.5e-3, "exchange_rate": 8})
    data = add_rician_noise(signal, 0.005, seed=0)
    check = check_assumptions(cmm.get_model("ball-sphere", gtab).fit(data), data)
    assert "sealed_walls" in check.failed
    assert np.median(check.extended.fit(data).ic_fraction) == pytest.approx(0.5, abs=0.03)


def test_leaks_compete_with_other_causes_in_a_long_and_strong_acquisition():
    gtab = cmm.pgse_table(
        np.tile(np.r_[0, np.linspace(500, 25_000, 139)], 4),
        small_delta=0.005,
        big_delta=np.repeat([0.012, 0.03, 0.06, 0.12], 140),
        echo_time=np.repeat([0.03, 0.05, 0.08, 0.13], 140),
    )
    leaky = cmm.get_model("ball-sphere", gtab, exchange=True, bounds={"ic_radius": (1, 5)})
    tissue = {"ic_fraction": np.full(8, 0.5), "ic_radius": 1.5, "ic_diffusivity": 1e-3}
    signal = leaky.predict(tissue | {"ec_diffusivity": 1.5e-3, "exchange_rate": 2})
    data = add_rician_noise(signal, 0.005, seed=0)
    check = check_assumptions(cmm.get_model("ball-sphere", gtab).fit(data), data)
    assert check.failed == ("sealed_walls",)
    assert check.record["fits"][1]["medians"]["ic_fraction"] == pytest.approx(0.5, abs=0.03)


def test_a_hint_in_the_organ_does_not_spread_a_lesions_failure():
    labels = np.repeat(np.arange(4), [100, 100, 100, 20])
    gains = np.array([1.45, 1.0, 0.9, 100])[labels]
    shares, null = np.array([0.35, 0.3, 0.33, 0.02]), evidence.Null(1.0, 1, 0.4)
    assert evidence.failing_regions(gains, labels, shares, null).tolist() == [0, 0, 0, 1]


def test_a_faint_lead_of_separate_t2_does_not_hide_leaky_walls():
    """Kärger's formula stands for leaks that follow another law than ours."""
    inside = cmm.CompartmentModel(GTAB, ic=cmm.Cylinder())
    outside = cmm.CompartmentModel(GTAB, ec=cmm.Pancake())
    decays = (
        -np.log(inside.predict({"diffusivity": 1.2e-3, "radius": 9})),
        -np.log(outside.predict({"diffusivity": 2.3e-3, "diffusivity3": 1e-3})),
    )
    fractions, leaving = np.array([0.62, 0.38]), (GTAB.big_delta - GTAB.small_delta / 3) / 0.08
    flows = np.array([[1, -0.62 / 0.38], [-1, 0.62 / 0.38]])
    rates = np.transpose(decays)[:, None] * np.eye(2) + leaving[:, None, None] * flows
    signal = (expm(-rates) @ fractions).sum(axis=1) * np.exp(-(GTAB.echo_time - 0.014) / 0.036)
    data = add_rician_noise(np.tile(signal, (120, 1)), SIGMA, seed=0)
    record = check_assumptions(cmm.CylinderPancakeModel(GTAB, sigma=SIGMA).fit(data), data).record
    assert any("sealed_walls" in each for each in (record["failed"], *record["ties"]))


def test_a_sealed_organ_does_not_clear_a_lesion_that_favours_leaks():
    b = np.repeat([0, 0.2, 0.4, 0.6, 0.8, 1], 3)
    series = (1800, 0.011, 0.068, 0), (1000, 0.04, 0.05, 1), (320, 0.04, 0.05, 2)
    gtab = cmm.join_tables([
        cmm.pgse_table(top * b, small_delta=small, big_delta=big, cycles=n, echo_time=0.1)
        for top, small, big, n in series
    ])  # fmt: skip
    lesion = np.zeros((24, 24), dtype=bool)
    lesion[6:15, 8:17] = True
    names = ("ic_fraction", "ic_radius", "ec_diffusivity", "exchange_rate")
    pairs = zip(names, (0.65, 5.5, 1.6e-3, 20), (0.4, 8.5, 2e-3, 0), strict=True)
    tissue = {name: np.where(lesion, own, other) for name, own, other in pairs}
    model = cmm.ImpulsedModel(gtab, sigma=SIGMA)
    clean = model.with_options(exchange=True).predict(tissue | {"ic_diffusivity": 1.5e-3})
    data = noisy(clean, lesion.shape)
    fit = model.fit(data)
    assert "sealed_walls" in check_assumptions(fit, data).failed
    assert is_dependent(fit)[lesion].mean() > 0.6
    assert is_dependent(fit)[~lesion].mean() < 0.2

    # Among many lone voxels, some favour leaks by chance.
    sealed = data[~lesion][:120]
    assert not check_assumptions(model.fit(sealed), sealed).failed


def test_a_pooled_fit_is_marked_by_its_own_errors():
    model = MODEL.with_options(sigma=0.1)
    data = noisy(with_t2(30), (20, 20), 0.1)
    plain, pooled = model.fit(data), model.fit(data, prior="learned")
    check_assumptions(plain, data).mark(pooled)
    assert np.median(pooled.ic_diffusivity) < 0.95 * HEART["ic_diffusivity"]
    assert is_dependent(plain, "ic_diffusivity").mean() < 0.7
    assert is_dependent(pooled, "ic_diffusivity").mean() > 0.9
    assert not is_dependent(pooled, "sigma").any()


def test_a_value_that_moves_in_few_of_the_marked_voxels_has_its_own_count(unequal_t2):
    whole, data, *_ = unequal_t2
    fit = MODEL.fit(data)
    marks = whole.maps.rows["ic_radius_marks"].copy()
    marks[30:] = 0
    fit.maps = whole.maps.with_rows({"ic_radius_marks": marks})
    fit.settings.update(whole.settings)
    assert "ic_fraction, ic_diffusivity, ic_radius (in 30), " in findings(fit, data)[0]
