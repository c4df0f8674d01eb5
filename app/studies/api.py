"""The studies, from Python. Their keywords are the commands' options."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedpareto.commands.options import listener_of
from fedpareto.core.settings import Experiment
from fedpareto.report.terminal import silenced, speaking

from . import comparison, searching, sweep
from .batch import Venue, venue_at
from .outcomes import Comparison, Front, Search
from .template import Assignments, Template

Folder = str | os.PathLike[str]


def compare(
    experiment: Experiment | Folder,
    out: Folder | None = None,
    *,
    vary: Assignments = None,
    seeds: int = 1,
    tune: Assignments = None,
    set: Assignments = None,
    cluster: str | None = None,
    listen: str | None = None,
    credentials: Folder | None = None,
    insecure: bool = False,
    quiet: bool = False,
) -> Comparison:
    """Run a grid of settings times seeds, one run after another or on a cluster.

    Args:
        experiment: An Experiment, or the path of its file.
        out: A new folder, or that of a study to go on with. Without one, nothing is kept on disk.
        vary: A list of values for each dotted key, as in `{"strategy.rule": ["nash", "linear"]}`.
        seeds: How many runs each setting gets.
        tune: A key whose value each run first chooses on validation rows. To say what is tried,
            give `{key: [a, b]}` or `{key: (low, high)}`.
        set: Values that hold for all runs, by dotted key.
        cluster: HOST:PORT of a Ray cluster's head. Each run is then one of its tasks.
        listen: HOST:PORT, to run on real sites. It needs `credentials`, a folder, or `insecure`.
        quiet: Print nothing.

    Returns:
        An object with `to_pandas()`, `cells` and `path`.

    Raises:
        UserError: If the settings, the data or `out` cannot be used.
    """
    template = Template.of(experiment, set)
    place = _venue(cluster=cluster, listen=listen, credentials=credentials, insecure=insecure)
    with _study(out, quiet) as (path, scratch), place as venue:
        comparison.compare(template, path, venue, vary=vary, seeds=seeds, tune=tune)
    return Comparison(path, template, scratch)


def front(
    experiment: Experiment | Folder,
    out: Folder | None = None,
    *,
    points: int = sweep.DEFAULT_POINTS,
    one_run: bool = False,
    reference: Assignments = None,
    set: Assignments = None,
    cluster: str | None = None,
    listen: str | None = None,
    credentials: Folder | None = None,
    insecure: bool = False,
    quiet: bool = False,
) -> Front:
    """Trace the trade-off between the objectives.

    Args:
        experiment: An Experiment, or the path of its file.
        out: A new folder, or that of a front to go on with. Without one, nothing is kept on disk.
        points: How many preferences are scored.
        one_run: Learn all of the front in one run of twice the rounds, and not a run for each.
        reference: The hypervolume's corner: a loss for each objective.
        set, cluster, listen, credentials, insecure, quiet: As for `compare`.

    Returns:
        An object with `to_pandas()`, `points`, `hypervolume`, `pick(preference)` and `path`.

    Raises:
        UserError: If there are fewer than two objectives, or the rule reads no preference.
    """
    template = Template.of(experiment, set)
    place = _venue(cluster=cluster, listen=listen, credentials=credentials, insecure=insecure)
    with _study(out, quiet) as (path, scratch), place as venue:
        sweep.front(
            template.experiment(), path, venue, points=points, reference=reference, one_run=one_run
        )
    return Front(path, template, scratch)


def search(
    experiment: Experiment | Folder,
    out: Folder | None = None,
    *,
    space: Assignments,
    trials: int,
    sampler: str | None = None,
    set: Assignments = None,
    cluster: str | None = None,
    listen: str | None = None,
    credentials: Folder | None = None,
    insecure: bool = False,
    quiet: bool = False,
) -> Search:
    """Search for the settings whose validation losses no others dominate. This needs Optuna.

    Args:
        experiment: An Experiment, or the path of its file.
        out: A new folder, or that of a search to go on with. Without one, nothing is kept on disk.
        space: For each dotted key, a tuple `(low, high)` or a list of values.
        trials: How many runs to try in all.
        sampler: "gp" or "nsga2". By default "gp", unless there are more than four objectives.
        set, cluster, listen, credentials, insecure, quiet: As for `compare`.

    Returns:
        An object with `to_pandas()`, `trials` and `path`.

    Raises:
        UserError: If the experiment has privacy.epsilon, or a value in `space` is invalid.
    """
    template = Template.of(experiment, set)
    place = _venue(cluster=cluster, listen=listen, credentials=credentials, insecure=insecure)
    with _study(out, quiet) as (path, scratch), place as venue:
        searching.search(template, path, venue, space=space, trials=trials, sampler=sampler)
    return Search(path, template, scratch)


@contextmanager
def _study(out: Folder | None, quiet: bool) -> Iterator[tuple[Path, object]]:
    """Yield the study's folder, and what keeps a temporary one alive."""
    scratch = tempfile.TemporaryDirectory() if out is None else None
    with silenced(quiet), speaking(quiet):
        yield Path(scratch.name if scratch else out or ""), scratch


@contextmanager
def _venue(
    *, cluster: str | None, listen: str | None, credentials: Folder | None, insecure: bool
) -> Iterator[Venue]:
    folder = Path(credentials) if credentials else None
    listener = listener_of(listen, folder, insecure, cluster=cluster)
    with venue_at(listener, cluster) as venue:
        yield venue
