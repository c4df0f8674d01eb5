"""An algorithm in the form of a Flower Strategy."""

import logging
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedpareto.core.errors import NoQuorum
from fedpareto.core.layout import ModelState
from fedpareto.core.settings.export import changed

from ..base import Algorithm
from ..state import ServerState
from .exchange import Exchange
from .federation import Federation

log = logging.getLogger(__name__)


class RoundStrategy(Algorithm, Strategy):
    """Takes an Experiment. Only the constructor and Flower's own methods are public.

    Arrays are the model's state_dict; an empty ArrayRecord starts from the experiment's seed.
    """

    _progress: ServerState | None = None
    _exchange: Exchange | None = None

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """Run Flower's own loop, and then hand every client the final model."""
        self.experiment, self._progress = changed(self.experiment, rounds=num_rounds), None
        result = super().start(grid, initial_arrays, num_rounds, *args, **kwargs)
        if self._progress is not None:
            self.close(self._progress)
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        tensors = {name: torch.from_numpy(array.numpy()) for name, array in arrays.items()}
        if self._progress is None:
            self.federation = Federation(self.experiment, grid, uuid.uuid4().hex, initial=tensors)
        setup = self.federation.setup
        state = setup.task.layout.flatten(tensors) if tensors else setup.initial
        before = self._progress or ServerState(0, state.parameters, state.buffers)
        self._progress = replace(
            before, round=server_round - 1, parameters=state.parameters, buffers=state.buffers
        )
        self._exchange = self.invite(self._progress)
        return self._exchange.messages()

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        assert self._progress is not None and self._exchange is not None
        try:
            self._progress, line = self.conclude(self._progress, self._exchange, replies)
        except NoQuorum as error:
            log.warning("Round %d does not count: %s", server_round, error)
            return None, None
        setup = self.federation.setup
        state = ModelState(self._progress.parameters, self._progress.buffers, setup.initial.frozen)
        return ArrayRecord(setup.task.layout.state_dict(state)), MetricRecord(
            dict(numbers_in(line))
        )

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        assert self._progress is not None
        due = self.evaluates(server_round)
        self._exchange = self.examine(self._progress) if due else None
        return self._exchange.messages() if self._exchange else []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if self._progress is None or self._exchange is None:
            return None
        results = self.assess(self._progress, self._exchange, replies)
        return MetricRecord(dict(numbers_in(results.summary)))

    def summary(self) -> None:
        logging.getLogger("flwr").info("\t└──> %r", self.experiment.strategy)


def numbers_in(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested figures to keys such as `global/left/test/accuracy/mean`."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from numbers_in(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            yield f"{prefix}{key}", value
