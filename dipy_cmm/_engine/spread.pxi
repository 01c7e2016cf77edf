# The local uncertainty at an optimum: the inverse of the information, carried to the slots' values.
# Positions on a bound count as free, and the baselines and σ are unknown.

cdef struct Spread:
    vec covariance[MAX_UNKNOWNS * MAX_UNKNOWNS]  # of the unknowns
    vec first_baseline  # relative variance
    vec extra_freedom  # what measuring the baselines adds to the expected χ²


cdef inline void apply(const vec* matrix, const vec* x, int size, int length,
                       vec* result) noexcept nogil:
    """result = matrix · x, for an x that is 0 beyond its first `length` entries."""
    cdef int i
    for i in range(size):
        result[i] = dot(matrix + i * size, x, length)


cdef void add_divided_noise(Work* w, const Point* point, const Quadratic* local, Quadratic* scatter,
                            Spread* spread) noexcept nogil:
    """Least squares weights all quotients alike, though those of late echoes are noisier."""
    cdef int size = w.n_unknowns, n, i, j
    cdef vec excess[MAX_UNKNOWNS * MAX_UNKNOWNS]
    cdef vec noisiness
    cdef real precision
    for n in range(w.scheme.n_rows):
        precision = w.scheme.rows[n].precision
        noisiness = w.voxels.weight[n] / (
            at_least(w.voxels.count[n], 1) * <real>(precision * precision))
        w.influences[n].information *= noisiness
        spread.extra_freedom += w.voxels.count[n] * (noisiness - 1)
    linearise(w, point, scatter)
    for i in range(size * size):
        scatter.matrix[i] -= local.matrix[i]
    for i in range(size):
        apply(scatter.matrix, spread.covariance + i * size, size, size, excess + i * size)
        spread.extra_freedom -= excess[i * size + i]
    for i in range(size):
        for j in range(size):
            scatter.matrix[i * size + j] = dot(
                excess + i * size, spread.covariance + j * size, size)
    for i in range(size * size):
        spread.covariance[i] += scatter.matrix[i]


cdef void add_baseline_noise(const Work* w, const Point* point, const Quadratic* local,
                             const vec* fitted, Spread* spread) noexcept nogil:
    """The noise of a measured baseline shifts its whole group, and the fit with it."""
    cdef int size = w.n_unknowns, g, n, i, j
    cdef vec response[MAX_UNKNOWNS]
    cdef vec count, variance, noisiness, relative
    cdef real precision
    for g in range(w.scheme.n_groups):
        count = variance = noisiness = splat(0)
        for n in range(w.scheme.group_start[g], w.scheme.group_start[g + 1]):
            if w.scheme.is_reference[n]:
                precision = w.scheme.rows[n].precision
                count += w.voxels.count[n]
                variance += w.voxels.count[n] * <real>(1 / (precision * precision))
                noisiness += w.voxels.weight[n] * <real>(1 / (precision * precision))
        relative = point.sigma[0] / (count * point.baselines[g])
        variance = only(above(count, 0), variance * relative * relative)
        apply(fitted, local.coupling + g * size, size, size, response)
        # The fit absorbs part of each shift. The b=0 rows neither shift nor scatter about it.
        spread.extra_freedom += variance * (
            local.baseline_information[g] - dot(response, local.coupling + g * size, size)
        ) - 2 * noisiness / at_least(count, 1)
        for i in range(size):
            for j in range(size):
                spread.covariance[i * size + j] += variance * response[i] * response[j]
        if g == 0:
            spread.first_baseline = variance


cdef void find_spread(Work* w, Descent* descent, Spread* spread) noexcept nogil:
    """For the descent's point, which was evaluated last."""
    cdef const Quadratic* local = &descent.local
    cdef int size = w.n_unknowns
    cdef vec fitted[MAX_UNKNOWNS * MAX_UNKNOWNS]
    cdef vec response[MAX_UNKNOWNS]
    cdef vec own = local.baseline_variance[0]
    covariance_of(local.matrix, size, RIDGE, NULL, spread.covariance)
    spread.extra_freedom = splat(0)
    if w.baseline_rule == FITTED:
        apply(spread.covariance, local.coupling, size, size, response)
        spread.first_baseline = own + own * own * dot(response, local.coupling, size)
        return
    memcpy(fitted, spread.covariance, size * size * sizeof(vec))
    if w.baseline_rule == DIVIDED:
        add_divided_noise(w, &descent.point, local, &descent.at_trial, spread)
    add_baseline_noise(w, &descent.point, local, fitted, spread)


cdef class SpreadWriter:
    """Fills a `layout.Spread`."""

    cdef object spread
    cdef Field slots, rotations, first_baseline, extra_freedom, responses, held_share, newton_shift

    cdef void allocate(self, const Work* w, Py_ssize_t count) except *:
        cdef int n_slots = w.model.n_slots
        self.spread = door.Spread(
            slots=new_output(&self.slots, count, (n_slots, n_slots)),
            rotations=new_output(&self.rotations, count, (3, 3)),
            first_baseline=new_output(&self.first_baseline, count, ()),
            extra_freedom=new_output(&self.extra_freedom, count, ()),
            responses=new_output(&self.responses, count, (n_slots, w.n_unknowns)),
            held_share=new_output(&self.held_share, count, (n_slots,)),
            newton_shift=new_output(&self.newton_shift, count, (n_slots,)),
        )

    cdef void record(self, Work* w, Descent* descent, Packet packet) noexcept nogil:
        cdef int size = w.n_unknowns, n_free = w.model.n_free, n_slots = w.model.n_slots, s, i, j
        cdef vec response[MAX_UNKNOWNS]
        cdef vec rotations[9]
        cdef vec product
        cdef Spread spread
        find_spread(w, descent, &spread)
        write_item(&self.first_baseline, packet, 0, spread.first_baseline)
        write_item(&self.extra_freedom, packet, 0, spread.extra_freedom)
        clear(rotations, 9)
        for i in range(w.model.n_rotations):
            for j in range(w.model.n_rotations):
                rotations[3 * w.model.rotation_axis[i] + w.model.rotation_axis[j]] = (
                    spread.covariance[(n_free + i) * size + n_free + j])
        if w.model.n_rotations:
            write(&self.rotations, packet, rotations)
        for s in range(n_slots):
            if not w.model.slots[s].follows:
                continue
            apply(spread.covariance, w.slope[s], size, n_free, response)
            product = dot(response, w.slope[s], n_free)
            for i in range(size):
                write_item(&self.responses, packet, s * size + i, response[i] / product)
            for j in range(s + 1):
                if not w.model.slots[j].follows:
                    continue
                product = dot(response, w.slope[j], n_free)
                write_item(&self.slots, packet, s * n_slots + j, product)
                write_item(&self.slots, packet, j * n_slots + s, product)
        self.record_bounds(w, descent, packet)

    cdef void record_bounds(self, const Work* w, const Descent* descent,
                            Packet packet) noexcept nogil:
        """How much each slot owes to the positions that are on a bound."""
        cdef int size = w.n_unknowns, n_free = w.model.n_free, s
        cdef vec released[MAX_UNKNOWNS * MAX_UNKNOWNS]
        cdef vec held[MAX_UNKNOWNS * MAX_UNKNOWNS]
        cdef vec response[MAX_UNKNOWNS]
        cdef mask inside[MAX_UNKNOWNS]
        cdef mask on_bound = find_inside(w, &descent.point, inside)
        cdef vec variance, shift, share
        cdef bint needed = anywhere(on_bound)
        if needed:
            covariance_of(descent.local.matrix, size, RIDGE, NULL, released)
            covariance_of(descent.local.matrix, size, RIDGE, inside, held)
        for s in range(w.model.n_slots):
            if not w.model.slots[s].follows:
                continue
            share, shift = splat(1), splat(0)
            if needed:
                apply(released, w.slope[s], size, n_free, response)
                variance = at_least(dot(response, w.slope[s], n_free), 1e-300)
                shift = only(on_bound, dot(response, descent.local.gradient, size) / root(variance))
                apply(held, w.slope[s], size, n_free, response)
                share = where(on_bound, dot(response, w.slope[s], n_free) / variance, share)
            write_item(&self.held_share, packet, s, share)
            write_item(&self.newton_shift, packet, s, shift)
