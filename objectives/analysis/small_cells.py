"""Keeping the small cells out of a published table, so that none follows from the others either."""

import numpy as np

from fedpareto.objectives.arrays import Flags, Floats

_ROUNDING = 1e-6


def are_few(people: Floats, least: int) -> Flags:
    return (people > _ROUNDING) & (people < least - _ROUNDING)


def merged_levels(people: Floats, least: int) -> list[list[int]]:
    """Group the levels that anybody has. Rare ones join each other, or else the largest."""
    rare = np.flatnonzero(are_few(people, least)).tolist()
    groups = [[at] for at in np.flatnonzero(people > _ROUNDING).tolist() if at not in rare]
    if rare and groups and people[rare].sum() < least:
        max(groups, key=lambda own: float(people[own[0]])).extend(rare)
    elif rare:
        groups.append(rare)
    return groups


def hidden_columns(people: Floats, least: int, *, is_blank: Flags) -> Flags:
    """Flag the columns to hide, of a table (columns, cells) whose sums over the columns are known.

    A column with a small cell is hidden whole. The next smallest join it, until the hidden ones
    have no small cell together. A column that `is_blank` throughout hides nothing, as that shows.
    """
    hidden = are_few(people, least).sum(1) > 0
    for column in np.argsort(people.sum(1), kind="stable"):
        if are_few(people[hidden].sum(0), least).any():
            hidden[column] |= not is_blank[column]
    return np.asarray(hidden)
