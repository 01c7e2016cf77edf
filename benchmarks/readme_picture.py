"""Draw doc/images/heart.png, from a fit of the default heart phantom."""

import io
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

from dipy_cmm import get_model
from dipy_cmm.cardiac import fiber_angles
from dipy_cmm.report import plot_angle_map, plot_parameter
from dipy_cmm.simulation import heart_phantom

heart = heart_phantom()
fit = get_model("cylinder-pancake", heart.gtab).fit(heart.data, mask=heart.mask)
angles = fiber_angles(fit.evecs, heart.mask, heart.affine)

figure = Figure(figsize=(12, 2.8), layout="constrained")
fraction, radius, error, helix = figure.subplots(1, 4)
last = heart.mask.any(axis=(0, 1)).nonzero()[0][-1]
base = fit[:, :, last]
plot_parameter(fraction, base, "ic_fraction", title="Cell fraction")
plot_parameter(radius, base, "ic_radius", title="Cell radius")
plot_parameter(error, base, "ic_radius", error=True, title="Its standard error")
error.set_xlabel("orange: leans on a bound", fontsize="small")
plot_angle_map(helix, angles, position=1)
helix.set_title("Helix angle", fontsize="medium")

png = io.BytesIO()
figure.savefig(png, dpi=130)
path = Path(__file__).parents[1] / "doc" / "images" / "heart.png"
path.parent.mkdir(exist_ok=True)
Image.open(png).convert("RGB").save(path, optimize=True)
print(f"{path.name}: {path.stat().st_size / 1e3:.0f} kB")
