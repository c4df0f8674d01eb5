"""The model of the synthetic problems: a point, whatever the input."""

import torch
from torch import Tensor, nn


class Point(nn.Module):
    """Starts at the origin or, where the origin is already Pareto-optimal, off the centre."""

    def __init__(self, dimensions: int, *, off_centre: bool) -> None:
        super().__init__()
        start = [0.6, -0.4] if off_centre else [0.0] * dimensions
        self.position = nn.Parameter(torch.tensor(start, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        return self.position.expand_as(x)
