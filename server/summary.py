"""A run's outcome, worked out from its lines of metrics."""

from collections.abc import Iterable, Mapping
from typing import Any

from fedpareto.core.errors import listing
from fedpareto.core.settings import Experiment
from fedpareto.strategies.base import algorithm_of

_LATEST = (
    *("weights", "stationarity", "true_stationarity"),
    *("global", "personal", "by_label", "thresholds", "doubts"),
)


def latest_figures(line: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a round's figures that describe its model."""
    return {key: line[key] for key in _LATEST if key in line}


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
    if experiment.only_scores:
        return summary | {"strategy": "scoring"}
    if experiment.model.is_additive:
        summary["strategy"] = "additive"
    algorithm = algorithm_of(experiment)
    summary |= algorithm.summary()
    if algorithm.plan().returns == "mixture":
        summary["variant"] = "weights-first"
    for line in history:
        summary["rounds"] = line["round"]
        summary["seconds"] += line["seconds"]
        summary["upload_bytes"] += line["upload_bytes"]
        summary["pareto_stationary"] = line.get("pareto_stationary", False)
        summary |= latest_figures(line)
        for name in line.get("missed", ()):
            absences = summary.setdefault("absences", {})
            absences[name] = absences.get(name, 0) + 1
        if "lambdas" in line:
            summary.setdefault("lambdas", {}).update(line["lambdas"])
    return summary


def absences_in_words(summary: Mapping[str, Any]) -> str:
    """Say who missed how many rounds, the longest absence first. Empty if nobody missed any."""
    absences = sorted(summary.get("absences", {}).items(), key=lambda pair: -pair[1])
    each = [f"{name} missed {count:,} of {summary['rounds']:,} rounds" for name, count in absences]
    return f"{listing(each, 5)}." if each else ""
