import nibabel as nib
import numpy as np
import pytest

from dipy_cmm import InputError, breast_protocol, write_scheme
from dipy_cmm._support.images import save_map
from dipy_cmm.inference import Exclusion, find_fat, screen_voxels, t2_spectrum
from dipy_cmm.simulation import add_rician_noise
from dipy_cmm.workflows.screen import ScreenFlow

TIMES = 0.005 * np.arange(1, 33)
GTAB = breast_protocol()


def pools(*parts):
    return sum(share * np.exp(-TIMES / t2) for share, t2 in parts)


def sample(fat_left):
    """Rows of 50 voxels: air, tumour, necrosis, 30% fat, 70% fat and fat."""
    water, fat = np.array([[0, 1, 1, 0.7, 0.3, 0], [0, 0, 0, 0.3, 0.7, 1]])[..., None]
    echoes = water * pools((1, 0.06)) + fat * pools((1, 0.05))
    echoes[2] = pools((0.6, 0.03), (0.4, 0.3))
    dwi = water * np.exp(-0.6e-3 * GTAB.bvals - GTAB.echo_time / 0.06)
    dwi += fat_left * fat * np.exp(-3e-5 * GTAB.bvals - GTAB.echo_time / 0.05)
    return [
        add_rician_noise(np.tile(scale * rows[:, None, None], (50, 1, 1)), scale / 150, seed=0)
        for rows, scale in ((echoes, 3000), (dwi, 200))
    ]


def test_spectrum_recovers_two_pools():
    t2, amplitudes = t2_spectrum(pools((0.3, 0.015), (0.7, 0.1)), TIMES)
    assert amplitudes[abs(np.log(t2 / 0.015)) < 0.15].sum() == pytest.approx(0.3, abs=0.01)
    assert amplitudes[abs(np.log(t2 / 0.1)) < 0.15].sum() == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize("minor", [0, 0.05, 0.08, 0.12, 0.3])
@pytest.mark.parametrize("minor_t2", [0.012, 0.4])
def test_the_main_peak_must_hold_90_percent(minor, minor_t2):
    screen = screen_voxels(pools((1 - minor, 0.06), (minor, minor_t2)), TIMES)
    assert screen.main_share == pytest.approx(1 - minor, abs=0.01)
    assert screen.t2 == pytest.approx(0.06, rel=0.02)
    assert screen.keep == (minor < 0.1)


def test_noise_neither_splits_one_pool_nor_hides_two():
    rows = [pools((1, 0.04)), pools((1, 0.2)), pools((0.75, 0.08), (0.25, 0.015)), 0 * TIMES]
    screen = screen_voxels(add_rician_noise(np.tile(rows, (300, 1, 1)), 0.01, seed=0), TIMES)
    expected = [0, 0, Exclusion.SEVERAL_POOLS, Exclusion.NO_SIGNAL]
    assert ((screen.excluded == expected).mean(axis=0) > 0.98).all()


def test_masks_and_unusable_voxels():
    echoes = np.tile(pools((1, 0.06)), (5, 1))
    echoes[1, 3], echoes[2] = np.nan, 0
    screen = screen_voxels(echoes, TIMES, [0, 1, 1, 1, 1], fat=[0, 0, 0, 1, 0])
    assert screen.excluded.tolist() == [1, 2, 2, 8, 0]
    assert not screen_voxels(echoes, TIMES, np.zeros(5)).keep.any()


@pytest.mark.parametrize("fat_left", [0.05, 1])
def test_fat_is_found_whether_suppressed_or_not(fat_left):
    echoes, dwi = sample(fat_left)
    share = find_fat(dwi, GTAB, echoes, TIMES).mean(axis=(1, 2))
    assert share[1:] == pytest.approx([0, 0, 0, 1, 1], abs=0.02)


def test_bad_input():
    for arguments, message in [
        ((np.ones(32), TIMES * 1000), "in s"),
        ((np.ones(31), TIMES), "31 echoes"),
        ((np.ones(4), TIMES[:4]), "8 to"),
        ((np.ones((2, 32)), TIMES, np.ones(3)), "shape"),
    ]:
        with pytest.raises(InputError, match=message):
            screen_voxels(*arguments)
    with pytest.raises(InputError, match="min_share"):
        screen_voxels(np.ones(32), TIMES, min_share=90)


def test_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, values in zip(("echoes.nii", "dwi.nii"), sample(0.05), strict=True):
        save_map(name, values, np.eye(4))
    write_scheme(GTAB, "dwi.scheme")
    ScreenFlow().run("echoes.nii", ["5"], dwi=["dwi.nii", "dwi.scheme"], out_dir="found")
    excluded = nib.load("found/excluded.nii.gz").get_fdata()
    assert np.median(excluded, axis=(1, 2)).tolist() == [2, 0, 4, 0, 8, 8]
    kept = nib.load("found/screened_mask.nii.gz").get_fdata()
    assert np.array_equal(kept, excluded == 0)

    np.savetxt("te.txt", TIMES)
    save_map("fat.nii", excluded >= 8, np.eye(4))
    ScreenFlow().run("echoes.nii", ["te.txt"], fat_mask="fat.nii", out_dir="given")
    assert np.array_equal(nib.load("given/screened_mask.nii.gz").get_fdata(), kept)
    with pytest.raises(InputError, match="already exists"):
        ScreenFlow().run("echoes.nii", ["5"], out_dir="given")
    with pytest.raises(InputError, match="2 echo times"):
        ScreenFlow().run("echoes.nii", ["5", "10"], out_dir="failed")
    assert not (tmp_path / "failed").exists()
