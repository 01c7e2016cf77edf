"""Bias and spread of every model against SNR."""

import numpy as np
from common import MYOCARDIUM, PAPER_ESTIMATOR, TUMOUR, for_model, scan, table

from dipy_cmm.acquisition import breast_protocol, heart_protocol
from dipy_cmm.models import MODELS, get_model
from dipy_cmm.models.catalogue import HEART_MODELS
from dipy_cmm.models.tissue import draw_tissue

N_VOXELS, SNRS = 400, (20, 50, 100)
SINGLE = {"diffusivity": (1e-3, 1.5e-3), "diffusivity2": (0.6e-3, 0.9e-3)}
SHAPES = {
    "ic_radius2": (8, 12),
    "ic_radius3": (4, 7),
    "ic_radius_shape": (3, 10),
    "ic_kappa2": (5, 15),
    "ic_kappa3": (15, 40),
    "stick_fraction": (0.05, 0.15),
}


def _errors(name):
    """For the default estimator and then the paper's, a cell of text for each parameter and SNR."""
    is_heart = MODELS[name] in HEART_MODELS
    gtab = heart_protocol() if is_heart else breast_protocol()
    model = get_model(name, gtab)
    ranges = for_model(model, (MYOCARDIUM if is_heart else TUMOUR) | SHAPES | SINGLE)
    if name in ("ball-ball", "zeppelin-ball", "tensor-ball"):
        ranges["ic_diffusivity"] = (0.1e-3, 0.25e-3)  # a slow pool stands in for the cells
    ranges = {key: span for key, span in ranges.items() if key not in model.space.fixed}
    truth, evecs = draw_tissue(model, N_VOXELS, ranges=ranges, margin=0.2)
    radii = [key for key in truth if model.parameters[key].unit == "µm"]
    shown = ["ic_fraction", *radii] if "ic_fraction" in truth else ["diffusivity"]
    paper = PAPER_ESTIMATOR if is_heart else {"baseline": "t2", "sigma": 1.0}
    rows = {key: [name if key == shown[0] else "", key] for key in shown}
    for estimator in (model, model.with_options(**paper)):
        for snr in SNRS:
            data = scan(gtab, model.predict(truth, evecs=evecs), snr, 0.05 if is_heart else 0.07)
            fit = estimator.fit(data, progress=False)
            for key, row in rows.items():
                error = 100 * (fit.params[key] / truth[key] - 1)
                low, middle, high = np.percentile(error, [16, 50, 84])
                row.append(f"{middle:+.1f} ± {(high - low) / 2:.1f}")
    return is_heart, list(rows.values())


def bias_and_spread():
    results = [_errors(name) for name in MODELS]
    header = ["model", "parameter", *(f"{e}, {snr}" for e in ("default", "paper") for snr in SNRS)]
    heart, breast = (
        table(header, [row for is_heart, rows in results if is_heart == wanted for row in rows])
        for wanted in (True, False)
    )
    return f"""\
Each model is fitted to {N_VOXELS} voxels of its own signal with Rician noise. Columns are the
estimator and the SNR, at b=0 and the shortest echo time. A cell is the median error ± half the
range of the middle 68%, in percent of the true value. A median is itself uncertain by 6% of the
spread beside it.

On the heart protocol, with a T2 of 50 ms. The paper's estimator divides by the b=0 signal and uses
least squares (`noise="gaussian", baseline="b0"`):

{heart}

On the breast protocol, with a T2 of 70 ms. The paper's estimator is Rician with a known σ and one
T2 (`baseline="t2", sigma=...`). Both hold exactly here, which favours it:

{breast}
"""
