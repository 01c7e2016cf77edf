# Numbers that hold one value for each of LANES voxels.
#
# The engine reads as if it fitted one voxel, but a `vec` is one of the compiler's vector types, so
# every line serves LANES voxels at once. setup.py defines the types for each precision and
# instruction set; a compiler without vector types gets one lane. Lanes never mix, so a voxel's
# result cannot depend on its neighbours.
#
# Arithmetic works between a `vec` and another, a `real` or an exact literal such as 0.5. Other
# literals need `<real>`, and a scalar becomes a `vec` by `splat`. In place of `if`, compare with
# `less` or `equal` and choose with `where`. The C compiler refuses every slip of these kinds.

from libc.math cimport sqrt
from libc.string cimport memset


cdef extern from "<stdint.h>" nogil:
    ctypedef double real "CMM_REAL"
    ctypedef unsigned int word "CMM_WORD"  # as wide as a real
    # Declared as the widest types, so that Cython gives them to every mixed expression.
    ctypedef long double vec "CMM_REAL CMM_VECTOR"
    ctypedef unsigned long long words "CMM_WORD CMM_VECTOR"
    # All ones where true. It is signed, like a comparison, so that the compiler can fuse the two.
    ctypedef long long mask "CMM_TRUTH CMM_VECTOR"
    enum:
        LANES "CMM_LANES"
        SINGLE "(sizeof(CMM_REAL) == 4)"
        NATIVE "CMM_NATIVE"  # whether the next three exist
    vec native_larger "CMM_MAX"(vec a, vec b)
    vec native_smaller "CMM_MIN"(vec a, vec b)
    unsigned int native_signs "CMM_SIGNS"(mask condition)


cdef union Lanes:
    vec value
    words bits
    mask truth
    real lane[LANES]
    word lane_bits[LANES]


cdef inline vec splat(real x) noexcept nogil:
    cdef vec zero
    memset(&zero, 0, sizeof(vec))
    return x - zero


cdef inline real* lanes_of(vec* x) noexcept nogil:
    return <real*>x


cdef inline words bits_of(vec x) noexcept nogil:
    cdef Lanes both
    both.value = x
    return both.bits


cdef inline vec from_bits(words x) noexcept nogil:
    cdef Lanes both
    both.bits = x
    return both.value


cdef inline mask as_mask(mask comparison) noexcept nogil:
    """True is all ones in a vector, but 1 in a scalar."""
    if LANES == 1:
        return -comparison
    return comparison


cdef inline mask less(vec a, vec b) noexcept nogil:
    return as_mask(<mask>(a < b))


cdef inline mask equal(vec a, vec b) noexcept nogil:
    return as_mask(<mask>(a == b))


cdef inline mask above(vec a, real limit) noexcept nogil:
    return less(splat(limit), a)


cdef inline mask below(vec a, real limit) noexcept nogil:
    return less(a, splat(limit))


cdef inline mask everywhere(bint truth) noexcept nogil:
    return above(splat(truth), 0)


cdef inline vec where(mask condition, vec a, vec b) noexcept nogil:
    cdef Lanes first, second
    first.value, second.value = a, b
    second.truth ^= (first.truth ^ second.truth) & condition
    return second.value


cdef inline vec only(mask condition, vec a) noexcept nogil:
    """`a` where the condition holds, and 0 elsewhere."""
    cdef Lanes both
    both.value = a
    both.truth &= condition
    return both.value


cdef inline bint anywhere(mask condition) noexcept nogil:
    if NATIVE:
        return native_signs(condition) != 0
    cdef Lanes both
    cdef word total = 0
    cdef int lane
    both.truth = condition
    for lane in range(LANES):
        total |= both.lane_bits[lane]
    return total != 0


cdef inline int list_lanes(mask condition, int* lanes) noexcept nogil:
    """List the lanes where it holds, and count them. A branch for each would be mispredicted."""
    cdef Lanes both
    cdef int count = 0, lane
    both.truth = condition
    for lane in range(LANES):
        lanes[count] = lane
        count += both.lane_bits[lane] & 1
    return count


cdef inline bint holds(const mask* condition, int lane) noexcept nogil:
    return (<const word*>condition)[lane] != 0


cdef inline void set_truth(mask* condition, int lane, bint truth) noexcept nogil:
    (<word*>condition)[lane] = -<word>truth


cdef inline vec larger(vec a, vec b) noexcept nogil:
    """`b` if either is NaN."""
    if NATIVE:
        return native_larger(a, b)
    return where(less(b, a), a, b)


cdef inline vec smaller(vec a, vec b) noexcept nogil:
    """`b` if either is NaN."""
    if NATIVE:
        return native_smaller(a, b)
    return where(less(a, b), a, b)


cdef inline vec at_least(vec a, real limit) noexcept nogil:
    return larger(a, splat(limit))


cdef inline vec clamp(vec x, real low, real high) noexcept nogil:
    """NaN gives `low`, so that it can never become an index."""
    return smaller(at_least(x, low), splat(high))


cdef inline vec magnitude(vec x) noexcept nogil:
    return from_bits(bits_of(x) & (~<word>0 >> 1))


cdef inline mask finite(vec x) noexcept nogil:
    return equal(x - x, splat(0))


cdef inline vec root(vec x) noexcept nogil:
    cdef Lanes both
    cdef int lane
    both.value = x
    for lane in range(LANES):
        both.lane[lane] = sqrt(both.lane[lane])
    return both.value


cdef inline void clear(vec* target, int count) noexcept nogil:
    cdef int i
    for i in range(count):
        target[i] = splat(0)


cdef inline void copy_where(mask condition, vec* target, const vec* source,
                            int count) noexcept nogil:
    cdef int i
    for i in range(count):
        target[i] = where(condition, source[i], target[i])


cdef inline vec dot(const vec* a, const vec* b, int size) noexcept nogil:
    cdef vec total = splat(0)
    cdef int i
    for i in range(size):
        total += a[i] * b[i]
    return total
