"""Which sites entered each sum of a private run's latest round.

Sites answer a round's request only once, and what the server asks next follows from the sum. So
a round that is played again, as after a restart, must sum over the very same sites.
"""

from collections.abc import Sequence
from pathlib import Path

from fedpareto.core.errors import UserError
from fedpareto.core.protocol.messages import Phase
from fedpareto.core.storage import blaming, read_json, write_json


class SumJournal:
    """Without a `path` it is kept in memory, for a run whose sites end with its server."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._latest = 0
        self._sites: dict[str, list[str]] = {}
        if path and path.exists():
            with blaming(path):
                stored = read_json(path)
                self._latest, self._sites = int(stored["round"]), dict(stored["sites"])

    def require_ahead(self, played: int) -> None:
        if self._latest > played + 1:
            raise UserError(
                f"The sites have answered round {self._latest}, and a private run cannot go back "
                f"to round {played + 1}. To go on from its model, start a new run with start_from."
            )

    def sites(self, round: int, phase: Phase) -> list[str] | None:
        return self._sites.get(f"{phase} {round}")

    def fix(self, round: int, phase: Phase, names: Sequence[str]) -> None:
        if round > self._latest:
            self._latest, self._sites = round, {}
        self._sites[f"{phase} {round}"] = sorted(names)
        if self._path:
            write_json(self._path, {"round": self._latest, "sites": self._sites})
