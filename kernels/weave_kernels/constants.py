"""Constants of both devices' kernels. The series are minimax fits, good to about 2e-7, highest power first."""

LOG2_E = 1.4426950408889634
LN_2 = 0.6931471805599453

# (2^x - 1) / x on [-1/2, 1/2]
EXP2_SERIES = (0.00134004365, 0.00966637312, 0.0555033318, 0.24022349, 0.693147196)
# log(1 + x) / x on [0, 1]
LOG1P_SERIES = (
    0.00523267623, -0.0295051658, 0.0782258306, -0.136632352, 0.191060015, -0.248429807, 0.333190966, -0.499994931,
    0.99999997,
)  # fmt: skip
# log2 of the normal distribution's tail beyond x, on [0, GAUSS_REACH]
GAUSS_TAIL_SERIES = (
    3.07402728e-05,
    -0.000738578664,
    0.00795092753,
    -0.0531744037,
    -0.458967041,
    -1.151136,
    -0.999999386,
)
GAUSS_REACH = 6.0
