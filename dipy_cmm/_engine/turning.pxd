# Restriction under a waveform that turns. Each pair of the waveform's own axes has a table, so
# the decay along a direction u is a sum of six parts, Σ D_ij(r) v_i v_j, where v is u in those
# axes, times √b. Parts are in the order of Row.matrix.

from dipy_cmm._engine.kernel cimport Encoding, Output, Projection, Row
from dipy_cmm._engine.lanes cimport dot, real, splat, vec
from dipy_cmm._engine.restriction cimport Restriction, look_up

cdef enum:
    PARTS = 6


cdef struct Parts:
    vec apparent[PARTS]
    vec growth[PARTS]  # the last three are doubled, for `quadratic_form`


cdef inline bint turns(const Row* row) noexcept nogil:
    return row.encoding != NULL and row.encoding.first_part > 0


cdef inline bint has_parts(const Restriction* wall, const Row* row) noexcept nogil:
    """`look_up_parts` leaves the wall at the last part."""
    return wall.waveform == <int>row.encoding.first_part + PARTS - 1


cdef inline void look_up_parts(Parts* parts, Restriction* wall, const real* table,
                               const Row* row) noexcept nogil:
    cdef int first = <int>row.encoding.first_part, p
    if has_parts(wall, row):
        return
    for p in range(PARTS):
        look_up(wall, table, first + p)
        parts.apparent[p] = wall.apparent
        parts.growth[p] = wall.growth * <real>(1 + (p >= 3))


cdef inline void to_own_axes(const real* axes, const vec* u, vec* v) noexcept nogil:
    cdef int k
    for k in range(3):
        v[k] = axes[3 * k] * u[0] + axes[3 * k + 1] * u[1] + axes[3 * k + 2] * u[2]


cdef inline void in_own_axes(const Encoding* encoding, const vec* frame, vec* v) noexcept nogil:
    """v[3 * i + k] is √b times the frame's axis i along the waveform's axis k."""
    cdef int i
    for i in range(3):
        to_own_axes(encoding.axes, frame + 3 * i, v + 3 * i)


cdef inline vec trace(const vec* parts) noexcept nogil:
    return parts[0] + parts[1] + parts[2]


cdef inline vec quadratic_form(const vec* parts, const vec* v) noexcept nogil:
    return (v[0] * (parts[0] * v[0] + parts[5] * v[1] + parts[4] * v[2])
            + v[1] * (parts[1] * v[1] + parts[3] * v[2]) + v[2] * (parts[2] * v[2]))


cdef inline void multiply_parts(const vec* parts, const vec* v, vec* product) noexcept nogil:
    product[0] = parts[0] * v[0] + parts[5] * v[1] + parts[4] * v[2]
    product[1] = parts[5] * v[0] + parts[1] * v[1] + parts[3] * v[2]
    product[2] = parts[4] * v[0] + parts[3] * v[1] + parts[2] * v[2]


cdef inline void set_turning_rotations(Output* out, const Projection* b, const vec* v,
                                       vec by_along1, vec factor, const vec* second,
                                       const vec* third) noexcept nogil:
    """For a signal whose gradients by v of axes 2 and 3 are `factor` × `second` and `third`."""
    out.by_rotation[0] = factor * (dot(second, v + 6, 3) - dot(third, v + 3, 3))
    out.by_rotation[1] = factor * dot(third, v, 3) - by_along1 * b.across[1]
    out.by_rotation[2] = by_along1 * b.across[2] - factor * dot(second, v, 3)


cdef inline void set_axial_rotations(Output* out, const Projection* b, const real* axes,
                                     const vec* frame, vec fall, vec factor,
                                     const vec* first) noexcept nogil:
    """For a round cell, whose signal falls by `fall` with the weighting along its axis.

    Its gradient by v of that axis is `factor` × `first`.
    """
    cdef vec pull[3]
    cdef int j
    for j in range(3):
        pull[j] = axes[j] * first[0] + axes[3 + j] * first[1] + axes[6 + j] * first[2]
    out.by_rotation[0] = splat(0)
    out.by_rotation[1] = fall * b.across[1] - factor * dot(pull, frame + 6, 3)
    out.by_rotation[2] = factor * dot(pull, frame + 3, 3) - fall * b.across[2]
