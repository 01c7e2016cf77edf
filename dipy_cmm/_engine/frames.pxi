# Orientation as a rotation matrix, changed by small turns about its own axes.

cdef void turn_frame(double frame[3][3], const double* turn) noexcept nogil:
    """Apply the Cayley rotation for `turn`, which is its angle to second order."""
    cdef double x = turn[0] / 2, y = turn[1] / 2, z = turn[2] / 2
    cdef double s = 2 / (1 + x * x + y * y + z * z)
    cdef double a, b, c
    cdef int k
    for k in range(3):
        a, b, c = frame[0][k], frame[1][k], frame[2][k]
        frame[0][k] = a + s * (-(y * y + z * z) * a + (x * y + z) * b + (x * z - y) * c)
        frame[1][k] = b + s * ((x * y - z) * a - (x * x + z * z) * b + (y * z + x) * c)
        frame[2][k] = c + s * ((x * z + y) * a + (y * z - x) * b - (x * x + y * y) * c)


cdef void project(int size, const real* axis, column x, column y, column z,
                  column cosine, column square) noexcept nogil:
    cdef real ux = axis[0], uy = axis[1], uz = axis[2], c
    cdef int n
    for n in range(whole_lanes(size)):
        c = ux * x[n] + uy * y[n] + uz * z[n]
        cosine[n] = c
        square[n] = c * c


cdef void set_frame(Voxel* v, const double frame[3][3]) noexcept nogil:
    """Compute each measurement's direction cosines."""
    cdef real axis[3]
    cdef int i, k
    for i in range(3):
        for k in range(3):
            axis[k] = <real>frame[i][k]
        project(v.scheme.size, axis, v.scheme.direction[0], v.scheme.direction[1],
                v.scheme.direction[2], v.cosine[i], v.square[i])
