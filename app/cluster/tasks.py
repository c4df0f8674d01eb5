"""Work that one worker does alone: a look at the data, or a whole run of a study."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from fedpareto.backends.inspection import with_clients
from fedpareto.backends.memory import run_in_memory
from fedpareto.core.errors import Diverged
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import changed
from fedpareto.report import reporting

from . import run_files
from .base import Cluster
from .files import Changes, Files, Scratch, read_files, write_files
from .parcel import Parcel

T = TypeVar("T")


def call_on(cluster: Cluster, function: Callable[[Experiment], T], experiment: Experiment) -> T:
    """Call one of fedpareto's functions where the data is."""
    parcel = _parcel_for(cluster, experiment)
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
    loans: dict[Path, ExitStack] = {}

    def tasks() -> Iterator[tuple[partial[Files], str]]:
        for path, experiment in runs.items():
            parcel = _parcel_for(cluster, experiment)
            stored = []
            if path.exists():
                loans[path] = all_loans.enter_context(ExitStack())
                stored = loans[path].enter_context(run_files.lent(path))
            yield partial(_run, parcel, path.absolute(), stored, report=reports), experiment.device

    paths = list(runs)
    with ExitStack() as all_loans, closing(cluster.run_tasks(tasks())) as ended:
        for place, files in ended:
            path = paths[place]
            if path in loans:
                with loans.pop(path):
                    run_files.update(path, files)
            else:
                run_files.create(path, files)
            yield path


def _parcel_for(cluster: Cluster, experiment: Experiment) -> Parcel:
    """A file that is edited during a study goes out as it was first read."""
    parcel = Parcel.of(experiment, whole_run=True)
    cluster.sent_modules = {**parcel.modules, **cluster.sent_modules}
    return replace(parcel, modules=cluster.sent_modules)


def _run(parcel: Parcel, path: Path, stored: list[Files], *, report: bool) -> Files:
    """With one thread, results ignore the worker's cores. A run that diverges says so itself."""
    torch.set_num_threads(1)
    experiment = parcel.open()
    scratch = Scratch(path)
    try:
        for files in stored:
            write_files(scratch.path, files)
        changes = Changes(scratch.path)
        changes.look()
        changes.confirm()
        with suppress(Diverged), reporting(scratch.path) if report else nullcontext():
            run_in_memory(experiment, scratch.path, scratch.path.exists(), [])
        batches = read_files(scratch.path, changes.look())
        return {name: content for files in batches for name, content in files.items()}
    finally:
        scratch.remove()
