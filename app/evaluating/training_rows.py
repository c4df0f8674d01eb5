"""Which rows of a file a run's model has trained on."""

from pathlib import Path

import numpy as np

from fedpareto.client.home import RUNS
from fedpareto.core.names import CLIENTS
from fedpareto.core.stored_settings import started_from
from fedpareto.data.tables.arrays import Flags
from fedpareto.data.tables.fingerprints import fingerprints_of
from fedpareto.data.tables.table import Table
from fedpareto.loading import Run
from fedpareto.server.folder import RunFolder
from fedpareto.training.earlier_rows import EarlierRows
from fedpareto.training.state import StateFolder


def training_rows(run: Run, file: Path, table: Table) -> tuple[Flags, Flags]:
    """Flag the training rows, and the rows with a `data.group` that was trained on.

    Go by the sites' notes. Where the folder has none, go by the paths that the run read.
    """
    record = StateFolder(run.path, "").record()
    if record:
        runs = [*record.get("earlier_runs", ()), record["run"]]
        is_below = run.path.parent.name in (RUNS, CLIENTS)
        folders = [run.path, *[run.path.parents[1]] * is_below, *[run.path.parent] * is_below]
    else:
        places = [run.path, *started_from(run.experiment)]
        runs = [RunFolder(own).run for own in places if RunFolder(own).has_an_id]
        folders = [own / CLIENTS for own in places]
    earlier = EarlierRows.found_in(folders, runs)
    if earlier.sites or run.experiment.only_scores:
        rows = fingerprints_of(table, run.experiment)
        return earlier.among(rows), earlier.of_known_people(rows, earlier.sites)
    paths = filter(None, [run.experiment.data.path, *run.experiment.data.files.values()])
    was_read = any(file.resolve() == run.experiment.locate(own).resolve() for own in paths)
    return np.full(len(table), was_read), np.zeros(len(table), bool)
