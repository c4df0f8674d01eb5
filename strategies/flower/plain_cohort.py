"""A cohort of nodes that run the user's own ClientApp, and speak Flower's ordinary records."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from flwr.app import Message, RecordDict

from fedpareto.core.errors import NoQuorum, UserError, printable
from fedpareto.core.layout import ModelState
from fedpareto.core.protocol.work import LocalWork
from fedpareto.federation.cohorts.accumulators import (
    Accumulator,
    for_buffers,
)
from fedpareto.federation.cohorts.base import MODEL, Aggregate, Cohort, Failure

from .plain_metrics import LOSS_KEYS, examples_in, loss_in
from .plain_model import PlainModel

NO_LOSS = Failure("malformed", f"its metrics have no {' or '.join(LOSS_KEYS)}")


@dataclass(frozen=True)
class ReplyKeys:
    """How replies are read. `loss_reader` names the rule or aggregator that needs their losses."""

    arrays_key: str
    examples_key: str
    loss_reader: str | None


class PlainCohort(Cohort):
    """The nodes that Flower's loop asked in one round, once for each objective or for the MODEL.

    A reply repeats its request's group id, which `groups` maps to what was asked. The strategy
    fills `asked` and `arrived`. After `aggregate`, `counted` has the usable replies.
    """

    def __init__(
        self, model: PlainModel, objectives: Sequence[str], round: int, reading: ReplyKeys
    ) -> None:
        self.model, self.setup = model, model.setup(objectives)
        self.groups = {f"{round}/{at}": key for at, key in enumerate(objectives or [MODEL])}
        self.asked: list[Message] = []
        self.arrived: Iterable[Message] = ()
        self.counted: dict[str, list[RecordDict]] = defaultdict(list)
        self.failures: dict[str, Failure] = {}
        self.outcome: Aggregate | None = None
        self._reading = reading
        self._answered: set[int] = set()

    def aggregate(self, work: LocalWork, accumulator: Accumulator) -> Aggregate:
        sent, reported = self.model.state, defaultdict(list)
        buffers = for_buffers(accumulator, MODEL)
        for key, trained, examples, loss in self._updates():
            weight = examples if accumulator.by_rows else 1.0
            change = trained.parameters - sent.parameters
            update = change.neg_() if work.returns == "gradients" else change
            accumulator.add([key], update[None], [weight], [loss])
            buffers.add([MODEL], (trained.buffers - sent.buffers)[None], [weight], [0])
            if math.isfinite(loss):
                reported[key].append((loss, weight))
        if not (keys := [key for key in accumulator.keys if key in self.counted]):
            if NO_LOSS in self.failures.values():
                raise UserError(
                    f"With {self._reading.loss_reader}, a train reply's metrics need the "
                    f"training loss, as {' or '.join(LOSS_KEYS)}."
                )
            raise NoQuorum("no node sent a usable update.")
        moved = buffers.result([MODEL])[0] if len(sent.buffers) else 0
        self.outcome = Aggregate(
            keys=keys,
            means=accumulator.result(keys),
            losses={key: _typical(reported[key], accumulator.robust) for key in keys},
            clients=[f"node {node}" for node in sorted(self._answered)],
            buffers=sent.buffers + moved,
            failures=self.failures,
            warnings=accumulator.warnings,
        )
        return self.outcome

    def _updates(self) -> Iterator[tuple[str, ModelState, float, float]]:
        """Yield each usable reply's key, model, examples and loss, and note why others are not."""
        for (node, group), reply in sorted(self._replies().items()):
            key = self.groups[group]
            found = self._read(reply)
            if isinstance(found, Failure):
                self.failures[f"node {node}" + f" for {key}" * (key != MODEL)] = found
            elif reply and found:
                self.counted[key].append(reply.content)
                self._answered.add(node)
                yield key, *found

    def _replies(self) -> dict[tuple[int, str], Message | None]:
        """The SuperLink answers for a dead node under its own id, so go by message id first."""
        asked = [(m.metadata, (m.metadata.dst_node_id, m.metadata.group_id)) for m in self.asked]
        by_id = {about.message_id: place for about, place in asked if about.message_id}
        replies: dict[tuple[int, str], Message | None] = {place: None for _, place in asked}
        for reply in self.arrived:
            about = reply.metadata
            place = by_id.get(about.reply_to_message_id, (about.src_node_id, about.group_id))
            replies[place] = reply
        return {place: reply for place, reply in replies.items() if place[1] in self.groups}

    def _read(self, reply: Message | None) -> tuple[ModelState, float, float] | Failure | None:
        """Return None for a node that does not hold what it was asked for."""
        if reply is None:
            return Failure("timeout", "it did not answer")
        if reply.has_error():
            return Failure("error", printable(reply.error.reason or "it failed"))
        reading, records = self._reading, reply.content.array_records
        try:
            if not (examples := examples_in(reply.content, reading.examples_key)):
                return None
            name = next(iter(records)) if len(records) == 1 else reading.arrays_key
            if name not in records:
                raise ValueError(f"it has no ArrayRecord {name}")
            trained = self.model.read(records[name])
        except ValueError as error:
            return Failure("malformed", str(error))
        if not (trained.parameters.isfinite().all() and trained.buffers.isfinite().all()):
            return Failure("not finite", "its arrays are not finite")
        if (loss := loss_in(reply.content)) is None:
            return NO_LOSS if reading.loss_reader else (trained, examples, math.nan)
        if reading.loss_reader and not math.isfinite(loss):
            return Failure("not finite", "its loss is not finite")
        return trained, examples, loss


def _typical(weighted: list[tuple[float, float]], robust: bool) -> float:
    if not weighted:
        return math.nan
    losses, weights = zip(*weighted, strict=True)
    return float(statistics.median(losses) if robust else np.average(losses, weights=weights))
