# What Python asks of the double-precision engine: signals, final fits and their curvature.

from dipy_cmm._engine.layout import Solution


cdef void unsort(Voxel* v, const real* source, double* target) noexcept nogil:
    """Put a column back in the data's order."""
    cdef int n
    for n in range(v.scheme.size):
        if v.scheme.source[n] >= 0:
            target[v.scheme.source[n]] = source[n]


def signals(layout, const double[:, ::1] values, const double[:, :, ::1] frames,
            bint derivatives=False):
    """The mixed signal for each row of slot values, without baselines or T2 decay.

    frames[v, i] is axis i. With `derivatives`, the result is (voxel, 1 + slots + turns,
    measurement): the signal, then its derivative by each slot and each turn that matters.
    """
    cdef Workspace work = Workspace(layout)
    cdef Voxel* v = &work.voxel
    cdef int n_slots = v.model.n_slots, k
    cdef int n_derivatives = n_slots + v.model.n_turns if derivatives else 0
    result = np.empty((values.shape[0], 1 + n_derivatives, layout.scheme.n_measurements))
    cdef double[:, :, ::1] target = result
    cdef Py_ssize_t index
    v.model.n_free = n_slots
    for k in range(n_slots):
        v.slope[k][k] = 1
    fill(v.level, 0, v.scheme.size, 1)
    with nogil:
        for index in range(values.shape[0]):
            memcpy(v.value, &values[index, 0], n_slots * sizeof(double))
            set_frame(v, <double[3]*>&frames[index, 0, 0])
            mix(v, v.expected)
            unsort(v, v.expected, &target[index, 0, 0])
            if derivatives:
                differentiate(v, v.level)
            for k in range(n_derivatives):
                unsort(v, nth(v, v.jacobian, k), &target[index, 1 + k, 0])
    return result if derivatives else result[:, 0]


def place(layout, const double[:, ::1] lower, const double[:, ::1] upper,
          const double[:, ::1] positions):
    """The slot values at each row of positions in the unit box."""
    cdef Workspace work = Workspace(layout)
    cdef Voxel* v = &work.voxel
    result = np.empty((lower.shape[0], v.model.n_slots))
    cdef double[:, ::1] values = result
    cdef Py_ssize_t index
    for index in range(lower.shape[0]):
        v.lower, v.upper = &lower[index, 0], &upper[index, 0]
        for k in range(v.model.n_free):
            work.best.position[k] = positions[index, k]
        place_slots(v, work.best.position, NULL)
        memcpy(&values[index, 0], v.value, v.model.n_slots * sizeof(double))
    return result


def bingham_moments(const double[::1] kappa2, const double[::1] kappa3):
    """⟨(n·u_i)²⟩ of each Bingham distribution, as (distribution, axis)."""
    cdef TalbotNode nodes[TALBOT_NODES]
    result = np.empty((kappa2.shape[0], 3))
    cdef double[:, ::1] moments = result
    cdef Py_ssize_t index
    with nogil:
        for index in range(kappa2.shape[0]):
            bingham_nodes(kappa2[index], kappa3[index], nodes, &moments[index, 0])
    return result


cdef double log_likelihood(Voxel* v, const Point* point) noexcept nogil:
    """The full density of the data in its own units, or of the quotients if it was divided."""
    cdef real total = 0, magnitude, unit = 1 / v.noise.unit
    cdef bint is_rician = v.noise.likelihood == RICIAN
    cdef real* scale = v.level if v.baseline_rule == DIVIDED_BASELINES else v.weight
    cdef int n
    if v.baseline_rule == DIVIDED_BASELINES:
        unit = 1
    for n in range(whole_lanes(v.scheme.size)):
        # A sample of 0 has no Rician density. The stand-in is the same for every model.
        magnitude = max(v.data[n], SMALLEST_SIGMA) if is_rician else 1 / sqrt(2 * M_PI)
        total += v.used[n] * fast_log(magnitude * scale[n] + 1 - v.used[n] + 1e-300)
    return total + v.n_samples * log(unit) - point.cost


cdef double relative_rmse(Voxel* v) noexcept nogil:
    cdef real total = 0, error
    cdef int n
    for n in range(whole_lanes(v.scheme.size)):
        error = (v.expected[n] - v.data[n]) / (v.level[n] + 1e-100)
        total += error * error
    return sqrt(total / v.n_samples)


cdef class Reporter(Workspace):
    """Collects what `layout.Solution` describes, for each voxel of a batch."""

    cdef object solution
    cdef double[:, ::1] states, values, baselines, stiffness, summary
    cdef double[:, :, ::1] slopes, quadratic, coupling, scatter

    def __init__(self, layout, batch):
        super().__init__(layout, batch)
        cdef Voxel* v = &self.voxel
        count, n_groups = self.data.shape[0], v.scheme.n_groups
        n = v.model.n_free + v.model.n_turns + sigma_is_unknown(v)
        self.solution = Solution(
            self.new_states(count),
            np.full((count, v.model.n_slots), np.nan),
            np.full((count, n_groups), np.nan),
            np.zeros((count, n_groups)),
            np.full((count, 6), np.nan),
            np.zeros((count, v.model.n_slots, v.model.n_free)),
            np.zeros((count, n, n + 1)),
            np.zeros((count, n_groups, n + 2)),
            np.zeros((count, n, n if v.baseline_rule == DIVIDED_BASELINES else 0)),
        )
        (self.states, self.values, self.baselines, self.stiffness, self.summary,
         self.slopes, self.quadratic, self.coupling, self.scatter) = self.solution

    cdef void record(self, Py_ssize_t index, bint converged) noexcept nogil:
        """The best point must be the one evaluated and linearised last."""
        cdef Voxel* v = &self.voxel
        cdef int n = v.local.size, i, j
        self.write_point(self.states, index)
        for i in range(v.model.n_slots):
            self.values[index, i] = v.value[i]
            for j in range(v.model.n_free):
                self.slopes[index, i, j] = v.slope[i][j]
        for i in range(n):
            for j in range(n + 1):
                self.quadratic[index, i, j] = v.local.matrix[i][j]
        for i in range(v.scheme.n_groups):
            if has_samples(v, i):
                self.baselines[index, i] = self.best.baselines[i] * v.noise.unit
            self.stiffness[index, i] = v.local.stiffness[i]
            for j in range(n + 2):
                self.coupling[index, i, j] = v.local.coupling[i * MAX_UNKNOWNS + j]
        self.summary[index, 0] = self.best.sigma * v.noise.unit
        self.summary[index, 1] = log_likelihood(v, &self.best)
        self.summary[index, 2] = relative_rmse(v)
        self.summary[index, 3] = v.n_samples
        self.summary[index, 4] = converged
        self.summary[index, 5] = v.chi_square
        if v.baseline_rule == DIVIDED_BASELINES:
            # Dividing by a lower baseline raises the noise, by the factor that the weights carry.
            for i in range(v.scheme.size):
                v.level[i] *= v.weight[i] / v.scheme.precision[i]
            linearise(v, &self.best)
            for i in range(n):
                for j in range(n):
                    self.scatter[index, i, j] = v.local.matrix[i][j]


def polish(layout, batch, const double[:, ::1] states):
    """Finish the descent from each state that the search found."""
    cdef Reporter work = Reporter(layout, batch)
    cdef Voxel* v = &work.voxel
    cdef Py_ssize_t index
    cdef Outcome outcome
    with nogil:
        for index in range(states.shape[0]):
            if not (isfinite(states[index, states.shape[1] - 1]) and work.load(index)):
                continue
            work.read_point(states, index)
            work.best.baselines[0] = bounded_baseline(v, 0, work.best.baselines[0])
            evaluate(v, &work.best, False)
            outcome = minimise(v, &work.best, Effort(300, 2e-4, 0, NULL))
            if v.last_evaluated != &work.best:
                evaluate(v, &work.best, False)
            if isfinite(work.best.cost):
                work.record(index, outcome == CONVERGED)
    return work.solution


def curvature_at(layout, batch, const double[:, ::1] values, const double[:, :, ::1] frames,
                 const double[:, ::1] baselines):
    """Describe given tissues as if each had been fitted exactly, at the batch's σ."""
    cdef Reporter work = Reporter(layout, batch)
    cdef Voxel* v = &work.voxel
    cdef Py_ssize_t index
    cdef int g
    cdef bint sigma_free = v.noise.sigma_free
    with nogil:
        for index in range(values.shape[0]):
            if not work.load(index):
                continue
            place_slots(v, work.best.position, &values[index, 0])
            memcpy(work.best.frame, &frames[index, 0, 0], 9 * sizeof(double))
            for g in range(v.scheme.n_groups):
                work.best.baselines[g] = baselines[index, g] / v.noise.unit
            v.noise.sigma_free = False
            evaluate(v, &work.best, False)
            v.noise.sigma_free = sigma_free
            linearise(v, &work.best)
            work.record(index, True)
    return work.solution
