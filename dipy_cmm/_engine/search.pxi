# The search for the global optimum: descents from a list of starts, each raced against the best.

cdef enum:
    FROM_TENSOR, FROM_BEST, FROM_MIRROR


cdef void principal_axes(double tensor[3][3], double frame[3][3]) noexcept nogil:
    """A right-handed frame of eigenvectors, largest eigenvalue first, by Jacobi rotations."""
    cdef double t, c, s, gap
    cdef int sweep, i, j, k
    for i in range(3):
        for j in range(3):
            frame[i][j] = i == j
    for sweep in range(12):
        # Each rotation also puts the larger of its two eigenvalues first.
        i, j = (sweep % 3) // 2, 1 + (sweep % 3 > 0)
        gap = tensor[i][i] - tensor[j][j]
        t = fabs(gap) + sqrt(gap * gap + 4 * tensor[i][j] * tensor[i][j])
        if t == 0:
            continue
        t = 2 * tensor[i][j] / t
        c = 1 / sqrt(1 + t * t)
        c, s = (c, t * c) if gap >= 0 else (t * c, c)
        for k in range(3):
            tensor[i][k], tensor[j][k] = (c * tensor[i][k] + s * tensor[j][k],
                                          c * tensor[j][k] - s * tensor[i][k])
            frame[i][k], frame[j][k] = (c * frame[i][k] + s * frame[j][k],
                                        c * frame[j][k] - s * frame[i][k])
        for k in range(3):
            tensor[k][i], tensor[k][j] = (c * tensor[k][i] + s * tensor[k][j],
                                          c * tensor[k][j] - s * tensor[k][i])


cdef void tensor_frame(Voxel* v, real[:, ::1] estimator, double frame[3][3]) noexcept nogil:
    """The diffusion tensor's axes, by a fixed linear estimator from the log signal."""
    cdef double tensor[3][3]
    cdef real* logs = v.scratch
    cdef real previous = 0
    cdef int size = v.scheme.size, n, i, j, row = 0
    for n in range(whole_lanes(size)):
        logs[n] = fast_log(max(v.data[n] / (v.weight[n] + <real>1e-20), <real>1e-3))
    for n in range(size):
        # Rows are sorted by b within a timing, so a missing sample resembles its neighbour.
        previous = logs[n] = logs[n] if v.used[n] else previous
    for i in range(3):
        for j in range(i, 3):
            tensor[i][j] = tensor[j][i] = dot(size, &estimator[row, 0], logs)
            row += 1
    principal_axes(tensor, frame)


cdef void place_start(Voxel* v, Point* point, const double* start,
                      const double tensor_axes[3][3]) noexcept nogil:
    """Move the best point so far to a start, as models/starts.py describes."""
    cdef const double* rotation = start + v.model.n_free
    cdef double frame[3][3]
    cdef int origin = <int>rotation[9], i, k
    for i in range(v.model.n_free):
        if isfinite(start[i]):
            point.position[i] = start[i]
    for i in range(3):
        for k in range(3):
            frame[i][k] = tensor_axes[i][k] if origin == FROM_TENSOR else point.frame[i][k]
            # Negating the other two components mirrors the axes and keeps them right-handed.
            if origin >= FROM_MIRROR and k != origin - FROM_MIRROR:
                frame[i][k] = -frame[i][k]
    for i in range(3):
        for k in range(3):
            point.frame[i][k] = (rotation[3 * i] * frame[0][k] + rotation[3 * i + 1] * frame[1][k]
                                 + rotation[3 * i + 2] * frame[2][k])


cdef inline Effort search_effort(bint race) noexcept nogil:
    """Nearly undamped first steps leap to the bounds, and reach more optima than cautious ones."""
    return Effort(40 if race else 200, 3e-3, 1e-5, NULL)


cdef void settle_sigma(Voxel* v, Point* point) noexcept nogil:
    evaluate(v, point, False)
    minimise(v, point, search_effort(True))


cdef int doubt(Voxel* v, const Point* point) noexcept nogil:
    """How many more starts to try if `point`, whose model is v.local, stays the best.

    A sharp optimum inside the box seldom has a rival. The counts trade time against the misses
    that benchmarks/optima.py measures.
    """
    cdef double covariance[MAX_UNKNOWNS][MAX_UNKNOWNS]
    cdef double t, error, loosest_position = 0, loosest_turn = 0
    cdef int n = v.local.size, n_bounds = 0, i
    cdef bint vanishing = False
    memcpy(covariance, v.local.matrix, n * sizeof(covariance[0]))
    for i in range(n):
        covariance[i][i] += 1 + 1e-6 * fabs(covariance[i][i])
    for i in range(n):
        exchange(covariance, n, i)
    for i in range(v.model.n_slots):
        if v.model.slots[i].unknown >= 0:
            t = point.position[v.model.slots[i].unknown]
            error = sqrt(fabs(covariance[v.model.slots[i].unknown][v.model.slots[i].unknown]))
            n_bounds += t == 0 or t == 1
            loosest_position = max(loosest_position, error)
            vanishing |= v.model.slots[i].rule == FRACTION and min(t, 1 - t) < 2.5 * error
    for i in range(v.model.n_free, v.model.n_free + v.model.n_turns):
        loosest_turn = max(loosest_turn, sqrt(fabs(covariance[i][i])))
    return (2 * min(n_bounds, 2) + 6 * (loosest_position > 0.3) + 12 * vanishing
            + 4 * (loosest_turn > 0.03) + 6 * (loosest_turn > 0.15))


cdef void search_voxel(Workspace work, const double[:, ::1] starts, real[:, ::1] estimator,
                       int least, int caution, bint race) noexcept nogil:
    cdef Voxel* v = &work.voxel
    cdef Point* best = &work.best
    cdef Point* candidate = &work.candidate
    cdef bint sigma_free = v.noise.sigma_free, sigma_unknown = sigma_is_unknown(v)
    cdef double frame[3][3]
    cdef double lead
    cdef Effort effort = search_effort(race)
    cdef Outcome outcome
    cdef int k, limit
    tensor_frame(v, estimator, frame)
    place_start(v, best, &starts[0, 0], frame)
    if sigma_unknown:
        # Least squares needs no σ, and gives the first one.
        v.noise.likelihood = GAUSSIAN
    evaluate(v, best, True)
    minimise(v, best, effort)
    if sigma_unknown:
        v.noise.likelihood = RICIAN
        settle_sigma(v, best)
    limit = least + caution * doubt(v, best)

    effort.rival = best if race else NULL
    for k in range(1, starts.shape[0]):
        # Even a sharp optimum can have a better mirror image, so these tries come on top.
        limit += starts[k, v.model.n_free + 9] >= <int>FROM_MIRROR
        if k >= limit:
            break
        copy_point(v, candidate, best)
        place_start(v, candidate, &starts[k, 0], frame)
        # Starts compete at the best point's σ, which changes only when one of them wins.
        v.noise.sigma_free = sigma_free and not sigma_unknown
        evaluate(v, candidate, True)
        outcome = minimise(v, candidate, effort)
        v.noise.sigma_free = sigma_free
        lead = best.cost - candidate.cost
        # A second optimum, above all a better one, is a sign of more.
        if lead > 0.05:
            limit = max(limit, k + 16 + 16 * caution)
            if sigma_unknown:
                settle_sigma(v, candidate)
        elif -3 < lead < -0.05 and outcome != REJOINED:
            limit = max(limit, 4 + 16 * caution)
        if lead > 0:
            copy_point(v, best, candidate)


def search(layout, batch, plan):
    """Return each voxel's best state, or NaN if it is unusable."""
    cdef const double[:, ::1] starts = plan.starts
    cdef int least = plan.least, caution = plan.caution
    cdef bint race = plan.race
    cdef Workspace work = Workspace(layout, batch)
    cdef real[:, ::1] estimator = layout.scheme.tensor_estimator.astype(REAL)
    states = work.new_states(work.data.shape[0])
    cdef double[:, ::1] found = states
    cdef Py_ssize_t index
    with nogil:
        for index in range(found.shape[0]):
            if work.load(index):
                search_voxel(work, starts, estimator, least, caution, race)
                work.write_point(found, index)
    return states
