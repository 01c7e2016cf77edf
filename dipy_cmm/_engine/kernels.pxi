# Compartment signals and their derivatives, one loop over the measurements each.
#
# s1, s2 and s3 are the squared direction cosines. A kernel writes the columns listed in
# structures.pxi. Simpler compartments repeat an input: a zeppelin is a tensor with d3 = d2.

from libc.math cimport erf


cdef void tensor(int size, real d1, real d2, real d3, column b, column s1, column s2, column s3,
                 column signal, column by_s2, column by_s3,
                 column by_d1, column by_d2, column by_d3) noexcept nogil:
    """E = exp(−b (d1 c1² + d2 c2² + d3 c3²))"""
    cdef real e, fall
    cdef int n
    for n in range(whole_lanes(size)):
        e = fast_exp(-b[n] * (d1 * s1[n] + d2 * s2[n] + d3 * s3[n]))
        fall = -b[n] * e
        signal[n] = e
        by_s2[n] = fall * (d2 - d1)
        by_s3[n] = fall * (d3 - d1)
        by_d1[n] = fall * s1[n]
        by_d2[n] = fall * s2[n]
        by_d3[n] = fall * s3[n]


cdef void cylinder(int size, real d, real r2, real r3, column b, column s1, column s2, column s3,
                   column apparent2, column growth2, column apparent3, column growth3,
                   column signal, column by_s2, column by_s3,
                   column by_d, column by_r2, column by_r3) noexcept nogil:
    """E = exp(−b (d c1² + D(r2) c2² + D(r3) c3²))"""
    cdef real per_d = <real>1 / d, per_r2 = <real>-2 / r2, per_r3 = <real>-2 / r3
    cdef real along, e, fall, g2, g3
    cdef int n
    for n in range(whole_lanes(size)):
        along = d * s1[n] + apparent2[n] * s2[n] + apparent3[n] * s3[n]
        e = fast_exp(-b[n] * along)
        fall = -b[n] * e
        g2, g3 = growth2[n] * s2[n], growth3[n] * s3[n]
        signal[n] = e
        by_s2[n] = fall * (apparent2[n] - d)
        by_s3[n] = fall * (apparent3[n] - d)
        by_d[n] = fall * (along + g2 + g3) * per_d
        by_r2[n] = fall * g2 * per_r2
        by_r3[n] = fall * g3 * per_r3


cdef void run_cylinder(Voxel* v, const double* q, real** out) noexcept nogil:
    cdef real* second = v.scratch
    cdef real* third = second if q[1] == q[2] else nth(v, v.scratch, 2)
    restricted_diffusivity(&v.scheme, ACROSS_CYLINDER, q[0], log_rate(q[0], q[1]),
                           second, nth(v, second, 1))
    if third != second:
        restricted_diffusivity(&v.scheme, ACROSS_CYLINDER, q[0], log_rate(q[0], q[2]),
                               third, nth(v, third, 1))
    cylinder(v.scheme.size, nonzero(q[0]), nonzero(q[1]), nonzero(q[2]), v.scheme.b,
             v.square[0], v.square[1], v.square[2], second, nth(v, second, 1),
             third, nth(v, third, 1), out[0], out[1], out[2], out[3], out[4], out[5])


cdef void sphere(int size, real d, real r, column b, column apparent, column growth,
                 column signal, column by_d, column by_r) noexcept nogil:
    """E = exp(−b D(r))"""
    cdef real per_d = <real>1 / d, per_r = <real>-2 / r, e
    cdef int n
    for n in range(whole_lanes(size)):
        e = fast_exp(-b[n] * apparent[n])
        signal[n] = e
        by_d[n] = -b[n] * e * (apparent[n] + growth[n]) * per_d
        by_r[n] = -b[n] * e * growth[n] * per_r


cdef void run_sphere(Voxel* v, const double* q, real** out) noexcept nogil:
    cdef real* growth = nth(v, v.scratch, 1)
    restricted_diffusivity(&v.scheme, WITHIN_SPHERE, q[0], log_rate(q[0], q[1]), v.scratch, growth)
    sphere(v.scheme.size, nonzero(q[0]), nonzero(q[1]), v.scheme.b, v.scratch, growth,
           out[SIGNAL], out[BY_INPUT], out[BY_INPUT + 1])


cdef void gamma_nodes(double shape, column log_ratio, column weight,
                      column weight_by_shape) noexcept nogil:
    """The trapezoid rule in t = (r / mean)^(1/3), which is nearly normal (Wilson-Hilferty)."""
    cdef double spread = 1 / sqrt(9 * shape), centre = 1 - spread * spread
    # More nodes reach further into the tails: 14 to 3.8 σ, and 40 to 5.6 σ.
    cdef double reach = 2.8 + 0.07 * <int>GAMMA_NODES
    cdef real start = <real>max(centre - reach * spread, 0.0)
    cdef real step = <real>((centre + reach * spread - start) / <int>GAMMA_NODES)
    cdef real t, log_t, score, total = 0, mean_score = 0
    cdef int j
    for j in range(GAMMA_NODES):
        t = start + step * <real>(j + 1)
        log_t = fast_log(t)
        log_ratio[j] = <real>3 * log_t
        score = <real>3 * log_t - t * t * t + <real>1
        weight[j] = fast_exp(<real>shape * score - log_t)
        weight_by_shape[j] = score
        total += weight[j]
        mean_score += weight[j] * score
    for j in range(GAMMA_NODES):
        weight[j] /= total
        weight_by_shape[j] = weight[j] * (weight_by_shape[j] - mean_score / total)


cdef void add_gamma_node(int size, real weight, real weight_by_shape, column b_across,
                         column apparent, column growth, column average, column with_apparent,
                         column with_growth, column by_shape) noexcept nogil:
    cdef real e
    cdef int n
    for n in range(whole_lanes(size)):
        e = fast_exp(-b_across[n] * apparent[n])
        average[n] += weight * e
        with_apparent[n] += weight * e * apparent[n]
        with_growth[n] += weight * e * growth[n]
        by_shape[n] += weight_by_shape * e


cdef void finish_gamma(int size, real d, real r, column b, column b_across, column signal,
                       column by_s2, column by_s3, column by_d, column by_r,
                       column by_shape) noexcept nogil:
    """Add free diffusion along the axis. On entry by_d holds ⟨e D⟩ and by_r holds ⟨e G⟩."""
    cdef real per_d = <real>1 / d, per_r = <real>2 / r, b_along, free
    cdef int n
    for n in range(whole_lanes(size)):
        b_along = b[n] - b_across[n]
        free = fast_exp(-b_along * d)
        by_s2[n] = by_s3[n] = free * b[n] * (d * signal[n] - by_d[n])
        by_d[n] = -free * (b_along * signal[n] + b_across[n] * (by_d[n] + by_r[n]) * per_d)
        by_r[n] *= free * b_across[n] * per_r
        by_shape[n] *= free
        signal[n] *= free


cdef void run_gamma(Voxel* v, int geometry, const double* q, real** out) noexcept nogil:
    """A cylinder or sphere averaged over r ~ Gamma(shape, mean / shape)."""
    cdef real log_ratio[GAMMA_NODES]
    cdef real weight[GAMMA_NODES]
    cdef real weight_by_shape[GAMMA_NODES]
    cdef real* growth = nth(v, v.scratch, 1)
    cdef real* b_across = nth(v, v.scratch, 2)
    cdef real axial = geometry == ACROSS_CYLINDER
    cdef double at_mean = log_rate(q[0], q[1])
    cdef int size = v.scheme.size, n, j
    for n in range(whole_lanes(size)):
        b_across[n] = v.scheme.b[n] * (<real>1 - axial * v.square[0][n])
    gamma_nodes(q[2], log_ratio, weight, weight_by_shape)
    memset(out[0], 0, 6 * v.stride * sizeof(real))
    for j in range(GAMMA_NODES):
        restricted_diffusivity(&v.scheme, geometry, q[0], at_mean - 2 * log_ratio[j],
                               v.scratch, growth)
        add_gamma_node(size, weight[j], weight_by_shape[j], b_across, v.scratch, growth,
                       out[0], out[3], out[4], out[5])
    finish_gamma(size, nonzero(q[0]), nonzero(q[1]), v.scheme.b, b_across,
                 out[0], out[1], out[2], out[3], out[4], out[5])


cdef void finish_bingham(int size, real d, real r, column b, column a, column s1, column s2,
                         column s3, column apparent, column growth, column signal, column by_s2,
                         column by_s3, column by_d, column by_r, column by_kappa2,
                         column by_kappa3) noexcept nogil:
    """Multiply by exp(−b D). On entry by_d, by_s2 and by_s3 hold t1, t2 and t3."""
    cdef real per_d = <real>1 / d, per_r = <real>-2 / r, e, by_a, by_apparent
    cdef int n
    for n in range(whole_lanes(size)):
        e = fast_exp(-b[n] * apparent[n])
        by_a = e * (s1[n] * by_d[n] + s2[n] * by_s2[n] + s3[n] * by_s3[n])
        signal[n] *= e
        by_apparent = -b[n] * (signal[n] + by_a)
        by_s2[n] = e * a[n] * (by_s2[n] - by_d[n])
        by_s3[n] = e * a[n] * (by_s3[n] - by_d[n])
        by_d[n] = b[n] * by_a + by_apparent * (apparent[n] + growth[n]) * per_d
        by_r[n] = by_apparent * growth[n] * per_r
        by_kappa2[n] *= e
        by_kappa3[n] *= e


cdef void run_bingham(Voxel* v, const double* q, real** out) noexcept nogil:
    """E = exp(−b D(r)) F(a), with a = b (d − D(r)) and F from bingham.pxi."""
    cdef TalbotNode nodes[TALBOT_NODES]
    cdef double moment[3]
    cdef real* apparent = v.scratch
    cdef real* growth = nth(v, v.scratch, 1)
    cdef real* a = nth(v, v.scratch, 2)
    cdef real* re = nth(v, v.scratch, 3)
    cdef real* im = out[4]  # free until the end
    cdef real d = <real>q[0]
    cdef int size = v.scheme.size, n, j
    restricted_diffusivity(&v.scheme, ACROSS_CYLINDER, q[0], log_rate(q[0], q[1]), apparent, growth)
    for n in range(whole_lanes(size)):
        a[n] = v.scheme.b[n] * (d - apparent[n])
    bingham_nodes(q[2], q[3], nodes, moment)
    memset(out[0], 0, 7 * v.stride * sizeof(real))
    for j in range(TALBOT_NODES):
        bingham_factor(size, nodes[j], a, v.square[0], v.square[1], v.square[2], re, im)
        add_bingham_node(size, nodes[j], re, im, a, v.square[1], v.square[2],
                         out[0], out[3], out[1], out[2], out[5], out[6])
    finish_bingham(size, nonzero(q[0]), nonzero(q[1]), v.scheme.b, a, v.square[0], v.square[1],
                   v.square[2], apparent, growth, out[0], out[1], out[2], out[3], out[4], out[5],
                   out[6])


cdef void astrosticks(int size, double d, column b, column signal, column by_d) noexcept nogil:
    """E = ∫ exp(−b d c²) dc over [0, 1]"""
    cdef double x, e
    cdef int n
    for n in range(size):
        x = b[n] * d
        # Below 1e-5 the derivative cancels, and the series is within 1e-10.
        e = sqrt(M_PI / (4 * x)) * erf(sqrt(x)) if x > 1e-5 else 1 - x / 3
        signal[n] = e
        by_d[n] = b[n] * ((exp(-x) - e) / (2 * x) if x > 1e-5 else x / 5 - 1.0 / 3)


cdef void run_kernel(Voxel* v, int kernel, const double* q, real** out) noexcept nogil:
    """Fill the columns `out` for the inputs `q`."""
    if kernel == TENSOR:
        tensor(v.scheme.size, q[0], q[1], q[2], v.scheme.b, v.square[0], v.square[1], v.square[2],
               out[0], out[1], out[2], out[3], out[4], out[5])
    elif kernel == CYLINDER:
        run_cylinder(v, q, out)
    elif kernel == SPHERE:
        run_sphere(v, q, out)
    elif kernel == GAMMA_CYLINDER:
        run_gamma(v, ACROSS_CYLINDER, q, out)
    elif kernel == GAMMA_SPHERE:
        run_gamma(v, WITHIN_SPHERE, q, out)
    elif kernel == BINGHAM_CYLINDER:
        run_bingham(v, q, out)
    elif kernel == ASTROSTICKS:
        astrosticks(v.scheme.size, q[0], v.scheme.b, out[SIGNAL], out[BY_INPUT])
