"""The one place where a client's reply is checked. The server trusts nothing about it.

The transport limits its size, and `messages.py` the types and ranges of its fields. Here it is
held against the request and the task. docs/deployment.md states the limits.
"""

import math
import operator
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpareto.core.errors import listing, printable
from fedpareto.core.losses import ROW_LOSSES, SYNTHETIC
from fedpareto.core.names import valid_name
from fedpareto.core.privacy.blocks import is_label
from fedpareto.core.privacy.noisy_scores import width_of
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.messages import BadMessage, Reply, Request
from fedpareto.core.ramps import BINS
from fedpareto.core.scores import Score
from fedpareto.core.task import (
    MOST_CATEGORIES,
    MOST_CATEGORIES_IN_ALL,
    ObjectiveSpec,
    Schema,
    is_shareable,
)

from ..state import RunSetup

LARGEST = 1e100
"""Far beyond float32's range, a sum or a square of the number would not be finite."""
MOST_INPUTS = 2**28
_MEANS = {"binary": {"brier"}, "multiclass": set(), "regression": {"mae"}, "survival": set()}


class NotFinite(BadMessage):
    """A reply that would be sound but for its numbers, as when training has diverged."""

    def __init__(self) -> None:
        super().__init__("it holds numbers that are not finite")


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
            _require(all(len(counts) == BINS for counts in reply.histograms.values()), "histograms")
            _require(
                all(sizes.get(s) == len(counts) for s, counts in reply.classes.items()), "classes"
            )
        case messages.Join(), messages.Joined(), _:
            _check_name(name, reply.name)
            slots = range(len(request.task.layout.parameters.slots))
            _require(set(reply.reach) == set(reply.labelled) <= set(request.assigned), "objectives")
            _require(all(rows <= reply.rows for rows in reply.labelled.values()), "row counts")
            _require(
                all(at in slots for reach in reply.reach.values() for at in reach), "parameters"
            )
        case messages.Train(), messages.Update(), RunSetup():
            _check_losses(reply.losses, list(setup.clients[name].labelled))
            _check_update(request, reply)
        case messages.Train(), messages.NoisyUpdate(), RunSetup():
            shape = _noisy_shape(request, len(setup.clients[name].labelled))
            _check_vector(
                reply.updates,
                shape,
                reply.updates.dtype if not shape[0] else request.parameters.dtype,
            )
        case messages.Evaluate(), messages.NoisyScores(), RunSetup():
            for objective, counts in reply.sums.items():
                _require(len(counts) == width_of(_held(setup, name, objective)), "scores")
                _check_finite(counts)
        case _, messages.Ready(), _:
            _check_name(name, reply.card.name if reply.card else name)
            _require(all(map(is_label, reply.card.blocks if reply.card else ())), "labels")
        case _, messages.Masked(), _:
            _require(reply.words.dtype == torch.int64 and reply.words.dim() == 1, "masked numbers")
        case messages.Probe(), messages.Losses(), RunSetup():
            _check_losses(reply.losses, list(setup.clients[name].labelled))  # a trial may overflow
        case messages.Combine(), messages.Combination(), RunSetup():
            _check_vector(
                reply.update, setup.initial.parameters.shape, setup.initial.parameters.dtype
            )
        case messages.SumResiduals(), messages.Residuals(), RunSetup():
            for objective, sums in reply.sums.items():
                spec = _held(setup, name, objective, built_in=True)
                lengths = set(map(len, (sums.means, sums.statistics, sums.curvatures)))
                _require(lengths == {spec.outputs}, "sums")
        case messages.Evaluate(), messages.Evaluation(), RunSetup():
            closes = request.closing is not None
            _require(
                closes or not (reply.gains or reply.scores.keys() & {"constant", "alone"}), "models"
            )
            for objective in reply.gains:
                _held(setup, name, objective, built_in=True)
            for by_objective in reply.scores.values():
                for objective, by_split in by_objective.items():
                    for score in by_split.values():
                        _check_score(score, _held(setup, name, objective))
        case _:
            _require(isinstance(reply, messages.Finished), "kind and the request")


def _noisy_shape(request: messages.Train, held: int) -> tuple[int, ...]:
    """A noisy sketch may end in a loss."""
    if request.by_objective:
        return held, request.sketch + request.exact_losses
    return (0,) if request.returns == "nothing" else (1, len(request.parameters))


def check_pooled(evaluation: messages.Evaluation, setup: RunSetup) -> None:
    """Raise BadMessage unless the scores that came out of a secure sum fit the task."""
    for by_objective in evaluation.scores.values():
        for objective, by_split in by_objective.items():
            _require(objective in setup.task.specs, "objectives")
            for score in by_split.values():
                _check_score(score, setup.task.specs[objective], partly=True)


def _check_name(expected: str, claimed: str) -> None:
    try:
        valid_name(claimed)
    except ValueError as error:
        raise BadMessage(str(error)) from error
    if expected and claimed != expected:
        raise BadMessage(f"it speaks under the name {claimed}")


def _check_description(request: messages.Describe, reply: messages.Description) -> None:
    _require(reply.known is not None or bool(request.settings["data"]["features"]), "description")
    for summary in reply.columns.values():
        _check_words(summary.categories, MOST_CATEGORIES, "categories of one column")
    if known := reply.known:
        _check_schema(known)


def _check_schema(schema: Schema) -> None:
    _require(schema.features is None and len(schema.input_shape) <= 8, "inputs")
    _require(0 < math.prod(schema.input_shape) <= MOST_INPUTS, "inputs")
    _require(len(schema.specs) == len(schema.objectives), "objectives")
    _check_words(list(schema.specs), MOST_CATEGORIES, "objectives")
    for spec in schema.objectives:
        _check_words(spec.classes, MOST_CATEGORIES_IN_ALL, "classes")
        outputs = {"binary": (1, 2), "regression": (1, 0)}.get(
            spec.kind, (spec.outputs, spec.outputs)
        )
        _require(spec.kind in SYNTHETIC or (spec.outputs, len(spec.classes)) == outputs, "classes")
        _require(spec.kind != "custom" and spec.outputs > 0 and not spec.shares, "objectives")


def _check_words(words: list[str], most: int, what: str) -> None:
    if len(words) > most:
        raise BadMessage(f"it has {len(words):,} {what}, and the limit is {most:,}")
    if not all(map(is_shareable, words)):
        raise BadMessage(f"one of its {what} is empty, too long, or holds control characters")


def _held(setup: RunSetup, name: str, objective: str, *, built_in: bool = False) -> ObjectiveSpec:
    _require(objective in setup.clients[name].labelled, "objectives")
    _require(not built_in or setup.task.specs[objective].kind in ROW_LOSSES, "objectives")
    return setup.task.specs[objective]


def _check_losses(losses: Iterable[str], held: list[str]) -> None:
    if list(losses) != held:
        raise BadMessage(printable(f"it answers for {listing(losses)}, and holds {listing(held)}"))


def _check_update(request: messages.Train, reply: messages.Update) -> None:
    width = request.sketch or len(request.parameters)
    if request.returns == "nothing":
        _require(not reply.updates.numel(), "updates")
    else:
        rows = len(reply.losses) if request.by_objective else 1
        _check_vector(reply.updates, (rows, width), request.parameters.dtype)
    _check_vector(reply.buffers, request.buffers.shape, request.buffers.dtype)
    _check_finite([*reply.losses.values(), reply.chosen_lambda or 0])


def _check_vector(vector: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if vector.shape != shape or vector.dtype != dtype:
        raise BadMessage(
            f"it has a {vector.dtype} vector of shape {tuple(vector.shape)}, where {dtype} of "
            f"shape {tuple(shape)} is due"
        )
    if vector.numel():
        _check_finite(map(float, vector.aminmax()))  # one NaN spoils both


def finite_rows(updates: Tensor) -> NDArray[np.bool_]:
    """Flag the rows of many updates that would each pass the check.

    Float32 holds nothing finite that is too large, so there a finite sum clears a row.
    """
    finite: NDArray[np.bool_] = np.isfinite(updates.sum(1).numpy())
    if updates.dtype != torch.float32 or not finite.all():
        finite = updates.abs().amax(1).double().numpy() < LARGEST
    return finite


def _check_score(score: Score, spec: ObjectiveSpec, *, partly: bool = False) -> None:
    """A site counts all its rows or none. A sum over sites may so count them `partly`."""
    size, totals = len(spec.classes), score.totals
    counts_rows = bool(size) or spec.kind == "survival"
    _require(len(totals) == len(score.hits) == size, "class counts")
    _require(score.counted <= score.rows * counts_rows, "class counts")
    _require(partly or score.counted in (0, score.rows), "class counts")
    _require(score.merged[1] <= score.merged[0], "class counts")
    _require(spec.kind == "multiclass" or not score.merged[0], "class counts")
    _require(abs(score.ranking_lost) <= score.counted, "histograms")
    _require(
        all(hits <= rows for hits, rows in zip(score.hits, totals, strict=True)), "class counts"
    )
    _require([len(row) for row in score.confusion] in ([], [size] * size), "class counts")
    binned = [sum(score.negatives.values()), sum(score.positives.values())]
    _require(binned == (totals if spec.kind == "binary" else [0, 0]), "histograms")
    _require(spec.kind == "survival" or not score.follow_up, "histograms")
    pairs = score.close_pairs
    _require(len(pairs) == 4 * (spec.kind == "survival"), "pairs")
    _require(all(map(operator.le, pairs[::2], pairs[1::2])), "pairs")
    if spec.kind in SYNTHETIC:
        names = set(SYNTHETIC[spec.kind].metrics)
    elif spec.kind == "custom":
        names = set(spec.metrics or ())
    else:
        names = _MEANS[spec.kind]
    _require("loss" in score.means and score.means.keys() <= {"loss", *names}, "metrics")
    _check_finite([*score.means.values(), *(score.labels or ())])
    _require(spec.kind not in _MEANS or min(score.means.values()) >= 0, "metrics")
    _require(spec.kind != "binary" or score.means.get("brier", 0) <= 1, "metrics")


def _check_finite(values: Iterable[float]) -> None:
    if not all(abs(value) < LARGEST for value in values):
        raise NotFinite


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise BadMessage(f"its {what} do not fit the task")
