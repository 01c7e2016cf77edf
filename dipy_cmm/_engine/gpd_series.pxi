# The Gaussian phase series. With s = α²x and ρ = Δ/δ, over the roots α of the geometry:
#
#     φ(x) = Σ w(α) N(s) / (s³ (ρ − 1/3)),    w = 2 / (α² − k),  Σ w = 1
#     N(s) = [2 (s + expm1(−s)) − expm1(−s)²] − expm1(−s (ρ − 1)) expm1(−s)²
#
# Written so, only the bracket cancels, and it does not depend on the timing.

from libc.math cimport expm1


cdef inline double pulse_term(double s) noexcept nogil:
    """The bracket over s³. Its series is within 1e-10 below 0.02."""
    if s < 0.02:
        return 2.0 / 3 + s * (-0.5 + s * (7.0 / 30 + s * (-1.0 / 12 + s * 31.0 / 1260)))
    return (2 * (s + expm1(-s)) - expm1(-s) ** 2) / (s * s * s)


def gpd_tables(const double[::1] roots, const double[::1] weights, const double[::1] ratios):
    """Tabulate φ for each Δ/δ, as (ratio, node, [φ, its change per cell])."""
    # Two more nodes at each end serve the five-point derivative.
    cdef int n_nodes = TABLE_SIZE + 4
    phi = np.zeros((ratios.shape[0], n_nodes))
    cdef double[:, ::1] total = phi
    cdef double x, s, within, between, gap
    cdef Py_ssize_t node, m, timing
    with nogil:
        for node in range(n_nodes):
            x = exp(<int>TABLE_START + (node - 2.0) / <int>TABLE_DENSITY)
            for m in range(roots.shape[0]):
                s = roots[m] * roots[m] * x
                within = weights[m] * pulse_term(s)
                between = weights[m] * expm1(-s) ** 2 / (s * s * s)
                for timing in range(ratios.shape[0]):
                    gap = s * (ratios[timing] - 1)
                    total[timing, node] += within + between * (1 if gap > 36 else -expm1(-gap))
    phi /= np.asarray(ratios)[:, None] - 1 / 3.0
    shifted = [phi[:, k:k + TABLE_SIZE] for k in range(5)]
    change = (shifted[0] - shifted[4] + 8 * (shifted[3] - shifted[1])) / 12
    return np.stack([shifted[2], change], axis=2)
