"""How long the opening of a run waits for clients that have not come."""

import logging
import time

from fedpareto.core.errors import NoQuorum, UserError, listing
from fedpareto.core.protocol.nodes import NamedNodes
from fedpareto.core.settings import Experiment
from fedpareto.core.warning_log import WarningLog
from fedpareto.federation.exchange import Nodes

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
LEAST_JOIN_SECONDS = 120
"""A client loads its data while it joins, which may take longer than a round."""


class Arrivals:
    """With `needs_all`, a run never starts without a client, whatever `min_clients` says."""

    def __init__(
        self, experiment: Experiment, grid: Nodes, *, warnings: WarningLog, needs_all: bool
    ) -> None:
        self.join_seconds = max(experiment.timeout, LEAST_JOIN_SECONDS)
        self._experiment = experiment
        self._grid = grid
        self._warnings = warnings
        self._needs_all = needs_all
        self._began = time.monotonic()
        self._announced = 0
        self._refused: dict[str, tuple[float, str]] = {}
        """When and why each client was first refused."""

    def note_refusal(self, name: str, reason: str) -> None:
        self._refused.setdefault(name, (time.monotonic(), reason))

    def wait(self, count: int, *, absent: set[str], present: int) -> bool:
        """Pause for so many more clients, and return whether to keep waiting.

        `absent` has their names, where those are known.
        """
        if count <= 0:
            return False
        whom = listing(sorted(absent)) or f"{count} more"
        waited = time.monotonic() - self._began
        if not isinstance(self._grid, NamedNodes):
            if len(self._refused) >= count or waited > self.join_seconds:
                # A Flower node that has failed stays failed.
                raise UserError(f"The run cannot start without {whom}.{self._first_refusal()}")
        elif self._may_start_without(count, absent=absent, present=present):
            self._warnings.add(f"The run starts without {whom}, which may still join later.")
            return False

        limit = self._experiment.give_up_after
        in_process = isinstance(self._grid, NamedNodes) and self._grid.in_process
        if limit is not None and waited > limit and not in_process:
            raise NoQuorum(
                f"The run has waited for {whom} for give_up_after = {limit:g} s. Start them first, "
                "or raise that key, and give the same command again."
            )
        if self._announced != count and (not self._announced or count <= 3):
            log.info("Waiting for %s.", whom)
        self._announced = count
        time.sleep(POLL_SECONDS)
        return True

    def _may_start_without(self, count: int, *, absent: set[str], present: int) -> bool:
        """Clients that were refused get a timeout to come back, if the others make a quorum."""
        if self._needs_all or present < (self._experiment.min_clients or count):
            return False
        times = [when for name, (when, _) in self._refused.items() if name in absent or not absent]
        return len(times) >= count and time.monotonic() - max(times) > self._experiment.timeout

    def _first_refusal(self) -> str:
        for name, (_, reason) in self._refused.items():
            return f" {name}: {reason}"
        return ""
