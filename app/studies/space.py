"""The values among which a search or a tuning looks."""

import math
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from fedpareto.core.errors import UserError, suggest
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.explain import keys_of
from fedpareto.core.settings.export import filled_in, flatten
from fedpareto.core.settings.overrides import parse_value

from .template import Choices, choices_of, text_of

TUNING_STEPS = 9
TUNING_REACH = 16
"""By default, tuning tries from a sixteenth of a key's value to sixteen times it."""
LOGARITHMIC_FROM = 10
"""A range whose ends are so many times apart is searched by its logarithm."""


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_whole: bool

    @property
    def is_logarithmic(self) -> bool:
        return self.low > 0 and self.high >= LOGARITHMIC_FROM * self.low

    @property
    def text(self) -> str:
        return f"{self.low}:{self.high}"

    def steps(self) -> Choices:
        spread = np.geomspace if self.is_logarithmic else np.linspace
        values = spread(self.low, self.high, TUNING_STEPS).tolist()
        rounded = [round(value) if self.is_whole else float(f"{value:.4g}") for value in values]
        return {text_of(value): value for value in rounded}


def dimension_of(key: str, given: Any, experiment: Experiment) -> Range | Choices:
    """Read `LOW:HIGH` or a tuple of two numbers as a range, and anything else as choices."""
    ends = given
    if isinstance(given, str) and re.fullmatch(r"[^:,]+:[^:,]+", given):
        ends = tuple(map(parse_value, given.split(":")))
    if not (isinstance(ends, tuple) and len(ends) == 2 and all(map(_is_number, ends))):
        return choices_of(key, given)
    low, high = ends = tuple(end.item() if isinstance(end, np.generic) else end for end in ends)
    if not (math.isfinite(low) and math.isfinite(high) and low < high):
        raise UserError(f"The range of {key} should be LOW:HIGH, with LOW below HIGH.")
    is_whole = all(isinstance(end, int) for end in ends)
    if is_whole and not isinstance(_value_in(experiment, key), float):
        return Range(low, high, is_whole=True)
    return Range(float(low), float(high), is_whole=False)


def tuning_choices(key: str, given: Any, experiment: Experiment) -> Choices:
    """Without any `given`, step by factors of two around the key's own value."""
    if given is not None:
        dimension = dimension_of(key, given, experiment)
        return dimension.steps() if isinstance(dimension, Range) else dimension
    value = _value_in(experiment, key)
    known = [".".join(path) for path in keys_of(Experiment)]
    if not any(fnmatchcase(key, pattern) for pattern in known) and key.count(".") < 2:
        raise UserError(f"There is no key {key} to tune.{suggest(key, known)}")
    if not _is_number(value) or value <= 0:
        raise UserError(
            f"{key} is no number above 0 in this experiment, so name what to try: "
            f"--tune {key}=A,B or --tune {key}=LOW:HIGH."
        )
    if isinstance(value, int):
        return Range(max(value // TUNING_REACH, 1), value * TUNING_REACH, is_whole=True).steps()
    return Range(value / TUNING_REACH, value * TUNING_REACH, is_whole=False).steps()


def _value_in(experiment: Experiment, key: str) -> Any:
    return flatten(filled_in(experiment)).get(key)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)
