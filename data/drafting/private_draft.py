"""Drafting an experiment with differential privacy, whose columns and sizes are declared."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import tomlkit
from tomlkit.items import Table

from fedpareto.core.errors import UserError

from .drafting import (
    data_table,
    event_settings,
    objectives_table,
    put_files,
    put_group,
    put_outcomes,
    time_range,
)
from .survey import JointColumn, Survey
from .writing import as_text, note, put

LeastNoise = Callable[[float, float, float, int], float]
"""Maps ε, δ, the sampling rate and the number of steps to the noise multiplier that they need."""

EPSILON, LEAST_SITES, SPREADS = 3.0, 3, 4
FEW_ROWS, HIGH_RATE, MANY_ROWS, LOW_RATE = 400, 0.25, 2000, 0.05
TRAINING_SHARE = 0.7
READ = "read from the files; replace by public knowledge"

TEMPLATE = """\
# Your own tables, with differential privacy. Paths are relative to this file.
# The guarantee does not cover what this file says. So replace each range, category and size that
# was read from the files by one that is public knowledge.
rounds = 40
seed = 0
baselines = ["constant", "alone"]   # each site compares in its own report

[data]

[objectives]

[privacy]
epsilon = 3.0                # for the whole run; less is more private
delta = 1e-5
rate = 0.05                  # the share of the rows that a step samples
clip = 1.0
secure_sum = true            # the server sees only sums over sites

[model]
name = "mlp"
hidden = [32]

[local]
steps = 5
lr = 0.1                    # follows from the rows and epsilon: less noise allows longer steps

[strategy]
name = "fsmgda"
normalize = true
heads = "own"
"""


def draft_private(
    found: Survey, paths: Mapping[str, str], *, epsilon: float, least_noise: LeastNoise
) -> str:
    document: Any = tomlkit.parse(TEMPLATE)
    document["data"] = _data(found, paths)
    document["objectives"] = objectives_table(_objectives(found))
    rows = {name: int(float(f"{site.rows:.1g}")) for name, site in found.sites.items()}
    rate = _rate(sum(rows.values()) / len(rows))
    privacy = document["privacy"]
    privacy["epsilon"] = float(epsilon)
    privacy["rate"] = rate
    if max(rows.values()) > 10_000:
        privacy["delta"] = float(f"{0.1 / max(rows.values()):.0e}")
    if len(rows) < LEAST_SITES:
        del privacy["secure_sum"]
    sizes = tomlkit.table()
    note(sizes, "Each site's rough size.")
    put(sizes, rows, READ)
    privacy.add("rows", sizes.add(tomlkit.nl()))
    steps = int(document["rounds"] * document["local"]["steps"])
    multiplier = least_noise(float(epsilon), float(privacy["delta"]), rate, steps)
    document["local"]["lr"] = _learning_rate(list(rows.values()), multiplier, rate)
    return as_text(document, found.disagreements)


def _data(found: Survey, paths: Mapping[str, str]) -> Table:
    data = data_table(found, paths)
    put(data, _decimal(found))
    put(data, {"test_fraction": 0.3})
    put(data, {"split": "stable"}, "a row's side follows from its own values alone")
    put_group(data, found.group, "makes the patient the unit of privacy, in place of the row")
    put_files(data, paths)

    numeric = [column for column in found.features if column.is_numeric]
    numeric += [label for label in found.labels if not label.has_classes]
    ends = {column.name: _range(column) for column in numeric}
    ends |= {one.time.name: time_range(one) for one in found.times_to_events}
    ranges = tomlkit.table()
    put(ranges, ends, READ)
    data.add("ranges", ranges)

    values = {c.name: _categories(c, 1) for c in found.features if not c.is_numeric}
    values |= {c.name: _categories(c, 2) for c in found.labels if c.has_classes}
    categories = tomlkit.table()
    put_outcomes(categories, found)
    put(categories, {name: own for name, own in values.items() if name not in categories}, READ)
    data.add("categories", categories)
    return data


def _objectives(found: Survey) -> dict[str, dict[str, Any]]:
    """A private run does not ask who holds a label, so the holders are named."""

    def with_holders(settings: dict[str, Any], holders: list[str]) -> dict[str, Any]:
        return settings | {"clients": holders} if len(holders) < len(found.sites) else settings

    objectives = {c.name: with_holders({"kind": c.kind}, list(c.filled)) for c in found.labels}
    for one in found.times_to_events:
        objectives[one.name] = with_holders(event_settings(one), one.sites)
    return objectives


def _rate(rows: float) -> float:
    """Fall from the high rate to the low one as the typical site grows."""
    along = math.log(rows / FEW_ROWS) / math.log(MANY_ROWS / FEW_ROWS)
    return round(HIGH_RATE * math.pow(LOW_RATE / HIGH_RATE, min(max(along, 0), 1)), 2)


def _learning_rate(rows: list[int], multiplier: float, rate: float) -> float:
    """The rate is a power of the noise on the sites' mean gradient, fitted to tuned rates."""
    noise = multiplier * math.sqrt(len(rows)) / (rate * TRAINING_SHARE * sum(rows))
    return float(f"{min(0.1 * (0.068 / noise) ** 1.3, 4):.2g}")


def _categories(column: JointColumn, least: int) -> list[str]:
    """A feature's rare values stay out. A label needs its classes, however rare."""
    values = column.categories if least == 1 and column.categories else column.classes
    if len(values) < least:
        raise UserError(
            f"The values of {column.name} are too rare for a description to name them. Draft "
            "without that column, and then add it with its values in [data.categories]."
        )
    return values


def _range(column: JointColumn) -> list[float]:
    """Round the lowest and the highest value outwards. A description gives only their spread."""
    ends: list[float] = []
    for told in column.sites.values():
        if told.ends:
            ends += told.ends
        elif told.values == "two" and told.categories and set(told.categories) <= {"0", "1"}:
            ends += [0, 1]
        elif told.numbers:
            mean, reach = told.numbers.mean, SPREADS * told.numbers.spread
            ends += [
                mean - reach if told.signed or mean < 0 else max(mean - reach, 0),
                mean + reach,
            ]
    if not ends:
        raise UserError(f"No site tells the numbers in {column.name}, so it cannot get a range.")
    low, high = min(ends), max(ends)
    power = math.floor(math.log10((high - low) / 2 or abs(high) or 1))
    step = 10.0**power
    first, last = math.floor(round(low / step, 9)), math.ceil(round(high / step, 9))
    rounded = (round(count * step, -power) for count in (first, max(last, first + 1)))
    return [int(end) if end.is_integer() and abs(end) < 1e15 else end for end in rounded]


def _decimal(found: Survey) -> dict[str, str]:
    """In a private run no cell settles how another is read, so the decimal mark is stated."""
    sites = found.sites.values()
    marks = {site.decimal for site in sites if site.decimal}
    if len(marks) != 1 or any("decimal" in site.settings for site in sites):
        return {}
    return {"decimal": marks.pop()}
