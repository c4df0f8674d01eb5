"""A model's metrics on labelled rows, with seeded 95% bootstrap intervals.

Every metric follows from sums over rows, so a resample is one product of matrices. For AUC, the
terms are each row's rank against the other class (DeLong et al., 1988). Over UNITS people are dealt
at random into that many blocks, and the blocks are resampled.
"""

import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

import numpy as np
import torch

from fedpareto.core.seeds import generator
from fedpareto.core.task import ObjectiveSpec
from fedpareto.data.rows import Index
from fedpareto.objectives.gains import metric_samples
from fedpareto.objectives.losses import ROW_LOSSES
from fedpareto.objectives.offsets import Floats
from fedpareto.predicting.tables import logit

RESAMPLES, UNITS = 2000, 500
FEW_OF_A_CLASS = 10

Estimate = dict[str, float]
"""A metric's `value`, and the `low` and `high` ends of its interval."""


def estimates(
    spec: ObjectiveSpec, outputs: Floats, labels: Floats, people: Index
) -> dict[str, Estimate]:
    """Estimate each metric that these rows define. One person's rows are resampled together."""
    rng = generator("bootstrap")
    distinct, person = np.unique(people, return_inverse=True)
    units = min(len(distinct), UNITS)
    unit = rng.permutation(len(distinct))[person] % units
    draws = rng.integers(units, size=(RESAMPLES, units)) + units * np.arange(RESAMPLES)[:, None]
    resamples = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
    weights = np.vstack([np.ones(units), resamples])  # the first row is the sample itself
    sums: dict[str, Any] = {
        name: weights @ np.bincount(unit, term, units)
        for name, term in _terms(spec, outputs, labels).items()
    }
    if spec.classes:
        hits = labels == (
            outputs[:, 0] > logit(spec.threshold) if spec.kind == "binary" else outputs.argmax(1)
        )
        cells, shape = unit * len(spec.classes) + labels.astype(int), (units, len(spec.classes))
        for name, term in (("totals", None), ("hits", hits)):
            sums[name] = weights @ np.bincount(cells, term, math.prod(shape)).reshape(shape)
    with np.errstate(divide="ignore", invalid="ignore"):
        found = _metrics(spec, sums)
    intervals = {}
    for metric, values in found.items():
        if math.isfinite(value := float(values[0])):
            low, high = np.quantile(values[np.isfinite(values)], [0.025, 0.975]).tolist()
            ends = [low, value, high, *_wilson(value, _trials(metric, sums, low == high))]
            intervals[metric] = {"value": value, "low": min(ends), "high": max(ends)}
    return intervals


def _terms(spec: ObjectiveSpec, outputs: Floats, labels: Floats) -> dict[str, Floats]:
    losses = ROW_LOSSES[spec.kind](torch.from_numpy(outputs), torch.from_numpy(labels))
    terms = {"rows": np.ones(len(labels)), "loss": losses.numpy()}
    if spec.kind == "regression":
        centred = labels - labels.mean()
        terms |= {"error": abs(outputs[:, 0] - labels), "label": centred, "square": centred**2}
    if spec.kind == "survival":
        terms["events"] = (labels > 0).astype(float)
        if samples := metric_samples(spec, outputs, labels):
            terms["concordance"] = samples[0]
    if spec.kind == "binary":
        terms["brier"] = np.square(np.exp(-np.logaddexp(0, -outputs[:, 0])) - labels)
        for name, side, ranks in zip(
            ("above", "below"), (1, 0), metric_samples(spec, outputs, labels), strict=True
        ):
            terms[name] = np.zeros(len(labels))
            terms[name][labels == side] = ranks
    return terms


def _metrics(spec: ObjectiveSpec, sums: Mapping[str, Floats]) -> dict[str, Floats]:
    rows = sums["rows"]
    loss = sums["loss"] / rows
    if spec.kind == "regression":
        variance = sums["square"] / rows - (sums["label"] / rows) ** 2
        return {
            "r2": 1 - loss / np.where(variance > 1e-12, variance, np.nan),
            "rmse": np.sqrt(loss) * spec.scale,
            "mae": sums["error"] / rows * spec.scale,
            "loss": loss,
        }
    if spec.kind == "survival":
        ranked = {key: (sums[key] / rows).clip(0, 1) for key in sums.keys() & {"concordance"}}
        return ranked | {"loss": loss}
    totals, recalls, found = sums["totals"], sums["hits"] / sums["totals"], {}
    if spec.kind == "binary":
        above, below = sums["above"] / totals[:, 1], sums["below"] / totals[:, 0]
        found = {
            "auc": (above + below - below[0]).clip(0, 1),
            "sensitivity": recalls[:, 1],
            "specificity": recalls[:, 0],
            "brier": sums["brier"] / rows,
        }
    balanced = np.nansum(recalls, 1) / (totals > 0).sum(1)
    accuracy = sums["hits"].sum(1) / rows
    return found | {"accuracy": accuracy, "balanced_accuracy": balanced, "loss": loss}


def _trials(metric: str, sums: Mapping[str, Floats], unvaried: bool) -> float:
    """Return the rows behind a share, or 0 where the bootstrap alone will do."""
    if metric == "concordance":
        events = float(sums["events"][0])
        return events * (unvaried or events < FEW_OF_A_CLASS)
    if "totals" not in sums:
        return 0
    totals = sums["totals"][0]
    if metric in ("auc", "balanced_accuracy"):
        fewest = float(totals[totals > 0].min())
        return fewest * (unvaried or fewest < FEW_OF_A_CLASS)
    shares = {"accuracy": totals.sum(), "specificity": totals[0], "sensitivity": totals[-1]}
    return float(shares.get(metric, 0))


def _wilson(share: float, trials: float) -> list[float]:
    """Wilson's interval. Three of three right would resample to a certain 1."""
    if not trials:
        return []
    pull = NormalDist().inv_cdf(0.975) ** 2 / trials
    reach = math.sqrt(pull * (share * (1 - share) + pull / 4))
    return [min(max((share + pull / 2 + end) / (1 + pull), 0), 1) for end in (-reach, reach)]
