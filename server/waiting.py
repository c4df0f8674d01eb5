"""What the server does while too few clients answer."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from fedpareto.core.errors import BadReplies, NoQuorum
from fedpareto.federation.federation import Federation

T = TypeVar("T")

ATTEMPTS = 3
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 60.0
"""Attempts start at least so far apart, for a client that is at hand may fail again and again."""


@dataclass(frozen=True)
class Waiting:
    """A `patient` server waits for ever. Any gives up on bad replies after a few attempts.

    One that is not patient does so on absences too. Either gives up after `give_up_after` seconds.
    """

    federation: Federation
    patient: bool

    def until_done(self, round: int, attempt: Callable[[], T]) -> T:
        """Try a round, or its evaluation, until enough clients answer."""
        federation, pause = self.federation, FIRST_PAUSE
        federation.begin_waiting()
        failures: list[float] = []
        while True:
            began = time.monotonic()
            try:
                return attempt()
            except NoQuorum as error:
                failures.append(time.monotonic())
                federation.waited = max(federation.waited, failures[-1] - failures[0])
                federation.require_enough_left()
                self._go_on_or_give_up(round, len(failures), error)
            federation.allow_more_time()
            while self.patient and time.monotonic() < began + pause and federation.pause():
                pass
            pause = min(2 * pause, federation.experiment.timeout, LONGEST_PAUSE)

    def _go_on_or_give_up(self, round: int, attempts: int, error: NoQuorum) -> None:
        federation, experiment = self.federation, self.federation.experiment
        most_absent = federation.protection.most_absent
        mend = "Bring them back or lower min_clients," if most_absent is None else "Bring them back"
        if federation.is_out_of_patience:
            raise NoQuorum(
                f"Round {round} has waited for give_up_after = {experiment.give_up_after:g} s: "
                f"{error} {mend} and go on with --resume."
            ) from None
        waits = self.patient and not isinstance(error, BadReplies)
        if not waits and attempts >= ATTEMPTS:
            raise NoQuorum(
                f"Round {round} failed {ATTEMPTS} times: {error} {mend} and go on with --resume."
            ) from None
        if not waits:
            federation.warnings.add(f"Round {round} is played again: {error}")
            return
        after = "the run goes on without it"
        if most_absent == 0:
            after = "the run ends, since its sums need every site, and the others get the model"
        federation.warnings.add(
            f"Round {round} waits, and is played again: {error} If a site is gone for good, "
            f"`provision --remove` it: {after}. Stopping the server keeps the model so far."
        )
