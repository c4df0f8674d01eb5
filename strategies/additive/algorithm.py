"""The additive model's rounds: full-batch steps on clipped gradients, and then calibration."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from fedpareto.core.protocol.work import LocalWork, gradient_rounds
from fedpareto.core.settings.parts import Part, part_of
from fedpareto.federation.cohorts.base import Cohort, SumsRows
from fedpareto.federation.state import RunSetup, ServerState
from fedpareto.strategies.base import Algorithm, Metrics


class AdditiveFit(Algorithm):
    """The model's labels share no parameter, so there is no trade-off for a rule to weigh."""

    ignores = (
        "stop_below strategy.name strategy.lr strategy.schedule strategy.optimizer "
        "strategy.weight_decay strategy.aggregator local.lr local.batch_size local.round_rows "
        "local.weight_decay local.optimizer local.momentum local.clip local.stack "
        "privacy.rate privacy.clip"
    )

    reason: ClassVar[str] = (
        "Model additive takes one step in each round, on a plain sum over all sites' rows, and is "
        "calibrated in its last rounds."
    )

    def round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        from .calibration import calibration_round
        from .descent import gradient_round

        assert isinstance(cohort, SumsRows)
        rounds = gradient_rounds(self.experiment.rounds)
        play = gradient_round if state.round <= rounds else calibration_round
        return play(state, cohort, rounds), {}

    def local_work(self, round: int, setup: RunSetup | None) -> LocalWork:
        return LocalWork(returns="sums", steps=1, lr=1.0, full_batch=True)

    def paced_by(self) -> str | None:
        return 'model.name = "additive"'

    def members(self) -> dict[str, Part]:
        return {}

    def derived(self) -> dict[str, object]:
        return {}

    def reader_of_replies(self) -> None:
        return None

    def conflicts(self, objectives: Sequence[str] | None) -> Iterator[str]:
        experiment = self.experiment
        strategy = dict(experiment.strategy)
        named = part_of(experiment, "strategy", experiment.strategy.name, experiment.strategy)
        unfit = {
            "local.steps above 1": experiment.local.steps > 1,
            "clients_per_round": experiment.clients_per_round,
            "strategy.aggregator": strategy["aggregator"] != "mean",
            "[attack]": experiment.attack and experiment.attack.fraction,
            'keep = "best" or patience': experiment.keep == "best" or experiment.patience,
            "an objective of your own": any(own.factory for own in experiment.objectives.values()),
        }
        for key in (key for key, used in unfit.items() if used):
            yield f"{self.reason} So it cannot have {key}."
        if named.personal and named.personal.is_trained:
            yield 'Model additive gets its personal models from personal.kind = "refit".'
