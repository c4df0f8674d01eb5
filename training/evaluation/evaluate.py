"""A client's scores of all its models, on each side of its rows."""

from collections.abc import Iterator, Sequence

from fedpareto.core.protocol import messages
from fedpareto.core.protocol.messages import AboutModel, Closing, Split, Thresholds, Which
from fedpareto.core.protocol.scores import Score
from fedpareto.core.schema import ObjectiveSpec
from fedpareto.objectives.curves import bin_of, decided_at
from fedpareto.objectives.gains import Paired, gain_of
from fedpareto.objectives.scores import pool
from fedpareto.training.client import Client

from .trials import Trial, final_trial, fold_trials, judging_trials

Placed = tuple[tuple[Which, str, Split], Score]


def evaluate(
    client: Client, request: messages.Evaluate | messages.Finish, also: Sequence[str] = ()
) -> messages.Evaluation:
    """Score the models. A closing evaluation adds the job's baselines, and `also` others."""
    if isinstance(request, messages.Evaluate) and request.only is not None:
        return _evaluate_single(client, request, request.only)
    job = client.site.job
    found = messages.Evaluation(scores={})
    scores: list[Placed] = []
    is_recount = isinstance(request, messages.Evaluate) and request.thresholds
    wanted = [*job.site_baselines, *also] if (request.closing or also) and not is_recount else []
    paired: dict[str, list[Paired]] = {}
    for trial in judging_trials(client, request) if wanted else ():
        scores += _baselines(trial, request.closing, wanted, paired)
    for name, folds in paired.items():
        gain = gain_of(client.join.task.specs[name], folds)
        if gain:
            found.gains[name] = gain

    trials = [final_trial(client, request)]
    if job.cross_validated:
        trials += fold_trials(client, request, job.cross_validated)
    for trial in trials:
        scores += _models(trial, request.closing)

    by_place: dict[tuple[Which, str, Split], list[Score]] = {}
    for place, score in scores:
        by_place.setdefault(place, []).append(score)
    for (which, name, split), parts in by_place.items():
        spec = client.join.task.specs[name]
        whole = at_threshold(
            pool(parts) if parts[1:] else parts[0], spec, request.thresholds, which
        )
        found.scores.setdefault(which, {}).setdefault(name, {})[split] = whole
    return found


def at_threshold(score: Score, spec: ObjectiveSpec, thresholds: Thresholds, which: Which) -> Score:
    """Count the right answers anew, if a threshold was found for this model."""
    threshold = thresholds.get(which, {}).get(spec.name)
    return decided_at(score, bin_of(threshold)) if threshold and spec.balanced else score


def _models(trial: Trial, closing: Closing | None) -> Iterator[Placed]:
    for which, model in trial.models(closing).items():
        for split, rows in trial.sides.items():
            for name, score in trial.score(model, rows).items():
                yield (which, name, split), score


def _baselines(
    trial: Trial, closing: Closing | None, wanted: Sequence[str], paired: dict[str, list[Paired]]
) -> Iterator[Placed]:
    """Score the baselines. Add the test rows' outputs that the gain compares to `paired`."""
    evaluator = trial.client.closing_evaluator
    yield from evaluator.baselines(trial.sides, closing or Closing(), wanted)
    if "alone" in wanted:
        shared = trial.model_in_use(closing)
        for name, outputs in evaluator.paired(shared, trial.sides["test"]):
            if name not in trial.untrained:
                paired.setdefault(name, []).append(outputs)


def _evaluate_single(client: Client, model: AboutModel, objective: str) -> messages.Evaluation:
    client.require_held(objective)
    scored = {split: client.score(model, rows) for split, rows in client.splits.sides().items()}
    by_split = {split: own[objective] for split, own in scored.items() if objective in own}
    return messages.Evaluation(scores={"global": {objective: by_split}} if by_split else {})
