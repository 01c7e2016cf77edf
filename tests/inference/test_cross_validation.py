import numpy as np
import pytest

from dipy_cmm import InputError, breast_protocol, get_model, heart_protocol, pgse_table
from dipy_cmm.inference import cross_validate
from dipy_cmm.simulation import add_rician_noise

CELLS = {"ic_fraction": 0.5, "ic_radius": 6, "ic_diffusivity": 1e-3, "ec_diffusivity": 1.5e-3}
BREAST = breast_protocol()


def signal(gtab, count):
    model = get_model("ball-sphere", gtab)
    return np.tile(model.predict({**CELLS, "t2": 0.08}, S0=1000), (count, 1))


@pytest.mark.parametrize("baseline", ["per_te", "b0", "t2"])
@pytest.mark.parametrize("echo_times", [True, False])
def test_timing_and_baselines_are_kept(baseline, echo_times):
    gtab = heart_protocol()
    data = signal(gtab, 1)[0]
    if not echo_times and baseline != "t2":
        gtab = gtab.replace(echo_time=None)
    result = cross_validate(get_model("ball-sphere", gtab, baseline=baseline), data)
    assert np.array_equal(result.fold == -1, gtab.bvals == 0)
    assert np.bincount(result.fold + 1).tolist() == [5, 60, 60, 60, 60, 60]
    np.testing.assert_allclose(result.predicted, np.where(gtab.bvals, data, np.nan), rtol=1e-3)


def test_the_true_model_predicts_best_and_to_the_noise():
    gain = np.where(BREAST.bvals > 2000, 2.0, 1.0)
    data = add_rician_noise(signal(BREAST, 60), 10 * gain / np.sqrt(BREAST.averages), seed=0)
    mask = np.arange(60) > 0
    rmse = {
        name: cross_validate(get_model(name, BREAST, volume_sigma=gain), data, mask).rmse
        for name in ("ball-ball", "ball-sphere", "tensor-sphere")
    }
    assert np.isnan(rmse["ball-sphere"][0])
    assert np.all(rmse["ball-sphere"][mask] < rmse["ball-ball"][mask])
    assert np.nanmean(rmse["ball-sphere"]) < np.nanmean(rmse["tensor-sphere"])
    assert np.nanmean(rmse["ball-sphere"]) == pytest.approx(10 * gain.mean(), rel=0.04)


def test_a_measurement_does_not_predict_itself():
    data = add_rician_noise(signal(BREAST, 1)[0], 10, seed=0)
    spoilt = data + 500 * (np.arange(len(data)) == 5)
    model = get_model("ball-sphere", BREAST)
    first, second = (cross_validate(model, values).predicted for values in (data, spoilt))
    assert first[5] == second[5]
    assert np.nanmax(abs(first - second)) > 1


def test_impossible_folds_are_refused():
    model = get_model("ball-ball", pgse_table([0, 500, 1000, 2000, 3000]))
    with pytest.raises(InputError, match="from 2 to 4"):
        cross_validate(model, np.ones(5))
    with pytest.raises(InputError, match="Without fold 1"):
        cross_validate(model, np.ones(5), folds=2)
