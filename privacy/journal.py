"""A private site's memory of one run: its secret, and what it has answered in the latest round.

It gives one answer for each round and phase. The answer is on disk before it leaves, so a request
that comes again gets the same bytes, and any other is refused.
"""

import hashlib
import secrets
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from fedpareto.core import migrations
from fedpareto.core.errors import NotAgreed
from fedpareto.core.protocol.messages import Phase, Reply
from fedpareto.core.storage import (
    FORMAT,
    blaming,
    json_bytes,
    lock_on,
    make_folder,
    read_json,
    read_tensors,
    tensor_bytes,
    write_atomic,
    write_json,
)
from fedpareto.training.state import StateFolder

FOLDER, _SECRET = "privacy", "secret.json"
TAKEN_NAMES = ("secret", "steps", "scores", "histograms")
"""A statistic's name is also that of its files and of its release, so none may have these."""
_ROUND_PHASES = (
    *("weigh", "train", "gradients", "calibration", "analysis"),
    *("evaluate", "measure", "front"),
)
NEW_RUN = "To go on from its model, start a new run with start_from, in a new folder."


@dataclass(frozen=True)
class Entry:
    """One answer, under the digest of its `request`. `answer` tells it from any other.

    Once it has been masked, `context` is the digest of all that the masks depend on, `names` are
    the sites of the sum, and `shares` this site's share of each block.
    """

    round: int
    request: str
    reply: Reply
    answer: str = field(default_factory=lambda: secrets.token_hex(16))
    context: str = ""
    names: tuple[str, ...] = ()
    shares: dict[str, float] | None = None


class Journal:
    """A simulated site's journal. It refuses nothing, and its masks' secret is no secret."""

    def __init__(self, *seed: object) -> None:
        self.secret = hashlib.sha256(ascii(seed).encode()).digest()
        self.token = ""
        """Names this site's part in the run, in its ledger."""
        self._entries: dict[str, Entry] = {}

    def locked(self) -> AbstractContextManager[object]:
        return nullcontext()

    def token_for(self, run: str, job: str) -> str:
        """Return the token that `bind` would keep, or an empty one if it would begin anew."""
        return self.token

    def bind(self, run: str, job: str, *, opening: bool, started: bool) -> None:
        """Raise unless the journal is this job's. An opening may begin one."""

    def fix(self, choices: Mapping[str, str], *, may_change: bool) -> None:
        """Hold the server to these digests of its choices, for the rest of the run."""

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

    def __init__(self, state: StateFolder) -> None:
        super().__init__()
        self._state = state
        self._folder = state.path / FOLDER
        self._bound: dict[str, Any] = {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Flower's runtime may run two of a node's messages at once."""
        make_folder(self._folder)
        with lock_on(self._folder / "lock"):
            yield

    def token_for(self, run: str, job: str) -> str:
        bound = self._read_bound()
        is_same = (bound.get("run"), bound.get("job")) == (run, job)
        return str(bound.get("token", "")) if is_same else ""

    def bind(self, run: str, job: str, *, opening: bool, started: bool) -> None:
        bound = self._read_bound()
        if (bound.get("run"), bound.get("job")) != (run, job):
            if started or not opening or self._latest():
                why = "has other settings than it began with" if bound else "has lost its journal"
                raise NotAgreed(f"This private run {why} at this site. {NEW_RUN}")
            for path in self._folder.glob("*.*"):
                path.unlink()
            fresh = {"token": secrets.token_hex(16), "secret": secrets.token_hex(32)}
            bound = {"run": run, "job": job, **fresh}
            self._store(bound)
        self._bound = bound
        with blaming(self._folder / _SECRET):
            self.secret = bytes.fromhex(bound["secret"])
            self.token = bound["token"]

    def fix(self, choices: Mapping[str, str], *, may_change: bool) -> None:
        bound = self._bound
        changed = [key for key, digest in choices.items() if bound.get(key, digest) != digest]
        if changed and (not may_change or self._latest()):
            raise NotAgreed(
                "The server has changed this private run's task, its first model or this site's "
                f"objectives since the run began. {NEW_RUN}"
            )
        if not choices.items() <= bound.items():
            self._store(bound | dict(choices))

    def _read_bound(self) -> dict[str, Any]:
        file = self._folder / _SECRET
        bound = read_json(file) if file.exists() else {}
        if bound and bound["format"] != FORMAT:
            bound = migrations.private_secret(bound, self._state.recall())
            self._store(bound)
        return bound

    def _store(self, bound: dict[str, Any]) -> None:
        write_atomic(self._folder / _SECRET, json_bytes(bound), secret=True)
        self._bound = bound

    def recall(self, round: int, phase: Phase, request: str) -> Entry | None:
        latest = self._latest()
        note = self._note(self._slot(round, phase))
        late = round < latest and phase in ("evaluate", "measure")
        if note and note["during"] == (latest if late else round):
            entry = self.entry(round, phase) if note["request"] in (request, "") else None
            if entry:
                if not entry.request:
                    entry = replace(entry, request=request)
                    self.seal(phase, entry)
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
        slot = self._slot(round, phase)
        note = self._note(slot)
        if not note or note["round"] != round:
            return None
        held = self._entries.get(slot)
        if held and held.answer == note["answer"]:
            reply = held.reply
        else:
            file = self._folder / f"{slot}.safetensors"
            tensors, notes = read_tensors(file)
            with blaming(file):
                if migrations.private_answer(notes)["answer"] != note["answer"]:
                    return None  # a later one is half written
                reply = Reply.kinds[notes["kind"]].model_validate(notes["fields"] | tensors)
        return Entry(
            round=round,
            request=note["request"],
            reply=reply,
            answer=note["answer"],
            context=note["context"],
            names=tuple(note["names"]),
            shares=note["shares"],
        )

    def keep(self, phase: Phase, entry: Entry) -> None:
        slot = self._slot(entry.round, phase)
        reply = entry.reply
        vectors = {key: value for key, value in vars(reply).items() if isinstance(value, Tensor)}
        notes = {"answer": entry.answer, "kind": type(reply).__name__}
        content = tensor_bytes(vectors, notes | {"fields": reply.model_dump(mode="json")})
        write_atomic(self._folder / f"{slot}.safetensors", content, secret=True)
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
        notes = (self._note(phase) for phase in _ROUND_PHASES)
        return max((int(note["round"]) for note in notes if note), default=0)

    def _note(self, slot: str) -> dict[str, Any] | None:
        file = self._folder / f"{slot}.json"
        return migrations.private_answer(read_json(file)) if file.exists() else None
