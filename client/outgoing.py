"""The one way out of a client. Every reply passes `release`.

In a private run, `privacy/guard.py` stands behind this.
"""

import numpy as np
from torch import Tensor

from fedpareto.core.averages import few_rows_show
from fedpareto.core.offsets import ResidualSums, residual_sums
from fedpareto.core.protocol.messages import Evaluation, Reply, Request, Residuals, Train, Update
from fedpareto.core.seeds import generator
from fedpareto.core.small_counts import coarsened, hides_counts
from fedpareto.data.rows import Rows

from .client import Client


def release(reply: Reply, request: Request, client: Client | None) -> Reply:
    """Turn what a client has worked out into what it sends. It has no `client` until it joins."""
    for stage in (_attack, _sketch, _withhold):
        reply = stage(reply, request, client) if client else reply
    return reply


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
    """Whatever covers fewer than `min_count` rows stays here."""
    least = client.site.job.data.min_count
    if least > 1 and isinstance(reply, Evaluation):
        return _safe_scores(reply, client, least)
    if least > 1 and isinstance(reply, Residuals):
        sums = {s: _safe_sums(s, sums, client, least) for s, sums in reply.sums.items()}
        return Residuals(sums={s: safe for s, safe in sums.items() if safe})
    return reply


def _safe_scores(reply: Evaluation, client: Client, least: int) -> Evaluation:
    """Where a count is withheld, a constant's loss or a gain in ranking would give it away."""
    kept, ranked = Evaluation(scores={}), set[str]()
    for which, by_objective in reply.scores.items():
        for objective, by_split in by_objective.items():
            for split, score in by_split.items():
                rows = client.splits.sides()[split]
                if score.rows < least or _few_rows_decide(objective, rows, client, least):
                    continue
                if which == "constant" and hides_counts(score, least):
                    continue
                coarse = coarsened(score, least)
                kept.scores.setdefault(which, {}).setdefault(objective, {})[split] = coarse
                if split == "test" and (coarse.counted or not score.counted):
                    ranked.add(objective)
    kept.gains.update({s: gain for s, gain in reply.gains.items() if s in ranked})
    return kept


def _few_rows_decide(objective: str, rows: Rows, client: Client, least: int) -> bool:
    if client.join.task.specs[objective].kind != "regression":
        return False
    return few_rows_show(rows.labels(objective)[rows.index], least)


def _safe_sums(name: str, sums: ResidualSums, client: Client, least: int) -> ResidualSums | None:
    """The labels' means leave out what only a few rows have."""
    spec, rows = client.join.task.specs[name], client.splits.by_objective[name]
    labels = rows.labels(name)[rows.index].astype(np.float64)
    if spec.kind == "regression":
        return None if few_rows_show(labels, least) else sums
    by_interval = np.sign(labels) * np.ceil(abs(labels))
    kinds = by_interval if spec.kind == "survival" else labels
    _, places, counts = np.unique(kinds, return_inverse=True, return_counts=True)
    labels = labels[counts[places] >= least]
    if not len(labels):
        return None
    means = residual_sums(spec, np.zeros((len(labels), spec.outputs)), labels).means
    return sums.model_copy(update={"means": means})
