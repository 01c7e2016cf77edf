"""The model selection and Figure 9 of Bailey 2017."""

import numpy as np
from common import TUMOUR, for_model, scan, table

from dipy_cmm.acquisition import breast_protocol
from dipy_cmm.cardiac import downsample
from dipy_cmm.inference.selection import select_model
from dipy_cmm.models import get_model
from dipy_cmm.models.catalogue import model_names
from dipy_cmm.models.tissue import draw_tissue
from dipy_cmm.simulation import tumour_phantom

N_VOXELS = 300


def selection():
    gtab, names, rows = breast_protocol(), model_names("breast"), []
    models = [get_model(name, gtab, baseline="t2", sigma=1.0) for name in names]
    for name, fraction, snr in (
        ("zeppelin-sphere", (0.3, 0.6), 100),
        ("zeppelin-sphere", (0.3, 0.6), 20),
        ("zeppelin-sphere", (0.05, 0.15), 100),
        ("zeppelin-sphere", (0.05, 0.15), 20),
        ("ball-sphere", (0.3, 0.6), 100),
        ("tensor-sphere", (0.3, 0.6), 100),
        ("tensor", None, 100),
    ):
        true = get_model(name, gtab)
        ranges = for_model(true, TUMOUR | {"ic_fraction": fraction})
        params, evecs = draw_tissue(true, N_VOXELS, ranges=ranges, margin=0.2)
        data = scan(gtab, true.predict(params, evecs=evecs), snr, 0.07)
        fits = select_model(models, data, progress=False).fits
        row = [name, "{} to {}".format(*fraction) if fraction else "none", snr]
        for criterion in ("aic", "bic"):
            best = np.array(names)[np.argmin([getattr(fit, criterion) for fit in fits], axis=0)]
            single = np.isin(best, ("ball", "zeppelin", "tensor"))
            row += [f"{single.mean():.0%}", f"{np.mean(best == name):.0%}"]
        rows.append(row)
    chosen = [f"{c}: {what}" for c in ("AIC", "BIC") for what in ("one compartment", "true model")]
    return f"""\
The paper found no voxel, in seven samples, that ADC or the diffusion tensor explained best. We
have none of its scans. Each row is {N_VOXELS} voxels on its protocol, with radii of 6 to 9 µm and a
T2 of 70 ms, and all nine of its models compete under its estimator. Its example voxel has SNR 100.

{table(["true model", "cell fraction", "SNR", *chosen], rows)}

The last row is the control: with no cells, a single compartment should be chosen. The paper's
finding holds at its SNR. It fails where few cells meet a low SNR, sooner by BIC than by AIC.
"""


def resolution():
    phantom = tumour_phantom(model="zeppelin-sphere")
    clean = tumour_phantom(model="zeppelin-sphere", snr=np.inf).data
    model, rows = get_model("zeppelin-sphere", phantom.gtab, baseline="t2"), []
    for factor in (1, 2, 4, 8):
        mask = downsample(phantom.mask, phantom.affine, factor)[0]
        row = [0.25 * factor, mask.sum()]
        for data in (phantom.data, clean):
            coarse = downsample(data, phantom.affine, factor)[0]
            # Averaging magnitudes keeps their floor.
            floor = phantom.sigma if factor > 1 and data is not clean else None
            fit = model.with_options(noise_floor=floor).fit(coarse, mask, progress=False)
            row.append(f"{np.nanmedian(fit.ec_fa):.2f}")
        rows.append(row)
    return f"""\
Figure 9 shows the zeppelin's anisotropy fading as voxels of 0.25 mm are averaged to 1 and 2 mm. It
gives no numbers. We do the same to the tumour phantom, with zeppelin-sphere everywhere.

{table(["voxel (mm)", "voxels", "median FA at SNR 100", "without noise"], rows)}

The phantom's directions were built to stay coherent over about a millimetre, as the paper
describes. So this shows that such tissue gives the paper's effect, not that tumours are so built.
"""
