"""Strategies, rules, aggregators and attacks, as far as the settings are concerned."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

import tomli_w
from pydantic import AfterValidator, PrivateAttr

from fedpareto.core import registry
from fedpareto.core.errors import blamed_on
from fedpareto.core.imports import resolve
from fedpareto.core.protocol.work import WorkPlan

from .sections import Personal, Section, Settings


class Part(Section):
    """A line of the registry. Its fields are the keys that it reads from its table of the file.

    Files are validated with every part, so a part's module must import without torch.
    `ignores` lists the dotted keys that have no effect with this part. `with_epsilon` gives the
    values that some of its keys take under differential privacy, whatever the file says.
    """

    ignores: ClassVar[str] = ""
    with_epsilon: ClassVar[Mapping[str, Any]] = {}
    _experiment: Any = PrivateAttr()
    _label: str = PrivateAttr()

    @property
    def experiment(self) -> Settings:
        experiment: Settings = self._experiment
        return experiment

    @property
    def label(self) -> str:
        """How a message names this part, as in `rule linear`."""
        return self._label

    def set_by(self, key: str) -> str:
        """Name the setting from which one of this strategy's keys has its value."""
        is_imposed = self.experiment.noisy and key in self.with_epsilon
        return "privacy.epsilon" if is_imposed else f"strategy.{key}"

    def members(self) -> dict[str, "Part"]:
        """Return the parts that this one chooses, by their kind."""
        return {}

    def derived(self) -> dict[str, Any]:
        """Return the values in force, for the keys whose default follows from other settings."""
        return {}

    def conflicts(self, objectives: Sequence[str] | None) -> Iterator[str]:
        """Yield a sentence for each setting that cannot hold. The objectives may be unknown."""
        yield from ()


class StrategyPart(Part):
    """A strategy also decides which models the clients have."""

    trains_global_model: ClassVar[bool] = True

    @property
    def personal(self) -> Personal | None:
        return self.experiment.personal

    @property
    def keeps_client_state(self) -> bool:
        """Whether a client's reply depends on what it has kept from its earlier rounds."""
        return False

    @abstractmethod
    def plan(self) -> WorkPlan: ...

    @abstractmethod
    def reader_of_replies(self) -> Part | None:
        """Return the part, if any, that needs each client's own reply and not just their sum."""

    @abstractmethod
    def readers_of_exact_figures(self) -> Iterator[str]:
        """Name each part or key that goes by figures which a noisy release does not hold."""

    def with_members(self) -> list[Part]:
        return [self, *self.members().values()]


def _storable(options: dict[str, Any]) -> dict[str, Any]:
    try:
        tomli_w.dumps(options)
    except TypeError:
        raise ValueError("it should hold only numbers, text, lists and tables") from None
    return options


Options = Annotated[dict[str, Any], AfterValidator(_storable)]


class UsersFunction(Part):
    """A part that calls the user's function, which the `key` of [strategy] names."""

    key: ClassVar[str]
    options: Options = {}

    @cached_property
    def function(self) -> Any:
        reference = getattr(self.experiment.strategy, self.key)
        return resolve(f"strategy.{self.key}", reference, Path(self.experiment.base_dir))

    @cached_property
    def with_options(self) -> Callable[..., Any]:
        """Leave out the options that are only for the user's other function, if there are two."""
        table, folder = dict(self.experiment.strategy), Path(self.experiment.base_dir)
        keys = [key for key in registry.USERS_OWN if key in table and self.options]
        with blamed_on(f"strategy.{self.key}"):
            named = {
                key: set(
                    inspect.signature(resolve(f"strategy.{key}", table[key], folder)).parameters
                )
                for key in keys
                if table[key] not in list(registry.TABLES[key])
            }
        foreign = set().union(*named.values()) - named.get(self.key, set())
        return partial(self.function, **{k: v for k, v in self.options.items() if k not in foreign})


def part_of(experiment: Any, kind: str, choice: object, table: Section) -> Any:
    """Make the chosen part, from those keys of the table that it reads."""
    code = registry.TABLES[kind].get(choice) if isinstance(choice, str) else None
    made = registry.load(code or registry.USERS_OWN[kind])
    keys = (key for key in made.model_fields if f"strategy.{key}" not in made.ignores.split())
    values = {key: getattr(table, key) for key in keys}
    if experiment.noisy:
        values |= made.with_epsilon
    part = made(**values)
    part._experiment = experiment
    key = {"update": "strategy", "fitting": "model"}.get(kind, kind)  # whose name chooses it
    part._label = f"{key} {choice}" if code else f"your own {key}"
    return part


def strategy_of(experiment: Settings) -> StrategyPart:
    """A model that has its own way to train brings that, whatever [strategy] names."""
    kind, name = "strategy", experiment.strategy.name
    if experiment.model.is_additive:
        kind, name = "fitting", "analysis" if experiment.analysis else experiment.model.name
    part: StrategyPart = part_of(experiment, kind, name, experiment.strategy)
    return part
