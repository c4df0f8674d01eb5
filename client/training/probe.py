"""A trial step that finds out what the user's model and losses do, before any real training."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from fedpareto.core.errors import DataError, UserError, blamed_on
from fedpareto.core.layout import ModelState
from fedpareto.core.losses import prediction_of
from fedpareto.core.seeds import torch_seeded
from fedpareto.data.rows import Rows

from .batches import BatchLoader
from .gradients import Differentiator
from .lanes import Lane, Recipe
from .runners import run_alone, run_stacked
from .runtime import ModelRuntime

TRIAL_ROWS = 8


@dataclass(frozen=True)
class Traits:
    """What a step on one objective does.

    `reach` lists the parameters in its autograd graph. `paddable` means that no row's loss
    depends on the other rows of its batch.
    """

    reach: list[int]
    random: bool
    stackable: bool
    paddable: bool


def probe_model(runtime: ModelRuntime, objective: str, state: ModelState, rows: Rows) -> Traits:
    recipe = Recipe((objective,), steps=1, lr=0.0, sum_gradients=True, full_batch=False)
    batch = np.arange(TRIAL_ROWS)[None] % len(rows)
    lane = Lane(recipe, state.parameters, state.buffers, rows, batch, seed=())
    with torch_seeded("trial"):
        before = _random_state(runtime)
        reach = _reach_or_explain(runtime, lane)
        random = not torch.equal(before, _random_state(runtime)) or not rows.store.stackable
        vector, buffers, _ = run_alone(runtime, lane)
        if random or not torch.equal(buffers[0].cpu(), state.buffers):
            return Traits(reach, random, stackable=False, paddable=False)
        longer = replace(lane, batches=np.c_[batch, batch[:, :3]])
        stackable = _stack_agrees(runtime, [lane, lane], vector[0])
        paddable = objective not in runtime.custom and _stack_agrees(
            runtime, [lane, longer], vector[0]
        )
    return Traits(reach, random, stackable, paddable)


def _random_state(runtime: ModelRuntime) -> torch.Tensor:
    on_card = [torch.cuda.get_rng_state(runtime.device)] if runtime.device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *on_card])


def _stack_agrees(runtime: ModelRuntime, lanes: list[Lane], expected: torch.Tensor) -> bool:
    try:
        found = run_stacked(runtime, lanes)[0][0]
    except Exception:  # vmap refuses much that is fine in a loop, each with its own error
        return False
    return bool((found - expected).norm() <= 1e-2 * expected.norm())


def _reach_or_explain(runtime: ModelRuntime, lane: Lane) -> list[int]:
    if runtime.channels_last:
        try:
            return _reach(runtime, lane)
        except RuntimeError:  # a model that calls `view` on its features needs the plain order
            runtime.drop_channels_last()
    step = f"A step on {lane.recipe.objectives[0]}, with rows of shape {runtime.task.input_shape},"
    with blamed_on(step, DataError):
        return _reach(runtime, lane)


def _reach(runtime: ModelRuntime, lane: Lane) -> list[int]:
    [name] = lane.recipe.objectives
    replica = runtime.load(lane.parameters, lane.buffers, training=True)
    expected = (TRIAL_ROWS, runtime.task.specs[name].outputs)

    def forward(_: object, *arguments: object) -> object:
        output = replica.module(*arguments)
        if name not in runtime.custom and (shape := prediction_of(output, name).shape) != expected:
            raise UserError(
                f"The model's output for {name} has shape {tuple(shape)}, and should be "
                f"(rows, outputs) = {expected}."
            )
        return output

    loader = BatchLoader(runtime, [lane])
    gradients = Differentiator(runtime, loader, [name], replica.parameters, forward, stacked=False)(
        0
    )
    reach = [at for at, gradient in enumerate(gradients) if gradient is not None]
    if not reach:
        raise UserError(f"The loss of {name} depends on no trainable parameter of the model.")
    return reach
