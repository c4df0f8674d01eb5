"""Measures of a Pareto front. Points are rows of losses, so lower is better.

`points` is anything that numpy reads as an array of shape (points, objectives). Negate a metric for
which higher is better. A wrong shape, or a number that is not finite, raises ValueError.

    >>> non_dominated([[1, 3], [2, 2], [3, 3]]).tolist()
    [True, True, False]
"""

import moocore
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedpareto.strategies.maths.minnorm import Floats, as_rows, min_norm

__all__ = [
    "dominates",
    "hypervolume",
    "ideal",
    "nadir",
    "non_dominated",
    "stationarity",
    "weakly_non_dominated",
]


def dominates(x: ArrayLike, y: ArrayLike) -> bool:
    """Return whether x is no worse than y in every objective, and better in one.

    Both are points, of shape (objectives,).
    """
    first, second = as_rows([np.asarray(x), np.asarray(y)], "x and y together")
    return bool((first <= second).all() and (first < second).any())


def non_dominated(points: ArrayLike) -> NDArray[np.bool_]:
    """Flag the points that no other point dominates. Equal points do not dominate each other.

    Takes points of shape (points, objectives), and returns booleans of shape (points,).
    """
    return np.asarray(moocore.is_nondominated(as_rows(points, "points"), keep_weakly=True))


def weakly_non_dominated(points: ArrayLike) -> NDArray[np.bool_]:
    """Flag the points that no other point beats in every objective at once.

    Takes points of shape (points, objectives), and returns booleans of shape (points,).
    """
    rows = as_rows(points, "points")
    return np.array([not (rows < row).all(1).any() for row in rows])


def ideal(points: ArrayLike) -> Floats:
    """Return each objective's best value.

    Takes points of shape (points, objectives), and returns a point of shape (objectives,).
    """
    best: Floats = as_rows(points, "points").min(0)
    return best


def nadir(points: ArrayLike) -> Floats:
    """Return each objective's worst value among the non-dominated points.

    Takes points of shape (points, objectives), and returns a point of shape (objectives,).
    """
    worst: Floats = as_rows(points, "points")[non_dominated(points)].max(0)
    return worst


def hypervolume(points: ArrayLike, reference: ArrayLike) -> float:
    """Return the volume that the points dominate, up to the reference point. More is better.

    Args:
        points: Of shape (points, objectives).
        reference: Of shape (objectives,). A point adds nothing unless it is below this in every
            objective. Compare two fronts only at one reference.
    """
    rows, [corner] = as_rows(points, "points"), as_rows([np.asarray(reference)], "[reference]")
    if len(corner) != rows.shape[1]:
        raise ValueError(f"reference needs {rows.shape[1]} values, one for each objective.")
    return float(moocore.hypervolume(rows, ref=corner))


def stationarity(gradients: ArrayLike) -> float:
    """Return min ‖Σ λ_s g_s‖² over the simplex: 0 at a Pareto-stationary point.

    `gradients` has the g_s, a row for each objective: its shape is (objectives, parameters).
    """
    return float(np.square(min_norm(gradients).direction).sum())
