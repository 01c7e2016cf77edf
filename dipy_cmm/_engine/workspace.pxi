# The engine's door: a `layout.Layout` and a `layout.Batch` are checked, and become a Work.

def kernels():
    """What each kernel declares of itself, by name."""
    cdef Kernel declared
    found = {}
    for index, name in enumerate(KERNEL_NAMES):
        declared = declare_kernel(index)
        inputs, tables = declared.inputs.decode().split(), declared.tables.decode().split()
        found[name] = door.Kernel(tuple(inputs), tuple(tables), declared.directional)
    return found


cdef dict KERNELS = kernels()


cdef require(bint condition, str fault):
    if not condition:
        raise ValueError(f"The engine cannot take this layout: {fault}.")


cdef class Workspace:
    """All the memory for fitting LANES voxels at a time. Each thread needs its own."""

    cdef Work* work
    cdef BatchFields batch
    cdef list owned  # the arrays that the structures point into

    def __init__(self, layout, batch=None, bint by_slot=False):
        """With `by_slot`, every slot counts as a position of its own."""
        self.owned = [layout, batch]
        self.work = <Work*>self.allocate(sizeof(Work))
        cdef Work* w = self.work
        w.one = splat(1)
        self.read_slots(layout.structure, by_slot)
        self.read_terms(layout.structure, layout.tables)
        self.read_scheme(layout.scheme)
        if not layout.scheme.linear:
            self.read_encodings(layout.tables["encodings"])
        self.read_noise(layout)
        w.columns = self.vecs((w.scheme.n_rows + 2 * QUAD) * w.model.n_columns)
        w.influences = <Influence*>self.allocate((w.scheme.n_rows + QUAD) * sizeof(Influence))
        if batch is not None:
            self.read_batch(batch)
            self.find_constant_terms()
        w.voxels = self.new_voxels()

    cdef void* allocate(self, size_t size) except NULL:
        """Zeroed memory that starts on a cache line."""
        cdef unsigned char[::1] block = np.zeros(size + 64, dtype=np.uint8)
        self.owned.append(block)
        return <void*>((<size_t>&block[0] + 63) & ~<size_t>63)

    cdef vec* vecs(self, size_t count) except NULL:
        return <vec*>self.allocate(count * sizeof(vec))

    cdef const real* reals(self, values) except NULL:
        cdef const unsigned char[::1] block = np.ascontiguousarray(
            values, dtype=np.float32 if SINGLE else np.float64).reshape(-1).view(np.uint8)
        self.owned.append(block)
        return <const real*>&block[0]

    cdef const int* integers(self, values, Py_ssize_t count, int highest) except NULL:
        cdef const int[::1] block = values
        cdef bint fits = block.shape[0] == count > 0
        cdef Py_ssize_t i
        for i in range(block.shape[0]):
            fits &= 0 <= block[i] <= highest
        require(fits, "an index is out of range")
        return &block[0]

    cdef read_slots(self, structure, bint by_slot):
        cdef Model* model = &self.work.model
        cdef Slot* target
        cdef int s, k
        require(len(structure.slots) <= MAX_SLOTS, "it has too many slots")
        model.n_slots = len(structure.slots)
        for s, slot in enumerate(structure.slots):
            target = &model.slots[s]
            needed = {TORTUOUS: 2, RECIPROCAL: 1}.get(slot.rule, 0)
            require(needed <= len(slot.others) <= MAX_CEILINGS, "a slot has the wrong sources")
            target.rule, target.warp, target.unknown = slot.rule, slot.warp, -1
            target.other = (*slot.others, -1, -1)[:MAX_CEILINGS]
            model.n_fractions += slot.rule == FRACTION
            for k in slot.others:
                require(0 <= k < s, "a slot reads a later one")
                if not by_slot and (slot.free or needed):
                    target.follows |= model.slots[k].follows
            if slot.rule == FRACTION and not by_slot:
                for k in range(s):
                    target.follows |= model.slots[k].follows
            if slot.free or by_slot:
                target.unknown = model.n_free
                target.follows |= <unsigned long long>1 << model.n_free
                model.n_free += 1
        require(by_slot or model.n_free <= MAX_FREE, "it has too many unknowns")
        require(set(structure.rotations) <= {0, 1, 2} and len(structure.rotations) <= 3,
                "a rotation is about no axis")
        model.n_rotations = len(structure.rotations)
        model.n_columns = 1 + model.n_free + model.n_rotations
        for k in range(3):
            model.axis_matters[k] = k in structure.axes
        for k, axis in enumerate(structure.rotations):
            model.rotation_axis[k] = axis

    cdef read_terms(self, structure, tables):
        cdef Model* model = &self.work.model
        cdef Term* target
        cdef int t, k
        require(0 < len(structure.terms) <= MAX_TERMS, "it has too many terms")
        model.n_terms, model.relative = len(structure.terms), structure.relative
        for t, term in enumerate(structure.terms):
            target, declared = &model.terms[t], KERNELS[term.kernel]
            relaxation = () if term.relaxation is None else (term.relaxation,)
            require(len(term.inputs) == len(declared.inputs) <= kernel.MAX_INPUTS
                    and len(declared.tables) <= kernel.MAX_TABLES, "a term has the wrong inputs")
            require({term.fraction, *term.inputs, *relaxation} <= set(range(model.n_slots)),
                    "a term reads a slot that is not there")
            target.kernel = declare_kernel(KERNEL_NAMES.index(term.kernel))
            target.n_inputs, target.fraction = len(term.inputs), term.fraction
            target.relaxation = (*relaxation, -1)[0]
            model.relaxes |= target.relaxation >= 0 or model.relative
            for k, slot in enumerate(term.inputs):
                target.inputs[k] = slot
            for k, name in enumerate(declared.tables):
                target.call.tables[k] = self.reals(tables[name])
            target.call.slots, target.call.isotropic = target.inputs, term.isotropic
            target.oriented = term.oriented and declared.directional and not term.isotropic
            model.directional |= declared.directional and not term.isotropic
            target.call.state = self.allocate(target.kernel.state_size)
            target.call.projections = self.work.projections
            target.call.outputs = <Output*>self.allocate(BLOCK * sizeof(Output))
        model.links = <Link*>self.allocate(link_terms(self.work, NULL) * sizeof(Link))
        link_terms(self.work, model.links)

    cdef read_scheme(self, source):
        cdef Scheme* scheme = &self.work.scheme
        cdef int count = len(source.b), n, i
        cdef const double[::1] b = source.b, echo_time = source.echo_time
        cdef const double[::1] precision = source.precision, floor = source.floor
        cdef const double[:, ::1] q = source.q, matrix = source.b_matrix
        cdef const double[:, ::1] estimator = source.tensor_estimator
        require(len(echo_time) == len(precision) == len(floor) == count > 0
                and source.q.shape == (count, 3)
                and source.b_matrix.shape == source.tensor_estimator.shape == (count, 6),
                "its rows differ in length")
        scheme.n_rows, scheme.n_measurements = count, len(source.source)
        scheme.n_groups, scheme.linear = len(source.group_start) - 1, source.linear
        scheme.source = self.integers(source.source, len(source.source), len(source.source) - 1)
        scheme.row_start = self.integers(source.row_start, count + 1, len(source.source))
        scheme.group_start = self.integers(source.group_start, scheme.n_groups + 1, count)
        scheme.is_reference = self.integers(source.is_reference, count, 1)
        scheme.tensor_estimator = &estimator[0, 0]
        cdef const int* waveform = self.integers(source.waveform, count, len(source.waveforms) - 1)
        cdef Row* rows = <Row*>self.allocate(count * sizeof(Row))
        for n in range(count):
            rows[n].b, rows[n].echo_time, rows[n].precision = b[n], echo_time[n], precision[n]
            rows[n].floor, rows[n].waveform = floor[n], waveform[n]
            for i in range(3):
                rows[n].q[i] = q[n, i]
            for i in range(6):
                rows[n].matrix[i] = matrix[n, i]
        scheme.rows = rows

    cdef read_encodings(self, table):
        cdef Row* rows = <Row*>self.work.scheme.rows
        cdef int count = self.work.scheme.n_rows, n
        require(table.shape == (count, sizeof(kernel.Encoding) // sizeof(real)),
                "its encodings do not match its rows")
        cdef const kernel.Encoding* encodings = <const kernel.Encoding*>self.reals(table)
        for n in range(count):
            if encodings[n].n_azimuths:
                rows[n].encoding = &encodings[n]

    cdef read_noise(self, layout):
        cdef Work* w = self.work
        w.baseline_rule, w.noise.likelihood = layout.baseline_rule, layout.likelihood
        w.noise.sigma_is_unknown = layout.sigma_free and layout.likelihood == RICIAN
        w.noise.sigma_is_profiled = layout.sigma_free and layout.likelihood != RICIAN
        w.n_unknowns = w.model.n_columns - 1 + w.noise.sigma_is_unknown
        w.noise.per_scale = 1 / ARGUMENT_SCALE
        if layout.likelihood != GAUSSIAN:
            w.noise.bessel = self.reals(noise_polynomials(noise_degree()).bessel)
            w.noise.mean = self.reals(noise_polynomials(noise_degree()).mean)
            w.noise.information = self.reals(noise_polynomials(information_degree()).information)

    cdef read_batch(self, batch):
        cdef Py_ssize_t count = len(batch.data)
        cdef BatchFields* fields = &self.batch
        cdef int n_slots = self.work.model.n_slots
        fields.count = count
        fields.data = field(batch.data, count, self.work.scheme.n_measurements)
        fields.lower = field(batch.lower, count, n_slots)
        fields.upper = field(batch.upper, count, n_slots)
        fields.sigma = field(batch.sigma, count, 1)
        fields.floor = field(batch.noise_floor, count, 1)
        fields.lowest_baseline = field(batch.lowest_s0, count, 1)
        fields.highest_baseline = field(batch.highest_s0, count, 1)
        self.work.has_prior = batch.prior is not None
        if self.work.has_prior:
            fields.prior_mean = field(batch.prior.mean, count, n_slots)
            fields.prior_precision = field(batch.prior.precision, count, n_slots * n_slots)

    cdef void find_constant_terms(self) noexcept:
        cdef Model* model = &self.work.model
        cdef Term* term
        cdef int t, k
        for t in range(model.n_terms):
            term = &model.terms[t]
            term.constant = (self.work.scheme.n_rows <= BLOCK and not model.relaxes
                             and self.batch.lower.by_voxel == self.batch.upper.by_voxel == 0
                             and (term.call.isotropic or not term.kernel.directional))
            for k in range(term.n_inputs):
                term.constant &= not model.slots[term.inputs[k]].follows

    cdef Voxels new_voxels(self) except *:
        cdef Scheme* scheme = &self.work.scheme
        cdef int n_slots = self.work.model.n_slots, head = sizeof(Settings) // sizeof(vec)
        cdef Voxels voxels
        cdef int n_prior = self.batch.prior_mean.size + self.batch.prior_precision.size
        voxels.size = head + 2 * n_slots + n_prior + scheme.n_groups + 2 * scheme.n_rows
        voxels.settings = <Settings*>self.vecs(
            voxels.size + scheme.n_measurements + 2 * scheme.n_rows)
        voxels.lower = <vec*>voxels.settings + head
        voxels.upper = voxels.lower + n_slots
        voxels.prior_mean = voxels.upper + n_slots
        voxels.prior_precision = voxels.prior_mean + self.batch.prior_mean.size
        voxels.measured_baselines = voxels.prior_mean + n_prior
        voxels.mean = voxels.measured_baselines + scheme.n_groups
        voxels.weight = voxels.mean + scheme.n_rows
        voxels.samples = voxels.weight + scheme.n_rows
        voxels.count = voxels.samples + scheme.n_measurements
        voxels.row_scatter = voxels.count + scheme.n_rows
        if self.work.noise.likelihood == RICIAN:
            voxels.size += scheme.n_measurements
        return voxels

    cdef Point new_point(self) except *:
        cdef int n_free = self.work.model.n_free, n_groups = self.work.scheme.n_groups
        cdef int size = n_free + 11 + n_groups
        cdef vec* block = self.vecs(size)
        return Point(size, block, block + n_free, block + n_free + 9, block + n_free + 10,
                     block + size - 1)

    cdef Quadratic new_quadratic(self) except *:
        cdef int n = self.work.n_unknowns, n_groups = self.work.scheme.n_groups
        cdef Quadratic local
        local.size = n * n + n + 1 + n_groups * (n + 3)
        local.matrix = self.vecs(local.size)
        local.gradient = local.matrix + n * n
        local.baseline_decrease = local.gradient + n
        local.coupling = local.baseline_decrease + 1
        local.baseline_gradient = local.coupling + n_groups * n
        local.baseline_information = local.baseline_gradient + n_groups
        local.baseline_variance = local.baseline_information + n_groups
        return local

    cdef Descent* new_descent(self, Effort effort) except NULL:
        cdef Descent* descent = <Descent*>self.allocate(sizeof(Descent))
        descent.effort = effort
        descent.point = self.new_point()
        descent.trial = self.new_point()
        descent.local = self.new_quadratic()
        descent.at_trial = self.new_quadratic()
        return descent

    cdef new_points(self, Py_ssize_t count):
        return door.Points(new_array(count, self.work.model.n_free), new_array(count, 3, 3),
                           new_array(count), new_array(count, self.work.scheme.n_groups))

    cdef PointFields point_fields(self, points, Py_ssize_t count) except *:
        self.owned.append(points)
        return PointFields(field(points.positions, count, self.work.model.n_free),
                           field(points.frames, count, 9), field(points.sigma, count, 1),
                           field(points.baselines, count, self.work.scheme.n_groups))
