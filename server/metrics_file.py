"""metrics.jsonl. Its lines stay plain, and the checkpoint holds their checksum."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedpareto.core.errors import UserError
from fedpareto.core.storage import checksum, unreadable


class Checksums:
    """The checksum of the first n lines, for each n. Each is of the one before and of a line."""

    def __init__(self, lines: Iterable[bytes] = ()) -> None:
        self._chain = [""]
        for line in lines:
            self.add(line)

    def add(self, line: bytes) -> None:
        self._chain.append(checksum(self._chain[-1].encode() + line.strip()))

    def of_first(self, count: int) -> str:
        return self._chain[count]


def as_line(metrics: Mapping[str, Any]) -> bytes:
    return json.dumps(metrics).encode() + b"\n"


def read_lines(file: Path, rounds: int = 0, expected: str | None = None) -> list[dict[str, Any]]:
    """Read the lines, of which the first `rounds` must have the `expected` checksum.

    A line that is still being written is left out.
    """
    try:
        whole = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
        lines = [line for line in whole if line.strip()]
        if expected is not None and len(lines) < rounds:
            raise too_short(file, len(lines), rounds)
        if expected is not None and Checksums(lines[:rounds]).of_first(rounds) != expected:
            raise ValueError("its checksum is wrong")
        return [json.loads(line) for line in lines]
    except (OSError, ValueError) as error:
        raise unreadable(file, error) from error


def too_short(file: Path, lines: int, rounds: int) -> UserError:
    return UserError(
        f"{file} has {lines} of the run's {rounds} rounds. Restore it from a newer copy, or start "
        "a new run with start_from."
    )
