"""A private site's memory of one run: its secret, and what it has answered in the latest round.

It gives one answer for each round and phase. The answer is on disk before it leaves, so a request
that comes again gets the same bytes, and any other is refused.
"""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor

from fedpareto.core.errors import NotAgreed
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.messages import Phase, Reply
from fedpareto.core.storage import (
    blaming,
    json_bytes,
    read_json,
    read_tensors,
    tensor_bytes,
    write_atomic,
    write_json,
)

FOLDER, _SECRET = "privacy", "secret.json"
NEW_RUN = "To go on from its model, start a new run with start_from, in a new folder."


@dataclass(frozen=True)
class Entry:
    """One answer, under the digest of its `request`.

    Once it has been masked, `context` is the digest of all that the masks depend on, `names` are
    the sites of the sum, and `shares` this site's share of each block.
    """

    round: int
    request: str
    reply: Reply
    context: str = ""
    names: tuple[str, ...] = ()
    shares: dict[str, float] | None = None


class Journal:
    """A simulated site's journal. Its secret follows from the seed, and it refuses nothing."""

    def __init__(self, *seed: object) -> None:
        self.secret = hashlib.sha256(ascii(seed).encode()).digest()
        self.token = ""
        """Names this site's part in the run, in its ledger."""
        self._entries: dict[str, Entry] = {}

    def locked(self) -> AbstractContextManager[object]:
        return nullcontext()

    def bind(self, run: str, job: str, *, opening: bool, started: bool) -> None:
        """Raise unless the journal is this job's. An opening may begin one."""

    def recall(self, round: int, phase: Phase, request: str) -> Entry | None:
        """Return the answer that this request has had, or raise if another request has."""
        return None

    def entry(self, round: int, phase: Phase) -> Entry | None:
        found = self._entries.get(phase)
        return found if found and found.round == round else None

    def keep(self, phase: Phase, entry: Entry) -> None:
        self._entries[phase] = entry

    def seal(self, phase: Phase, entry: Entry) -> None:
        """Note whom an answer is masked for. A simulation has no further use for the answer."""
        self._entries[phase] = replace(entry, reply=Reply())


class StoredJournal(Journal):
    """A real site's journal. Its secret comes from the operating system."""

    def __init__(self, state: Path) -> None:
        super().__init__()
        self._folder = state / FOLDER

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Flower's runtime may run two of a node's messages at once."""
        self._folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._folder.mkdir(exist_ok=True, mode=0o700)
        with FileLock(self._folder / "lock"):
            yield

    def bind(self, run: str, job: str, *, opening: bool, started: bool) -> None:
        file = self._folder / _SECRET
        bound = read_json(file) if file.exists() else {}
        if (bound.get("run"), bound.get("job")) != (run, job):
            if started or not opening or self._latest():
                why = "has other settings than it began with" if bound else "has lost its journal"
                raise NotAgreed(f"This private run {why} at this site. {NEW_RUN}")
            for path in self._folder.glob("*.*"):
                path.unlink()
            token = bound["token"] if bound.get("run") == run else secrets.token_hex(16)
            bound = {"run": run, "job": job, "token": token, "secret": secrets.token_hex(32)}
            write_atomic(file, json_bytes(bound), mode=0o600)
        with blaming(file):
            self.secret, self.token = bytes.fromhex(bound["secret"]), bound["token"]

    def recall(self, round: int, phase: Phase, request: str) -> Entry | None:
        latest, note = self._latest(), self._note(self._slot(round, phase))
        late = round < latest and phase in ("evaluate", "measure")
        if note and note["during"] == (latest if late else round):
            if note["request"] == request and (entry := self.entry(round, phase)):
                return entry
            raise NotAgreed(
                f"This site has answered another {phase} request for round {round}, and a private "
                f"run takes only one. {NEW_RUN}"
            )
        if round < latest and not late:
            raise NotAgreed(
                f"This site has answered round {latest}, and a private run cannot go back to "
                f"round {round}. {NEW_RUN}"
            )
        return None

    def entry(self, round: int, phase: Phase) -> Entry | None:
        note = self._note(slot := self._slot(round, phase))
        if not note or note["round"] != round:
            return None
        held = self._entries.get(slot)
        if held and held.request == note["request"]:
            reply = held.reply
        else:
            tensors, notes = read_tensors(file := self._folder / f"{slot}.safetensors")
            with blaming(file):
                if notes["request"] != note["request"]:  # a later answer is half written
                    return None
                reply = getattr(messages, notes["kind"]).model_validate(notes["fields"] | tensors)
        sealed = note["context"], tuple(note["names"]), note["shares"]
        return Entry(round, note["request"], reply, *sealed)

    def keep(self, phase: Phase, entry: Entry) -> None:
        slot, reply = self._slot(entry.round, phase), entry.reply
        vectors = {key: value for key, value in vars(reply).items() if isinstance(value, Tensor)}
        notes = {"request": entry.request, "kind": type(reply).__name__}
        content = tensor_bytes(vectors, notes | {"fields": reply.model_dump(mode="json")})
        write_atomic(self._folder / f"{slot}.safetensors", content, mode=0o600)
        self._entries[slot] = entry
        self.seal(phase, entry)

    def seal(self, phase: Phase, entry: Entry) -> None:
        note = {key: value for key, value in vars(entry).items() if key != "reply"}
        note["during"] = max(entry.round, self._latest())
        write_json(self._folder / f"{self._slot(entry.round, phase)}.json", note)

    def _slot(self, round: int, phase: Phase) -> str:
        """A run that keeps its best round scores that once more, at its end."""
        late = phase in ("evaluate", "measure") and round < self._latest()
        return f"kept-{phase}" if late else phase

    def _latest(self) -> int:
        notes = (self._note(phase) for phase in ("weigh", "train", "evaluate", "measure"))
        return max((int(note["round"]) for note in notes if note), default=0)

    def _note(self, slot: str) -> dict[str, Any] | None:
        file = self._folder / f"{slot}.json"
        return read_json(file) if file.exists() else None
