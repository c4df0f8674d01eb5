"""A client's scores of all its models, on each side of its rows."""

from collections.abc import Sequence

from fedpareto.core.protocol import messages
from fedpareto.core.protocol.messages import AboutModel
from fedpareto.objectives.curves import bin_of, decided_at
from fedpareto.training.client import Client
from fedpareto.training.round_store import PersonalModel


def evaluate(
    client: Client, request: messages.Evaluate | messages.Finish, also: Sequence[str] = ()
) -> messages.Evaluation:
    """Score the models. A closing evaluation adds the job's baselines, and `also` others."""
    if isinstance(request, messages.Evaluate) and request.only is not None:
        return _evaluate_single(client, request, request.only)
    models: dict[messages.Which, AboutModel | PersonalModel] = {}
    if client.site.job.global_model:
        models["global"] = request
    if client.site.job.fits_at_close and request.closing:
        models["personal"] = client.closing_evaluator.personal_model(request, request.closing)
    elif client.splits.lambdas:
        models["personal"] = client.personal_model(request)
    found = messages.Evaluation(scores={})
    recount = isinstance(request, messages.Evaluate) and request.thresholds
    if (request.closing or also) and not recount:
        shared = models.get("personal", request)
        wanted = [*client.site.job.site_baselines, *also]
        found = client.closing_evaluator.baselines(
            shared, request.closing or messages.Closing(), wanted
        )
    for which, model in models.items():
        for split, rows in client.splits.sides().items():
            for name, scored in client.score(model, rows).items():
                found.scores.setdefault(which, {}).setdefault(name, {})[split] = scored
    for which, by_objective in found.scores.items():
        for name, by_split in by_objective.items():
            threshold = request.thresholds.get(which, {}).get(name)
            if threshold and client.join.task.specs[name].balanced:
                place = bin_of(threshold)
                by_split |= {split: decided_at(own, place) for split, own in by_split.items()}
    return found


def _evaluate_single(client: Client, model: AboutModel, objective: str) -> messages.Evaluation:
    client.require_held(objective)
    scored = {split: client.score(model, rows) for split, rows in client.splits.sides().items()}
    by_split = {split: own[objective] for split, own in scored.items() if objective in own}
    return messages.Evaluation(scores={"global": {objective: by_split}} if by_split else {})
