"""What cross-validation adds: all folds' training in one exchange, and sums that recalibrate."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.limits import require
from fedpareto.core.protocol.messages import (
    FoldUpdates,
    SumUnseen,
    Train,
    TrainFolds,
    UnseenSums,
    Update,
)
from fedpareto.federation.participant import Participant
from fedpareto.federation.terms import Terms
from fedpareto.privacy.answers import Disclosure
from fedpareto.privacy.protection import Protection
from fedpareto.training.evaluation.unseen_sums import unseen_sums

from .base import MODEL_FIELDS, Query, Quota, Sender, Verdicts, fold_verdicts
from .train import TrainQuery, spare_rounds

RECALIBRATION_STEPS = 8
_ONE_MODEL = TrainQuery()


class TrainFoldsQuery(Query[TrainFolds]):
    request = TrainFolds
    servers_choices = tuple(key for key in TrainQuery.servers_choices if key != "broadcast")
    discloses = Disclosure(
        FoldUpdates,
        "update",
        "a round's losses, and its gradients or change of the model, also for each fold's model",
    )

    def is_planned_by(self, job: ClientJob, protection: Protection) -> bool:
        return job.trains_folds_together

    def verdicts(self, request: TrainFolds, terms: Terms) -> Verdicts:
        job = terms.job
        due = [fold for fold in range(job.fold_count + 1) if job.left_out_of(fold) != terms.name]
        lengths = map(len, (request.batch_sizes, request.participants))
        matrices = (vector.shape[:-1] for vector in (request.parameters, request.buffers))
        if request.folds != due or {*lengths} != {len(due)} or {*matrices} != {(len(due),)}:
            return dict.fromkeys(TrainFolds.model_fields, True) | {"folds": False}
        each = [_ONE_MODEL.verdicts(own, terms) for own in requests_in(request)]
        verdicts = {key: all(own[key] for own in each) for key in each[0]}
        verdicts["returns"] &= not request.measures
        verdicts["only"] = request.only is None
        verdicts["broadcast"] = request.broadcast is None
        return verdicts | {"folds": True, "batch_sizes": verdicts["batch_size"]}

    def quota(self, request: TrainFolds, job: ClientJob) -> Quota:
        return Quota("Train", due=True, spare=spare_rounds(job))

    def answer(self, request: TrainFolds, site: Participant) -> FoldUpdates:
        replies = [_ONE_MODEL.answer(own, site) for own in requests_in(request)]
        return FoldUpdates(
            losses=[reply.losses for reply in replies],
            updates=torch.cat([reply.updates for reply in replies]),
            buffers=torch.stack([reply.buffers for reply in replies]),
            chosen_lambdas=[reply.chosen_lambda for reply in replies],
            warnings=[text for reply in replies for text in reply.warnings][:100],
        )

    def check(self, request: TrainFolds, reply: FoldUpdates, sender: Sender) -> None:
        count = len(request.folds)
        require(len(reply.losses) == len(reply.chosen_lambdas) == count, "folds")
        require(reply.buffers.shape[:-1] == (count,) and reply.updates.dim() > 0, "folds")
        for asked, answered in zip(requests_in(request), replies_in(reply), strict=True):
            _ONE_MODEL.check(asked, answered, sender)


def together(requests: Sequence[Train]) -> TrainFolds:
    """Join one client's requests for the same work on several models."""
    common = {key: own for key, own in dict(requests[0]).items() if key in TrainFolds.model_fields}
    by_fold: dict[str, Any] = {
        "folds": [request.fold for request in requests],
        "batch_sizes": [request.batch_size for request in requests],
        "participants": [request.participants for request in requests],
        "parameters": torch.stack([request.parameters for request in requests]),
        "buffers": torch.stack([request.buffers for request in requests]),
    }
    return TrainFolds(**common | by_fold)


def requests_in(request: TrainFolds) -> Iterator[Train]:
    common = {key: own for key, own in dict(request).items() if key in Train.model_fields}
    for place, fold in enumerate(request.folds):
        own: dict[str, Any] = {
            "fold": fold,
            "batch_size": request.batch_sizes[place],
            "participants": request.participants[place],
            "parameters": request.parameters[place],
            "buffers": request.buffers[place],
        }
        yield Train(**common | own)


def replies_in(reply: FoldUpdates) -> Iterator[Update]:
    """The warnings go with the first, which is the final model's."""
    for place, updates in enumerate(reply.updates.tensor_split(len(reply.losses))):
        yield Update(
            losses=reply.losses[place],
            updates=updates,
            buffers=reply.buffers[place],
            chosen_lambda=reply.chosen_lambdas[place],
            warnings=[] if place else reply.warnings,
        )


class UnseenQuery(Query[SumUnseen]):
    request = SumUnseen
    servers_choices = (*MODEL_FIELDS, "recalibrations")
    discloses = Disclosure(
        UnseenSums,
        "recalibration",
        "how far off each fold's model is on the rows that it never saw",
    )

    def is_planned_by(self, job: ClientJob, protection: Protection) -> bool:
        return job.recalibrates

    def verdicts(self, request: SumUnseen, terms: Terms) -> Verdicts:
        return {"round": terms.has_round(request.round)} | fold_verdicts(request, terms)

    def quota(self, request: SumUnseen, job: ClientJob) -> Quota:
        steps = RECALIBRATION_STEPS
        return Quota("SumUnseen", due=request.round == job.rounds, each=steps, spare=5 * steps)

    def answer(self, request: SumUnseen, site: Participant) -> UnseenSums:
        return unseen_sums(site.client(request), request)

    def check(self, request: SumUnseen, reply: UnseenSums, sender: Sender) -> None:
        assert request.fold_parameters is not None
        require(len(reply.folds) == len(request.fold_parameters), "folds")
        for objective in (name for sums in reply.folds for name in sums):
            require(sender.held(objective).name in request.recalibrations, "objectives")


UNSEEN = UnseenQuery()
