"""The clients' scores, gathered into the figures of a summary."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fedpareto.core.protocol.messages import Evaluation, Split, Which
from fedpareto.core.scores import Score, metrics, summarise
from fedpareto.core.task import Task


@dataclass(frozen=True)
class Results:
    """Both are nested by model, objective, split and metric; `by_client` by name first."""

    summary: dict[str, Any]
    by_client: dict[str, Any]


def collect(task: Task, replies: Iterable[tuple[str, Evaluation]]) -> Results:
    scores: dict[tuple[Which, str, Split], list[Score]] = {}
    by_client: dict[str, Any] = {}
    for name, reply in replies:
        by_client[name] = {}
        for which, by_objective in reply.scores.items():
            for objective, by_split in by_objective.items():
                figures_by_split = by_client[name].setdefault(which, {})[objective] = {}
                for split, score in by_split.items():
                    scores.setdefault((which, objective, split), []).append(score)
                    figures_by_split[split] = metrics(score, task.specs[objective])
    order = list(task.specs)
    summary: dict[str, Any] = {}
    for which, objective, split in sorted(scores, key=lambda key: (key[0], order.index(key[1]))):
        figures = summarise(scores[which, objective, split], task.specs[objective])
        summary.setdefault(which, {}).setdefault(objective, {})[split] = figures
    return Results(summary, by_client)
