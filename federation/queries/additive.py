"""The additive model's rounds: sums over all training rows, of gradients and for calibration."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.limits import check_vector
from fedpareto.core.protocol.messages import StatisticSum, SumCalibration, SumGradients
from fedpareto.core.protocol.work import gradient_rounds
from fedpareto.core.sums import Sums, Weighted
from fedpareto.core.task import Task
from fedpareto.federation.participant import Participant
from fedpareto.federation.terms import Terms
from fedpareto.privacy.answers import Disclosure, UnderMasks, UnderNoise
from fedpareto.privacy.dp.noise import SecretNoise
from fedpareto.privacy.protection import Protection
from fedpareto.training.additive import sums as row_sums
from fedpareto.training.additive.sums import Part

from .base import MODEL_FIELDS, Answered, Quota, Sender, SummedQuery, Verdicts
from .train import spare_rounds


class RoundSum(SummedQuery[Any], UnderMasks, UnderNoise):
    """One or more parts, each of which is a release with its own share of the noise."""

    @abstractmethod
    def parts(self, request: Any, site: Participant) -> list[Part]:
        """Sum over the site's rows. No row may make this fail."""

    @abstractmethod
    def size(self, task: Task, job: ClientJob, round: int) -> int:
        """Count the numbers in all parts."""

    def is_planned_by(self, job: ClientJob, protection: Protection) -> bool:
        return job.model.is_additive and job.analysis is None

    def quota(self, request: Any, job: ClientJob) -> Quota:
        return Quota(type(request).__name__, due=True, spare=spare_rounds(job))

    def answer(self, request: Any, site: Participant) -> StatisticSum:
        site.state.bind()
        return StatisticSum(values=torch.cat([part.total for part in self.parts(request, site)]))

    answer_masked = answer

    def answer_noisy(self, request: Any, site: Participant, noise: SecretNoise) -> StatisticSum:
        at_one_site = site.terms.protection.noise_at_one_site
        released = [
            noise.release(part.total, part.sensitivity * at_one_site(part.release))
            for part in self.parts(request, site)
        ]
        return StatisticSum(values=torch.cat(released))

    def check(self, request: Any, reply: StatisticSum, sender: Sender) -> None:
        check_vector(
            reply.values, (self.size(sender.setup.task, sender.job, request.round),), torch.float64
        )

    def sums(self, reply: StatisticSum, answered: Answered) -> Sums:
        return Sums({(answered.phase,): Weighted(reply.values.numpy())})

    def read(self, pooled: Sums, size: int) -> Tensor:
        [phase] = self.phases
        return torch.from_numpy(pooled[phase,].total.reshape(size))


class GradientsQuery(RoundSum):
    request = SumGradients
    phases = ("gradients",)
    servers_choices = (*MODEL_FIELDS, "bound")  # the noise grows with the bound
    discloses = Disclosure(StatisticSum, "gradients", "the sum of all rows' clipped gradients")
    discloses_noisy = Disclosure(
        StatisticSum, "noisy gradients", "the sum of all rows' clipped gradients, with noise"
    )

    def verdicts(self, request: SumGradients, terms: Terms) -> Verdicts:
        return {
            "round": 1 <= request.round <= gradient_rounds(terms.job.rounds),
            "sizes": len(request.sizes) == len(terms.job.objectives),
        }

    def parts(self, request: SumGradients, site: Participant) -> list[Part]:
        return row_sums.gradients(site.client(request).additive_rows, request)

    def size(self, task: Task, job: ClientJob, round: int) -> int:
        return task.layout.parameters.size + len(row_sums.with_sizes(task))


class CalibrationQuery(RoundSum):
    request = SumCalibration
    phases = ("calibration",)
    servers_choices = MODEL_FIELDS
    discloses = Disclosure(StatisticSum, "calibration", "how far off the model is on the whole")
    discloses_noisy = Disclosure(
        StatisticSum, "noisy calibration", "how far off the model is on the whole, with noise"
    )

    def verdicts(self, request: SumCalibration, terms: Terms) -> Verdicts:
        rounds = terms.job.rounds
        return {
            "round": gradient_rounds(rounds) < request.round <= rounds,
            "spreads": len(request.spreads) == len(terms.job.objectives),
        }

    def parts(self, request: SumCalibration, site: Participant) -> list[Part]:
        return [row_sums.calibration(site.client(request).additive_rows, request)]

    def size(self, task: Task, job: ClientJob, round: int) -> int:
        return sum(map(row_sums.calibration_width, task.objectives))
