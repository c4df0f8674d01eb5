"""The rounds of a model that learns one objective alone, with the run's clients and rates."""

from dataclasses import dataclass, replace
from typing import Any

from fedpareto.core.protocol.messages import Evaluate, Evaluation
from fedpareto.core.seeds import generator

from .cohorts.base import Failure, short_of_quorum
from .cohorts.grid import GridCohort
from .cohorts.sampling import ClientSampler
from .evaluation import collect
from .rounds import Rounds
from .state import ServerState


@dataclass(frozen=True)
class SingleObjective:
    """The `holders` train their `objective`. Its `name` is another if clients are objectives."""

    rounds: Rounds
    name: str
    objective: str
    holders: frozenset[str]

    def play(self, state: ServerState) -> ServerState:
        """Play round `state.round`."""
        experiment = self.rounds.experiment
        names, absent = self._gather()
        if names and (experiment.clients_per_round or len(names)) < len(names):
            names = self._sample(names, state.round)
        quorum = max(len(names) // 2, 1)
        cohort = GridCohort(
            self.rounds.federation, state, names=names, absent=absent, quorum=quorum
        )
        cohort.require_present()
        played = self.rounds.algorithm.play_single(state, cohort, self.objective)
        assert cohort.outcome is not None
        loss = cohort.record().typical_loss
        played = replace(
            played,
            parameters=played.parameters.to(state.parameters.dtype),
            buffers=cohort.outcome.buffers,
            first_loss=loss if state.first_loss is None else state.first_loss,
        )
        self.rounds.require_sound(state, played, loss)
        return played

    def evaluate(self, state: ServerState) -> dict[str, Any]:
        """Return the model's figures under its name. Like the run's, they are honest clients'."""
        federation = self.rounds.federation
        names, failures = self._gather()
        requests = {
            name: Evaluate(**federation.about_model(state, name), only=self.objective)
            for name in names
            if not federation.setup.clients[name].corrupt
        }
        replies = list(federation.receive(federation.prepare(requests), Evaluation, failures))
        if federation.lacks_someone(failures) or (failures and not replies):
            raise short_of_quorum(f"the baseline for {self.name} lacks its scores.", failures)
        figures = collect(federation.setup.task, replies).summary.get("global", {})
        return {self.name: figures[self.objective]} if figures else {}

    def _gather(self) -> tuple[list[str], dict[str, Failure]]:
        federation = self.rounds.federation
        present, absent = federation.gather(federation.awaited)
        failures = {name: why for name, why in absent.items() if name in self.holders}
        return [name for name in present if name in self.holders], failures

    def _sample(self, names: list[str], round: int) -> list[str]:
        experiment, clients = self.rounds.experiment, self.rounds.federation.setup.clients
        sizes = [clients[name].rows for name in names] if experiment.sampling == "size" else None
        sampler = ClientSampler(names, [{self.objective: 1}] * len(names), sizes)
        rng = generator(experiment.seed, "sample", round)
        return sampler.draw(experiment.clients_per_round or len(names), rng)


def singles_of(rounds: Rounds) -> list[SingleObjective]:
    setup = rounds.federation.setup
    holders = {
        objective: [
            name for name, own in sorted(setup.clients.items()) if objective in own.labelled
        ]
        for objective in setup.objectives
    }
    if not rounds.experiment.data.is_per_client:
        return [SingleObjective(rounds, s, s, frozenset(names)) for s, names in holders.items()]
    [(objective, names)] = holders.items()
    honest = [name for name in names if not setup.clients[name].corrupt]
    return [SingleObjective(rounds, name, objective, frozenset([name])) for name in honest]
