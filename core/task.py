"""What a run learns from its clients at the start, and then holds fixed."""

import itertools
import math
import unicodedata
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field, FiniteFloat, model_validator

from fedpareto.objectives.survival import INTERVALS, OUTPUTS

from .layout import Layout
from .record import Record

Kind = Literal[
    "binary",
    "multiclass",
    "regression",
    "survival",
    "custom",
    "fonseca-fleming",
    "point-estimation",
]
Scale = Annotated[FiniteFloat, Field(gt=0)]
Size = Annotated[int, Field(ge=0, le=2**40)]

MOST_CATEGORIES, MOST_CATEGORIES_IN_ALL, LONGEST_CATEGORY = 1000, 10_000, 500
"""Of one column: at one site, at all sites together, and in characters."""


def is_shareable(category: str) -> bool:
    """A category must be short, and hold nothing that a terminal or UTF-8 would choke on."""
    odd = any(unicodedata.category(char) in ("Cc", "Cs") for char in category[:LONGEST_CATEGORY])
    return 0 < len(category) <= LONGEST_CATEGORY and not odd


class ObjectiveSpec(Record):
    """One objective. A regression target is trained as (value - mean) / scale.

    A binary one predicts its second class above `threshold`, or if it is `balanced`, above one
    that each evaluation finds. `shares` are the classes' pooled shares, where they were counted.
    `metrics` names those of the user's own objective. A survival objective's intervals have
    `edges`, and it predicts the chances of surviving to some `times`.
    """

    name: str
    kind: Kind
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

    @model_validator(mode="after")
    def _has_intervals(self) -> "ObjectiveSpec":
        if self.kind == "survival" and not (
            (self.outputs, len(self.edges), self.edges[:1]) == (OUTPUTS, INTERVALS + 1, [0])
            and all(start < end for start, end in itertools.pairwise(self.edges))
            and not (self.classes or self.shares)
        ):
            raise ValueError(f"a survival objective has {INTERVALS} intervals, from 0 on")
        return self

    @classmethod
    def survival(cls, name: str, edges: list[float], times: list[float] | None) -> "ObjectiveSpec":
        """The last interval is stretched to hold all the `times`."""
        times = sorted(set(times or edges[2:-1:2]))
        edges = [*edges[:-1], max(edges[-1], times[-1])]
        return cls(name=name, kind="survival", outputs=OUTPUTS, edges=edges, times=times)

    @classmethod
    def classifier(cls, name: str, classes: list[str], *, binary: bool = False) -> "ObjectiveSpec":
        if binary:
            return cls(name=name, kind="binary", outputs=1, classes=classes)
        return cls(name=name, kind="multiclass", outputs=len(classes), classes=classes)


class Feature(Record):
    """A table's input column: one input per category, or else (value - offset) / scale.

    A number that no site may summarise is not `used`, and its input is always 0. For the tabular
    model, that input is `cut` at ±4, and followed by a `flag` for a missing value and by a ramp
    between each two `knots`.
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


class Task(Schema):
    """The schema, and the layout of the model that was built for it."""

    layout: Layout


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
