"""Signs that two sites mean different things by one column."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from fedpareto.core.errors import listing
from fedpareto.core.spelling import normalized_name

LEAST_VALUES = 10


class Moments(Protocol):
    @property
    def count(self) -> int: ...
    @property
    def mean(self) -> float: ...
    @property
    def spread(self) -> float: ...


def rival_codes(column: str, categories: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Two sites with no value in common, as with M and F against 1 and 2, may mean the same."""
    coded = {site: values for site, values in categories.items() if values[1:]}
    codes = {frozenset(map(normalized_name, values)): site for site, values in coded.items()}
    largest = max(codes, key=len, default=frozenset())
    if rivals := [site for values, site in codes.items() if values.isdisjoint(largest)]:
        both = "; ".join(f"{c} has {listing(coded[c])}" for c in (codes[largest], rivals[0]))
        yield (
            f"{column} has no value in common between two sites ({both}), so each value counts as "
            "its own. If they mean the same, spell them alike."
        )


def rival_units(column: str, moments: Mapping[str, Moments]) -> Iterator[str]:
    """Look for a leap between two sites that are neighbours in the order of their means."""
    varied = {site: m for site, m in moments.items() if m.count >= LEAST_VALUES and m.spread}
    for small, large in itertools.pairwise(sorted(varied, key=lambda s: abs(varied[s].mean))):
        if _in_other_units(low := varied[small], high := varied[large]):
            yield (
                f"{column} has mean {high.mean:.3g} at {large} and {low.mean:.3g} at {small}. "
                "Check that both use one unit, and that neither has a code for missing values."
            )
            return


def _in_other_units(low: Moments, high: Moments) -> bool:
    """Another unit scales the mean and the spread alike, or leaves the values far apart."""
    gap, ratio = abs(high.mean - low.mean), abs(high.mean) / (abs(low.mean) or math.inf)
    apart = ratio > 1.5 and gap > 2 * (low.spread + high.spread) and high.spread > 1.3 * low.spread
    scaled = min(ratio, high.spread / low.spread) > 6 and gap > 5 * low.spread
    return (apart or scaled) and gap > 4 * high.spread / math.sqrt(high.count)
