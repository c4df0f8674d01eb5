"""What a draft must settle about its labels: which class is positive, and what gives one away."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from fedpareto.core.errors import UserError, listing, printable
from fedpareto.core.spelling import matching, normalized_name
from fedpareto.data.tables.arrays import Flags
from fedpareto.data.tables.events import is_plain_outcome, uneven_follow_up
from fedpareto.data.tables.giveaways import Values, giveaways_among
from fedpareto.data.tables.identifiers import name_parts
from fedpareto.data.tables.labels import APART, never_beside
from fedpareto.data.tables.table import Table
from fedpareto.objectives.kinds import label_kind_named
from fedpareto.objectives.positive import positive_class

from .survey import JointColumn, Survey

log = logging.getLogger(__name__)

_KNOWN_ON_ARRIVAL = {"age", "sex", "gender", "race", "ethnicity", "years", "code", "concept", "id"}
"""A name of only these words is that of no outcome."""


def without_giveaways(found: Survey, samples: Sequence[Table]) -> Survey:
    """Leave out each feature that gives a label away at some site whose rows are at hand."""
    outcomes = [(label, label.has_classes) for label in found.labels]
    for one in found.times_to_events:
        outcomes += [(one.time, False), (one.event, True)]
    features = [(column, not column.is_numeric) for column in found.features]
    reasons = {}
    for sample in samples:
        for feature, label in giveaways_among(_values(sample, features), _values(sample, outcomes)):
            reasons[feature] = f"giving {label} away"
    early = [name for name in reasons if set(name_parts(name)) <= _KNOWN_ON_ARRIVAL]
    for name in early:
        text = (
            f"Column {name} is {reasons.pop(name)}: it alone tells nearly every row's label. By "
            "its name it is known in advance, so the draft keeps it. If not, take it out of "
            "data.features and data.known_in_advance."
        )
        log.warning("%s", printable(text))
    found = replace(found, known_in_advance=early)
    if not reasons:
        return found
    advice = (
        "A column that alone tells nearly every row's label is most often known only after the "
        "outcome. If it is known before, list it in data.features and in data.known_in_advance."
    )
    kept = [column for column in found.features if column.name not in reasons]
    if not kept:
        raise UserError(
            printable(f"Nothing is left to learn from but {listing(reasons)}. {advice}")
        )
    log.warning("%s", printable(f"The draft leaves out {listing(reasons)}. {advice}", 5000))
    return replace(found, features=kept, left_out=found.left_out | reasons)


def without_strangers(found: Survey, samples: Sequence[Table]) -> Survey:
    """Leave out each feature that never meets a label, at any site whose rows are at hand."""
    outcomes = [*found.labels, *(one.event for one in found.times_to_events)]
    apart = []
    for sample in samples:
        features, labels = (_known(sample, columns) for columns in (found.features, outcomes))
        if labels:
            apart.append(set(never_beside(features, labels.values())))
    names = set.intersection(*apart) if apart else set()
    kept = [column for column in found.features if column.name not in names]
    if not kept:
        raise UserError(printable(f"Every feature {APART}"))
    for name in sorted(names):
        log.warning("%s", printable(f"Column {name} {APART}"))
    reasons = dict.fromkeys(sorted(names), "never beside a label")
    return replace(found, features=kept, left_out=found.left_out | reasons)


def require_even_follow_up(found: Survey, samples: Sequence[Table]) -> None:
    for one, sample in itertools.product(found.times_to_events, samples):
        values = _values(sample, [(one.time, False), (one.event, True)])
        if len(values) == 2:
            times, events = (own.cells for own in values.values())
            outcomes = np.where(np.isnan(events), -1, np.unique(events, return_inverse=True)[1])
            fault = uneven_follow_up(
                ~np.isnan(times), outcomes, time=one.time.name, event=one.event.name
            )
            if fault:
                raise UserError(printable(f"{sample.origin}: {fault}"))


def _known(sample: Table, columns: Iterable[JointColumn]) -> dict[str, Flags]:
    values = _values(sample, ((column, False) for column in columns))
    return {name: ~np.isnan(own.cells) for name, own in values.items()}


def _values(sample: Table, columns: Iterable[tuple[JointColumn, bool]]) -> dict[str, Values]:
    """Return those columns that the sample has. Each comes with whether it holds classes."""
    found = {}
    for column, has_classes in columns:
        for name in matching([column.name], [*sample.numbers, *sample.words]):
            if name in sample.numbers:
                found[column.name] = Values(sample.numbers[name], has_classes)
            else:
                found[column.name] = Values.of_codes(sample.words[name].codes)
    return found


def choose_positives(found: Survey, samples: Sequence[Table], stated: Sequence[str]) -> None:
    """Give each label of two classes its positive one. `stated` has the user's, as LABEL=CLASS."""
    labels = [own for own in found.labels if "positive" in label_kind_named(own.kind).settings]
    events = [one.event for one in found.times_to_events]
    for text in stated:
        _take_stated(text, [*labels, *events])
    for one in found.times_to_events:
        event = one.event
        is_plain = all(map(is_plain_outcome, event.classes))
        if event.positive is None and (one.is_doubtful or not is_plain):
            event.positive = None if one.is_doubtful else positive_class(event.classes)
            if event.positive is None:
                raise UserError(
                    printable(
                        f"Which value of {event.name} is the event: {' or '.join(event.classes)}? "
                        f"Say so with --positive {event.name}=VALUE."
                    )
                )
    for label in labels:
        if label.positive is None and len(label.classes) == 2:
            label.positive = positive_class(label.classes) or _rarer_class(label, samples)


def _take_stated(text: str, labels: Sequence[JointColumn]) -> None:
    for label in labels:
        for value in label.classes:
            name, _, rest = text.partition("=")
            if normalized_name(f"{name.strip()}={normalized_name(rest)}") == normalized_name(
                f"{label.name}={value}"
            ):
                label.positive = value
                return
    choices = [f"{label.name}={value}" for label in labels for value in label.classes]
    mend = (
        f"It should be one of {listing(choices, 20)}." if choices else "No label has two classes."
    )
    raise UserError(printable(f"--positive {text} names no class of a label. {mend}"))


def _rarer_class(label: JointColumn, samples: Sequence[Table]) -> str:
    counts = np.zeros(2, np.int64)
    for sample in samples:
        for name in matching([label.name], list(sample.words)):
            codes = sample.words[name].recoded(label.classes)
            counts += np.bincount(codes[codes >= 0], minlength=2)
    first, second = label.classes
    if not counts.any():
        raise UserError(
            printable(
                f"Which class of {label.name} is the positive one, that the model should find: "
                f"{first} or {second}? Say so with --positive {label.name}=CLASS."
            )
        )
    rarer = label.classes[counts.argmin()]
    text = (
        f"The draft takes {rarer} for the positive class of {label.name}, as the rarer one. If the "
        "model should find the other, change positive in [objectives]."
    )
    log.warning("%s", printable(text))
    return rarer
