"""Numbers as integers that wrap around, and the pairwise masks that cancel in their sum.

The masks are those of Bonawitz et al. (CCS 2017), without the recovery of dropouts.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]
_CHUNK = 2**14
"""So many words are masked at a time, so that they stay in the processor's cache."""
_ZEROS = memoryview(bytes(8 * _CHUNK))


class Keystream:
    """The words of AES-256-CTR. A key must serve one stream only."""

    def __init__(self, key: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        self._cipher = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()

    def fill(self, words: Words) -> Words:
        for start in range(0, len(words), _CHUNK):
            part = words[start : start + _CHUNK]
            self._cipher.update_into(_ZEROS[: part.nbytes], part.view(np.uint8).data)
        return words


class Ring(ABC):
    """Fixed-point numbers of `width` words each. A mean of numbers below `limit` cannot wrap."""

    width: int
    limit: float

    @abstractmethod
    def encode(self, values: Any, share: Fraction) -> Words:
        """Return the words of each value times the share."""

    @abstractmethod
    def decode(self, words: Words) -> Any: ...

    @abstractmethod
    def add(self, total: Words, words: Words, sign: int = 1) -> None:
        """Add or subtract in place."""

    def holds(self, values: Any) -> bool:
        values = np.asarray(values)
        return not values.size or bool(-self.limit < values.min() <= values.max() < self.limit)

    def mask(self, words: Words, keys: Iterable[tuple[bytes, int]]) -> None:
        """Add each key's stream in place, with its sign."""
        streams = [(Keystream(key), sign) for key, sign in keys]
        buffer = np.empty(min(len(words), _CHUNK), np.uint64)
        for start in range(0, len(words), _CHUNK):
            part = words[start : start + _CHUNK]
            for stream, sign in streams:
                self.add(part, stream.fill(buffer[: len(part)]), sign)


class Narrow(Ring):
    """Modulo 2⁶⁴ at scale 2³⁶, for vectors."""

    width, limit = 1, 2.0**26

    def encode(self, values: Any, share: Fraction) -> Words:
        scaled = np.multiply(values, float(share) * 2.0**36, dtype=np.float64)
        words: Words = np.rint(scaled, out=scaled).astype(np.int64).view(np.uint64)
        return words

    def decode(self, words: Words) -> NDArray[np.float64]:
        return np.multiply(words.view(np.int64), 2.0**-36, dtype=np.float64)

    def add(self, total: Words, words: Words, sign: int = 1) -> None:
        (np.add if sign > 0 else np.subtract)(total, words, out=total)


class Wide(Ring):
    """Modulo 2²⁵⁶ at scale 2⁹⁶, for a few numbers of any size. It decodes to exact fractions."""

    width, limit = 4, 2.0**158

    def encode(self, values: Any, share: Fraction) -> Words:
        return self._words(round(Fraction(value) * share * 2**96) for value in values)

    def decode(self, words: Words) -> list[Fraction]:
        return [Fraction(number, 2**96) for number in self._numbers(words)]

    def add(self, total: Words, words: Words, sign: int = 1) -> None:
        pairs = zip(self._numbers(total), self._numbers(words), strict=True)
        total[:] = self._words(first + sign * second for first, second in pairs)

    def _words(self, numbers: Iterable[int]) -> Words:
        joined = b"".join((number % 2**256).to_bytes(32, "little") for number in numbers)
        return np.frombuffer(joined, np.uint64).copy()

    def _numbers(self, words: Words) -> list[int]:
        return [int.from_bytes(row, "little", signed=True) for row in words.reshape(-1, 4)]


NARROW, WIDE = Narrow(), Wide()
