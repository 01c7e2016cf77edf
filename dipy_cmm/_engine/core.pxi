# What both precisions share, each file building on those above it.

from libc.string cimport memcpy, memset
from libc.math cimport INFINITY, M_PI, NAN, isfinite, sqrt

import numpy as np

from dipy_cmm._engine cimport kernel
from dipy_cmm._engine.elementary cimport (
    Product, Sloped, empty_product, exponential, from_whole, log_product, logarithm, multiply,
    nonzero, polynomial
)
from dipy_cmm._engine.kernel cimport BLOCK, Call, Kernel, Output, Projection, Row
from dipy_cmm._engine.lanes cimport (
    LANES, SINGLE, above, anywhere, at_least, below, clamp, clear, copy_where, dot, equal,
    everywhere, finite, holds, lanes_of, larger, less, list_lanes, magnitude, mask, only, real,
    root, set_truth, smaller, splat, vec, where, word, words
)

from dipy_cmm._engine import layout as door
from dipy_cmm._engine.approximations import ARGUMENT_SCALE, noise_polynomials

include "kernel_list.pxi"  # written by setup.py, from the files in kernels/
include "dipy_cmm/_engine/structures.pxi"
include "dipy_cmm/_engine/fields.pxi"
include "dipy_cmm/_engine/frames.pxi"
include "dipy_cmm/_engine/slots.pxi"
include "dipy_cmm/_engine/mixture.pxi"
include "dipy_cmm/_engine/unweighted.pxi"
include "dipy_cmm/_engine/likelihoods.pxi"
include "dipy_cmm/_engine/matrices.pxi"
include "dipy_cmm/_engine/prior.pxi"
include "dipy_cmm/_engine/objective.pxi"
include "dipy_cmm/_engine/solver.pxi"
include "dipy_cmm/_engine/voxels.pxi"
include "dipy_cmm/_engine/workspace.pxi"
