"""How `Sums` enter a secure sum: each array is a block, masked under its own label."""

import json
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction

from pydantic import TypeAdapter

from fedpareto.core.protocol.messages import Card
from fedpareto.core.settings.sections import Shared
from fedpareto.core.sums import Label

from .masks import NARROW, WIDE, Ring

_LABEL = TypeAdapter(Label)
_WIDE_KINDS = ("moments", "loss", "mean", "labels")
"""These few numbers may have any size. All others are summed in the narrow ring."""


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
    """Give each holder's share of each block. A block with too few holders sits out.

    Parts of one noise must add up as they are, so then each share is 1, whatever the server asks.
    """
    assert job.privacy is not None
    holders: dict[str, dict[str, int]] = defaultdict(dict)
    for card in cards:
        for text, (weight, _) in card.blocks.items():
            holders[text][card.name] = weight if by_rows else 1
    shares = {}
    for text, weights in holders.items():
        if job.shares_noise:
            shares[text] = dict.fromkeys(weights, Fraction(1))
        elif job.noisy or len(weights) >= job.privacy.min_sites:
            total = sum(weights.values())
            shares[text] = {name: Fraction(weight, total) for name, weight in weights.items()}
    return shares
