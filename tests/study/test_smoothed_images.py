import numpy as np
import pytest
from scipy import ndimage, stats
from scipy.spatial.transform import Rotation

import dipy_cmm as cmm
from dipy_cmm._support.errors import InputError
from dipy_cmm.simulation import add_rician_noise
from dipy_cmm.study import butterworth_filter, compare_regions, two_group_test

GTAB = cmm.heart_protocol()
MODEL = cmm.CylinderPancakeModel(GTAB, noise_floor=0.02)
HEART = {"ic_fraction": 0.62, "ic_radius": 7.0, "ic_diffusivity": 1.2e-3}
HEART |= {"ec_diffusivity": 2.3e-3, "ec_diffusivity3": 1e-3}
WALL = np.zeros((12, 12, 5), dtype=bool)
WALL[3:9] = True
BUFFER = 1.5 * np.exp(-2e-3 * GTAB.bvals)


def wall():
    """Fibres that turn by 120° through six voxels, between two layers of buffer."""
    frames = Rotation.from_rotvec(np.outer(np.radians(24 * np.arange(12)), [1, 0, 0])).as_matrix()
    signal = MODEL.predict(HEART, evecs=frames[..., [1, 2, 0]])[:, None, None]
    return np.where(WALL[..., None], signal, BUFFER)


def medians(data, where=WALL):
    fit = MODEL.fit(data[where][::3])
    return np.median(fit.ic_fraction), np.median(fit.ic_radius), np.std(fit.ic_fraction)


def test_the_filter_does_not_widen_cells_whose_fibres_turn():
    data = add_rician_noise(wall(), 0.02, seed=0)
    assert medians(butterworth_filter(data, WALL))[1] > 7.25
    fraction, radius, scatter = medians(butterworth_filter(data, WALL, gtab=GTAB))
    assert (fraction, radius) == pytest.approx((0.62, 7), rel=0.025)
    assert scatter < medians(data)[2] / 2


def test_the_filter_leaves_the_cells_alone_where_bundles_meet():
    clean = wall()
    clean[3:9, 8:] = clean[3, 0, 0]
    filtered = butterworth_filter(
        add_rician_noise(clean, 1e-3, seed=0), WALL, gtab=GTAB, cutoff=0.2
    )
    fit = MODEL.with_options(noise_floor=1e-3).fit(filtered[WALL][::3])
    assert np.sqrt(np.mean((fit.ic_radius - 7) ** 2)) < 0.1


def test_the_filter_keeps_an_edges_buffer_out_of_the_wall():
    clean, inner = wall(), WALL.copy()
    clean[3], inner[3] = 0.6 * clean[3] + 0.4 * BUFFER, False
    data = add_rician_noise(clean, 0.02, seed=0)
    filtered = butterworth_filter(data, WALL, gtab=GTAB)
    assert np.array_equal(filtered[3], data[3].astype(np.float32))
    assert medians(filtered, inner)[0] == pytest.approx(0.62, abs=0.02)


def test_the_filter_makes_no_fibres_in_isotropic_tissue():
    data = add_rician_noise(np.broadcast_to(BUFFER, (*WALL.shape, len(GTAB))), 0.02, seed=0)
    plain, kept = (butterworth_filter(data, WALL, gtab=table)[WALL] for table in (None, GTAB))
    assert np.std(kept - plain) < 0.3 * np.std(plain - plain.mean(axis=0))
    with pytest.raises(InputError):
        butterworth_filter(data, WALL, gtab=GTAB[:100])


@pytest.mark.parametrize("width", [0, 0.7, 1.5])
def test_equal_regions_seldom_differ_however_smooth(width):
    labels = np.zeros((24, 12, 8), dtype=int)
    labels[:10], labels[14:] = 1, 2
    noise = np.random.default_rng(0).normal(size=(100, *labels.shape))
    maps = ndimage.gaussian_filter(noise, (0, *[width] * 3), mode="wrap")
    table = compare_regions({str(k): each for k, each in enumerate(maps)}, labels, 1, 2)
    ours = np.array(table.column("p_value"))
    naive = stats.ttest_ind(maps[:, labels == 1], maps[:, labels == 2], axis=1, equal_var=False)[1]
    assert np.mean(ours < 0.05) < 0.13
    assert 0.25 < np.mean(ours < 0.5) < 0.7
    if width:
        assert np.mean(naive < 0.05) > 0.25
    else:
        assert ours == pytest.approx(naive)


def test_effective_counts_cannot_exceed_the_real_ones():
    with pytest.raises(InputError, match="effective_counts"):
        two_group_test([1, 2, 3], [2, 3, 4], effective_counts=(3, 4))
