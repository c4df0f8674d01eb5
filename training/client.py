"""A client that has joined a run: it plans lanes, and finishes replies from their outcomes."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedpareto.core.errors import EXPLOSION, UserError
from fedpareto.core.layout import ModelState
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.messages import AboutModel, Join, Train, Update
from fedpareto.core.protocol.scores import Score
from fedpareto.core.seeds import generator
from fedpareto.data.rows import Index, Rows
from fedpareto.training.engine.lanes import Lane, Outcome, Recipe, draw_batches
from fedpareto.training.evaluation.closing import Closer
from fedpareto.training.evaluation.scoring import losses_of, score

from .data_watch import watch_data
from .failures import failing_here
from .mixing import mixture_of, weigh_heads
from .site import Site
from .splits import hold
from .state import PersonalModel, StateFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """The lanes that train the global model, and one personal lane for each candidate lambda."""

    request: Train
    shared: list[Lane]
    personal: list[Lane]

    @property
    def lanes(self) -> list[Lane]:
        return self.shared + self.personal


def recipe_of(
    request: Train, objectives: tuple[str, ...], *, sum_gradients: bool = False
) -> Recipe:
    raw = sum_gradients and request.returns == "sketches"
    return Recipe(objectives, request.steps, request.lr, sum_gradients, request.full_batch, raw=raw)


class Client:
    """One client in one run. Its answers are not yet fit to leave; `outgoing.py` sees to that."""

    def __init__(self, name: str, site: Site, join: Join, state: StateFolder) -> None:
        self.name = name
        self.join = join
        self.site = site
        self.state = state
        self.attack = site.attack if join.corrupt else None
        self._initial = ModelState(join.parameters, join.buffers, join.frozen)
        corrupts = bool(self.attack and self.attack.corrupts_labels)
        self.splits = hold(name, site, join, corrupts)
        self.trainer = site.trainer(join.task, self._initial)
        self._reach: dict[str, list[int]] = {}
        self._remarks: list[str] = []
        with failing_here("Trying the model on this site's rows", noisy=site.job.noisy):
            self._try_model(corrupts)
        self.trainer.forget_trials()
        self._untold = watch_data(site.job, join, self.splits.train.store, state)
        """Warnings that the next reply carries."""
        self.closer = Closer(self.trainer.runtime, self.splits)

    def _try_model(self, corrupts: bool) -> None:
        """Find the objectives that the rows have labels for, and what each one's loss reaches."""
        trainer, initial = self.trainer, self._initial
        unlabelled = [
            objective
            for objective, rows in self.splits.by_objective.items()
            if not trainer.has_labels(objective, initial, rows, self.name)
        ]
        if unlabelled and not self.site.job.noisy:
            self.splits = hold(self.name, self.site, self.join, corrupts, unlabelled)
        scored = (rows.store for rows in self.splits.sides().values())
        trainer.runtime.size_like(self.splits.train.store, scored)
        traits = {
            objective: trainer.traits(objective, initial, rows)
            for objective, rows in self.splits.by_objective.items()
        }
        self._reach = {objective: found.reach for objective, found in traits.items()}
        self._remarks = list(dict.fromkeys(text for t in traits.values() for text in t.warnings))

    def joined(self) -> messages.Joined:
        """At a real site, the warnings about its file stay in its own log."""
        splits, job = self.splits, self.site.job
        if splits.lambdas and not job.attack:  # under attack, a bad model is a result
            with failing_here("Checking the stored personal models", noisy=job.noisy):
                self.state.set_aside(self._has_diverged)
        about_rows = splits.warnings
        if self.site.access.reader == "site":
            for warning in about_rows:
                log.warning("%s: %s", self.name, warning)
            about_rows = []
        return messages.Joined(
            name=self.name,
            rows=len(splits.train),
            labelled={name: len(rows) for name, rows in splits.by_objective.items()},
            reach=self._reach,
            warnings=(self._told() + about_rows + self._remarks)[:100],
        )

    def plan(self, request: Train) -> Plan:
        splits, job = self.splits, self.site.job
        seed = (job.seed, request.round, self.name)
        rng = generator(*seed)
        size = None if request.full_batch else max(job.local.batch_size, request.batch_size)
        drawn: dict[Rows, Index] = {}

        def lane(recipe: Recipe, rows: Rows) -> Lane:
            if rows not in drawn:  # objectives with the same rows share their batches
                drawn[rows] = draw_batches(len(rows), request.steps, size, rng)
            start, names = (request.parameters, request.buffers), recipe.objectives
            return Lane(recipe, *start, rows, drawn[rows], (*seed, *names), client=self.name)

        shared, personal = [], []
        if request.by_objective:
            for name, rows in splits.by_objective.items():
                shared.append(lane(recipe_of(request, (name,), sum_gradients=True), rows))
        elif request.returns != "nothing":
            shared = [lane(self.shared_recipe(request), splits.train)]
        if request.personal:
            v = self.personal_model(request)
            for pull in splits.lambdas:
                personal.append(copy := lane(recipe_of(request, splits.objectives), splits.train))
                copy.parameters, copy.buffers = v.parameters, v.buffers
                copy.anchor, copy.pull = request.parameters, pull
        return Plan(request, shared, personal)

    def shared_recipe(self, request: Train) -> Recipe:
        """Return the recipe of the one lane whose change the server wants."""
        recipe = recipe_of(request, self.splits.objectives)
        if request.returns != "mixture":
            return recipe
        return recipe._replace(mixture=mixture_of(request, self.splits, self._reach))

    def weigh_heads(self, change: Tensor, request: Train) -> None:
        heads = self.trainer.runtime.layout.parameters.views(change)
        weigh_heads(heads, request, self.splits, self._reach)

    def finish(self, plan: Plan, outcomes: Sequence[Outcome]) -> Update:
        request = plan.request
        shared, personal = outcomes[: len(plan.shared)], outcomes[len(plan.shared) :]
        chosen = self._keep_best(request, personal) if personal else None
        first = [loss for outcome in shared or personal[:1] for loss in outcome.losses]
        losses = dict(zip(self.splits.objectives, first, strict=True))
        if request.exact_losses:
            losses = self.probe(request).losses
        elif any(map(math.isnan, first)) and self.trainer.runtime.has_users_code:
            exact = self.probe(request).losses  # the first batch may have had no label
            losses = {s: exact[s] if math.isnan(loss) else loss for s, loss in losses.items()}
        updates, buffers = torch.zeros(0), request.buffers
        if shared:
            if request.returns in ("difference", "mixture"):
                updates = shared[0].vector.sub_(request.parameters)[None]
                if request.mix:
                    self.weigh_heads(updates, request)
            else:
                updates = torch.stack([outcome.vector for outcome in shared])
            if len(buffers):
                buffers = torch.stack([outcome.buffers for outcome in shared]).mean(0)
        return Update(
            losses=losses,
            updates=updates,
            buffers=buffers,
            chosen_lambda=chosen,
            warnings=self._told(),
        )

    def combine(self, request: messages.Combine) -> messages.Combination:
        updates = self.state.stashed(request.round)
        if updates is None:
            raise UserError(f"The updates of round {request.round} are no longer at hand.")
        shared, heads = torch.tensor([request.shared, request.own], dtype=updates.dtype) @ updates
        task_specific = self.trainer.runtime.layout.parameters.mask(request.task_specific)
        return messages.Combination(update=torch.where(task_specific, heads, shared))

    def probe(self, request: AboutModel) -> messages.Losses:
        unknown = dict.fromkeys(self.splits.objectives, math.nan)
        return messages.Losses(losses=unknown | self.losses(request, self.splits.train))

    def losses(self, model: AboutModel | PersonalModel, rows: Rows) -> dict[str, float]:
        return losses_of(self.score(model, rows, losses_only=True))

    def close(self, request: messages.Finish) -> messages.Finished:
        final, round = (
            ModelState(request.parameters, request.buffers, self._initial.frozen),
            request.accepted,
        )
        if self.site.job.offsets:
            shifted = self.closer.with_offsets(request, request.closing or messages.Closing())
            self.state.keep_personal(round := request.round, shifted, [])
        elif self.splits.lambdas and request.accepted:
            self.personal_model(request)  # so that the one to keep is there before the others go
        notes = {"held": list(self.splits.objectives), "thresholds": request.thresholds}
        self.state.close(self.trainer.runtime.layout.state_dict(final), round, request.keep, notes)
        return messages.Finished(warnings=self._told())

    def personal_model(self, request: AboutModel) -> PersonalModel:
        initial = PersonalModel(self._initial.parameters, self._initial.buffers)
        model, warnings = self.state.resume_personal(
            request.accepted, request.round, len(initial.parameters)
        )
        self._untold += [text for text in warnings if text not in self._untold]
        return model or initial

    def _has_diverged(self, model: PersonalModel) -> bool:
        """Huge weights alone may be right, so the loss must also be worse than at the start."""
        initial = PersonalModel(self._initial.parameters, self._initial.buffers)
        if model.parameters.shape != initial.parameters.shape:
            return False
        if model.parameters.abs().max() <= EXPLOSION * initial.parameters.abs().max().clamp(1):
            return False
        now, first = (sum(self.losses(m, self.splits.train).values()) for m in (model, initial))
        return math.isnan(now) or now > first

    def _told(self) -> list[str]:
        told, self._untold = self._untold, []
        return told

    def _keep_best(self, request: Train, outcomes: Sequence[Outcome]) -> float:
        """Keep the candidate with the least loss on the held-back rows, and return its lambda."""
        models = [PersonalModel(outcome.vector, outcome.buffers) for outcome in outcomes]

        def held_back_loss(at: int) -> float:
            total = sum(self.losses(models[at], self.splits.held_back).values())
            return math.inf if math.isnan(total) else total

        best = min(range(len(models)), key=held_back_loss) if models[1:] else 0
        self.state.keep_personal(request.round, models[best], [request.accepted, *request.keep])
        return self.splits.lambdas[best]

    def score(
        self, model: AboutModel | PersonalModel, rows: Rows, *, losses_only: bool = False
    ) -> dict[str, Score]:
        runtime, objectives = self.trainer.runtime, self.splits.objectives
        if not objectives:
            return {}
        return score(
            runtime, model.parameters, model.buffers, rows, objectives, losses_only=losses_only
        )


def answer_together(clients: Sequence[Client], plans: Sequence[Plan]) -> Iterator[Update]:
    """Train the lanes of several clients of one site in common stacks, and yield their replies."""
    lanes = [lane for plan in plans for lane in plan.lanes]
    outcomes = iter(clients[0].trainer.run(lanes) if lanes else ())
    for client, plan in zip(clients, plans, strict=True):
        yield client.finish(plan, [next(outcomes) for _ in plan.lanes])
