import numpy as np
import pytest

import dipy_cmm as cmm
from dipy_cmm._support.images import save_map
from dipy_cmm.acquisition import write_scheme
from dipy_cmm.models import Status
from dipy_cmm.simulation import add_rician_noise
from dipy_cmm.workflows.fit import FitFlow


def test_extended_is_written_unless_the_model_is_trusted(shell, tmp_path, capsys):
    model = cmm.CylinderPancakeModel(cmm.heart_protocol(), relaxation="separate")
    tissue = {"ic_fraction": np.full((6, 6, 2), 0.6), "ic_radius": 7, "ic_r2_difference": 19}
    tissue |= {"ic_diffusivity": 1.2e-3, "ec_diffusivity": 2.3e-3, "ec_diffusivity3": 1e-3}
    data = add_rician_noise(model.predict(tissue, S0=1000), 15, seed=0)
    save_map(tmp_path / "dwi.nii.gz", data, np.eye(4))
    write_scheme(model.gtab, tmp_path / "dwi.scheme")
    words = "dwi.nii.gz dwi.scheme --model cylinder-pancake --sigma 15 --no_report --out_dir maps"

    shell(FitFlow, words)
    assert np.all(cmm.load_fit("maps").status & Status.MODEL_DEPENDENT)
    extended = cmm.load_fit("maps/extended")
    assert np.median(extended.ic_fraction) == pytest.approx(0.6, abs=0.04)
    assert not np.any(extended.status & Status.MODEL_DEPENDENT)
    assert "extended/ holds the fit with separate T2" in capsys.readouterr().out

    shell(FitFlow, f"{words} --trust_model --force")
    assert not np.any(cmm.load_fit("maps").status & Status.MODEL_DEPENDENT)
    assert not (tmp_path / "maps/extended/fit.json").exists()


def test_assumptions_that_hold_are_on_record(shell, tmp_path):
    gtab = cmm.pgse_table(
        [0, 500, 1500, 3000] * 2, small_delta=0.01, big_delta=[0.02] * 4 + [0.06] * 4
    )
    tissue = {"ic_fraction": np.full((4, 4, 1), 0.6), "ic_radius": 4, "ic_diffusivity": 1e-3}
    clean = cmm.BallSphereModel(gtab).predict(tissue | {"ec_diffusivity": 2e-3}, S0=1000)
    save_map(tmp_path / "dwi.nii.gz", add_rician_noise(clean, 10, seed=0), np.eye(4))
    write_scheme(gtab.replace(echo_time=0.08, bvecs=np.eye(3)[[0] * 8]), tmp_path / "dwi.scheme")
    shell(
        FitFlow, "dwi.nii.gz dwi.scheme --model ball-sphere --sigma 10 --no_report --out_dir maps"
    )
    record = cmm.load_fit("maps").settings["assumptions"]
    assert "sealed_walls" in record["tested"]
    assert not record["failed"]


@pytest.mark.parametrize(
    "option", ["--prior t2=0.04,0.01", "--bounds t2=0.02,0.1", "--fixed t2=0.04"]
)
def test_what_is_known_of_one_t2_leaves_separate_ones_to_be_found(shell, tmp_path, option):
    model = cmm.CylinderPancakeModel(cmm.heart_protocol(), relaxation="separate", baseline="t2")
    tissue = {"ic_fraction": np.full((5, 4, 1), 0.6), "ic_radius": 7, "ic_t2": 0.028, "ec_t2": 0.06}
    tissue |= {"ic_diffusivity": 1.2e-3, "ec_diffusivity": 2.3e-3, "ec_diffusivity3": 1e-3}
    data = add_rician_noise(model.predict(tissue, S0=1000), 6, seed=0)
    save_map(tmp_path / "dwi.nii.gz", data, np.eye(4))
    write_scheme(model.gtab, tmp_path / "dwi.scheme")
    shell(FitFlow, f"dwi.nii.gz --baseline t2 {option} --sigma 6 --no_report --out_dir maps")
    assert np.median(cmm.load_fit("maps/extended").ic_t2) == pytest.approx(0.028, rel=0.1)


def test_the_finding_says_what_the_extended_fit_leaves_open(shell, tmp_path, capsys):
    b, times = np.tile([0, 1000, 2000, 3000], 3), np.repeat([0.015, 0.03, 0.045], 4)
    gtab = cmm.pgse_table(b, small_delta=0.005, big_delta=times, echo_time=0.06)
    tissue = {"ic_fraction": np.full((16, 16, 1), 0.5), "ic_radius": 6, "exchange_rate": 25}
    tissue |= {"ic_diffusivity": 1.5e-3, "ec_diffusivity": 1.5e-3}
    clean = cmm.BallSphereModel(gtab, exchange=True).predict(tissue, S0=1000)
    save_map(tmp_path / "dwi.nii.gz", add_rician_noise(clean, 8, seed=0), np.eye(4))
    write_scheme(gtab.replace(bvecs=np.eye(3)[[0] * 12]), tmp_path / "dwi.scheme")
    words = "--model ball-sphere --fixed ic_diffusivity=1.5e-3 --sigma 8 --no_report"
    shell(FitFlow, f"dwi.nii.gz dwi.scheme {words} --out_dir maps")
    share = cmm.load_fit("maps/extended").undetermined["ic_fraction"].mean()
    assert f"leaves undetermined ic_fraction in {share:.0%}" in capsys.readouterr().out
