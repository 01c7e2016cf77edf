"""Accuracy and speed of the phantoms and the cardiac tools, for doc/cardiac.md and simulation.md.

Run ``python benchmarks/cardiac.py [angles|filter|tracking|speed]...``; by default, all four.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, voxel_sizes

from dipy_cmm import cardiac
from dipy_cmm._support.images import load_map, save_map
from dipy_cmm.models import get_model
from dipy_cmm.simulation import heart_phantom, ventricle_anatomy
from dipy_cmm.simulation.grid import oriented_grid

MODEL = "cylinder-pancake"


def command(folder, line):
    """Run an installed command, and return its wall time."""
    name, *arguments = line.split()
    start = time.perf_counter()
    program = Path(sys.executable).with_name(name)
    subprocess.run([program, *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def tilted(orientation):
    shape, affine = oriented_grid((48, 48, 27), 0.1875, orientation, permute=True)
    return heart_phantom(shape, affine=affine, tilt=30)


def angles():
    print("Tilted 30°, SNR 50: automatic mask, fit, estimated axis. Median absolute errors.")
    axis = ventricle_anatomy(tilt=30).long_axis
    for orientation in ("RAS", "LAS", "RAI", "ARS", "SLA", "PIL"):
        heart = tilted(orientation)
        mask = cardiac.tissue_mask(heart.data, heart.gtab)
        fit = get_model(MODEL, heart.gtab).fit(heart.data, mask=mask)
        found = cardiac.fiber_angles(fit.evecs, mask, heart.affine)
        errors = {n: np.nanmedian(abs(a - heart.truth[n])) for n, a in found.maps.items()}
        errors["axis"] = np.degrees(np.arccos(found.ventricle.long_axis @ axis))
        listed = "  ".join(f"{name} {error:.2f}°" for name, error in errors.items())
        print(f"  {orientation}  Dice {cardiac.dice(mask, heart.mask):.4f}  {listed}")


def filtering():
    print("dipy_cmm_filter, then dipy_fit_cmm. Median relative error and its rms, in %.")
    for snr in (50, 15):
        with tempfile.TemporaryDirectory() as folder:
            heart = heart_phantom(snr=snr)
            heart.save(folder)
            for label, options in ("raw", None), ("filtered", ""), ("--mix", "--mix"):
                stem = "dwi" if options is None else "filtered"
                if options is not None:
                    command(folder, f"dipy_cmm_filter dwi.nii.gz dwi.scheme --force {options}")
                files = f"{stem}.nii.gz {stem}.scheme mask.nii.gz"
                command(folder, f"dipy_fit_cmm {files} --model {MODEL} --out_dir fit --force")
                cells = []
                for name in ("ic_fraction", "ic_radius"):
                    ratio = load_map(f"{folder}/fit/{name}.nii.gz")[0] / heart.truth[name]
                    error = 100 * (ratio[heart.mask] - 1)
                    cells.append(
                        f"{name} {np.median(error):+5.1f} ({np.mean(error**2) ** 0.5:.1f})"
                    )
                print(f"  SNR {snr} {label:9}", *cells)


def deviation(path, *hearts):
    """The median angle between the streamlines' steps and each heart's nearest true fibre."""
    lines = nib.streamlines.load(path).streamlines
    steps = np.concatenate([np.diff(line, axis=0) for line in lines])
    middles = np.concatenate([line[:-1] for line in lines]) + steps / 2
    lengths, errors = np.linalg.norm(steps, axis=1), []
    for heart in hearts:
        voxels = np.rint(apply_affine(np.linalg.inv(heart.affine), middles)).astype(int)
        fibres = heart.evecs[..., 0][tuple(voxels.clip(0, np.array(heart.mask.shape) - 1).T)]
        fibres = fibres @ (heart.affine[:3, :3] / voxel_sizes(heart.affine)).T
        cosines = (abs(np.vecdot(steps, fibres)) / lengths).clip(max=1)
        errors.append(f"{np.degrees(np.nanmedian(np.arccos(cosines))):.1f}°")
    return (
        f"{len(lines):5} streamlines of {lengths.sum() / len(lines):4.1f} mm: {', '.join(errors)}"
    )


def tracking():
    print("Tilted 30° and stored mirrored and permuted, SNR 50.")
    print("Angle to the true fibre at each step (on a 4× finer grid), and at the voxel's centre.")
    heart = tilted("SRP")
    shape, affine = oriented_grid((192, 192, 108), 0.1875 / 4, "RAS", permute=True)
    truths = ventricle_anatomy(shape, affine=affine, tilt=30), heart
    with tempfile.TemporaryDirectory() as folder:
        fit = get_model(MODEL, heart.gtab).fit(heart.data, mask=heart.mask)
        fit.save(Path(folder, "fit"), heart.affine)
        seeds = heart.mask & (np.random.default_rng(0).random(heart.mask.shape) < 0.05)
        save_map(Path(folder, "seeds.nii.gz"), seeds, heart.affine)
        for method in ("deterministic", "probabilistic"):
            command(folder, f"dipy_cmm_track fit --method {method} --force")
            print(f"  dipy_cmm_track {method}", deviation(Path(folder, "tracks.trk"), *truths))
        for method in ("det", "eudx", "cp", "prob", "ptt"):
            command(
                folder,
                "dipy_track fit/peaks.pam5 stopping.nii.gz seeds.nii.gz --step_size 0.05 "
                f"--minlen 1 --maxlen 30 --tracking_method {method} --out_tractogram t.trk --force",
            )
            print(f"  dipy_track {method:17}", deviation(Path(folder, "t.trk"), *truths))


def speed():
    for shape in ((48, 48, 27), (96, 96, 54)):
        print(f"{shape} × 305: wall and CPU seconds in Python")

        def timed(function, *arguments, **options):
            wall, cpu = time.perf_counter(), time.process_time()
            result = function(*arguments, **options)
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            print(f"  {function.__name__:20} {wall:6.2f} {cpu:6.2f}")
            return result

        heart = timed(heart_phantom, shape)
        data = np.asfortranarray(heart.data)  # as read from a file
        timed(cardiac.tissue_mask, data, heart.gtab)
        timed(cardiac.butterworth_filter, data, mask=heart.mask)
        timed(cardiac.downsample, data, heart.affine, 4)
        timed(cardiac.fiber_angles, heart.evecs, heart.mask, heart.affine)
    print("The default phantom: wall seconds of each command")
    with tempfile.TemporaryDirectory() as folder:
        for line in (
            "dipy_cmm_simulate",
            "dipy_cmm_simulate --phantom tumour --out_dir tumour",
            "dipy_cmm_mask dwi.nii.gz",
            "dipy_cmm_filter dwi.nii.gz",
            "dipy_cmm_downsample dwi.nii.gz",
            f"dipy_fit_cmm dwi.nii.gz dwi.scheme mask.nii.gz --model {MODEL} --out_dir fit",
            "dipy_cmm_angles fit mask.nii.gz --rv_insertion 32 37 20",
            "dipy_cmm_regions segments.nii.gz fit",
            "dipy_cmm_track fit --wall mask.nii.gz",
        ):
            print(f"  {command(folder, line):6.2f}  {line}")


if __name__ == "__main__":
    parts = {"angles": angles, "filter": filtering, "tracking": tracking, "speed": speed}
    for part in sys.argv[1:] or parts:
        parts[part]()
