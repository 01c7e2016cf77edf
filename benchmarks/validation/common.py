"""What the validation's parts, and the protocol benchmark, share."""

from pathlib import Path

import numpy as np

from dipy_cmm.simulation import add_rician_noise

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
PAPER_ESTIMATOR = {"noise": "gaussian", "baseline": "b0"}  # of Farzi 2021
# Around the values that Farzi 2021 and Bailey 2017 report, but clear of the models' bounds.
MYOCARDIUM = {
    "ic_fraction": (0.45, 0.75),
    "ic_diffusivity": (0.7e-3, 1.2e-3),
    "ic_radius": (4, 10),
    "ec_diffusivity": (2.2e-3, 2.8e-3),
    "ec_diffusivity3": (0.5e-3, 1.2e-3),
}
TUMOUR = {
    "ic_fraction": (0.3, 0.6),
    "ic_diffusivity": (0.8e-3, 1.2e-3),
    "ic_radius": (6, 9),
    "ec_diffusivity": (1.3e-3, 1.8e-3),
    "ec_diffusivity2": (0.6e-3, 1.0e-3),
    "ec_diffusivity3": (0.3e-3, 0.5e-3),
}


def for_model(model, ranges):
    """The ranges of the parameters that this model has."""
    return {name: span for name, span in ranges.items() if name in model.space.parameters}


def scan(gtab, attenuation, snr, t2, *, seed=0, snr_echo_time=None):
    """Magnitudes with σ = 1, whose SNR at b=0 holds at the shortest echo time, or another."""
    start = gtab.echo_time.min() if snr_echo_time is None else snr_echo_time
    signal = snr * attenuation * np.exp((start - gtab.echo_time) / t2)
    return add_rician_noise(signal, 1 / np.sqrt(gtab.averages), seed=seed)


def rms(errors):
    return float(np.sqrt(np.mean(np.square(errors))))


def table(header, rows):
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
