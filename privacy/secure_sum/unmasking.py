"""The server's part in a secure sum: it adds masked words, and reads the means."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from fedpareto.core.errors import listing
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Card, Masked
from fedpareto.core.sums import Label, Sums, Weighted

from .blocks import label_of, ring_of, shares_of
from .masks import Words


class UnreadableSum(Exception):
    """A sum that cannot be read. It is never asked for again with other sites."""


@contextmanager
def reading_a_sum() -> Iterator[None]:
    """Masked numbers cannot be checked site by site, so their sum may be of any shape."""
    try:
        yield
    except (ValueError, LookupError, ArithmeticError, TypeError) as error:
        raise UnreadableSum("the sum does not fit the task") from error


class SecureSum:
    """Takes the masked reply of each site that has a card, in any order."""

    def __init__(self, cards: Sequence[Card], job: ClientJob, *, by_rows: bool) -> None:
        self._cards = {card.name: card for card in cards}
        self._shares = shares_of(cards, job, by_rows)
        self._answered: set[str] = set()
        self._totals: dict[str, Words] = {}
        self._unfit: list[str] = []

    def add(self, site: str, reply: Masked) -> None:
        self._answered.add(site)
        words = reply.words.numpy().view(np.uint64)
        for text, (_, size) in self._cards[site].blocks.items():
            if text not in self._shares:
                continue
            ring = ring_of(label_of(text))
            length = (size + 1) * ring.width  # each block ends in a zero
            block = words[:length]
            words = words[length:]
            total = self._totals.get(text)
            if len(block) != length or (total is not None and len(total) != length):
                self._unfit.append(site)
                return
            if total is None:
                self._totals[text] = block.copy()
            else:
                ring.add(total, block)

    def read(self) -> Sums:
        """Return each block's mean. A site can ruin a sum, and its mask hides which."""
        absent = self._cards.keys() - self._answered
        if absent:
            raise UnreadableSum(f"{listing(sorted(absent))} did not send its part of the sum")
        if self._unfit:
            raise UnreadableSum(f"the numbers of {listing(self._unfit)} do not fit the others'")
        means = Sums()
        for text, words in self._totals.items():
            label = label_of(text)
            ring = ring_of(label)
            if words[-ring.width :].any():
                raise UnreadableSum("the masks do not cancel")
            weight = sum(self._cards[site].blocks[text][0] for site in self._shares[text])
            values = ring.decode(words[: -ring.width])
            total_share = sum(self._shares[text].values())
            if total_share != 1:  # the sites sent plain sums
                values = np.divide(values, float(total_share))
            means[label] = Weighted(values, weight)
        return means

    def left_out(self) -> dict[Label, int]:
        """Count the holders of each block that has too few to be summed."""
        holders = Counter(text for card in self._cards.values() for text in card.blocks)
        return {
            label_of(text): count for text, count in holders.items() if text not in self._shares
        }
