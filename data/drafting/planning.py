"""From the sites' descriptions to the columns of an experiment, and to where the sites disagree."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fedpareto.core.errors import UserError, listing, suggest
from fedpareto.core.spelling import matching, normalized_name, rank
from fedpareto.data.tables.disagreement import rival_codes, rival_units
from fedpareto.data.tables.events import OUTCOMES, is_plain_outcome
from fedpareto.data.tables.identifiers import name_parts, names_a_person

from .description import Column, Description

MOST_PAIRS = 200
SERIAL_AT_ONE, SERIAL_IN_ALL = 60, 100
"""With more rows than these, whole numbers that repeat at no site are no measurements."""
_CENSORING = re.compile(r"cens(?!us)\w*|cnsr|surviv(ed|es|or)|alive|living")
_PAIRS = [("no", "yes"), ("0", "1"), ("false", "true"), ("n", "y"), ("negative", "positive")]


@dataclass
class Joint:
    """One column at all the sites that have it."""

    name: str
    sites: dict[str, Column] = field(default_factory=dict)

    @property
    def filled(self) -> dict[str, Column]:
        return {site: column for site, column in self.sites.items() if column.kind != "empty"}

    @property
    def is_numeric(self) -> bool:
        """Where sites differ, a few numbers are taken for codes, and many for measurements."""
        kinds = {(column.kind, column.values == "many") for column in self.filled.values()}
        return ("number", True) in kinds or all(kind == "number" for kind, _ in kinds)

    @property
    def categories(self) -> list[str]:
        """The values that some site may share."""
        return _union([column.categories for column in self.sites.values()])

    @property
    def classes(self) -> list[str]:
        """The values as far as they are known here. A rare `yes` follows from a common `no`."""
        known = _union([column.seen or column.categories for column in self.sites.values()])
        if len(known) == 1 and any(column.values == "two" for column in self.sites.values()):
            return next((list(pair) for pair in _PAIRS if normalized_name(known[0]) in pair), known)
        return known

    @property
    def left_out(self) -> str | None:
        if reasons := [column.left_out for column in self.sites.values() if column.left_out]:
            return reasons[0]
        if not self.filled:
            return "nearly empty"
        counts = [c.numbers.count for c in self.filled.values() if c.serial and c.numbers]
        if len(counts) == len(self.filled) and (
            max(counts) > SERIAL_AT_ONE or sum(counts) > SERIAL_IN_ALL
        ):
            return "an identifier"
        varies = any(column.values != "one" for column in self.filled.values())
        return None if varies or len(self.classes) > 1 else "constant"

    @property
    def kind(self) -> str:
        """The kind of objective that it would be."""
        values = {column.values for column in self.filled.values()}
        # Sites that spell two classes differently then get an error, and not four classes.
        if values <= {"one", "two"} and ("two" in values or len(self.classes) == 2):
            return "binary"
        if not self.is_numeric:
            return "multiclass"
        # Whole numbers are codes, unless they run up from 0 without a gap, as counts do.
        classes = self.classes
        counts = "counts" in values or classes == list(map(str, range(len(classes))))
        codes = "many" not in values and len(classes) <= 10 and "." not in "".join(classes)
        return "multiclass" if codes and not counts else "regression"


@dataclass(frozen=True)
class Survival:
    """A survival objective's two columns."""

    name: str
    time: Joint
    event: Joint

    @property
    def sites(self) -> list[str]:
        return [site for site in self.time.filled if site in self.event.filled]

    @property
    def outcomes(self) -> list[str] | None:
        """Censoring and the event, where their spelling needs declaring. The order is a guess."""
        values = self.event.classes
        if not all(map(is_plain_outcome, values)):
            events = [event for _, event in OUTCOMES[1:]]
            return sorted(values, key=lambda value: normalized_name(value) in events)
        parts = name_parts(self.event.name)
        flags_censoring = any(_CENSORING.fullmatch(part) for part in parts)
        pair = next((p for p in OUTCOMES[:4] if set(map(normalized_name, values)) <= set(p)), None)
        return list(pair[::-1]) if flags_censoring and pair else None

    def require_usable(self) -> None:
        time, event = self.time, self.event
        if time is event or not self.sites:
            raise UserError(f"No file has values in two columns {time.name} and {event.name}.")
        if not time.is_numeric:
            raise UserError(
                f"--survival takes the time first, and {time.name} holds no plain numbers. For "
                "dates, add a column with the days between them."
            )
        if any(column.values not in ("one", "two") for column in event.filled.values()):
            raise UserError(
                f"--survival takes the event second, and {event.name} has more than two values. "
                "Add a column with 1 for the event of interest, and 0 for any other end."
            )
        if self.outcomes is not None and len(self.outcomes) != 2:
            raise UserError(
                f"The values of {event.name} are {listing(self.outcomes)}, as far as the sites may "
                "name them. At every site, write 1 for an event and 0 for censoring."
            )


@dataclass(frozen=True)
class Plan:
    """What a draft says of the data. `left_out` gives each column's reason."""

    sites: Mapping[str, Description]
    features: list[Joint]
    labels: list[Joint]
    left_out: dict[str, str]
    groups: list[str]
    disagreements: list[str]
    survival: list[Survival]

    @property
    def rows(self) -> int:
        return sum(site.rows for site in self.sites.values())

    @property
    def group(self) -> str | None:
        """The repeated identifier that every site has. A person's comes before any other."""

        def is_everywhere(name: str) -> bool:
            named = (
                {normalized_name(c.name) for c in site.columns} for site in self.sites.values()
            )
            return all(normalized_name(name) in names for names in named)

        usable = [name for name in self.groups if is_everywhere(name)]
        return max(usable, key=names_a_person, default=None)

    @property
    def optional(self) -> list[str]:
        return [column.name for column in self.features if len(column.sites) < len(self.sites)]


def plan(
    sites: Mapping[str, Description],
    labels: Sequence[str],
    survival: Sequence[tuple[str, str]] = (),
) -> Plan:
    """Without labels or survival, the labels are the last column and any that a site lacks."""
    columns = _joined(sites)
    chosen = [_named(label, columns).name for label in labels]
    timed: list[Survival] = []
    for pair in dict.fromkeys(survival):
        time, event = (_named(name, columns) for name in pair)
        taken = event.name in (*chosen, *(other.name for other in timed))
        timed.append(Survival(f"{time.name}_to_" * taken + event.name, time, event))
        timed[-1].require_usable()
    reasons = {name: column.left_out for name, column in columns.items()}
    usable = [name for name, reason in reasons.items() if not reason]
    partial = [name for name in usable if len(columns[name].sites) < len(sites)]
    chosen = chosen if chosen or timed else [*usable[-1:], *partial]
    objectives = {*chosen, *(column.name for one in timed for column in (one.time, one.event))}
    for name in partial:
        if 2 * len(columns[name].sites) < len(sites):
            reasons[name] = "not in most files"
    features = [c for name, c in columns.items() if not reasons[name] and name not in objectives]
    if not any(len(column.sites) == len(sites) for column in features):
        raise UserError("Beside the labels, these files have no column in common to learn from.")
    compared = [c for name, c in columns.items() if name in objectives or not c.left_out]
    return Plan(
        sites,
        features,
        [columns[name] for name in dict.fromkeys(chosen)],
        {name: reason for name, reason in reasons.items() if reason and name not in objectives},
        [name for name, c in columns.items() if any(part.repeats for part in c.sites.values())],
        [*_names(compared, list(sites)), *(text for c in compared for text in _values(c))],
        timed,
    )


def _named(name: str, columns: Mapping[str, Joint]) -> Joint:
    if not (found := matching([name], list(columns))):
        hint = " Repeat --label for each column." if "," in name else suggest(name, columns)
        raise UserError(f"No file has a column {name!r}.{hint}")
    return columns[found.pop()]


def _joined(sites: Mapping[str, Description]) -> dict[str, Joint]:
    """Match the columns whatever their case, unless a site has two that differ only so."""
    twins: set[str] = set()
    for site in sites.values():
        last = {normalized_name(column.name): column.name for column in site.columns}
        twins |= {
            normalized_name(c.name) for c in site.columns if last[normalized_name(c.name)] != c.name
        }
    joined: dict[str, Joint] = {}
    for name, site in sites.items():
        for column in site.columns:
            key = (
                column.name
                if normalized_name(column.name) in twins
                else normalized_name(column.name)
            )
            joined.setdefault(key, Joint(column.name)).sites[name] = column
    return {column.name: column for column in joined.values()}


def _names(columns: Sequence[Joint], sites: Sequence[str]) -> Iterator[str]:
    partial = [column for column in columns if len(column.sites) < len(sites)]
    for at, column in enumerate(partial):
        lacking = listing(site for site in sites if site not in column.sites)
        others = partial[:MOST_PAIRS] if at < MOST_PAIRS else []
        likeness, name = max(
            ((_likeness(column, o), o.name) for o in others if not {*o.sites} & {*column.sites}),
            default=(0, ""),
        )
        hint = f" If {name} is the same column, give both one name." if likeness >= 0.75 else ""
        yield f"Column {column.name} is missing at {lacking}.{hint}"


def _likeness(one: Joint, other: Joint) -> float:
    short, long = sorted((normalized_name(one.name), normalized_name(other.name)), key=len)
    return max(
        difflib.SequenceMatcher(None, short, long).ratio(), 0.8 * (len(short) > 2 and short in long)
    )


def _values(column: Joint) -> Iterator[str]:
    title, filled = f"Column {column.name}", column.filled
    by_kind = {told.kind: site for site, told in filled.items()}
    measured = column.is_numeric and any(told.values == "many" for told in filled.values())
    categories = {} if measured else {site: told.categories for site, told in filled.items()}
    codes = list(rival_codes(title, categories))
    yield from codes
    if len(by_kind) > 1 and not codes:
        yield f"{title} has numbers at {by_kind['number']} and words at {by_kind['category']}."
    if not codes:
        yield from rival_units(
            title, {s: told.numbers for s, told in filled.items() if told.numbers}
        )
        if column.kind == "binary" and len(column.categories) > 2:
            yield f"{title} has two values at each site, but {listing(column.categories)} in all."
    for code in sorted({told.code for told in filled.values() if told.code is not None}):
        where = listing(site for site, told in filled.items() if told.code == code)
        yield (
            f"{title} has {code:.0f} at {where}, far from its other values. If that means "
            f'"not measured", add missing = [{json.dumps(int(code))}] under [data].'
        )


def _union(parts: Sequence[Sequence[str]]) -> list[str]:
    spellings = {normalized_name(value): value for part in reversed(parts) for value in part}
    return sorted(spellings.values(), key=rank)
