"""How each model of a finished run does on a site's own rows. These figures stay at the site."""

from typing import Any

from fedpareto.core.protocol.messages import Evaluation, Finish
from fedpareto.data.tables.subgroups import own_cuts
from fedpareto.objectives.gains import HEADLINE, figures_of
from fedpareto.objectives.kinds import has_labels
from fedpareto.objectives.scores import curves, metrics
from fedpareto.training.client import Client

from .evaluate import evaluate
from .subgroups import subgroup_figures, subgroup_scores


def own_scores(client: Client, finish: Finish) -> dict[str, Any]:
    found = evaluate(client, finish, ["alone"] * client.site.job.data.is_table)
    specs = client.join.task.specs
    scores: dict[str, Any] = {}
    for which, by_objective in found.scores.items():
        for name, by_split in by_objective.items():
            figures = {s: {"rows": f.rows, **metrics(f, specs[name])} for s, f in by_split.items()}
            scores.setdefault(which, {})[name] = figures
    gains = {
        name: {"metric": HEADLINE[specs[name].kind], **figures_of(specs[name], gain)}
        for name, gain in found.gains.items()
    }
    return {
        "round": finish.round,
        "rows": len(client.splits.train),
        "scores": scores,
        "gains": gains,
        "curves": _test_curves(client, found),
        "subgroups": _own_subgroups(client, finish),
    }


def _test_curves(client: Client, found: Evaluation) -> dict[str, Any]:
    drawn: dict[str, Any] = {}
    for which, by_objective in found.scores.items():
        for name, by_split in by_objective.items():
            spec = client.join.task.specs[name]
            if client.site.job.data.is_table and has_labels(spec) and "test" in by_split:
                drawn.setdefault(which, {})[name] = {
                    "split": "test",
                    **curves(by_split["test"], spec),
                }
    return drawn


def _own_subgroups(client: Client, finish: Finish) -> dict[str, Any]:
    """A column of numbers is divided at the site's own quartiles."""
    table = client.splits.subgroups
    if table is None:
        return {}
    cuts = {column: own_cuts(table, column) for column in table.words}
    return subgroup_figures(
        client.join.task, [subgroup_scores(client, finish, cuts, least=1)], cuts
    )
