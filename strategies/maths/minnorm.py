"""The point of least norm in the convex hull of the objectives' updates (Désidéri, 2012)."""

from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

CANCELLED = 1e-7
"""Updates cancel when their weighted sum is this small a share of their weighted lengths."""


@dataclass(frozen=True)
class MinNorm:
    """The objectives' weights, the step's direction, and whether no step lowers them all."""

    weights: Floats
    direction: Floats
    stationary: bool


def min_norm(updates: ArrayLike, *, normalize: bool = False, min_weight: float = 0.0) -> MinNorm:
    """Find the weights on the simplex that minimise ‖Σ λ_s Δ_s‖², exactly.

    Unless the updates cancel, the direction has a positive inner product with each of them. So if
    they are gradients, a small step against it lowers every objective.

    Args:
        updates: A matrix of shape (S, d), with the update Δ_s of one objective in each row. It may
            be an array, a tensor on the CPU, or nested lists.
        normalize: Bring every update to the median length first, and leave out zero updates.
        min_weight: A floor under every weight, from 0 to 1/S.

    Returns:
        An object with `weights` λ of shape (S,), which sum to 1; the `direction` Σ λ_s Δ_s of
        shape (d,); and `stationary`, which is true if the updates cancel. Both arrays are float64.

    Raises:
        ValueError: `updates` is no matrix of finite numbers, or `min_weight` is out of range.

    Example:
        >>> min_norm([[2, 0], [0, 2]]).direction.round(6).tolist()
        [1.0, 1.0]
    """
    rows = as_rows(updates, "updates")
    if not 0 <= min_weight * len(rows) <= 1:
        raise ValueError(f"min_weight must be between 0 and 1/{len(rows)}.")
    gram = rows @ rows.T
    scales = median_scales(gram) if normalize else np.ones(len(rows))
    gram *= np.outer(scales, scales)
    weights = np.zeros(len(rows))
    weights[scales > 0] = min_norm_weights(gram[np.ix_(scales > 0, scales > 0)], min_weight)
    return MinNorm(weights, (weights * scales) @ rows, cancels(gram, weights))


def min_norm_weights(gram: Floats, min_weight: float = 0.0) -> Floats:
    """Solve on the Gram matrix, by non-negative least squares on unit-length updates.

    Working at unit length keeps the answer exact when the norms span many decades.
    """
    if min_weight:
        # With λ = floor + (1 − S·floor) μ, this is the plain problem in μ on shifted points.
        shift = min_weight + (1 - len(gram) * min_weight) * np.eye(len(gram))
        shifted: Floats = shift @ min_norm_weights(shift @ gram @ shift)
        return shifted
    norms = np.sqrt(np.diag(gram).clip(0))
    if not norms.all():
        weights = (norms == 0).astype(float)
    else:
        scales = norms.min() / norms
        system = np.vstack([factor(gram / np.outer(norms, norms)), scales])
        weights = (
            scales
            * scipy.optimize.nnls(system, np.eye(len(system))[-1], maxiter=100 * len(system))[0]
        )
    normalised: Floats = weights / weights.sum()
    return normalised


def median_scales(gram: Floats) -> Floats:
    """Return the factors that bring updates to their median length; 0 for a zero update."""
    norms = np.sqrt(np.diag(gram))
    if not norms.any():
        return np.ones(len(norms))
    scales: Floats = np.median(norms[norms > 0]) / np.where(norms > 0, norms, np.inf)
    return scales


def factor(gram: Floats) -> Floats:
    """Return F with FᵀF = gram: the updates' coordinates in the space that they span."""
    values, vectors = np.linalg.eigh(gram)
    coordinates: Floats = (vectors * np.sqrt(values.clip(0))).T
    return coordinates


def squared_norm(gram: Floats, weights: Floats) -> float:
    return max(float(weights @ gram @ weights), 0.0)


def cancels(gram: Floats, weights: Floats) -> bool:
    return squared_norm(gram, weights) <= float(CANCELLED * weights @ np.sqrt(np.diag(gram))) ** 2


def as_rows(values: ArrayLike, what: str) -> Floats:
    rows = np.asarray(values, dtype=np.float64)
    if rows.ndim != 2 or not rows.size or not np.isfinite(rows).all():
        raise ValueError(f"{what} must be a matrix of finite numbers, with at least one row.")
    return rows
