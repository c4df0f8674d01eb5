"""The sizes of a noisy step and a noisy weighing, on which a site and the server must agree."""

from fedpareto.core.protocol.work import LOSS_CAP

NOISY_SKETCH = 32
"""The numbers that a weighing releases for each objective, under differential privacy."""


def step_bound(clip: float, objectives: int) -> float:
    """Return the length to which a row's gradient is clipped in a step."""
    return float(clip / objectives**0.5)


def loss_scale(clip: float, objectives: int) -> float:
    """Return the factor by which a row's capped losses together are half as long as `clip`."""
    return float(clip / (2 * LOSS_CAP * objectives**0.5))
