# The Bingham average of exp(−a (g·n)²), for axes n ~ exp(−κ2 (n·u2)² − κ3 (n·u3)²).
#
# It is a ratio of two hypergeometric functions 1F1(1/2; 3/2; ·) of matrices, each an inverse
# Laplace transform. On the nodes z of a Talbot contour, with p_i = 1/(z + κ_i) and κ_1 = 0:
#
#     F = Im Σ w (1 + a Σ c_i² p_i)^(−1/2),    w ∝ exp(z) z′ Π p_i^(1/2),    Im Σ w = 1

from libc.math cimport cos, sin, tan


cdef struct Pair:
    real re
    real im


cdef struct TalbotNode:
    Pair weight
    Pair pole[3]  # p_i
    Pair by_square[3]  # −w p_i / 2
    Pair weight_by_kappa[3]
    Pair pole_by_kappa[3]  # w p_i² / 2


cdef double complex contour[TALBOT_NODES]
cdef double complex contour_weight[TALBOT_NODES]


cdef void lay_contour() noexcept nogil:
    """The contour of Trefethen, Weideman and Schmelzer."""
    cdef double angle, cotangent
    cdef double complex z, tangent
    cdef int j
    for j in range(TALBOT_NODES):
        angle = (j + 0.5) * M_PI / <int>TALBOT_NODES
        cotangent = 1 / tan(0.6407 * angle)
        z = 2.0 * <int>TALBOT_NODES * (0.5017 * angle * cotangent - 0.6122 + 0.2645j * angle)
        tangent = 0.5017 * (cotangent - 0.6407 * angle * (1 + cotangent * cotangent)) + 0.2645j
        contour[j] = z
        contour_weight[j] = exp(z.real) * (cos(z.imag) + 1j * sin(z.imag)) * tangent


lay_contour()


cdef inline Pair pair(double complex z) noexcept nogil:
    return Pair(<real>z.real, <real>z.imag)


cdef inline Pair times(Pair a, Pair b) noexcept nogil:
    return Pair(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


cdef inline real imaginary_product(Pair a, Pair b) noexcept nogil:
    return a.re * b.im + a.im * b.re


cdef inline Pair inverse_root(real re, real im) noexcept nogil:
    """The principal z^(−1/2). The contour keeps z away from the negative real axis."""
    cdef real modulus = root(re * re + im * im)
    cdef real scale = <real>1 / (modulus * root(<real>2 * (modulus + re)))
    return Pair((modulus + re) * scale, -im * scale)


cdef void bingham_nodes(double kappa2, double kappa3, TalbotNode* nodes,
                        double* moment) noexcept nogil:
    """Prepare the sum, and give ⟨(n·u_i)²⟩ in moment[i]."""
    cdef double complex weight[TALBOT_NODES]
    cdef double complex pole[TALBOT_NODES][3]
    cdef double complex factor, half
    cdef double kappa[3]
    cdef double total = 0
    cdef Pair r
    cdef int i, j
    kappa[0], kappa[1], kappa[2] = 0, kappa2, kappa3
    for j in range(TALBOT_NODES):
        weight[j] = contour_weight[j]
        for i in range(3):
            r = inverse_root(<real>(contour[j].real + kappa[i]), <real>contour[j].imag)
            factor = <double>r.re + 1j * <double>r.im
            weight[j] *= factor
            pole[j][i] = factor * factor
        total += weight[j].imag
    moment[0] = moment[1] = moment[2] = 0
    for j in range(TALBOT_NODES):
        weight[j] *= 1 / total
        for i in range(3):
            moment[i] += (weight[j] * pole[j][i]).imag / 2
    for j in range(TALBOT_NODES):
        nodes[j].weight = pair(weight[j])
        for i in range(3):
            half = 0.5 * weight[j] * pole[j][i]
            nodes[j].pole[i] = pair(pole[j][i])
            nodes[j].by_square[i] = pair(-half)
            nodes[j].weight_by_kappa[i] = pair(weight[j] * moment[i] - half)
            nodes[j].pole_by_kappa[i] = pair(half * pole[j][i])


cdef void bingham_factor(int size, TalbotNode node, column a, column s1, column s2, column s3,
                         column re, column im) noexcept nogil:
    """(1 + a Σ c_i² p_i)^(−1/2). In a loop of their own, the slow square roots overlap."""
    cdef Pair factor
    cdef int n
    for n in range(whole_lanes(size)):
        factor = inverse_root(
            <real>1 + a[n] * (s1[n] * node.pole[0].re + s2[n] * node.pole[1].re
                              + s3[n] * node.pole[2].re),
            a[n] * (s1[n] * node.pole[0].im + s2[n] * node.pole[1].im + s3[n] * node.pole[2].im))
        re[n] = factor.re
        im[n] = factor.im


cdef void add_bingham_node(int size, TalbotNode node, column re, column im, column a, column s2,
                           column s3, column average, column t1, column t2, column t3,
                           column by_kappa2, column by_kappa3) noexcept nogil:
    """Add one node to F, to t_i = ∂F/∂(a c_i²) and to ∂F/∂κ."""
    cdef Pair first, third
    cdef int n
    for n in range(whole_lanes(size)):
        first = Pair(re[n], im[n])
        third = times(times(first, first), first)
        average[n] += imaginary_product(node.weight, first)
        t1[n] += imaginary_product(node.by_square[0], third)
        t2[n] += imaginary_product(node.by_square[1], third)
        t3[n] += imaginary_product(node.by_square[2], third)
        by_kappa2[n] += (imaginary_product(node.weight_by_kappa[1], first)
                         + a[n] * s2[n] * imaginary_product(node.pole_by_kappa[1], third))
        by_kappa3[n] += (imaginary_product(node.weight_by_kappa[2], first)
                         + a[n] * s3[n] * imaginary_product(node.pole_by_kappa[2], third))
