"""The driver's side of a simulation whose clients live on workers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from fedpareto.backends.roster import Roster
from fedpareto.backends.simulated import FIRST_NODE
from fedpareto.backends.wave_cohort import WaveRounds, names_for_waves
from fedpareto.core.names import client_folders
from fedpareto.core.protocol.messages import Finish, Reply, Request
from fedpareto.core.protocol.nodes import OwnNodes
from fedpareto.core.settings import Experiment
from fedpareto.federation.federation import Federation
from fedpareto.federation.protected_rounds import rounds_of
from fedpareto.federation.rounds import Rounds
from fedpareto.federation.sum_journal import SumJournal

from .base import Worker
from .files import BATCH_BYTES, paths_in, read_files, write_files
from .parcel import Parcel
from .shard import Shard
from .sharded_trainer import ShardedTrainer

MOST_REPLIES_IN_A_BATCH = 500


class ShardedClients(OwnNodes):
    """Gives each worker a stretch of the sorted names, and what those clients have in `folder`."""

    def __init__(
        self, experiment: Experiment, parcel: Parcel, folder: Path, workers: Sequence[Worker]
    ) -> None:
        super().__init__()
        self._names = experiment.client_names or []
        self._folder = folder
        self._workers = workers
        self._batch_size = MOST_REPLIES_IN_A_BATCH
        ordered = sorted(self._names)
        self._worker_of = {
            name: workers[place * len(workers) // len(ordered)]
            for place, name in enumerate(ordered)
        }
        self._start_shards(parcel)

    def get_node_ids(self) -> Iterable[int]:
        return range(FIRST_NODE, FIRST_NODE + len(self._names))

    def name_of(self, node_id: int) -> str:
        return self._names[node_id - FIRST_NODE]

    def expect(self, message_bytes: int) -> None:
        fitting = BATCH_BYTES // max(message_bytes, 1)
        self._batch_size = min(max(fitting, 1), MOST_REPLIES_IN_A_BATCH)

    def answers(self, requests: Mapping[int, Request]) -> Iterator[tuple[int, Reply]]:
        """All workers answer at once. The driver holds one batch of each one's replies."""
        by_name = {self.name_of(node): request for node, request in requests.items()}
        replies = {
            worker: self._ask(worker, {name: by_name[name] for name in names})
            for worker, names in self._by_worker(by_name).items()
        }
        for node, name in zip(requests, by_name, strict=True):
            yield node, next(replies[self._worker_of[name]])
        if any(isinstance(request, Finish) for request in requests.values()):
            self._fetch_files()

    def rounds(self, federation: Federation, journal: SumJournal) -> Rounds:
        """Let the workers add up their clients' updates, unless a protection must see each."""
        names = names_for_waves(federation)
        if not names:
            return rounds_of(federation, journal)
        trainer = ShardedTrainer(federation.setup, self._by_worker(names))
        roster = Roster.of(federation.setup, names)
        return WaveRounds(federation, journal, roster=roster, trainer=trainer)

    def flush(self, accepted: Sequence[Mapping[str, int]]) -> None:
        """Save what the clients keep in the driver's folder, for some of the run's states."""
        flushing = []
        for worker, names in self._by_worker(accepted[0]).items():
            own = [{name: rounds.get(name, 0) for name in names} for rounds in accepted]
            flushing.append(worker.call(Shard.flush, own))
        _wait_for(flushing)
        self._fetch_files()

    def _by_worker(self, names: Iterable[str]) -> dict[Worker, list[str]]:
        groups = defaultdict(list)
        for name in names:
            groups[self._worker_of[name]].append(name)
        return groups

    def _ask(self, worker: Worker, requests: Mapping[str, Request]) -> Iterator[Reply]:
        """Send the requests now, and fetch the replies lazily."""
        asked = worker.call(Shard.ask, requests)
        starts = range(0, len(requests), self._batch_size)
        batches = [worker.call(Shard.replies, self._batch_size) for _ in starts]

        def fetch() -> Iterator[Reply]:
            asked()
            batches.reverse()
            while batches:
                yield from batches.pop()()  # once it is popped, the cluster can free it

        return fetch()

    def _start_shards(self, parcel: Parcel) -> None:
        folders = client_folders(self._folder, self._names)
        subfolders = {
            worker: {name: folders[name].name for name in names}
            for worker, names in self._by_worker(self._names).items()
        }
        _wait_for(
            worker.hold(partial(Shard, parcel, self._folder.absolute(), own))
            for worker, own in subfolders.items()
        )
        if not self._folder.exists():
            return
        for worker, own in subfolders.items():
            for files in read_files(self._folder, paths_in(self._folder, own.values())):
                worker.call(Shard.take_files, files)()
        _wait_for(worker.call(Shard.find_changed_files) for worker in self._workers)
        _wait_for(worker.call(Shard.confirm_files) for worker in self._workers)

    def _fetch_files(self) -> None:
        """A worker counts its files as sent only at the end, so an interruption loses none."""
        _wait_for(worker.call(Shard.find_changed_files) for worker in self._workers)
        for worker in self._workers:
            files = worker.call(Shard.changed_files)()
            while files:
                following = worker.call(Shard.changed_files)
                write_files(self._folder, files)
                files = following()
        _wait_for(worker.call(Shard.confirm_files) for worker in self._workers)


def _wait_for(calls: Iterable[Callable[[], object]]) -> None:
    """Make all the calls, and only then wait for each."""
    for wait in list(calls):
        wait()
