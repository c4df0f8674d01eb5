"""The tables of an experiment file. docs/experiment-file.md says what each key means."""

import functools
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Protocol

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from fedpareto.core import registry
from fedpareto.core.spelling import normalized_name, spelt

from .values import (
    Cell,
    Code,
    Count,
    Device,
    Encoding,
    Fingerprint,
    Folds,
    Name,
    NotNegative,
    Positive,
    Range,
    Share,
    one_of,
)

BY_OBJECTIVE = "by objective"
"""Marks a key whose entries must name objectives."""

MAX_CLIENTS = 1_000_000
DEFAULT_CLIENTS, MNIST_WRITERS = 10, 539
DEFAULT_LAMBDA = 1.0
MOST_SUBGROUP_COLUMNS = 10
OWN_FOLDS = 5
EVERY_COLUMN = "*"
"""In a table of `data.missing`, the key of the marks that hold for every column."""
LOCAL_OPTIMIZERS = ("sgd", "adamw")


class Section(BaseModel):
    """One table of the file: frozen, and strict about its keys and their types."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class OpenSection(Section):
    """A table that also takes the keys which the registry's parts of some `kinds` declare."""

    kinds: ClassVar[tuple[str, ...]]

    @classmethod
    @functools.cache
    def widened(cls) -> Any:
        fields: Any = {key: (f.annotation, f) for key, f in registry.fields_of(*cls.kinds).items()}
        return pydantic.create_model(cls.__name__, __base__=cls, **fields)

    @classmethod
    def parse(cls, table: Any = None) -> Any:
        return cls.widened().model_validate({} if table is None else table)

    def __reduce__(self) -> tuple[Any, ...]:
        """The widened class is made at run time, so pickle cannot find it by name."""
        return type(self).__mro__[1].parse, (self.model_dump(exclude_unset=True),)  # type: ignore[attr-defined]


class Data(Section):
    source: Annotated[str, one_of(registry.SOURCES)] = "multi-digits"
    clients: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] | list[Name] | None = None
    assignment: (
        Literal["all", "identity", "per-client"]
        | Annotated[float, Field(gt=0, le=1)]
        | dict[Name, list[str]]
    ) = "all"
    min_count: Count = 1

    partition: Literal["iid", "classes", "dirichlet", "natural"] = "iid"
    sizes: Literal["equal", "lognormal"] = "equal"
    classes_per_client: Count = 2
    alpha: Positive = 0.5
    min_rows: Count = 1

    path: str | None = None
    files: dict[Name, str] = {}
    split_by: str | None = None
    features: list[str] = []
    categorical: list[str] = []
    group: str | None = None
    test_fraction: Share = 0.3
    validation_fraction: Share = 0.0
    folds: Folds = 0
    split: Literal["random", "stable"] = "stable"
    fold_punctuation: bool = True
    standardize: bool = True
    decimal: Literal[".", ","] | None = None
    missing: list[Cell] | dict[str, list[Cell]] = []
    encoding: Encoding | None = None
    sheet: str | None = None
    hidden_rows: Literal["take", "leave"] | None = None
    optional: list[str] = []
    known_in_advance: list[str] = []
    ranges: dict[str, Range] = {}
    categories: dict[str, Annotated[list[Cell], Field(min_length=1)]] = {}

    factory: Code = None
    collate: Code = None
    public_examples: Code = None

    samples: Count = 30
    dimensions: Count = 1
    sigma: Positive = 0.8
    tau: Positive = 0.1
    tau_corrupt: Positive = 0.5

    @property
    def is_table(self) -> bool:
        return self.source in ("table", "heart-disease")

    @property
    def is_own(self) -> bool:
        """Whether the rows are a site's own, and not those of a built-in public source."""
        return self.source in ("table", "python", "leaf", "celeba")

    @property
    def is_per_client(self) -> bool:
        """Whether the server takes each client for an objective."""
        return self.assignment == "per-client"

    @property
    def missing_by_column(self) -> dict[str, list[str]]:
        return self.missing if isinstance(self.missing, dict) else {EVERY_COLUMN: self.missing}

    def range_of(self, column: str) -> list[float] | None:
        return self._entry(self.ranges, column)

    def categories_of(self, column: str) -> list[str] | None:
        return spelt(self._entry(self.categories, column) or []) or None

    def _entry(self, declared: dict[str, list[Any]], column: str) -> list[Any] | None:
        """Letter case is ignored, unless the key is another feature's own name."""
        if column in declared:
            return declared[column]
        alike = (key for key in declared if normalized_name(key) == normalized_name(column))
        return next((declared[key] for key in alike if key not in self.features), None)

    def declares(self, column: str) -> bool:
        return bool(self.range_of(column) or self.categories_of(column))


class KindOfLabel(Protocol):
    """What the settings ask of a line in the table of labels. `LabelKind` explains each."""

    settings: tuple[str, ...]
    has_classes: bool
    most_classes: int | None
    effect_measure: str | None


class ObjectiveSettings(Section):
    kind: Annotated[str, one_of(registry.TABLES["label"])] | None = None
    column: str | None = None
    event: str | None = None
    start: str | None = None
    times: Annotated[list[Positive], Field(min_length=1, max_length=20)] | None = None
    clients: list[Name] | None = None
    threshold: Annotated[float, Field(gt=0, lt=1)] | Literal["balanced"] | None = None
    positive: Cell | None = None
    factory: Code = None

    @model_validator(mode="after")
    def _one_definition(self) -> "ObjectiveSettings":
        if (self.kind is None) == (self.factory is None):
            raise ValueError("it needs either a kind or a factory")
        taken = self.label_kind.settings if self.label_kind else ()
        if "event" in taken and not self.event:
            raise ValueError("it needs event, the column that tells an event from censoring")
        for key in ("threshold", "positive", "event", "start", "times"):
            if getattr(self, key) is not None and key not in taken:
                kinds = registry.TABLES["label"]
                takers = [name for name in kinds if key in registry.find("label", name).settings]
                raise ValueError(
                    f"it has {key}, which only a {' or '.join(takers)} objective takes"
                )
        return self

    @property
    def label_kind(self) -> KindOfLabel | None:
        """The kind of its label, unless it is the user's own objective."""
        kind: KindOfLabel | None = registry.find("label", self.kind) if self.kind else None
        return kind


class Model(Section):
    name: Literal["linear", "mlp", "tabular", "additive", "lenet", "cnn", "resnet18", "point"] = (
        "mlp"
    )
    hidden: list[Count] = [64]
    dropout: Share | None = None
    factory: Code = None
    frozen: Literal["sent", "local"] = "sent"

    @property
    def is_tabular(self) -> bool:
        return self.name == "tabular" and self.factory is None

    @property
    def is_additive(self) -> bool:
        return self.name == "additive" and self.factory is None

    @property
    def drops(self) -> float:
        """The share of the last hidden layer that a built-in model drops in training."""
        if self.factory is not None or self.name in ("linear", "additive", "point"):
            return 0.0
        return 0.5 * self.is_tabular if self.dropout is None else self.dropout


class Local(Section):
    steps: Annotated[int, Field(ge=1, le=10**6)] = 10
    lr: Positive = 0.1
    batch_size: Count = 64
    round_rows: Count | None = None
    weight_decay: NotNegative = 0.0
    optimizer: Annotated[Any, one_of(LOCAL_OPTIMIZERS, or_code=True)] = "sgd"
    momentum: Share = 0.0
    clip: Positive | None = None
    eval_batch_size: Count | None = None
    stack: bool = True


class Strategy(OpenSection):
    kinds = ("strategy", "rule", "aggregator", "update")
    name: Annotated[str, one_of(registry.TABLES["strategy"])] = "fsmgda"


class Personal(Section):
    kind: Literal["ditto", "offsets", "refit"] = "ditto"
    lambda_: NotNegative | Literal["auto"] = Field(DEFAULT_LAMBDA, alias="lambda")
    candidates: Annotated[list[NotNegative], Field(min_length=1)] = [0.0, 0.1, 1.0, 2.0]

    @property
    def is_trained(self) -> bool:
        """Whether the model takes steps in each round. The others are fitted once, at the end."""
        return self.kind not in ("offsets", "refit")


class Attack(OpenSection):
    kinds = ("attack",)
    kind: Annotated[Any, one_of(registry.TABLES["attack"], or_code=True)] = "labels"
    fraction: Share = 0.5


class Privacy(Section):
    trusted_server: bool = False
    secure_sum: bool = False
    min_sites: Annotated[int, Field(ge=2)] = 3
    absent: Annotated[int, Field(ge=0)] = 0
    colluders: Annotated[int, Field(ge=0)] | None = None
    peers: dict[Name, Fingerprint] = {}
    epsilon: Annotated[float, Field(ge=0.01, le=1e4)] | None = None
    delta: Annotated[float, Field(ge=1e-12, le=0.01)] = 1e-5
    rate: Annotated[float, Field(ge=1e-4, le=1)] = 0.05
    clip: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    rows: Count | dict[Name, Count] = {}
    noise_from_seed: bool = False
    public_start: bool = False


class Analysis(Section):
    by: str | None = None


class Shared(Section):
    """The settings that the server and its clients both have."""

    rounds: Annotated[int, Field(ge=0)] = 100
    seed: Annotated[int, Field(ge=0)] = 0
    evaluate_every: Count = 10
    device: Device = "auto"
    baselines: list[Literal["constant", "alone", "single"]] = []
    subgroups: Annotated[list[str], Field(max_length=MOST_SUBGROUP_COLUMNS)] = []

    data: Data = Data()
    objectives: dict[str, ObjectiveSettings] = Field(default_factory=dict)
    model: Model = Model()
    local: Local = Local()
    personal: Personal | None = None
    attack: Annotated[pydantic.SerializeAsAny[Attack], BeforeValidator(Attack.parse)] | None = None
    privacy: Privacy | None = None
    analysis: Analysis | None = None

    @property
    def noisy(self) -> bool:
        """Whether the run has differential privacy."""
        return self.privacy is not None and self.privacy.epsilon is not None

    @property
    def masked(self) -> bool:
        """Whether the run has secure sums."""
        return self.privacy is not None and self.privacy.secure_sum

    @property
    def shares_noise(self) -> bool:
        """Whether each site adds only its part of the noise."""
        return self.privacy is not None and self.privacy.colluders is not None

    @property
    def private(self) -> bool:
        return self.noisy or self.masked

    @property
    def only_scores(self) -> bool:
        """Whether the run scores the model of `start_from` on the sites' rows, and trains none."""
        return self.rounds == 0

    @property
    def fold_count(self) -> int:
        """How many models train beside the final one. They are numbered from 1."""
        if self.only_scores:
            return 0
        return len(self.client_names or ()) if self.data.folds == "sites" else self.data.folds

    def left_out_of(self, fold: int) -> str | None:
        """Name the site that a fold's model never sees, if the folds are sites."""
        if self.data.folds != "sites" or not fold:
            return None
        return sorted(self.client_names or ())[fold - 1]

    @property
    def cross_validated(self) -> Literal["test", "validation"] | None:
        """The split under which training rows are scored by models that have not seen them."""
        data = self.data
        if self.only_scores and data.is_table:
            return "test"
        if not data.folds or (data.test_fraction and data.validation_fraction):
            return None
        return "validation" if data.test_fraction else "test"

    @property
    def folds_at_a_site(self) -> int:
        """A site that is scored whole still needs folds, to test the models that it fits itself."""
        folds = self.data.folds
        if folds == "sites" or (self.only_scores and not folds):
            return OWN_FOLDS
        return folds

    @property
    def site_baselines(self) -> list[str]:
        """The baselines that each site works out by itself, at the end of a run."""
        return [name for name in self.baselines if name != "single"]

    @property
    def event_columns(self) -> dict[str, str]:
        """Map each objective with an event to the column that tells an event from censoring."""
        return {name: table.event for name, table in self.objectives.items() if table.event}

    @property
    def grouping_columns(self) -> list[str]:
        """The columns by which results are broken down."""
        by = self.analysis.by if self.analysis else None
        return [by] if by else self.subgroups

    @property
    def start_columns(self) -> dict[str, str]:
        """Map each column of last dates to that of the dates from which its time counts."""
        objectives = self.objectives.items()
        return {table.column or name: table.start for name, table in objectives if table.start}

    @property
    def client_names(self) -> list[str] | None:
        """The expected clients, or None where only the data or the clients can say."""
        data = self.data
        if isinstance(data.clients, list):
            return data.clients
        if data.source == "table":
            return list(data.files) or None
        if data.clients is None and data.source == "leaf":
            return None
        by_writer = data.source == "mnist" and data.partition == "natural"
        count = data.clients or (MNIST_WRITERS if by_writer else DEFAULT_CLIENTS)
        return [f"client-{index}" for index in range(count)]

    @property
    def client_count(self) -> int | None:
        if names := self.client_names:
            return len(names)
        return self.data.clients if isinstance(self.data.clients, int) else None

    @property
    def client_code(self) -> dict[str, Any]:
        """The user's code that clients run, by the key that names it."""
        code = {"model.factory": self.model.factory, "data.factory": self.data.factory}
        code["data.collate"] = self.data.collate
        code["data.public_examples"] = self.data.public_examples
        if self.local.optimizer not in list(LOCAL_OPTIMIZERS):
            code["local.optimizer"] = self.local.optimizer
        code |= {f"objectives.{name}": table.factory for name, table in self.objectives.items()}
        if self.attack and self.attack.kind not in list(registry.TABLES["attack"]):
            code["attack.kind"] = self.attack.kind
        return {key: reference for key, reference in code.items() if reference is not None}


class Settings(Shared):
    """Every key of the file. Those that are added here stay on the server."""

    clients_per_round: Count | None = None
    sampling: Literal["uniform", "size"] = "uniform"
    timeout: Annotated[float, Field(gt=0, le=30 * 86400)] = 600.0
    min_clients: Count | None = None
    give_up_after: NotNegative | None = None
    start_from: str | None = None
    stop_below: Positive | None = None
    keep: Literal["last", "best"] = "last"
    patience: Count | None = None
    may_vary: list[str] = []
    tensorboard: bool = False
    base_dir: str = "."
    strategy: Annotated[pydantic.SerializeAsAny[Strategy], BeforeValidator(Strategy.parse)] = Field(
        default_factory=Strategy.parse
    )

    @property
    def trusts_server(self) -> bool:
        """Whether a site that agrees to this experiment lets it run without ε."""
        return self.privacy is not None and self.privacy.trusted_server

    @property
    def needs_everyone(self) -> bool:
        """A consortium's model must be of all its tables, unless the file says that fewer do."""
        absent = self.privacy.absent if self.masked and self.privacy else 0
        return self.data.is_table and not (self.min_clients or self.clients_per_round or absent)

    def locate(self, path: str) -> Path:
        return Path(self.base_dir) / Path(path).expanduser()
