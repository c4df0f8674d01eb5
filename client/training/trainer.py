"""Deciding how lanes run. The choice follows from the model and the lanes, never from a timing."""

import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import torch

from fedpareto.core.errors import DataError, blamed_on
from fedpareto.core.layout import ModelState
from fedpareto.core.seeds import torch_seeded
from fedpareto.data.rows import Rows

from .lanes import Lane, Outcome
from .probe import Traits, probe_model
from .runners import Block, run_alone, run_stacked
from .runtime import ModelRuntime
from .trial import Trial, try_step

STACK_BYTES = {"cpu": 8 * 2**20, "cuda": 512 * 2**20}
"""How much of parameters and inputs one stack holds. On a CPU, more only falls out of the cache."""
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
        if self._tried and self.runtime.job.model.factory is not None:
            self.runtime.forget_replicas()  # the trials may have left their marks on the model
        self._tried = False
        jobs = self._jobs(lanes)
        cores = torch.get_num_threads()
        # Lanes that draw random numbers take turns, since torch has one generator for all threads.
        side_by_side = self.runtime.device.type == "cpu" and not any(map(self._is_random, lanes))
        work = [[lanes[at] for at in job] for job in jobs]
        if side_by_side and len(jobs) >= cores > 1:
            blocks = list(_workers(cores).map(self._run_job, work))
            torch.set_num_threads(cores)
        else:
            blocks = list(map(self._run_job, work))
        outcomes: dict[int, Outcome] = {}
        for job, (vectors, buffers, losses) in zip(jobs, blocks, strict=True):
            rows = map(Outcome, vectors.cpu().unbind(), buffers.cpu().unbind(), losses.tolist())
            outcomes.update(zip(job, rows, strict=True))
        for at in (at for job in jobs if job[1:] and self.runtime.has_users_code for at in job):
            if any(map(math.isnan, outcomes[at].losses)):  # alone, it can leave a batch out
                [outcomes[at]] = self.run([lanes[at]])
        return [outcomes[at] for at in range(len(lanes))]

    def _run_job(self, lanes: Sequence[Lane]) -> Block:
        with torch.enable_grad():
            if len(lanes) > 1:
                return run_stacked(self.runtime, lanes)
            [lane] = lanes
            seeded = torch_seeded(*lane.seed) if self._is_random(lane) else nullcontext()
            with blamed_on(lane.step_name, DataError), seeded:
                return run_alone(self.runtime, lane)

    def _is_random(self, lane: Lane) -> bool:
        random = any(self._traits[name].random for name in lane.recipe.objectives)
        return random or not lane.rows.store.stackable

    def _jobs(self, lanes: Sequence[Lane]) -> list[list[int]]:
        """Group the lanes' positions into stacks; a lane that cannot be stacked goes alone."""
        runtime = self.runtime
        on_cpu = runtime.device.type == "cpu"
        if not runtime.job.local.stack or (on_cpu and runtime.convolutional):
            return [[at] for at in range(len(lanes))]
        groups: dict[object, list[int]] = {}
        for at, lane in enumerate(lanes):
            groups.setdefault(self._kinship(lane) or at, []).append(at)
        jobs = []
        for group in groups.values():
            rows = min(max(lanes[at].batches.shape[1] for at in group), runtime.piece_rows)
            lane_bytes = 4 * (runtime.layout.parameters.size + rows * runtime.input_size)
            held = rows * runtime.row_bytes.get(lanes[group[0]].rows.store, 0)
            most = max(STACK_BYTES["cpu" if on_cpu else "cuda"] // max(lane_bytes, held // 8), 1)
            count = -(-len(group) // most)
            jobs += [
                group[len(group) * at // count : len(group) * (at + 1) // count]
                for at in range(count)
            ]
        return jobs

    def _kinship(self, lane: Lane) -> tuple[object, ...] | None:
        """Lanes of equal kinship may share a stack. Padding at most doubles a lane's batch."""
        stackable, paddable = self._abilities(lane.recipe.objectives)
        if not stackable or not lane.rows.store.stackable:
            return None
        width = lane.batches.shape[1]
        if paddable:
            local = self.runtime.job.local
            small = width <= max(local.batch_size, min(local.round_rows or 0, SMALL_BATCH))
            width = 0 if small else width.bit_length()
        kind = self.runtime.head_kind(lane.recipe)
        recipe = lane.recipe._replace(objectives=()) if kind else lane.recipe
        return recipe, kind, width, lane.rows.store.form

    def _abilities(self, objectives: Sequence[str]) -> tuple[bool, bool]:
        traits = [self._traits[name] for name in objectives]
        return all(trait.stackable for trait in traits), all(trait.paddable for trait in traits)


@functools.cache
def _workers(cores: int) -> ThreadPoolExecutor:
    """Threads that each keep one core busy with whole jobs, which beats splitting small kernels."""

    def use_one_core() -> None:
        torch.get_num_threads()  # settles the thread's lazy set-up, which would undo the next line
        torch.set_num_threads(1)

    return ThreadPoolExecutor(cores, "fedpareto-lane", use_one_core)
