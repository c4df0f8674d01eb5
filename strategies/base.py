"""What all strategies share: a round's frame, for our loop and for Flower's `start` alike."""

import logging
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

from flwr.app import Message

from fedpareto.core.errors import Diverged
from fedpareto.core.protocol.messages import Evaluate, Evaluation, Finish, Finished, Train, Update
from fedpareto.core.seeds import generator
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import changed

from .maths.sampling import sample
from .maths.schedules import rates
from .runtime.checks import NOT_FINITE
from .runtime.evaluation import Results, collect
from .runtime.exchange import Exchange
from .runtime.federation import Federation
from .state import ServerState, Step
from .tally import Tally

log = logging.getLogger(__name__)

EXPLOSION = 1e3


class Algorithm:
    """One algorithm's rounds. A subclass says what to ask for, and what to do with the replies."""

    name: ClassVar[str]
    federation: Federation

    def __init__(self, experiment: Experiment) -> None:
        same = experiment.strategy.name == self.name
        self.experiment = experiment if same else changed(experiment, strategy={"name": self.name})

    @abstractmethod
    def wishes(self) -> dict[str, Any]:
        """Return the fields of the Train request that are particular to this algorithm."""

    @abstractmethod
    def step(self, progress: ServerState, replies: Tally) -> Step:
        """Turn the replies into the next model."""

    def extras(self, progress: ServerState) -> dict[str, float]:
        """Return figures that the algorithm adds to an evaluation."""
        return {}

    def invite(self, progress: ServerState) -> Exchange:
        """Sample the clients of the round after `progress`, and prepare their requests."""
        experiment, federation, round = self.experiment, self.federation, progress.round + 1
        chosen = federation.gather(federation.quorum)
        if experiment.clients_per_round:
            clients = federation.setup.clients
            holdings = {name: clients[name].labelled for name in chosen}
            by_size = experiment.sampling == "size"
            sizes = {name: clients[name].rows for name in chosen} if by_size else None
            rng = generator(experiment.seed, "sample", round)
            chosen = sample(holdings, sizes, experiment.clients_per_round, rng)
        common = {
            "round": round,
            "steps": experiment.local_steps,
            "lr": rates(experiment, round).local,
            "personal": bool(experiment.ditto_lambdas),
            "participants": len(chosen),
            **self.wishes(),
        }
        return federation.prepare(
            {name: Train(**progress.about_model(federation.run, name) | common) for name in chosen}
        )

    def conclude(
        self, progress: ServerState, exchange: Exchange, arrived: Iterable[Message] | None = None
    ) -> tuple[ServerState, dict[str, Any]]:
        """Play the round out. Return where the run then stands, and the round's line of metrics."""
        federation, round = self.federation, progress.round + 1
        before = federation.received_bytes
        replies = federation.receive(exchange, Update, arrived)
        tally = Tally(self.experiment, federation, replies, federation.quorum)
        step = self.step(progress, tally)
        parameters = step.parameters.to(progress.parameters.dtype)
        typical = tally.typical_loss()
        first = typical if progress.first_loss is None else progress.first_loss
        if not parameters.sum().isfinite():
            raise Diverged(f"the model of round {round} is not finite")
        if typical > first and self._has_exploded(progress, typical / max(first, 1)):
            raise Diverged(f"by round {round} the loss has grown from {first:.3g} to {typical:.3g}")
        clients = federation.setup.clients
        answered = {objective for own in tally.losses.values() for objective in own}
        line = {
            "clients": len(tally.losses),
            "upload_bytes": federation.received_bytes - before,
            "losses": tally.mean_losses(name for name in tally.losses if not clients[name].corrupt),
            **step.log,
            "missed": dict(federation.missed),
            "idle": [name for name in federation.setup.objectives if name not in answered],
        }
        if len(self.experiment.ditto_lambdas) > 1:
            line["lambdas"] = tally.lambdas
        accepted = {**progress.accepted, **dict.fromkeys(tally.losses, round)}
        buffers = tally.buffers(progress.buffers)
        return ServerState(round, parameters, buffers, accepted, step.rule_state, first), line

    def evaluates(self, round: int) -> bool:
        return round % self.experiment.evaluate_every == 0 or round == self.experiment.rounds

    def examine(self, progress: ServerState) -> Exchange:
        """Prepare the evaluation of the honest clients."""
        federation = self.federation
        present = federation.gather(federation.quorum)
        honest = [name for name in present if not federation.setup.clients[name].corrupt]
        return federation.prepare(
            {name: Evaluate(**progress.about_model(federation.run, name)) for name in honest}
        )

    def assess(
        self, progress: ServerState, exchange: Exchange, arrived: Iterable[Message] | None = None
    ) -> Results:
        federation = self.federation
        results = collect(federation.setup.task, federation.receive(exchange, Evaluation, arrived))
        if not results.summary and any(NOT_FINITE in why for why in federation.missed.values()):
            raise Diverged(f"the losses after round {progress.round} are not finite")
        return replace(results, summary=results.summary | self.extras(progress))

    def close(self, progress: ServerState) -> None:
        """Hand every client the final model."""
        federation = self.federation
        everyone = federation.gather(0) + federation.idle_clients()
        requests = {name: Finish(**progress.about_model(federation.run, name)) for name in everyone}
        list(federation.ask(requests, Finished))
        for name, why in federation.missed.items():
            log.warning("%s did not get the final model (%s); --resume offers it again.", name, why)

    def _has_exploded(self, progress: ServerState, loss_growth: float) -> bool:
        """Judge a model that is worse than the first. Under an attack, that is a result."""
        start, now = self.federation.setup.initial.parameters, progress.parameters
        if self.experiment.attack and self.experiment.attack.fraction:
            return False
        return max(loss_growth, float(now.abs().max() / start.abs().max().clamp(1))) > EXPLOSION
