"""Failures that end a command with a message and no traceback."""

import difflib
import errno
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_LIBRARY = re.compile(r"[/\\](site-packages|fedpareto)[/\\]|contextlib|^<")

EXPLOSION = 1e3
"""By what factor a loss or the largest weight must grow to count as diverged."""


class FedparetoError(Exception):
    """A failure whose text says all that the user needs."""

    exit_status = 1


class UserError(FedparetoError):
    """A mistake in the user's settings, files or code."""

    exit_status = 2


class DataError(UserError):
    """A mistake in a client's data. The text may quote a cell, so it never leaves the client."""


class NotAgreed(UserError):
    """A job or a request that the site has not agreed to."""


class Diverged(UserError):
    """Training has left the range of useful numbers."""

    def __init__(self, symptom: str) -> None:
        super().__init__(
            f"Training diverged: {symptom}. The usual cause is a learning rate that is too high: "
            "lower local.lr or strategy.lr."
        )


class NoQuorum(FedparetoError):
    """Too few clients answered for a round to count."""


class BadReplies(NoQuorum):
    """Every client answered, and too few replies could be used. Waiting would not help."""


class SitesGone(FedparetoError):
    """So many sites have been removed that no round can ever count again."""


@contextmanager
def blamed_on(culprit: str, kind: type[UserError] = UserError) -> Iterator[None]:
    """Report a failure of the user's own code by its name and its last line, as their mistake."""
    try:
        yield
    except FedparetoError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        users = [frame for frame in frames if not _LIBRARY.search(frame.filename)]
        place = f" ({users[-1].filename}, line {users[-1].lineno})" if users else ""
        told = ". ".join(filter(None, [str(error), *getattr(error, "__notes__", ())]))
        raise kind(f"{culprit} failed{place}: {type(error).__name__}: {told}") from error


def cannot_write(what: str, error: OSError) -> FedparetoError:
    """A full or failing disk is no mistake of the user's, so a service manager may try again."""
    passing = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO)
    return (FedparetoError if passing else UserError)(
        f"{what} cannot be written ({error.strerror})."
    )


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence, led by a space, that offers the nearest known word or lists them all."""
    known = list(known)
    if near := difflib.get_close_matches(word, known, n=1):
        return f" Did you mean {near[0]!r}?"
    return f" The choices are {listing(known, 20)}."


def listing(names: Iterable[object], most: int = 8) -> str:
    """Join names for a message, cutting a long list short."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def printable(text: str, most: int = 600) -> str:
    """Make another machine's text safe to show on a terminal."""
    return "".join(char if char.isprintable() else " " for char in text[:most])
