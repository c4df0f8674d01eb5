"""A round's local work: gradients, their sketches, or a change of the model."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from fedpareto.core.errors import NotAgreed, listing, printable
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.limits import check_finite, check_vector, require
from fedpareto.core.protocol.messages import BadMessage, NoisyUpdate, Train, Update
from fedpareto.core.schedules import decay
from fedpareto.core.sums import Sums, Weighted
from fedpareto.federation.participant import Participant
from fedpareto.federation.state import ClientInfo
from fedpareto.federation.terms import Terms
from fedpareto.privacy.answers import Disclosure, UnderMasks, UnderNoise
from fedpareto.privacy.dp.noise import SecretNoise
from fedpareto.privacy.protection import Protection
from fedpareto.training.answering import train
from fedpareto.training.failures import failing_here
from fedpareto.training.outgoing import tampered

from .base import MODEL_FIELDS, Answered, Quota, Sender, SummedQuery, Verdicts

SPARE_ROUNDS = 10


class TrainQuery(SummedQuery[Train], UnderMasks, UnderNoise):
    """With noise, one unit moves each step's sum by at most `privacy.clip`: see `dp/steps.py`."""

    request = Train
    phases = ("weigh", "train", "measure")
    servers_choices = (
        *MODEL_FIELDS,
        "broadcast",
        "participants",
        "exact_losses",  # losses over all rows tell less than those of a batch
        "task_specific",  # a mix of updates tells no more than they do
        "mix",
    )
    discloses = Disclosure(
        Update, "update", "a round's losses, and its gradients or change of the model"
    )
    discloses_noisy = Disclosure(
        NoisyUpdate,
        "noisy update",
        "a change of the model, or short sketches of gradients, with noise",
    )

    def is_planned_by(self, job: ClientJob, protection: Protection) -> bool:
        return job.work.returns != "sums"

    def phase_of(self, request: Train) -> str:
        return request.phase

    def verdicts(self, request: Train, terms: Terms) -> Verdicts:
        due = _due(request, terms.job)
        verdicts = {key: getattr(request, key) == value for key, value in due.items()}
        verdicts["lr"] = math.isclose(request.lr, due["lr"])
        verdicts["batch_size"] = request.batch_size <= (terms.job.local.round_rows or 0)
        verdicts["round"] = terms.has_round(request.round)
        verdicts["only"] = request.only is None or terms.has_singles
        is_apart = request.only is not None or request.measures
        if is_apart or terms.job.trains_folds_together:
            verdicts["fold"] = not request.fold
        if request.measures and not terms.protection.gives_exact_figures:
            verdicts["returns"] = False
        return verdicts

    def quota(self, request: Train, job: ClientJob) -> Quota:
        if request.only is not None:
            return Quota(f"{request.only} alone", due=True, spare=spare_rounds(job))
        if request.measures:
            return Quota("measurement", due=job.evaluates(request.round))
        kind = "weighing" if request.phase == "weigh" else "Train"
        return Quota(kind, due=True, spare=spare_rounds(job))

    def answer(self, request: Train, site: Participant) -> Update:
        return train(site.client(request), request)

    def answer_masked(self, request: Train, site: Participant) -> Update:
        """The buffers go as their change, so that a constant one comes out exact."""
        reply = site.keep_warnings(self.answer(request, site))
        return reply.model_copy(update={"buffers": reply.buffers - request.buffers})

    def answer_noisy(self, request: Train, site: Participant, noise: SecretNoise) -> NoisyUpdate:
        client = site.client(request)
        updates = site.noisy_client().train(request, noise)
        if request.personal and client.splits.objectives:  # it stays here, and so has no noise
            alone = {"returns": "nothing", "mix": None, "exact_losses": False}
            with failing_here("Training the personal model", noisy=True):
                site.keep_warnings(self.answer(request.model_copy(update=alone), site))
        return NoisyUpdate(updates=tampered(updates, request, client))

    def check(self, request: Train, reply: Update | NoisyUpdate, sender: Sender) -> None:
        objectives = sender.objectives if request.only is None else [request.only]
        rows = len(objectives) if request.by_objective else 1
        width = request.update_width(len(request.parameters), noisy=isinstance(reply, NoisyUpdate))
        if isinstance(reply, Update):
            check_losses(reply.losses, objectives)
            check_vector(reply.buffers, request.buffers.shape, request.buffers.dtype)
            check_finite([*reply.losses.values(), reply.chosen_lambda or 0])
        if request.returns == "nothing":
            require(not reply.updates.numel(), "updates")
        else:
            check_vector(reply.updates, (rows, width), request.parameters.dtype)

    def told_by(self, site: Participant, reply: Update | NoisyUpdate) -> ClientInfo:
        if isinstance(reply, NoisyUpdate):
            declared = site.noisy_client().joined()
            return ClientInfo(rows=declared.rows, labelled=declared.labelled, corrupt=False)
        assert site.joined is not None
        splits = site.joined.splits
        labelled = {objective: len(rows) for objective, rows in splits.by_objective.items()}
        return ClientInfo(rows=len(splits.train), labelled=labelled, corrupt=False)

    def sums(self, reply: Update | NoisyUpdate, answered: Answered) -> Sums:
        client = answered.client
        assert client is not None
        sums = Sums()
        vectors = reply.updates.numpy()
        if answered.job.shares_noise:
            sums["noisy sum",] = Weighted(vectors.ravel())
        elif answered.phase != "train" or answered.job.work.returns == "gradients":
            for (objective, rows), vector in zip(client.labelled.items(), vectors, strict=True):
                sums["update", objective] = Weighted(vector, rows)
        elif vectors.size:
            sums["update",] = Weighted(vectors[0], client.rows)
        if isinstance(reply, Update):
            for objective, loss in reply.losses.items():
                sums["loss", objective] = Weighted([loss], client.labelled[objective])
            if len(reply.buffers):
                sums["buffers",] = Weighted(reply.buffers.numpy(), client.rows)
        return sums

    def require_hidden(
        self, site: Participant, *, round: int, phase: str, sites: Sequence[str], complete: bool
    ) -> None:
        """One vector for all objectives would show the head of one that has too few holders."""
        one_vector = phase == "train" and site.job.work.returns in ("difference", "mixture")
        if one_vector and not complete:
            raise NotAgreed("An objective of this site has fewer holders than privacy.min_sites.")


def spare_rounds(job: ClientJob) -> int:
    """How many rounds a run may play again. A long run gets more."""
    return SPARE_ROUNDS + job.rounds // 10


def check_losses(objectives: Iterable[str], held: list[str]) -> None:
    if list(objectives) != held:
        text = f"it answers for {listing(objectives)}, and holds {listing(held)}"
        raise BadMessage(printable(text))


def _due(request: Train, job: ClientJob) -> dict[str, Any]:
    """Return the work that the job implies for the request's round and phase."""
    plan = job.work
    one_gradient = {"steps": 1, "lr": 0.0, "personal": False}
    is_single = request.only is not None
    if request.returns == "sketches" and plan.weighs(request.round) and not is_single:
        sketches = {"returns": "sketches", "full_batch": plan.full_batch, "sketch": plan.sketch}
        return one_gradient | sketches
    if request.measures and plan.true_stationarity and not is_single:
        return one_gradient | {"returns": "gradients", "full_batch": True, "sketch": 0}
    round = min(max(request.round, 1), job.rounds)
    factors = decay(plan.schedule, round, job.rounds, steps=1, exact=plan.full_batch)
    due = {
        "returns": plan.returns,
        "steps": plan.steps,
        "lr": job.local.lr * factors.local,
        "full_batch": plan.full_batch,
        "sketch": 0 if plan.returns == "mixture" else plan.sketch,
        "personal": bool(job.ditto_lambdas),
    }
    return due | {"returns": "gradients", "sketch": 0, "personal": False} if is_single else due
