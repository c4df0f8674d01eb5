"""What a client is told of an experiment."""

from collections.abc import Mapping
from typing import Any, Self

from fedpareto.core import registry
from fedpareto.core.errors import NotAgreed, listing, printable
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import as_tables, flatten, portable, remove
from fedpareto.core.settings.parts import strategy_of
from fedpareto.core.settings.sections import Model, Shared

from .work import WorkPlan

_NOT_SENT = ("data.files", "data.path", "data.assignment", "privacy.trusted_server")
"""These are the server's own business, or each site's."""
_NO_GLOBAL_MODEL = {"strategy": {"name": "local"}}  # how the protocol spells it
_SCORED_MODEL = {"start_from": "the server's model"}


class ClientJob(Shared):
    """The settings that a client needs for a run. No other setting reaches it."""

    global_model: bool
    work: WorkPlan

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        strategy, tables = strategy_of(experiment), as_tables(experiment, only_given=False)
        if experiment.data.files:
            tables["data"].setdefault("clients", list(experiment.data.files))
        if experiment.model.drops == Model(name=experiment.model.name).drops:
            remove(tables, "model.dropout")
        if not experiment.private:
            remove(tables, "privacy")
        if experiment.noisy:  # what is withheld for being rare would tell that it is
            tables["data"]["min_count"] = 1
        for key in _NOT_SENT:
            remove(tables, key)
        for objective in tables["objectives"].values():
            objective.pop("clients", None)
        shared = {key: tables[key] for key in Shared.model_fields if key in tables}
        shared["personal"] = None if experiment.only_scores else strategy.personal
        work = strategy.plan().model_copy(update={"statistics": _statistics_of(experiment)})
        return cls(**shared, global_model=strategy.trains_global_model, work=work)

    @classmethod
    def decode(cls, settings: Mapping[str, Any], work: WorkPlan) -> Self:
        """Read what `encode` wrote. A key that is unknown or missing is refused."""
        job = cls.of(Experiment(**settings)).model_copy(update={"work": work})
        sent, due = flatten(settings), flatten(job.encode())
        if odd := sorted(key for key in sent.keys() | due.keys() if sent.get(key) != due.get(key)):
            raise NotAgreed(printable(f"The job is not written as it should be: {listing(odd)}."))
        return job

    def encode(self) -> dict[str, Any]:
        """Write the job as experiment keys, with every value, so that no default decides."""
        tables: dict[str, Any] = portable(as_tables(self, only_given=False))
        del tables["global_model"], tables["work"]
        for key in _NOT_SENT:
            remove(tables, key)
        if self.only_scores:
            tables |= _SCORED_MODEL
        return tables if self.global_model else tables | _NO_GLOBAL_MODEL

    @property
    def analyses_with_noise(self) -> bool:
        return self.analysis is not None and self.noisy

    def evaluates(self, round: int) -> bool:
        if self.analysis is not None:
            return False
        is_due = round % self.evaluate_every == 0 and not self.work.front_points
        return is_due or round == self.rounds

    @property
    def trains_folds_together(self) -> bool:
        """Whether one request asks for all models' work. It can if that work is the same."""
        is_alike = self.work.returns not in ("mixture", "sums") and self.work.update is None
        return self.fold_count > 0 and is_alike

    @property
    def recalibrates(self) -> bool:
        """Only a built-in model's heads can be scaled, and an own objective may depend on them."""
        own_objectives = any(table.factory for table in self.objectives.values())
        is_built_in = self.model.factory is None and not own_objectives
        return self.fold_count > 0 and self.global_model and is_built_in

    @property
    def fits_at_close(self) -> bool:
        """Whether a site works its personal model out from the final one: offsets, or a refit."""
        return self.personal is not None and not self.personal.is_trained

    @property
    def ditto_lambdas(self) -> tuple[float, ...]:
        """The values of Ditto's lambda to choose among; none without Ditto's models."""
        if self.personal is None or self.fits_at_close:
            return ()
        chosen = self.personal.lambda_
        return tuple(self.personal.candidates) if chosen == "auto" else (chosen,)


def _statistics_of(experiment: Experiment) -> dict[str, float]:
    """Map each statistic that the experiment calls for to its share of the privacy budget."""
    if experiment.only_scores:
        return {}
    statistics = {name: registry.load(code) for name, code in registry.TABLES["statistic"].items()}
    return {name: own.share for name, own in statistics.items() if own.is_planned(experiment)}
