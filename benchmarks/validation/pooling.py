"""Learned priors on simulated tissue that shares no code with the package, and on real images."""

import importlib
import sys
import tempfile
import textwrap
from pathlib import Path

import nibabel as nib
import numpy as np
from common import DATA, rms, table
from scipy import stats

import dipy_cmm as cmm
from dipy_cmm import _engine
from dipy_cmm.simulation import add_rician_noise
from dipy_cmm.simulation.prostate import verdict_protocol

PRIORS = ("learned", "spatial")
LESION_5_MM = 2.5 / 26  # its radius, over half of the field of view
WHITE_MATTER = 0.05  # the least restricted fraction in the histology


def simulator(name):
    sys.path.insert(0, str(DATA.parent / "tissue"))
    return importlib.import_module(name)


def image(path):
    return nib.load(path).get_fdata()


def captioned(text, figures):
    return f"{textwrap.fill(' '.join(text.split()), 100, break_on_hyphens=False)}\n\n{figures}\n"


def prostate_scan(seed, snr, **options):
    """The model, the data and the truth of a clinical VERDICT scan."""
    prostate = simulator("prostate")
    with tempfile.TemporaryDirectory() as folder:
        truth = prostate.write(folder, seed, snr, **options)
        data = np.concatenate([image(Path(folder, f"b{b}.nii.gz")) for b in prostate.B], axis=-1)
    gtab = cmm.pgse_table(
        np.outer(prostate.B, [0, 1, 1, 1]).ravel(),
        bvecs=np.tile(np.eye(4, 3, -1), (5, 1)),
        small_delta=prostate.SMALL.repeat(4) / 1e3,
        big_delta=prostate.BIG.repeat(4) / 1e3,
        echo_time=prostate.ECHO.repeat(4) / 1e3,
    )
    return cmm.get_model("verdict-isotropic", gtab), data, truth


def heart_scan(snr, slices=slice(None)):
    heart = simulator("mouse_heart")
    with tempfile.TemporaryDirectory() as folder:
        truth = heart.write(folder, snr=snr, slices=slices)
        data = nib.load(Path(folder, "dwi.nii"), mmap=False).get_fdata(dtype="f4")
    return cmm.get_model("cylinder-pancake", cmm.read_scheme(heart.SCHEME)), data, truth


def scores(fit, plain, truth, mask):
    """For the fraction and the radius: the fall in rms error, and the coverage in per cent."""
    for name in ("ic_fraction", "ic_radius"):
        low, high = fit.interval(name)
        before, after = (rms((each.params[name] - truth[name])[mask]) for each in (plain, fit))
        yield from (
            before / after,
            100 * np.mean(((low < truth[name]) & (truth[name] < high))[mask]),
        )


def prostates(seeds=range(10)):
    rows = []
    for snr in (15, 20, 30):
        found = {prior: [] for prior in PRIORS}
        for seed in seeds:
            model, data, truth = prostate_scan(seed, snr, lesion_size=LESION_5_MM)
            labels, fraction = truth["labels"], truth["ic_fraction"]
            plain = model.fit(data, labels > 0)
            cells = fraction / (4 / 3 * np.pi * (truth["ic_radius"] / 1e3) ** 3)
            for prior in PRIORS:
                fit = model.fit(data, labels > 0, prior=prior)
                kept, true = (
                    values[labels == 2].mean() - values[labels == 1].mean()
                    for values in (fit.ic_fraction, fraction)
                )
                ratio = fit.ic_cellularity[labels == 2].mean() / cells[labels == 2].mean()
                found[prior].append(
                    [*scores(fit, plain, truth, labels > 0), 100 * kept / true, ratio]
                )
        for prior, runs in found.items():
            cells = [
                f"{np.mean(v):.{digits}f} ({min(v):.{digits}f}–{max(v):.{digits}f})"
                for v, digits in zip(np.transpose(runs), (1, 0, 1, 0, 0, 2), strict=True)
            ]
            rows.append([snr, prior, *cells])
    header = ["SNR", "Prior", "Fraction: error lower by", "Covered, %"]
    header += ["Radius: error lower by", "Covered, %", "Contrast kept, %", "Cellularity over truth"]
    return captioned(
        f"""A prostate with two zones and a lesion 5 mm across, on a clinical VERDICT protocol: the
        mean and range of {len(seeds)} glands. The error is the rms, against that of the plain fit.
        The contrast is the lesion's mean fraction less the peripheral zone's, and the cellularity
        is the lesion's mean.""",
        table(header, rows),
    )


def lesion_scan(seed, snr, zone, fraction, radius):
    """A healthy gland, with a lesion 5 mm across at a random place in one zone."""
    prostate, rng = simulator("prostate"), np.random.default_rng(seed)
    model, _, truth = prostate_scan(seed, snr, lesion_size=0)
    labels, (x, y, _) = truth["labels"], np.indices(truth["labels"].shape)
    while True:
        lesion = np.hypot(x - rng.uniform(0, 40), y - rng.uniform(0, 40)) < 2.5 / 1.3
        if (labels[lesion] == zone).all():
            break
    for name, value in (("ic_fraction", fraction), ("ic_radius", radius)):
        truth[name][lesion] += value - truth[name][lesion].mean()
    tissue = truth["ic_fraction"].clip(0), truth["ic_radius"], truth["stick_fraction"]
    weighted = np.stack([prostate.attenuation(*tissue, k) for k in range(5)], axis=-1).repeat(4, -1)
    decay = np.exp((80 - prostate.ECHO.repeat(4)) / 90)
    data = add_rician_noise(np.where(model.gtab.bvals, weighted, 1) * decay, 1 / snr, seed=seed)
    return model, data, truth, lesion


def lesions(seeds=range(100, 110)):
    rows = []
    for zone, *tissue in ((1, 0.3, 8), (1, 0.6, 6), (3, 0.5, 9), (3, 0.7, 7), (3, 0.05, 9)):
        cells = []
        for snr, prior in ((snr, prior) for snr in (15, 30) for prior in PRIORS):
            shares = []
            for seed in seeds:
                model, data, truth, lesion = lesion_scan(seed, snr, zone, *tissue)
                fit = model.fit(data, truth["labels"] > 0, prior=prior)
                kept, true = (
                    values[lesion].mean() - values[(truth["labels"] == zone) & ~lesion].mean()
                    for values in (fit.ic_fraction, truth["ic_fraction"])
                )
                shares.append(100 * kept / true)
            cells.append(f"{np.mean(shares):.0f} ({min(shares):.0f}–{max(shares):.0f})")
        rows.append([{1: "peripheral", 3: "transition"}[zone], *tissue, *cells])
    header = ["Zone", "Fraction", "Radius, µm", "SNR 15, learned", "spatial"]
    return captioned(
        f"""Other lesions 5 mm across, at random places: the per cent of the contrast that is kept,
        as the mean and range of {len(seeds)} glands. The zones' own fractions are 0.12 and 0.25,
        and their radius is 9 µm. Here T2 is 90 ms throughout.""",
        table([*header, "SNR 30, learned", "spatial"], rows),
    )


def random_tumour(model, seed, count):
    """Parameters that scatter by 2 to 10% of their range, with a second tissue for odd seeds."""
    rng, space = np.random.default_rng(seed), model.space
    size = len(space.free)
    positions = rng.normal(
        rng.uniform(0.25, 0.7, size), rng.choice([0.02, 0.05, 0.1], size), (count, size)
    )
    positions[: count // 4] += rng.normal(0, 0.15, size) * (seed % 2)
    limits = space.limits({}, count)
    return space.named(_engine.double.place(model.layout, *limits, positions.clip(0.03, 0.97)))


def tumours(seeds=range(100, 112)):
    gtab, rows = cmm.breast_protocol(), []
    for name in ("ball-sphere", "zeppelin-sphere", "tensor-sphere", "ball-sphereGDR"):
        model, covered, gains = cmm.get_model(name, gtab), [], []
        for seed in seeds:
            count, snr = (400, 2000)[seed // 2 % 2], (20, 35, 50)[seed % 3]
            truth = random_tumour(model, seed, count)
            signal = model.predict(truth, evecs=stats.special_ortho_group.rvs(3, count, seed))
            data = add_rician_noise(signal, 1 / snr / np.sqrt(gtab.averages), seed=seed)
            plain, fit = model.fit(data), model.fit(data, prior="learned")
            for key in truth.keys() - {"ec_fraction"}:
                low, high = fit.interval(key)
                covered.append(100 * np.mean((low < truth[key]) & (truth[key] < high)))
                gains.append(
                    rms(plain.params[key] - truth[key]) / rms(fit.params[key] - truth[key])
                )
        figures = np.mean(covered), *np.percentile(covered, [5, 0])
        rows.append([name, f"{np.median(gains):.1f}", *(f"{value:.0f}" for value in figures)])
    header = ["Model", "Error lower by, median", "Covered, %: mean", "5th percentile", "Least"]
    return captioned(
        f"""The learned prior on the breast paper's protocol, over every parameter of {len(seeds)}
        random tumours of 400 or 2000 voxels, at SNR 20 to 50.""",
        table(header, rows),
    )


def pulsed_protocols():
    def at_times(b, small, bigs):
        timings = ({"small_delta": small, "big_delta": big, "echo_time": 0.1} for big in bigs)
        return cmm.join_tables([cmm.pgse_table(b, **timing) for timing in timings])

    return [
        at_times([0, 400, 800, 1200, 1600, 2200, 2900], 0.02, (0.025, 0.07)),
        at_times([0, 500, 1000, 1500, 2000, 3000], 0.012, (0.02, 0.04, 0.08)),
        verdict_protocol(),
        cmm.breast_protocol(),
    ]


def valleys(count=200, seed=41):
    rng, found = np.random.default_rng(seed), {}
    models = [cmm.get_model("ball-sphere", gtab) for gtab in pulsed_protocols()]
    ranges = {"ic_fraction": (0.25, 0.7), "ic_radius": (3, 11)}
    ranges |= dict.fromkeys(("ic_diffusivity", "ec_diffusivity"), (0.6e-3, 2.2e-3))
    for model in models * (count // len(models)):
        size, snr = rng.choice([400, 2000]), rng.choice([20, 40, 100, 250])
        spread, truth = rng.choice([0, 0.04, 0.1, 0.2]), {}
        for name, span in ranges.items():
            values = rng.uniform(*span) * rng.lognormal(0, spread, size)
            truth[name] = values.clip(max=0.97 * model.parameters[name].bounds[1])
        sigma = 1 / snr / np.sqrt(model.gtab.averages)
        fit = model.fit(add_rician_noise(model.predict(truth), sigma, seed=rng), prior="learned")
        for name, values in truth.items():
            (low, high), is_marked = fit.interval(name), fit.marks[name] > 0
            is_false = ~is_marked & ((values < low) | (high < values))
            found.setdefault(name, []).append((is_false.mean(), is_marked.mean()))
    rows = [
        [name, f"{false.mean():.1%}", np.sum(false > 0.5), f"{marked.mean():.0%}"]
        for name, (false, marked) in ((name, np.transpose(runs)) for name, runs in found.items())
    ]
    return captioned(
        f"""The learned prior with ball-sphere on four protocols of pulses alone, which hardly tell
        a radius from the diffusivity in the cells: {count} random tumours at SNR 20 to 250.""",
        table(["Parameter", "False assurance", "Tumours with over 50%", "Marked"], rows),
    )


def heart():
    model, data, truth = heart_scan(20, slice(8, 20))
    plain, rows = model.fit(data, truth["lv"]), []
    for prior in PRIORS:
        found = scores(model.fit(data, truth["lv"], prior=prior), plain, truth, truth["lv"])
        rows.append([prior, *(f"{value:.0f}" for value in found)])
    header = ["Prior", "Fraction: error lower by", "Covered, %", "Radius: error lower by"]
    return captioned(
        """A mouse heart at SNR 20, with cylinder-pancake. Its cells are the same everywhere, which
        is the easiest case for a prior, and its intervals are then wider than they need be.""",
        table([*header, "Covered, %"], rows),
    )


def correlation(first, second, mask):
    return f"{np.corrcoef(first[mask], second[mask])[0, 1]:.2f}"


def real_prostate_scan():
    folder = DATA / "prostate_steam_exvivo"
    b, small, big = np.loadtxt(folder / "scheme.csv", delimiter=",", skiprows=1).T[:3]
    timing = {"small_delta": small / 1e3, "big_delta": big / 1e3, "echo_time": 0.02}
    model = cmm.get_model("ball-sphere", cmm.pgse_table(b, bvecs=np.eye(3)[[0] * 11], **timing))
    return model, image(folder / "dwi.nii.gz"), image(folder / "samples.nii.gz") > 0


def real_prostate():
    folder, (model, data, mask) = DATA / "prostate_steam_exvivo", real_prostate_scan()
    epithelium = image(folder / "composition_ESL.nii.gz")[..., 0]
    fractions = {p or "none": model.fit(data, mask, prior=p).ic_fraction for p in (None, *PRIORS)}
    fractions["the authors' own, set by hand"] = image(folder / "authors_fs.nii.gz")
    rows = [[name, correlation(values, epithelium, mask)] for name, values in fractions.items()]
    return captioned(
        f"""Fixed prostate at 16.4 T, {mask.sum():,} voxels of nine samples, by Adam Phipps and
        co-workers (github.com/AdamPhippsUCL/Prostate-Microimaging-Project). The model is
        ball-sphere with its default bounds. The epithelium is their segmentation of MR
        microscopy.""",
        table(["Prior", "Correlation of the fraction with the epithelium"], rows),
    )


def spinal_cord_scan():
    folder = DATA / "cat_spinal_cord"
    gtab = cmm.read_scheme(folder / "2D_qspace.scheme")
    model = cmm.CompartmentModel(gtab, ic=cmm.Cylinder(), ec=cmm.Zeppelin())
    return model, image(folder / "dwi_2D.nii.gz"), image(folder / "mask.nii.gz") > 0


def spinal_cord():
    folder, (model, data, mask) = DATA / "cat_spinal_cord", spinal_cord_scan()
    restricted, diameter = (
        image(folder / f"histology_{name}.nii.gz").reshape(mask.shape)
        for name in ("fr", "axonEquivDiameter")
    )
    white, rows = mask & (restricted > WHITE_MATTER), []
    for prior in (None, *PRIORS):
        fit = model.fit(data, mask, prior=prior)
        radius, (low, high) = fit.ic_radius, model.parameters["ic_radius"].bounds
        on_bound = np.mean(((radius < 1.01 * low) | (radius > 0.99 * high))[white])
        both = correlation(fit.ic_fraction, restricted, white), correlation(radius, diameter, white)
        rows.append(
            [prior or "none", f"{on_bound:.0%}", *both, f"{2 * np.median(radius[white]):.1f}"]
        )
    header = ["Prior", "Radius on a bound", "Fraction: correlation", "Diameter: correlation"]
    return captioned(
        f"""Cat spinal cord with registered histology, by Duval et al. (doi:10.17605/OSF.IO/YP4QG),
        on its in-plane protocol. The model is cylinder-zeppelin with its default bounds. White
        matter is the {white.sum()} voxels whose restricted fraction exceeds {WHITE_MATTER} in the
        histology. Its median diameter there is {np.median(diameter[white]):.1f} µm.""",
        table([*header, "Median diameter, µm"], rows),
    )


def simulated():
    return "\n".join(part() for part in (prostates, lesions, tumours, valleys, heart))


def real():
    return f"{real_prostate()}\n{spinal_cord()}"
