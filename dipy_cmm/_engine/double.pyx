"""The engine in double precision, which gives every number that users see."""

from libc.stdint cimport uint64_t

ctypedef double real
ctypedef uint64_t real_bits

cdef extern from "math.h" nogil:
    real root "sqrt"(real)
    # Promising that columns never overlap lets the compiler vectorise loops over them.
    ctypedef real* column "double *__restrict"

cdef enum:
    MANTISSA_BITS = 52
    EXPONENT_BIAS = 1023
    LOWEST_EXPONENT = -200
    EXP_DEGREE = 11  # relative error 1e-14
    LOG_TERMS = 8  # absolute error 2e-14
    NOISE_DEGREE = 16
    TALBOT_NODES = 8  # signal error 6e-9
    GAMMA_NODES = 40

REAL = "float64"

include "dipy_cmm/_engine/core.pxi"
include "dipy_cmm/_engine/gpd_series.pxi"
include "dipy_cmm/_engine/results.pxi"
