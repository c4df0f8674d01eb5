"""Running many experiments side by side, each in a folder of its own."""

import math
import multiprocessing
import os
import signal
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from fedpareto.backends.inspection import with_clients
from fedpareto.backends.memory import run_in_memory
from fedpareto.backends.remote import Listener
from fedpareto.backends.stopping import Stopped, stop_after, stop_on_signals
from fedpareto.cluster.base import Cluster
from fedpareto.cluster.connecting import connected
from fedpareto.cluster.tasks import call_on, run_all_on, with_clients_on
from fedpareto.core.cores import usable_cores
from fedpareto.core.errors import Diverged, FedparetoError, UserError
from fedpareto.core.imports import LIVE_OBJECT
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import changed, filled_in, flatten, given, to_toml
from fedpareto.core.storage import draft_of, is_vacant, read_json
from fedpareto.core.stored_settings import with_stored
from fedpareto.report import reporting
from fedpareto.report.terminal import complain, say, silenced, speaking
from fedpareto.running import run
from fedpareto.server.folder import SUMMARY, TASK, RunFolder

T = TypeVar("T")

MAX_RUNS = 10_000
_FOLLOW_FROM_OTHERS = ("strategy.lr", "strategy.assumed_corrupt", "model.dropout")
"""By default these follow from keys that a study may vary."""


def claim_study(out: Path, manifest: str) -> None:
    """Raise unless the folder is new, or holds a study of the same kind to go on with."""
    if not ((out / manifest).is_file() or is_vacant(out, draft_of(out / manifest))):
        raise UserError(f"{out} already exists, and is never overwritten. Choose another --out.")


def with_studys_settings(
    runs: Mapping[Path, Experiment], stored: Iterable[Path]
) -> dict[Path, Experiment]:
    """Give the keys that the runs leave out the values of the study's `stored` runs.

    A stored run keeps its own, and a new seed takes those of the seed before it. Any other run
    takes the values that all stored runs share.
    """
    whole = [path for path in stored if not path.name.startswith(".")]  # a draft's name does
    settings = {path: RunFolder(path).settings() for path in whole if (path / TASK).is_file()}
    by_parent = {path.parent: own for path, own in settings.items()}
    shared = _shared(list(settings.values()))
    settled = {}
    for path, experiment in runs.items():
        if path in settings:
            settled[path] = RunFolder(path).resumed(experiment)
        elif path.parent in by_parent:
            settled[path] = with_stored(experiment, by_parent[path.parent])
        else:
            in_force = flatten(filled_in(experiment)).keys() & shared.keys()
            settled[path] = with_stored(experiment, {key: shared[key] for key in in_force})
    return settled


def _shared(settings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    first = settings[0] if settings else {}
    return {
        key: value
        for key, value in first.items()
        if key not in _FOLLOW_FROM_OTHERS and all(other.get(key) == value for other in settings)
    }


def _has_work_left(path: Path, experiment: Experiment) -> bool:
    folder = RunFolder(path)
    is_new = folder.require_usable(experiment, resume=path.exists(), paths_may_change=False)
    status = None if is_new else folder.summary().get("status")
    complete = status == "finished" and folder.settings()["rounds"] == experiment.rounds
    return not complete and status != "diverged"


@silenced()
def _first_line(experiment: Experiment) -> dict[str, Any]:
    one_round = run(changed(experiment, baselines=[]), quiet=True, on_round=lambda line: True)
    return one_round.history[0]


def _require_same_objects(path: Path, experiment: Experiment, venue: "Venue") -> None:
    """A folder cannot hold Python objects. Playing its first round again shows a change."""
    if LIVE_OBJECT not in to_toml(experiment):
        return
    stored = RunFolder(path).history()[:1]
    if not stored or "losses" not in stored[0]:
        return
    first = venue.simulating(_first_line, experiment)
    for key in ("losses", "weights"):
        before, now = stored[0].get(key, {}), first.get(key, {})
        if before.keys() != now.keys() or not all(
            math.isclose(before[name], now[name], rel_tol=1e-4, abs_tol=1e-6) for name in now
        ):
            raise UserError(
                f"{path} was made with another model, data, loss or rule: its first round had "
                f"other {key}. Choose another folder for this study."
            )


@dataclass(frozen=True)
class Venue:
    """Where a study's runs take place: at real sites with a `listener`, on a `cluster`, or here.

    Here, `on_all_cores` starts a process for each core. The Python API does not, since a script's
    own objects could not go there.
    """

    listener: Listener | None = None
    cluster: Cluster | None = None
    on_all_cores: bool = False
    is_expected: Callable[[str], bool] = lambda warning: False
    """Which warnings go without saying in this study."""
    _told: set[str] = field(default_factory=set)

    @property
    def is_remote(self) -> bool:
        return self.listener is not None

    def ready(self, experiment: Experiment) -> Experiment:
        """In a simulation, name the clients that only the data knows."""
        if self.cluster:
            return with_clients_on(self.cluster, experiment)
        return experiment if self.listener else with_clients(experiment)

    def simulating(self, function: Callable[[Experiment], T], experiment: Experiment) -> T:
        """Call a function that reads the clients' data: on the cluster, or else here."""
        if self.cluster:
            return call_on(self.cluster, function, experiment)
        return function(experiment)

    def unfinished(self, runs: Mapping[Path, Experiment]) -> dict[Path, Experiment]:
        """Keep the runs that have work left; raise if a folder holds a run with other settings."""
        left = {path: own for path, own in runs.items() if _has_work_left(path, own)}
        for path, experiment in runs.items():
            if not self.is_remote and (path / TASK).exists():
                _require_same_objects(path, experiment, self)
        return left

    def run_all(self, runs: Mapping[Path, Experiment], out: Path, *, reports: bool = True) -> None:
        ended = (self.run_one(own, path, report=reports) for path, own in runs.items())
        if self.cluster:
            ended = self._run_on_cluster(self.cluster, runs, reports=reports)
        elif runs and self.on_all_cores and not self.listener:
            ended = self._run_on_cores(runs, reports=reports)
        with closing(ended):  # which ends the workers, whatever stops the study
            for done, path in enumerate(ended, 1):
                status = read_json(path / SUMMARY)["status"]
                say(f"run {done}/{len(runs)} {status}: {path.relative_to(out)}")

    def run_one(self, experiment: Experiment, path: Path, *, report: bool) -> Path:
        """A run that diverges says so in its summary, and the study goes on."""
        if self.cluster:
            [path] = self._run_on_cluster(self.cluster, {path: experiment}, reports=report)
            return path
        with _resumable(), suppress(Diverged):
            if self.listener:
                self.listener.run(experiment, path, path.exists(), [])
                return path
            with silenced():
                _train(experiment, path, report=report)
        self._tell_warnings(path)
        return path

    def _run_on_cluster(
        self, cluster: Cluster, runs: Mapping[Path, Experiment], *, reports: bool
    ) -> Generator[Path, None, None]:
        with _resumable(), closing(run_all_on(cluster, runs, reports=reports)) as ended:
            for path in ended:
                yield path
                self._tell_warnings(path)

    def _run_on_cores(
        self, runs: Mapping[Path, Experiment], *, reports: bool
    ) -> Generator[Path, None, None]:
        """Give each core a run at a time. With one thread each, results ignore the core count."""
        workers = min(torch.get_num_threads(), usable_cores(), len(runs))
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
        others = set(multiprocessing.active_children())
        try:
            with _resumable():
                jobs = [pool.submit(_work, given(own), path, reports) for path, own in runs.items()]
                for job in as_completed(jobs):
                    yield job.result()
                    self._tell_warnings(job.result())
        except BrokenProcessPool as error:
            raise FedparetoError(
                "A run's process was killed, perhaps for lack of memory. The same command goes "
                "on; OMP_NUM_THREADS=N limits how many run at once."
            ) from error
        finally:
            for worker in set(multiprocessing.active_children()) - others:
                worker.terminate()
            pool.shutdown(cancel_futures=True)

    def _tell_warnings(self, path: Path) -> None:
        for warning in read_json(path / SUMMARY)["warnings"]:
            if warning not in self._told and not self.is_expected(warning):
                self._told.add(warning)
                complain("warning", warning)


@contextmanager
def venue_at(
    listener: Listener | None, cluster: str | None, *, on_all_cores: bool = False
) -> Iterator[Venue]:
    """Yield a study's venue, which stays connected to the `cluster` at that address, if any."""
    with connected(cluster) as machines:
        yield Venue(listener=listener, cluster=machines, on_all_cores=on_all_cores)


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except Stopped:
        say("Stopped. The same command goes on from here.")
        raise


def _train(experiment: Experiment, path: Path, *, report: bool) -> None:
    with speaking(quiet=True), reporting(path) if report else nullcontext():
        run_in_memory(experiment, path, path.exists(), [])


def _start_worker() -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to pass on
    if parent := multiprocessing.parent_process():
        stop_after(parent.join)


def _work(settings: Mapping[str, Any], path: Path, report: bool) -> Path:
    stop_on_signals(signal.SIGTERM)
    try:
        _train(Experiment(**settings), path, report=report)
    except Diverged:
        pass  # the summary says so, and the study goes on
    except Stopped:
        os._exit(0)  # the run is saved, and the pool must not hand this worker another
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return path
