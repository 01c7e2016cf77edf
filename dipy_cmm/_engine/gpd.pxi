# Restricted diffusivity in the Gaussian phase approximation: D = d φ(x), x = dδ/r².
# φ depends on the timing only through Δ/δ, and gpd_series.pxi tabulates it against ln x.

cdef enum:
    ACROSS_CYLINDER, WITHIN_SPHERE

cdef enum:
    # Cubic interpolation at this spacing keeps signals within 2e-6. Beyond the ends, φ is
    # within 1e-4 of 1 (r of 1 mm at the lowest d) or 1e-9 of 0.
    TABLE_START = -22
    TABLE_DENSITY = 10
    TABLE_SIZE = 331


cdef inline void fill(column target, int start, int stop, real value) noexcept nogil:
    """Writes whole lanes: the next run, or the column's spare lanes, absorb the excess."""
    cdef int k
    cdef real* lane = target + start
    while lane < target + stop:
        for k in range(LANES):
            lane[k] = value
        lane += LANES


cdef void restricted_diffusivity(Scheme* scheme, int geometry, double d, double log_rate,
                                 column apparent, column growth) noexcept nogil:
    """Each measurement's D, and its growth G = ∂D/∂ln x, given log_rate = ln(d/r²).

    Then ∂D/∂d = (D + G)/d and ∂D/∂r = −2G/r.
    """
    cdef const double* node
    cdef double place, t, rise, second, third
    cdef int run, cell, start, stop
    for run in range(scheme.n_runs):
        place = (log_rate + scheme.run_log_delta[run] - <int>TABLE_START) * <int>TABLE_DENSITY
        place = clamp(place, 0, TABLE_SIZE - 1.000001)
        cell = <int>place
        t = place - cell
        # A node is φ and its change per cell.
        node = scheme.tables[geometry] + 2 * (scheme.run_table[run] * <int>TABLE_SIZE + cell)
        rise = node[2] - node[0]
        third = node[1] + node[3] - 2 * rise
        second = rise - node[1] - third
        start, stop = scheme.run_start[run], scheme.run_start[run + 1]
        fill(apparent, start, stop,
             <real>(d * (node[0] + t * (node[1] + t * (second + t * third)))))
        fill(growth, start, stop,
             <real>(d * <int>TABLE_DENSITY * (node[1] + t * (2 * second + 3 * t * third))))


cdef inline double nonzero(double x) noexcept nogil:
    """Keeps a radius or diffusivity of 0 out of logarithms and denominators."""
    return max(x, 1e-9)


cdef inline double log_rate(double d, double radius) noexcept nogil:
    return log(nonzero(d) / (nonzero(radius) * nonzero(radius)))
