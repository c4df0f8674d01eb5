"""Telling from real rows whether the user's loss may be worked out in pieces."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedpareto.core.seeds import generator, torch_seeded
from fedpareto.core.torch_private import tree_leaves
from fedpareto.data.calling import without_gradients
from fedpareto.data.rows import Index, Rows

from .runtime import ModelRuntime

DRAWS = 2
ROUNDING, HALF_ROUNDING = 1e-3, 3e-2
"""By what share rounding may move a loss, and one that was worked out in half precision."""


class TensorMeter(TorchFunctionMode):
    """Notes the largest tensor that a block makes, and whether any has half precision."""

    def __init__(self) -> None:
        super().__init__()
        self.most_bytes = 0
        self.saw_half = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                self.most_bytes = max(self.most_bytes, leaf.numel() * leaf.itemsize)
                self.saw_half |= leaf.is_floating_point() and leaf.itemsize < 4
        return result


@torch.no_grad()
def may_be_a_mean(runtime: ModelRuntime, module: nn.Module, rows: Rows, objective: str) -> bool:
    """Whether an own loss acts as a mean in which each row has a weight of its own.

    That covers a mean over the labelled rows, and one over tokens. A random loss cannot be judged.
    """
    size = min(max(runtime.job.local.batch_size // 2, 1), len(rows) // 3)
    if not size or runtime.takes_single_items(rows.store):
        return True

    def loss(*parts: Index, seed: int = 0) -> float:
        with torch_seeded("mean", seed):
            batch = runtime.to_device(rows.store.take(torch.from_numpy(np.concatenate(parts))))
            output = without_gradients(module, runtime.call(batch, [objective]))
            return float(runtime.custom[objective].loss(output, batch))

    rng = generator("mean")
    for _ in range(DRAWS):
        a, b, c = rng.choice(rows.index, (3, size), replace=False)
        alone = [loss(a), loss(b), loss(c)]
        if not math.isclose(loss(a, seed=1), alone[0], rel_tol=1e-5):
            continue
        with TensorMeter() as meter:
            paired = [loss(a, b), loss(b, c), loss(c, a)]
        if not _are_weighted_means(alone, paired, HALF_ROUNDING if meter.saw_half else ROUNDING):
            return False
    return True


def _are_weighted_means(alone: list[float], paired: list[float], rounding: float) -> bool:
    """Whether any weights of three parts make each pair's loss the mean of its two parts'.

    Each pair then divides the way between its parts, and the three ratios multiply to 1.
    """
    values = np.array([alone, paired])
    if not np.isfinite(values).all():
        return True
    first, pairs = values
    second = np.roll(first, -1)
    slack = rounding * abs(values).max()
    is_between = abs(pairs - (first + second) / 2) <= abs(first - second) / 2 + slack
    mismatch = abs(np.prod(pairs - first) - np.prod(second - pairs))
    return bool(is_between.all() and mismatch <= slack * np.ptp(values) ** 2)
