"""A site's record of every job that it was offered, and of everything that left it."""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedpareto.core.errors import cannot_write, listing
from fedpareto.core.storage import owners_only, sealed, unsealed

log = logging.getLogger(__name__)

FILE = "audit.jsonl"


@dataclass(frozen=True)
class AuditLog:
    """audit.jsonl in a state folder. It is appended to, and never rewritten.

    Reading it adds to `warnings`, if a line is damaged.
    """

    folder: Path
    warnings: list[str] = field(default_factory=list)

    def write(self, run: str | None, kind: str, size: int, **details: Any) -> None:
        """Put a line on the disk. Whoever sends something calls this first."""
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = sealed({"time": time, "run": run, "kind": kind, "bytes": size, **details})
        try:
            with open(self.folder / FILE, "a+b", opener=owners_only) as file:
                file.seek(max(file.tell() - 1, 0))
                torn = file.read(1) not in (b"", b"\n")  # a power cut may have left half a line
                file.write(b"\n" * torn + json.dumps(line).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise cannot_write(f"Nothing may leave, since {self.folder / FILE}", error) from error

    def lines(self) -> Iterator[dict[str, Any]]:
        """Yield the sound lines. One damaged line must not hide the others."""
        path, damaged = self.folder / FILE, []
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, text in enumerate(file, 1):
                try:
                    yield unsealed(path, text)
                except ValueError:
                    damaged.append(number)
        if damaged:
            self.warnings.append(
                f"{path} is damaged in line {listing(damaged)}, or a power cut tore it. More may "
                "have left this site than is listed."
            )
            log.warning("%s", self.warnings[-1])
