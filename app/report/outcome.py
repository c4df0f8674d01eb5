"""The figures of a summary that people look at first, and how they are written."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedpareto.privacy.words import in_words

from .gains import metric_name

MODELS = ("global", "personal")
_ON_TABLES = ("auc", "r2", "concordance", "brier", "accuracy")
"""On a rare label, accuracy flatters a model that flags nobody. Only binary ones have `brier`."""


@dataclass(frozen=True)
class Result:
    """One metric of one model on one objective."""

    model: str
    objective: str
    split: str
    metric: str
    figures: Mapping[str, Any]

    @property
    def measure(self) -> str:
        return f"{self.split} {metric_name(self.metric)}"

    def cells(self, columns: Iterable[str]) -> list[str]:
        return [number(self.figures.get(key)) for key in columns]


def figure_columns(shown: Sequence[Result]) -> dict[str, str]:
    """Title the figures that a table shows. Noisy results have an interval, and no spread."""
    if any("low" in result.figures for result in shown):
        return {"pooled": "pooled", "low": "95% from", "high": "to"}
    return {"pooled": "pooled", "mean": "client mean", "std": "std", "worst": "worst"}


def results(summary: Mapping[str, Any]) -> Iterator[Result]:
    for model in MODELS:
        for objective, by_split in summary.get(model, {}).items():
            for split, by_metric in by_split.items():
                for metric, figures in by_metric.items():
                    yield Result(model, objective, split, metric, figures)


def headlines(found: Iterable[Result], *, table: bool) -> list[Result]:
    """Pick each model's telling result for each objective: on test rows, and not the loss."""
    preferred = _ON_TABLES if table else ("accuracy",)

    def rank(result: Result) -> tuple[bool, ...]:
        others = (result.metric != metric for metric in preferred)
        return result.split != "test", *others, result.metric == "loss"

    chosen: dict[tuple[str, str], Result] = {}
    for result in found:
        key = (result.model, result.objective)
        chosen[key] = min(chosen.get(key, result), result, key=rank)
    return list(chosen.values())


def has_site_baselines(summary: Mapping[str, Any]) -> bool:
    return bool(summary.get("baselines", {}).keys() - {"single"})


def sentence(summary: Mapping[str, Any], top: Sequence[Result] = ()) -> str:
    """Say in one sentence how a run stands, with these results."""
    verb = summary.get("status", "is in progress")
    variant = f", in its {summary['variant']} variant," if "variant" in summary else ""
    name = "The additive model" if summary["strategy"] == "additive" else summary["strategy"]
    opening = f"{name}{variant} {verb} after {summary['rounds']:,} rounds"
    if summary["strategy"] == "scoring":
        opening = f"The run, which only scores a model, {'has ' * ('status' in summary)}{verb}"
    if summary.get("pareto_stationary"):
        opening += ", at a Pareto-stationary point"
    if kept := summary.get("kept_round"):
        opening += f", and kept the model of round {kept:,}, which had the least validation loss"
    elif (
        verb == "finished"
        and has_site_baselines(summary)
        and summary["strategy"] not in ("additive", "scoring")
    ):
        opening += ", and kept the last round's model"
    clauses = []
    for model in MODELS:
        chosen = [result for result in top if result.model == model]
        if chosen:
            subject = "the global model has" if model == "global" else "personal models have"
            clauses.append(f"{subject} {_describe(chosen)}")
    return opening + (f": {'; '.join(clauses)}." if clauses else ".")


def rule_notes(summary: Mapping[str, Any]) -> Iterator[str]:
    """Say which weighting rule ran, if the strategy has one."""
    rule = summary.get("rule")
    if rule is None:
        return
    how = ""
    if summary["normalize"]:
        how = ", on updates brought to one length (normalize)"
    elif rule == "min-norm":
        how = ", as in the papers (normalize = false)"
    yield f"The weighting rule is {rule}{how}."


def delta_m_notes(summary: Mapping[str, Any]) -> Iterator[str]:
    percent = summary.get("delta_m")
    if percent is not None:
        yield (
            f"Δm% is {percent:+.1f}: that is the mean change in loss against a model for each "
            "objective alone, and lower is better."
        )


def privacy_notes(summary: Mapping[str, Any]) -> Iterator[str]:
    if privacy := summary.get("privacy"):
        yield " ".join(in_words(privacy))
        noisy = "The scores here have noise, and their intervals allow for it. "
        yield noisy * bool(privacy["epsilon"] and summary["global"]) + (
            "Each site's exact scores, and whether it gains over training alone, are in its own "
            "report."
        )
        if privacy.get("simulated"):
            yield "`fedpareto report RUN/clients/NAME` writes that for a simulated site."


def _describe(chosen: list[Result]) -> str:
    by_metric: dict[str, list[Result]] = {}
    for result in chosen:
        by_metric.setdefault(result.measure, []).append(result)
    phrases = []
    for label, alike in by_metric.items():
        values = [result.figures["pooled"] for result in alike]
        if len(alike) > 3:
            span = f"from {number(min(values))} to {number(max(values))}"
            phrases.append(f"{label} {span} on {len(alike)} objectives")
        else:
            each = (
                f"{number(v)} on {result.objective}"
                for v, result in zip(values, alike, strict=True)
            )
            *first, last = each
            phrases.append(f"{label} {', '.join(first)}{' and ' * bool(first)}{last}")
    return ", and ".join(phrases)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if value == 0 or 0.001 <= abs(value) < 1000 else f"{value:.3g}"


def byte_size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
