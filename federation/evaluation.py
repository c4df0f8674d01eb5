"""The clients' scores, gathered into the figures of a summary."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fedpareto.core.protocol.messages import Evaluation, Split, Which
from fedpareto.core.protocol.scores import Gain, Score
from fedpareto.core.schema import ObjectiveSpec
from fedpareto.core.task import Task
from fedpareto.objectives.curves import balanced_bin, calibrated_bin, chance_at, decided_at
from fedpareto.objectives.gains import HEADLINE, figures_over_sites
from fedpareto.objectives.scores import curves, metrics, pool, summarise

BySplit = dict[Split, dict[str, Score]]
"""One model's scores on one objective, by split and then by client."""


@dataclass(frozen=True)
class Results:
    """One evaluation.

    `summary` is nested by model, objective, split and metric, and `by_client` by name first. For
    tables, `curves` is nested by model and objective, and covers the test rows if there are any.
    """

    summary: dict[str, Any] = field(default_factory=dict)
    by_client: dict[str, Any] = field(default_factory=dict)
    curves: dict[str, Any] = field(default_factory=dict)


def collect(
    task: Task,
    replies: Iterable[tuple[str, Evaluation]],
    recounted: Mapping[str, Evaluation] | None = None,
    cross_validated: Split | None = None,
) -> Results:
    """`recounted` has the clients' exact right answers at the thresholds that the replies give.

    The scores of the `cross_validated` split are of training rows, by models that never saw them.
    """
    results, scores = Results(), dict[tuple[Which, str], BySplit]()
    gains: dict[str, dict[str, Gain]] = {}
    for name, reply in replies:
        results.by_client[name] = {}
        for which, by_objective in reply.scores.items():
            for objective, by_split in by_objective.items():
                for split, score in by_split.items():
                    scores.setdefault((which, objective), {}).setdefault(split, {})[name] = score
        for objective, gain in reply.gains.items():
            gains.setdefault(objective, {})[name] = gain
    order = list(task.specs)
    for which, objective in sorted(scores, key=lambda key: (key[0], order.index(key[1]))):
        spec, own = task.specs[objective], scores[which, objective]
        place = _threshold_bin(own, cross_validated) if spec.balanced else None
        if place is not None:
            thresholds = results.summary.setdefault("thresholds", {}).setdefault(which, {})
            thresholds[objective] = float(chance_at(place))
            exact = {
                n: r.scores.get(which, {}).get(objective, {}) for n, r in (recounted or {}).items()
            }
            own = _decided(own, place, exact)
        _add(results, which, spec, own, table=task.features is not None)
    for objective in filter(gains.__contains__, order):
        figures = figures_over_sites(task.specs[objective], gains[objective])
        results.summary.setdefault("gains", {})[objective] = figures
    return results


def with_clients_as_objectives(results: Results) -> Results:
    """Give each client's figures as an objective's. The label's own move to `by_label`."""
    summary = dict(results.summary)
    models = [which for which in ("global", "personal") if which in summary]
    summary["by_label"] = {which: summary[which] for which in models}
    for which in models:
        summary[which] = {}
        for name, scores in results.by_client.items():
            for by_split in scores.get(which, {}).values():
                summary[which][name] = {
                    split: {metric: _of_one_client(value) for metric, value in by_metric.items()}
                    for split, by_metric in by_split.items()
                }
    return replace(results, summary=summary)


def by_label(figures: Mapping[str, Any]) -> dict[str, Any]:
    """Return a summary or a round's line with its results by label, also if clients have theirs."""
    return {**figures, **figures.get("by_label", {})}


def _of_one_client(value: float) -> dict[str, float]:
    return {"pooled": value, "mean": value, "std": 0.0, "worst": value}


def collect_pooled(task: Task, pooled: Evaluation) -> Results:
    """Where sites keep their own scores, the pooled figure stands for the mean over them too."""
    results = collect(task, [("", pooled)])
    for which in pooled.scores:
        for by_split in results.summary.get(which, {}).values():
            for figures in (f for by_metric in by_split.values() for f in by_metric.values()):
                figures |= {"std": None, "worst": None}
    return Results(results.summary, {}, results.curves)


def _threshold_bin(scores: BySplit, cross_validated: Split | None) -> int | None:
    """Go by rows that the model has not seen, if there are any beside the held-out test rows."""
    pooled = {split: pool(list(by_client.values())) for split, by_client in scores.items()}
    for split in (cross_validated, "validation"):
        if split in pooled and all(pooled[split].totals):
            return calibrated_bin(pooled[split])
    return balanced_bin(pooled["train"]) if "train" in pooled else None


def _decided(scores: BySplit, place: int, exact: Mapping[str, Mapping[Split, Score]]) -> BySplit:
    """Count the right answers at a threshold's bin, unless a client has the `exact` count."""

    def decided(name: str, split: Split, score: Score) -> Score:
        found = exact.get(name, {}).get(split)
        return found if found and found.totals == score.totals else decided_at(score, place)

    return {
        split: {name: decided(name, split, score) for name, score in by_client.items()}
        for split, by_client in scores.items()
    }


def _add(
    results: Results, which: Which, spec: ObjectiveSpec, scores: BySplit, *, table: bool
) -> None:
    trained = which in ("global", "personal")
    top = results.summary if trained else results.summary.setdefault("baselines", {})
    for split, by_client in scores.items():
        figures = summarise(list(by_client.values()), spec)
        top.setdefault(which, {}).setdefault(spec.name, {})[split] = figures
        for name, score in by_client.items():
            by_objective = results.by_client[name].setdefault(which, {})
            by_objective.setdefault(spec.name, {})[split] = metrics(score, spec)
    if table and spec.kind in HEADLINE:
        shown: Split = "test" if "test" in scores else next(iter(scores))
        pooled = curves(pool(list(scores[shown].values())), spec)
        results.curves.setdefault(which, {})[spec.name] = {"split": shown, **pooled}
