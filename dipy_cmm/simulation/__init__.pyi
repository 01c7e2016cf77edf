from .noise import add_rician_noise as add_rician_noise
