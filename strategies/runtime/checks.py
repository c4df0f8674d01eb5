"""The server trusts no reply: names, shapes, types and finiteness are checked before any use."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from fedpareto.core.errors import listing, printable
from fedpareto.core.names import valid_name
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.encoding import BadMessage
from fedpareto.core.protocol.messages import Reply, Request
from fedpareto.core.ramps import BINS
from fedpareto.core.scores import Score
from fedpareto.core.task import ObjectiveSpec

from ..state import RunSetup


class NotFinite(BadMessage):
    """A reply that would be sound but for its numbers, as when training has diverged."""


def check(name: str, request: Request, reply: Reply, setup: RunSetup | None) -> None:
    """Raise BadMessage unless the reply is a proper answer. An empty `name` is not yet known."""
    if isinstance(reply, messages.Description | messages.Joined):
        _check_name(name, reply.name)
    if isinstance(reply, messages.Counts) and isinstance(request, messages.Count):
        sizes = {name: len(spec.classes) for name, spec in request.agreed.specs.items()}
        _require(all(len(counts) == BINS for counts in reply.histograms.values()), "histograms")
        _require(all(sizes.get(s) == len(counts) for s, counts in reply.classes.items()), "classes")
    if setup is None:
        return
    layout = setup.task.layout
    if isinstance(reply, messages.Joined) and isinstance(request, messages.Join):
        slots = range(len(layout.parameters.slots))
        _require(set(reply.reach) == set(reply.labelled) <= set(request.assigned), "objectives")
        _require(all(rows <= reply.rows for rows in reply.labelled.values()), "row counts")
        _require(all(at in slots for reach in reply.reach.values() for at in reach), "parameters")
    if isinstance(reply, messages.Update | messages.Losses):
        held = list(setup.clients[name].labelled)
        if list(reply.losses) != held:
            raise BadMessage(
                printable(f"it answers for {listing(reply.losses)}, and holds {listing(held)}")
            )
    if isinstance(reply, messages.Update) and isinstance(request, messages.Train):
        width = request.sketch or layout.parameters.size
        shapes = {"gradients": (len(reply.losses), width), "difference": (1, width)}
        if request.returns == "nothing":
            _require(not reply.updates.numel(), "updates")
        else:
            _check_vector(reply.updates, shapes[request.returns], layout.parameters.dtype)
        _check_vector(reply.buffers, (layout.buffers.size,), layout.buffers.dtype)
        _check_finite([*reply.losses.values(), reply.chosen_lambda or 0])
    if isinstance(reply, messages.Combination):
        _check_vector(reply.update, (layout.parameters.size,), layout.parameters.dtype)
    if isinstance(reply, messages.Residuals):
        _require(reply.sums.keys() <= setup.clients[name].labelled.keys(), "objectives")
        for objective, sums in reply.sums.items():
            lengths = set(map(len, (sums.means, sums.statistics, sums.curvatures)))
            _require(lengths == {setup.task.specs[objective].outputs}, "sums")
    if isinstance(reply, messages.Evaluation):
        _require(reply.gains.keys() <= setup.clients[name].labelled.keys(), "objectives")
        for by_objective in reply.scores.values():
            _require(by_objective.keys() <= setup.clients[name].labelled.keys(), "objectives")
            for objective, by_split in by_objective.items():
                for score in by_split.values():
                    _check_score(score, setup.task.specs[objective])


def _check_name(expected: str, claimed: str) -> None:
    try:
        valid_name(claimed)
    except ValueError as error:
        raise BadMessage(str(error)) from error
    if expected and claimed != expected:
        raise BadMessage(f"it speaks under the name {claimed}")


def _check_vector(vector: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if vector.shape != shape or vector.dtype != dtype:
        raise BadMessage(
            f"it has a {vector.dtype} vector of shape {tuple(vector.shape)}, where {dtype} of "
            f"shape {shape} is due"
        )
    if vector.numel():
        _check_finite([float(vector.sum())])  # one NaN or infinity spoils the sum


def _check_score(score: Score, spec: ObjectiveSpec) -> None:
    _require(len(score.totals) == len(score.hits) == len(spec.classes), "class counts")
    _require(all(h <= n for h, n in zip(score.hits, score.totals, strict=True)), "class counts")
    _require(not spec.classes or sum(score.totals) == score.rows, "class counts")
    _require("loss" in score.means and all(map(str.isprintable, score.means)), "metrics")
    _require(
        not score.confusion
        or list(map(len, score.confusion)) == [len(spec.classes)] * len(spec.classes),
        "class counts",
    )
    _check_finite([*score.means.values(), *(score.labels or ())])


def _check_finite(values: Iterable[float]) -> None:
    """Far beyond float32's range, a sum or a square of the number would not be finite."""
    if not all(math.isfinite(value) and abs(value) < 1e100 for value in values):
        raise NotFinite("it holds numbers that are not finite")


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise BadMessage(f"its {what} do not fit the task")
