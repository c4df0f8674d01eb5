"""Drafting an experiment with differential privacy, whose columns and sizes are declared."""

import math
from collections.abc import Mapping
from string import Template

from fedpareto.core.errors import UserError
from fedpareto.privacy.dp.accounting import least_noise

from .drafting import data_fields, entries, inline, outcome_lines, survival_entries, time_range
from .planning import Joint, Plan

EPSILON, LEAST_SITES, SPREADS = 3.0, 3, 4
FEW_ROWS, HIGH_RATE, MANY_ROWS, LOW_RATE = 400, 0.25, 2000, 0.05
ROUNDS, STEPS, TRAINING_SHARE = 40, 5, 0.7
READ = "   # read from the files; replace by public knowledge"

TEMPLATE = """\
# Your own tables, with differential privacy. Paths are relative to this file.
# The guarantee does not cover what this file says. So replace each range, category and size that
# was read from the files by one that is public knowledge.
${disagreements}rounds = ${rounds}
seed = 0
baselines = ["constant", "alone"]   # each site compares in its own report

[data]
source = "table"
${columns}
${decimal}test_fraction = 0.3
split = "stable"             # a row's side follows from its own values alone
${group}          # makes the patient the unit of privacy, in place of the row

${files}

[data.ranges]
${ranges}

[data.categories]
${categories}

# The kinds are "binary", "multiclass", "regression" and "survival".
[objectives]
${objectives}

[privacy]
epsilon = ${epsilon}                # for the whole run; less is more private
delta = ${delta}
rate = ${rate}                  # the share of the rows that a step samples
clip = 1.0
${secure_sum}
# Each site's rough size.
[privacy.rows]
${rows}

[model]
name = "mlp"
hidden = [32]

[local]
steps = ${steps}
lr = ${lr}                    # follows from the rows and epsilon: less noise allows longer steps

[strategy]
name = "fsmgda"
normalize = true
heads = "own"
"""


def draft_private(found: Plan, paths: Mapping[str, str], epsilon: float) -> str:
    numeric = [column for column in found.features if column.is_numeric]
    numeric += [label for label in found.labels if label.kind == "regression"]
    categories = {c.name: _categories(c, 1) for c in found.features if not c.is_numeric}
    categories |= {c.name: _categories(c, 2) for c in found.labels if c.kind != "regression"}
    ranges = {column.name: _range(column) for column in numeric}
    ranges |= {one.time.name: time_range(one) for one in found.survival}
    outcomes = outcome_lines(found)
    categories = {name: values for name, values in categories.items() if name not in outcomes}
    objectives = [_objective(c.name, {"kind": c.kind}, list(c.filled), found) for c in found.labels]
    objectives += [_objective(s.name, survival_entries(s), s.sites, found) for s in found.survival]
    rows = {name: int(float(f"{site.rows:.1g}")) for name, site in found.sites.items()}
    secure = "secure_sum = true            # the server sees only sums over sites\n"
    rate = _rate(sum(rows.values()) / len(rows))
    delta = "1e-5" if max(rows.values()) <= 10_000 else f"{0.1 / max(rows.values()):.0e}"
    return Template(TEMPLATE).substitute(
        data_fields(found, paths),
        decimal=_decimal(found),
        ranges=entries(ranges, READ),
        categories="\n".join([entries(categories, READ), *outcomes.values()]),
        objectives="\n".join(objectives),
        epsilon=float(epsilon),
        delta=delta,
        rate=rate,
        rounds=ROUNDS,
        steps=STEPS,
        lr=_learning_rate(list(rows.values()), float(epsilon), float(delta), rate),
        secure_sum=secure if len(rows) >= LEAST_SITES else "",
        rows=entries(rows, READ),
    )


def _rate(rows: float) -> float:
    """Fall from the high rate to the low one as the typical site grows."""
    along = math.log(rows / FEW_ROWS) / math.log(MANY_ROWS / FEW_ROWS)
    return round(HIGH_RATE * math.pow(LOW_RATE / HIGH_RATE, min(max(along, 0), 1)), 2)


def _learning_rate(rows: list[int], epsilon: float, delta: float, rate: float) -> float:
    """The rate is a power of the noise on the sites' mean gradient, fitted to tuned rates."""
    multiplier = least_noise(epsilon, delta, rate, ROUNDS * STEPS)
    noise = multiplier * math.sqrt(len(rows)) / (rate * TRAINING_SHARE * sum(rows))
    return float(f"{min(0.1 * (0.068 / noise) ** 1.3, 4):.2g}")


def _objective(name: str, table: dict[str, object], holders: list[str], found: Plan) -> str:
    """A private run does not ask who holds a label, so the holders are named."""
    if len(holders) < len(found.sites):
        table = table | {"clients": holders}
    return inline(name, table) if len(table) > 1 else entries({name: table["kind"]})


def _categories(column: Joint, least: int) -> list[str]:
    """A feature's rare values stay out. A label needs its classes, however rare."""
    values = column.categories if least == 1 and column.categories else column.classes
    if len(values) < least:
        raise UserError(
            f"The values of {column.name} are too rare for a description to name them. Draft "
            "without that column, and then add it with its values in [data.categories]."
        )
    return values


def _range(column: Joint) -> list[float]:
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


def _decimal(found: Plan) -> str:
    """In a private run no cell settles how another is read, so the decimal mark is stated."""
    sites = found.sites.values()
    marks = {site.decimal for site in sites if site.decimal}
    if len(marks) != 1 or any("decimal" in site.settings for site in sites):
        return ""
    return f'decimal = "{marks.pop()}"\n'
