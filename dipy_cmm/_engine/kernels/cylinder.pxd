# E = exp(−b (d c1² + D(r2) c2² + D(r3) c3²)). A round cylinder repeats its radius.

from dipy_cmm._engine.elementary cimport exponential, nonzero
from dipy_cmm._engine.kernel cimport Call, Kernel, Output, Projection, set_rotations
from dipy_cmm._engine.lanes cimport dot, real, splat, vec
from dipy_cmm._engine.restriction cimport Restriction, locate, log_rate, look_up
from dipy_cmm._engine.turning cimport (
    Parts, in_own_axes, look_up_parts, multiply_parts, quadratic_form, set_axial_rotations,
    set_turning_rotations, to_own_axes, trace, turns
)


cdef struct State:
    Restriction walls[2]
    Parts parts[2]
    vec per_input[3]
    bint round


cdef inline Kernel declare() noexcept nogil:
    return Kernel(inputs="diffusivity radius2 radius3", tables="cylinder_parts", directional=True,
                  state_size=sizeof(State), prepare=prepare, evaluate=evaluate)


cdef inline void prepare(Call* call) noexcept nogil:
    cdef State* state = <State*>call.state
    cdef int i
    state.round = call.slots[1] == call.slots[2]
    state.per_input[0] = 1 / nonzero(call.inputs[0])
    for i in range(1, 3):
        locate(&state.walls[i - 1], call.inputs[0], log_rate(call.inputs[0], call.inputs[i]))
        state.per_input[i] = 2 / nonzero(call.inputs[i])


cdef inline int evaluate_round_turning(Call* call, int first) noexcept nogil:
    """Fill the rows of one waveform, and return the next.

    The decay across the axis is that along all three directions, less that along the axis.
    """
    cdef State* state = <State*>call.state
    look_up_parts(&state.parts[0], &state.walls[0], call.tables[0], &call.rows[first])
    # Copies can stay in registers.
    cdef Parts parts = state.parts[0]
    cdef vec d = state.walls[0].diffusivity, decay, growth, e
    cdef vec all_apparent = trace(parts.apparent), all_growth = trace(parts.growth)
    cdef vec axis[3]
    cdef vec slowed[3]
    cdef const real* axes
    cdef const Projection* b
    cdef Output* out
    cdef int waveform = call.rows[first].waveform, n = first
    while n < call.count and call.rows[n].waveform == waveform and turns(&call.rows[n]):
        b, out = &call.projections[n], &call.outputs[n]
        axes = &call.rows[n].encoding.axes[0]
        to_own_axes(axes, call.frame, axis)
        multiply_parts(parts.apparent, axis, slowed)
        decay = d * b.along[0] + call.rows[n].b * all_apparent - dot(slowed, axis, 3)
        e = exponential(-decay)
        if call.derivatives:
            growth = call.rows[n].b * all_growth - quadratic_form(parts.growth, axis)
            set_axial_rotations(out, b, axes, call.frame, e * d, e + e, slowed)
            out.by_input[0] = -e * (decay + growth) * state.per_input[0]
            out.by_input[1] = e * growth * state.per_input[1]
            out.by_input[2] = splat(0)
        out.signal = e
        n += 1
    return n


cdef inline int evaluate_elliptic_turning(Call* call, int first) noexcept nogil:
    """Fill the rows of one waveform, and return the next."""
    cdef State* state = <State*>call.state
    look_up_parts(&state.parts[0], &state.walls[0], call.tables[0], &call.rows[first])
    look_up_parts(&state.parts[1], &state.walls[1], call.tables[0], &call.rows[first])
    cdef vec d = state.walls[0].diffusivity, decay, growth2, growth3, e
    cdef vec v[9]
    cdef vec second[3]
    cdef vec third[3]
    cdef const Projection* b
    cdef Output* out
    cdef int waveform = call.rows[first].waveform, n = first
    while n < call.count and call.rows[n].waveform == waveform and turns(&call.rows[n]):
        b, out = &call.projections[n], &call.outputs[n]
        in_own_axes(call.rows[n].encoding, call.frame, v)
        multiply_parts(state.parts[0].apparent, v + 3, second)
        multiply_parts(state.parts[1].apparent, v + 6, third)
        decay = d * b.along[0] + dot(second, v + 3, 3) + dot(third, v + 6, 3)
        e = exponential(-decay)
        if call.derivatives:
            growth2 = quadratic_form(state.parts[0].growth, v + 3)
            growth3 = quadratic_form(state.parts[1].growth, v + 6)
            set_turning_rotations(out, b, v, -e * d, -(e + e), second, third)
            out.by_input[0] = -e * (decay + growth2 + growth3) * state.per_input[0]
            out.by_input[1] = e * growth2 * state.per_input[1]
            out.by_input[2] = e * growth3 * state.per_input[2]
        out.signal = e
        n += 1
    return n


cdef inline int evaluate_straight(Call* call, int first) noexcept nogil:
    """Fill the rows of one waveform, and return the next."""
    cdef State* state = <State*>call.state
    cdef Restriction* third = &state.walls[not state.round]
    cdef int waveform = call.rows[first].waveform, n = first
    look_up(&state.walls[0], call.tables[0], waveform)
    look_up(third, call.tables[0], waveform)
    cdef vec d = third.diffusivity, apparent2 = state.walls[0].apparent, apparent3 = third.apparent
    cdef vec decay, e, growth2, growth3
    cdef const Projection* b
    cdef Output* out
    while n < call.count and call.rows[n].waveform == waveform and not turns(&call.rows[n]):
        b, out = &call.projections[n], &call.outputs[n]
        decay = d * b.along[0] + apparent2 * b.along[1] + apparent3 * b.along[2]
        e = exponential(-decay)
        if call.derivatives:
            growth2 = e * state.walls[0].growth * b.along[1]
            growth3 = e * third.growth * b.along[2]
            set_rotations(out, b, -e * d, -e * apparent2, -e * apparent3)
            out.by_input[0] = -(e * decay + growth2 + growth3) * state.per_input[0]
            out.by_input[1] = growth2 * state.per_input[1]
            out.by_input[2] = growth3 * state.per_input[2]
        out.signal = e
        n += 1
    return n


cdef inline void evaluate(Call* call) noexcept nogil:
    cdef int n = 0
    while n < call.count:
        if not turns(&call.rows[n]):
            n = evaluate_straight(call, n)
        elif (<State*>call.state).round:
            n = evaluate_round_turning(call, n)
        else:
            n = evaluate_elliptic_turning(call, n)
