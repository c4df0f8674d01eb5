"""Deciding how lanes run. The choice follows from the model and the lanes, never from a timing."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

import numpy as np
import torch

from fedpareto.core.errors import DataError, UserError, blamed_on
from fedpareto.core.layout import ModelState
from fedpareto.core.seeds import torch_seeded
from fedpareto.data.rows import Index, Rows, Store

from .collating import with_collated_rows
from .draws import Draws
from .lanes import Lane, Outcome, Recipe
from .probe import Traits, probe_model, random_states
from .row_means import may_be_a_mean
from .runners import run_alone, run_stacked
from .runtime import ModelRuntime
from .stack import Stack, Trained
from .trial import Trial, try_step

T = TypeVar("T")
STACK_BYTES = {"cpu": 12 * 2**20, "cuda": 512 * 2**20}
"""How much of parameters and inputs one stack holds.

On a CPU, more falls out of the cache, and with less the threads wait for Python's lock.
"""
SMALL_BATCH = 512
"""Up to this size, padding the batches that `round_rows` gives costs less than another stack."""


class Trainer:
    """Trains lanes: in stacks where the model allows it, and else one on each core."""

    def __init__(self, runtime: ModelRuntime) -> None:
        self.runtime = runtime
        self._tried = False
        self._traits: dict[str, Traits] = {}
        self._trials: dict[tuple[str, Rows], Trial] = {}

    def has_labels(self, objective: str, state: ModelState, rows: Rows, client: str) -> bool:
        """Try the user's code on a client's rows. Only an own loss knows what its labels are."""
        if not self.runtime.has_users_code:
            return True
        # Where the code has run on another client's rows, the fault lies with these.
        return self._trial(objective, state, rows, client * (objective in self._traits)).labelled

    def traits(self, objective: str, state: ModelState, rows: Rows) -> Traits:
        if objective not in self._traits:
            trial = self._trial(objective, state, rows)
            self._traits[objective] = probe_model(self.runtime, trial)
        return self._traits[objective]

    def require_whole_gradient(self, objective: str, state: ModelState, rows: Rows) -> None:
        """Keep a full batch in one piece if the user's loss is not a mean over rows."""
        runtime = self.runtime
        is_cut = runtime.job.work.full_batch and len(rows) > runtime.gradient_rows(rows.store)
        if not (is_cut and runtime.is_users(objective)):
            return
        module = runtime.load(state.parameters, state.buffers, training=False).module
        with blamed_on(f"The loss of {objective}", DataError):
            if may_be_a_mean(runtime, module, rows, objective):
                return
        runtime.couples_rows = True
        if len(rows) > runtime.gradient_rows(rows.store):
            raise UserError(
                f"The loss of {objective} is not a mean over rows, and a full batch is too large "
                'to take in one piece. Use a strategy with mini-batches, such as "fsmgda".'
            )

    def forget_trials(self) -> None:
        """Let go of what was tried on one client's rows, once it has joined."""
        self._trials.clear()

    def _trial(self, objective: str, state: ModelState, rows: Rows, client: str = "") -> Trial:
        if (objective, rows) not in self._trials:
            runtime, self._tried = self.runtime, True
            self._trials[objective, rows] = trial = try_step(
                runtime, objective, state, rows, client
            )
            if trial.edits:
                runtime.stepping = replace(runtime.stepping, inexact=True)
        return self._trials[objective, rows]

    def run(self, lanes: Sequence[Lane]) -> list[Outcome]:
        """Train the lanes, and return their outcomes in the same order."""
        groups = with_collated_rows(self.runtime, lanes)
        return [outcome for group in groups for outcome in self._run_seeded(group)]

    def run_stack(self, stack: Stack) -> Trained | None:
        """Return None if the user's code fails in a stack. Each lane alone then shows why."""
        try:
            return run_stacked(self.runtime, stack, draws=self.draws(stack.recipe))
        except Exception as error:
            if isinstance(error, UserError) or not self.runtime.has_users_code:
                raise
            return None

    def draws(self, recipe: Recipe) -> Draws:
        """Say what the model and the losses of such a lane may draw."""
        return max(self._traits[name].draws for name in recipe.objectives)

    def _run_seeded(self, lanes: Sequence[Lane]) -> list[Outcome]:
        """Code that drew nothing in its probe may draw later. Then its lanes run again, seeded."""
        if not self.runtime.has_users_code:
            return self._run_group(lanes)
        before = random_states(self.runtime)
        outcomes = self._run_group(lanes)
        if random_states(self.runtime) == before:
            return outcomes
        for name in {name for lane in lanes for name in lane.recipe.objectives}:
            self._traits[name] = replace(self._traits[name], draws=Draws.ANYTHING, paddable=False)
        with torch.enable_grad():
            return list(map(self._run_alone, lanes))

    def _run_group(self, lanes: Sequence[Lane]) -> list[Outcome]:
        jobs = self._jobs(lanes)
        # Alone, lanes that draw must take turns, since torch has one generator for all threads.
        in_turn = any(len(job) == 1 and self._is_random(lanes[job[0]]) for job in jobs)
        work = [partial(self._run_job, [lanes[at] for at in job]) for job in jobs]
        found: dict[int, Outcome | None] = {}
        for job, outcomes in zip(jobs, self.run_all(work, in_turn=in_turn), strict=True):
            found.update(zip(job, outcomes, strict=True))
        with torch.enable_grad():
            return [found[at] or self._run_alone(lane) for at, lane in enumerate(lanes)]

    def run_all(self, jobs: Sequence[Callable[[], T]], *, in_turn: bool = False) -> list[T]:
        """Give each core whole jobs, if there are enough of them."""
        if self._tried and self.runtime.job.model.factory is not None:
            self.runtime.forget_replicas()  # the trials may have left their marks on the model
        self._tried, cores = False, torch.get_num_threads()
        if in_turn or self.runtime.device.type != "cpu" or not len(jobs) >= cores > 1:
            return list(map(_with_gradients, jobs))
        results = list(_workers(cores).map(_with_gradients, jobs))
        torch.set_num_threads(cores)
        return results

    def stack_key(self, recipe: Recipe) -> object:
        """Lanes with the same key may share a stack. Those that cannot be stacked have None."""
        runtime = self.runtime
        if not all(self._traits[name].stackable for name in recipe.objectives):
            return None
        if runtime.dense is None or not runtime.runs_dense(recipe):
            return recipe
        steps = recipe._replace(objectives=(), mixture=None)
        return steps, recipe.mixture is None, runtime.dense.head_kind(recipe)

    def width_classes(self, recipe: Recipe, widths: Index) -> Index:
        """Batches of one class may share a stack. Padding at most doubles a lane's batch."""
        if not all(self._traits[name].paddable for name in recipe.objectives):
            return widths
        local = self.runtime.job.local
        small = max(local.batch_size, min(local.round_rows or 0, SMALL_BATCH))
        return np.where(widths <= small, 0, np.frexp(widths)[1])

    def in_stacks(self, lanes: Index, *, width: int, store: Store, copies: int) -> list[Index]:
        """Cut lanes of one key into one stack, or an even number. Each has `copies` of a model."""
        runtime, rows = self.runtime, min(width, self.runtime.piece_rows)
        numbers = rows * (runtime.input_size + 2 * runtime.head_width)
        numbers += copies * runtime.layout.parameters.size + runtime.layout.buffers.size
        lane_bytes = 4 * numbers
        held = rows * runtime.row_bytes.get(store, 0)
        room = STACK_BYTES["cpu" if runtime.device.type == "cpu" else "cuda"]
        count = -(-len(lanes) // max(room // max(lane_bytes, held // 8), 1))
        return np.array_split(lanes, min(count + count % 2, len(lanes))) if count > 1 else [lanes]

    def _run_job(self, lanes: Sequence[Lane]) -> Sequence[Outcome | None]:
        """A lane that has no outcome must run again, alone."""
        runtime, first = self.runtime, lanes[0]
        is_dense = runtime.runs_dense(first.recipe) and self._stack_key_of(first)
        if len(lanes) == 1 and not is_dense:
            return [self._run_alone(first)]
        stack = Stack.of(lanes)
        trained = self.run_stack(stack)
        if trained is None:
            return [None] * len(lanes)
        buffers = stack.buffers if trained.buffers is None else trained.buffers.cpu()
        rows = zip(lanes, trained.vectors().cpu(), buffers, trained.losses.tolist(), strict=True)
        outcomes: list[Outcome | None] = []
        for lane, vector, own_buffers, every_loss in rows:
            losses = [every_loss[at] for at in runtime.columns_of(lane.recipe)]
            # Alone, a lane can leave out a batch that has no label.
            may_lack_labels = runtime.has_users_code and any(map(math.isnan, losses))
            outcomes.append(None if may_lack_labels else Outcome(vector, own_buffers, losses))
        return outcomes

    def _run_alone(self, lane: Lane) -> Outcome:
        seeded = torch_seeded(*lane.seed) if self._is_random(lane) else nullcontext()
        with blamed_on(lane.step_name, DataError), seeded:
            [vector], [buffers], [losses] = run_alone(self.runtime, lane)
        return Outcome(vector.cpu(), buffers.cpu(), losses.tolist())

    def _is_random(self, lane: Lane) -> bool:
        return self.draws(lane.recipe) != Draws.NOTHING or not lane.rows.store.stackable

    def _jobs(self, lanes: Sequence[Lane]) -> list[list[int]]:
        """Group the lanes' positions into stacks; a lane that cannot be stacked goes alone."""
        groups: dict[object, list[int]] = {}
        for at, lane in enumerate(lanes):
            groups.setdefault(self._stack_key_of(lane) or at, []).append(at)
        jobs = []
        for group in groups.values():
            width = max(lanes[at].batches.shape[1] for at in group)
            first = lanes[group[0]]
            copies = first.recipe.copies
            stacks = self.in_stacks(
                np.array(group), width=width, store=first.rows.store, copies=copies
            )
            jobs += [stack.tolist() for stack in stacks]
        return jobs

    def _stack_key_of(self, lane: Lane) -> tuple[object, ...] | None:
        stack_key = self.stack_key(lane.recipe)
        if stack_key is None or not lane.rows.store.stackable:
            return None
        [width] = self.width_classes(lane.recipe, np.array(lane.batches.shape[1:]))
        return stack_key, width, lane.rows.store.form


def _with_gradients(job: Callable[[], T]) -> T:
    with torch.enable_grad():
        return job()


@cache
def _workers(cores: int) -> ThreadPoolExecutor:
    """Threads that each keep one core busy with whole jobs, which beats splitting small kernels."""

    def use_one_core() -> None:
        torch.get_num_threads()  # settles the thread's lazy set-up, which would undo the next line
        torch.set_num_threads(1)

    return ThreadPoolExecutor(cores, "fedpareto-lane", use_one_core)
