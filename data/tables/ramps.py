"""The tabular model's piecewise-linear inputs (after Gorishniy, Rubachev and Babenko, 2022).

The knots are quantiles of one histogram of z-scores, which the sites' histograms sum to.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

CUT = 4.0
BINS, REACH = 128, 3.5
"""A histogram has this many bins of asinh(2z), from −REACH to REACH."""
QUANTILES = np.linspace(0.005, 0.995, 7)


def histogram(z: NDArray[np.float64], people: NDArray[np.int64] | None, least: int) -> list[int]:
    """Count a site's values. Neighbouring bins are merged until each covers `least` people.

    A merged count goes into the bin of its median, so that no extreme value shows. Without
    `people`, each value is another person's. They may have a row for each of several identifiers.
    """
    if people is None:
        sizes = np.histogram(z, _borders())[0]
    else:
        places = _places(z)
        sizes = np.bincount(places, minlength=BINS)
        people = np.atleast_2d(people)[:, places.argsort(kind="stable")]
    ends, edges = sizes.cumsum(), [0]
    for stop in ends:
        covered = stop - edges[-1]
        if people is not None:
            covered = min(np.count_nonzero(np.unique(own[edges[-1] : stop]) >= 0) for own in people)
        if covered >= least:
            edges.append(stop)
    counts = [0] * BINS
    for start, stop in zip(edges[:-1], [*edges[1:-1], len(z)], strict=False):
        counts[ends.searchsorted((start + stop) // 2, "right")] += int(stop - start)
    return counts


def _places(z: NDArray[np.float64]) -> NDArray[np.uint8]:
    return ((np.arcsinh(2 * z) / REACH + 1) / 2 * BINS).clip(0, BINS - 1).astype(np.uint8)


@cache
def _borders() -> NDArray[np.float64]:
    """Bisect for each bin's least z, to the last bit. Counting by these spares the slow asinh."""
    bins = np.arange(1, BINS)
    below, least = np.full(BINS - 1, -np.sinh(REACH)), np.full(BINS - 1, np.sinh(REACH))
    while (np.nextafter(below, least) < least).any():
        middle = (below + least) / 2
        reached = _places(middle) >= bins
        below, least = np.where(reached, below, middle), np.where(reached, middle, least)
    return np.concatenate([[-np.inf], least, [np.inf]])


def knots_of(counts: NDArray[np.int64]) -> list[float]:
    """Place the knots. A full bin is capped, or a column that is mostly 0 would get one ramp."""
    capped = np.minimum(counts, (counts.sum() - counts.max()) / 6)
    if not capped.any():
        return []
    places = np.unique(np.searchsorted(capped.cumsum() / capped.sum(), QUANTILES))
    knots: list[float] = _middles(places).tolist()
    return knots


def even_knots(low: float, high: float) -> list[float]:
    """Space the knots over a declared range. One from a whole number to the next is a flag's."""
    two_valued = high - low == 1 and low == round(low)
    knots: list[float] = [] if two_valued else np.linspace(-1, 1, len(QUANTILES)).tolist()
    return knots


def ramps(z: NDArray[np.float64], knots: list[float]) -> NDArray[np.float64]:
    """Return a row for each ramp, which rises from −1 at one knot to 1 at the next."""
    low, high = np.array(knots[:-1])[:, None], np.array(knots[1:])[:, None]
    rising: NDArray[np.float64] = 2 * ((z - low) / (high - low)).clip(0, 1) - 1
    return rising


def quantiles_of(counts: NDArray[np.int64], shares: NDArray[np.float64]) -> list[float]:
    """Return the middle of the bin in which each of these shares of the values is reached."""
    places = np.searchsorted(counts.cumsum() / counts.sum(), shares)
    middles: list[float] = _middles(places).tolist()
    return middles


def _middles(places: NDArray[np.int64]) -> NDArray[np.float64]:
    middles: NDArray[np.float64] = np.sinh(((places + 0.5) / BINS * 2 - 1) * REACH) / 2
    return middles
