"""A reply as labelled blocks of numbers, and the pooled reply that their means make up.

Each block is averaged over the sites that hold it, and is masked under its own label.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter

from fedpareto.core.protocol import messages
from fedpareto.core.protocol.messages import Card
from fedpareto.core.protocol.scores import AUC_BINS, Score
from fedpareto.core.settings.sections import Shared
from fedpareto.core.task import Moments
from fedpareto.objectives.follow_up import CELLS
from fedpareto.privacy.secure_sum.masks import NARROW, WIDE, Ring

Label = tuple[str, ...]
_LABEL = TypeAdapter(Label)
_WIDE_KINDS = ("moments", "loss", "mean", "labels")
_HISTOGRAMS = ("negatives", "positives")


class Block(NamedTuple):
    """A site's values with its weight, or their mean over sites with the summed weight."""

    values: Any
    weight: int = 1


Blocks = dict[Label, Block]


def text_of(label: Label) -> str:
    return json.dumps(label)


def label_of(text: str) -> Label:
    return _LABEL.validate_json(text)


def is_label(text: str) -> bool:
    try:
        return bool(label_of(text))
    except ValueError:
        return False


def ring_of(label: Label) -> Ring:
    return WIDE if label[0] in _WIDE_KINDS else NARROW


def shares_of(cards: Sequence[Card], job: Shared, by_rows: bool) -> dict[str, dict[str, Fraction]]:
    """Give each holder's share of each block. A block with too few holders sits out."""
    assert job.privacy is not None
    holders: dict[str, dict[str, int]] = defaultdict(dict)
    for card in cards:
        for text, (weight, _) in card.blocks.items():
            holders[text][card.name] = weight if by_rows else 1
    shares = {}
    for text, weights in holders.items():
        if job.noisy or len(weights) >= job.privacy.min_sites:
            total = sum(weights.values())
            shares[text] = {name: Fraction(weight, total) for name, weight in weights.items()}
    return shares


def of_columns(reply: messages.Description) -> Blocks:
    blocks: Blocks = {}
    for name, summary in reply.columns.items():
        if found := summary.moments:
            total = Fraction(found.mean) * found.count
            squares = Fraction(found.squares) + total * Fraction(found.mean)
            blocks["moments", name] = Block([found.count, total, squares])
    return blocks


def pooled_columns(means: Blocks) -> dict[str, Moments]:
    found = {}
    for (_, name), ((count, total, squares), sites) in means.items():
        mean = total / count
        spread = float(max(squares - total * mean, 0) * sites)
        found[name] = Moments(count=round(count * sites), mean=float(mean), squares=spread)
    return found


def of_counts(reply: messages.Counts, features: Sequence[str]) -> Blocks:
    return {
        **{("gaps", name): Block([name in reply.gaps]) for name in features},
        **{("histogram", name): Block(counts) for name, counts in reply.histograms.items()},
        **{("classes", name): Block(counts) for name, counts in reply.classes.items()},
    }


def pooled_counts(means: Blocks) -> messages.Counts:
    def counts(kind: str) -> dict[str, list[int]]:
        return {label[1]: _counts(block) for label, block in means.items() if label[0] == kind}

    gaps = [name for name, [sites] in counts("gaps").items() if sites]
    return messages.Counts(histograms=counts("histogram"), gaps=gaps, classes=counts("classes"))


def of_update(
    reply: messages.Update | messages.NoisyUpdate,
    rows: int,
    labelled: Mapping[str, int],
    by_objective: bool,
) -> Blocks:
    """Here, an update's `buffers` are their change, so that a constant one is exact."""
    vectors, blocks = reply.updates.numpy(), Blocks()
    if by_objective:
        for name, vector in zip(labelled, vectors, strict=True):
            blocks["update", name] = Block(vector, labelled[name])
    elif vectors.size:
        blocks["update",] = Block(vectors[0], rows)
    if isinstance(reply, messages.Update):
        blocks |= {("loss", s): Block([loss], labelled[s]) for s, loss in reply.losses.items()}
        if len(reply.buffers):
            blocks["buffers",] = Block(reply.buffers.numpy(), rows)
    return blocks


def of_evaluation(reply: messages.Evaluation) -> Blocks:
    return {
        (kind, which, objective, split, *rest): Block(values, score.rows)
        for which, by_objective in reply.scores.items()
        for objective, by_split in by_objective.items()
        for split, score in by_split.items()
        for (kind, *rest), values in _parts(score)
    }


def pooled_evaluation(means: Blocks) -> messages.Evaluation:
    scores: dict[str, Any] = {}
    for (kind, which, objective, split, *rest), block in means.items():
        by_split = scores.setdefault(which, {}).setdefault(objective, {})
        fields = by_split.setdefault(split, {"rows": 0, "means": {}})
        fields["rows"] = max(fields["rows"], block.weight)
        if kind == "mean":
            fields["means"][rest[0]] = float(block.values[0])
        elif kind == "labels":
            centre, square = block.values
            fields[kind] = float(centre), float(max(square - centre**2, 0))
        elif kind == "ranking_lost":
            fields[kind] = float(block.values[0]) * block.weight
        elif kind in (*_HISTOGRAMS, "follow_up"):
            fields[kind] = {at: count for at, count in enumerate(_counts(block)) if count}
        elif kind == "confusion":
            fields[kind] = np.reshape(_counts(block), (int(len(block.values) ** 0.5), -1)).tolist()
        else:
            fields[kind] = _counts(block)
    return messages.Evaluation.model_validate({"scores": scores})


def of_noisy_scores(vectors: Mapping[str, Any]) -> Blocks:
    return {("scores", name): Block(vector) for name, vector in vectors.items()}


def _parts(score: Score) -> Iterator[tuple[Label, Any]]:
    """Counts go as shares of the rows, so that their mean by rows is the pooled share."""
    yield from ((("mean", name), [value]) for name, value in score.means.items())
    if score.labels:
        centre, variance = map(Fraction, score.labels)
        yield ("labels",), [centre, variance + centre**2]
    for kind in ("totals", "hits", "confusion", "close_pairs"):
        if counts := getattr(score, kind):
            yield (kind,), np.ravel(counts) / score.rows
    if score.totals or score.close_pairs:  # all sites give the same blocks, whatever they withhold
        yield ("merged",), np.divide(score.merged, score.rows)
        yield ("ranking_lost",), [score.ranking_lost / score.rows]
    for kind in _HISTOGRAMS if score.totals and "brier" in score.means else ():
        bins = getattr(score, kind)
        yield (kind,), _dense(bins, AUC_BINS) / score.rows
    if score.close_pairs:
        yield ("follow_up",), _dense(score.follow_up, CELLS) / score.rows


def _dense(cells: Mapping[int, int], size: int) -> Any:
    return np.bincount(np.fromiter(cells, int), list(cells.values()), size)


def _counts(block: Block) -> list[int]:
    counts: list[int] = np.rint(block.values * block.weight).astype(int).tolist()
    return counts
