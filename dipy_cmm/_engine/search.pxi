# The search for the global optimum: descents from a list of starts, each raced against the best.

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
                      const double frame[3][3]) noexcept nogil:
    """A start is the positions (NaN keeps the point's), then a rotation of `frame`."""
    cdef const double* rotation = start + v.model.n_free
    cdef int i, k
    for i in range(v.model.n_free):
        if isfinite(start[i]):
            point.position[i] = start[i]
    for i in range(3):
        for k in range(3):
            point.frame[i][k] = (rotation[3 * i] * frame[0][k] + rotation[3 * i + 1] * frame[1][k]
                                 + rotation[3 * i + 2] * frame[2][k])


cdef void settle(Voxel* v, Point* point) noexcept nogil:
    evaluate(v, point, False)
    minimise(v, point, Effort(40, KNOB[9], 1e-5, NULL))


cdef int search_voxel(Workspace work, const double[:, ::1] starts, real[:, ::1] estimator,
                      int patience, bint race) noexcept nogil:
    cdef Voxel* v = &work.voxel
    cdef Point* best = &work.best
    cdef Point* candidate = &work.candidate
    cdef int likelihood = v.noise.likelihood, k, limit = patience, winner = 0
    cdef bint sigma_unknown = sigma_is_unknown(v)
    cdef double frame[3][3]
    cdef Effort effort = Effort(<int>KNOB[11] if race else 200, KNOB[9], KNOB[10], NULL)
    cdef Outcome outcome
    tensor_frame(v, estimator, frame)
    place_start(v, best, &starts[0, 0], frame)
    if sigma_unknown:
        # Least squares needs no σ, and gives the first one.
        v.noise.likelihood = GAUSSIAN
    evaluate(v, best, True)
    minimise(v, best, effort)
    if sigma_unknown:
        v.noise.likelihood = likelihood
        settle(v, best)

    effort.rival = best if race else NULL
    for k in range(1, starts.shape[0]):
        if k >= limit:
            break
        copy_point(v, candidate, best)
        if starts[k, v.model.n_free + 9]:
            place_start(v, candidate, &starts[k, 0], best.frame)
        else:
            place_start(v, candidate, &starts[k, 0], frame)
        # Starts compete at the best point's σ, which changes only when one of them wins.
        if sigma_unknown:
            v.noise.sigma_free = False
        evaluate(v, candidate, True)
        outcome = minimise(v, candidate, effort)
        if sigma_unknown:
            v.noise.sigma_free = True
        if candidate.cost < best.cost:
            if candidate.cost < best.cost - 0.05:
                limit, winner = max(limit, k + <int>KNOB[12]), k
                if sigma_unknown:
                    settle(v, candidate)
            copy_point(v, best, candidate)
        elif outcome != REJOINED and best.cost + 0.05 < candidate.cost < best.cost + KNOB[13]:
            limit = max(limit, <int>KNOB[14])
    return winner


def search(layout, batch, const double[:, ::1] starts, int patience, bint race):
    """Return each voxel's best state, NaN if it is unusable, and the evaluations spent."""
    cdef Workspace work = Workspace(layout, batch)
    cdef real[:, ::1] estimator = layout.scheme.tensor_estimator.astype(REAL)
    states = work.new_states(work.data.shape[0])
    cdef double[:, ::1] found = states
    cdef Py_ssize_t index
    with nogil:
        for index in range(found.shape[0]):
            if work.load(index):
                search_voxel(work, starts, estimator, patience, race)
                work.write_point(found, index)
    return states, work.voxel.n_evaluations


KNOB[9:15] = [0.003, 0.03, 40, 0, 0, 0]
