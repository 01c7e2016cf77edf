"""The engine in single precision: twice as fast, for the search and the sampler."""

from libc.stdint cimport uint32_t

ctypedef float real
ctypedef uint32_t real_bits

cdef extern from "math.h" nogil:
    real root "sqrtf"(real)
    # Promising that columns never overlap lets the compiler vectorise loops over them.
    ctypedef real* column "float *__restrict"

cdef enum:
    MANTISSA_BITS = 23
    EXPONENT_BIAS = 127
    LOWEST_EXPONENT = -25  # squares of e^-25 are still normal numbers, which are fast
    EXP_DEGREE = 6  # relative error 2e-7
    LOG_TERMS = 4  # absolute error 3e-8
    NOISE_DEGREE = 12
    TALBOT_NODES = 5
    GAMMA_NODES = 14

REAL = "float32"

include "dipy_cmm/_engine/core.pxi"
include "dipy_cmm/_engine/search.pxi"
include "dipy_cmm/_engine/sampler.pxi"
