"""Measures of a Pareto front. Points are rows of losses, so lower is better."""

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
    """Return whether x is no worse than y in every objective, and better in one."""
    first, second = as_rows([np.asarray(x), np.asarray(y)], "x and y together")
    return bool((first <= second).all() and (first < second).any())


def non_dominated(points: ArrayLike) -> NDArray[np.bool_]:
    """Flag the points that no other point dominates. Equal points do not dominate each other."""
    return np.asarray(moocore.is_nondominated(as_rows(points, "points"), keep_weakly=True))


def weakly_non_dominated(points: ArrayLike) -> NDArray[np.bool_]:
    """Flag the points that no other point beats in every objective at once."""
    rows = as_rows(points, "points")
    return np.array([not (rows < row).all(1).any() for row in rows])


def ideal(points: ArrayLike) -> Floats:
    """Return each objective's best value."""
    best: Floats = as_rows(points, "points").min(0)
    return best


def nadir(points: ArrayLike) -> Floats:
    """Return each objective's worst value among the non-dominated points."""
    worst: Floats = as_rows(points, "points")[non_dominated(points)].max(0)
    return worst


def hypervolume(points: ArrayLike, reference: ArrayLike) -> float:
    """Return the volume that the points dominate, up to the reference point."""
    rows, [corner] = as_rows(points, "points"), as_rows([np.asarray(reference)], "[reference]")
    if len(corner) != rows.shape[1]:
        raise ValueError(f"reference needs {rows.shape[1]} values, one for each objective.")
    return float(moocore.hypervolume(rows, ref=corner))


def stationarity(gradients: ArrayLike) -> float:
    """Return min ‖Σ λ_s g_s‖² over the simplex: 0 at a Pareto-stationary point."""
    return float(np.square(min_norm(gradients).direction).sum())
