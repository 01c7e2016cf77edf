# The three noise models. Samples are weighted so that all have the same σ.
#
# Each gives the negative log-likelihood and a residual r with ∂cost/∂μ = r × sensitivity / σ².
# Bessel functions come as polynomials in u = 2t − 1, t = 1/(1 + x/scale): see approximations.py.

cdef struct Sloped:
    real value
    real slope


cdef inline Sloped polynomial(const real* coefficients, real t) noexcept nogil:
    """Its value and its derivative by t. The highest power comes first."""
    cdef real u = <real>2 * t - <real>1, value = coefficients[0], slope = 0
    cdef int k
    for k in range(1, NOISE_TERMS):
        slope = slope * u + value
        value = value * u + coefficients[k]
    return Sloped(value, <real>2 * slope)


cdef double gaussian(int size, column data, column expected, column residual) noexcept nogil:
    """The sum of squares."""
    cdef real total = 0
    cdef int n
    for n in range(whole_lanes(size)):
        residual[n] = expected[n] - data[n]
        total += residual[n] * residual[n]
    return total


cdef double rician_mean(int size, Noise* noise, column data, column expected, column used,
                        column residual, column sensitivity) noexcept nogil:
    """The sum of squares about the Rician mean m, where m² = μ² + floor² × polynomial."""
    cdef real coefficients[NOISE_TERMS]
    coefficients = noise.mean
    cdef real variance = <real>(noise.floor * noise.floor), per_scale = <real>(1 / noise.scale)
    cdef real rate = per_scale / variance, total = 0, t, mean
    cdef Sloped excess
    cdef int n
    for n in range(whole_lanes(size)):
        t = <real>1 / (<real>1 + expected[n] * expected[n] * rate)
        excess = polynomial(coefficients, t)
        mean = root(expected[n] * expected[n] + variance * excess.value)
        sensitivity[n] = expected[n] * (<real>1 - excess.slope * t * t * per_scale) / mean
        residual[n] = used[n] * mean - data[n]
        total += residual[n] * residual[n]
    return total


cdef double rician(int size, Noise* noise, double sigma, column data, column expected,
                   column used, column score, double* misfit) noexcept nogil:
    """Σ (y − μ)²/2σ² − ln i0e(z), with z = yμ/σ² and ln i0e(z) = ln(t)/2 + polynomial.

    Also gives score = μ − y I1(z)/I0(z), and the misfit Σ (y² + μ² − 2yμ I1/I0)/σ².
    """
    cdef real coefficients[NOISE_TERMS]
    coefficients = noise.bessel
    cdef real precision = <real>(1 / (sigma * sigma)), per_scale = <real>(1 / noise.scale)
    cdef real squares = 0, bessel = 0, shrinkage = 0, z, t, gap, shortfall
    cdef Sloped rest
    cdef int n
    for n in range(whole_lanes(size)):
        z = data[n] * expected[n] * precision
        t = <real>1 / (<real>1 + z * per_scale)
        rest = polynomial(coefficients, t)
        shortfall = t * per_scale * (<real>0.5 + t * rest.slope)  # 1 − I1/I0
        gap = expected[n] - data[n]
        score[n] = gap + data[n] * shortfall
        squares += gap * gap
        shrinkage += z * shortfall
        bessel += used[n] * (<real>0.5 * fast_log(t) + rest.value)
    misfit[0] = <double>squares * precision + 2 * shrinkage
    return <double>squares * precision / 2 - bessel


cdef double rician_information(int size, Noise* noise, double sigma, column expected,
                               column used, column residual, column sensitivity,
                               column by_sigma) noexcept nogil:
    """Weight the samples by their Fisher information, and return that of ln σ.

    With s = μ/σ and h = 1/(1 + s² × polynomial), the information is (1 − h)/σ² for μ,
    4 (1 − s²h) for ln σ, and 2μh/σ² between them. `residual` enters as the score.
    """
    cdef real coefficients[NOISE_TERMS]
    coefficients = noise.information
    cdef real precision = <real>(1 / (sigma * sigma)), per_scale = <real>(1 / noise.scale)
    cdef real total = 0, snr2, odds, h, inverse
    cdef int n
    for n in range(whole_lanes(size)):
        snr2 = expected[n] * expected[n] * precision
        odds = snr2 * polynomial(coefficients, <real>1 / (<real>1 + snr2 * per_scale)).value
        h = <real>1 / (<real>1 + odds)
        # The small addition keeps a sample with no signal out of the denominator.
        sensitivity[n] = root(odds * h + <real>1e-8)
        inverse = <real>1 / sensitivity[n]
        residual[n] *= inverse
        by_sigma[n] = <real>2 * expected[n] * h * inverse
        total += used[n] * <real>4 * (<real>1 - snr2 * h)
    return total
