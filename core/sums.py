"""Named, weighted arrays that add: the form of every reply that can be pooled over sites."""

from typing import Any, NamedTuple

import numpy as np

Label = tuple[str, ...]
"""What an array is, such as ("loss", "mortality"). Its first word is its kind."""


class Weighted(NamedTuple):
    """One site's values and their weight, or the mean over several and their summed weight."""

    values: Any
    weight: int = 1

    @property
    def total(self) -> Any:
        """The weighted sum. With a weight of 1 at each site, that is the plain sum."""
        return np.asarray(self.values) * self.weight

    @property
    def counts(self) -> list[int]:
        """The weighted sum, where that is known to be whole."""
        counts: list[int] = np.rint(self.total).astype(int).tolist()
        return counts


class Sums(dict[Label, Weighted]):
    """Arrays by label. Adding pools each label over the sides that have it."""

    def __add__(self, other: "Sums") -> "Sums":
        pooled = Sums(self)
        for label, theirs in other.items():
            if label not in self:
                pooled[label] = theirs
                continue
            weight = self[label].weight + theirs.weight
            pooled[label] = Weighted((self[label].total + theirs.total) / weight, weight)
        return pooled

    def of_kind(self, kind: str) -> dict[str, Weighted]:
        """Return the arrays that are labelled (kind, name), by name."""
        return {label[1]: own for label, own in self.items() if label[0] == kind and label[1:]}
