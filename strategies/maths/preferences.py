"""Preferences, which are points of the simplex, and the Bernstein basis over them."""

import itertools
import math

import numpy as np
import scipy

from .minnorm import Floats

MARGIN = 0.1
"""The share of a preference that is spread evenly, so that no objective is given up wholly."""
MOST_CONTROL_POINTS = 21


def spread_preferences(objectives: int, count: int) -> Floats:
    """Spread preferences over the simplex: evenly for two, and else each far from the earlier."""
    from fedpareto.core.seeds import generator

    if objectives == 2:
        first = np.linspace(0, 1, count)
        chosen = np.c_[first, 1 - first]
    else:
        draws = generator("preferences").dirichlet(np.ones(objectives), 20 * count + 1000)
        pool = np.r_[np.full((1, objectives), 1 / objectives), np.eye(objectives), draws]
        distances, places = np.full(len(pool), np.inf), []
        for _ in range(count):
            places.append(distances.argmax())
            distances = np.minimum(distances, np.square(pool - pool[places[-1]]).sum(1))
        chosen = pool[places]
    spread: Floats = np.round(MARGIN / objectives + (1 - MARGIN) * chosen, 6)
    return spread


def drawn_preference(objectives: int, turn: int) -> Floats:
    """Return the preference of one turn, from a sequence that fills the simplex without gaps.

    It follows Dirichlet(½, ..., ½), which favours the edges, where a polynomial is least tied
    down. For two objectives that is r = (1 − cos πu)/2, with u from the golden sequence.
    """
    ratio = 2.0
    for _ in range(60):  # the root of x^objectives = x + 1
        ratio = (1 + ratio) ** (1 / objectives)
    places = np.arange(1, objectives)
    uniform = (0.5 + turn * ratio**-places) % 1
    # Each objective but the last breaks its piece off what the earlier ones have left.
    pieces = scipy.special.betaincinv(0.5, (objectives - places) / 2, uniform)
    preference: Floats = np.r_[pieces, 1] * np.r_[1, np.cumprod(1 - pieces)]
    return preference


def degree_for(objectives: int) -> int:
    """The control points grow with the degree, and each must be learnt from the same rounds."""
    if objectives == 2:
        return 3
    return 2 if math.comb(objectives + 1, 2) <= MOST_CONTROL_POINTS else 1


def bernstein(preference: Floats) -> Floats:
    """Return each control point's share B_j(r) in the model for a preference. They sum to 1."""
    objectives = len(preference)
    degree = degree_for(objectives)
    r = preference / preference.sum()
    basis = []
    for factors in itertools.combinations_with_replacement(range(objectives), degree):
        orders = len(set(itertools.permutations(factors)))
        basis.append(orders * r[list(factors)].prod())
    return np.array(basis)
