"""The public strategies. Each serves fedpareto's clients, or else the user's own ClientApp."""

from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedpareto.core.errors import UserError, listing
from fedpareto.core.settings import Experiment

from .adapter import FlowerStrategy
from .plain import PlainStrategy


class EitherForm(FlowerStrategy, PlainStrategy):
    """One class for both forms, so that a subclass chooses its form when it calls `__init__`."""

    _form: type[Strategy] = FlowerStrategy

    def __init__(self, experiment: Experiment | None = None, **keywords: Any) -> None:
        if experiment is None:
            self._form = PlainStrategy
            PlainStrategy.__init__(self, **keywords)
        elif not isinstance(experiment, Experiment):
            raise UserError('Pass an Experiment, or only keywords, as in objectives=["a", "b"].')
        elif keywords:
            raise UserError(f"An Experiment holds every setting, so leave out {listing(keywords)}.")
        else:
            FlowerStrategy.__init__(self, experiment)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """Run Flower's own loop."""
        if self._form is PlainStrategy:
            self._begin(num_rounds, timeout)
        return self._form.start(self, grid, initial_arrays, num_rounds, timeout, *args, **kwargs)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._form.configure_train(self, server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return self._form.aggregate_train(self, server_round, replies)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._form.configure_evaluate(self, server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self._form.aggregate_evaluate(self, server_round, replies)

    def summary(self) -> None:
        self._form.summary(self)


class FMGDA(EitherForm):
    """Each client sums K full gradients per objective; the server finds one step for all.

    `FMGDA(experiment)` serves fedpareto's clients. `FMGDA(objectives=[...])` serves your own
    ClientApp, and also takes `normalize`, `rule`, `lr` and the keywords of Flower's FedAvg.
    """

    name = "fmgda"


class FSMGDA(FMGDA):
    """FMGDA on mini-batches. It takes the same arguments."""

    name = "fsmgda"


class Ditto(EitherForm):
    """FedAvg, while each client also trains a personal model, pulled toward the global one.

    `Ditto(experiment)` serves fedpareto's clients. `Ditto()` serves your own ClientApp, and also
    takes `lam`, `lr` and the keywords of Flower's FedAvg.
    """

    name = "ditto"
