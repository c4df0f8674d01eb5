"""The one way out of a client. Every reply passes `release`, and every failure `explain`.

In a private run, `privacy/guard.py` stands behind this.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from fedpareto.core.errors import DataError, FedparetoError, NotAgreed, printable
from fedpareto.core.follow_up import coarsened
from fedpareto.core.protocol.messages import Evaluation, Reply, Request, Train, Update
from fedpareto.core.scores import Score
from fedpareto.core.seeds import generator

from .client import Client

log = logging.getLogger(__name__)


def release(reply: Reply, request: Request, client: Client | None) -> Reply:
    """Turn what a client has worked out into what it sends. It has no `client` until it joins."""
    for stage in (_attack, _sketch, _withhold):
        reply = stage(reply, request, client) if client else reply
    return reply


def explain(error: Exception, *, noisy: bool) -> str:
    """Return what the server is told of a failure. Details stay here if they might quote data."""
    if isinstance(error, NotAgreed if noisy else FedparetoError) and not isinstance(
        error, DataError
    ):
        return printable(str(error), 2000)
    return f"{type(error).__name__}; that client's log has the details"


@contextmanager
def failing_here(work: str, *, noisy: bool) -> Iterator[None]:
    """With noise, keep a failure of work on the rows from the server.

    The server chooses the model. It could choose one that fails only if a certain row is there.
    """
    try:
        yield
    except Exception as error:
        if not noisy:
            raise
        log.error("%s failed, and the server is not told: %s", work, error)


def tampered(updates: Tensor, request: Train, client: Client) -> Tensor:
    """A client that the experiment makes corrupt tampers with its updates."""
    if not (client.attack and updates.numel()):
        return updates
    rng = generator(client.site.job.seed, "attack", request.round, client.name)
    return client.attack.tamper(updates, request.participants, rng)


def _attack(reply: Reply, request: Request, client: Client) -> Reply:
    if not (client.attack and isinstance(reply, Update) and isinstance(request, Train)):
        return reply
    return reply.model_copy(update={"updates": tampered(reply.updates, request, client)})


def _sketch(reply: Reply, request: Request, client: Client) -> Reply:
    """In a sketched round, the updates stay here until the server asks for their combination."""
    if not (isinstance(request, Train) and request.sketch and isinstance(reply, Update)):
        return reply
    if request.returns == "gradients":
        client.state.stash(request.round, reply.updates)
    return reply.model_copy(update={"updates": client.site.sketcher(request)(reply.updates)})


def _withhold(reply: Reply, request: Request, client: Client) -> Reply:
    """Scores that cover fewer than `min_count` rows stay here."""
    if not isinstance(reply, Evaluation):
        return reply
    least = client.site.job.data.min_count
    kept = Evaluation(scores={}, gains={s: g for s, g in reply.gains.items() if g.rows >= least})
    for which, by_objective in reply.scores.items():
        for objective, by_split in by_objective.items():
            if enough := {s: _coarse(f, least) for s, f in by_split.items() if f.rows >= least}:
                kept.scores.setdefault(which, {})[objective] = enough
    return kept


def _coarse(score: Score, least: int) -> Score:
    """A row's risk beside its time would single it out, so no risk covers fewer than `least`."""
    if not score.follow_up:
        return score
    return score.model_copy(update={"follow_up": coarsened(score.follow_up, least)})
