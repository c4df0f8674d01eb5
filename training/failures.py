"""What the server learns of a failure."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from fedpareto.core.errors import DataError, FedparetoError, NotAgreed, printable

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
