"""Workers as Ray's actors, and a study's runs as its tasks.

All waiting is on Python's futures, since `ray.get` swallows what a signal handler raises.
"""

import itertools
import logging
import os
import signal
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from fedpareto.core.cores import chosen_threads
from fedpareto.core.errors import UserError
from fedpareto.core.release import release

from . import calls, entry
from .base import MOST_TRIES, Cluster, Worker, WorkerDied, died_too_often
from .resources import Slots, slots_on

log = logging.getLogger(__name__)
T = TypeVar("T")

START_SECONDS = 20
"""So long after the latest worker has started, a run goes on without those that have not."""
CLEANUP_SECONDS = 5

ray.cloudpickle.register_pickle_by_value(entry)


@contextmanager
def driver_of(address: str) -> Iterator[None]:
    """A connection that the caller has made to this cluster is used, and left open."""
    if ray.is_initialized():
        current = ray.get_runtime_context().gcs_address
        if current != address:
            raise UserError(
                f"This process is connected to the Ray cluster at {current}. Give that address, "
                "or call ray.shutdown() first."
            )
        yield
        return
    try:
        _connect(address)
        yield
    finally:
        ray.shutdown()


def _connect(address: str) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        _require_a_node_here(address)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # tips about Ray
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RayError, RuntimeError, ValueError) as error:
        raise UserError(f"Cannot use the Ray cluster at {address}: {error}") from error
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler would not save the run


def _require_a_node_here(address: str) -> None:
    """Else `ray.init` aborts the process. Only this private class lists the nodes beforehand."""
    from ray._raylet import GcsClient  # type: ignore[attr-defined,unused-ignore]

    nodes = GcsClient(address=address).get_all_node_info().values()
    sockets = [Path(node.raylet_socket_name) for node in nodes]
    if os.name == "posix" and not any(socket.exists() for socket in sockets):
        raise UserError(
            f"This machine is no node of the Ray cluster at {address}. Give the command on one, "
            f"or add this machine with: ray start --address {address} --num-cpus 0"
        )


class RayCluster(Cluster):
    """The cluster that this process is a driver of."""

    @contextmanager
    def workers(self, most: int, device: str) -> Iterator[list[Worker]]:
        slots = _slots(device, threads=chosen_threads() or 1)
        actor_class: Any = ray.remote(**_options(slots))(entry.Actor)
        actors = [actor_class.remote() for _ in range(min(slots.count, most))]
        started = []
        try:
            started = _started(actors)
            for actor in actors:
                if actor not in started:
                    ray.kill(actor)
            yield [_RayWorker(actor) for actor in started]
        finally:
            futures.wait([actor.close.remote().future() for actor in started])
            for actor in actors:
                ray.kill(actor)

    def run_tasks(
        self, tasks: Iterable[tuple[partial[T], str]]
    ) -> Generator[tuple[int, T], None, None]:
        """Only a few tasks wait for each core, so that the driver holds few of their messages."""
        due = enumerate(tasks)
        running: dict[Future[Any], tuple[int, ray.ObjectRef[Any]]] = {}
        try:
            while True:
                room = 2 * _slots("cpu", threads=1).count - len(running)
                for place, (call, device) in itertools.islice(due, max(room, 0)):
                    reference = _submit(call, device)
                    running[reference.future()] = place, reference
                if not running:
                    return
                ended, _ = futures.wait(running, return_when=futures.FIRST_COMPLETED)
                for future in ended:
                    place, _reference = running.pop(future)
                    yield place, _value_of_task(future)
        finally:
            for _, reference in running.values():
                ray.cancel(reference)
            futures.wait(running, CLEANUP_SECONDS)


class _RayWorker(Worker):
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def _send(self, method: str, message: bytes) -> Callable[[], bytes]:
        """The outcome stays in the worker's object store until the driver waits for it."""
        reference = self._actor.receive.remote(method, message)
        return lambda: _result(reference.future())


def _slots(device: str, *, threads: int) -> Slots:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return slots_on(nodes, device, threads)


def _options(slots: Slots) -> dict[str, Any]:
    return {"num_cpus": slots.num_cpus, "num_gpus": slots.num_gpus, "scheduling_strategy": "SPREAD"}


def _started(actors: list[Any]) -> list[Any]:
    """Wait for the actors, but not for those whose cores are taken or whose node is gone."""
    checks = {actor.complaint.remote(release()).future(): actor for actor in actors}
    waiting = set(checks)
    started = []
    while waiting:
        ended, waiting = futures.wait(waiting, START_SECONDS, futures.FIRST_COMPLETED)
        for check in ended:
            with suppress(WorkerDied):
                complaint = _result(check)
                if complaint:
                    raise UserError(complaint)
                started.append(checks[check])
        if started and not ended:
            break
        if not ended:
            log.info("Waiting for the cluster to have room for a worker.")
    if not started:
        raise WorkerDied("No worker got through its start.")
    return started


def _submit(call: partial[Any], device: str) -> "ray.ObjectRef[Any]":
    options = _options(_slots(device, threads=1))
    task = ray.remote(max_retries=MOST_TRIES - 1, **options)(entry.task)
    return task.remote(release(), calls.dumps(call))


def _value_of_task(future: Future[Any]) -> Any:
    try:
        outcome = _result(future)
    except WorkerDied as error:
        raise died_too_often(error, "The same command goes on from here.") from error
    if isinstance(outcome, str):
        raise UserError(outcome)
    return calls.result_of(outcome)


def _result(future: Future[T]) -> T:
    try:
        return future.result()
    except RayTaskError:
        raise  # a fault in the code, with the worker's traceback
    except OutOfMemoryError as error:
        raise WorkerDied("Ray ended it, because its machine ran out of memory.") from error
    except RayError as error:
        raise WorkerDied(f"Ray's logs say more about this {type(error).__name__}.") from error
