"""A run's outcome, worked out from its lines of metrics."""

from collections.abc import Iterable, Mapping
from typing import Any

from fedpareto.core.settings import Experiment

_LATEST = ("weights", "stationarity", "true_stationarity", "global", "personal")


def summarise(experiment: Experiment, history: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    summary: dict[str, Any] = {
        "strategy": experiment.strategy.name,
        "rounds": 0,
        "seconds": 0.0,
        "upload_bytes": 0,
        "weights": {},
        "global": {},
        "personal": {},
    }
    for line in history:
        summary["rounds"] = line["round"]
        summary["seconds"] += line["seconds"]
        summary["upload_bytes"] += line["upload_bytes"]
        summary["pareto_stationary"] = line.get("pareto_stationary", False)
        summary |= {key: line[key] for key in _LATEST if key in line}
        if "lambdas" in line:
            summary.setdefault("lambdas", {}).update(line["lambdas"])
    if experiment.strategy.rule == "epsilon-constraint":
        losses = final_losses(experiment, summary)
        summary["limits"] = {
            name: {"limit": limit, "loss": losses[name], "met": _within(losses[name], limit)}
            for name, limit in experiment.strategy.limits.items()
            if name in losses
        }
    return summary


def final_losses(experiment: Experiment, summary: Mapping[str, Any]) -> dict[str, float]:
    """Return the global model's training losses, averaged as the strategy averages them."""
    figure = "pooled" if experiment.averages_by_rows else "mean"
    scored = summary["global"].items()
    return {name: own["train"]["loss"][figure] for name, own in scored if "train" in own}


def _within(loss: float, limit: float) -> bool:
    """The limit is approached from both sides, so 1% over still counts as met."""
    return loss <= limit + max(0.01 * abs(limit), 1e-4)
