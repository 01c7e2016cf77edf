# Bounded Levenberg-Marquardt.
#
# Each step minimises the damped quadratic g·d + d·(A + λI)·d/2 exactly within the box, by an
# active set. The tableau starts as w = (A + λI) d + g. Exchanging w_i with d_i frees unknown i
# (its w is then 0), and exchanging again holds it. Positions span [0, 1] and turns are in
# radians, so one λ suits all unknowns.

cdef enum Outcome:
    CONVERGED, EXHAUSTED, OUTCLASSED, REJOINED

cdef double LONGEST_TURN = 0.8  # also limits the step in ln σ


cdef struct Effort:
    int max_steps
    double tolerance  # in log-likelihood
    double damping  # the first λ, relative to the mean curvature
    const Point* rival  # give up once this point cannot be beaten, if not NULL


cdef void exchange(double tableau[MAX_UNKNOWNS][MAX_UNKNOWNS], int n, int k) noexcept nogil:
    cdef double pivot[MAX_UNKNOWNS]
    cdef double inverse = 1 / tableau[k][k], factor
    cdef int width = (n + 4) & -4, i, j
    for j in range(width):
        pivot[j] = -tableau[k][j] * inverse
    for i in range(n):
        if i != k:
            factor = tableau[i][k]
            for j in range(width):
                tableau[i][j] += factor * pivot[j]
            tableau[i][k] = factor * inverse
    for j in range(width):
        tableau[k][j] = pivot[j]
    tableau[k][k] = inverse


cdef double bounded_step(const Quadratic* local, double damping, const double* low,
                         const double* high, double* step) noexcept nogil:
    """Find the step within [low, high], and return the decrease that the model predicts."""
    cdef double tableau[MAX_UNKNOWNS][MAX_UNKNOWNS]
    cdef double target[MAX_UNKNOWNS]
    cdef bint free[MAX_UNKNOWNS]
    cdef double reach, edge, pull, decrease = local.baseline_decrease
    cdef int n = local.size, i, j, change, _
    for i in range(n):
        for j in range(n + 1):
            tableau[i][j] = local.matrix[i][j]
        for j in range(n + 1, (n + 4) & -4):
            tableau[i][j] = 0
        # The relative part outweighs rounding, which could make the matrix indefinite.
        tableau[i][i] += damping + fabs(tableau[i][i]) * (3e-7 if sizeof(real) == 4 else 1e-14)
        step[i] = 0
        free[i] = high[i] > 0 if tableau[i][n] < 0 else low[i] < 0
    for i in range(n):
        if free[i]:
            free[i] = tableau[i][i] > 0
            if free[i]:
                exchange(tableau, n, i)

    for _ in range(3 * n):
        for i in range(n):
            target[i] = tableau[i][n]
        for j in range(n):
            if not free[j] and step[j] != 0:
                for i in range(n):
                    target[i] += tableau[i][j] * step[j]
        # Go toward the free unknowns' targets, as far as the first bound.
        reach, change = 1, -1
        for i in range(n):
            if free[i] and not low[i] <= target[i] <= high[i]:
                edge = (clamp(target[i], low[i], high[i]) - step[i]) / (target[i] - step[i])
                if edge < reach:
                    reach, change = edge, i
        for i in range(n):
            if free[i]:
                step[i] += reach * (target[i] - step[i])
        if change >= 0:
            step[change] = clamp(target[change], low[change], high[change])
        else:
            # For a held unknown the target is its gradient. Release the one pulled in most.
            pull = 1e-9
            for i in range(n):
                if (not free[i] and fabs(target[i]) > pull and tableau[i][i] > 0
                        and (step[i] < high[i] if target[i] < 0 else step[i] > low[i])):
                    pull, change = fabs(target[i]), i
            if change < 0:
                break
        exchange(tableau, n, change)
        free[change] = not free[change]

    for i in range(n):
        pull = 0
        for j in range(n):
            pull += local.matrix[i][j] * step[j]
        decrease -= step[i] * (local.matrix[i][n] + pull / 2)
    return decrease


cdef void step_limits(Voxel* v, const Point* point, double* low, double* high) noexcept nogil:
    cdef int i
    for i in range(v.local.size):
        if i < v.model.n_free:
            low[i], high[i] = -point.position[i], 1 - point.position[i]
        else:
            low[i], high[i] = -LONGEST_TURN, LONGEST_TURN
    if sigma_is_unknown(v):
        i = v.local.size - 1
        low[i] = clamp(log(SMALLEST_SIGMA / point.sigma), low[i], 0)


cdef void move(Voxel* v, Point* point, const double* step) noexcept nogil:
    """Apply a step in the positions and turns."""
    cdef double turn[3]
    cdef int i
    for i in range(v.model.n_free):
        point.position[i] += step[i]
    turn[0] = turn[1] = turn[2] = 0
    for i in range(v.model.n_turns):
        turn[v.model.turn_axis[i]] = step[v.model.n_free + i]
    turn_frame(point.frame, turn)


cdef void take_step(Voxel* v, const Point* point, const double* step,
                    double baseline_share) noexcept nogil:
    """Put the moved point in v.trial. The baselines follow the other unknowns."""
    cdef Point* trial = &v.trial
    cdef double* row
    cdef double change
    cdef int n = v.local.size, g, i
    copy_point(v, trial, point)
    move(v, trial, step)
    for i in range(v.model.n_free):
        # Rounding must not leave a position a hair's breadth from its bound.
        if not 1e-12 < trial.position[i] < 1 - 1e-12:
            trial.position[i] = trial.position[i] > 0.5
    if sigma_is_unknown(v):
        trial.sigma *= exp(step[n - 1])
    for g in range(v.scheme.n_groups):
        if v.local.stiffness[g] > 0:
            row = v.local.coupling + g * MAX_UNKNOWNS
            change = baseline_share * row[n]
            for i in range(n):
                change += row[i] * step[i]
            change = clamp(1 - change / v.local.stiffness[g], 0.25, 4)
            trial.baselines[g] = bounded_baseline(v, g, point.baselines[g] * change)


cdef inline double true_decrease(Voxel* v, const Point* point, double decrease) noexcept nogil:
    """Correct a predicted decrease for the σ that shrinks with the residuals."""
    if sigma_is_profiled(v) and point.sigma > SMALLEST_SIGMA:
        return -0.5 * v.n_samples * log(max(1 - 2 * decrease / v.n_samples, 1e-12))
    return decrease


cdef bint is_near(Voxel* v, const Point* a, const Point* b) noexcept nogil:
    """Whether a descent that has come to `a` would only go on to `b`."""
    cdef double cosine
    cdef int i
    for i in range(v.model.n_free):
        if fabs(a.position[i] - b.position[i]) > 0.1:
            return False
    for i in range(3):
        if v.model.axis_matters[i]:
            cosine = (a.frame[i][0] * b.frame[i][0] + a.frame[i][1] * b.frame[i][1]
                      + a.frame[i][2] * b.frame[i][2])
            if fabs(cosine) < 0.997:
                return False
    return True


cdef Outcome minimise(Voxel* v, Point* point, Effort effort) noexcept nogil:
    """Descend from a point that was evaluated last. v.local ends as its model."""
    cdef double step[MAX_UNKNOWNS]
    cdef double low[MAX_UNKNOWNS]
    cdef double high[MAX_UNKNOWNS]
    cdef double damping = 0, growth = 4, baseline_share = 1, raw, predicted, gain, length2
    cdef bint rejected = False
    cdef int i, _
    linearise(v, point)
    for i in range(v.local.size):
        damping += effort.damping * fabs(v.local.matrix[i][i]) / v.local.size
    damping = max(damping, effort.tolerance)
    step_limits(v, point, low, high)
    for _ in range(effort.max_steps):
        raw = bounded_step(&v.local, damping, low, high, step)
        predicted = true_decrease(v, point, raw)
        if not predicted > effort.tolerance:
            # Heavy damping also makes steps small. Trust that only if a longer one has failed.
            if rejected or damping <= 10 * effort.tolerance:
                return CONVERGED
            damping = max(damping / 30, effort.tolerance)
            continue
        take_step(v, point, step, baseline_share)
        if effort.rival and point.cost > effort.rival.cost:
            if is_near(v, &v.trial, effort.rival):
                return REJOINED
            # The rest of a descent seldom gains six times its next step, or what λ hides.
            if point.cost - true_decrease(v, point, 6 * raw + damping / 10) > effort.rival.cost:
                return OUTCLASSED
        evaluate(v, &v.trial, False)
        gain = (point.cost - v.trial.cost) / predicted
        rejected = not gain > 0
        if rejected:
            # Match λ to the curvature along the failed step, or it would take long to bite.
            length2 = 1e-12
            for i in range(v.local.size):
                length2 += step[i] * step[i]
            damping = max(damping * growth, min(1.5 * raw / length2, 1e6 * damping))
            growth *= 2
            if growth > 16:
                baseline_share /= 2
                v.local.baseline_decrease /= 2
            continue
        damping *= (point.sigma / v.trial.sigma) ** 2
        damping *= 0.1 if gain > 0.75 else 0.6 if gain > 0.25 else 4
        damping = max(damping, effort.tolerance)
        growth, baseline_share = 4, 1
        copy_point(v, point, &v.trial)
        v.last_evaluated = point
        linearise(v, point)
        step_limits(v, point, low, high)
    return EXHAUSTED
