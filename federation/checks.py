"""The one place where a client's reply is checked. The server trusts nothing about it.

The transport limits its size, and `messages.py` the types and ranges of its fields. Here it is
held against the request and the task. docs/deployment.md states the limits.
"""

import math
from collections.abc import Iterable

import torch

from fedpareto.core.errors import listing, printable
from fedpareto.core.names import valid_name
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.limits import check_finite, check_vector, require
from fedpareto.core.protocol.messages import BadMessage, Reply, Request
from fedpareto.core.task import (
    MOST_CATEGORIES,
    MOST_CATEGORIES_IN_ALL,
    ObjectiveSpec,
    Schema,
    is_shareable,
)
from fedpareto.data.tables.ramps import BINS
from fedpareto.objectives.losses import ROW_LOSSES
from fedpareto.objectives.noisy_scores import width_of
from fedpareto.objectives.score_checks import check_score, check_spec
from fedpareto.privacy.sums import is_label

from .state import RunSetup

MOST_INPUTS = 2**28


def check(name: str, request: Request, reply: Reply, setup: RunSetup | None) -> None:
    """Raise BadMessage unless the reply is a proper answer. An empty `name` is not yet known."""
    match request, reply, setup:
        case messages.Describe(), messages.Description(), _:
            _check_name(name, reply.name)
            _check_description(request, reply)
        case messages.Count(), messages.Counts(), _:
            sizes = {
                s: len(spec.classes) for s, spec in request.agreed.specs.items() if spec.classes
            }
            require(all(len(counts) == BINS for counts in reply.histograms.values()), "histograms")
            require(
                all(sizes.get(s) == len(counts) for s, counts in reply.classes.items()), "classes"
            )
        case messages.Join(), messages.Joined(), _:
            _check_name(name, reply.name)
            slots = range(len(request.task.layout.parameters.slots))
            require(set(reply.reach) == set(reply.labelled) <= set(request.assigned), "objectives")
            require(all(rows <= reply.rows for rows in reply.labelled.values()), "row counts")
            require(
                all(at in slots for reach in reply.reach.values() for at in reach), "parameters"
            )
        case messages.Train(), messages.Update(), RunSetup():
            _check_losses(reply.losses, list(setup.clients[name].labelled))
            _check_update(request, reply)
        case messages.Train(), messages.NoisyUpdate(), RunSetup():
            shape = _noisy_shape(request, len(setup.clients[name].labelled))
            check_vector(
                reply.updates,
                shape,
                reply.updates.dtype if not shape[0] else request.parameters.dtype,
            )
        case messages.Evaluate(), messages.NoisyScores(), RunSetup():
            for objective, counts in reply.sums.items():
                require(len(counts) == width_of(_held(setup, name, objective)), "scores")
                check_finite(counts)
        case _, messages.Ready(), _:
            _check_name(name, reply.card.name if reply.card else name)
            require(all(map(is_label, reply.card.blocks if reply.card else ())), "labels")
        case _, messages.Masked(), _:
            require(reply.words.dtype == torch.int64 and reply.words.dim() == 1, "masked numbers")
        case messages.Probe(), messages.Losses(), RunSetup():
            _check_losses(reply.losses, list(setup.clients[name].labelled))  # a trial may overflow
        case messages.Combine(), messages.Combination(), RunSetup():
            check_vector(
                reply.update, setup.initial.parameters.shape, setup.initial.parameters.dtype
            )
        case messages.SumResiduals(), messages.Residuals(), RunSetup():
            for objective, sums in reply.sums.items():
                spec = _held(setup, name, objective, built_in=True)
                lengths = set(map(len, (sums.means, sums.statistics, sums.curvatures)))
                require(lengths == {spec.outputs}, "sums")
        case messages.Evaluate(), messages.Evaluation(), RunSetup():
            closes = request.closing is not None
            require(
                closes or not (reply.gains or reply.scores.keys() & {"constant", "alone"}), "models"
            )
            for objective in reply.gains:
                _held(setup, name, objective, built_in=True)
            for by_objective in reply.scores.values():
                for objective, by_split in by_objective.items():
                    for score in by_split.values():
                        check_score(score, _held(setup, name, objective))
        case _:
            require(isinstance(reply, messages.Finished), "kind and the request")


def _noisy_shape(request: messages.Train, held: int) -> tuple[int, ...]:
    """A noisy sketch may end in a loss."""
    if request.by_objective:
        return held, request.sketch + request.exact_losses
    return (0,) if request.returns == "nothing" else (1, len(request.parameters))


def check_pooled(evaluation: messages.Evaluation, setup: RunSetup) -> None:
    """Raise BadMessage unless the scores that came out of a secure sum fit the task."""
    for by_objective in evaluation.scores.values():
        for objective, by_split in by_objective.items():
            require(objective in setup.task.specs, "objectives")
            for score in by_split.values():
                check_score(score, setup.task.specs[objective], partly=True)


def _check_name(expected: str, claimed: str) -> None:
    try:
        valid_name(claimed)
    except ValueError as error:
        raise BadMessage(str(error)) from error
    if expected and claimed != expected:
        raise BadMessage(f"it speaks under the name {claimed}")


def _check_description(request: messages.Describe, reply: messages.Description) -> None:
    require(reply.known is not None or bool(request.settings["data"]["features"]), "description")
    for summary in reply.columns.values():
        _check_words(summary.categories, MOST_CATEGORIES, "categories of one column")
    if known := reply.known:
        _check_schema(known)


def _check_schema(schema: Schema) -> None:
    require(schema.features is None and len(schema.input_shape) <= 8, "inputs")
    require(0 < math.prod(schema.input_shape) <= MOST_INPUTS, "inputs")
    require(len(schema.specs) == len(schema.objectives), "objectives")
    _check_words(list(schema.specs), MOST_CATEGORIES, "objectives")
    for spec in schema.objectives:
        _check_words(spec.classes, MOST_CATEGORIES_IN_ALL, "classes")
        check_spec(spec)


def _check_words(words: list[str], most: int, what: str) -> None:
    if len(words) > most:
        raise BadMessage(f"it has {len(words):,} {what}, and the limit is {most:,}")
    if not all(map(is_shareable, words)):
        raise BadMessage(f"one of its {what} is empty, too long, or holds control characters")


def _held(setup: RunSetup, name: str, objective: str, *, built_in: bool = False) -> ObjectiveSpec:
    require(objective in setup.clients[name].labelled, "objectives")
    require(not built_in or setup.task.specs[objective].kind in ROW_LOSSES, "objectives")
    return setup.task.specs[objective]


def _check_losses(losses: Iterable[str], held: list[str]) -> None:
    if list(losses) != held:
        raise BadMessage(printable(f"it answers for {listing(losses)}, and holds {listing(held)}"))


def _check_update(request: messages.Train, reply: messages.Update) -> None:
    width = request.sketch or len(request.parameters)
    if request.returns == "nothing":
        require(not reply.updates.numel(), "updates")
    else:
        rows = len(reply.losses) if request.by_objective else 1
        check_vector(reply.updates, (rows, width), request.parameters.dtype)
    check_vector(reply.buffers, request.buffers.shape, request.buffers.dtype)
    check_finite([*reply.losses.values(), reply.chosen_lambda or 0])
