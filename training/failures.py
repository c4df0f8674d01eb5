"""What counts as a failure at a site, and what the server learns of one.

Both depend on the job's privacy. No other part of a client's training does.
"""

import errno
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from fedpareto.core.errors import DataError, FedparetoError, NotAgreed, UserError, printable
from fedpareto.core.objective import Objective
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.schema import Schema
from fedpareto.core.task import Task
from fedpareto.data.declared import spec_of
from fedpareto.data.reader import Reader
from fedpareto.training.updates.base import LocalUpdate

log = logging.getLogger(__name__)


def explain(error: Exception, *, noisy: bool) -> str:
    """Return what the server is told of a failure. Details stay here if they might quote data."""
    if isinstance(error, NotAgreed if noisy else FedparetoError) and not isinstance(
        error, DataError
    ):
        return printable(str(error), 2000)
    return f"{type(error).__name__}; that client's log has the details"


@contextmanager
def failing_here(work: str, *, noisy: bool) -> Iterator[None]:
    """With noise, keep a failure of work on the rows from the server.

    The server chooses the model. It could choose one that fails only if a certain row is there.
    """
    try:
        yield
    except Exception as error:
        disk_is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        if not noisy or disk_is_full:
            raise
        log.error("%s failed, and the server is not told: %s", work, error)


def on_own_rows(work: str, job: ClientJob) -> AbstractContextManager[None]:
    """Guard some work on a site's rows, whose failure the job may have to hide."""
    return failing_here(work, noisy=job.noisy)


def keeps_its_split(job: ClientJob, reader: Reader) -> bool:
    """A site has found rows to test on that the first model has trained on. Say if they stay.

    In a private run no row may move, for the server could tell. So the site refuses, unless that
    would itself depend on its rows. A model with ε has learnt next to nothing of any one row.
    """
    text = (
        "The model of start_from has trained on rows that this run would test on, as after an edit "
        "of the file. Restore the file, set data.test_fraction = 0, or train afresh."
    )
    if job.private and not (job.noisy and reader == "site"):
        raise UserError(text)
    if job.private:
        log.warning("%s", text)
    return job.private


def objectives_to_drop(job: ClientJob, unlabelled: list[str]) -> list[str]:
    """With noise a site holds even objectives that it has no label for, or the server would see."""
    return [] if job.noisy else unlabelled


def require_agreed_objectives(job: ClientJob, task: Task, known: Schema) -> None:
    """In a private run, the task must have just the objectives of the source and of the job."""
    due = list(dict.fromkeys([*known.specs, *job.objectives]))
    if job.private and list(task.specs) != due:
        raise NotAgreed("The server's task is not the agreed job's, in the objectives.")


def require_agreed_objective(job: ClientJob, task: Task, *, name: str, own: Objective) -> None:
    """In a private run, the task must describe the user's own objective as the site would."""
    if job.private and task.specs.get(name) != spec_of(name, own):
        raise NotAgreed(f"The server's task describes {name} wrongly.")


def require_protected_update(job: ClientJob, update: LocalUpdate) -> None:
    """Masks bind all sites to one request, but not to the requests that made their states.

    A server could so leave one site alone with a state, and read that from the next sum.
    """
    if job.masked and not job.noisy and update.state_name:
        raise NotAgreed(f"privacy.secure_sum alone does not hide a site's {update.state_name}.")
