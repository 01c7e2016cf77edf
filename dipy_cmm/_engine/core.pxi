# What both precisions share, each file building on those above it.
# Units throughout: ms, µm, µm²/ms and ms/µm².

include "dipy_cmm/_engine/elementary.pxi"
include "dipy_cmm/_engine/structures.pxi"
include "dipy_cmm/_engine/frames.pxi"
include "dipy_cmm/_engine/gpd.pxi"
include "dipy_cmm/_engine/bingham.pxi"
include "dipy_cmm/_engine/kernels.pxi"
include "dipy_cmm/_engine/slots.pxi"
include "dipy_cmm/_engine/mixture.pxi"
include "dipy_cmm/_engine/likelihoods.pxi"
include "dipy_cmm/_engine/objective.pxi"
include "dipy_cmm/_engine/solver.pxi"
include "dipy_cmm/_engine/workspace.pxi"
