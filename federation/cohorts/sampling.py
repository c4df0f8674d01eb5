"""Who takes part in a round: a function of the seed, the round and who is there."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np


class ClientSampler:
    """Clients to draw from, with the objectives that each holds and, to draw by them, sizes."""

    def __init__(
        self, names: list[str], holdings: Sequence[Collection[str]], sizes: Sequence[int] | None
    ) -> None:
        self.names = names
        self._holdings = dict(zip(names, holdings, strict=True))
        self._sizes = np.array(sizes or 1)
        self._wanted = frozenset[str]().union(*holdings)

    def draw(self, count: int, rng: np.random.Generator) -> list[str]:
        """Draw clients without replacement, covering the objectives if that can be."""
        names, holdings = self.names, self._holdings
        if count >= len(names):
            return names
        # Sorting exponential draws divided by the sizes is weighted sampling without replacement.
        waits = rng.exponential(size=len(names)) / self._sizes
        drawn = [names[at] for at in waits.argpartition(count)[:count]]
        if self._wanted.difference(*(holdings[name] for name in drawn)):
            order = [names[at] for at in waits.argsort()]
            drawn = list(dict.fromkeys(_cover(order, holdings, self._wanted, count) + order))
        return sorted(drawn[:count])


def _cover(
    order: list[str], holdings: Mapping[str, Collection[str]], wanted: frozenset[str], most: int
) -> list[str]:
    """Find at most `most` clients that hold every objective, or else as many as greed finds."""
    first_holder: dict[frozenset[str], str] = {}
    for name in order:
        first_holder.setdefault(frozenset(holdings[name]), name)
    budget = 2000  # set cover is hard in general, so the search is bounded

    def search(left: frozenset[str], room: int) -> list[str] | None:
        nonlocal budget
        budget -= 1
        if not left:
            return []
        if budget < 0 or room * max(len(left & held) for held in first_holder) < len(left):
            return None
        objective = min(left)
        for held, name in first_holder.items():
            if objective in held and (rest := search(left - held, room - 1)) is not None:
                return [name, *rest]
        return None

    if (found := search(wanted, most)) is not None:
        return found
    greedy: list[str] = []
    while wanted and len(greedy) < most:
        held = max(first_holder, key=lambda offered: len(offered & wanted))
        greedy.append(first_holder[held])
        wanted -= held
    return greedy
