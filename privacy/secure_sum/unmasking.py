"""The server's part in a secure sum: it adds masked words, and reads the means."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

import numpy as np

from fedpareto.core.errors import listing, printable
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Card, Masked
from fedpareto.privacy.sums import Block, Blocks, label_of, ring_of, shares_of

from .masks import Words

T = TypeVar("T")


class UnreadableSum(Exception):
    """A sum that cannot be read. It is never asked for again with other sites."""


class SecureSum:
    """Takes the masked reply of each site that has a card, in any order."""

    def __init__(self, cards: Sequence[Card], job: ClientJob, *, by_rows: bool) -> None:
        self.cards = list(cards)
        self.answered: set[str] = set()
        self._by_name = {card.name: card for card in cards}
        self._shares = shares_of(cards, job, by_rows)
        self._totals: dict[str, Words] = {}
        self._unfit: list[str] = []

    def add(self, name: str, reply: Masked) -> None:
        words = reply.words.numpy().view(np.uint64)
        self.answered.add(name)
        for text, (_, size) in self._by_name[name].blocks.items():
            if text in self._shares:
                ring = ring_of(label_of(text))
                part, words = np.split(words, [min((size + 1) * ring.width, len(words))])
                if len(part) != (size + 1) * ring.width or len(part) != len(
                    self._totals.get(text, part)
                ):
                    self._unfit.append(name)
                    return
                if text in self._totals:
                    ring.add(self._totals[text], part)
                else:
                    self._totals[text] = part.copy()

    def read(self, unpack: Callable[[Blocks], T]) -> T:
        """Hand each block's mean to `unpack`. A site can spoil a sum, and its mask hides which."""
        if absent := self._by_name.keys() - self.answered:
            raise UnreadableSum(f"{listing(sorted(absent))} did not send its part of the sum")
        if self._unfit:
            raise UnreadableSum(f"the numbers of {listing(self._unfit)} do not fit the others'")
        means = Blocks()
        for text, words in self._totals.items():
            ring = ring_of(label := label_of(text))
            if words[-ring.width :].any():
                raise UnreadableSum("the masks do not cancel")
            weight = sum(self._by_name[name].blocks[text][0] for name in self._shares[text])
            means[label] = Block(ring.decode(words[: -ring.width]), weight)
        try:
            return unpack(means)
        except (ValueError, LookupError, ArithmeticError, TypeError) as error:
            raise UnreadableSum("the sum does not fit the task") from error

    def sitting_out(self, kinds: Collection[str]) -> Iterator[str]:
        """Yield a warning for each of these kinds of block that has too few holders."""
        holders = Counter(text for card in self.cards for text in card.blocks)
        for text in (text for text in holders if text not in self._shares):
            kind, *names = label_of(text)
            if kind in kinds:
                yield printable(
                    f"The {kind} of {listing(names)} cannot be summed: only {holders[text]} of "
                    "the sites can give any, fewer than privacy.min_sites. Declare it in "
                    "[data.ranges]."
                )
