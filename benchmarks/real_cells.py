"""Exact and leaky walls, and T2s: python benchmarks/real_cells.py [part ...] [--released FOLDER]

The parts are accuracy, tissue, optima and cost. The first two read the shared data. FOLDER holds a
build of release 0.1.0, whose cylinder-pancake the costs are then compared with.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
from measure import SHARED, cpu_seconds, print_table
from optima import log_likelihood, simulate

import dipy_cmm as cmm
from dipy_cmm.acquisition.table import GYROMAGNETIC_RATIO
from dipy_cmm.inference import check_assumptions
from dipy_cmm.models import draw_tissue
from dipy_cmm.simulation import add_rician_noise

DATA = SHARED / "data"
sys.path.insert(0, str(SHARED / "tissue"))
HEART, BREAST = cmm.heart_protocol(), cmm.breast_protocol()
CELLS = {2: cmm.Cylinder, 3: cmm.Sphere}
EXACT, LEAKY, SEPARATE = {"restriction": "exact"}, {"exchange": True}, {"relaxation": "separate"}
# δ, Δ and the rise time in ms, the cycles, and the largest b in ms/µm².
SEQUENCES = [
    *((2.5, big, 0, 0, 2.5) for big in (10, 50)),
    *((10, 30, 0, 0, 11), (10, 80, 0, 0, 22), (30, 40, 0, 0, 3), (11.1, 104, 0.9, 0, 3)),
    *((40, 44, 0.9, cycles, 2) for cycles in (1, 2)),
]
TYPICAL = {
    "ic_fraction": (0.4, 0.75),
    "ic_radius": (5, 10),
    "ic_radius_shape": (2, 10),
    "ic_diffusivity": (0.9e-3, 1.5e-3),
    "ec_diffusivity": (2.1e-3, 2.7e-3),
    "ec_diffusivity2": (0.6e-3, 1.4e-3),
    "ec_diffusivity3": (0.6e-3, 1.4e-3),
    "exchange_rate": (2, 30),
    "ic_r2_difference": (0, 20),
    "t2": (0.04, 0.07),
}


def along_y(b, small, big, rise, cycles, **more):
    """From ms and ms/µm²."""
    times = {"small_delta": small / 1e3, "big_delta": big / 1e3, "rise_time": rise / 1e3}
    return cmm.pgse_table(b * 1e3, bvecs=[[0, 1, 0]] * len(b), cycles=cycles, **times, **more)


def tumour_protocol():
    """MATI's pulses with Δ up to 104 ms, and its trains of one and two cycles."""
    pulsed = [(b, 11.1, big, 0) for big in (34, 54, 74, 104) for b in np.r_[0:2.1:0.25, 2.5, 3]]
    trains = [(b, 40, 40, cycles) for cycles in (1, 2) for b in np.r_[0:2.1:0.25]]
    b, small, big, cycles = np.array(pulsed + trains).T
    return along_y(b, small, big, 0.9, cycles, echo_time=0.12)


def read_mati(path, rows=None):
    """The file's columns and its table. MATI's δ of a pulse includes both ramps."""
    columns = np.genfromtxt(path, delimiter=",", names=True)
    chosen = np.ones(len(columns), dtype=bool) if rows is None else rows(columns)
    b, small, big, cycles, rise = (columns[name][chosen] for name in columns.dtype.names[:5])
    return (
        columns,
        chosen,
        along_y(b, small - rise * (cycles == 0), big, rise, cycles, echo_time=0.12),
    )


def reference_gaps(rng):
    import walls

    cells = {dimension: walls.Cell(dimension, 14) for dimension in CELLS}
    for small, big, rise, cycles, most_b in SEQUENCES:
        b, gaps = most_b * np.array([0.03, 0.1, 0.25, 0.5, 0.75, 1]), np.zeros(2)
        shape = walls.pulsed(small, big, rise)
        if cycles:
            shape = walls.trapezoid_cosine(small, big, cycles, rise)
        for dimension, cell in CELLS.items():
            gtab = along_y(b, small, big, rise, cycles)
            sealed = cmm.CompartmentModel(gtab, ic=cell(), **EXACT)
            leaky = cmm.CompartmentModel(gtab, ic=cell(), ec=cmm.Ball(), **LEAKY)
            for r, rate in zip((2, *rng.uniform(3, 14, 3), 15), (50, 5, 20, 50, 50), strict=True):
                d, outside, fraction = rng.uniform([0.5, 0.5, 0.3], [3, 3, 0.9])
                tissue = {"ic_fraction": fraction, "ic_radius": r, "exchange_rate": rate}
                tissue |= {"ic_diffusivity": d / 1e3, "ec_diffusivity": outside / 1e3}
                ours = sealed.predict({"diffusivity": d / 1e3, "radius": r}), leaky.predict(tissue)
                theirs = [
                    cells[dimension].signal(shape, b, d, r, *leak, every=2)
                    for leak in ((), (fraction, outside, rate / 1e3))
                ]
                gaps = np.maximum(gaps, abs(np.subtract(ours, theirs)).max(axis=1))
        yield f"{small}/{big}", cycles, most_b * 1000, *(f"{gap:.1e}" for gap in gaps)


def published_gaps():
    """MISST rounds its gradients, so its signals scatter about any smooth curve."""
    b, tissue = np.linspace(1e-9, 3, 100), {"diffusivity": 2e-3, "radius": 5}
    for cell in CELLS.values():
        for small in (1, 30):
            name = f"misst_{cell.__name__.lower()}_signal_smalldelta_{small}ms_bigdelta_40ms"
            signals = np.loadtxt(DATA / "misst_sphere_cylinder" / f"{name}_radius_5um.txt")
            gtab = along_y(b, small, 40, 0, 0)
            curves = [
                cmm.CompartmentModel(gtab, ic=cell(), **o).predict(tissue) for o in ({}, EXACT)
            ]
            curves.append(np.polynomial.Polynomial.fit(b, signals, 3)(b))
            gaps = (f"{abs(curve - signals).max():.1e}" for curve in curves)
            yield f"{cell.__name__}, δ {small} ms", *gaps


def accuracy():
    header = ["δ/Δ (ms)", "cycles", "largest b", "exact", "leaky"]
    print_table(header, reference_gaps(np.random.default_rng(5)))
    print_table(
        ["gap from MISST", "Gaussian phase", "exact", "its own best cubic"], published_gaps()
    )


def read_spheres():
    folder = DATA / "mati_permeable_spheres"
    _, rows, gtab = read_mati(
        folder / "scheme.csv", lambda c: (c["Delta_ms"] <= 104) & (c["n_cycles"] <= 2)
    )
    return np.load(folder / "signals.npz"), rows, gtab


def simulated_cells():
    cells, rows, gtab = read_spheres()
    stay = cells["tau_ms"]
    groups = {"sealed": np.isinf(stay), "100-500 ms": np.isfinite(stay) & (stay >= 100)}
    for label, options in (("Gaussian phase", {}), ("exchange", LEAKY)):
        fit = cmm.get_model("ball-sphere", gtab, **options).fit(cells["signal"][:, rows])
        error = abs(2 * fit.ic_radius / cells["d_um"] - 1)
        for name, group in (groups | {"50-90 ms": stay < 100}).items():
            within = f"{np.sum(error[group] < 0.04)} of {group.sum()}"
            fractions = f"{fit.ic_fraction[group].min():.2f}-{fit.ic_fraction[group].max():.2f}"
            yield label, name, f"{error[group].max():.1%}", within, fractions


def stepped_gradient(row, step):
    """A row's waveform, if each of its ramps and plateaus lasts a whole number of steps."""
    spans = row["trise_ms"], row["tp_ms"], row["Delta_ms"] - row["delta_ms"]
    ramp, plateau, gap = (int(span / step + 0.5) for span in spans)
    inner = [2 * ramp, 2 * (plateau + ramp // 2)] * int(2 * row["n_cycles"])
    knots = np.cumsum([0, ramp, plateau, *inner[:-1], *[plateau] * bool(inner), ramp])
    levels = np.r_[0, (-1) ** (np.arange(len(knots) - 2) // 2), 0]
    lobe = np.interp(np.arange(knots[-1]) + 1, knots, levels)
    return np.r_[lobe, np.zeros(gap), -lobe]


def simulated_gradients():
    """MATI's simulator rounds its waveforms to a time step, which moves their b by up to 5%.

    The files do not hold the steps. Each is the one that explains how the sealed cells' own signal
    departs from theory under all seven trains.
    """
    cells, rows, gtab = read_spheres()
    scheme = np.genfromtxt(DATA / "mati_permeable_spheres/scheme.csv", delimiter=",", names=True)
    for size, step in {10: 0.02, 12: 0.03, 14: 0.04, 16: 0.05, 18: 0.065, 20: 0.08}.items():
        played = []
        for row in scheme[rows]:
            unit_b = np.sum(np.cumsum(stepped_gradient(row, 1e-3)) ** 2) * 1e-9
            strength = np.sqrt(row["b_ms_um2"] / unit_b) * 1e9 / GYROMAGNETIC_RATIO
            played.append(np.outer(stepped_gradient(row, step), [0, strength, 0]))
        signal = cells["signal"][(cells["d_um"] == size) & (cells["tau_ms"] == 50)][0, rows]
        tables = gtab, cmm.waveform_table(played, step / 1e3, echo_time=0.12)
        fits = (cmm.get_model("ball-sphere", table, **LEAKY).fit(signal) for table in tables)
        gain = tables[1].bvals[gtab.bvals > 0] / gtab.bvals[gtab.bvals > 0] - 1
        errors = (f"{2 * fit.ic_radius / size - 1:+.1%}, {fit.rmse:.4f}" for fit in fits)
        yield size, f"{gain.min():+.1%} to {gain.max():+.1%}", *errors


def cultured_cells():
    """The authors' example leaves out Δ = 35 ms, where samples that are copies elsewhere differ.

    With that series, the rmse is four times as large, and a group's fractions run from 0.2 to 0.8.
    """
    path = DATA / "mati_cancer_cells" / "mel_cells.csv"
    for label, chosen in (("all", None), ("Δ ≠ 35 ms", lambda c: c["Delta_ms"] != 35)):
        columns, rows, gtab = read_mati(path, chosen)
        data = np.array([columns[name][rows] for name in columns.dtype.names[6:]])
        fit = cmm.get_model("ball-sphere", gtab, **LEAKY).fit(data)
        check_assumptions(fit, data)
        for group, measured in enumerate((161.8, 157.8, 106.6, 59.4)):
            part = fit[6 * group : 6 * group + 6]
            found = [2 * part.ic_radius, part.ic_fraction, 1e3 * part.residence_time]
            spans = [f"{np.median(v):.3g} ({v.min():.3g}-{v.max():.3g})" for v in found]
            marked = [np.sum(part.marks[n] > 0) for n in ("ic_fraction", "residence_time")]
            yield label, group + 1, *spans, measured, f"{np.median(part.rmse):.4f}", *marked


def simulated_heart():
    import mouse_heart

    gtab = cmm.read_scheme(mouse_heart.SCHEME)
    with tempfile.TemporaryDirectory() as folder:
        truth = mouse_heart.write(folder, ["t2"], slices=slice(14, 16))
        data = np.asarray(nib.load(Path(folder, "dwi.nii")).dataobj)[truth["lv"]]
    for options in ({}, SEPARATE, SEPARATE | {"baseline": "t2"}):
        fit = cmm.get_model("cylinder-pancake", gtab, **options).fit(data)
        yield options, f"{np.median(fit.ic_fraction):.3f}", f"{np.median(fit.ic_radius):.2f}"


def real_heart():
    gtab = cmm.read_scheme(DATA / "heart_voxels" / "heart.scheme")
    data = nib.load(DATA / "heart_voxels" / "dwi.nii.gz").get_fdata()[:2, 0, 0]
    models = {
        str(options): cmm.get_model("cylinder-pancake", gtab, **options)
        for options in ({}, EXACT, SEPARATE, LEAKY, LEAKY | SEPARATE)
    }
    bounds = {name: p.bounds for name, p in models["{}"].space.parameters.items()}
    models["a full tensor outside"] = cmm.CompartmentModel(
        gtab, ic=cmm.Cylinder(), ec=cmm.Tensor(), bounds=bounds
    )
    plain = models["{}"].fit(data)
    for label, model in models.items():
        fit = model.fit(data)
        rate = fit.params.get("exchange_rate", np.zeros(2))
        found = fit.aic - plain.aic, fit.rmse, fit.ic_fraction, fit.ic_radius, rate
        yield label, *(", ".join(f"{value:.3g}" for value in pair) for pair in found)


def tissue():
    header = ["MATI's spheres", "water stays", "largest radius error", "within 4%", "fraction"]
    print_table(header, simulated_cells())
    header = ["their diameter", "b as played", "radius error and rmse at 50 ms"]
    print_table([*header, "with the waveforms as played"], simulated_gradients())
    header = [
        "MEL rows",
        "group",
        "diameter (µm)",
        "fraction",
        "residence (ms)",
        "measured",
        "rmse",
    ]
    print_table([*header, "fractions marked", "times marked"], cultured_cells())
    print_table(["heart with two T2s", "fraction (0.62)", "radius (7)"], simulated_heart())
    header = ["epicardium, myocardium", "change of AIC", "rmse", "fraction", "radius", "exchange"]
    print_table(header, real_heart())


def extended_models():
    for name, gtab, variants in [
        ("cylinder-pancake", HEART, (EXACT, SEPARATE, SEPARATE | {"baseline": "t2"}, LEAKY)),
        ("cylinderGDR-pancake", HEART, (EXACT,)),
        ("ball-sphere", BREAST, (EXACT, SEPARATE, SEPARATE | {"baseline": "t2"})),
        ("zeppelin-sphere", BREAST, (EXACT, SEPARATE)),
        ("ball-sphereGDR", BREAST, (EXACT,)),
        ("ball-sphere", tumour_protocol(), (EXACT, LEAKY)),
    ]:
        yield from (cmm.get_model(name, gtab, **options) for options in variants)


def label_of(model):
    plain = cmm.get_model(model.name, model.gtab).options.to_dict()
    changed = [f"{k}={v}" for k, v in model.options.to_dict().items() if v != plain[k]]
    return f"{model.name}, {len(model.gtab)} rows", ", ".join(changed)


def optimum_shares(model, count, rng):
    # Tissue covers the bounds, but for relaxation so fast that it leaves only noise.
    ranges = dict.fromkeys(model.space.own_t2, (0.025, 0.15))
    ranges |= {"ic_r2_difference": (-30, 30)} if "ic_r2_difference" in model.parameters else {}
    clean, sigma, data = simulate(model.with_options(bounds=ranges), count, rng)
    found = model.fit(data).log_likelihood
    shares = [np.mean(found > model.fit(data, n_starts=20).log_likelihood - 0.1)]
    # Echo times have a decay of their own on top, which only free baselines can follow.
    if model.options.baseline != "t2":
        shares.append(np.mean(found >= log_likelihood(data, clean, sigma)))
    return [f"{share:.1%}" for share in shares]


def optima(count=2000):
    rng = np.random.default_rng(0)
    rows = (
        (*label_of(m), *optimum_shares(m, count // (2 if m.options.exchange else 1), rng))
        for m in extended_models()
    )
    print_table(["model", "options", "matches the long search", "beats the truth"], rows)


def typical_data(model, count):
    ranges = {name: span for name, span in TYPICAL.items() if name in (*model.parameters, "t2")}
    params, evecs = draw_tissue(model, count, ranges=ranges)
    clean = model.predict(params, evecs=evecs)
    sigma = 0.02 / np.sqrt(model.gtab.averages)
    return add_rician_noise(clean / clean.max(axis=1, keepdims=True), sigma, seed=1)


def microseconds(model, count):
    data = typical_data(model, count)
    return cpu_seconds(lambda: model.fit(data, n_jobs=1, progress=False), repeats=3) / count * 1e6


def released_microseconds(folder):
    program = (
        "import sys, time, numpy as np, dipy_cmm as cmm\n"
        "model, data = cmm.CylinderPancakeModel(cmm.heart_protocol()), np.load('data.npy')\n"
        "model.fit(data[:9]); start = time.process_time(); model.fit(data, n_jobs=1)\n"
        "print((time.process_time() - start) / len(data) * 1e6)"
    )
    with tempfile.TemporaryDirectory() as work:
        np.save(Path(work, "data.npy"), typical_data(cmm.CylinderPancakeModel(HEART), 4000))
        environment = os.environ | {"PYTHONPATH": str(Path(folder).resolve())}
        return float(
            subprocess.check_output([sys.executable, "-c", program], cwd=work, env=environment)
        )


def cost(released=None):
    unit = released and released_microseconds(released)

    def row(model):
        own = microseconds(model, 400 if model.options.exchange else 2000)
        plain = cmm.get_model(model.name, model.gtab, baseline=model.options.baseline)
        ratios = own / microseconds(plain, 2000), own / unit if unit else np.nan
        return *label_of(model), f"{own:,.0f}", *(f"{ratio:.3g}" for ratio in ratios)

    header = ["model", "options", "µs a voxel", "over the plain model", "over 0.1.0's"]
    print_table(header, map(row, extended_models()))


if __name__ == "__main__":
    words, build = sys.argv[1:], None
    if "--released" in words:
        build = words.pop(words.index("--released") + 1)
        words.remove("--released")
    parts = {"accuracy": accuracy, "tissue": tissue, "optima": optima, "cost": lambda: cost(build)}
    for word in words or parts:
        if word in ("accuracy", "tissue") and not DATA.is_dir():
            print(f"{word} is skipped, as {DATA} is absent.")
        else:
            parts[word]()
