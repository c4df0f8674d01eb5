"""A simulated client's vectors by round. They reach its folder only when the run checkpoints."""

from collections.abc import Collection, Sequence
from pathlib import Path

from fedpareto.core.storage import make_folder
from fedpareto.training.round_store import PersonalModel, RoundStore

from .round_table import RoundTable


class BufferedStore(RoundStore):
    """Keeps the vectors in a `table` that all clients share, in which this one has its `place`."""

    def __init__(self, folder: Path, stem: str, *, table: RoundTable, place: int) -> None:
        super().__init__(folder, stem)
        self.table = table
        self.place = place
        self._written: Collection[int] = ()
        self._checkpointed: Sequence[int] | None = None

    def get(self, round: int) -> PersonalModel | None:
        return self.table.get(self.place, round) or super().get(round)

    def keep(self, round: int, model: PersonalModel, older: Sequence[int]) -> None:
        self.table.put(self.place, round, model, list(older))

    def close(self, rounds: Sequence[int]) -> None:
        self.flush(rounds)
        super().close(rounds)

    def resume(
        self, accepted: int, *, round: int, size: int, name: str
    ) -> tuple[PersonalModel | None, list[str]]:
        if not accepted:
            return None, []
        return super().resume(accepted, round=round, size=size, name=name)

    def flush(self, rounds: Sequence[int]) -> None:
        """Write these rounds' vectors, beside those that the last checkpoint names."""
        found = {}
        if len(self.table.parameters):
            found = {round: self.table.get(self.place, round) for round in rounds}
        unsaved = {at: model for at, model in found.items() if model and at not in self._written}
        for round, model in unsaved.items():
            make_folder(self._folder)
            self._write(round, model, sync=False)
        self._written = [round for round, model in found.items() if model]
        if unsaved and self._checkpointed is not None:
            self._prune([*rounds, *self._checkpointed])
        self._checkpointed = rounds
