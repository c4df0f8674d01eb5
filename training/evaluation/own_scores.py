"""How each model of a finished run does on a site's own rows. These figures stay at the site."""

from typing import Any

from fedpareto.core.protocol.messages import Finish
from fedpareto.objectives.gains import HEADLINE, figures_of
from fedpareto.objectives.scores import metrics
from fedpareto.training.client import Client

from .evaluate import evaluate


def own_scores(client: Client, finish: Finish) -> dict[str, Any]:
    found = evaluate(client, finish, ["alone"] * client.site.job.data.is_table)
    specs = client.join.task.specs
    scores: dict[str, Any] = {}
    for which, by_objective in found.scores.items():
        for name, by_split in by_objective.items():
            figures = {s: {"rows": f.rows, **metrics(f, specs[name])} for s, f in by_split.items()}
            scores.setdefault(which, {})[name] = figures
    gains = {
        s: {"metric": HEADLINE[specs[s].kind], **figures_of(g)} for s, g in found.gains.items()
    }
    return {"round": finish.round, "scores": scores, "gains": gains}
