"""An analysis as rounds: each sums the labels' scores and information, for a Newton step."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from fedpareto.core.callback import Callback, Line, Verdict
from fedpareto.core.settings import Experiment
from fedpareto.federation.cohorts.base import Cohort, SumsRows
from fedpareto.federation.state import RunSetup, ServerState

from .additive.algorithm import AdditiveFit
from .base import Metrics

RESULTS = ("cohort", "survival", "effects", "without_figures", "references")


class Analysis(AdditiveFit):
    """It has the additive model's opening, which finds the scales under any protection."""

    reason = "An analysis fits its regressions on plain sums over all sites' rows."

    def round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        from .analysis_round import analysis_round

        assert isinstance(cohort, SumsRows)
        return analysis_round(state, cohort, cast(Experiment, self.experiment))

    def paced_by(self) -> str | None:
        return None

    def callbacks(self, setup: RunSetup) -> list[Callback]:
        return [AnalysisResults()]


class AnalysisResults(Callback):
    """Stops the run once every fit has settled, and puts the results into its summary."""

    def on_start(self, history: Sequence[Line]) -> Verdict:
        return self.on_round(history[-1]) if history else Verdict()

    def on_round(self, line: Line) -> Verdict:
        return Verdict(stop=bool(line.get("settled")))

    def on_end(self, history: Sequence[Line], summary: Mapping[str, Any]) -> Verdict:
        results: dict[str, Any] = {}
        for line in (*history[:1], *history[-1:]):
            results |= {key: line[key] for key in RESULTS if key in line}
        warnings = [
            f"{label} has no figures: {why}"
            for label, why in results.get("without_figures", {}).items()
        ]
        warnings += [
            f"Round {own['round']} is void: {own['void']}." for own in history if "void" in own
        ]
        warnings += history[0].get("cautions", []) if history else []
        return Verdict(warnings=warnings, summary={"strategy": "analysis", "analysis": results})
