import json
import re
from html.parser import HTMLParser

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from scipy import stats

from dipy_cmm import get_model, pgse_table, read_scheme, report
from dipy_cmm._support.errors import InputError
from dipy_cmm.inference import select_model
from dipy_cmm.models.uncertainty import Mark
from dipy_cmm.report.fit_charts import residual_chart, signal_chart
from dipy_cmm.report.fit_maps import UNDETERMINED_COLOUR, central_plane
from dipy_cmm.report.signal_curves import one_voxel
from dipy_cmm.simulation import add_rician_noise, tumour_phantom

MARKUP = '<script>alert("x")</script><img src=x>.nii'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text, self.headings = [], [], "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_endtag(self, tag):
        self.tags.append(f"/{tag}")

    def handle_data(self, data):
        if self.tags[-1:] in (["script"], ["style"]):
            return
        self.text += data + " "
        if self.tags[-1:] == ["h2"] and data.strip():
            self.headings.append(data)


@pytest.fixture
def page(tmp_path):
    def page(fits, data, affine=None, title="scan", **options):
        report.write_fit_report(tmp_path / "r.html", fits, data, affine, title=title, **options)
        return Page(tmp_path / "r.html")

    return page


@pytest.fixture(scope="module")
def tumour():
    return tumour_phantom((18, 16, 1))


@pytest.fixture(scope="module")
def fit(tumour):
    return get_model("zeppelin-sphere", tumour.gtab).fit(tumour.data, tumour.mask)


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_page_is_self_contained_and_markup_stays_text(page, tumour, fit, tmp_path):
    folder = tmp_path / "Jo Doe"
    folder.mkdir()
    paths = f"{folder / 'a.json'} replaces b / 2 in {folder / 'b.txt'}, in s/mm²."
    given = {"notes": [f"note {MARKUP}", paths], "findings": {fit.model.name: [f"found {MARKUP}"]}}
    result = page([fit], tumour.data, tumour.affine, title=MARKUP, **given)
    assert result.headings[0] == "What needs attention"
    assert result.text.count(MARKUP) == 4
    assert "img" not in result.tags
    assert not result.links
    assert "0.25 × 0.25 × 0.5 mm" in result.text
    assert " a.json replaces b / 2 in b.txt, in s/mm²." in result.text
    assert str(tmp_path) not in result.text


def test_only_the_winners_are_detailed_and_judged_where_they_won(page, tumour):
    names = ["ball", "zeppelin-sphere", "tensor", "zeppelin"]
    selection = select_model(names, tumour.data, tumour.mask, gtab=tumour.gtab, criterion="bic")
    result = page(selection.fits, tumour.data, selection=selection)
    maps = [heading for heading in result.headings if heading.startswith("Values")]
    assert maps == ["Values: zeppelin", "Values: zeppelin-sphere"]
    assert "structured" not in result.text
    assert re.search(rf"ball\s+\d+\s+{np.sum(selection.best == 0)} \(", result.text)
    assert "lowest BIC" in result.text

    added = {"zeppelin": ["It moved."], "tensor": ["It rang."]}
    text = page(selection.fits, tumour.data, selection=selection, findings=added).text
    assert "Where zeppelin was selected: It moved." in text
    assert "Where tensor was selected: It rang." in text


@pytest.mark.parametrize("keep_chains", [False, True])
def test_posterior_histograms_with_and_without_chains(page, tumour, keep_chains):
    data = tumour.data[tumour.regions == 4][:3]
    model = get_model("ball", tumour.gtab, sigma=np.full(3, 10.0))
    posterior = model.sample(data, keep_chains=keep_chains, n_samples=50)
    result = page([model.fit(data)], data, posteriors={"ball": posterior})
    assert "Posterior: ball" in result.headings
    assert ("sampled anew" in result.text) != keep_chains


def test_one_voxel_without_timing_and_no_voxel(page):
    gtab = pgse_table([0, 0, 200, 500, 1000, 1500], bvecs=np.eye(3)[[0, 0, 0, 1, 2, 0]])
    data = add_rician_noise(1000 * np.exp(-1e-3 * gtab.bvals), 5, seed=0)
    model = get_model("ball", gtab)
    fit = model.fit(data)
    result = page([fit], data, posteriors={"ball": model.sample(data, keep_chains=True)})
    assert f"{fit.diffusivity:.4g} ± {fit.stderr['diffusivity']:.2g}" in result.text
    assert "No fit was made" in page([model.fit(data * np.nan)], data * np.nan).text


def test_real_voxels(page, shared_data):
    image = nib.load(shared_data / "heart_voxels" / "dwi.nii.gz")
    model = get_model("cylinder-pancake", read_scheme(shared_data / "heart_voxels/heart.scheme"))
    data = image.get_fdata()
    text = page([model.fit(data)], data, image.affine).text
    assert "ec_diffusivity sits on its lower bound of 0.002 mm²/s in 2 voxels" in text
    assert "on a bound (0.002)" in text


@pytest.mark.parametrize("error", [False, True])
def test_exactly_the_undetermined_voxels_are_magenta_on_screen(ax, tumour, fit, error):
    marks = fit.maps.rows["ic_radius_marks"].copy()
    marks[::3] |= np.uint8(Mark.LEANING)
    fit = type(fit)(fit.model, fit.maps.with_rows({"ic_radius_marks": marks}))
    report.plot_parameter(ax, fit, "ic_radius", error=error)
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    part = fit[central_plane(fit.fitted)]
    x, y = ax.transData.transform(np.argwhere(np.ones(part.shape))).astype(int).T
    pixels = np.asarray(canvas.buffer_rgba())[::-1][y, x, :3].reshape(*part.shape, 3) / 255
    magenta = abs(pixels - to_rgb(UNDETERMINED_COLOUR)).max(axis=-1) < 0.01
    orange = (np.diff(pixels) < 0).all(axis=-1)

    undetermined = np.isinf(part.stderr["ic_radius"])
    assert 0.3 < undetermined[part.fitted].mean() < 0.9
    np.testing.assert_array_equal(magenta, undetermined)
    assert ax.images[0].get_clim()[1] < 12  # not stretched by radii on their bound of 20 µm
    if error:
        assert orange.any()
        np.testing.assert_array_equal(orange, part.leaning["ic_radius"] & ~undetermined)


def test_the_fitted_curve_includes_the_noise_floor(ax, tumour, fit):
    voxel = tuple(np.argwhere(tumour.regions == 4)[0])
    report.plot_signal(ax, fit, tumour.data, voxel)
    one = fit[voxel]
    sigma, baseline = one.sigma / np.sqrt(tumour.gtab.averages), one.baseline_signal()
    # SciPy's mean overflows far above the floor, where its asymptote is exact enough.
    snr = one.predict() / sigma
    mean = np.where(snr < 25, stats.rice.mean(np.minimum(snr, 25)), np.hypot(snr, 1))
    for line, expected in zip(ax.lines, (mean, stats.rayleigh.mean()), strict=True):
        drawn = line.get_ydata()
        drawn = np.sort(drawn[np.isfinite(drawn)])
        np.testing.assert_allclose(drawn, np.sort(expected * sigma / baseline), rtol=1e-3)


def test_a_timing_of_one_measurement_shows_its_fit():
    b = np.array([0, 500, 1000, 1500])
    gtab = pgse_table(b, small_delta=0.001, big_delta=[0.002, 0.02, 0.04, 0.08], echo_time=0.1)
    data = 100 * np.exp(-1e-3 * b) + [0, 0.1, -0.1, 0]
    chart = signal_chart(one_voxel(get_model("ball", gtab).fit(data), data, ()), "")
    line = next(trace for trace in chart["data"] if trace["name"] == "fitted")
    for end in (0, 1):
        np.testing.assert_allclose(line["y"][end::3], np.exp(-1e-3 * b), atol=0.01)
    assert chart["layout"]["xaxis"]["ticktext"] == ["b=0", "20", "40", "80"]


def test_encodings_without_timing_are_named_in_the_charts():
    b = np.tile([0, 500, 1000], 2)
    gtab = pgse_table(b, btens=np.repeat(["LTE", "STE"], 3))
    data = 100 * np.exp(-1e-3 * b) + [0, 0.1, -0.1] * 2
    voxel = one_voxel(get_model("ball", gtab).fit(data), data, ())
    assert [trace["name"] for trace in residual_chart(voxel)["data"]] == ["linear", "spherical"]
    axis = signal_chart(voxel, "")["layout"]["xaxis"]
    assert axis["ticktext"] == ["linear", "spherical"]
    assert "Δ" not in axis["title"]["text"]


def test_plots_refuse_what_they_cannot_show(ax, tumour, fit):
    for voxel, message in (((0, 0, 0), "not fitted"), ((99, 0, 0), "no voxel"), ((), "no voxel")):
        with pytest.raises(InputError, match=message):
            report.plot_decay(ax, fit, tumour.data, voxel)
    with pytest.raises(InputError, match="ic_radius"):
        report.plot_parameter(ax, fit, "radios")


def test_methods_state_the_options(tumour):
    model = get_model(
        "zeppelin-sphere",
        tumour.gtab,
        baseline="t2",
        noise_floor=12.5,
        bounds={"ic_radius": (2, 15)},
        fixed={"ic_diffusivity": 2e-3},
        ties={"ec_diffusivity2": "ec_diffusivity*(1-ic_fraction)"},
    )
    text = report.methods_text([model])
    for words in (
        "floor σ of 12.5",
        "ic_radius from 2 to 15 µm",
        "ic_diffusivity fixed to 0.002 mm²/s",
        "ec_diffusivity2 = ec_diffusivity × (1 − ic_fraction)",
        "T2 were fitted",
    ):
        assert words in text


@given(arrays.arrays(bool, arrays.array_shapes(min_dims=0, max_dims=4), elements=st.booleans()))
def test_the_central_plane_is_an_image_that_holds_tissue(mask):
    image = mask[central_plane(mask)]
    assert image.ndim == 2
    assert image.any() == mask.any()


@pytest.mark.parametrize("shape", [(1, 5, 6), (5, 1, 6), (5, 6, 1)])
def test_a_single_slice_is_shown_whole(shape):
    assert np.ones(shape)[central_plane(np.ones(shape))].shape == (5, 6)


def test_methods_cite_the_model_and_name_what_was_done(page, tumour):
    def text(name, gtab=tumour.gtab, settings=None, **options):
        return report.methods_text([get_model(name, gtab, **options)], settings=settings)

    authors = {"cylinder-ball": "Farzi", "ball-sphere": "Bailey", "verdict": "Panagiotaki"}
    for name, author in authors.items():
        assert [each for each in authors.values() if each in text(name)] == [author]
    assert not re.search("prior|Outlying|Torrey|oscillating|own rate", text("ball-sphere"))
    assert "own rate" in text("ball-sphere", relaxation="separate")
    assert "Outlying" in text("ball", settings={"robust": True})
    assert "neighbours" in text("ball", settings={"prior": "spatial"})
    assert "ic_radius 8 ± 2 µm" in text("verdict", settings={"prior": {"ic_radius": (8, 2)}})
    timing = {"small_delta": 0.04, "big_delta": 0.05, "cycles": [0, 0, 1, 1, 2, 2] * 2}
    waves = pgse_table([0, 900, 200, 400, 100, 200] * 2, bvecs=np.eye(3)[[0, 1, 2] * 4], **timing)
    assert re.search("Jiang.*oscillating gradients", text("impulsed", waves))

    data = tumour.data[tumour.regions == 4][:2]
    plain = get_model("ball-sphere", tumour.gtab)
    further = {"extended": plain.with_options(restriction="exact").fit(data)}
    shown = page([plain.fit(data)], data, further=further).text
    assert re.search("Gaussian phase.*“extended”.*as follows. Restricted.*Torrey", shown, re.S)
    assert re.search("Values: extended.*cell radius", shown, re.S)


@pytest.mark.parametrize(("robust", "name"), [(True, "left out"), (False, "outlying")])
def test_outliers_are_ringed_at_their_values(tumour, robust, name):
    data = tumour.data[tumour.regions == 4][:3].copy()
    data[1, 5] *= 3
    fit = get_model("zeppelin-sphere", tumour.gtab).fit(data, robust=robust)
    rings = signal_chart(one_voxel(fit, data, (1,)), "")["data"][-1]
    assert rings["name"] == name
    assert pytest.approx(data[1, 5] / fit[1].baseline_signal()[5], rel=1e-4) in rings["y"]


@given(arrays.arrays(bool, arrays.array_shapes(min_dims=0, max_dims=4, max_side=3)))
def test_any_grid_and_mask_gives_a_page(tmp_path_factory, mask):
    gtab = pgse_table([0, 0, 200, 500, 1000, 1500], bvecs=np.eye(3)[[0, 0, 0, 1, 2, 0]])
    clean = np.broadcast_to(1000 * np.exp(-1e-3 * gtab.bvals), (*mask.shape, 6))
    data = np.where(mask[..., None], add_rician_noise(clean, 5, seed=0), np.nan)
    fit, path = get_model("ball", gtab).fit(data), tmp_path_factory.getbasetemp() / "any.html"
    # A further fit may lack the voxels that the plain one has.
    further = {"empty": fit.model.fit(data * np.nan)}
    write = {"title": "", "findings": {"ball": []}, "further": further}
    report.write_fit_report(path, [fit], data, np.eye(4), **write)
    page = path.read_text(encoding="utf-8")
    assert ('id="viewer"' in page) == (mask.sum() > 1)
    for text in re.findall('application/json">(.*?)</script>', page):
        json.loads(text, parse_constant=pytest.fail)


def test_a_loaded_map_has_words_sides_and_a_key(ax, tumour, fit):
    placed = type(fit)(fit.model, fit.maps, np.diag([-0.25, 0.25, 0.5, 1]))
    report.plot_parameter(ax, placed, "ic_radius", limits=(6, 6.5))
    assert ax.get_title() == "cell radius"
    sides = {text.get_text(): text.get_position()[0] for text in ax.texts}
    assert sides["R"] < sides["L"]
    assert "undetermined" in [text.get_text() for text in ax.get_legend().texts]
    assert ax.images[0].colorbar.extend != "neither"
