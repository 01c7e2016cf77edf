# A voxel's signal, level × Σ fraction × E, and its derivatives.

cdef inline real* output(Voxel* v, int compartment, int index) noexcept nogil:
    return nth(v, v.outputs, compartment * KERNEL_COLUMNS + index)


cdef void add_multiple(int size, bint first, real factor, column source,
                       column target) noexcept nogil:
    cdef int n
    if first:
        for n in range(whole_lanes(size)):
            target[n] = factor * source[n]
    else:
        for n in range(whole_lanes(size)):
            target[n] += factor * source[n]


cdef void add_product(int size, bint first, real factor, column a, column b,
                      column target) noexcept nogil:
    cdef int n
    if first:
        for n in range(whole_lanes(size)):
            target[n] = factor * a[n] * b[n]
    else:
        for n in range(whole_lanes(size)):
            target[n] += factor * a[n] * b[n]


cdef void mix(Voxel* v, real* target) noexcept nogil:
    """Run every kernel at v.value and the current frame, and write Σ fraction × E."""
    cdef double q[MAX_INPUTS]
    cdef real* out[KERNEL_COLUMNS]
    cdef int c, k
    for c in range(v.model.n_compartments):
        for k in range(MAX_INPUTS):
            q[k] = v.value[v.model.inputs[c][k]] if v.model.inputs[c][k] >= 0 else 0
        for k in range(KERNEL_COLUMNS):
            out[k] = output(v, c, k)
        run_kernel(v, v.model.kernel[c], q, out)
        add_multiple(v.scheme.size, c == 0, v.value[v.model.fraction[c]], out[SIGNAL], target)


cdef void relax(Voxel* v, column weight, column target) noexcept nogil:
    """target = weight × exp(−TE / T2)"""
    cdef real rate = <real>(-1 / v.value[v.model.t2_slot])
    cdef real* echo_time = v.scheme.echo_time
    cdef int n
    for n in range(whole_lanes(v.scheme.size)):
        target[n] = weight[n] * fast_exp(rate * echo_time[n])


cdef void differentiate_position(Voxel* v, int p, real* scale, real* target) noexcept nogil:
    """target = scale × ∂(mixed signal)/∂position p, by the chain rule through v.slope."""
    cdef int size = v.scheme.size, c, k, slot, fraction
    cdef bint first = True
    for c in range(v.model.n_compartments):
        fraction = v.model.fraction[c]
        if v.slope[fraction][p] != 0:
            add_product(size, first, v.slope[fraction][p], scale, output(v, c, SIGNAL), target)
            first = False
        for k in range(MAX_INPUTS):
            slot = v.model.inputs[c][k]
            if slot >= 0 and v.slope[slot][p] != 0:
                add_product(size, first, v.value[fraction] * v.slope[slot][p], scale,
                            output(v, c, BY_INPUT + k), target)
                first = False
    if first:
        memset(target, 0, size * sizeof(real))


cdef void turn_columns(int size, column scale, column c1, column c2, column c3, column by_s2,
                       column by_s3, column about1, column about2, column about3) noexcept nogil:
    """A turn ω about u_k moves c_i by ω c_j and c_j by −ω c_i, for (k, i, j) in cyclic order."""
    cdef real twice
    cdef int n
    for n in range(whole_lanes(size)):
        twice = <real>2 * scale[n]
        about1[n] = twice * c2[n] * c3[n] * (by_s2[n] - by_s3[n])
        about2[n] = twice * c3[n] * c1[n] * by_s3[n]
        about3[n] = -twice * c1[n] * c2[n] * by_s2[n]


cdef void differentiate_turns(Voxel* v, real* scale, real* first_target) noexcept nogil:
    """Write scale × ∂(mixed signal)/∂turn for each turn that matters. Uses scratch 0 to 2."""
    cdef real* about[3]
    cdef int size = v.scheme.size, c, k
    cdef bint first = True
    for c in range(v.model.n_compartments):
        if v.model.oriented[c]:
            for k in range(2):
                add_multiple(size, first, v.value[v.model.fraction[c]],
                             output(v, c, BY_SQUARE2 + k), nth(v, v.scratch, k))
            first = False
    # At most one turn is idle.
    about[0] = about[1] = about[2] = nth(v, v.scratch, 2)
    for k in range(v.model.n_turns):
        about[v.model.turn_axis[k]] = nth(v, first_target, k)
    turn_columns(size, scale, v.cosine[0], v.cosine[1], v.cosine[2], v.scratch,
                 nth(v, v.scratch, 1), about[0], about[1], about[2])


cdef void differentiate(Voxel* v, real* scale) noexcept nogil:
    """Fill the Jacobian's columns for the positions and turns, after `mix`."""
    cdef int p
    for p in range(v.model.n_free):
        differentiate_position(v, p, scale, nth(v, v.jacobian, p))
    if v.model.n_turns:
        differentiate_turns(v, scale, nth(v, v.jacobian, v.model.n_free))
