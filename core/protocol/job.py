"""What a client is told of an experiment."""

from collections.abc import Mapping
from typing import Any, Self

from ..errors import UserError, listing, printable
from ..settings import Experiment
from ..settings.export import as_tables, flatten, portable, remove
from ..settings.parts import strategy_of
from ..settings.sections import Attack, Personal, Shared

CAPABILITIES = ("own-attack",)
"""What this release's clients can do and the first release's cannot."""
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

    global_model: bool = True

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        strategy, tables = strategy_of(experiment), as_tables(experiment, only_given=False)
        if experiment.data.files:
            tables["data"].setdefault("clients", list(experiment.data.files))
        for key in _SERVERS_OWN:
            remove(tables, key)
        for objective in tables["objectives"].values():
            objective.pop("clients", None)
        shared = {key: tables[key] for key in Shared.model_fields if key in tables}
        shared["personal"] = strategy.personal
        return cls(**shared, global_model=strategy.trains_global_model)

    @classmethod
    def decode(cls, settings: Mapping[str, Any]) -> Self:
        """Read a job as any release's server sends it. An unknown key is refused, never skipped."""
        if lacking := [need for need in settings.get(NEEDS, ()) if need not in CAPABILITIES]:
            raise UserError(
                f"This job needs {printable(listing(lacking))}. Upgrade fedpareto here."
            )
        return cls.of(as_experiment(settings))

    def encode(self) -> dict[str, Any]:
        """Write the job as experiment keys. Defaults stay out, so an older client can take it."""
        tables = portable(as_tables(self, only_given=False))
        del tables["global_model"]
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
        needed = {"own-attack": "attack.kind" in self.client_code}
        return [name for name in CAPABILITIES if needed[name]]

    @property
    def ditto_lambdas(self) -> tuple[float, ...]:
        """The values of Ditto's lambda to choose among; none without personal models."""
        if self.personal is None:
            return ()
        chosen = self.personal.lambda_
        return tuple(self.personal.candidates) if chosen == "auto" else (chosen,)


def as_experiment(settings: Mapping[str, Any]) -> Experiment:
    return Experiment(**{key: value for key, value in settings.items() if key != NEEDS})
