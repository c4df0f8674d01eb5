"""Summing a job's statistics over the sites, once a run has opened."""

from fedpareto.core.errors import UserError
from fedpareto.core.protocol.messages import SumStatistic
from fedpareto.privacy.protection import pooled
from fedpareto.privacy.secure_sum.unmasking import UnreadableSum, reading_a_sum

from .federation import Federation
from .poll import RoundPoll
from .queries.table import STATISTICS
from .sum_journal import SumJournal


def sum_statistics(federation: Federation, journal: SumJournal) -> None:
    """Put each statistic into the run's setup, unless a resumed run has it already."""
    setup = federation.setup
    for name in federation.job.work.statistics:
        if name not in setup.statistics:
            setup.statistics[name] = _sum(name, federation, journal)


def _sum(name: str, federation: Federation, journal: SumJournal) -> object:
    present, absent = federation.gather(federation.awaited)
    request = SumStatistic(run=federation.run, statistic=name)
    poll = RoundPoll(
        federation=federation,
        journal=journal,
        query=STATISTICS[name],
        round=0,
        phase=name,
        sites=present,
        request_for=lambda _: request,
        failures=absent,
        quorum=federation.quorum,
    )
    try:
        sums = pooled(poll.collect(by_rows=False))
        for site, failure in absent.items():
            federation.warnings.add(f"{site} is not in the sum of {name}: {failure.reason}.")
        with reading_a_sum():
            return STATISTICS[name].read(sums, federation.setup.task)
    except UnreadableSum as error:
        raise UserError(f"The run cannot sum its {name}: {error}.") from error
