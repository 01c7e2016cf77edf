# The sites of a voxel's likelihood under each Gaussian of a mixture. See sites.pxi.
#
# For each Gaussian the centre moves from the voxel's own optimum to the posterior's mean. The mode
# would not serve: where a radius is too small to matter, it lies on a plain from which the slope
# beyond cannot be seen.

cdef real HOPELESS = 8  # in log evidence, behind the voxel's best Gaussian
cdef real UNLIKELY = 4  # likewise, and too far behind to be worth averaging
cdef real LONGEST_SHIFT = 8  # that averaging may give a posterior, in its standard deviations
# Added to the information's diagonal, in proportion. Without noise, rounding could otherwise make
# the matrix indefinite along a direction that the data leaves open.
cdef real ROUNDING = 1e-5


cdef class Conditioner(Workspace):
    cdef Descent* descent
    cdef Point origin, first
    cdef Quadratic at_origin, at_first
    cdef Gaussian* prior
    cdef Site* site
    cdef vec* power  # to which the likelihood is raised

    def __init__(self, layout, batch, plan):
        super().__init__(layout, batch)
        require(not layout.sigma_free, "a posterior needs σ")
        self.descent = self.new_descent(Effort(plan.most_steps, plan.tolerance, 0))
        self.origin, self.at_origin = self.new_point(), self.new_quadratic()
        self.first, self.at_first = self.new_point(), self.new_quadratic()
        self.site = <Site*>self.allocate(sizeof(Site))
        self.power = self.vecs(1)

    cdef void make_site(self, const Point* point, const Quadratic* local,
                        Site* site) noexcept nogil:
        """The rows of the eliminated rotations stay behind the rest of the information."""
        cdef int size = self.work.n_unknowns, n_free = self.work.model.n_free, i, j, k
        cdef vec response, power = self.power[0]
        site.cost = power * (point.cost[0] - self.origin.cost[0] - local.baseline_decrease[0])
        for i in range(size):
            site.gradient[i] = power * local.gradient[i]
        for i in range(size * size):
            site.information[i] = power * local.matrix[i]
        for i in range(size):
            site.information[i * size + i] *= <real>(1 + ROUNDING)
        for k in range(size - 1, n_free - 1, -1):
            # No rotation is looser than its range.
            site.information[k * size + k] = at_least(site.information[k * size + k], 0) + 4
            site.cost += 0.5 * (logarithm(site.information[k * size + k]) - site.gradient[k]
                                * site.gradient[k] / site.information[k * size + k])
            for i in range(k):
                response = site.information[i * size + k] / site.information[k * size + k]
                site.gradient[i] -= response * site.gradient[k]
                for j in range(k):
                    site.information[i * size + j] -= response * site.information[k * size + j]
        for i in range(n_free):
            site.centre[i] = point.position[i]
            for j in range(n_free):
                site.information[i * n_free + j] = site.information[i * size + j]

    cdef vec plan_step(self, const vec* goal, vec share, vec* length) noexcept nogil:
        """Go a share of the way. Returns the likelihood's expected rise in cost."""
        cdef const Quadratic* local = &self.descent.local
        cdef const Site* site = self.site
        cdef vec* step = self.descent.step
        cdef int size = self.work.n_unknowns, n_free = self.work.model.n_free, i
        for i in range(n_free):
            step[i] = share * (goal[i] - site.centre[i])
        for i in range(n_free, size):
            step[i] = clamp(-(share * site.gradient[i] + dot(site.information + i * size, step, i))
                            / site.information[i * size + i], -LONGEST_ROTATION, LONGEST_ROTATION)
        self.descent.baseline_share = share
        length[0] = splat(0)
        cdef vec curvature = splat(0)
        for i in range(size):
            curvature += step[i] * dot(local.matrix + i * size, step, size)
            if i < n_free:
                # On a plain the data has no standard error to measure by.
                length[0] += 100 * step[i] * step[i]
        length[0] += self.power[0] * curvature
        return self.power[0] * (dot(local.gradient, step, size) + 0.5 * curvature)

    cdef void try_step(self) noexcept nogil:
        cdef Work* w = self.work
        take_step(w, self.descent)
        evaluate(w, &self.descent.trial, everywhere(w.noise.likelihood == GAUSSIAN), True)
        linearise(w, &self.descent.trial, &self.descent.at_trial)

    cdef vec settle(self, mask* active, vec to_beat, int free_steps) noexcept nogil:
        """Move the descent's point to the posterior's mean, and return the log evidence.

        After `free_steps`, a lane stops once its evidence falls short. `active` is left with the
        lanes that have not settled.
        """
        cdef Descent* descent = self.descent
        cdef int n_free = self.work.model.n_free, n_steps
        cdef vec goal[MAX_FREE]
        cdef vec covariance[MAX_FREE * MAX_FREE]
        cdef vec share = splat(1), evidence = splat(0), expected, length, surprise
        cdef mask trusted, moving = active[0]
        for n_steps in range(descent.effort.max_steps + 1):
            self.make_site(&descent.point, &descent.local, self.site)
            evidence = multiply_site(self.site, self.prior, n_free, True, goal, covariance)
            expected = self.plan_step(goal, share, &length)
            active[0] &= above(length, descent.effort.tolerance)
            moving &= active[0]
            if n_steps >= free_steps:
                moving &= less(to_beat, evidence)
            if n_steps == descent.effort.max_steps or not anywhere(moving):
                break
            self.try_step()
            # A step must not end much above what the quadratic model foresaw, unless the prior
            # has gained more than that.
            surprise = self.power[0] * (descent.trial.cost[0] - descent.point.cost[0]
                                        - descent.at_trial.baseline_decrease[0]) - expected
            trusted = moving & less(surprise, 2 + at_least(self.relief() - expected, 0))
            share = where(trusted | ~moving, share, <real>0.4 * share)
            self.move_to(trusted, &descent.trial, &descent.at_trial)
        return evidence

    cdef void move_to(self, mask chosen, const Point* point, const Quadratic* local) noexcept nogil:
        copy_point(chosen, &self.descent.point, point)
        copy_where(chosen, self.descent.local.matrix, local.matrix, local.size)

    cdef void jump(self, const vec* position) noexcept nogil:
        """Move the descent's point, and keep its axes."""
        cdef Point* point = &self.descent.point
        memcpy(point.position, position, self.work.model.n_free * sizeof(vec))
        evaluate(self.work, point, everywhere(True), True)
        linearise(self.work, point, &self.descent.local)

    cdef vec find_site(self, mask usable, vec to_beat, bint twice) noexcept nogil:
        """Settle from the voxel's own optimum and, if `twice`, from the Gaussian's mean too.

        Noise may have put that optimum in a valley that the other voxels rule out.
        """
        cdef Descent* descent = self.descent
        cdef mask unsettled = usable, better
        self.move_to(everywhere(True), &self.origin, &self.at_origin)
        cdef vec evidence = self.settle(&unsettled, to_beat, 1), second
        if not twice:
            return evidence
        copy_point(everywhere(True), &self.first, &descent.point)
        memcpy(self.at_first.matrix, descent.local.matrix, descent.local.size * sizeof(vec))
        self.jump(self.prior.cut_mean)
        unsettled = usable
        second = self.settle(&unsettled, larger(to_beat, evidence + 1), 0)
        better = ~unsettled & less(evidence + 1, second)
        self.move_to(~better, &self.first, &self.at_first)
        self.make_site(&descent.point, &descent.local, self.site)
        return where(better, second, evidence)

    cdef vec relief(self) noexcept nogil:
        """By how much the step lowers the prior's cost."""
        cdef const vec* step = self.descent.step
        cdef int size = self.work.model.n_free, i
        cdef vec total = splat(0)
        for i in range(size):
            total -= ((self.site.centre[i] + 0.5 * step[i] - self.prior.mean[i])
                      * dot(self.prior.precision + i * size, step, size))
        return total

    cdef void average_site(self, mask chosen, bint stiffened) noexcept nogil:
        """Give the site its mean gradient over the posterior, and keep its evidence.

        The signal's curvature moves each posterior mean by a trifle, but always the same way, and
        the sum over thousands of voxels would mislead a prior. Second differences along the
        posterior's axes, the rotations' among them, give that mean. If `stiffened`, the information
        becomes its own mean over those points.
        """
        cdef Descent* descent = self.descent
        cdef Quadratic* local = &descent.local
        cdef Site* site = self.site
        cdef int size = self.work.n_unknowns, n_free = self.work.model.n_free, point, i
        cdef vec mean[MAX_FREE]
        cdef vec covariance[MAX_FREE * MAX_FREE]
        cdef vec slope_change[MAX_UNKNOWNS]
        cdef vec bend_change[MAX_UNKNOWNS * MAX_UNKNOWNS]
        cdef vec evidence = multiply_site(site, self.prior, n_free, True, mean, covariance)
        cdef vec shift = splat(0)
        cdef Factors factors
        factorise(&factors, covariance, n_free, splat(1e-20), NULL)
        clear(slope_change, size)
        clear(bend_change, size * size)
        for point in range(2 * size):
            self.plan_probe(&factors, point // 2, 2 * (point % 2) - 1)
            self.try_step()
            for i in range(size):
                slope_change[i] += (descent.at_trial.gradient[i] - local.gradient[i]
                                    - dot(local.matrix + i * size, descent.step, size))
            for i in range(size * size * (stiffened and point < 2 * n_free)):
                bend_change[i] += descent.at_trial.matrix[i] - local.matrix[i]
        # A point that has hit a wall says nothing of the mean.
        for i in range(n_free):
            shift += slope_change[i] * dot(covariance + i * n_free, slope_change, n_free)
        chosen &= below(0.5 * self.power[0] * root(magnitude(shift)), LONGEST_SHIFT)
        for i in range(size):
            local.gradient[i] += only(chosen, 0.5 * slope_change[i])
        for i in range(size * size * stiffened):
            local.matrix[i] += only(chosen, bend_change[i] * <real>(0.5 / n_free))
        self.make_site(&descent.point, local, site)
        site.cost += multiply_site(site, self.prior, n_free, True, mean, covariance) - evidence

    cdef void restrain_site(self) noexcept nogil:
        """Far from its centre, a site may promise a fit much better than the voxel's optimum.

        Curvature along the gradient then raises its minimum to what is credible.
        """
        cdef Site* site = self.site
        cdef int size = self.work.model.n_free, i, j
        cdef vec step[MAX_FREE]
        cdef Factors factors
        factorise(&factors, site.information, size, splat(1e-6), NULL)
        memcpy(step, site.gradient, size * sizeof(vec))
        solve(&factors, step)
        cdef vec promised = at_least(0.5 * dot(step, site.gradient, size), 1e-6)
        cdef vec added = 0.5 * at_least(1 / (at_least(site.cost, 0) + HOPELESS) - 1 / promised, 0)
        for i in range(size):
            for j in range(size):
                site.information[i * size + j] += added * site.gradient[i] * site.gradient[j]

    cdef void plan_probe(self, const Factors* posterior, int axis, real side) noexcept nogil:
        """A step of one standard deviation along an axis. Later unknowns follow."""
        cdef const Site* site = self.site
        cdef vec* step = self.descent.step
        cdef int size = self.work.n_unknowns, n_free = self.work.model.n_free, i
        clear(step, size)
        if axis < n_free:
            step[axis] = splat(side) / root(posterior.per_pivot[axis])
            for i in range(axis + 1, n_free):
                step[i] = step[axis] * posterior.lower[i * n_free + axis]
        else:
            step[axis] = splat(side) / root(site.information[axis * size + axis])
        for i in range(n_free):
            step[i] = clamp(site.centre[i] + step[i], 0, 1) - site.centre[i]
        for i in range(n_free, size):
            step[i] -= dot(site.information + i * size, step, i) / site.information[i * size + i]
        self.descent.baseline_share = splat(1)


def condition(layout, batch, points, powers, gaussians, plan):
    """Each voxel's `layout.Sites` under some Gaussians, and its point under the likeliest.

    `points` are the voxels' own optima, and their likelihoods are raised to the `powers`.
    """
    cdef Conditioner space = Conditioner(layout, batch, plan)
    cdef Classes classes = Classes(gaussians, True)
    cdef Work* w = space.work
    cdef Py_ssize_t count = space.batch.count, first = 0
    cdef int n_parts = classes.count, n_free = w.model.n_free, k
    require(classes.size == n_free, "its Gaussians have the wrong size")
    sites = door.Sites(new_array(count, n_parts), new_array(count, n_parts, n_free),
                       new_array(count, n_parts, n_free),
                       new_array(count, n_parts, n_free, n_free))
    found = space.new_points(count)
    cdef SiteFields target = site_fields(sites, count, n_parts, n_free)
    cdef PointFields given = space.point_fields(points, count)
    cdef PointFields modes = space.point_fields(found, count)
    cdef bint has_starts = plan.starts is not None, averaged = plan.averaged
    cdef bint stiffened = plan.stiffened
    cdef int n_flat = plan.first_is_flat
    cdef Field given_powers = field(powers, count, 1), given_starts = Field(NULL, 0, 0, 0)
    if has_starts:
        given_starts = field(plan.starts, count, n_parts * n_free)
    cdef Point best = space.new_point()
    cdef Packet packet
    cdef mask usable, unsettled, hopeful
    cdef vec highest, evidence, volume, to_beat
    cdef vec start[MAX_FREE]
    with nogil:
        while first < count:
            packet = packet_at(first, count)
            usable = load_voxels(w, &space.batch, packet, &w.voxels)
            read_point(w, &given, packet, &w.voxels, &space.origin)
            read(&given_powers, packet, space.power)
            usable &= finite(space.origin.frame[0])
            evaluate(w, &space.origin, everywhere(False), not has_starts)
            if not has_starts:
                linearise(w, &space.origin, &space.at_origin)
            copy_point(everywhere(True), &best, &space.origin)
            highest = splat(-INFINITY)
            for k in range(n_parts):
                space.prior = &classes.priors[k]
                volume = space.prior.log_volume
                to_beat = smaller(highest, splat(0)) - HOPELESS + volume
                if has_starts:
                    read_part(&given_starts, packet, k, n_free, start)
                    copy_point(everywhere(True), &space.descent.point, &space.origin)
                    space.jump(start)
                    unsettled = usable
                    evidence = space.settle(&unsettled, to_beat, 0) - volume
                else:
                    evidence = space.find_site(usable, to_beat, k >= n_flat) - volume
                copy_point(less(highest, evidence), &best, &space.descent.point)
                highest = larger(evidence, highest)
                hopeful = usable & less(highest - UNLIKELY, evidence)
                if averaged and k >= n_flat and anywhere(hopeful):
                    space.average_site(hopeful, stiffened)
                space.restrain_site()
                space.site.cost = where(usable, space.site.cost, splat(NAN))
                write_site(&target, packet, k, n_free, space.site)
            write_point(&modes, packet, &best)
            first += LANES
    return sites, found
