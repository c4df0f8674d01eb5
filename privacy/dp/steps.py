"""A client's answers under differential privacy. Each is a function of noisy sums alone.

Every sum is over a fresh Poisson sample of units, each clipped, and is divided by the sample's
expected size as declared. A step and a weighing are so the same subsampled Gaussian.

The lanes and the reply are those of `training/planning.py`. Only the gradients differ.

Where the sites share the noise, a site's own part is too small to build on. So it takes no step,
and sends the noisy sum itself, with noise for the objectives that it lacks too.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.errors import DataError, blamed_on
from fedpareto.core.layout import ModelState
from fedpareto.core.protocol.messages import Evaluate, Joined, NoisyScores, Train
from fedpareto.core.protocol.work import LOSS_CAP
from fedpareto.core.seeds import torch_seeded
from fedpareto.data.rows import Index, Rows
from fedpareto.objectives.noisy_scores import contributions, width_of
from fedpareto.training.client import Client
from fedpareto.training.engine.descent import descend
from fedpareto.training.engine.runners import lane_corrections
from fedpareto.training.holdings import Holdings
from fedpareto.training.planning import Plan, update_for
from fedpareto.training.sketch import Sketcher

from .accounting import Mechanism
from .noise import SecretNoise
from .per_row import PerRow
from .trial import PrivateTrial
from .units import Units, clipped_sum
from .weighing import loss_scale, step_bound


class NoisyClient:
    """It holds every objective that it was assigned, and has the rows that were declared for it."""

    def __init__(self, client: Client) -> None:
        join, splits = client.join, client.splits
        self._client = client
        self._runtime = runtime = client.trainer.runtime
        self._mechanism = Mechanism.of(client.site.job)
        self._settings = self._mechanism.settings
        self._held = [name for name in join.task.specs if name in join.assigned]
        self._shares_noise = client.site.job.shares_noise
        self._declared = self._mechanism.rows_of(client.name)
        # Which rows choose Ditto's lambda follows from their places, so they train too.
        rows = Rows(splits.train.store, np.union1d(splits.train.index, splits.held_back.index))
        self._units = Units.of(rows)
        self._initial = ModelState(join.parameters, join.buffers, join.frozen)
        site = client.site
        trial = PrivateTrial(runtime, self._initial, self._held)
        self._findings = trial.run(rows, site.public_examples(), site.access.reader)
        self._rows = self._per_row(rows)
        self._segment = runtime.layout.parameters

    def joined(self) -> Joined:
        labelled = dict.fromkeys(self._held, self._declared)
        name, reach = self._client.name, self._findings.reach
        unreported = [
            f"with privacy.epsilon, only the loss of {objective} is reported, and not its metrics."
            for objective in self._held
            if self._runtime.is_users(objective) and self._runtime.custom[objective].metrics
        ]
        warnings = unreported + self._findings.warnings
        return Joined(
            name=name, rows=self._declared, labelled=labelled, reach=reach, warnings=warnings
        )

    def train(self, request: Train, noise: SecretNoise) -> Tensor:
        """Return a sketch for each objective, one difference, or nothing."""
        if request.returns == "nothing" or not self._held:
            return torch.zeros(0)
        step = f"A private step of {self._client.name}"
        with blamed_on(step, DataError), torch_seeded(noise.seed()), torch.enable_grad():
            plan = self._plan(request)
            if self._shares_noise:
                return self._part_of_the_sum(plan, noise)
            if request.by_objective:
                return self._sketches(plan, noise).to(request.parameters.dtype)
            updates = plan.updates(self._descend(plan, noise)[None], self._segment)
        if plan.update.state_name:  # it follows from the noisy steps alone
            self._client.keep_update_state(request, plan.next_states(updates)[0])
        return updates

    def scores(self, request: Evaluate, noise: SecretNoise, *, models: int = 1) -> NoisyScores:
        """Test units never train, so one release, of so many `models`, has the run's whole ε."""
        test, sums = self._client.splits.test, {}
        released = list(self._runtime.task.specs) if self._shares_noise else self._held
        if not self._client.site.job.global_model:
            released = []
        deviation = self._mechanism.at_one_site("scores") * math.sqrt(models * len(released))
        rows = (
            self._rows if test.store is self._rows.store or not len(test) else self._per_row(test)
        )
        rows.load(request.parameters, training=False)
        for name in released:
            spec = self._runtime.task.specs[name]

            def vectors(index: Index, name: str = name) -> Tensor:
                found = rows.outcomes(index, name).cpu()
                labels = torch.zeros(len(index))
                if name not in self._runtime.custom:
                    labels = torch.from_numpy(test.labels(name)[index])
                return contributions(
                    self._runtime.task.specs[name], found[:, 0], found[:, 1:], labels
                )

            total = torch.zeros(width_of(spec), dtype=torch.float64)
            scored = test.labelled([name]) if name in self._held else test.subset(test.index[:0])
            with blamed_on(f"Scoring {name}", DataError), torch_seeded("score"):
                for means in Units.of(scored).means(vectors, self._segment.size):
                    total += clipped_sum(means, 1.0)
            sums[name] = noise.release(total, deviation).tolist()
        return NoisyScores(sums=sums)

    def _plan(self, request: Train) -> Plan:
        """Plan on what was declared, since what the rows really hold must not show.

        The personal lanes are left out: they stay at the site, and so train without noise.
        """
        client, objectives = self._client, list(self._runtime.task.specs)
        heads = self._heads(request)
        # Every objective adds to a unit's one vector on all parameters but the others' own heads.
        reach = {
            name: [at for at in self._slots if heads.get(at, name) == name] for name in self._held
        }
        holdings = Holdings.of(
            objectives,
            reach=reach,
            coverage=np.isin([objectives], self._held).astype(float),
            candidates=np.zeros((1, 0), bool),
        )
        states = torch.zeros(1, 0)
        if update_for(request, client.site).state_name:
            # A crash may have left the state of an answer that never left, and was never counted.
            client.state.update_states.forget_from(request.round)
            states = client.update_state(request)[None]
        global_only = request.model_copy(update={"personal": False})
        return Plan(global_only, holdings, site=client.site, states=states)

    def _descend(self, plan: Plan, noise: SecretNoise) -> Tensor:
        """Run the plan's one lane on noisy gradients, and return its final parameters."""
        request, [recipe] = plan.request, plan.recipes
        count = len(self._runtime.task.specs)
        heads = self._heads(request)
        bound = step_bound(self._settings.clip, count)
        x = self._runtime.to_device(request.parameters).clone()
        reached = {at for reach in self._findings.reach.values() for at in reach}

        def gradients() -> Sequence[Tensor | None]:
            mean = self._mean(self._gradient_sum(plan, x, noise), bound, noise)
            views = enumerate(self._segment.views(mean.to(x)))
            return [
                g.mul_(count if at in heads else 1) if at in reached else None for at, g in views
            ]

        pull = float(plan.pulls[0])
        corrections = lane_corrections(
            self._runtime,
            request.parameters if pull else None,
            pull=pull,
            shift=None if plan.shifts is None else plan.shifts[0],
        )
        descend(
            self._segment.views(x),
            _OnceAStep(gradients),
            recipe=recipe,
            stepping=self._runtime.stepping,
            corrections=corrections,
        )
        return x.cpu()

    def _gradient_sum(self, plan: Plan, x: Tensor, noise: SecretNoise) -> Tensor:
        """Sum a fresh sample's vectors: Σ c_s g_s on shared parameters, g_s / S on each head."""
        [recipe] = plan.recipes
        count = len(self._runtime.task.specs)
        weights = dict(zip(recipe.objectives, recipe.weights, strict=True))
        heads = self._heads(plan.request)
        factors = [1 / (count * weights[heads[at]]) if at in heads else 1.0 for at in self._slots]
        self._rows.load(x, training=True)
        sample = self._units.sample(self._settings.rate, noise)
        bound = step_bound(self._settings.clip, count)
        return self._rows.clipped_sum(sample, weights, factors, bound)

    def _part_of_the_sum(self, plan: Plan, noise: SecretNoise) -> Tensor:
        """Return the sum in units of its bound, in float64, with this site's part of the noise."""
        objectives = list(self._runtime.task.specs)
        if plan.request.by_objective:
            own = self._sketch_sums(plan, noise) / self._settings.clip
            total = own.new_zeros(len(objectives), own.shape[1])
            total[[objectives.index(name) for name in self._held]] = own
        else:
            x = self._runtime.to_device(plan.request.parameters)
            bound = step_bound(self._settings.clip, len(objectives))
            total = self._gradient_sum(plan, x, noise)[None] / bound
        return noise.release(total, self._mechanism.at_one_site("steps"))

    def _sketches(self, plan: Plan, noise: SecretNoise) -> Tensor:
        clip = self._settings.clip
        means = self._mean(self._sketch_sums(plan, noise), clip, noise)
        means[:, plan.request.sketch :] /= loss_scale(clip, len(self._runtime.task.specs))
        return means

    def _sketch_sums(self, plan: Plan, noise: SecretNoise) -> Tensor:
        """Sketch each unit's gradients on the shared parameters, and clip all lanes' together.

        Each objective has a row. If losses are asked for, it ends in the capped loss, and those
        take a quarter of the bound's square.
        """
        request = plan.request
        objectives = [plan.holdings.objectives[at] for at in plan.rows]
        size, clip, count = request.sketch, self._settings.clip, len(objectives)
        heads, seed = self._heads(request), self._client.site.job.seed
        shared = self._segment.mask([at not in heads for at in self._slots])
        drawn = Sketcher.draw(seed, request.round, size, torch.zeros_like(shared))
        buckets, signs = self._runtime.to_device((drawn.buckets, drawn.signs * shared))
        scale = loss_scale(clip, len(self._runtime.task.specs))

        def vectors(index: Index) -> Tensor:
            parts = [
                signs.new_zeros(len(index), size).index_add_(
                    1, buckets, self._rows.gradients(index, {name: 1.0}) * signs
                )
                for name in objectives
            ]
            for name in objectives if request.exact_losses else ():
                losses = self._rows.outcomes(index, name)[:, :1].double()
                parts.append(losses.nan_to_num(0).clamp(0, LOSS_CAP) * scale)
            return torch.cat(parts, 1).cpu()

        self._rows.load(request.parameters, training=False)
        total = torch.zeros(count * (size + request.exact_losses), dtype=torch.float64)
        sample, cut = self._units.sample(self._settings.rate, noise), count * size
        for means in sample.means(vectors, self._segment.size):
            total[:cut] += clipped_sum(means[:, :cut], clip * 0.75 ** (request.exact_losses / 2))
            total[cut:] += clipped_sum(means[:, cut:], clip / 2)
        losses = total[cut:].view(count, int(request.exact_losses))
        return torch.cat([total[:cut].view(count, size), losses], 1)

    def _mean(self, total: Tensor, bound: float, noise: SecretNoise) -> Tensor:
        released = noise.release(total, self._mechanism.noise_multiplier * bound)
        return released.div_(self._settings.rate * self._declared)

    def _heads(self, request: Train) -> dict[int, str]:
        """Map each parameter tensor that is an own head here to its objective."""
        own = {at for at, flag in enumerate(request.task_specific) if flag}
        return {
            at: name for name, reach in self._findings.reach.items() for at in reach if at in own
        }

    @property
    def _slots(self) -> range:
        return range(len(self._segment.slots))

    def _per_row(self, rows: Rows) -> PerRow:
        return self._findings.path.per_row(self._runtime, rows.store, self._initial)


@dataclass
class _OnceAStep:
    """An optimiser may ask for a step's gradient many times, and the accountant counts one."""

    release: Callable[[], Sequence[Tensor | None]]
    stacked: bool = False
    loss: Tensor | float = 0.0
    _last: dict[int, Sequence[Tensor | None]] = field(default_factory=dict)

    def __call__(self, step: int) -> Sequence[Tensor | None]:
        if step not in self._last:
            self._last = {step: self.release()}
        return self._last[step]
