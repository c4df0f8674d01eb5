"""Site offsets: a shift of each head's output, shrunk toward 0 by how much the sites differ.

With g the slope of a site's summed log-likelihood in the shift, and h its curvature, the offset
is g / (h + 1/τ²). Over m sites, τ² = (Σ g²/h − m) / Σ h, and at least 0.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fedpareto.core.protocol.scores import Prior, ResidualSums
from fedpareto.core.schema import ObjectiveSpec

from .arrays import Floats
from .kinds import label_kind_of


def residual_sums(spec: ObjectiveSpec, outputs: Floats, labels: Floats) -> ResidualSums:
    kind = label_kind_of(spec)
    slopes, curvatures = kind.derivatives(outputs, labels)
    return ResidualSums(
        rows=len(labels),
        means=kind.label_means(labels),
        statistics=(slopes.sum(0) ** 2 / curvatures).tolist(),
        curvatures=curvatures.tolist(),
        squares=float(np.square(slopes).sum()) if kind.is_squared_error else 0.0,
    )


def prior_of(spec: ObjectiveSpec, sites: Sequence[ResidualSums]) -> Prior:
    variance = 1.0
    if label_kind_of(spec).is_squared_error:
        rows = sum(site.rows for site in sites)
        variance = max(sum(site.squares for site in sites) / rows, 1e-12)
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
            constants[spec.name] = label_kind_of(spec).constant_outputs(means.tolist())
            priors[spec.name] = prior_of(spec, sums)
    return constants, priors


def offsets(spec: ObjectiveSpec, outputs: Floats, labels: Floats, prior: Prior) -> Floats:
    slopes, curvatures = label_kind_of(spec).derivatives(outputs, labels)
    spreads = np.array(prior.spreads)
    shifts: Floats = spreads * slopes.sum(0) / (spreads * curvatures + prior.variance)
    return shifts
