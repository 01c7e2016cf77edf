"""The loops that NumPy cannot run quickly. Callers check the arguments."""

from libc.math cimport fabsf, floor

cdef enum:
    # Slices that share one pass over the geometry: a cache line of float32.
    _LANES = 16
    # A square of pixels and a run of angles whose samples stay in the first-level cache.
    SQUARE = 16
    _RUN = 8

LANES = _LANES
RUN = _RUN


def back_project(
    const float[:, :, ::1] sinograms,
    const double[::1] cosines,
    const double[::1] sines,
    double center,
    Py_ssize_t first,
    Py_ssize_t last,
    float[:, :, ::1] slices,
):
    """Write lines `first` to `last` of `slices`, which is (LANES, n, n).

    `sinograms` is (a multiple of RUN angles, column, LANES), and every pixel must project
    between two of its columns. Squares well outside the inscribed circle are left alone.
    """
    cdef Py_ssize_t n = slices.shape[1]
    cdef Py_ssize_t line, square, top, left, height, width, turn, run, y, x, a, lane
    cdef double middle = 0.5 * (n - 1), dy, dx, reach = 0.5 * n + SQUARE
    cdef float sums[SQUARE][SQUARE][_LANES]
    cdef float weights[_RUN][SQUARE]
    cdef int offsets[_RUN][SQUARE]
    cdef double start
    cdef float position, part, step
    cdef int column, base, i
    with nogil:
        for line in range((last - first + SQUARE - 1) // SQUARE):
            top = first + line * SQUARE
            height = min(SQUARE, last - top)
            for square in range((n + SQUARE - 1) // SQUARE):
                left = square * SQUARE
                width = min(SQUARE, n - left)
                dy, dx = top + SQUARE // 2 - middle, left + SQUARE // 2 - middle
                if dy * dy + dx * dx > reach * reach:
                    continue
                for y in range(height):
                    for x in range(width):
                        for lane in range(_LANES):
                            sums[y][x][lane] = 0
                for turn in range(sinograms.shape[0] // _RUN):
                    run = turn * _RUN
                    for y in range(height):
                        for a in range(_RUN):
                            start = (
                                center
                                + (left - middle) * cosines[run + a]
                                - (top + y - middle) * sines[run + a]
                            )
                            # Counted from a nearby column, positions keep their precision.
                            base = <int>start - SQUARE
                            part, step = <float>(start - base), <float>cosines[run + a]
                            base += <int>(a * sinograms.shape[1])
                            for i in range(SQUARE):
                                position = part + i * step
                                column = <int>position
                                weights[a][i] = position - column
                                offsets[a][i] = (base + column) * _LANES
                        for x in range(width):
                            _gather(
                                &sinograms[run, 0, 0], &offsets[0][x], &weights[0][x], sums[y][x]
                            )
                for lane in range(_LANES):
                    for y in range(height):
                        for x in range(width):
                            slices[lane, top + y, left + x] = sums[y][x][lane]


cdef inline void _gather(
    const float *samples, const int *offsets, const float *weights, float *sums
) noexcept nogil:
    """Add one pixel's interpolated samples over a run of angles, in every lane."""
    cdef const float *below
    cdef float total
    cdef Py_ssize_t a, lane
    # With the lanes outermost and a fixed run, the compiler vectorises across the lanes.
    for lane in range(_LANES):
        total = sums[lane]
        for a in range(_RUN):
            below = samples + offsets[a * SQUARE] + lane
            total += below[0] + weights[a * SQUARE] * (below[_LANES] - below[0])
        sums[lane] = total


def sum_squares(
    const float complex[:, :, :] xx_xy,
    const float complex[:, :, :] yy_xz,
    const float complex[:, :, :] yz_zz,
    Py_ssize_t block,
    float[:, :, :, ::1] sums,
):
    """Add the square of each voxel's symmetric matrix to its block's lower triangle in `sums`.

    Each input holds two elements of the matrices, as its real and imaginary parts.
    """
    cdef Py_ssize_t i, j, k, b, c
    cdef float xx, xy, yy, xz, yz, zz
    cdef float total[6]
    cdef float *line
    with nogil:
        for i in range(sums.shape[0] * block):
            for j in range(sums.shape[1] * block):
                line = &sums[i // block, j // block, 0, 0]
                for b in range(sums.shape[2]):
                    for c in range(6):
                        total[c] = 0
                    for k in range(b * block, (b + 1) * block):
                        xx, xy = xx_xy[i, j, k].real, xx_xy[i, j, k].imag
                        yy, xz = yy_xz[i, j, k].real, yy_xz[i, j, k].imag
                        yz, zz = yz_zz[i, j, k].real, yz_zz[i, j, k].imag
                        total[0] += xx * xx + xy * xy + xz * xz
                        total[1] += xy * (xx + yy) + xz * yz
                        total[2] += xy * xy + yy * yy + yz * yz
                        total[3] += xz * (xx + zz) + xy * yz
                        total[4] += yz * (yy + zz) + xy * xz
                        total[5] += xz * xz + yz * yz + zz * zz
                    for c in range(6):
                        line[6 * b + c] += total[c]


def count_grey_levels(
    const float[:, :, ::1] tile,
    const long long[::1] origin,
    const unsigned char[:, :, ::1] tissue,
    Py_ssize_t block,
    const double[:, ::1] to_grid,
    const long long[::1] corner,
    double lowest,
    double bin_width,
    int[:, :, :, ::1] counts,
):
    """Add each tissue voxel of `tile` to the histogram of the grid voxel that holds it.

    The tile starts at voxel `origin` of the volume, `tissue` has one entry for each block of
    the volume, and `counts` starts at voxel `corner` of the grid. The end bins are open.
    """
    cdef Py_ssize_t i, j, k, axis, start, stop, b
    cdef Py_ssize_t index[3]
    cdef double line[3]
    cdef double level, scale = 1 / bin_width, top = counts.shape[3] - 1
    cdef bint inside
    with nogil:
        for i in range(origin[0], origin[0] + tile.shape[0]):
            for j in range(origin[1], origin[1] + tile.shape[1]):
                for axis in range(3):
                    line[axis] = (
                        to_grid[axis, 0] * i + to_grid[axis, 1] * j + to_grid[axis, 3] + 0.5
                    )
                for b in range(origin[2] // block, (origin[2] + tile.shape[2] - 1) // block + 1):
                    if not tissue[i // block, j // block, b]:
                        continue
                    start = max(b * block, origin[2])
                    stop = min((b + 1) * block, origin[2] + tile.shape[2])
                    for k in range(start, stop):
                        level = (tile[i - origin[0], j - origin[1], k - origin[2]] - lowest) * scale
                        inside = level == level
                        for axis in range(3):
                            index[axis] = (
                                <Py_ssize_t>floor(line[axis] + to_grid[axis, 2] * k) - corner[axis]
                            )
                            inside &= <size_t>index[axis] < <size_t>counts.shape[axis]
                        if inside:
                            level = min(max(level, 0.0), top)
                            counts[index[0], index[1], index[2], <Py_ssize_t>level] += 1


def score_poses(
    const float[:, ::1] points,
    const float[:, ::1] fibers,
    const float[:, :, ::1] to_voxels,
    const float[:, :, ::1] rotations,
    const float[:, :, :, ::1] field,
    float[::1] scores,
):
    """For each pose, sum how well `fibers` agree with the nearest vectors of `field`.

    A point scores cos⁸ of the angle between the two, less its mean for unrelated directions,
    and nothing where the field is absent or zero. `to_voxels` is (pose, 3, 4).
    """
    cdef Py_ssize_t pose, p, axis
    cdef Py_ssize_t index[3]
    cdef float position, cosine, total
    cdef const float *row
    cdef const float *vector
    cdef bint inside
    with nogil:
        for pose in range(scores.shape[0]):
            total = 0
            for p in range(points.shape[0]):
                inside = True
                for axis in range(3):
                    row = &to_voxels[pose, axis, 0]
                    position = _dot(row, &points[p, 0]) + row[3] + <float>0.5
                    index[axis] = <Py_ssize_t>position
                    inside &= (position >= 0) & (index[axis] < field.shape[axis])
                if not inside:
                    continue
                vector = &field[index[0], index[1], index[2], 0]
                cosine = 0
                for axis in range(3):
                    cosine += vector[axis] * _dot(&rotations[pose, axis, 0], &fibers[p, 0])
                if fabsf(cosine) > 0:
                    cosine *= cosine
                    cosine *= cosine
                    total += cosine * cosine - <float>(1.0 / 9)
            scores[pose] = total


cdef inline float _dot(const float *a, const float *b) noexcept nogil:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
