"""The terms of a regression: each number, and each category but a column's first."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fedpareto.core.schema import Feature

MOST_TERMS = 100
LEAST_SHARE = 0.05
"""A rarer category is scaled as if it had this share, or its rows would be too long."""


class Term(NamedTuple):
    """The fit sees (value - centre) / scale. The value of a `category` is 1 or 0."""

    column: str
    category: str | None
    centre: float
    scale: float

    @property
    def name(self) -> str:
        return self.column if self.category is None else f"{self.column}={self.category}"


def terms_of(features: Sequence[Feature], *, noisy: bool) -> list[Term]:
    """Noise is alike in all directions, so with it a category gets a spread of about 1 too."""
    terms = []
    for feature in features:
        if feature.categories is None:
            terms += [Term(feature.name, None, feature.offset, feature.scale)] * feature.used
            continue
        shares = feature.shares or [1 / max(len(feature.categories), 1)] * len(feature.categories)
        for category, share in list(zip(feature.categories, shares, strict=True))[1:]:
            bounded = min(max(share, LEAST_SHARE), 1 - LEAST_SHARE)
            spread = math.sqrt(bounded * (1 - bounded)) if noisy else 1.0
            terms.append(Term(feature.name, category, share, spread))
    return terms


def references_of(features: Sequence[Feature]) -> dict[str, str]:
    return {feature.name: feature.categories[0] for feature in features if feature.categories}
