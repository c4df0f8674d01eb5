"""The algorithms in the form of Flower strategies."""

import logging
import uuid
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from flwr.app import DEFAULT_TTL, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedpareto.core.callback import numbers_in
from fedpareto.core.errors import NoQuorum, UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import changed, given
from fedpareto.federation.cohorts.drawn import DrawnCohort
from fedpareto.federation.exchange import Exchange
from fedpareto.federation.federation import Federation
from fedpareto.federation.protected_rounds import rounds_of
from fedpareto.federation.rounds import Rounds
from fedpareto.federation.state import ServerState
from fedpareto.federation.statistics import sum_statistics
from fedpareto.federation.sum_journal import SumJournal


class FlowerStrategy(Strategy):
    """Runs an Experiment in Flower's loop. Only the constructor and Flower's methods are public.

    Arrays are the model's state_dict; an empty ArrayRecord starts from the experiment's seed.
    Each step goes by the arrays that Flower passes, so a subclass may change them.
    """

    name: ClassVar[str]
    _rounds: Rounds
    _patience: float = DEFAULT_TTL
    """How long Flower's loop waits for replies."""
    _cohort: DrawnCohort
    _state: ServerState | None = None
    _evaluation: Exchange | None = None

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = changed(experiment, strategy={"name": self.name})
        if experiment.keep == "best" or experiment.patience:
            raise UserError(
                'Flower\'s loop plays every round and keeps the last. For keep = "best" and '
                "patience, use fedpareto.server.server_app."
            )
        if "single" in experiment.baselines or ClientJob.of(self.experiment).work.front_points:
            raise UserError(
                'Flower\'s loop returns one model. For the baseline "single" and for a whole '
                "front, use fedpareto.server.server_app."
            )

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """Run Flower's own loop, and then hand every client the final model."""
        if num_rounds < 1:
            raise UserError("Flower's loop needs a round. To only score, use server_app.")
        self.experiment, self._state = changed(self.experiment, rounds=num_rounds), None
        self._patience = timeout or DEFAULT_TTL
        result = super().start(grid, initial_arrays, num_rounds, timeout, *args, **kwargs)
        if self._state is not None:
            final = self._take(result.arrays or initial_arrays)
            closed = self._rounds.close(final, evaluate=False)
            self._rounds.finish(closed)
            if closed.state is not final:  # it was recalibrated
                result.arrays = ArrayRecord(self._rounds.federation.setup.state_dict(closed.state))
            if closed.results:
                figures = MetricRecord(dict(numbers_in(closed.results.summary)))
                result.evaluate_metrics_clientapp[num_rounds] = figures
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self._state is None:
            run = uuid.uuid4().hex
            federation = Federation(self.experiment, grid, run, initial=_tensors(arrays))
            journal = SumJournal()
            self._rounds = rounds_of(federation, journal)
            sum_statistics(federation, journal)
        self._state = replace(self._take(arrays), round=server_round - 1)
        self._cohort = cohort = self._rounds.configure_train(self._state)
        return cohort.messages(
            self._rounds.algorithm.local_work(server_round, cohort.setup), self._patience
        )

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        assert self._state is not None
        federation, self._cohort.arrived = self._rounds.federation, replies
        try:
            self._state, line = self._rounds.aggregate_train(self._state, self._cohort)
        except NoQuorum as error:
            federation.warnings.add(f"Round {server_round} does not count: {error}")
            return None, None
        arrays = ArrayRecord(federation.setup.state_dict(self._state))
        return arrays, MetricRecord(dict(numbers_in(line)))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._state, due = self._take(arrays), self._rounds.evaluates(server_round)
        self._evaluation = self._rounds.configure_evaluate(self._state) if due else None
        return self._evaluation.messages(self._patience) if self._evaluation else []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if self._state is None or self._evaluation is None:
            return None
        try:
            results = self._rounds.aggregate_evaluate(self._state, self._evaluation, replies)
        except NoQuorum as error:
            self._rounds.federation.warnings.add(f"Round {server_round} has no figures: {error}")
            return None
        return MetricRecord(dict(numbers_in(results.summary)))

    def summary(self) -> None:
        logging.getLogger("flwr").info("\t└──> %r", given(self.experiment.strategy))

    def _take(self, arrays: ArrayRecord) -> ServerState:
        setup = self._rounds.federation.setup
        model = setup.task.layout.flatten(_tensors(arrays)) if arrays else setup.initial
        state = self._state or setup.first_state()
        return replace(state, parameters=model.parameters, buffers=model.buffers)


def _tensors(arrays: ArrayRecord) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array.numpy()) for name, array in arrays.items()}
