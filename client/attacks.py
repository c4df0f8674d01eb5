"""What a corrupt client does to its updates: A2 and A3 in Li et al. (ICML 2021)."""

import numpy as np
import torch
from torch import Tensor


def tamper(kind: str, updates: Tensor, participants: int, rng: np.random.Generator) -> Tensor:
    """Change updates, one per row, that were already trained on corrupt labels."""
    if kind == "replacement":
        return updates * participants
    if kind == "noise":
        noise = torch.from_numpy(rng.standard_normal(updates.shape)).to(updates.dtype)
        return noise * updates.std(1, keepdim=True, correction=0)
    return updates
