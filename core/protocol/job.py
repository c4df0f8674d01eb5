"""What a client is told of an experiment."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from ..errors import UserError, listing, printable
from ..settings import Experiment
from ..settings.export import as_tables, flatten, portable, remove
from ..settings.parts import strategy_of
from ..settings.sections import Attack, Model, Personal, Shared
from .work import WorkPlan

CAPABILITIES: dict[str, Callable[["ClientJob"], object]] = {
    "own-attack": lambda job: "attack.kind" in job.client_code,
    "tabular": lambda job: job.model.is_tabular,
    "dropout": lambda job: job.model.drops,
    "round-rows": lambda job: job.local.round_rows,
    "stable-split": lambda job: job.data.split == "stable",
    "validation": lambda job: job.data.validation_fraction,
    "offsets": lambda job: job.personal and job.personal.kind == "offsets",
    "baselines": lambda job: job.baselines,
    "thresholds": lambda job: any(table.threshold for table in job.objectives.values()),
    "table-options": lambda job: (
        job.data.missing or job.data.encoding or job.data.sheet or job.data.optional
    ),
    "declared-columns": lambda job: job.data.ranges or job.data.categories,
    "survival": lambda job: job.event_columns,
    "collate": lambda job: job.data.collate,
    "local-optimizer": lambda job: (
        job.local.optimizer != "sgd" or job.local.momentum or job.local.clip
    ),
    "eval-batches": lambda job: job.local.eval_batch_size,
    "local-frozen": lambda job: job.model.frozen != "sent",
    "weights-first": lambda job: job.work.returns == "mixture",
    "secure-sum": lambda job: job.masked,
    "differential-privacy": lambda job: job.noisy,
}
"""What this release's clients can do and the first release's cannot, and which jobs need it."""
NEEDS = "needs_a_newer_release"
"""The key that lists a job's capabilities. The first release refuses it, as it does any new key."""

_SERVERS_OWN = ("data.files", "data.path", "data.assignment")
_ALWAYS_SENT = (
    "rounds",
    "data.min_count",
    "local.steps",
    "model.name",
)  # a source may change these
_NO_GLOBAL_MODEL = {"strategy": {"name": "local"}}  # how the protocol spells it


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
        for key in _SERVERS_OWN:
            remove(tables, key)
        for objective in tables["objectives"].values():
            objective.pop("clients", None)
        shared = {key: tables[key] for key in Shared.model_fields if key in tables}
        shared["personal"] = strategy.personal
        return cls(**shared, global_model=strategy.trains_global_model, work=strategy.plan())

    @classmethod
    def decode(cls, settings: Mapping[str, Any], work: WorkPlan | None = None) -> Self:
        """Read a job as any release's server sends it. An unknown key is refused, never skipped."""
        if lacking := [need for need in settings.get(NEEDS, ()) if need not in CAPABILITIES]:
            raise UserError(
                f"This job needs {printable(listing(lacking))}. Upgrade fedpareto here."
            )
        job = cls.of(as_experiment(settings))  # the first release sends its strategy, and no plan
        return job.model_copy(update={"work": work}) if work else job

    def encode(self) -> dict[str, Any]:
        """Write the job as experiment keys. Defaults stay out, so an older client can take it."""
        tables = portable(as_tables(self, only_given=False))
        del tables["global_model"], tables["work"]
        defaults = flatten(
            as_tables(Shared(personal=Personal.model_validate({}), attack=Attack.parse()), False)
        )
        for key, value in flatten(tables).items():
            if key in defaults and value == defaults[key] and key not in _ALWAYS_SENT:
                remove(tables, key)
        needs = {NEEDS: self.capabilities} if self.capabilities else {}
        return {**tables, **needs, **({} if self.global_model else _NO_GLOBAL_MODEL)}

    @property
    def capabilities(self) -> list[str]:
        """What a client must be able to do, beyond what the first release could."""
        return [name for name, needed in CAPABILITIES.items() if needed(self)]

    @property
    def offsets(self) -> bool:
        return self.personal is not None and self.personal.kind == "offsets"

    @property
    def ditto_lambdas(self) -> tuple[float, ...]:
        """The values of Ditto's lambda to choose among; none without Ditto's models."""
        if self.personal is None or self.offsets:
            return ()
        chosen = self.personal.lambda_
        return tuple(self.personal.candidates) if chosen == "auto" else (chosen,)


def as_experiment(settings: Mapping[str, Any]) -> Experiment:
    return Experiment(**{key: value for key, value in settings.items() if key != NEEDS})
