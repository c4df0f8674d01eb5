"""A first step on a client's own rows: do they have labels, and what does the user's code do?"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.errors import DataError, UserError, blamed_on
from fedpareto.core.layout import ModelState
from fedpareto.core.seeds import generator, torch_seeded
from fedpareto.core.torch_private import graph_tensors, tree_leaves
from fedpareto.data.calling import Advice
from fedpareto.data.rows import Index, Rows
from fedpareto.objectives.losses import prediction_of

from .batches import BatchLoader, Piece
from .gradients import Differentiator
from .lanes import Lane, Recipe
from .outer import Gradients
from .runtime import ModelRuntime
from .stack import Stack

TRIAL_ROWS = 8


@dataclass(frozen=True)
class Trial:
    """A lane of one step of size 0, and what that step showed.

    `reach` lists the parameters in its autograd graph. `strays` says that the graph also has
    trainable tensors that are not the model's, and `edits` that `forward` changed a parameter.
    `advice` is a warning about the form of the batch.
    """

    lane: Lane
    labelled: bool
    reach: list[int]
    strays: bool
    edits: bool
    advice: str


def try_step(
    runtime: ModelRuntime, objective: str, state: ModelState, rows: Rows, client: str = ""
) -> Trial:
    """Step on the first batch that has a label for the objective, or on the last if none has.

    A failure is blamed on the `client`, if one is named.
    """
    recipe = Recipe((objective,), steps=1, lr=0.0, sum_gradients=True, full_batch=False)
    with torch_seeded("trial"):
        for batch in _batches(runtime, rows):
            lane = Lane(
                recipe, state.parameters, state.buffers, rows, batch[None], (), client=client
            )
            trial = _step_or_explain(runtime, lane)
            if trial.labelled:
                break
    if trial.labelled and not trial.reach:
        message = f"The loss of {objective} depends on no trainable parameter of the model."
        if trial.strays:
            message += " Give a term on the model's weights as Objective(penalty=...)."
        raise UserError(message)
    has_unreached = len(trial.reach) < len(runtime.layout.parameters.slots)
    if has_unreached and not trial.edits and runtime.job.model.factory is not None:
        return replace(trial, edits=_edits_once_moved(runtime, trial.lane))
    return trial


def _edits_once_moved(runtime: ModelRuntime, lane: Lane) -> bool:
    """A momentum teacher starts as its student's copy, so at first a write changes nothing."""
    with torch_seeded("trial"):
        moved = lane.parameters + 1e-2 * torch.randn_like(lane.parameters)
        try:
            return _step(runtime, replace(lane, parameters=moved)).edits
        except UserError:
            raise
        except Exception:  # the model may not take such weights
            return False


def _batches(runtime: ModelRuntime, rows: Rows) -> Iterator[Index]:
    """Yield a few first rows, and then all rows in batches like those of training."""
    size = runtime.job.local.batch_size
    if not runtime.has_users_code:
        yield np.arange(TRIAL_ROWS) % len(rows)
        return
    yield np.arange(min(TRIAL_ROWS, size, len(rows)))
    if runtime.job.work.full_batch:
        size = runtime.gradient_rows(rows.store)
    order = generator("trial").permutation(len(rows))
    for start in range(0, len(rows), size):
        yield order[max(min(start, len(rows) - size), 0) :][:size]


def _step_or_explain(runtime: ModelRuntime, lane: Lane) -> Trial:
    step = f"A step on {lane.recipe.objectives[0]}, with rows of shape {runtime.task.input_shape},"
    with blamed_on(lane.step_name if lane.client else step, DataError):
        while True:
            try:
                return _step(runtime, lane)
            except Exception:
                if not runtime.fall_back():
                    raise


def _step(runtime: ModelRuntime, lane: Lane) -> Trial:
    [name] = lane.recipe.objectives
    count = lane.batches.shape[1]
    replica = runtime.load(lane.parameters, lane.buffers, training=True)
    expected = (count, runtime.task.specs[name].outputs)
    weights = {_address(tensor) for tensor in replica.module.parameters()}
    weights |= {_address(tensor) for tensor in replica.module.buffers()}
    held: dict[int, int] = {}
    advice = Advice()

    def note(tensor: Any) -> Any:
        address = _address(tensor) if isinstance(tensor, Tensor) else 0
        if address and address not in weights:
            held[address] = max(held.get(address, 0), tensor.nbytes)
        return tensor

    def forward(piece: Piece, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal advice
        advice = runtime.advice(piece.batch)
        try:
            output = replica.module(*args, **kwargs)
        except Exception as error:
            error.add_note(advice.mend)
            raise
        if name not in runtime.custom:
            _require_shape(prediction_of(output, name), expected, objective=name)
        outputs.extend(map(note, tree_leaves((args, kwargs, output))))
        return output

    class Watching(Differentiator):
        strays = False

        def _gradients(self, loss: Tensor) -> Gradients:
            own = set(map(id, replica.parameters))
            for tensor in graph_tensors(loss):
                is_stray = isinstance(tensor, torch.nn.Parameter) and id(tensor) not in own
                self.strays |= is_stray and tensor.requires_grad
                note(tensor)
            outputs.clear()
            runtime.calls_backward &= not self.strays  # it would leave gradients in them
            return super()._gradients(loss)

    outputs: list[Any] = []
    before = [parameter.detach().clone() for parameter in replica.parameters]
    loader = BatchLoader(runtime, Stack.of([lane]))
    source = Watching(runtime, loader, replica.parameters, forward)
    with runtime.keeping_frozen(replica.module):
        reach = [at for at, gradient in enumerate(source(0)) if gradient is not None]
    if runtime.has_users_code:
        known = runtime.row_bytes.get(lane.rows.store, 0)
        runtime.row_bytes[lane.rows.store] = max(known, sum(held.values()) // count)
    skipped = runtime.is_users(name) and not reach and math.isnan(source.first_losses.item())
    edits = not all(map(torch.equal, before, replica.parameters))
    return Trial(
        lane=lane,
        labelled=not skipped,
        reach=reach,
        strays=source.strays,
        edits=edits,
        advice=advice.warning,
    )


def _require_shape(prediction: Tensor, expected: tuple[int, int], objective: str) -> None:
    if prediction.shape != expected:
        raise UserError(
            f"The model's output for {objective} has shape {tuple(prediction.shape)}, and should "
            f"be (rows, outputs) = {expected}."
        )


def _address(tensor: Tensor) -> int:
    plain = tensor.layout == torch.strided and type(tensor) in (Tensor, torch.nn.Parameter)
    return tensor.untyped_storage().data_ptr() if plain and not tensor.is_nested else 0
