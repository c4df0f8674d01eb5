"""What a site and the server must work out alike for differential privacy and secure sums."""

NOISY_SKETCH = 32
"""The numbers that a weighing releases for each objective, under differential privacy."""
LOSS_CAP = 4.0
"""In a noisy release, a row's loss counts as at most this."""
MOST_RELEASES = 10**5
"""The most noisy steps in one run. Accounting for more would take too long."""


def loss_scale(clip: float, objectives: int) -> float:
    """Return the factor by which a row's capped losses together are half as long as `clip`."""
    return float(clip / (2 * LOSS_CAP * objectives**0.5))
