"""One column over all sites, as a draft and the opening of a run both see it."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from fedpareto.core.errors import listing
from fedpareto.core.spelling import class_key, normalized_name, rank, tidy

LEAST_VALUES = 10


class HasMoments(Protocol):
    @property
    def count(self) -> int: ...
    @property
    def mean(self) -> float: ...
    @property
    def spread(self) -> float: ...
    @property
    def squares(self) -> float: ...


@dataclass(frozen=True)
class PooledColumn:
    """What the sites tell of one column, by site."""

    categories_by_site: Mapping[str, Sequence[str]]
    moments_by_site: Mapping[str, HasMoments]

    @property
    def categories(self) -> list[str]:
        return union(list(self.categories_by_site.values()))

    @property
    def has_moments(self) -> bool:
        return bool(self.moments_by_site)

    def mean_and_spread(self) -> tuple[float, float]:
        """Pool the sites' moments. A spread that is only rounding error counts as none."""
        parts = self.moments_by_site.values()
        count = sum(part.count for part in parts) or 1
        mean = sum(part.count * part.mean for part in parts) / count
        squares = sum(part.squares + part.count * (part.mean - mean) ** 2 for part in parts)
        spread = math.sqrt(squares / count)
        return mean, spread if spread > 1e-12 * abs(mean) else 0.0

    def rival_codes(self, title: str) -> list[str]:
        """Warn if two sites seem to spell the same categories differently."""
        return list(_rival_codes(title, self.categories_by_site))

    def rival_units(self, title: str) -> list[str]:
        """Warn if two sites seem to measure in different units."""
        return list(_rival_units(title, self.moments_by_site))


def union(parts: Sequence[Sequence[str]]) -> list[str]:
    """Return each category once, in order, and spelt as the first site that has it does.

    Two spellings of a number are one category, unless some site has both.
    """
    told_apart = set()
    for part in parts:
        alike = Counter(map(normalized_name, set(map(class_key, part))))
        told_apart |= {key for key, count in alike.items() if count > 1}
    spellings: dict[str, str] = {}
    for category in itertools.chain(*parts):
        if normalized_name(category) in told_apart:
            spellings.setdefault(class_key(category), category)
        else:
            spellings.setdefault(
                normalized_name(category), category if "," in category else tidy(category)
            )
    return sorted(spellings.values(), key=rank)


def _rival_codes(column: str, categories: Mapping[str, Sequence[str]]) -> Iterator[str]:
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


def _rival_units(column: str, moments: Mapping[str, HasMoments]) -> Iterator[str]:
    """Look for a leap between two sites that are neighbours in the order of their means."""
    varied = {site: m for site, m in moments.items() if m.count >= LEAST_VALUES and m.spread}
    for small, large in itertools.pairwise(sorted(varied, key=lambda s: abs(varied[s].mean))):
        if _in_other_units(low := varied[small], high := varied[large]):
            yield (
                f"{column} has mean {high.mean:.3g} at {large} and {low.mean:.3g} at {small}. "
                "Check that both use one unit, and that neither has a code for missing values."
            )
            return


def _in_other_units(low: HasMoments, high: HasMoments) -> bool:
    """Another unit scales the mean and the spread alike, or leaves the values far apart."""
    gap, ratio = abs(high.mean - low.mean), abs(high.mean) / (abs(low.mean) or math.inf)
    apart = ratio > 1.5 and gap > 2 * (low.spread + high.spread) and high.spread > 1.3 * low.spread
    scaled = min(ratio, high.spread / low.spread) > 6 and gap > 5 * low.spread
    return (apart or scaled) and gap > 4 * high.spread / math.sqrt(high.count)
