from functools import cache

import nibabel as nib
import numpy as np
import pytest
from dipy.io.streamline import load_tractogram
from dipy.tracking.streamline import length
from dipy.workflows.tracking import LocalFiberTrackingPAMFlow
from nibabel.affines import apply_affine

from dipy_cmm._support.errors import InputError
from dipy_cmm._support.images import save_map
from dipy_cmm.cardiac import (
    fiber_angles,
    helix_colors,
    stopping_map,
    streamline_helix,
    track_fibers,
    ventricle_geometry,
)
from dipy_cmm.models import get_model
from dipy_cmm.simulation import heart_phantom, ventricle_anatomy
from dipy_cmm.simulation.grid import oriented_grid
from dipy_cmm.workflows.track import TrackFlow


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A tilted heart stored mirrored and permuted, its fit, and the fit's folder."""
    shape, affine = oriented_grid((48, 48, 27), 0.1875, "SRP", permute=True)
    heart = heart_phantom(shape, affine=affine, tilt=30)
    fit = get_model("cylinder-pancake", heart.gtab).fit(heart.data, mask=heart.mask)
    folder = tmp_path_factory.mktemp("study")
    fit.save(folder / "fit", affine)
    save_map(folder / "wall.nii.gz", heart.mask, affine)
    save_map(folder / "stop.nii.gz", stopping_map(fit.params), affine)
    sparse = np.random.default_rng(0).random(shape) < 0.008
    save_map(folder / "seeds.nii.gz", heart.mask & sparse, affine)
    return heart, fit, folder


@cache
def exact():
    """The same heart, three times finer: one voxel's fibre turns by 17° across that voxel."""
    return ventricle_anatomy(
        (144, 144, 81),
        affine=oriented_grid((144, 144, 81), 0.0625, "RAS", permute=True)[1],
        tilt=30,
    )


def sample(volume, points, affine):
    voxels = np.rint(apply_affine(np.linalg.inv(affine), points)).astype(int)
    return volume[tuple(voxels.clip(0, np.array(volume.shape[:3]) - 1).T)]


def deviation(streamlines):
    """The median angle between the steps and the true fibres."""
    steps = np.concatenate([np.diff(line, axis=0) for line in streamlines])
    middles = np.concatenate([line[:-1] for line in streamlines]) + steps / 2
    fibres = sample(exact().evecs[..., 0], middles, exact().affine)
    cosines = np.vecdot(steps, fibres) / np.linalg.norm(steps, axis=1)
    return np.degrees(np.nanmedian(np.arccos(abs(cosines).clip(max=1))))


def test_fitted_angles_match_the_truth(study):
    heart, fit, _ = study
    angles = fiber_angles(fit.evecs, heart.mask, heart.affine)
    assert np.nanmedian(abs(angles.helix - heart.truth["helix"])) < 2
    assert np.nanmedian(abs(angles.sheetlet - heart.truth["sheetlet"])) < 5


def test_streamlines_follow_the_fibres_and_carry_their_helix(study):
    heart, fit, _ = study
    pam, stopping = fit.to_pam(heart.affine), stopping_map(fit.params)
    streamlines = track_fibers(pam, stopping, seeds=200, min_len=0)
    assert len(streamlines) > 190
    assert deviation(streamlines) < 5
    helix = np.concatenate(
        streamline_helix(streamlines, ventricle_geometry(heart.mask, heart.affine))
    )
    truth = sample(exact().helix, streamlines.get_data(), exact().affine)
    assert np.isfinite(truth).mean() > 0.9
    assert np.nanmedian(abs(helix - truth)) < 5

    lengths = length(track_fibers(pam, stopping, seeds=300, min_len=0.6, max_len=5.5))
    assert 0.58 < lengths.min() < lengths.max() < 5.52

    one, two = (
        track_fibers(pam, stopping, seeds=20, method="probabilistic", n_jobs=n) for n in (1, 2)
    )
    assert np.array_equal(one.get_data(), two.get_data())
    with pytest.raises(InputError, match="nowhere to start"):
        track_fibers(pam, stopping, threshold=0.99)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("method", ["det", "eudx", "prob", "cp", "ptt"])
def test_dipy_track_reads_our_peaks(study, method, tmp_path):
    *_, folder = study
    files = [str(folder / name) for name in ("fit/peaks.pam5", "stop.nii.gz", "seeds.nii.gz")]
    LocalFiberTrackingPAMFlow().run(
        *files,
        tracking_method=method,
        step_size=0.05,
        minlen=1,
        maxlen=30,
        out_dir=str(tmp_path),
        out_tractogram="t.trk",
    )
    streamlines = nib.streamlines.load(tmp_path / "t.trk").streamlines
    assert len(streamlines) > 20
    assert deviation(streamlines) < (5 if method in ("det", "eudx", "cp") else 25)


@pytest.mark.parametrize("name", ["t.trk", "t.trx"])
def test_command_saves_coloured_streamlines(study, name, tmp_path):
    *_, folder = study
    TrackFlow().run(
        folder / "fit", wall=folder / "wall.nii.gz", seeds=50, out_dir=tmp_path, out_tractogram=name
    )
    tracks = load_tractogram(str(tmp_path / name), "same", bbox_valid_check=False)
    assert deviation(tracks.streamlines) < 5
    helix, colours = (tracks.data_per_point[key].get_data() for key in ("helix", "color"))
    assert abs(colours - helix_colors(helix[:, 0]).astype(int)).max() < 8
    assert (tmp_path / "t.png").stat().st_size > 10_000


def test_stopping_map():
    assert stopping_map({"ic_fraction": [0.6, np.nan, 0.5]}, [1, 1, 0]).tolist() == [0.6, 0, 0]
    assert stopping_map({"diffusivity": [1e-3, np.nan]}).tolist() == [1, 0]
