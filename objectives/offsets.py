"""Site offsets: a shift of each head's output, shrunk toward 0 by how much the sites differ.

With g the slope of a site's summed log-likelihood in the shift, and h its curvature, the offset
is g / (h + 1/τ²). Over m sites, τ² = (Σ g²/h − m) / Σ h, and at least 0.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.protocol.scores import Prior, ResidualSums
from fedpareto.core.task import ObjectiveSpec

from .survival import OUTPUTS, level_derivatives, life_table, outputs_for

Floats = NDArray[np.float64]


def derivatives(
    spec: ObjectiveSpec, outputs: Floats, labels: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return each row's target and residual, and the summed curvature, by output."""
    if spec.kind == "survival":  # a site shifts the level alone
        (slopes, curvature), level = level_derivatives(outputs, labels), np.eye(OUTPUTS)[0]
        surviving = np.array([[1, *life_table(labels)]])
        return surviving, slopes[:, None] * level, (curvature * level).clip(1e-9)
    if spec.kind == "regression":
        return labels[:, None], labels[:, None] - outputs, np.array([float(len(labels))])
    if spec.kind == "binary":
        targets, chances = labels[:, None], np.exp(-np.logaddexp(0, -outputs))
    else:
        targets = (labels[:, None] == np.arange(spec.outputs)).astype(float)
        chances = np.exp(outputs - np.logaddexp.reduce(outputs, 1, keepdims=True))
    return targets, targets - chances, (chances * (1 - chances)).sum(0).clip(1e-9)


def residual_sums(spec: ObjectiveSpec, outputs: Floats, labels: Floats) -> ResidualSums:
    targets, residuals, h = derivatives(spec, outputs, labels)
    return ResidualSums(
        rows=len(labels),
        means=targets.mean(0).tolist(),
        statistics=(residuals.sum(0) ** 2 / h).tolist(),
        curvatures=h.tolist(),
        squares=float(np.square(residuals).sum()) * (spec.kind == "regression"),
    )


def prior_of(spec: ObjectiveSpec, sites: Sequence[ResidualSums]) -> Prior:
    variance = 1.0
    if spec.kind == "regression":
        variance = max(
            sum(site.squares for site in sites) / sum(site.rows for site in sites), 1e-12
        )
    statistics = np.sum([site.statistics for site in sites], 0) / variance
    curvatures = np.sum([site.curvatures for site in sites], 0) / variance
    spreads = (statistics - len(sites)) / curvatures.clip(1e-9)
    return Prior(spreads=spreads.clip(0, 1e30).tolist(), variance=variance)


def closing_of(
    specs: Iterable[ObjectiveSpec], sites: Sequence[Mapping[str, ResidualSums]]
) -> tuple[dict[str, list[float]], dict[str, Prior]]:
    """Return, by objective, the constant baseline's outputs and the prior of the offsets."""
    constants, priors = {}, {}
    for spec in specs:
        if sums := [site[spec.name] for site in sites if spec.name in site]:
            means = np.average([own.means for own in sums], 0, [own.rows for own in sums])
            constants[spec.name] = constant_of(spec, means.tolist())
            priors[spec.name] = prior_of(spec, sums)
    return constants, priors


def offsets(spec: ObjectiveSpec, outputs: Floats, labels: Floats, prior: Prior) -> Floats:
    _, residuals, h = derivatives(spec, outputs, labels)
    spreads = np.array(prior.spreads)
    shifts: Floats = spreads * residuals.sum(0) / (spreads * h + prior.variance)
    return shifts


def constant_of(spec: ObjectiveSpec, means: Sequence[float]) -> list[float]:
    """Return the outputs of a model that always predicts this mean, or these shares."""
    if spec.kind == "regression":
        return list(means)
    if spec.kind == "survival":
        hazards = -np.diff(np.log(np.clip(means, 1e-6, 1)))
        return list(outputs_for(hazards.clip(1e-6)).tolist())
    shares = np.clip(means, 1e-6, 1 - 1e-6)
    logits: list[float] = np.log(
        shares / (1 - shares) if spec.kind == "binary" else shares
    ).tolist()
    return logits
