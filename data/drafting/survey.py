"""From the sites' descriptions to the columns of an experiment, and to where the sites disagree."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fedpareto.core.errors import UserError, listing, suggest
from fedpareto.core.settings.sections import Data
from fedpareto.core.spelling import matching, normalized_name
from fedpareto.data.tables.events import OUTCOMES, is_plain_outcome
from fedpareto.data.tables.identifiers import name_parts, names_a_person
from fedpareto.data.tables.pooling import PooledColumn, union
from fedpareto.objectives.kinds import Content, kind_drafted_for, label_kind_named
from fedpareto.objectives.registry import LABEL_KINDS

from .description import Column, TableDescription, other_than
from .writing import line_for_missing

MOST_PAIRS = 200
KIND_WITH_EVENT = "survival"
"""The kind that a draft gives to a time and its event."""
SERIAL_AT_ONE, SERIAL_IN_ALL = 60, 100
"""With more rows than these, whole numbers that repeat at no site are no measurements."""
_CENSORING = re.compile(r"cens(?!us)\w*|cnsr|surviv(ed|es|or)|alive|living")
_NEGATIONS = {"not", "no", "non", "un", "never", "without"}
_PAIRS = [("no", "yes"), ("0", "1"), ("false", "true"), ("n", "y"), ("negative", "positive")]


@dataclass
class JointColumn:
    """One column at all the sites that have it. The user may have `chosen` its kind of label.

    A label of two classes has its `positive` one.
    """

    name: str
    chosen: str | None = None
    positive: str | None = None
    sites: dict[str, Column] = field(default_factory=dict)
    rows: dict[str, int] = field(default_factory=dict)

    @property
    def filled(self) -> dict[str, Column]:
        return {site: column for site, column in self.sites.items() if column.kind != "empty"}

    @property
    def unknown(self) -> list[str]:
        """The values that some site's file labels as unknown."""
        return list(dict.fromkeys(own for told in self.sites.values() for own in told.unknown))

    def drop_unknown(self) -> None:
        """A feature may keep such a value as a category, but it is no outcome."""
        for site, told in self.sites.items():
            kept = {
                "categories": other_than(self.unknown, told.categories),
                "seen": other_than(self.unknown, told.seen),
            }
            self.sites[site] = told.model_copy(update=kept)

    @property
    def is_numeric(self) -> bool:
        """Where sites differ, a few numbers are taken for codes, and many for measurements."""
        kinds = {(column.kind, column.values == "many") for column in self.filled.values()}
        return ("number", True) in kinds or all(kind == "number" for kind, _ in kinds)

    @property
    def pooled(self) -> PooledColumn:
        return PooledColumn(
            categories_by_site={site: told.categories for site, told in self.filled.items()},
            moments_by_site={s: told.numbers for s, told in self.filled.items() if told.numbers},
        )

    @property
    def categories(self) -> list[str]:
        """The values that some site may share."""
        return self.pooled.categories

    @property
    def classes(self) -> list[str]:
        """The values as far as they are known here. A rare `yes` follows from a common `no`."""
        known = union([column.seen or column.categories for column in self.sites.values()])
        if len(known) == 1 and any(column.values == "two" for column in self.sites.values()):
            return next((list(pair) for pair in _PAIRS if normalized_name(known[0]) in pair), known)
        return known

    @property
    def left_out(self) -> str | None:
        if reasons := [column.left_out for column in self.sites.values() if column.left_out]:
            return reasons[0]
        if not self.filled:
            return "nearly empty"
        counts = [self.rows[site] for site, column in self.filled.items() if column.serial]
        if len(counts) == len(self.filled) and (
            max(counts) > SERIAL_AT_ONE or sum(counts) > SERIAL_IN_ALL
        ):
            return "an identifier"
        varies = any(column.values != "one" for column in self.filled.values())
        return None if varies or len(self.classes) > 1 else "constant"

    @property
    def kind(self) -> str:
        """The kind of label that it would be."""
        return self.chosen or kind_drafted_for(self.content)

    @property
    def has_classes(self) -> bool:
        """Whether it would be a label with classes."""
        return label_kind_named(self.kind).has_classes

    @property
    def content(self) -> Content:
        values = {column.values for column in self.filled.values()}
        # Sites that spell two classes differently then get an error, and not four classes.
        if values <= {"one", "two"} and ("two" in values or len(self.classes) == 2):
            return "two values"
        if not self.is_numeric:
            return "words"
        # Whole numbers are codes, unless they run up from 0 without a gap, as counts do.
        classes = self.classes
        if "counts" in values or (classes and classes == list(map(str, range(len(classes))))):
            return "counts"
        are_codes = "many" not in values and 0 < len(classes) <= 10 and "." not in "".join(classes)
        return "codes" if are_codes else "numbers"


@dataclass(frozen=True)
class TimeToEvent:
    """The columns of a time to an event. With a `start`, both that and `time` hold dates."""

    name: str
    time: JointColumn
    event: JointColumn
    start: JointColumn | None = None

    @property
    def sites(self) -> list[str]:
        others = (self.event, self.start or self.time)
        return [site for site in self.time.filled if all(site in own.filled for own in others)]

    @property
    def outcomes(self) -> list[str] | None:
        """Censoring and the event, where their spelling needs declaring."""
        values = self.event.classes
        if self.event.positive is not None or not all(map(is_plain_outcome, values)):
            return sorted(values, key=lambda value: value == self.event.positive)
        pair = self._no_and_yes
        return list(pair[::-1]) if pair and _flags_censoring(self.event.name) else None

    @property
    def is_doubtful(self) -> bool:
        """Whether the event's column says yes or no, and its name leaves open to what."""
        return self._no_and_yes is not None and _flags_censoring(self.event.name) is None

    @property
    def _no_and_yes(self) -> tuple[str, str] | None:
        values = set(map(normalized_name, self.event.classes))
        return next((pair for pair in OUTCOMES[:4] if values <= set(pair)), None)

    def require_usable(self) -> None:
        time, event = self.time, self.event
        if time is event or not self.sites:
            raise UserError(f"No file has values in two columns {time.name} and {event.name}.")
        if self.start is time:
            raise UserError(f"--survival START:END:EVENT has {time.name} as both of its dates.")
        if self.start is None and (not time.is_numeric or time.left_out == "dates"):
            raise UserError(
                f"--survival takes the time first, and {time.name} holds no plain numbers. For "
                "dates, give it START:END:EVENT."
            )
        for column in (self.start, time) if self.start else ():
            if column.left_out != "dates":
                raise UserError(f"--survival START:END:EVENT needs dates in {column.name}.")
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
class Survey:
    """What a draft says of the data. `left_out` gives each column's reason.

    The `suspicions` quote figures of the rows, and so are known only where the files are.
    """

    sites: Mapping[str, TableDescription]
    features: list[JointColumn]
    labels: list[JointColumn]
    left_out: dict[str, str]
    groups: list[str]
    disagreements: list[str]
    suspicions: list[str]
    times_to_events: list[TimeToEvent]
    known_in_advance: list[str] = field(default_factory=list)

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
    def unknown_outcomes(self) -> dict[str, list[str]]:
        columns = [*self.labels, *(one.event for one in self.times_to_events)]
        return {column.name: column.unknown for column in columns if column.unknown}

    @property
    def optional(self) -> list[str]:
        return [column.name for column in self.features if len(column.sites) < len(self.sites)]


def survey_of(
    sites: Mapping[str, TableDescription],
    labels: Sequence[str],
    times_and_events: Sequence[tuple[str, ...]] = (),
) -> Survey:
    """If no objective is named, the labels are the last column and any that a site lacks."""
    columns = _joined(sites)
    chosen = [_label(label, columns).name for label in labels]
    timed: list[TimeToEvent] = []
    for pair in dict.fromkeys(times_and_events):
        *start, time, event = (_named(name, columns) for name in pair)
        taken = event.name in (*chosen, *(other.name for other in timed))
        timed.append(TimeToEvent(f"{time.name}_to_" * taken + event.name, time, event, *start))
        event.drop_unknown()
        timed[-1].require_usable()
        if any(one.time is time and one.start is not timed[-1].start for one in timed):
            raise UserError(
                f"--survival gives {time.name} two starts, and a column can end only one time. "
                "Copy it under another name, or give both the same start."
            )
    reasons = {name: column.left_out for name, column in columns.items()}
    usable = [name for name, reason in reasons.items() if not reason]
    partial = [name for name in usable if len(columns[name].sites) < len(sites)]
    chosen = chosen if chosen or timed else [*usable[-1:], *partial]
    for name in chosen:
        columns[name].drop_unknown()
    objectives = {*chosen, *(column.name for one in timed for column in (one.time, one.event))}
    objectives |= {one.start.name for one in timed if one.start}
    for name in partial:
        if 2 * len(columns[name].sites) < len(sites):
            reasons[name] = "not in most files"
    features = [c for name, c in columns.items() if not reasons[name] and name not in objectives]
    if not any(len(column.sites) == len(sites) for column in features):
        raise UserError("Beside the labels, these files have no column in common to learn from.")
    compared = [c for name, c in columns.items() if name in objectives or not c.left_out]
    return Survey(
        sites=sites,
        features=features,
        labels=[columns[name] for name in dict.fromkeys(chosen)],
        left_out={name: why for name, why in reasons.items() if why and name not in objectives},
        groups=[name for name, c in columns.items() if any(p.repeats for p in c.sites.values())],
        disagreements=[*_names(compared, list(sites)), *(t for c in compared for t in _values(c))],
        suspicions=[text for column in compared for text in _figures(column)],
        times_to_events=timed,
    )


def _flags_censoring(name: str) -> bool | None:
    """Whether a yes in a column of this name means that no event happened. None if unclear.

    `no_relapse` means that and `no_show` does not. `relapse_free_status` is used in both ways.
    """
    *before, last = name_parts(name) or [""]
    negations = len(_NEGATIONS.intersection(before))
    if any(part.endswith("free") for part in before):
        return None
    if negations:
        is_plain = negations == 1 and before[-1] in _NEGATIONS and _CENSORING.fullmatch(last)
        return False if is_plain else None
    return last.endswith("free") or any(map(_CENSORING.fullmatch, [*before, last]))


def _label(text: str, columns: Mapping[str, JointColumn]) -> JointColumn:
    """Find the column that `--label` names as COLUMN or as COLUMN:KIND, and note that kind."""
    name, _, kind = text.rpartition(":")
    if matching([text], list(columns)) or not matching([name], list(columns)):
        return _named(text, columns)
    kinds = [own for own in LABEL_KINDS if "event" not in label_kind_named(own).settings]
    if kind not in kinds:
        raise UserError(
            f"--label {text}: the kind should be one of {listing(kinds, 20)}. "
            "For a time to an event, use --survival."
        )
    column = _named(name, columns)
    if column.chosen not in (None, kind):
        raise UserError(f"--label gives {name} two kinds, {column.chosen} and {kind}.")
    column.chosen = kind
    if not (column.has_classes or column.is_numeric):
        raise UserError(f"--label {text}: that kind needs numbers, and {name} holds words.")
    return column


def _named(name: str, columns: Mapping[str, JointColumn]) -> JointColumn:
    if not (found := matching([name], list(columns))):
        hint = " Repeat --label for each column." if "," in name else suggest(name, columns)
        raise UserError(f"No file has a column {name!r}.{hint}")
    return columns[found.pop()]


def _joined(sites: Mapping[str, TableDescription]) -> dict[str, JointColumn]:
    """Match the columns whatever their case, unless a site has two that differ only so."""
    twins: set[str] = set()
    for site in sites.values():
        last = {normalized_name(column.name): column.name for column in site.columns}
        twins |= {
            normalized_name(c.name) for c in site.columns if last[normalized_name(c.name)] != c.name
        }
    joined: dict[str, JointColumn] = {}
    for name, site in sites.items():
        for column in site.columns:
            key = (
                column.name
                if normalized_name(column.name) in twins
                else normalized_name(column.name)
            )
            joint = joined.setdefault(key, JointColumn(column.name))
            joint.sites[name] = column
            joint.rows[name] = column.numbers.count if column.numbers else site.rows
    return {column.name: column for column in joined.values()}


def _names(columns: Sequence[JointColumn], sites: Sequence[str]) -> Iterator[str]:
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


def _likeness(one: JointColumn, other: JointColumn) -> float:
    short, long = sorted((normalized_name(one.name), normalized_name(other.name)), key=len)
    return max(
        difflib.SequenceMatcher(None, short, long).ratio(), 0.8 * (len(short) > 2 and short in long)
    )


def _rival_codes(column: JointColumn) -> list[str]:
    measured = column.is_numeric and any(told.values == "many" for told in column.filled.values())
    return [] if measured else column.pooled.rival_codes(f"Column {column.name}")


def _values(column: JointColumn) -> Iterator[str]:
    title, filled = f"Column {column.name}", column.filled
    by_kind = {told.kind: site for site, told in filled.items()}
    codes = _rival_codes(column)
    yield from codes
    zeros = [
        site for site, told in filled.items() if told.categories == ["0"] and told.values == "one"
    ]
    if zeros and column.is_numeric and any(told.values == "many" for told in filled.values()):
        yield (
            f'{title} is 0 in every row at {listing(zeros)}. If that means "not measured", put '
            f"this line under [data]: {line_for_missing(Data(), column.name, 0)}"
        )
    if len(by_kind) > 1 and not codes:
        yield f"{title} has numbers at {by_kind['number']} and words at {by_kind['category']}."
    if not codes and column.content == "two values" and len(column.categories) > 2:
        yield f"{title} has two values at each site, but {listing(column.categories)} in all."


def _figures(column: JointColumn) -> Iterator[str]:
    title, filled = f"Column {column.name}", column.filled
    if not _rival_codes(column):
        yield from column.pooled.rival_units(title)
    for code in sorted({told.code for told in filled.values() if told.code is not None}):
        where = listing(site for site, told in filled.items() if told.code == code)
        yield (
            f"{title} has {code:.0f} at {where}, far from its other values. If that means "
            f'"not measured", add missing = [{json.dumps(int(code))}] under [data].'
        )
