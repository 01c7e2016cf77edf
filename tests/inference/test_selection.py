import json

import nibabel as nib
import numpy as np
import pytest

from dipy_cmm import CompartmentModel, InputError, breast_protocol, get_model, load_fit
from dipy_cmm.inference import SELECTION_FILES, compare_fits, select_model
from dipy_cmm.simulation import tumour_phantom

NAMES = ["ball", "zeppelin", "ball-sphere", "zeppelin-sphere", "tensor-sphere"]
GTAB = breast_protocol()


@pytest.fixture(scope="module")
def phantom():
    return tumour_phantom((24, 24, 1))


@pytest.fixture(scope="module")
def selection(phantom):
    return select_model(NAMES, phantom.data, phantom.mask, criterion="BIC", gtab=GTAB)


def test_bic_finds_each_regions_model(phantom, selection):
    for label, name in phantom.models.items():
        assert np.mean(selection.best[phantom.regions == label] == NAMES.index(name)) >= 0.9
    assert (selection.best[~phantom.mask] == -1).all()
    assert np.isnan(selection.weights[~phantom.mask]).all()


def test_weights_follow_from_the_likelihoods(phantom, selection):
    by_aic = compare_fits(selection.fits)
    voxel = tuple(np.argwhere(phantom.regions == 2)[0])
    support = np.array([f.log_likelihood[voxel] - f.model.n_parameters for f in selection.fits])
    odds = np.exp(support - support.max())
    assert by_aic.weights[voxel] == pytest.approx(odds / odds.sum())
    assert by_aic.relative_aic[voxel] == pytest.approx(2 * (support.max() - support))
    assert by_aic.best[voxel] == support.argmax()


def test_written_maps(phantom, selection, tmp_path):
    selection.write(tmp_path, phantom.affine)
    assert {path.name for path in tmp_path.iterdir()} == set(SELECTION_FILES)
    for name in ("best", "weights", "relative_aic", "relative_bic"):
        saved = nib.load(tmp_path / f"{name}.nii.gz").get_fdata()
        np.testing.assert_allclose(saved, getattr(selection, name), rtol=1e-6, atol=1e-30)
    manifest = json.loads((tmp_path / "selection.json").read_text())
    assert (manifest["format_version"], manifest["models"]) == (1, NAMES)
    assert manifest["voxels_won"] == [np.sum(selection.best == i) for i in range(len(NAMES))]


def test_a_saved_fit_can_be_compared(phantom, selection, tmp_path):
    selection.fits[0].save(tmp_path, phantom.affine)
    again = compare_fits([load_fit(tmp_path), *selection.fits[1:]], "bic")
    assert np.array_equal(again.best, selection.best)


def test_one_voxel_and_repeated_names(phantom):
    models = [get_model("ball", GTAB, fixed={"diffusivity": 3e-3}), get_model("ball", GTAB)]
    selection = select_model(models, phantom.data[12, 12, 0])
    assert (selection.best, selection.names) == (1, ["ball", "ball_2"])
    assert selection.weights.shape == (2,)


def test_a_model_without_a_fit_has_no_weight_and_masks_intersect(phantom):
    data = phantom.data[phantom.mask][:3].copy()
    data[0, 6:] = np.nan
    fits = [
        get_model("tensor-sphere", GTAB).fit(data),
        get_model("ball", GTAB).fit(data, [1, 1, 0]),
    ]
    selection = compare_fits(fits)
    assert selection.weights[0].tolist() == [0, 1]
    assert selection.best[2] == -1


@pytest.mark.parametrize(
    "change",
    [
        {"noise": "gaussian"},
        {"baseline": "t2"},
        {"sigma": 10},
        {"noise_floor": 10},
        {"volume_sigma": np.linspace(1, 2, len(GTAB))},
        {"gtab": GTAB.replace(averages=1)},
    ],
)
def test_incomparable_models_are_refused_before_fitting(change, monkeypatch):
    monkeypatch.setattr(CompartmentModel, "fit", None)
    models = [get_model("ball", GTAB), get_model("zeppelin", GTAB).with_options(**change)]
    with pytest.raises(InputError, match=next(iter(change)).replace("gtab", "acquisition")):
        select_model(models, np.ones(len(GTAB)))


def test_other_data_is_refused(phantom, selection):
    data = phantom.data.copy()
    data[12, 12, 0, 100] += 0.01
    model = get_model("ball", GTAB)
    with pytest.raises(InputError, match="different data, in 1 voxel"):
        compare_fits([selection.fits[1], model.fit(data, phantom.mask)])
    with pytest.raises(InputError, match="shapes"):
        compare_fits([selection.fits[1], selection.fits[0][:5]])
    for models, message in [([], "no models"), (["ball"], "gtab=")]:
        with pytest.raises(InputError, match=message):
            select_model(models, data)
