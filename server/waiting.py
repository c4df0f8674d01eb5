"""What the server does while too few clients answer."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from fedpareto.core.errors import NoQuorum
from fedpareto.strategies.runtime.federation import Federation

T = TypeVar("T")

ATTEMPTS = 3
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 60.0
"""Attempts start at least so far apart, for a client that is at hand may fail again and again."""


@dataclass(frozen=True)
class Waiting:
    """A `patient` server waits for ever. Another gives up after a few attempts.

    Either gives up once it has waited for `give_up_after` seconds, if that is set.
    """

    federation: Federation
    patient: bool

    def until_done(self, round: int, attempt: Callable[[], T]) -> T:
        """Try a round, or its evaluation, until enough clients answer."""
        federation, pause = self.federation, FIRST_PAUSE
        federation.begin_waiting()
        for attempts in itertools.count(1):
            began = time.monotonic()
            try:
                return attempt()
            except NoQuorum as error:
                federation.require_enough_left()
                self._go_on_or_give_up(round, attempts, error)
            federation.allow_more_time()
            while self.patient and time.monotonic() < began + pause and federation.pause():
                pass
            pause = min(2 * pause, federation.experiment.timeout, LONGEST_PAUSE)
        raise AssertionError("the attempts never run out")

    def _go_on_or_give_up(self, round: int, attempts: int, error: NoQuorum) -> None:
        federation, experiment = self.federation, self.federation.experiment
        mend = "Bring them back" if experiment.masked else "Bring them back or lower min_clients,"
        if federation.is_out_of_patience:
            raise NoQuorum(
                f"Round {round} has waited for give_up_after = {experiment.give_up_after:g} s: "
                f"{error} {mend} and go on with --resume."
            ) from None
        if not self.patient and experiment.give_up_after is None and attempts == ATTEMPTS:
            raise NoQuorum(
                f"Round {round} failed {ATTEMPTS} times: {error} {mend} and go on with --resume."
            ) from None
        if not self.patient:
            federation.warnings.add(f"Round {round} is played again: {error}")
            return
        federation.warnings.add(
            f"Round {round} waits, and is played again: {error} If a site is gone for good, "
            "`provision --remove` ends the wait. Stopping the server keeps the model so far."
        )
