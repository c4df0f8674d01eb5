"""Vectors that a client keeps from round to round: its personal model, and its update's state.

Each is stored under the round that made it. The one that the server last accepted stays until a
later one is accepted, so a round that is played twice starts from the same place.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from fedpareto.core.errors import UserError
from fedpareto.core.storage import read_tensors, tensor_bytes, write_atomic

_ROUNDS_UNDONE = 2
"""A run that diverges takes back the round that showed it, and the one before."""


@dataclass(frozen=True)
class PersonalModel:
    """A client's own vectors. The state of a local update has this form too, with no buffers."""

    parameters: Tensor
    buffers: Tensor


class RoundStore:
    """The files STEM-ROUND.safetensors of one state folder."""

    def __init__(self, folder: Path, stem: str) -> None:
        self._folder = folder
        self._stem = stem

    def path(self, round: int) -> Path:
        return self._folder / f"{self._stem}-{round}.safetensors"

    def get(self, round: int) -> PersonalModel | None:
        path = self.path(round)
        return PersonalModel(**read_tensors(path)[0]) if path.exists() else None

    def keep(self, round: int, model: PersonalModel, older: Sequence[int]) -> None:
        """Store a round's vectors, and keep only these older rounds' beside them."""
        self._write(round, model, sync=True)
        self._prune([round, *older])

    def close(self, rounds: Sequence[int]) -> None:
        """At the end of a run, leave just these rounds' files."""
        self._prune(rounds)

    def forget_from(self, round: int) -> None:
        """Delete the files of this round and of later ones."""
        self._prune([earlier for earlier in self._stored_rounds() if earlier < round])

    def resume(
        self, accepted: int, *, round: int, size: int, name: str
    ) -> tuple[PersonalModel | None, list[str]]:
        """Return the vectors to go on from, if there are any yet, and warnings that use `name`.

        If they are not those that the server names, the newest sound ones take their place.
        """
        model = self._sound(accepted, size)
        if model:
            return model, []
        path = self.path(accepted)
        if path.exists():
            trouble = "is damaged, and was set aside"
            path.replace(_aside(path, "damaged"))
        elif _aside(path, "diverged").exists():
            trouble = "has diverged, and was set aside"
        else:
            trouble = "is missing, as when the server's run folder is an older copy"
        stored = self._stored_rounds()
        if not accepted and max(stored, default=0) <= round + _ROUNDS_UNDONE:
            return None, []
        told = f"its {path.name} {trouble}."
        for other in stored:
            model = self._sound(other, size)
            if model:
                self._write(accepted, model, sync=True)
                return model, [f"{told} It goes on from its {name} of round {other}."]
        return None, [f"{told} It has no other {name}, and starts afresh."]

    def set_aside(self, has_diverged: Callable[[PersonalModel], bool]) -> None:
        """Move the files that have diverged out of the way, so that none is built on."""
        for path in map(self.path, self._stored_rounds()):
            with suppress(UserError):  # a damaged one is named when it is needed
                if has_diverged(PersonalModel(**read_tensors(path)[0])):
                    path.replace(_aside(path, "diverged"))

    def erase(self) -> None:
        """Delete all rounds' files, also those that were set aside."""
        for path in self._folder.glob(f"*{self._stem}-*.safetensors"):
            path.unlink()

    def _sound(self, round: int, size: int) -> PersonalModel | None:
        with suppress(UserError):
            model = self.get(round)
            if model and len(model.parameters) == size:
                return model
        return None

    def _write(self, round: int, model: PersonalModel, *, sync: bool) -> None:
        write_atomic(self.path(round), tensor_bytes(vars(model), {}), sync=sync)

    def _prune(self, kept: Sequence[int]) -> None:
        for round in set(self._stored_rounds()).difference(kept):
            self.path(round).unlink()

    def _stored_rounds(self) -> list[int]:
        """List the rounds that have a file, newest first. An operator's own copies do not count."""
        paths = self._folder.glob(f"{self._stem}-*.safetensors")
        found = (re.fullmatch(f"{self._stem}-(0|[1-9][0-9]*)", path.stem) for path in paths)
        return sorted((int(match[1]) for match in found if match), reverse=True)


def _aside(path: Path, why: str) -> Path:
    return path.with_name(f"{why}-{path.name}")
