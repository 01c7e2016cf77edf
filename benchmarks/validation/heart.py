"""Tables I, II, IV and V of Farzi 2021."""

from functools import cache

import nibabel as nib
import numpy as np
from common import DATA, PAPER_ESTIMATOR, scan, table
from scipy import stats

from dipy_cmm.acquisition import heart_protocol, read_scheme, select_measurements
from dipy_cmm.cardiac import coupled_angles
from dipy_cmm.models import get_model
from dipy_cmm.models.tissue import draw_tissue

# The paper's means: rmse, fraction and radius or radii from Table II, then the standard
# deviations of θ12 and θ23 from Table I.
PAPER = {
    "tensor": (0.025, None, "", None, None),
    "tensor-tensor": (0.018, 0.545, "", 0.1, 0.2),
    "cylinder-ball": (0.048, 0.702, "7.2", 1.9, 65.4),
    "cylinderECS-ball-stick": (0.019, 0.681, "33.6 × 7.5", 2.3, 1.8),
    "cylinderECS-ball": (0.027, 0.697, "10.6 × 4.6", 0.6, 0.7),
    "cylinderGDR-ball": (0.042, 0.814, "13.2", 2.6, 65.2),
    "cylinderBDA-ball": (0.030, 0.710, "4.1", 0.9, 27.0),
    "cylinder-pancake": (0.023, 0.580, "7.8", 1.0, 2.5),
    "cylinderECS-pancake": (0.022, 0.569, "7.9 × 5.6", 0.6, 2.1),
    "cylinderGDR-pancake": (0.019, 0.640, "12.6", 1.6, 2.3),
    "cylinderBDA-pancake": (0.023, 0.582, "6.8", 0.9, 23.1),
}
PAPER_AIC = (-1360, -1540, -970, -1510, -1290, -1060, -1250, -1400, -1420, -1520, -1400)
# Table IV's fraction for each shell, and Table V's radius for each Δ. None is all of them.
BY_SHELL = {278: 0.621, 625: 0.552, 1111: 0.465, 1736: 0.391, 2500: 0.338, None: 0.593}
BY_TIME = {0.01: 4.9, 0.02: 6.3, 0.03: 7.2, 0.04: 7.8, 0.05: 8.5, None: 6.8}
N_SIMULATED = 300


@cache
def real():
    """The table and the two tissue voxels."""
    folder = DATA / "heart_voxels"
    data = nib.load(folder / "dwi.nii.gz").get_fdata()[:2, 0, 0]
    return read_scheme(folder / "heart.scheme"), data


@cache
def simulated(name):
    """Myocardium about the paper's means for a model, at SNR 100 and a T2 of 50 ms."""
    gtab = heart_protocol()
    model = get_model(name, gtab)
    ranges = {"ec_diffusivity": (2e-3, 2.2e-3), "ec_diffusivity3": (0.4e-3, 0.9e-3)}
    ranges |= {"ic_fraction": (0.55, 0.7), "ic_diffusivity": (0.8e-3, 0.95e-3)}
    if "GDR" in name:
        ranges |= {"ic_radius": (10.5, 14.5), "ic_radius_shape": (1, 2)}
    else:
        ranges |= {"ic_radius": (6, 8)}
    truth, evecs = draw_tissue(model, N_SIMULATED, ranges=ranges)
    return gtab, scan(gtab, model.predict(truth, evecs=evecs), 100, 0.05)


@cache
def fit_of(name, source=None):
    gtab, data = simulated(source) if source else real()
    return get_model(name, gtab, **PAPER_ESTIMATOR).fit(data, progress=False)


def listed(values, digits):
    return ", ".join(f"{value:.{digits}f}" for value in values)


def ranking():
    rows = []
    for (name, (rmse, fraction, radius, *_)), aic in zip(PAPER.items(), PAPER_AIC, strict=True):
        fit = fit_of(name)
        radii = [v for n, v in fit.params.items() if fit.model.parameters[n].unit == "µm"]
        sizes = [" × ".join(f"{r:.1f}" for r in voxel) for voxel in zip(*radii, strict=True)]
        fractions = [f"{fraction:.2f}", listed(fit.ic_fraction, 2)] if fraction else ["", ""]
        errors = [aic, listed(fit.aic, 0), f"{rmse:.3f}", listed(fit.rmse, 3)]
        rows.append([name, *errors, *fractions, radius, ", ".join(sizes)])
    aic = np.array([fit_of(name).aic for name in PAPER])
    agreement = [stats.spearmanr(PAPER_AIC, ours).statistic for ours in (*aic.T, aic.mean(axis=1))]
    best, worst = ([list(PAPER)[i] for i in end(aic, axis=0)] for end in (np.argmin, np.argmax))
    cylinders = [name.removesuffix("-pancake") for name in PAPER if name.endswith("pancake")]
    wins = np.array([fit_of(f"{c}-pancake").aic < fit_of(f"{c}-ball").aic for c in cylinders])
    bound = np.array([fit_of(name).at_bound["ec_diffusivity"] for name in list(PAPER)[1:]])
    quantities = ("AIC", "rmse", "fraction", "radius (µm)")
    header = ["model", *(f"{q}, {whose}" for q in quantities for whose in ("paper", "ours"))]
    return f"""\
The paper gives means over a slice of the wall. Ours are two single voxels, epicardium and then
myocardium, which may be from another heart, so close agreement is not to be expected.

{table(header, rows)}

- **Ranking.** Spearman's correlation with the paper's AIC is {agreement[0]:.2f} and
  {agreement[1]:.2f} in the two voxels, and {agreement[2]:.2f} for their mean. A pancake beats a
  ball, as in the paper, in {wins.sum()} of {wins.size} comparisons.
- **Where we differ.** The paper's best model is tensor-tensor, and its worst cylinder-ball. Our
  best, by voxel: {", ".join(best)}. Our worst: {", ".join(worst)}.
- `ec_diffusivity` is on a bound in {bound.sum()} of our {bound.size} fits, and the paper's means
  lie near the lower one. The fractions of both thus depend on that bound.
"""


def angles():
    source, rows = "cylinderGDR-pancake", []
    for name, (*_, paper_12, paper_23) in list(PAPER.items())[1:]:
        made = coupled_angles(fit_of("tensor", source).evecs, fit_of(name, source).evecs)
        has_sheets = len(fit_of(name, source).model.space.structure.axes) == 3
        row = [name]
        for paper, (i, j) in (paper_12, (0, 1)), (paper_23, (1, 2)):
            shown = has_sheets or i == 0
            row += [paper, f"{made[:, i, j].std():.1f}" if shown else "none", ""]
            if shown and DATA.is_dir():
                found = coupled_angles(fit_of("tensor").evecs, fit_of(name).evecs)
                row[-1] = listed(abs(found[:, i, j]), 1)
        rows.append(row)
    columns = ("SD, paper", "SD, simulated", "size, real")
    header = ["model", *(f"{angle} {column}" for angle in ("θ12", "θ23") for column in columns)]
    return f"""\
θ12 is how far a model's first axis leans from the diffusion tensor's toward the second, and θ23
how far its second leans toward the third, in degrees. The simulated tissue is {N_SIMULATED}
voxels of {source} at SNR 100, around the paper's means, with Gamma shapes of 1 to 2.

{table(header, rows)}

A cylinder with a ball has no second axis. The paper lists a spread of 65° there; we report none.
**Where we differ:** the paper's θ23 also scatters by over 20° in the two BDA models, and we do not
see that. The simulated spreads hold only noise and the mismatch between two models, while the
paper's also hold real tissue, so compare their pattern more than their size.
"""


def subsets():
    sources = {"simulated, one radius": simulated("cylinder-pancake")}
    sources["simulated, a spread of radii"] = simulated("cylinderGDR-pancake")
    if DATA.is_dir():
        sources["real voxels"] = real()
    tables = []
    for label, keyword, name, paper, digits in (
        ("b (s/mm²)", "bvals", "ic_fraction", BY_SHELL, 2),
        ("Δ (s)", "big_deltas", "ic_radius", BY_TIME, 1),
    ):
        rows = [[value or "all", f"{reported:.{digits}f}"] for value, reported in paper.items()]
        for gtab, data in sources.values():
            model = get_model("cylinder-pancake", gtab, **PAPER_ESTIMATOR)
            for value, row in zip(paper, rows, strict=True):
                kept = select_measurements(gtab, **{keyword: value})
                found = model.subset(kept).fit(data[:, kept], progress=False).params[name]
                spread = f"{found.mean():.{digits}f} ± {found.std():.{digits}f}"
                row.append(spread if len(found) > 2 else listed(found, digits))
        tables.append(table([label, "paper", *sources], rows))
    return f"""\
Cylinder-pancake is fitted to one shell, or one diffusion time, at a time. The simulated tissues
have fractions of 0.55 to 0.70, and either one radius of 6 to 8 µm or the Gamma spread used above.

The cell fraction (Table IV):

{tables[0]}

The radius in µm (Table V):

{tables[1]}

Where the model is true, neither drifts. A spread of radii is enough to give both of the paper's
drifts, though other causes may add to them in real tissue. They are thus a bias from the model,
which no prediction of precision can show. For that reason `dipy_cmm_protocol` cautions against
fewer than three shells or diffusion times, and `dipy_cmm_design` keeps three of each.
"""
