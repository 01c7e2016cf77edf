# The average of exp(−b D(r)) over r ~ Gamma(shape, mean / shape).
#
# It is the trapezoid rule in t = (r / mean)^(1/3), which is nearly normal (Wilson and Hilferty,
# PNAS 1931). 40 nodes keep it within 4e-6 for shapes of 1 to 100, and 14 serve the search.

from dipy_cmm._engine.elementary cimport exponential, logarithm, nonzero
from dipy_cmm._engine.kernel cimport Call, Output, Projection, set_rotations
from dipy_cmm._engine.lanes cimport SINGLE, at_least, real, root, splat, vec
from dipy_cmm._engine.restriction cimport Restriction, locate, log_rate, look_up

cdef enum:
    MOST_NODES = 40


cdef struct Node:
    Restriction wall
    vec weight
    vec weight_by_shape
    vec weight_by_size  # its derivative by ln(mean), were the nodes to stay where they are


cdef struct Radii:
    vec per_diffusivity
    vec per_radius
    Node nodes[MOST_NODES]


cdef struct Average:
    vec signal
    vec by_b
    vec by_diffusivity
    vec by_radius
    vec by_shape


cdef inline int node_count() noexcept nogil:
    return 14 if SINGLE else MOST_NODES


cdef inline void spread_radii(Call* call) noexcept nogil:
    """A kernel's `prepare`, for the inputs diffusivity, mean radius and shape."""
    cdef Radii* radii = <Radii*>call.state
    cdef vec shape = call.inputs[2], at_mean = log_rate(call.inputs[0], call.inputs[1])
    cdef vec spread = 1 / root(9 * shape), centre = 1 - spread * spread
    # More nodes reach further into the tails: 14 to 3.8 σ, and 40 to 5.6 σ.
    cdef real reach = 2.8 + 0.07 * node_count()
    cdef vec start = at_least(centre - reach * spread, 0)
    cdef vec step = (centre + reach * spread - start) / splat(node_count())
    cdef vec t, log_t, total = splat(0), mean_score = splat(0), mean_size = splat(0)
    cdef Node* node
    cdef int j
    for j in range(node_count()):
        node = &radii.nodes[j]
        t = start + step * <real>(j + 1)
        log_t = logarithm(t)
        locate(&node.wall, call.inputs[0], at_mean - 6 * log_t)
        node.weight_by_size = t * t * t
        node.weight_by_shape = 3 * log_t - node.weight_by_size + 1
        node.weight = exponential(shape * node.weight_by_shape - log_t)
        total += node.weight
        mean_score += node.weight * node.weight_by_shape
        mean_size += node.weight * node.weight_by_size
    for j in range(node_count()):
        node = &radii.nodes[j]
        node.weight = node.weight / total
        node.weight_by_shape = node.weight * (node.weight_by_shape - mean_score / total)
        node.weight_by_size = node.weight * shape * (node.weight_by_size - mean_size / total)
    radii.per_diffusivity = 1 / nonzero(call.inputs[0])
    radii.per_radius = 2 / nonzero(call.inputs[1])


cdef inline Average average(Call* call, int waveform, vec b) noexcept nogil:
    """For the weighting `b` in the directions that are restricted."""
    cdef Radii* radii = <Radii*>call.state
    cdef vec signal = splat(0), apparent = splat(0), growth = splat(0), by_shape = splat(0), e
    cdef vec signals[MOST_NODES]
    cdef Node* node
    cdef int j
    if radii.nodes[0].wall.waveform != waveform:
        for j in range(node_count()):
            look_up(&radii.nodes[j].wall, call.tables[0], waveform)
    for j in range(node_count()):
        signals[j] = exponential(-b * radii.nodes[j].wall.apparent)
    for j in range(node_count()):
        node, e = &radii.nodes[j], signals[j]
        by_shape += node.weight_by_shape * e
        e *= node.weight
        signal += e
        apparent += e * node.wall.apparent
        growth += e * node.wall.growth
    return Average(signal, -apparent, -b * (apparent + growth) * radii.per_diffusivity,
                   b * growth * radii.per_radius, by_shape)


cdef inline void set_isotropic(Output* out, const Average* inside) noexcept nogil:
    out.signal = inside.signal
    out.by_input[0] = inside.by_diffusivity
    out.by_input[1] = inside.by_radius
    out.by_input[2] = inside.by_shape


cdef inline void set_axial(Output* out, const Projection* b, vec d,
                           const Average* across) noexcept nogil:
    """For water that is free along axis 1."""
    cdef vec free = exponential(-d * b.along[0]), e = free * across.signal
    out.signal = e
    set_rotations(out, b, -d * e, free * across.by_b, free * across.by_b)
    out.by_input[0] = free * across.by_diffusivity - b.along[0] * e
    out.by_input[1] = free * across.by_radius
    out.by_input[2] = free * across.by_shape
