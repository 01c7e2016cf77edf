# The bridge from Python: a `layout.Layout` and a `layout.Batch` become a Voxel.

import numpy as np

from dipy_cmm._engine.approximations import ARGUMENT_SCALE, noise_polynomials


cdef const int* integers(const int[::1] values) except NULL:
    return &values[0]


cdef const double* doubles(const double[::1] values) except NULL:
    return &values[0]


cdef class Workspace:
    """All the memory for fitting one voxel at a time. Each thread needs its own."""

    cdef Voxel voxel
    cdef Point best, candidate
    cdef object layout  # owns the arrays that the scheme points into
    cdef real[::1] columns
    cdef real* next_column
    cdef double[:, ::1] per_group
    cdef const double[:, ::1] data, lower, upper, settings

    def __init__(self, layout, batch=None):
        cdef Voxel* v = &self.voxel
        self.layout = layout
        self.read_model(layout.structure)
        self.allocate(layout.scheme)
        self.read_scheme(layout.scheme)
        v.baseline_rule = layout.baseline_rule
        v.noise.likelihood = layout.likelihood
        v.noise.sigma_free = layout.sigma_free
        v.noise.scale = ARGUMENT_SCALE
        if batch is None:
            return
        if layout.likelihood != GAUSSIAN:
            bessel, mean, information = noise_polynomials(NOISE_DEGREE)
            v.noise.bessel = bessel
            v.noise.mean = mean
            v.noise.information = information
        self.data, self.lower, self.upper, self.settings = batch

    cdef read_model(self, structure):
        cdef Model* model = &self.voxel.model
        cdef int c, s, k
        if len(structure.terms) > MAX_COMPARTMENTS or len(structure.slots) > MAX_SLOTS:
            raise ValueError("The model is too large for the engine.")
        model.n_compartments, model.n_slots = len(structure.terms), len(structure.slots)
        model.n_turns, model.t2_slot = len(structure.turns), structure.t2_slot
        for k in range(3):
            model.axis_matters[k] = k in structure.axes
        for k, axis in enumerate(structure.turns):
            model.turn_axis[k] = axis
        for c, term in enumerate(structure.terms):
            model.kernel[c], model.fraction[c] = term.kernel, term.fraction
            model.oriented[c] = term.oriented
            model.inputs[c] = (*term.inputs, -1, -1, -1)[:MAX_INPUTS]
        for s, slot in enumerate(structure.slots):
            model.slots[s].rule, model.slots[s].warp = slot.rule, slot.warp
            model.slots[s].other = (*slot.others, -1, -1)[:MAX_CEILINGS]
            model.slots[s].unknown = model.n_free if slot.free else -1
            model.n_free += slot.free

    cdef real* take(self, int count) noexcept:
        cdef real* first = self.next_column
        self.next_column += count * self.voxel.stride
        return first

    cdef allocate(self, scheme):
        cdef Voxel* v = &self.voxel
        cdef int n_outputs = v.model.n_compartments * KERNEL_COLUMNS, i
        # Beyond the unknowns: the residual, the baselines, and what blocked products over-read.
        cdef int n_jacobian = v.model.n_slots + 10
        v.stride = (len(scheme.source) + 2 * LANES) & -(2 * LANES)
        self.columns = np.zeros((24 + n_outputs + n_jacobian) * v.stride + 16, dtype=REAL)
        # Columns start on cache lines, and have spare lanes at their ends.
        self.next_column = <real*>((<size_t>&self.columns[0] + 63) & ~<size_t>63)
        v.scheme.b, v.scheme.echo_time = self.take(1), self.take(1)
        v.scheme.precision, v.scheme.is_reference = self.take(1), self.take(1)
        for i in range(3):
            v.scheme.direction[i], v.cosine[i] = self.take(1), self.take(1)
            v.square[i] = self.take(1)
        v.data, v.weight, v.used = self.take(1), self.take(1), self.take(1)
        v.level, v.expected, v.residual = self.take(1), self.take(1), self.take(1)
        v.sensitivity, v.scratch = self.take(1), self.take(4)
        v.outputs, v.jacobian = self.take(n_outputs), self.take(n_jacobian)

        self.per_group = np.zeros((4 + MAX_UNKNOWNS, len(scheme.group_start) - 1))
        self.best.baselines, self.candidate.baselines = &self.per_group[0, 0], &self.per_group[1, 0]
        v.trial.baselines, v.local.stiffness = &self.per_group[2, 0], &self.per_group[3, 0]
        v.local.coupling = &self.per_group[4, 0]

    cdef read_scheme(self, source):
        cdef Voxel* v = &self.voxel
        cdef Scheme* scheme = &v.scheme
        cdef const double[:, ::1] rows = source.rows
        cdef int n, i
        scheme.size, scheme.source = len(source.source), integers(source.source)
        scheme.n_groups, scheme.n_runs = len(source.group_start) - 1, len(source.run_table)
        scheme.group_start = integers(source.group_start)
        scheme.run_start, scheme.run_table = integers(source.run_start), integers(source.run_table)
        scheme.run_log_delta = doubles(source.run_log_delta)
        for i, table in self.layout.tables.items():
            scheme.tables[i] = doubles(table.reshape(-1))
        for n in range(scheme.size):
            for i in range(3):
                scheme.direction[i][n] = rows[n, i]
                # Isotropic models never set a frame, and any one serves them.
                v.square[i][n] = rows[n, i] * rows[n, i]
            scheme.b[n], scheme.echo_time[n] = rows[n, 3], rows[n, 4]
            scheme.precision[n], scheme.is_reference[n] = rows[n, 5], rows[n, 6]

    cdef bint load(self, Py_ssize_t index) noexcept nogil:
        """Take one voxel of the batch, scaled to a peak of 1. False if it is unusable."""
        cdef Voxel* v = &self.voxel
        cdef const double* samples = &self.data[index, 0]
        cdef const double* settings = &self.settings[index, 0]
        cdef double peak = 0, sample
        cdef int n, s
        v.lower, v.upper = &self.lower[index, 0], &self.upper[index, 0]
        for s in range(v.model.n_slots):
            if not v.lower[s] <= v.upper[s] < INFINITY:
                return False
        for n in range(self.data.shape[1]):
            if peak < samples[n] < INFINITY:
                peak = samples[n]
        if not (peak > 0 and settings[0] > 0 and settings[1] >= 0 and settings[3] > 0):
            return False
        v.noise.unit = peak
        self.best.sigma = self.candidate.sigma = max(settings[0] / peak, SMALLEST_SIGMA)
        v.noise.floor = max(settings[1] / peak, SMALLEST_SIGMA)
        v.first_baseline[0], v.first_baseline[1] = settings[2] / peak, settings[3] / peak
        for n in range(v.scheme.size):
            sample = samples[v.scheme.source[n]] if v.scheme.source[n] >= 0 else NAN
            v.used[n] = isfinite(sample) != 0
            v.data[n] = max(sample / peak, -1e6) if v.used[n] else 0
            v.weight[n] = v.used[n] * v.scheme.precision[n]
        if v.baseline_rule != FITTED_BASELINES:
            measure_baselines(v, self.best.baselines)
        copy_point(v, &self.candidate, &self.best)
        weigh_samples(v)
        return v.n_samples >= self.fewest_samples()

    cdef int fewest_samples(self) noexcept nogil:
        """One for each unknown, the baselines of groups that have any sample included."""
        cdef Voxel* v = &self.voxel
        cdef int g, count = v.model.n_free + v.model.n_turns + v.noise.sigma_free
        for g in range(v.scheme.n_groups):
            if g or v.first_baseline[0] < v.first_baseline[1]:
                count += has_samples(v, g)
        return max(count, 1)

    cdef void read_point(self, const double[:, ::1] states, Py_ssize_t index) noexcept nogil:
        """A state is the positions, the frame, σ and the baselines, relative to the peak."""
        cdef const double* state = &states[index, 0]
        cdef int n_free = self.voxel.model.n_free
        memcpy(self.best.position, state, n_free * sizeof(double))
        memcpy(self.best.frame, state + n_free, 9 * sizeof(double))
        if self.voxel.noise.sigma_free:
            self.best.sigma = state[n_free + 9]
        if self.voxel.baseline_rule == FITTED_BASELINES:
            memcpy(self.best.baselines, state + n_free + 10,
                   self.voxel.scheme.n_groups * sizeof(double))

    cdef void write_point(self, double[:, ::1] states, Py_ssize_t index) noexcept nogil:
        cdef double* state = &states[index, 0]
        cdef int n_free = self.voxel.model.n_free
        memcpy(state, self.best.position, n_free * sizeof(double))
        memcpy(state + n_free, self.best.frame, 9 * sizeof(double))
        state[n_free + 9] = self.best.sigma
        memcpy(state + n_free + 10, self.best.baselines,
               self.voxel.scheme.n_groups * sizeof(double))

    cdef object new_states(self, Py_ssize_t count):
        return np.full((count, self.voxel.model.n_free + 10 + self.voxel.scheme.n_groups), np.nan)


cdef bint has_samples(Voxel* v, int group) noexcept nogil:
    cdef real* used = v.used + v.scheme.group_start[group]
    return dot(v.scheme.group_start[group + 1] - v.scheme.group_start[group], used, used) > 0


cdef void measure_baselines(Voxel* v, double* baselines) noexcept nogil:
    """Take each group's mean b=0 signal. A group without a positive one is left out."""
    cdef int g, n, start, stop
    cdef double count, unit = 0
    for g in range(v.scheme.n_groups):
        start, stop = v.scheme.group_start[g], v.scheme.group_start[g + 1]
        count = dot(stop - start, v.scheme.is_reference + start, v.used + start)
        baselines[g] = (dot(stop - start, v.scheme.is_reference + start, v.data + start)
                        / max(count, 1.0))
        baselines[g] = bounded_baseline(v, g, baselines[g])
        for n in range(start, stop):
            if not baselines[g] > 0:
                v.used[n] = v.weight[n] = 0
            elif v.baseline_rule == DIVIDED_BASELINES:
                # Least squares on the quotients, with σ in the units of the first group.
                unit = unit or baselines[g]
                v.weight[n] *= unit / baselines[g]


cdef void weigh_samples(Voxel* v) noexcept nogil:
    cdef real lowest = 0 if v.noise.likelihood == RICIAN else -INFINITY
    cdef int n
    for n in range(v.scheme.size):
        v.data[n] = max(v.data[n] * v.weight[n], lowest)
    v.n_samples = <int>dot(v.scheme.size, v.used, v.used)
