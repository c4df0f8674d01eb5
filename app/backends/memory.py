"""A Grid whose clients live in this process, and train their lanes together."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from flwr.app import Message

from ..client.buffered_state import BufferedState
from ..client.client import Plan
from ..client.handler import MessageHandler
from ..client.site import Host, Permissions
from ..core.callback import Callback
from ..core.names import client_folders
from ..core.protocol import encoding
from ..core.protocol.flower import NamedGrid
from ..core.protocol.messages import Finish, Train
from ..core.settings import Experiment
from ..server.folder import CLIENTS, RunFolder
from ..server.loop import serve

WAVE_BYTES = 48 * 2**20
"""Clients are trained in waves whose lanes hold about this much, so that memory stays flat."""

Wave = list[tuple[Message, MessageHandler, Plan]]
FIRST_NODE = 2  # Flower keeps 1 for the server


def run_in_memory(
    experiment: Experiment, out: Path, resume: bool, callbacks: Sequence[Callback]
) -> None:
    with RunFolder.claim(out, experiment, resume=resume) as folder:
        grid = MemoryGrid(experiment, out / CLIENTS)
        serve(experiment, grid, folder, callbacks, grid.flush)


class MemoryGrid(NamedGrid):
    """A Grid whose clients are the caller's own, so their failures are raised here and now."""

    in_process = True

    def __init__(self, experiment: Experiment, folder: Path) -> None:
        super().__init__()
        self.host, originals = Host(Permissions.granted_by(experiment)), list[Path]()
        self._states = {
            name: BufferedState(path, name, originals)
            for name, path in client_folders(folder, experiment.client_names or ()).items()
        }
        self._handlers = {
            node: MessageHandler(name, self.host, state)
            for node, (name, state) in enumerate(self._states.items(), FIRST_NODE)
        }
        self._private = experiment.private
        self._stashing: list[BufferedState] = []

    def get_node_ids(self) -> Iterable[int]:
        return self._handlers.keys()

    def name_of(self, node_id: int) -> str:
        return self._handlers[node_id].name

    def flush(self, accepted: Sequence[Mapping[str, int]]) -> None:
        """Save the personal models that go with some of the run's states."""
        for name in accepted[0]:
            self._states[name].flush([rounds.get(name, 0) for rounds in accepted])

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        wave: Wave = []
        size, new_round = 0, True
        for message in messages:
            handler = self._handlers[message.metadata.dst_node_id]
            request = encoding.decode_request(message.content)
            if self._private or not isinstance(request, Train):
                reply = handler.answer(request)
                if self._private and isinstance(request, Finish):  # only the sites have these
                    handler.write_scores(request)
                yield Message(encoding.encode(reply), reply_to=message)
                continue
            while new_round and self._stashing:
                self._stashing.pop().drop_stash()
            new_round = False
            if request.sketch:
                self._stashing.append(self._states[handler.name])
            wave.append((message, handler, plan := handler.client(request).plan(request)))
            size += len(plan.lanes) * request.parameters.nbytes
            if size >= WAVE_BYTES:
                yield from _train(wave)
                wave, size = [], 0
        yield from _train(wave)


def _train(wave: Wave) -> Iterator[Message]:
    if not wave:
        return
    trainer = wave[0][1].client(wave[0][2].request).trainer
    outcomes = iter(trainer.run([lane for _, _, plan in wave for lane in plan.lanes]))
    for message, handler, plan in wave:
        reply = handler.client(plan.request).finish(plan, [next(outcomes) for _ in plan.lanes])
        yield Message(encoding.encode(handler.release(reply, plan.request)), reply_to=message)
