# Functions without branches or calls, so that loops which use them vectorise.
# Literals are cast to `real`: a bare one would promote single precision to double.

from libc.math cimport INFINITY, M_LN2, M_LOG2E, M_PI, M_SQRT1_2, NAN
from libc.math cimport exp, fabs, isfinite, log, sqrt
from libc.string cimport memcpy, memset

cdef enum:
    LANES = 8  # columns are padded to a multiple of this


cdef union Word:
    real value
    real_bits bits


cdef inline int whole_lanes(int count) noexcept nogil:
    """`count`, in a form that tells the compiler that no loop needs a scalar tail."""
    return count & -LANES


cdef inline real fast_exp(real x) noexcept nogil:
    """e^x = 2^k e^r with |r| ≤ ln(2)/2, and e^r by its Taylor series."""
    cdef real clamped = max(x, <real>LOWEST_EXPONENT)
    cdef int biased = <int>(clamped * <real>M_LOG2E + <real>(EXPONENT_BIAS + 0.5))
    cdef real r = clamped - <real>(biased - <int>EXPONENT_BIAS) * <real>M_LN2
    cdef double coefficient = 1
    cdef int k
    for k in range(2, EXP_DEGREE + 1):
        coefficient /= k
    cdef real series = <real>coefficient
    for k in range(<int>EXP_DEGREE, 0, -1):
        coefficient *= k
        series = series * r + <real>coefficient
    cdef Word power
    power.bits = <real_bits>biased << MANTISSA_BITS
    return series * power.value


cdef inline real fast_log(real x) noexcept nogil:
    """ln x for x > 0, as k ln 2 + 2 artanh((m − 1) / (m + 1)) with m near 1."""
    cdef Word word, shifted
    word.value = x
    shifted.value = x * <real>(2 * M_SQRT1_2)
    cdef real_bits biased = shifted.bits >> MANTISSA_BITS
    word.bits += (<real_bits>EXPONENT_BIAS - biased) << MANTISSA_BITS
    cdef real s = (word.value - <real>1) / (word.value + <real>1)
    cdef real series = 0
    cdef int k
    for k in range(<int>LOG_TERMS - 1, -1, -1):
        series = series * (s * s) + <real>(2.0 / (2 * k + 1))
    return <real>(<int>biased - <int>EXPONENT_BIAS) * <real>M_LN2 + s * series


cdef inline double clamp(double x, double low, double high) noexcept nogil:
    """NaN gives `low`, so that it can never become an index."""
    return min(x, high) if x > low else low
