"""Backtracking for MGDA (Fliege, Vaz and Vicente, 2019)."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from fedpareto.core.protocol.messages import Losses, Probe

from .maths.minnorm import Floats
from .runtime.federation import Federation
from .state import ServerState
from .tally import Tally

ARMIJO = 0.1
MOST_HALVINGS = 24


def backtrack(
    federation: Federation,
    progress: ServerState,
    tally: Tally,
    direction: Tensor,
    slopes: dict[str, float],
    conditions: Floats,
    weight_decay: float,
) -> float:
    """Return the largest step 2^−j that meets the Armijo condition, or 0 if none does.

    `slopes` says how fast each objective falls along the direction. Each row of `conditions`
    is a combination of the objectives that must fall: the identity asks it of every one.
    An objective includes the weight decay of the parameters that it reaches.
    """
    due = ARMIJO * (conditions @ list(slopes.values())).clip(0)
    for halvings in range(MOST_HALVINGS + 1):
        size = 2.0**-halvings
        moved = (progress.parameters - size * direction).to(progress.parameters.dtype)
        if moved.equal(progress.parameters):
            break
        trial = replace(progress, parameters=moved)
        requests = {name: Probe(**trial.about_model(federation.run, name)) for name in tally.losses}
        fall, total = dict.fromkeys(slopes, 0.0), dict.fromkeys(slopes, 0.0)
        for name, reply in federation.ask(requests, Losses):
            for objective, loss in reply.losses.items():
                weight = tally.weight(name, objective)
                fall[objective] += weight * (tally.losses[name][objective] - loss)
                total[objective] += weight
        tally.require_quorum()
        if not all(total.values()):
            break  # an objective's last holder is gone, so no step is known to be safe
        setup = federation.setup
        shrinkage = progress.parameters.double().square() - moved.double().square()
        by_tensor = [float(view.sum()) for view in setup.task.layout.parameters.views(shrinkage)]
        falls = [
            fall[name] / total[name]
            + weight_decay / 2 * sum(by_tensor[at] for at in setup.reach[name])
            for name in slopes
        ]
        if all(map(math.isfinite, falls)) and np.all(conditions @ falls >= size * due):
            return size
    return 0.0
