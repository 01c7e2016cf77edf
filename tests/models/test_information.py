import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dipy_cmm._support.errors import InputError
from dipy_cmm.acquisition import breast_protocol, heart_protocol, pgse_table, select_measurements
from dipy_cmm.acquisition.protocols import spread_directions
from dipy_cmm.models import MODELS, get_model
from dipy_cmm.models.catalogue import BREAST_MODELS, HEART_MODELS
from dipy_cmm.models.information import refuse_undeterminable
from dipy_cmm.models.tissue import draw_tissue

HEART = heart_protocol()
SPREAD = spread_directions(20)
ANGLES = np.linspace(0, np.pi, 12, endpoint=False)
FLAT = np.column_stack([np.cos(ANGLES), np.sin(ANGLES), 0 * ANGLES])


def table(bvals, directions=SPREAD, big_deltas=(0.02,), jitter=0.0, seed=0):
    """Each shell along each direction at each Δ, as a scanner that jitters would report it."""
    rows = [(b, big, *g) for big in big_deltas for b in bvals for g in directions] * 2
    b, big, *axes = np.array(rows).T
    rng = np.random.default_rng(seed)

    def noise(*shape):
        return jitter * rng.uniform(-1, 1, (len(b), *shape))

    bvecs = np.transpose(axes) + 0.02 * noise(3)
    return pgse_table(
        b * (1 + 0.03 * noise()) + 10 * abs(noise()) * (b == 0),
        bvecs=bvecs / np.linalg.norm(bvecs, axis=1, keepdims=True),
        small_delta=0.005 + 1e-4 * noise(),
        big_delta=big + 1e-4 * noise(),
        echo_time=0.07 + 1e-4 * noise(),
    )


SHELLS = (0, 500, 1000, 2000, 3000)
REFUSALS = [
    ("ball", {}, {"bvals": (1000,)}, "diffusivity.*a b=0 measurement or a second b-value"),
    ("ball-ball", {}, {"bvals": (0, 1000)}, r"more b-values \(it has 1 above 0\)"),
    ("ball-ball", {}, {"bvals": (0, 1000), "big_deltas": (0.02, 0.04)}, r"more b-values \(it"),
    ("ball-sphere", {}, {"bvals": SHELLS}, "ic_diffusivity and ic_radius.*second diffusion time"),
    ("tensor", {}, {"bvals": SHELLS, "directions": np.eye(3)}, r"directions \(it has 3\)"),
    ("zeppelin", {}, {"bvals": SHELLS, "directions": FLAT}, r"directions \(it has 3\)"),
    ("ball", {"baseline": "t2"}, {"bvals": SHELLS}, "determine t2.*a second echo time"),
    (
        "tensor-sphere",
        {},
        {"bvals": SHELLS, "directions": np.eye(3)},
        "directions.* and a second diffusion time",
    ),
]


@pytest.mark.parametrize("jitter", [0, 1])
@pytest.mark.parametrize(("name", "options", "plan", "message"), REFUSALS)
def test_a_refusal_names_what_is_missing_despite_jitter(name, options, plan, message, jitter):
    gtab = table(**plan, jitter=jitter)
    with pytest.raises(InputError, match=message):
        get_model(name, gtab, **options).fit(np.ones(len(gtab)))


def test_too_few_measurements_and_no_weighting_are_named():
    with pytest.raises(InputError, match="only 4 measurements"):
        refuse_undeterminable(get_model("tensor", HEART[:4]))
    with pytest.raises(InputError, match="needs diffusion-weighted measurements"):
        refuse_undeterminable(get_model("ball", table((0,))))


@pytest.mark.parametrize("jitter", [0, 1])
@pytest.mark.parametrize(
    ("name", "options", "plan", "truth"),
    [
        ("ball", {}, {"bvals": (0, 1000), "directions": np.eye(3)}, {}),
        ("tensor", {}, {"bvals": (0, 1000), "directions": spread_directions(6)}, {}),
        ("ball-ball", {}, {"bvals": SHELLS}, {"ic_diffusivity": 4e-4}),
        ("ball-sphere", {"fixed": {"ic_diffusivity": 1e-3}}, {"bvals": SHELLS}, {"ic_radius": 5}),
        ("ball-sphere", {}, {"bvals": SHELLS, "big_deltas": (0.01, 0.04)}, {"ic_radius": 5}),
    ],
)
def test_what_a_refusal_asks_for_is_enough(name, options, plan, truth, jitter):
    model = get_model(name, table(**plan, jitter=jitter), **options)
    params, evecs = draw_tissue(model, 1, ranges=truth, margin=0.4)
    fit = model.fit(model.predict(params, evecs=evecs))
    for key, value in params.items():
        assert fit.params[key] == pytest.approx(value, rel=0.01)


def test_the_papers_protocols_and_subsets_are_accepted():
    models = [model(HEART) for model in HEART_MODELS]
    models += [model(breast_protocol(), baseline="t2") for model in BREAST_MODELS]
    selections = [{"bvals": b} for b in (278, 625, 1111, 1736, 2500)]
    selections += [{"big_deltas": big} for big in (0.01, 0.02, 0.03, 0.04, 0.05)]
    for options in ({}, {"noise": "gaussian", "baseline": "b0"}):
        whole = get_model("cylinder-pancake", HEART, **options)
        models += [whole.subset(select_measurements(HEART, **chosen)) for chosen in selections]
    assert all(model.estimator.n_fitted for model in models)


@given(st.sampled_from(list(MODELS)), st.integers(0, 1000))
def test_drawn_tissues_obey_the_model(name, seed):
    model = get_model(name, HEART)
    params, evecs = draw_tissue(model, 20, seed=seed)
    for key, parameter in model.space.parameters.items():
        low, high = (params[key],) * 2 if key in model.space.fixed else parameter.bounds
        assert np.all((params[key] >= low * (1 - 1e-12)) & (params[key] <= high * (1 + 1e-12)))
        assert not parameter.ceiling or np.all(params[key] <= params[parameter.ceiling])
    # Prediction checks the fractions, the ties and the frames.
    np.testing.assert_allclose(model.predict(params, evecs=evecs)[:, 0], 1)


def test_drawn_tissues_fill_their_ranges_evenly():
    model = get_model("cylinderBDA-pancake", HEART, fixed={"ec_diffusivity": [0, 2e-3, np.nan]})
    ranges = {"EC_fraction": (0.1, 0.5), "ic_kappa3": (8, 48), "ic_radius": 30, "t2": (0.02, 0.1)}
    params, evecs = draw_tissue(model, 4000, ranges=ranges, margin=0.25)
    for key, (low, high) in {
        "ec_fraction": (0.1, 0.5),
        "ic_kappa3": (8, 48),
        "ic_radius": (30, 30),
        "t2": (0.02, 0.1),
        "ec_diffusivity": (2e-3, 2e-3),
        "ic_diffusivity": (0.825e-3, 1.475e-3),
    }.items():
        quartiles = np.percentile(params[key], [0, 25, 50, 75, 100])
        np.testing.assert_allclose(quartiles, np.linspace(low, high, 5), atol=0.02 * high)
    np.testing.assert_allclose((evecs**2).mean(axis=0), 1 / 3, atol=0.02)


def test_t2_needs_two_echo_times_at_one_mixing_time():
    echo, mixing = np.repeat([[0.08, 0.03], [0, 0.3]], 3, axis=1)
    gtab = pgse_table([0, 500, 1000] * 2, echo_time=echo, mixing_time=mixing)
    with pytest.raises(InputError, match="two echo times at one mixing time"):
        get_model("ball", gtab, baseline="t2").fit(np.ones(6))
