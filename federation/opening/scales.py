"""Finding a column's scale from noisy histograms.

A sorted `sample` of made-up values stands for the column's numbers other than 0. The first
histogram gives it, and each later one moves it toward the truth.
"""

import math
from dataclasses import dataclass

import numpy as np

from fedpareto.core.schema import QUANTILE_COUNT
from fedpareto.data.histograms import BINS, POWERS
from fedpareto.objectives.arrays import Floats, midpoints

SAMPLE = 100 * BINS
SMOOTHING = np.array([0.5, 1.0, 0.5])
# These are in deviations of the noise. One far bin of noise would make every spread useless.
TO_BE_KNOWN = 4.5 * math.sqrt(1.5)
TO_KEEP_NEAR, TO_KEEP_FAR = 1.5, 5.0
TO_KEEP_LATER, TO_BE_CLEAR = 1.0, 3.5
NEAR = 3
"""How many bins from the fullest one still count as near."""


def first_sample(counts: Floats, deviation: float, *, rows: float) -> Floats | None:
    """Read the counts between the powers of two. Return None if the noise hides the scale."""
    counts = counts[1:-1]  # the two outermost bins have no end
    smoothed = np.convolve(counts, SMOOTHING, "same")
    fullest = int(smoothed.argmax())
    if smoothed[fullest] <= TO_BE_KNOWN * deviation:
        return None
    is_near = abs(np.arange(len(counts)) - fullest) <= NEAR
    kept = counts * (counts > deviation * np.where(is_near, TO_KEEP_NEAR, TO_KEEP_FAR))
    return _drawn(_narrowed(kept, deviation, rows), POWERS)


def rows_covered(sample: Floats | None, counts: Floats) -> float:
    """Count the rows in those bins of the first histogram that its sample was drawn from."""
    if sample is None:
        return 0.0
    return float(counts[np.unique(np.digitize(sample, POWERS))].sum())


def edges_for(sample: Floats | None) -> list[float]:
    """Return the inner edges of bins that each hold as much of the sample."""
    if sample is None:
        return []
    edges: list[float] = sample[SAMPLE // BINS :: SAMPLE // BINS].tolist()
    return edges


def refined(sample: Floats, counts: Floats, deviation: float, *, rows: float) -> Floats:
    """Give each bin its counted share of so many `rows`. Within a bin, they stay as they were."""
    kept = _narrowed(counts * (counts > TO_KEEP_LATER * deviation), deviation, rows)
    if not kept.any():
        return sample
    places = _drawn(kept, np.linspace(0, SAMPLE, BINS + 1))
    moved: Floats = np.interp(places, np.arange(SAMPLE), sample)
    return moved


def is_far_from_zero(sample: Floats | None) -> bool:
    """Whether a few zeros would stretch the spread of these values many times over."""
    return sample is not None and bool(abs(sample.mean()) > 5 * sample.std())


def _narrowed(counts: Floats, deviation: float, rows: float) -> Floats:
    """If at most two clear bins hold most rows, as with years or pH, keep no other.

    One bin of noise would stretch the spread of such a column many times over.
    """
    clear: Floats = counts * (counts > TO_BE_CLEAR * deviation)
    return clear if 0 < np.count_nonzero(clear) <= 2 and clear.sum() > rows / 2 else counts


def _drawn(counts: Floats, edges: Floats) -> Floats:
    """Spread a sample evenly within each bin, by the bins' counts."""
    ends = counts.cumsum()
    places = midpoints(SAMPLE) * ends[-1]
    bins = ends.searchsorted(places)
    along = 1 - (ends[bins] - places) / counts[bins]
    values: Floats = edges[bins] + along * np.diff(edges)[bins]
    return values


@dataclass(frozen=True)
class NoisyColumn:
    """A column of numbers, as the opening found it. `values` are sorted, and include its zeros.

    It has none if its scale is unknown.
    """

    values: Floats | None
    zero_share: float

    @classmethod
    def of(cls, sample: Floats | None, zero_share: float) -> "NoisyColumn":
        if sample is None:
            return cls(None, zero_share)
        # The two end bins may reach far beyond their values, so they are cut short.
        low, *_, high = edges_for(sample)
        sample = sample.clip(low - (high - low), high + (high - low))
        others = max(round(SAMPLE * (1 - zero_share)), 1)
        picked = sample[(midpoints(others) * SAMPLE).astype(int)]
        return cls(np.sort(np.concatenate([picked, np.zeros(SAMPLE - others)])), zero_share)

    def mean_and_spread(self) -> tuple[float, float]:
        if self.values is None:
            return 0.0, 1.0
        return float(self.values.mean()), float(self.values.std()) or 1.0

    def quantiles(self) -> Floats:
        if self.values is None:
            return np.zeros(0)
        picked: Floats = self.values[(midpoints(QUANTILE_COUNT) * SAMPLE).astype(int)]
        return picked
