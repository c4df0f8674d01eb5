"""The tables of an experiment file. docs/experiment-file.md says what each key means."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ..imports import LIVE_OBJECT
from ..names import valid_name
from ..objective import Objective


def _reference(value: Any) -> Any:
    if isinstance(value, str):
        if value == LIVE_OBJECT or re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", value):
            return value
    elif value is None or callable(value) or isinstance(value, Objective):
        return value
    raise ValueError('it should be an import path, "module:name"')


def _rule(value: Any) -> Any:
    return value if isinstance(value, str) and value in RULES else _reference(value)


def _device(value: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", value):
        raise ValueError("it should be 'auto', 'cpu', 'cuda' or a card such as 'cuda:1'")
    return value


Code = Annotated[Any, BeforeValidator(_reference)]
Name = Annotated[str, AfterValidator(valid_name)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]

Sampling = Literal["uniform", "size"]
Device = Annotated[str, AfterValidator(_device)]

MAX_CLIENTS = 100_000
DEFAULT_LAMBDA = 1.0
RULES = (
    "min-norm",
    "linear",
    "chebyshev",
    "wc-mgda",
    "epsilon-constraint",
    "lexicographic",
    "global-criterion",
    "utility",
)
MULTI_GRADIENT = ("fmgda", "fsmgda", "mgda", "smgda")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Data(Section):
    source: Literal[
        "multi-digits",
        "digit-grid",
        "mnist",
        "multi-mnist",
        "fashion-mnist",
        "river-flow",
        "heart-disease",
        "celeba",
        "leaf",
        "table",
        "python",
        "fonseca-fleming",
        "point-estimation",
    ] = "multi-digits"
    clients: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] | list[Name] | None = None
    assignment: (
        Literal["all", "identity"] | Annotated[float, Field(gt=0, le=1)] | dict[Name, list[str]]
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
    standardize: bool = True
    decimal: Literal[".", ","] | None = None

    factory: Code = None

    samples: Count = 30
    dimensions: Count = 1
    sigma: Positive = 0.8
    tau: Positive = 0.1
    tau_corrupt: Positive = 0.5

    @property
    def is_table(self) -> bool:
        return self.source in ("table", "heart-disease")


class ObjectiveSettings(Section):
    kind: Literal["binary", "multiclass", "regression"] | None = None
    column: str | None = None
    clients: list[Name] | None = None
    factory: Code = None

    @model_validator(mode="after")
    def _one_definition(self) -> "ObjectiveSettings":
        if (self.kind is None) == (self.factory is None):
            raise ValueError("it needs either a kind or a factory")
        return self


class Model(Section):
    name: Literal["linear", "mlp", "lenet", "cnn", "resnet18", "point"] = "mlp"
    hidden: list[Count] = [64]
    factory: Code = None


class Local(Section):
    steps: Count = 10
    lr: Positive = 0.1
    batch_size: Count = 64
    weight_decay: NotNegative = 0.0
    stack: bool = True


class Strategy(Section):
    name: Literal[
        "fsmgda", "fmgda", "mgda", "smgda", "ditto", "fedavg", "local", "term", "qffl", "fedmgda+"
    ] = "fsmgda"
    lr: Positive | None = None
    schedule: Literal["constant", "inverse-sqrt", "cosine", "corollary"] = "constant"
    average: Literal["clients", "rows"] = "clients"
    aggregator: Literal[
        "mean", "median", "trimmed-mean", "clip", "krum", "multi-krum", "k-norm", "k-loss"
    ] = "mean"
    assumed_corrupt: Share | None = None

    rule: Annotated[Any, BeforeValidator(_rule)] = "min-norm"
    min_weight: Share = 0.0
    normalize: bool = False
    heads: Literal["weighted", "own"] = "weighted"
    sketch: Annotated[int, Field(ge=0)] = 0
    true_stationarity: bool = False

    preference: dict[str, NotNegative] = {}
    ideal: dict[str, float] = {}
    limits: dict[str, float] = {}
    order: list[str] = []
    tolerance: NotNegative = 0.01
    p: Annotated[float, Field(ge=1)] = 2.0
    utility: Code = None

    tilt: float = 1.0
    q: NotNegative = 1.0
    epsilon: Annotated[float, Field(ge=0, le=1)] = 0.1


class Personal(Section):
    lambda_: NotNegative | Literal["auto"] = Field(DEFAULT_LAMBDA, alias="lambda")
    candidates: Annotated[list[NotNegative], Field(min_length=1)] = [0.0, 0.1, 1.0, 2.0]


class Attack(Section):
    kind: Literal["labels", "noise", "replacement"] = "labels"
    fraction: Share = 0.5
