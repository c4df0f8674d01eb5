"""A sum over all training rows, taken once before the first round.

A subclass says what one row adds. From that follow its replies and their limits, its place in the
agreement and the audit log, its masks and its noise. CONTRIBUTING.md has an example.
"""

import math
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.errors import UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.limits import check_vector
from fedpareto.core.protocol.messages import StatisticSum, SumStatistic
from fedpareto.core.settings import Experiment
from fedpareto.core.sums import Sums, Weighted
from fedpareto.core.task import Task
from fedpareto.data.rows import Index, Rows
from fedpareto.federation.participant import Participant
from fedpareto.federation.terms import Terms
from fedpareto.privacy.answers import Disclosure, UnderMasks, UnderNoise
from fedpareto.privacy.dp.accounting import Mechanism
from fedpareto.privacy.dp.noise import SecretNoise
from fedpareto.privacy.dp.units import Units, clipped_sum
from fedpareto.privacy.journal import TAKEN_NAMES
from fedpareto.privacy.protection import Protection
from fedpareto.training.failures import failing_here

from .base import Answered, Quota, Sender, SummedQuery, Verdicts

Shape = tuple[int, ...]


class Statistic(SummedQuery[SumStatistic], UnderMasks, UnderNoise):
    """The pooled sum goes into `RunSetup.statistics` and summary.json, under the table's name.

    Attributes:
        holds: What the sum tells, in the words of the audit log.
        share: Its share of the privacy budget, between 0 and 1. Training gets the rest.
    """

    request = SumStatistic
    holds: ClassVar[str]
    share: ClassVar[float] = 0.1

    def __init__(self, name: str) -> None:
        if name in TAKEN_NAMES:
            raise ValueError(f"The name {name} is taken. Choose another for the statistic.")
        self.name = name
        self.phases = (name,)
        self.discloses = Disclosure(StatisticSum, name, self.holds)
        self.discloses_noisy = Disclosure(
            StatisticSum, f"noisy {name}", f"{self.holds}, with noise"
        )

    @classmethod
    @abstractmethod
    def is_planned(cls, experiment: Experiment) -> bool:
        """Whether a run of this experiment takes the sum."""

    @abstractmethod
    def shape(self, task: Task) -> Shape: ...

    @abstractmethod
    def of_rows(self, batch: Any) -> Tensor:
        """Map a batch of n rows, as a loss gets it, to what each adds: shape (n, *shape).

        No row's result may depend on another row.
        """

    @abstractmethod
    def sensitivity(self, task: Task) -> float:
        """Bound the length of what one row adds. With noise, a longer one is clipped to this."""

    def is_planned_by(self, job: ClientJob, protection: Protection) -> bool:
        return self.name in job.work.statistics

    def verdicts(self, request: SumStatistic, terms: Terms) -> Verdicts:
        return {"statistic": request.statistic == self.name}

    def quota(self, request: SumStatistic, job: ClientJob) -> Quota:
        return Quota(self.name, due=True)

    def answer(self, request: SumStatistic, site: Participant) -> StatisticSum:
        """A site with fewer than `data.min_count` people sends no numbers, and so hides nobody."""
        rows, shape = self._rows_and_shape(request, site)
        if len(np.unique(rows.people)) < max(site.job.data.min_count, 1):
            return StatisticSum(values=torch.zeros(0, dtype=torch.float64))
        size = math.prod(shape)
        total = torch.zeros(size, dtype=torch.float64)
        each_row = Units(rows.index, np.ones_like(rows.index))
        for vectors in each_row.means(lambda index: self._vectors(rows, index, shape), size):
            total += vectors.sum(0)
        if not total.isfinite().all():
            raise UserError(f"The statistic {self.name} is not finite on this site's rows.")
        return StatisticSum(values=total)

    answer_masked = answer

    def answer_noisy(
        self, request: SumStatistic, site: Participant, noise: SecretNoise
    ) -> StatisticSum:
        """With `data.group`, a patient adds the mean of what the patient's rows would."""
        rows, shape = self._rows_and_shape(request, site)
        size = math.prod(shape)
        bound = self.sensitivity(site.client(request).join.task)

        def vectors_or_zeros(index: Index) -> Tensor:
            """Rows go one by one, so that none can sway another, or make the answer fail."""
            vectors = torch.zeros(len(index), size, dtype=torch.float64)
            for vector, row in zip(vectors, index[:, None], strict=True):
                with failing_here(f"The {self.name} of one row", noisy=True):
                    vector.copy_(self._vectors(rows, row, shape)[0])
            return vectors

        total = torch.zeros(size, dtype=torch.float64)
        for means in Units.of(rows).means(vectors_or_zeros, size):
            total += clipped_sum(means, bound)
        deviation = Mechanism.of(site.job).at_one_site(self.name) * bound
        return StatisticSum(values=noise.release(total, deviation))

    def check(self, request: SumStatistic, reply: StatisticSum, sender: Sender) -> None:
        size = math.prod(self.shape(sender.setup.task)) if reply.values.numel() else 0
        check_vector(reply.values, (size,), torch.float64)

    def sums(self, reply: StatisticSum, answered: Answered) -> Sums:
        if not reply.values.numel():
            return Sums()
        return Sums({("statistic", self.name): Weighted(reply.values.numpy())})

    def read(self, pooled: Sums, task: Task) -> Any:
        """Return the sum over all sites, as nested lists."""
        if ("statistic", self.name) not in pooled:
            raise UserError(
                f"Too few sites have data.min_count people for the statistic {self.name}. "
                "A secure sum needs privacy.min_sites of them."
            )
        return pooled["statistic", self.name].total.reshape(self.shape(task)).tolist()

    def _rows_and_shape(self, request: SumStatistic, site: Participant) -> tuple[Rows, Shape]:
        """Which rows choose Ditto's lambda follows from their places, so they count too."""
        client = site.client(request)
        splits = client.splits
        rows = Rows(splits.train.store, np.union1d(splits.train.index, splits.held_back.index))
        return rows, self.shape(client.join.task)

    def _vectors(self, rows: Rows, index: Index, shape: Shape) -> Tensor:
        added = self.of_rows(rows.store.take(torch.from_numpy(index)))
        if added.shape != (len(index), *shape):
            raise UserError(
                f"The statistic {self.name} gives each row the shape {tuple(added.shape[1:])}, "
                f"and declares {shape}."
            )
        return added.reshape(len(index), -1).double()
