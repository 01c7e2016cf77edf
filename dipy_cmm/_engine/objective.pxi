# The cost of a point, and its Gauss-Newton model.

# In units of the voxel's largest sample. Noise-free data would drive σ to zero.
cdef double SMALLEST_SIGMA = 1e-6


cdef inline bint sigma_is_profiled(Voxel* v) noexcept nogil:
    """In least squares the best σ follows from the residuals, so it is not solved for."""
    return v.noise.sigma_free and v.noise.likelihood != RICIAN


cdef inline bint sigma_is_unknown(Voxel* v) noexcept nogil:
    return v.noise.sigma_free and v.noise.likelihood == RICIAN


cdef real dot(int size, column a, column b) noexcept nogil:
    cdef real total = 0
    cdef int n
    for n in range(whole_lanes(size)):
        total += a[n] * b[n]
    return total


cdef inline double bounded_baseline(Voxel* v, int group, double value) noexcept nogil:
    if group == 0:
        return clamp(value, v.first_baseline[0], v.first_baseline[1])
    return value


cdef void scale_group(int size, real baseline, column gain, column level,
                      column expected) noexcept nogil:
    cdef int n
    for n in range(whole_lanes(size)):
        level[n] = baseline * gain[n]
        expected[n] *= level[n]


cdef void set_expected(Voxel* v, Point* point, bint guess_baselines) noexcept nogil:
    """Fill v.level and v.expected, first fitting the baselines by least squares if asked."""
    cdef real* gain = v.weight
    cdef real* shape = nth(v, v.scratch, 1)
    cdef int g, start, count
    cdef double guess
    place_slots(v, point.position, NULL)
    if v.model.n_turns:
        set_frame(v, point.frame)
    mix(v, v.expected)
    if v.model.t2_slot >= 0:
        gain = v.scratch
        relax(v, v.weight, gain)
    for g in range(v.scheme.n_groups):
        start = v.scheme.group_start[g]
        count = v.scheme.group_start[g + 1] - start
        if guess_baselines and v.baseline_rule == FITTED_BASELINES:
            add_product(count, True, 1, gain + start, v.expected + start, shape)
            guess = dot(count, shape, v.data + start) / (<double>dot(count, shape, shape) + 1e-30)
            point.baselines[g] = bounded_baseline(v, g, max(guess, SMALLEST_SIGMA))
        scale_group(count, point.baselines[g], gain + start, v.level + start, v.expected + start)


cdef void score_point(Voxel* v, Point* point) noexcept nogil:
    """Set the point's cost, and v.residual, from v.expected."""
    cdef int size = v.scheme.size
    cdef double squares, misfit
    if v.noise.likelihood == RICIAN:
        point.cost = rician(size, &v.noise, point.sigma, v.data, v.expected, v.used, v.residual,
                            &misfit) + 2 * v.n_samples * log(point.sigma)
        v.chi_square = misfit - v.n_samples
        return
    if v.noise.likelihood == GAUSSIAN:
        squares = gaussian(size, v.data, v.expected, v.residual)
    else:
        squares = rician_mean(size, &v.noise, v.data, v.expected, v.used, v.residual,
                              v.sensitivity)
    if v.noise.sigma_free:
        point.sigma = max(sqrt(squares / v.n_samples), SMALLEST_SIGMA)
    v.chi_square = squares / (point.sigma * point.sigma)
    point.cost = v.chi_square / 2 + v.n_samples * log(point.sigma)


cdef void evaluate(Voxel* v, Point* point, bint guess_baselines) noexcept nogil:
    v.last_evaluated = point
    set_expected(v, point, guess_baselines)
    score_point(v, point)


cdef void nine_products(int size, int stride, column a, column b, double scale,
                        double* target) noexcept nogil:
    """Products of three columns from `a` with three from `b`: nine sums fill the registers."""
    cdef real* a1 = a + stride
    cdef real* a2 = a1 + stride
    cdef real* b1 = b + stride
    cdef real* b2 = b1 + stride
    cdef real p00 = 0, p01 = 0, p02 = 0, p10 = 0, p11 = 0, p12 = 0, p20 = 0, p21 = 0, p22 = 0
    cdef int n
    for n in range(whole_lanes(size)):
        p00 += a[n] * b[n]
        p01 += a[n] * b1[n]
        p02 += a[n] * b2[n]
        p10 += a1[n] * b[n]
        p11 += a1[n] * b1[n]
        p12 += a1[n] * b2[n]
        p20 += a2[n] * b[n]
        p21 += a2[n] * b1[n]
        p22 += a2[n] * b2[n]
    target[0], target[1], target[2] = scale * p00, scale * p01, scale * p02
    target += MAX_UNKNOWNS
    target[0], target[1], target[2] = scale * p10, scale * p11, scale * p12
    target += MAX_UNKNOWNS
    target[0], target[1], target[2] = scale * p20, scale * p21, scale * p22


cdef void five_products(int size, int stride, column a, column b, double scale,
                        double* target) noexcept nogil:
    """Products of `a` with five columns from `b`."""
    cdef real* b1 = b + stride
    cdef real* b2 = b1 + stride
    cdef real* b3 = b2 + stride
    cdef real* b4 = b3 + stride
    cdef real p0 = 0, p1 = 0, p2 = 0, p3 = 0, p4 = 0
    cdef int n
    for n in range(whole_lanes(size)):
        p0 += a[n] * b[n]
        p1 += a[n] * b1[n]
        p2 += a[n] * b2[n]
        p3 += a[n] * b3[n]
        p4 += a[n] * b4[n]
    target[0], target[1], target[2] = scale * p0, scale * p1, scale * p2
    target[3], target[4] = scale * p3, scale * p4


cdef void eliminate_baselines(Voxel* v, const Point* point, real* by_baseline) noexcept nogil:
    """Each baseline touches only its group, so the Schur complement is one update a group."""
    cdef Quadratic* local = &v.local
    cdef double precision = 1 / (point.sigma * point.sigma), factor
    cdef double* row
    cdef int n = local.size, g, i, j, start, count
    for g in range(v.scheme.n_groups):
        start = v.scheme.group_start[g]
        count = v.scheme.group_start[g + 1] - start
        row = local.coupling + g * MAX_UNKNOWNS
        for j in range(0, n + 2, 5):
            five_products(count, v.stride, by_baseline + start, nth(v, v.jacobian, j) + start,
                          precision, row + j)
        local.stiffness[g] = row[n + 1]
        if (v.baseline_rule != FITTED_BASELINES or not row[n + 1] > 0
                or (g == 0 and point.baselines[0] == v.first_baseline[row[n] < 0])):
            local.stiffness[g] = 0
            continue
        local.baseline_decrease += row[n] * row[n] / (2 * row[n + 1])
        for i in range(n):
            factor = row[i] / row[n + 1]
            for j in range(n + 1):
                local.matrix[i][j] -= factor * row[j]


cdef void linearise(Voxel* v, const Point* point) noexcept nogil:
    """Fill v.local for the point that was evaluated last."""
    cdef Quadratic* local = &v.local
    cdef int size = v.scheme.size, physical = v.model.n_free + v.model.n_turns, i, j
    cdef int n = physical + sigma_is_unknown(v), t2 = v.model.t2_slot
    cdef double sigma_information = 0
    cdef real* scale = v.level
    # The residual and the baselines' derivative follow the unknowns' columns.
    cdef real* by_baseline = nth(v, v.jacobian, n + 1)
    if v.noise.likelihood == RICIAN:
        sigma_information = rician_information(
            size, &v.noise, point.sigma, v.expected, v.used, v.residual, v.sensitivity,
            nth(v, v.jacobian, physical))
    if v.noise.likelihood == GAUSSIAN:
        memcpy(by_baseline, v.expected, size * sizeof(real))
    else:
        scale = nth(v, v.scratch, 3)
        add_product(size, True, 1, v.level, v.sensitivity, scale)
        add_product(size, True, 1, v.expected, v.sensitivity, by_baseline)
    memcpy(nth(v, v.jacobian, n), v.residual, size * sizeof(real))
    differentiate(v, scale)
    if t2 >= 0 and v.model.slots[t2].unknown >= 0:
        j = v.model.slots[t2].unknown
        add_product(size, True, v.slope[t2][j] / (v.value[t2] * v.value[t2]), by_baseline,
                    v.scheme.echo_time, nth(v, v.jacobian, j))

    for i in range(0, n, 3):
        for j in range(i, n + 1, 3):
            nine_products(size, v.stride, nth(v, v.jacobian, i), nth(v, v.jacobian, j),
                          1 / (point.sigma * point.sigma), &local.matrix[i][j])
    for i in range(n):
        for j in range(i):
            local.matrix[i][j] = local.matrix[j][i]
    if sigma_is_unknown(v):
        local.matrix[physical][physical] = sigma_information
        local.matrix[physical][n] = v.n_samples - v.chi_square
    local.size = n
    local.baseline_decrease = 0
    eliminate_baselines(v, point, by_baseline)
