# Small symmetric systems, one in each lane, by the factors L D Lᵀ.

cdef struct Factors:
    int size
    vec per_pivot[MAX_UNKNOWNS]  # 1/D, or 0 for an unknown that is held
    vec lower[MAX_UNKNOWNS * MAX_UNKNOWNS]


cdef inline void factorise(Factors* factors, const vec* matrix, int size, vec ridge,
                           const mask* free) noexcept nogil:
    """Of matrix + ridge × I, without the rows and columns that are not `free` (NULL: all are)."""
    # The relative part outweighs rounding, which could make the matrix indefinite.
    cdef real rounding = 1e-6 if SINGLE else 1e-14
    cdef vec scaled[MAX_UNKNOWNS]
    cdef vec total, least
    cdef vec* row
    cdef int i, j, k
    factors.size = size
    for i in range(size):
        row = factors.lower + i * size
        for j in range(i):
            total = matrix[i * size + j]
            for k in range(j):
                total -= scaled[k] * factors.lower[j * size + k]
            scaled[j] = total
            row[j] = total * factors.per_pivot[j]
        total = matrix[i * size + i]
        least = ridge + rounding * magnitude(total)
        for k in range(i):
            total -= scaled[k] * row[k]
        factors.per_pivot[i] = 1 / (at_least(total, 0) + least)
        if free:
            factors.per_pivot[i] = only(free[i], factors.per_pivot[i])


cdef inline void solve(const Factors* factors, vec* x) noexcept nogil:
    """Replace a right-hand side by the solution, which is 0 for the unknowns that are held."""
    cdef int size = factors.size, i, k
    cdef vec total
    for i in range(1, size):
        total = x[i]
        for k in range(i):
            total -= factors.lower[i * size + k] * x[k]
        x[i] = total
    for i in range(size - 1, -1, -1):
        total = x[i] * factors.per_pivot[i]
        for k in range(size - 1, i, -1):
            total -= factors.lower[k * size + i] * x[k]
        x[i] = total


cdef void invert(const Factors* factors, vec* inverse) noexcept nogil:
    """By Takahashi's recurrence, from the last row up."""
    cdef int size = factors.size, i, j, k
    cdef vec total
    for i in range(size - 1, -1, -1):
        for j in range(size - 1, i - 1, -1):
            total = splat(0)
            if i == j:
                total = factors.per_pivot[i]
            for k in range(i + 1, size):
                total -= factors.lower[k * size + i] * inverse[k * size + j]
            inverse[i * size + j] = inverse[j * size + i] = total


cdef void covariance_of(const vec* information, int size, real ridge, const mask* free,
                        vec* covariance) noexcept nogil:
    cdef Factors factors
    factorise(&factors, information, size, splat(ridge), free)
    invert(&factors, covariance)
