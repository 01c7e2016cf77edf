# Random-walk Metropolis. The caller supplies the random numbers and adapts the proposal.
#
# The prior is uniform over the values that the bounds allow, over orientations and over positive
# baselines, and uniform in ln σ.

cdef double negative_log_posterior(Voxel* v, Point* point) noexcept nogil:
    """In the walk's own coordinates: positions, turns, ln σ and ln baselines."""
    cdef double volume = 1, log_volume = 0
    cdef int i
    for i in range(v.model.n_free):
        if not 0 <= point.position[i] <= 1:
            return INFINITY
    if (point.sigma < SMALLEST_SIGMA
            or bounded_baseline(v, 0, point.baselines[0]) != point.baselines[0]):
        return INFINITY
    evaluate(v, point, False)
    # A value depends only on its own and earlier positions, so the determinant is a product.
    for i in range(v.model.n_slots):
        if v.model.slots[i].unknown >= 0:
            volume *= v.slope[i][v.model.slots[i].unknown]
    for i in range(v.scheme.n_groups):
        if v.baseline_rule == FITTED_BASELINES:
            log_volume += log(point.baselines[i])
    return point.cost - log(volume) - log_volume


cdef void propose(Voxel* v, const Point* point, const double* step) noexcept nogil:
    cdef int first = v.model.n_free + v.model.n_turns, g
    copy_point(v, &v.trial, point)
    move(v, &v.trial, step)
    v.trial.sigma *= exp(step[first])
    for g in range(v.scheme.n_groups):
        v.trial.baselines[g] *= exp(step[first + 1 + g])


cdef class Chain(Workspace):
    """Walks through the posterior of one voxel of a batch at a time."""

    def walk(self, Py_ssize_t index, const double[:, ::1] start, const double[:, ::1] factor,
             const float[:, ::1] normal, const float[::1] exponential, int thin):
        """Take one step `factor` @ normal[i] for each row, and keep every `thin`-th point.

        A step holds the positions, the turns, ln σ and each ln baseline. Returns the states,
        the slots' values, σ and baselines in the data's units, and the share of steps accepted.
        """
        cdef Voxel* v = &self.voxel
        cdef Py_ssize_t n_kept = normal.shape[0] // thin, i, j, k, accepted = 0
        cdef int n_slots = v.model.n_slots, size = factor.shape[0]
        states = self.new_states(n_kept)
        values = np.empty((n_kept, n_slots + 1 + v.scheme.n_groups))
        cdef double[:, ::1] kept = states, kept_values = values
        cdef double[::1] step = np.empty(size)
        cdef double current, proposed, total
        cdef bint sigma_free = v.noise.sigma_free
        with nogil:
            self.load(index)
            self.read_point(start, 0)
            v.noise.sigma_free = False  # σ is drawn, not fitted
            current = negative_log_posterior(v, &self.best)
            for i in range(n_kept * thin):
                for j in range(size):
                    total = 0
                    for k in range(size):
                        total += factor[j, k] * normal[i, k]
                    step[j] = total
                propose(v, &self.best, &step[0])
                proposed = negative_log_posterior(v, &v.trial)
                if proposed < current + exponential[i]:
                    copy_point(v, &self.best, &v.trial)
                    current = proposed
                    accepted += 1
                if (i + 1) % thin == 0:
                    j = i // thin
                    self.write_point(kept, j)
                    place_slots(v, self.best.position, NULL)
                    memcpy(&kept_values[j, 0], v.value, n_slots * sizeof(double))
                    kept_values[j, n_slots] = self.best.sigma * v.noise.unit
                    for k in range(v.scheme.n_groups):
                        kept_values[j, n_slots + 1 + k] = self.best.baselines[k] * v.noise.unit
            v.noise.sigma_free = sigma_free
        return states, values, accepted / <double>(n_kept * thin)
