"""Games in which a crowd must pass rectangular obstacles with steep edges."""

import torch
from torch import Tensor
from torch.distributions import Normal

from otflow_ext import mfg

HEIGHT, EDGE_WIDTH, KL_WEIGHT = 150.0, 0.1, 5.0
FAR = 50.0  # beyond any agent

type Box = tuple[float, float, float, float]  # left, right, bottom, top

TUNING_LAYOUTS: dict[str, list[Box]] = {
    "off-center door": [(-FAR, 1.6, -0.4, 0.4), (2.8, FAR, -0.4, 0.4)],
    "barrier": [(-1.9, 1.6, -0.4, 0.4)],
    "two walls": [
        (-FAR, 1.4, 0.5, 1.3),
        (2.8, FAR, 0.5, 1.3),
        (-FAR, -0.4, -1.5, -0.7),
        (1.0, FAR, -1.5, -0.7),
    ],
    "unequal doors": [(-FAR, -3.3, -0.4, 0.4), (-1.7, 1.4, -0.4, 0.4), (2.3, FAR, -0.4, 0.4)],
    "U-shaped trap": [(-1.4, 1.6, -1.0, -0.2), (-1.4, -0.8, -0.2, 0.8), (1.0, 1.6, -0.2, 0.8)],
    "staggered pillars": [
        (-0.5, 0.7, 0.6, 1.4),
        (-2.9, -1.7, 0.6, 1.4),
        (1.9, 3.1, 0.6, 1.4),
        (-1.7, -0.5, -1.4, -0.6),
        (0.7, 1.9, -1.4, -0.6),
    ],
    "two doors": [(-FAR, -2.2, 0.2, 1.0), (-1.4, 1.6, 0.2, 1.0), (2.8, FAR, 0.2, 1.0)],
    "L-shaped trap": [(-2.0, 1.3, -0.6, 0.2), (0.7, 1.3, 0.2, 1.4)],
    "staggered walls": [(-FAR, 1.0, 0.8, 1.6), (-0.3, 2.4, -1.4, -0.6)],
}
# The solver's constants were chosen without solving these.
HELD_OUT_LAYOUTS: dict[str, list[Box]] = {
    "narrow door": [(-FAR, -2.2, -0.9, -0.1), (-1.3, FAR, -0.9, -0.1)],
    "door and pillar": [(-FAR, -1.9, 0.5, 1.3), (-0.7, FAR, 0.5, 1.3), (-1.6, 0.2, -1.6, -0.8)],
    "offset barriers": [(-2.2, 0.6, 0.7, 1.5), (-0.8, 1.9, -1.5, -0.7)],
    "side door": [(-FAR, 2.0, 0.3, 1.1), (3.1, FAR, 0.3, 1.1)],
    "pillar and door": [(-0.6, 1.0, 0.9, 1.7), (-FAR, -2.4, -1.3, -0.5), (-1.2, FAR, -1.3, -0.5)],
    "three barriers": [(-0.9, 1.7, 0.6, 1.4), (-2.6, -0.6, -1.4, -0.6), (0.6, 2.8, -1.4, -0.6)],
}
# From solve_on_grid(problem, slices=64, temperature=0.05), which takes a minute for each.
# At steep walls its error is linear in the temperature. Extrapolation from temperature=0.1 to zero
# lowers the last seven values by 0.080, 0.045, 0.102, 0.085, 0.018, 0.064 and 0.099.
GRID_OPTIMA = {
    "off-center door": 25.774,
    "barrier": 24.425,
    "two walls": 26.541,
    "unequal doors": 23.063,
    "U-shaped trap": 24.301,
    "staggered pillars": 20.399,
    "two doors": 23.025,
    "L-shaped trap": 24.593,
    "staggered walls": 29.108,
    "narrow door": 24.202,
    "door and pillar": 25.816,
    "offset barriers": 27.977,
    "side door": 27.781,
    "pillar and door": 24.863,
    "three barriers": 23.874,
}


def build_obstacle_problem(boxes: list[Box], d: int = 2) -> mfg.Problem:
    """Return the game from N(3 e₂, I / 4) to N(−3 e₂, I / 4). Its optimum is the same for any d."""
    low, high = torch.tensor(boxes).view(-1, 2, 2, 1).unbind(2)

    def compute_obstacle_cost(x: Tensor, t: Tensor) -> Tensor:
        plane = x[:, :2].T.contiguous()
        inside = ((plane - low) / EDGE_WIDTH).sigmoid() * ((high - plane) / EDGE_WIDTH).sigmoid()
        return HEIGHT * (inside[:, 0] * inside[:, 1]).sum(0)

    mean = 3 * torch.eye(d)[1]
    costs = mfg.Preference(compute_obstacle_cost) + mfg.KL(Normal(-mean, 0.5), KL_WEIGHT)
    return mfg.Problem(Normal(mean, 0.5), costs)
