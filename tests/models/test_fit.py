import json
import pickle
from pathlib import Path

import numpy as np
import physics
import pytest
from dipy.core.sphere import Sphere
from dipy.data import default_sphere
from dipy.direction import peaks_from_model
from dipy.reconst.base import ReconstFit
from dipy.reconst.shm import sh_to_sf

import dipy_cmm as cmm
from dipy_cmm import InputError, Mark, Status
from dipy_cmm.simulation import add_rician_noise

HEART = cmm.heart_protocol()
AFFINE = np.array([[0, -0.2, 0, 1], [0.2, 0, 0, 2], [0, 0, 0.3, 3], [0, 0, 0, 1]])
TISSUE = physics.MYOCARDIUM | {"t2": 0.05}
MODEL = cmm.CylinderPancakeModel(HEART)
EVECS = physics.frames(24).reshape(4, 3, 2, 3, 3)
CLEAN = MODEL.predict(TISSUE, evecs=EVECS, S0=1000)
DATA = add_rician_noise(CLEAN, 5, seed=0)
MASK = np.arange(24).reshape(4, 3, 2) > 0


@pytest.fixture(scope="module")
def fit():
    return MODEL.fit(DATA, mask=MASK)


def assert_same_fit(a, b):
    assert a.maps.keys() == b.maps.keys()
    for name, values in a.maps.items():
        np.testing.assert_array_equal(b.maps[name], values, err_msg=name, strict=True)
    np.testing.assert_array_equal(a.predict(), b.predict())
    np.testing.assert_array_equal(a.bic, b.bic)


def repeated(changes, count=300, **options):
    signal = MODEL.predict(TISSUE | changes, evecs=physics.frames(count))
    return MODEL.with_options(**options).fit(add_rician_noise(signal, 0.004, seed=0))


@pytest.mark.parametrize(
    "index", [np.s_[1:3, :, 1], np.s_[..., 0], (1, 2, 1), 2, MASK, np.s_[[0, 3], None]]
)
def test_indexing_follows_numpy(fit, index):
    part = fit[index]
    assert isinstance(part, ReconstFit)
    np.testing.assert_array_equal(part.ic_radius, fit.ic_radius[index])
    np.testing.assert_array_equal(part.evecs[..., 1, 2], fit.evecs[..., 1, 2][index])
    np.testing.assert_array_equal(part.predict()[..., 9], fit.predict()[..., 9][index])


def test_wrong_names_and_indices_raise(fit):
    with pytest.raises(IndexError):
        fit[0, 0, 0, 0]
    with pytest.raises(AttributeError, match="ic_fraction"):
        _ = fit.fraction
    np.testing.assert_array_equal(fit.radius, fit.ic_radius)


def test_pickling_keeps_everything(fit):
    assert_same_fit(fit, pickle.loads(pickle.dumps(fit)))


@pytest.mark.parametrize("baseline", ["per_te", "b0", "t2"])
def test_prediction_matches_baselines_by_echo_time(baseline):
    fit = MODEL.with_options(baseline=baseline).fit(CLEAN[0])
    np.testing.assert_allclose(fit.predict(), CLEAN[0], rtol=1e-5)
    np.testing.assert_allclose(fit.predict(HEART[::-7]), CLEAN[0][..., ::-7], rtol=1e-5)
    np.testing.assert_allclose(fit.s0, 1000 if baseline == "t2" else CLEAN[0, ..., 0], rtol=1e-5)
    later = HEART.replace(echo_time=0.1)
    if baseline == "t2":
        np.testing.assert_allclose(fit.predict(later)[..., 0], 1000 * np.exp(-2), rtol=1e-4)
        return
    with pytest.raises(InputError, match="100 ms"):
        fit.predict(later)
    np.testing.assert_allclose(
        fit.predict(later, S0=2), MODEL.predict(fit.params, evecs=fit.evecs) * 2
    )


def test_prediction_without_echo_times_matches_baselines_by_timing():
    gtab = HEART.replace(echo_time=None)
    fit = cmm.CylinderPancakeModel(gtab).fit(CLEAN[0])
    np.testing.assert_allclose(fit.predict(gtab[100:]), CLEAN[0][..., 100:], rtol=1e-5)


def test_dispersion_angles_and_odf_follow_the_bingham_distribution():
    model = cmm.CylinderBDAPancakeModel(HEART)
    fit = model.fit(model.predict(TISSUE | {"ic_kappa2": 4, "ic_kappa3": 16}, evecs=EVECS[0, 0, 0]))
    axes, probability = physics.bingham_nodes(4, 16)
    expected = np.degrees(np.arcsin(np.sqrt(probability @ axes**2)))[1:]
    np.testing.assert_allclose([fit.ic_dispersion2, fit.ic_dispersion3], expected, rtol=1e-3)
    assert fit.alpha3 == pytest.approx(3.576, abs=0.01)
    count = 4000
    sphere = Sphere(
        theta=np.arccos(1 - (2 * np.arange(count) + 1) / count), phi=np.arange(count) * 2.39996323
    )
    weights = fit.odf(sphere) * 4 * np.pi / count
    assert weights.sum() == pytest.approx(1, abs=1e-3)
    np.testing.assert_allclose(
        weights @ (sphere.vertices @ fit.evecs) ** 2, probability @ axes**2, atol=1e-3
    )


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_peaks_and_harmonics_point_along_the_first_axis(fit):
    pam = fit.to_pam(AFFINE)
    assert not pam.peak_values[~MASK].any()
    strongest = sh_to_sf(pam.shm_coeff, default_sphere, sh_order_max=8).argmax(axis=-1)
    refitted = peaks_from_model(MODEL, DATA, default_sphere, 0.5, 25, mask=MASK, npeaks=1)
    for directions in (
        pam.peak_dirs[..., 0, :],
        pam.sphere.vertices[pam.peak_indices[..., 0]],
        default_sphere.vertices[strongest],
        refitted.peak_dirs[..., 0, :],
    ):
        assert abs(np.sum(directions * EVECS[..., 0], axis=-1))[MASK].min() > np.cos(np.radians(7))


@pytest.mark.parametrize(
    "options", [{}, {"sigma": 0.004}, {"noise": "gaussian", "baseline": "b0"}], ids=str
)
def test_standard_errors_match_the_scatter_of_repeats(options):
    fit = repeated({}, **options)
    for name in ("ic_fraction", "ic_radius", "ec_diffusivity3", "ec_md", "ec_fa", "s0"):
        assert np.median(fit.stderr[name]) == pytest.approx(np.std(fit.maps[name]), rel=0.17), name
    angles = np.degrees(np.arccos(abs(np.sum(fit.evecs * physics.frames(300), axis=1)).clip(max=1)))
    assert 0.93 < np.mean(angles < fit.cone) < 0.995


def test_a_sigma_that_is_too_small_does_not_shrink_the_errors():
    honest, hopeful = repeated({}, 20, sigma=0.004), repeated({}, 20, sigma=0.001)
    np.testing.assert_allclose(hopeful.misfit, 4, rtol=0.15)
    np.testing.assert_allclose(hopeful.stderr["ic_radius"], honest.stderr["ic_radius"], rtol=0.2)


def test_a_radius_without_cells_is_undetermined():
    fit = repeated({"ic_fraction": 0.0})
    assert np.mean(np.isinf(fit.stderr["ic_radius"])) > 0.97
    assert fit.stderr["ic_radius"].min() > 1
    assert np.all(fit.status[fit.undetermined["ic_radius"]] & Status.UNDETERMINED)


def test_an_isotropic_pancake_has_no_sheet_axis():
    fit = repeated({"ec_diffusivity3": 2.4e-3})
    assert np.mean(np.isinf(fit.cone[:, 2])) > 0.97
    assert np.all(fit.cone[:, 0] < 5)


def test_a_value_on_its_bound_is_marked_and_so_is_what_leans_on_it():
    fit = repeated({"ec_diffusivity": 1.6e-3}, 20)
    assert np.all(fit.marks["ec_diffusivity"] == Mark.AT_LOWER_BOUND | Mark.UNDETERMINED)
    assert np.isinf(fit.stderr["ec_diffusivity"]).all()
    assert fit.leaning["ic_fraction"].all()
    freed = repeated({"ec_diffusivity": 1.6e-3}, 20, bounds={"ec_diffusivity": (1e-3, 3e-3)})
    assert not freed.leaning["ic_fraction"].any()
    assert np.all(abs(freed.ic_fraction - fit.ic_fraction) > 0.02)


class SlowCells(cmm.CompartmentModel):
    name = "slow-cells"
    roles = {"cells": cmm.Cylinder(), "gap": cmm.Ball()}
    default_fixed = {"cells_diffusivity": 0.9e-3}
    default_bounds = {"cells_radius": (3.0, 12.0)}


@pytest.mark.parametrize(
    "model",
    [
        MODEL,
        SlowCells(HEART),
        cmm.BallModel(
            HEART.replace(small_delta=None, big_delta=None), baseline="t2", sigma=np.full(305, 5.0)
        ),
        cmm.CompartmentModel(
            HEART,
            a=cmm.Sphere(),
            b=cmm.Zeppelin(),
            noise_floor=4,
            sigma=np.full(MASK.shape, 5.0),
            bounds={"s0": (1, np.inf)},
            fixed={"a_radius": np.linspace(4, 9, 24).reshape(MASK.shape)},
            ties={"b_diffusivity2": "b_diffusivity*(1-a_fraction)"},
        ),
    ],
    ids=lambda model: model.name,
)
def test_saving_round_trips_everything(model, tmp_path):
    fit = model.fit(DATA, mask=MASK)
    fit.save(tmp_path, AFFINE)
    loaded = cmm.load_fit(tmp_path)
    assert_same_fit(fit, loaded)
    assert_same_fit(fit, loaded.model.fit(DATA, mask=MASK))
    np.testing.assert_array_equal(loaded.affine, AFFINE)
    assert loaded.model.name == model.name


@pytest.mark.parametrize("index", [(1, 1, 1), (1, 1), 1])
def test_a_part_of_a_fit_keeps_its_shape_on_disk(fit, index, tmp_path):
    fit[index].save(tmp_path, AFFINE)
    assert_same_fit(fit[index], cmm.load_fit(tmp_path))


def test_saving_replaces_only_when_forced_and_leaves_no_stale_map(fit, tmp_path):
    fit.save(tmp_path, AFFINE)
    (tmp_path / "notes.txt").write_text("mine")
    ball = cmm.BallModel(HEART).fit(DATA)
    with pytest.raises(InputError, match="force"):
        ball.save(tmp_path, AFFINE)
    assert_same_fit(fit, cmm.load_fit(tmp_path))
    ball.save(tmp_path, AFFINE, force=True)
    assert not (tmp_path / "ic_radius.nii.gz").exists()
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_damaged_or_newer_folder_is_refused(fit, tmp_path):
    with pytest.raises(InputError, match=r"fit\.json"):
        cmm.load_fit(tmp_path)
    fit.save(tmp_path, AFFINE)
    (tmp_path / "cone.nii.gz").unlink()
    with pytest.raises(InputError, match="cone"):
        cmm.load_fit(tmp_path)
    (tmp_path / "fit.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        cmm.load_fit(tmp_path)


def test_the_sample_of_format_1_still_opens():
    fit = cmm.load_fit(Path(__file__).parent / "saved_fit_v1")
    assert type(fit.model) is cmm.CylinderPancakeModel
    assert fit.status.tolist() == [Status.FITTED, Status.OUTSIDE_MASK]
    # The sample is a fit to this noise-free tissue, with one parameter fixed by a map.
    assert fit.model.options.fixed["ec_diffusivity"].tolist() == [2.4e-3, 2.4e-3]
    assert fit.ic_radius[0] == pytest.approx(7, rel=1e-5)
    expected = cmm.CylinderPancakeModel(fit.model.gtab).predict(TISSUE, S0=1000)
    np.testing.assert_allclose(fit.predict()[0], expected, rtol=1e-5)
