"""What check_assumptions names and marks: python benchmarks/assumptions.py [part ...] [--seed N]

The parts are heart, processed, filtered, cells, quiet, lesion, oscillating, real and cost. All but
lesion and cost read the shared data. Patch2Self is tried if scikit-learn is installed.
"""

import argparse
import importlib.util
import sys
import tempfile
import time
import tracemalloc
from itertools import product
from pathlib import Path

import nibabel as nib
import numpy as np
from dipy.denoise.patch2self import patch2self
from measure import SHARED, print_table
from real_cells import read_mati
from scipy import ndimage

import dipy_cmm as cmm
from dipy_cmm import simulation
from dipy_cmm.inference import check_assumptions, measure_noise
from dipy_cmm.inference.attention import findings
from dipy_cmm.models import Mark, Status
from dipy_cmm.study import butterworth_filter
from dipy_cmm.study.denoising import denoise_frames

DATA = SHARED / "data"
HEART = {"ic_fraction": 0.62, "ic_radius": 7.0, "ic_diffusivity": 1.2e-3}
HEART |= {"ec_diffusivity": 2.3e-3, "ec_diffusivity3": 1e-3}
VERDICT = ["named", "radius", "radius marked", "false assurance: fraction", "radius"]


def simulator(name):
    """A module of the shared tissue."""
    sys.path.insert(0, str(SHARED / "tissue"))
    return importlib.import_module(name)


def image(path):
    return nib.load(path).get_fdata(dtype=np.float32)


def checked(model, data, mask=None):
    """The marked fit, the check, and its CPU seconds."""
    fit = model.fit(data, mask, progress=False)
    start = time.process_time()
    check = check_assumptions(fit, data, n_jobs=1, progress=False)
    return fit, check, time.process_time() - start


def named(check):
    ties = ["+".join(tie) for tie in check.record.get("ties", ())]
    text = " or ".join(["+".join(check.failed) or "nothing", *ties])
    return text + ("" if check.record.get("preferred", True) else " (undecided)")


def dependent(fit, where=None):
    status = fit.status[fit.fitted if where is None else where]
    return f"{np.mean(status & Status.MODEL_DEPENDENT > 0):.0%}"


def false_assurance(fit, name, truth):
    low, high = fit.interval(name)
    return np.mean(((fit.marks[name] == 0) & ((low > truth) | (high < truth)))[fit.fitted])


def heart(seed):
    source, rows = simulator("mouse_heart"), []
    gtab = cmm.read_scheme(source.SCHEME)
    cases = [(effects, 50) for effects in ([], ["t2"], ["sizes"], ["exchange"], ["t2", "sizes"])]
    cases += [(effects, 50) for effects in (["cross_terms"], ["t2", "cross_terms"])]
    cases += [(effects, 25) for effects in ([], ["t2"], ["sizes"], ["exchange"])]
    for effects, snr in cases:
        with tempfile.TemporaryDirectory() as folder:
            truth = source.write(folder, effects, snr=snr, seed=seed, slices=slice(14, 16))
            data, mask = image(Path(folder, "dwi.nii")), truth["lv"]
        model = cmm.CylinderPancakeModel(gtab, sigma=1000 / snr)
        fit, check, seconds = checked(model, data, mask)
        misses = [f"{false_assurance(fit, n, truth[n]):.0%}" for n in ("ic_fraction", "ic_radius")]
        better = check.extended.fit(data, mask, progress=False) if check.extended else fit
        fractions = [f"{np.nanmedian(each.ic_fraction):.2f}" for each in (fit, better)]
        marked = f"{np.mean(fit.marks['ic_fraction'][mask] > 0):.0%}"
        label = "+".join(effects) or "none"
        rows.append([label, snr, named(check), marked, *misses, *fractions, f"{seconds:.1f}"])
    header = ["effect", "SNR", "named", "fraction marked", "false assurance: fraction", "radius"]
    print_table([*header, "fraction", "extended", "CPU s"], rows)


def slab(seed, effects=(), **tissue):
    """Some slices of a heart: the image, its table, the truth, all its tissue and a mask to fit."""
    source = simulator("mouse_heart")
    with tempfile.TemporaryDirectory() as folder:
        truth = source.write(folder, effects, seed=seed, slices=slice(13, 20), **tissue)
        raw, tissue = image(Path(folder, "dwi.nii")), image(Path(folder, "tissue.nii.gz")) > 0
    mask = ndimage.binary_erosion(truth["lv"], border_value=1)
    return raw, cmm.read_scheme(source.SCHEME), truth, tissue, mask


def verdict(model, data, mask, truth):
    """The columns of `VERDICT`."""
    fit, check, _ = checked(model, data, mask)
    shares = [np.mean(fit.marks["ic_radius"][mask] > 0)]
    shares += [false_assurance(fit, name, truth[name]) for name in ("ic_fraction", "ic_radius")]
    return [named(check), f"{np.nanmedian(fit.ic_radius):.2f}", *(f"{x:.0%}" for x in shares)]


def processed(seed):
    """What smoothing and denoising do, with the air and with everything but the tissue blanked."""
    rows = []
    for effects in ([], ["exchange"]):
        raw, gtab, truth, tissue, mask = slab(seed, effects)
        versions = {
            "dipy_cmm_filter": butterworth_filter(raw, tissue, gtab=gtab),
            "plain Butterworth": butterworth_filter(raw, tissue),
            "Gaussian": ndimage.gaussian_filter(raw, (0.6, 0.6, 0.6, 0)),
            "interpolated": ndimage.shift(raw, (0.5, 0.5, 0, 0), order=1, mode="nearest"),
            "MP-PCA": np.moveaxis(denoise_frames(np.moveaxis(raw, 3, 0), False, 1), 0, 3),
        }
        if importlib.util.find_spec("sklearn"):
            versions["Patch2Self"] = patch2self(raw, gtab.bvals)
        for (label, whole), air in product(versions.items(), (True, False)):
            data = whole if air else whole * tissue[..., None]
            noise = measure_noise(data, gtab, mask=mask)
            found = verdict(cmm.CylinderPancakeModel(gtab, **noise.options), data, mask, truth)
            rows.append(["+".join(effects) or "none", label, air, f"{noise.floor:.1f}", *found])
    print_table(["effect", "image", "air", "σ, of 20", *VERDICT], rows)


def filtered(seed):
    """dipy_cmm_filter, with the noise as the command measures it and with only the floor given."""
    rows = []
    tissues = (1 / 3, 7, 0.62), (0.2, 5, 0.75), (0.55, 9, 0.5)
    for snr, (cutoff, radius, fraction) in product((25, 50, 100), tissues):
        raw, gtab, truth, tissue, _ = slab(seed, snr=snr, radius=radius, fraction=fraction)
        data, mask = butterworth_filter(raw, tissue, gtab=gtab, cutoff=cutoff), truth["lv"]
        measured = measure_noise(data, gtab, mask=mask).options
        for label, options in (("measured", measured), ("floor", {"noise_floor": 1000 / snr})):
            found = verdict(cmm.CylinderPancakeModel(gtab, **options), data, mask, truth)
            rows.append([snr, f"{cutoff:.2f}", radius, label, *found])
    print_table(["SNR", "cutoff", "true radius", "noise", *VERDICT], rows)


def cells(seed):
    path, rows = DATA / "mati_cancer_cells" / "simulated_spheres.csv", []
    for label, chosen in (("pulsed", lambda c: c["n_cycles"] == 0), ("all", None)):
        columns, used, gtab = read_mati(path, chosen)
        for walls in ("tau100", "tauInf"):
            names = [name for name in columns.dtype.names if name.endswith(walls)]
            clean = np.array([columns[name][used] for name in names])
            radii = np.array([float(name[1:3]) / 2 for name in names])
            for snr, copies in ((np.inf, 1), (50, 40)):
                data = np.repeat(clean, copies, axis=0)
                if np.isfinite(snr):
                    data = simulation.add_rician_noise(data, 1 / snr, seed=seed)
                fit, check, _ = checked(cmm.BallSphereModel(gtab), data)
                marked = np.mean(fit.marks["ic_radius"] & Mark.MODEL_DEPENDENT > 0)
                misses = false_assurance(fit, "ic_radius", np.repeat(radii, copies))
                rows.append([label, walls, snr, named(check), f"{marked:.0%}", f"{misses:.0%}"])
    print_table(["rows", "walls", "SNR", "named", "radius marked", "false assurance"], rows)

    columns, used, gtab = read_mati(path, lambda c: c["n_cycles"] == 0)
    rows = []
    for name in columns.dtype.names[6:]:
        data = simulation.add_rician_noise(np.tile(columns[name][used], (200, 1)), 0.02, seed=seed)
        fit, check, _ = checked(cmm.BallSphereModel(gtab), data)
        rows.append([name, named(check), dependent(fit)])
    print_table(["pulsed rows of one size, SNR 50", "named", "marked"], rows)


def quiet(seed):
    """Tissue that keeps to its model."""
    source, rows = simulator("prostate"), []
    for snr in (15, 30, 100):
        with tempfile.TemporaryDirectory() as folder:
            truth = source.write(folder, seed, snr)
            scan = cmm.read_scan(*(Path(folder, f"b{b}.nii.gz") for b in source.B))
            data = scan.load()
        for options in ({}, {"sigma": 1000 * np.exp(-80 / 90) / snr}):
            model = cmm.VerdictIsotropicModel(scan.gtab, **options)
            fit, check, seconds = checked(model, data, truth["labels"] > 0)
            label = f"prostate.py, σ {'given' if options else 'fitted'}"
            rows.append([label, snr, named(check), dependent(fit), f"{seconds:.1f}"])
    phantoms = {
        "cylinder-pancake": (simulation.heart_phantom, (24, 24, 6)),
        "zeppelin-sphere": (simulation.tumour_phantom, (32, 32, 2)),
        "verdict-isotropic": (simulation.prostate_phantom, (40, 40, 3)),
    }
    for name, (make, shape) in phantoms.items():
        for snr in (15, 50):
            scan = make(shape, model=name, snr=snr, seed=seed)
            fit, check, seconds = checked(cmm.get_model(name, scan.gtab), scan.data, scan.mask)
            rows.append([make.__name__, snr, named(check), dependent(fit), f"{seconds:.1f}"])
    print_table(["scan", "SNR", "named", "marked", "CPU s"], rows)


def lesion(seed):
    """A patch with separate T2s, in sound tissue."""
    model, rows = cmm.CylinderPancakeModel(cmm.heart_protocol(), sigma=0.02), []
    for side in (3, 5, 10):
        patch = np.zeros((80, 80, 1), dtype=bool)
        patch[20 : 20 + side, 30 : 30 + side] = True
        tissue = HEART | {"ic_r2_difference": 19.0 * patch}
        clean = model.with_options(relaxation="separate").predict(tissue)
        fit, check, _ = checked(model, simulation.add_rician_noise(clean, 0.02, seed=seed))
        rows.append([side**2, named(check), dependent(fit, patch), dependent(fit, ~patch)])
    print_table(["voxels of 6,400", "named", "marked there", "elsewhere"], rows)


def oscillating(seed):
    rows = []
    for name in ("simulated_spheres", "mel_cells"):
        columns, _, gtab = read_mati(DATA / "mati_cancer_cells" / f"{name}.csv")
        data = np.array([columns[column] for column in columns.dtype.names[6:]])
        for label, table in (
            ("as pulses", gtab.replace(cycles=None, rise_time=None)),
            ("as they are", gtab),
        ):
            fit, check, _ = checked(cmm.BallSphereModel(table), data)
            rows.append([name, label, named(check), dependent(fit)])
    print_table(["cells", "oscillations given", "named", "marked"], rows)


def real(seed):
    gtab = cmm.read_scheme(DATA / "heart_voxels" / "heart.scheme")
    data = image(DATA / "heart_voxels" / "dwi.nii.gz")[:2]
    print(findings(checked(cmm.CylinderPancakeModel(gtab), data)[0], data)[0], end="\n\n")

    folder = DATA / "cat_spinal_cord"
    gtab = cmm.read_scheme(folder / "2D_qspace.scheme")
    data, mask = image(folder / "dwi_2D.nii.gz"), image(folder / "mask.nii.gz") > 0
    noise = measure_noise(data, gtab, mask=mask).options
    model = cmm.CompartmentModel(gtab, ic=cmm.Cylinder(), ec=cmm.Zeppelin(), **noise)
    fit, check, seconds = checked(model, data, mask)
    print(f"Tested {', '.join(check.tested)} in {seconds:.1f} CPU s.")
    print(findings(fit, data)[0], end="\n\n")


def cost(seed):
    scan, rows = simulation.prostate_phantom((50, 50, 4), seed=seed), []
    for copies in (1, 100):
        data = np.tile(scan.data, (1, 1, copies, 1))
        fit = cmm.VerdictIsotropicModel(scan.gtab).fit(data, progress=False)
        tracemalloc.start()
        start = time.process_time()
        check = check_assumptions(fit, data, n_jobs=1)
        seconds, peak = time.process_time() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rows.append([f"{data[..., 0].size:,}", named(check), f"{seconds:.1f}", f"{peak / 1e6:.0f}"])
    print_table(["voxels", "named", "CPU s", "MB"], rows)


_PARTS = heart, processed, filtered, cells, quiet, lesion, oscillating, real, cost
PARTS = {part.__name__: part for part in _PARTS}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for part in arguments.parts or PARTS:
        PARTS[part](arguments.seed)
