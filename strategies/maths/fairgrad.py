"""The weights of α-fair descent: the w > 0 with G w = w^(−1/α), for the Gram matrix G.

α = 1 is Nash bargaining (Navon et al., ICML 2022). Ban and Ji (ICML 2024) allow any α.
"""

import numpy as np

from .minnorm import Floats

RIDGE = 1e-10
"""Updates that cancel have no solution. With this on the cosines' diagonal, they have one."""
MOST_STEPS = 500
SETTLED = 1e-9
"""Newton's method ends once no weight changes by more than this share of itself."""
TO_THE_BORDER = 0.9


def fair_weights(gram: Floats, alpha: float) -> Floats:
    """Return the solution, scaled to sum to 1, as weights of the updates at unit length.

    No update may be zero. Only the ratios of the lengths matter, so any scale is as good.
    """
    lengths = np.sqrt(np.diag(gram))
    cosines = gram / np.outer(lengths, lengths) + RIDGE * np.eye(len(gram))
    lengths = lengths / np.median(lengths)
    # With v = w · lengths, the equation says that this is the gradient of a convex function:
    # cosines · v − (v / lengths)^(−1/α) / lengths. The first v solves it for orthogonal updates.
    v: Floats = lengths ** ((1 - alpha) / (1 + alpha))
    for _ in range(MOST_STEPS):
        pull = (v / lengths) ** (-1 / alpha) / lengths
        hessian = cosines + np.diag(pull / (alpha * v))
        scales = np.diag(hessian) ** -0.5
        system = hessian * np.outer(scales, scales)
        step = scales * np.linalg.solve(system, scales * (pull - cosines @ v))
        change = step / v
        # The pull grows steeply as a weight falls, so a step may only take a part of any weight.
        most_fall = TO_THE_BORDER * min(alpha, 1)
        v = v + step * most_fall / max(-change.min(), most_fall)
        if abs(change).max() < SETTLED:
            break
    return v / float(v.sum())
