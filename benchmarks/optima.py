"""How often the default search finds the optimum: python benchmarks/optima.py [voxels] [seed]

Tissue is drawn across each model's bounds, at an SNR of 25, 50, 100 or 200 and with T2 decay. The
long search follows every default start and 50 random ones to its end.
"""

import sys

import numpy as np
from measure import cpu_seconds, print_table
from scipy import special

import dipy_cmm as cmm
from dipy_cmm.models import draw_tissue
from dipy_cmm.models.catalogue import HEART_MODELS
from dipy_cmm.simulation import add_rician_noise


def simulate(model, count, rng):
    """Noise-free signals, their σ, and magnitudes."""
    gtab = model.gtab
    params, evecs = draw_tissue(model, count, seed=rng)
    decay = np.exp(-(gtab.echo_time - gtab.echo_time.min()) / rng.uniform(0.05, 0.08, (count, 1)))
    clean = model.predict(params, evecs=evecs) * decay
    sigma = rng.choice([0.04, 0.02, 0.01, 0.005], (count, 1)) / np.sqrt(gtab.averages)
    return clean, sigma, add_rician_noise(clean, sigma, seed=rng)


def log_likelihood(data, clean, sigma):
    bessel = np.log(special.i0e(data * clean / sigma**2))
    return (np.log(data / sigma**2) - (data - clean) ** 2 / (2 * sigma**2) + bessel).sum(axis=1)


def row(model, others, count, rng):
    clean, sigma, own = simulate(model, count, rng)
    shares = [np.mean(model.fit(own).log_likelihood >= log_likelihood(own, clean, sigma))]
    each = -(-count // len(others))
    foreign = np.concatenate([simulate(other, each, rng)[2] for other in others])[:count]
    for variant, data in (
        (model, own),
        (model, foreign),
        (model.with_options(noise="gaussian"), foreign),
    ):
        shortfall = variant.fit(data, n_starts=50).log_likelihood - variant.fit(data).log_likelihood
        shares.append(np.mean(shortfall < 0.1))
    rate = count / cpu_seconds(lambda: model.fit(own, n_jobs=1))
    return model.name, *(f"{share:.1%}" for share in shares), f"{rate:,.0f}"


def rows(count, seed):
    rng = np.random.default_rng(seed)
    heart = [model(cmm.heart_protocol()) for model in HEART_MODELS]
    tumour = [m(cmm.breast_protocol()) for m in cmm.MODELS.values() if m not in HEART_MODELS[1:]]
    for family in (heart, tumour):
        for model in family:
            yield row(model, [other for other in family if other is not model], count, rng)


def main(count=1000, seed=0):
    header = ["model", "beats the truth", "own tissue", "other tissue", "other, least squares"]
    print_table([*header, "voxels per CPU-second"], rows(count, seed))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
