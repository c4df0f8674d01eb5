"""What simulations and studies ask of a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

from fedpareto.core.errors import FedparetoError

from . import calls
from .own_code import SourceFile

P = ParamSpec("P")
T = TypeVar("T")
Held = TypeVar("Held")

MOST_TRIES = 4
"""How often the same work is begun, if its worker dies each time."""


class WorkerDied(FedparetoError):
    """A worker's process or its machine was lost, with all that it held."""


class Worker(ABC):
    """A process that holds one object, and takes calls on it in the order in which they are made.

    A call returns at once. Its result is a function that waits, and returns the value or raises.
    """

    def hold(self, build: partial[Held]) -> Callable[[], None]:
        """Make the object."""
        wait = self._send("hold", calls.dumps(build))
        return lambda: calls.result_of(wait())

    def call(
        self, method: Callable[Concatenate[Held, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Callable[[], T]:
        """Call a method of the object's class on it."""
        unbound: Callable[..., T] = method
        wait = self._send("call", calls.dumps(partial(unbound, *args, **kwargs)))
        return lambda: calls.result_of(wait())

    @abstractmethod
    def _send(self, method: str, message: bytes) -> Callable[[], bytes]:
        """Hand a message to this method of the process's `Callee`."""


class Cluster(ABC):
    """Machines that share no files with this one. `device` is always the experiment's key."""

    sent_modules: Mapping[str, SourceFile] = {}
    """The user's code, as this command's tasks have had it."""

    @abstractmethod
    def workers(self, most: int, device: str) -> AbstractContextManager[list[Worker]]:
        """Start from one to `most` workers, for the length of a block."""

    @abstractmethod
    def run_tasks(
        self, tasks: Iterable[tuple[partial[T], str]]
    ) -> Generator[tuple[int, T], None, None]:
        """Make each call on its device, again if its worker dies. Yield its place and its value."""

    def run_task(self, call: partial[T], device: str) -> T:
        [(_, value)] = self.run_tasks([(call, device)])
        return value


def died_too_often(error: WorkerDied, mend: str) -> FedparetoError:
    return FedparetoError(
        f"A worker died at the same work {MOST_TRIES} times, perhaps for lack of memory. "
        f"{error} {mend}"
    )
