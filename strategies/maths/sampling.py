"""Who takes part in a round: a function of the seed, the round and who is there."""

from collections.abc import Collection, Mapping

import numpy as np


def sample(
    holdings: Mapping[str, Collection[str]],
    sizes: Mapping[str, int] | None,
    count: int,
    rng: np.random.Generator,
) -> list[str]:
    """Draw clients without replacement, by size if given, covering the objectives if it can."""
    names = list(holdings)
    if count >= len(names):
        return names
    # Sorting exponential draws divided by the sizes is weighted sampling without replacement.
    waits = rng.exponential(size=len(names)) / ([sizes[name] for name in names] if sizes else 1)
    order = [names[at] for at in np.argsort(waits)]
    drawn = order[:count]
    wanted = frozenset().union(*holdings.values())
    if wanted.difference(*(holdings[name] for name in drawn)):
        covering = _cover(order, holdings, wanted, count)
        drawn = list(dict.fromkeys(covering + order))[:count]
    return sorted(drawn)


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
