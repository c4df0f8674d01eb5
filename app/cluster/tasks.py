"""Work that one worker does alone: a look at the data, or a whole run of a study."""

import shutil
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from fedpareto.backends.inspection import with_clients
from fedpareto.backends.memory import run_in_memory
from fedpareto.core.errors import Diverged
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import changed
from fedpareto.core.storage import draft_of
from fedpareto.report import reporting

from .base import Cluster
from .files import Files, Scratch, paths_in, read_files, write_files
from .parcel import Parcel

T = TypeVar("T")


def call_on(cluster: Cluster, function: Callable[[Experiment], T], experiment: Experiment) -> T:
    """Call one of fedpareto's functions where the data is."""
    parcel = Parcel.of(experiment, whole_run=True)
    return cluster.run_task(partial(_call, function, parcel), experiment.device)


def _call(function: Callable[[Experiment], T], parcel: Parcel) -> T:
    return function(parcel.open())


def with_clients_on(cluster: Cluster, experiment: Experiment) -> Experiment:
    """Have a worker name the clients that only the data knows."""
    if experiment.client_names is not None:
        return experiment
    return changed(experiment, data={"clients": call_on(cluster, _client_names, experiment)})


def _client_names(experiment: Experiment) -> int | list[str] | None:
    return with_clients(experiment).data.clients


def run_all_on(
    cluster: Cluster, runs: Mapping[Path, Experiment], *, reports: bool
) -> Generator[Path, None, None]:
    """Yield each run's folder once it has come back. One that holds a run already goes along."""

    def tasks() -> Iterator[tuple[partial[list[Files]], str]]:
        for path, experiment in runs.items():
            parcel = Parcel.of(experiment, whole_run=True)
            stored = list(read_files(path, paths_in(path)))
            yield partial(_run, parcel, path.absolute(), stored, report=reports), experiment.device

    paths = list(runs)
    with closing(cluster.run_tasks(tasks())) as ended:
        for place, batches in ended:
            _replace_folder(paths[place], batches)
            yield paths[place]


def _run(parcel: Parcel, path: Path, stored: list[Files], *, report: bool) -> list[Files]:
    """With one thread, results ignore the worker's cores. A run that diverges says so itself."""
    torch.set_num_threads(1)
    experiment = parcel.open()
    scratch = Scratch(path)
    try:
        for files in stored:
            write_files(scratch.path, files)
        with suppress(Diverged), reporting(scratch.path) if report else nullcontext():
            run_in_memory(experiment, scratch.path, bool(stored), [])
        return list(read_files(scratch.path, paths_in(scratch.path)))
    finally:
        scratch.remove()


def _replace_folder(path: Path, batches: list[Files]) -> None:
    """An interruption leaves the old folder, the new one or none, and never a mix."""
    draft = draft_of(path)
    old = path.with_name(f".{path.name}.old")
    for leftover in (draft, old):
        shutil.rmtree(leftover, ignore_errors=True)
    for files in batches:
        write_files(draft, files)
    if path.exists():
        path.rename(old)
    draft.rename(path)
    shutil.rmtree(old, ignore_errors=True)
