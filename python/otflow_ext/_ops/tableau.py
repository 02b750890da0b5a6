"""The coefficients of error control, as in csrc/kernels/tableau.h; see docs/kernels.md."""

# The fifth-order method of Bogacki and Shampine (1996). Row j weights the velocities in the point
# of stage j. The last stage is at the end of the step, and is the first stage of the next.
COUPLING: tuple[tuple[float, ...], ...] = (
    (),
    (1 / 6,),
    (2 / 27, 4 / 27),
    (183 / 1372, -162 / 343, 1053 / 1372),
    (68 / 297, -4 / 11, 42 / 143, 1960 / 3861),
    (597 / 22528, 81 / 352, 63099 / 585728, 58653 / 366080, 4617 / 20480),
    (
        *(174197 / 959244, -30942 / 79937, 8152137 / 19744439),
        *(666106 / 1039181, -29421 / 29068, 482048 / 414219),
    ),
    (587 / 8064, 0, 4440339 / 15491840, 24353 / 124800, 387 / 44800, 2152 / 5985, 7267 / 94080),
)
WEIGHTS = (*COUPLING[-1], 0)
OFFSETS = (0, 1 / 6, 2 / 9, 3 / 7, 2 / 3, 3 / 4, 1, 1)

# Orthonormal combinations of the stages. The first two vanish up to order 3, the others up to 4.
NULL_RULES = (
    (
        *(-0.3373752420864193, 0, 0.4592064695722598, 0.3942599696095232),
        *(-0.2838630976435289, -0.6018228960650831, 0.2511194437359971, 0.1184753528772511),
    ),
    (
        *(-0.2048419020923218, 0, 0.5617273427737104, -0.3577289713419324),
        *(-0.4049589211109319, 0.4293828792091171, -0.2997943522011668, 0.2762139247635252),
    ),
    (
        *(0.0864006753590294, 0, -0.3394410284001735, 0.4282437529801493),
        *(-0.1482867190615488, -0.07069118495258266, -0.5551646092739059, 0.5989391133490325),
    ),
    (
        *(0.04690055136228484, 0, -0.2286991986669955, 0.4178653553495262),
        *(-0.6496770148687837, 0.4350216202235144, 0.2715462730794131, -0.2929575864789595),
    ),
)
# The weight of each rule in the local error of the position, and of the Laplacian's integral.
POSITION_RULE_WEIGHTS = (0.02, 0.02, 0.28, 0.14)
LAPLACIAN_RULE_WEIGHTS = (0.05, 0.05, 0.3, 0.6)

# The term that raises cubic Hermite interpolation within a step to order 4.
QUARTIC_WEIGHTS = (
    *(-1.397445436507941, 0, 2.341322593055458, 0.4931846509971322),
    *(-0.1295758928571371, -2.648844333054858, -1.158641581632648, 2.5),
)

# Fractions of a panel: a Leja sequence, so that every prefix interpolates stably.
NODES = (
    *(0, 0.8, 1, 0.294, 0.537, 0.1, 0.929, 0.189, 0.676),
    *(0.032, 0.975, 0.419, 0.866, 0.061, 0.608, 0.353, 0.991),
)

# Time is counted in ticks from t0 to t1. csrc/api.h describes the schedule and its entries.
TICK_COUNT = 1 << 24
MAX_PANEL_STEPS = 8
FAILED_ROW_CODE, IMPRECISE_ROW_CODE = -1, -2  # in place of a step count
SCHEDULE_POSITION_OFFSET = MAX_PANEL_STEPS + 2
