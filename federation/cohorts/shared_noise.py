"""A cohort whose sites share the noise. They send plain sums, and the server takes their step."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fedpareto.core.protocol.work import LocalWork
from fedpareto.privacy.dp.weighing import loss_scale, step_bound
from fedpareto.privacy.protection import Contribution

from .accumulators import Accumulator
from .base import MODEL, Aggregate
from .protected import ProtectedCohort


class SharedNoiseCohort(ProtectedCohort):
    """It gives an algorithm what sites that took the step themselves would: a mean by rows."""

    def _fold(
        self, contributions: Sequence[Contribution], work: LocalWork, accumulator: Accumulator
    ) -> Aggregate:
        [together] = contributions
        privacy = self._federation.job.privacy
        assert privacy is not None
        # In units of the clipping bound, and as if every row had been sampled.
        total = torch.from_numpy(together.sums["noisy sum",].total) / privacy.rate
        keys = []
        means = torch.zeros(0, 0)
        variances = {}
        if work.by_objective:
            keys = [name for name in self.setup.objectives if self._rows_with(name)]
            means = self._sketches(total, keys, work, clip=privacy.clip)
            noise = self._step_noise * math.sqrt(len(together.sites))
            variances = {name: (noise / self._rows_with(name)) ** 2 for name in keys}
        elif work.returns != "nothing":
            keys = [MODEL]
            rows = sum(self.setup.clients[name].rows for name in together.sites)
            bound = step_bound(privacy.clip, len(self.setup.objectives))
            means = self._difference(total.view(len(self._state.parameters)) * bound / rows, work)
        losses = dict.fromkeys(variances, math.nan)
        if work.by_objective and work.exact_losses:
            losses = dict(zip(keys, means[:, -1].clamp(min=0).tolist(), strict=True))
        return Aggregate(
            keys=keys,
            means=means[:, : work.sketch] if work.by_objective else means,
            losses=losses,
            clients=self._answered,
            buffers=self._state.buffers,
            failures=dict(self.failures),
            warnings=[],
            variances=variances,
        )

    def _rows_with(self, objective: str) -> int:
        return sum(self.setup.clients[name].labelled.get(objective, 0) for name in self._answered)

    def _sketches(self, total: Tensor, keys: list[str], work: LocalWork, *, clip: float) -> Tensor:
        objectives = self.setup.objectives
        sums = total.view(len(objectives), work.sketch + work.exact_losses) * clip
        sums[:, work.sketch :] /= loss_scale(clip, len(objectives))
        return torch.stack([sums[objectives.index(name)] / self._rows_with(name) for name in keys])

    def _difference(self, gradient: Tensor, work: LocalWork) -> Tensor:
        """Take the step of `training/mixing.py`, in place, for all sites at once."""
        segment = self.setup.task.layout.parameters
        shares = self.shares(by_rows=True)
        weight_decay = self._federation.job.local.weight_decay
        parameters = segment.views(self._state.parameters)
        for at, view in enumerate(segment.views(gradient)):
            names = [name for name in shares if at in self.setup.reach[name]]
            if not names:
                rate, decay = 0.0, 0.0
            elif work.mix is None:
                rate, decay = work.lr, max(shares[name] for name in names)
            elif work.task_specific[at]:
                view *= len(self.setup.objectives)
                rate, decay = work.lr * work.mix.coefficients[names[0]][1], shares[names[0]]
            else:
                rate = work.mix.shared_lr
                decay = sum(work.mix.coefficients[name][0] * shares[name] for name in names)
            view.add_(parameters[at], alpha=weight_decay * decay).mul_(-rate)
        return gradient[None]
