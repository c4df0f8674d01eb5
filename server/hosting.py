"""Where a run's clients live, as far as the loop is concerned."""

from collections.abc import Mapping, Sequence

from fedpareto.federation.federation import Federation
from fedpareto.federation.protected_rounds import rounds_of
from fedpareto.federation.rounds import Rounds
from fedpareto.federation.sum_journal import SumJournal

from .folder import JOURNAL, RunFolder


class Hosting:
    """Clients in other processes. They save their own state, and may outlive the server.

    The memory back end has a subclass for the clients in its own process.
    """

    is_simulated = False
    checkpoint_seconds = 0.0
    """The least time between checkpoints. Other processes need one before each round."""

    def journal(self, folder: RunFolder) -> SumJournal:
        return SumJournal(folder.checkpoint / JOURNAL)

    def rounds(self, federation: Federation, journal: SumJournal) -> Rounds:
        return rounds_of(federation, journal)

    def save_clients(self, accepted: Sequence[Mapping[str, int]]) -> None:
        """Before a checkpoint, save what goes with each of its states' last accepted rounds."""
