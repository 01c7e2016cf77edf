# From the solver's unit box to physical values.
#
# A position in [0, 1] places a slot between two ends. The ends may depend on earlier slots:
# a ceiling keeps d2 ≤ d, and what earlier fractions leave limits the next one. Every constraint
# is thus a face of the box, which an active set reaches exactly. Positions are linear in
# value / (1 + warp × value), which straightens the signal's dependence on κ, shape and T2.

cdef inline double warped(double value, double warp) noexcept nogil:
    return value / (1 + warp * value)


cdef inline void add_slope(Voxel* v, int slot, int other, double factor) noexcept nogil:
    cdef int p
    for p in range(v.model.n_free):
        v.slope[slot][p] += factor * v.slope[other][p]


cdef void place_fraction(Voxel* v, int s, double* position, const double* wanted) noexcept nogil:
    """Fractions are the first slots. The last has no room, and takes what is left."""
    cdef double left = 1, later_lower = 0, later_upper = 0, t = 0, follows
    cdef int k, unknown = v.model.slots[s].unknown
    for k in range(s):
        left -= v.value[k]
    for k in range(s + 1, v.model.n_compartments):
        later_lower += v.lower[k]
        later_upper += v.upper[k]
    cdef bint pushed = left - later_upper >= v.lower[s]
    cdef bint squeezed = left - later_lower <= v.upper[s]
    cdef double low = max(v.lower[s], left - later_upper)
    cdef double high = max(low, min(v.upper[s], left - later_lower))
    if unknown >= 0:
        if wanted:
            position[unknown] = clamp((wanted[s] - low) / nonzero(high - low), 0, 1)
        t = position[unknown]
        v.slope[s][unknown] = high - low
        follows = (1 - t) * pushed + t * squeezed
    else:
        follows = s == v.model.n_compartments - 1
    v.value[s] = low + t * (high - low)
    for k in range(s):
        add_slope(v, s, k, -follows)


cdef void place_in_interval(Voxel* v, int s, double* position, const double* wanted) noexcept nogil:
    cdef Slot* slot = &v.model.slots[s]
    cdef double high = v.upper[s]
    cdef int k, ceiling = -1
    if slot.unknown < 0:
        v.value[s] = high
        return
    for k in range(MAX_CEILINGS):
        if slot.other[k] >= 0 and v.value[slot.other[k]] <= high:
            ceiling = slot.other[k]
            high = v.value[ceiling]
    cdef double low = min(v.lower[s], high)
    cdef double start = warped(low, slot.warp), span = warped(high, slot.warp) - start
    if wanted:
        position[slot.unknown] = clamp((warped(wanted[s], slot.warp) - start) / nonzero(span), 0, 1)
    cdef double t = position[slot.unknown]
    # A value on a bound equals it exactly.
    v.value[s] = (low if t == 0 else high if t == 1
                  else clamp(warped(start + t * span, -slot.warp), low, high))
    cdef double stretch = (1 + slot.warp * v.value[s]) ** 2
    v.slope[s][slot.unknown] = span * stretch
    if ceiling >= 0:
        add_slope(v, s, ceiling, t * stretch / (1 + slot.warp * high) ** 2)


cdef void place_tortuous(Voxel* v, int s) noexcept nogil:
    """value = diffusivity × (1 − fraction)"""
    cdef int diffusivity = v.model.slots[s].other[0], fraction = v.model.slots[s].other[1]
    v.value[s] = v.value[diffusivity] * (1 - v.value[fraction])
    add_slope(v, s, diffusivity, 1 - v.value[fraction])
    add_slope(v, s, fraction, -v.value[diffusivity])


cdef void place_slots(Voxel* v, double* position, const double* wanted) noexcept nogil:
    """Set v.value and v.slope. If values are `wanted`, first move `position` to them."""
    cdef int s, rule
    for s in range(v.model.n_slots):
        memset(v.slope[s], 0, v.model.n_free * sizeof(double))
        rule = v.model.slots[s].rule
        if rule == FRACTION:
            place_fraction(v, s, position, wanted)
        elif rule == TORTUOUS:
            place_tortuous(v, s)
        else:
            place_in_interval(v, s, position, wanted)
