"""A site's record of every job that it was offered, and of everything that left it."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedpareto.core.errors import cannot_write
from fedpareto.core.storage import FORMAT

FILE = "audit.jsonl"


@dataclass(frozen=True)
class AuditLog:
    """audit.jsonl in a state folder. It is appended to, and never rewritten."""

    folder: Path

    def write(self, run: str | None, kind: str, size: int, **details: Any) -> None:
        """Put a line on the disk. Whoever sends something calls this first."""
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = {"format": FORMAT, "time": time, "run": run, "kind": kind, "bytes": size, **details}
        try:
            with (self.folder / FILE).open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                torn = file.read(1) not in (b"", b"\n")  # a power cut may have left half a line
                file.write(b"\n" * torn + json.dumps(line).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise cannot_write(f"Nothing may leave, since {self.folder / FILE}", error) from error

    def lines(self) -> Iterator[dict[str, Any]]:
        if (self.folder / FILE).exists():
            with (self.folder / FILE).open("rb") as file:
                for text in file:
                    with suppress(ValueError):
                        yield json.loads(text)
