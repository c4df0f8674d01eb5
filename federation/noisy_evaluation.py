"""A run's figures, from the one noisy release of the sites' test rows."""

import math
from collections.abc import Sequence

from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Doubt, Doubts
from fedpareto.core.sums import Sums
from fedpareto.objectives.kinds import has_labels
from fedpareto.objectives.noisy_scores import NoisyEstimate, estimate_from
from fedpareto.objectives.scores import curves
from fedpareto.privacy.protection import Protection

from .evaluation import Results
from .state import RunSetup

PROVEN, HINTED = 2.0, 1.0
"""By how many standard errors a model must lead a constant."""
USEFUL_LEAD = 0.15
"""A model is not given up while the scores allow it such a lead."""


def noisy_results(
    pooled: Sums, setup: RunSetup, protection: Protection, sites: Sequence[str]
) -> Results:
    """Give each metric with its 95% interval. On tables, also name the objectives in doubt."""
    results = Results({"noisy_releases": 1})  # also if the noise leaves no figure
    doubts: Doubts = {}
    data = protection.job.data
    has_test_rows = bool(data.test_fraction) or not data.is_table or protection.job.only_scores
    for name, vector in pooled.of_kind("scores").items():
        spec = setup.task.specs[name]
        if spec.unscaled:
            continue
        deviation = _deviation(name, setup, protection, sites)
        found = estimate_from(spec, vector.total, deviation) if has_test_rows else None
        if found:
            figures = {
                metric: {"pooled": value, "mean": value, "std": None, "worst": None}
                | {"low": low, "high": high}
                for metric, (value, low, high) in found.metrics.items()
            }
            results.summary.setdefault("global", {})[name] = {"test": figures}
        if not (data.is_table and has_labels(spec)):
            continue
        if found and found.score:
            drawn = {"split": "test", "noise": deviation, **curves(found.score, spec)}
            results.curves.setdefault("global", {})[name] = drawn
        doubt = _doubt_about(found, protection.job)
        if doubt:
            doubts[name] = doubt
    if doubts:
        results.summary["doubts"] = doubts
    return results


def unscored_results(setup: RunSetup, job: ClientJob) -> Results:
    """A front's points take the one release, so nothing speaks for any other model of it."""
    labels = [spec.name for spec in setup.task.objectives if has_labels(spec)]
    doubts = dict.fromkeys(labels if job.data.is_table else (), "unproven")
    return Results({"noisy_releases": 1} | ({"doubts": doubts} if doubts else {}))


def _doubt_about(found: NoisyEstimate | None, job: ClientJob) -> Doubt | None:
    if found is None or found.lead is None:
        return "unproven"
    if found.lead >= PROVEN:
        return None
    if found.lead >= HINTED or found.most_lead >= USEFUL_LEAD:
        return "unproven"
    # Only where all inputs are centred on their measured means is the bias a good constant.
    is_centred = job.model.is_additive and not any(map(job.data.range_of, job.data.features))
    return "replaced by a constant" if is_centred else "no better than a constant"


def _deviation(
    objective: str, setup: RunSetup, protection: Protection, sites: Sequence[str]
) -> float:
    """Each site's noise grows with the objectives that it releases. See `NoisyClient.scores`."""
    released = [
        setup.objectives if protection.shares_noise else setup.clients[site].labelled
        for site in sites
    ]
    squares = sum(len(own) for own in released if objective in own)
    models = protection.job.work.front_points or 1
    return protection.noise_at_one_site("scores") * math.sqrt(models * squares)
