"""The inputs and the objectives of a run, and what a site tells so that they can be agreed."""

import math
import unicodedata
from functools import cached_property
from typing import Annotated

from pydantic import Field, FiniteFloat, model_validator

from . import registry
from .record import Record

Scale = Annotated[FiniteFloat, Field(gt=0)]
Size = Annotated[int, Field(ge=0, le=2**40)]

QUANTILE_COUNT = 48
"""So many values, each as likely as the next, stand for a column of the additive model."""
Quantiles = Annotated[list[FiniteFloat], Field(max_length=QUANTILE_COUNT)]

MOST_CATEGORIES, MOST_CATEGORIES_IN_ALL, LONGEST_CATEGORY = 1000, 10_000, 500
"""Of one column: at one site, at all sites together, and in characters."""


def is_shareable(category: str) -> bool:
    """A category must be short, and hold nothing that a terminal or UTF-8 would choke on."""
    odd = any(unicodedata.category(char) in ("Cc", "Cs") for char in category[:LONGEST_CATEGORY])
    return 0 < len(category) <= LONGEST_CATEGORY and not odd


class ObjectiveSpec(Record):
    """One objective. Its `kind` is a line of `objectives/registry.py`, and reads the other fields.

    A number is trained as (value - mean) / scale. Of two `classes`, the second is predicted above
    `threshold`, or if that is `balanced`, above one that each evaluation finds. `shares` are the
    pooled shares of the classes, or of censoring and events, where they were counted.
    `metrics` names those of the user's own
    objective. Times to an event are divided at `edges`, and predicted for some `times`.

    A private opening gives the noisy number of `rows` with the label, and the `quantiles` of an
    encoded number. If the noise hid the label's scale, it is `unscaled`, and has no shared model.
    A `rough` scale is as for a `Feature`.
    """

    name: str
    kind: str
    outputs: Size
    classes: list[str] = Field(default_factory=list)
    mean: FiniteFloat = 0.0
    scale: Scale = 1.0
    lower_is_better: list[str] = Field(default_factory=list)
    metrics: list[str] | None = None
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5
    balanced: bool = False
    shares: list[Annotated[float, Field(gt=0, le=1)]] = Field(default_factory=list)
    edges: list[FiniteFloat] = Field(default_factory=list)
    times: list[FiniteFloat] = Field(default_factory=list)
    rows: Size = 0
    quantiles: Quantiles = Field(default_factory=list)
    unscaled: bool = False
    rough: bool = False

    @model_validator(mode="after")
    def _fits_its_kind(self) -> "ObjectiveSpec":
        if self.kind not in registry.TABLES["objective"]:
            raise ValueError("there is no such kind of objective")
        registry.find("objective", self.kind)(self).validate()
        return self


class Feature(Record):
    """A table's input column: one input per category, or else (value - offset) / scale.

    A number that no site may summarise is not `used`, and its input is always 0. For the tabular
    model, that input is `cut` at ±4, and followed by a `flag` for a missing value and by a ramp
    between each two `knots`.

    The additive model also needs the `quantiles` of a number's input. Without any, its scale is
    unknown. Its `shares` are those of the categories, or of the missing values and the zeros.
    A scale is `rough` if the noise may have hidden a good part of the values.
    """

    name: str
    categories: list[str] | None = None
    used: bool = True
    fill: FiniteFloat = 0.0
    offset: FiniteFloat = 0.0
    scale: Scale = 1.0
    cut: bool = False
    flag: bool = False
    knots: list[FiniteFloat] = Field(default_factory=list)
    quantiles: Quantiles = Field(default_factory=list)
    shares: list[Annotated[float, Field(ge=0, le=1)]] = Field(default_factory=list)
    rough: bool = False

    @property
    def missing_share(self) -> float:
        return self.shares[0] if self.categories is None and self.shares else 0.0

    @property
    def zero_share(self) -> float:
        return self.shares[1] if self.categories is None and self.shares[1:] else 0.0

    @property
    def ramps(self) -> int:
        return max(len(self.knots) - 1, 0)

    @property
    def width(self) -> int:
        return 1 + self.flag + self.ramps if self.categories is None else len(self.categories)


class Schema(Record):
    """The inputs and the objectives. Only tables have `features`."""

    input_shape: tuple[Size, ...]
    objectives: list[ObjectiveSpec]
    features: list[Feature] | None = None

    @cached_property
    def specs(self) -> dict[str, ObjectiveSpec]:
        return {spec.name: spec for spec in self.objectives}


class Moments(Record):
    """A column of numbers: how many, their mean, and their summed squared deviations."""

    count: Annotated[Size, Field(ge=1)]
    mean: Annotated[float, Field(ge=-2e30, le=2e30)]
    squares: Annotated[float, Field(ge=0, le=1e80)]

    @property
    def spread(self) -> float:
        return math.sqrt(self.squares / self.count)


class ColumnSummary(Record):
    """All that a site tells about one column of its table."""

    moments: Moments | None = None
    categories: list[str] = Field(default_factory=list)


def middle_and_reach(low: float, high: float) -> tuple[float, float]:
    """Return the offset and the scale that take a declared range to [−1, 1]."""
    return (low + high) / 2, (high - low) / 2
