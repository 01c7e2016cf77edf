# The round cylinder, averaged over r ~ Gamma(shape, mean / shape).

from dipy_cmm._engine.elementary cimport exponential
from dipy_cmm._engine.gamma cimport (
    MOST_NODES, Average, Node, Radii, average, node_count, set_axial, spread_radii
)
from dipy_cmm._engine.kernel cimport Call, Kernel, Output, Projection
from dipy_cmm._engine.lanes cimport clear, real, splat, vec
from dipy_cmm._engine.turning cimport (
    PARTS, Parts, has_parts, look_up_parts, multiply_parts, set_axial_rotations, to_own_axes, turns
)


cdef struct State:
    Radii radii  # first, where gamma.pxd looks for it
    Parts parts[MOST_NODES]


cdef inline Kernel declare() noexcept nogil:
    return Kernel(inputs="diffusivity radius shape", tables="cylinder_parts", directional=True,
                  state_size=sizeof(State), prepare=spread_radii, evaluate=evaluate)


cdef inline void evaluate_turning(Call* call, int n) noexcept nogil:
    cdef State* state = <State*>call.state
    cdef Output* out = &call.outputs[n]
    cdef vec free = call.inputs[0] * call.projections[n].along[0], decay, e
    cdef vec signal = splat(0), by_shape = splat(0), by_size = splat(0)
    cdef const real* axes = &call.rows[n].encoding.axes[0]
    cdef vec axis[3]
    cdef vec weighting[PARTS]
    cdef vec mean_apparent[PARTS]
    cdef vec slowed[3]
    cdef vec signals[MOST_NODES]
    cdef Node* node
    cdef int j, p
    if not has_parts(&state.radii.nodes[0].wall, &call.rows[n]):
        for j in range(node_count()):
            look_up_parts(&state.parts[j], &state.radii.nodes[j].wall, call.tables[0],
                          &call.rows[n])
    to_own_axes(axes, call.frame, axis)
    for p in range(3):
        weighting[p] = call.rows[n].b - axis[p] * axis[p]
        weighting[3 + p] = splat(-2) * axis[(p + 1) % 3] * axis[(p + 2) % 3]
    clear(mean_apparent, PARTS)
    # In one loop, the processor would wait on each radius's long chain of steps.
    for j in range(node_count()):
        decay = free
        for p in range(PARTS):
            decay += weighting[p] * state.parts[j].apparent[p]
        signals[j] = -decay
    for j in range(node_count()):
        signals[j] = exponential(signals[j])
    for j in range(node_count()):
        node, e = &state.radii.nodes[j], signals[j]
        by_shape += node.weight_by_shape * e
        by_size += node.weight_by_size * e
        e *= node.weight
        signal += e
        for p in range(PARTS):
            mean_apparent[p] += e * state.parts[j].apparent[p]
    decay = free * signal
    for p in range(PARTS):
        decay += weighting[p] * mean_apparent[p]
    multiply_parts(mean_apparent, axis, slowed)
    out.signal = signal
    set_axial_rotations(out, &call.projections[n], axes, call.frame, call.inputs[0] * signal,
                        splat(2), slowed)
    out.by_input[0] = -(decay + 0.5 * by_size) * state.radii.per_diffusivity
    out.by_input[1] = 0.5 * by_size * state.radii.per_radius
    out.by_input[2] = by_shape


cdef inline void evaluate(Call* call) noexcept nogil:
    cdef Average across
    cdef const Projection* b
    cdef int n
    for n in range(call.count):
        if turns(&call.rows[n]):
            evaluate_turning(call, n)
            continue
        b = &call.projections[n]
        across = average(call, call.rows[n].waveform, b.along[1] + b.along[2])
        set_axial(&call.outputs[n], b, call.inputs[0], &across)
