"""The two ways to run lanes: one in the model itself, or a stack in one batched computation."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.layout import as_real
from fedpareto.core.torch_private import copy_all

from .batches import BatchLoader, Piece
from .corrections import Corrections
from .dense_stack import DenseStack
from .descent import descend
from .draws import Draws, vmap_for
from .gradients import Differentiator
from .lanes import Lane
from .runtime import ModelRuntime
from .stack import Stack, Trained
from .stacking import StackedModel, stacked_parameters

Block = tuple[Tensor, Tensor, Tensor]
"""The vector, buffers and first losses of a lane, as one row each, still on the device."""


def run_alone(runtime: ModelRuntime, lane: Lane) -> Block:
    recipe, segment = lane.recipe, runtime.layout.parameters
    replica = runtime.load(lane.parameters, lane.buffers, training=True)

    def forward(piece: Piece, /, *args: Any, **kwargs: Any) -> Any:
        mask = {} if piece.mask is None else {"mask": piece.mask[0]}
        return replica.module(*args, **kwargs, **mask)

    loader = BatchLoader(runtime, Stack.of([lane]))
    gradients = Differentiator(runtime, loader, replica.parameters, forward)
    vector = torch.zeros(segment.size, dtype=segment.dtype, device=runtime.device)
    views = segment.views(vector)
    totals = None
    if recipe.sum_gradients:
        pairs = zip(views, replica.parameters, strict=True)
        totals = [
            torch.view_as_complex(view.clone()) if v.is_complex() else view for view, v in pairs
        ]
    with runtime.keeping_frozen(replica.module):
        descend(
            replica.parameters,
            gradients,
            recipe=recipe,
            stepping=runtime.stepping,
            corrections=lane_corrections(runtime, lane.anchor, pull=lane.pull, shift=lane.shift),
            totals=totals,
        )
    if totals is None or not segment.uniform:
        copy_all(views, [as_real(t.detach()) for t in totals or replica.parameters])
    buffers = runtime.trained_buffers(replica.module, replica.buffers())
    return vector[None], buffers[None], gradients.first_losses


def lane_corrections(
    runtime: ModelRuntime, anchor: Tensor | None, *, pull: float, shift: Tensor | None
) -> Corrections:
    """Lay one lane's pull and shift out as the model's own parameter tensors."""
    segment = runtime.layout.parameters
    anchors, pulls, shifts = [], [], []
    if anchor is not None:
        anchors = segment.tensors(runtime.to_device(anchor))
        pulls = [torch.full((), pull, dtype=segment.dtype, device=runtime.device)] * len(anchors)
    if shift is not None:
        shifts = segment.tensors(runtime.to_device(shift))
    return Corrections(anchors=anchors, pulls=pulls, shifts=shifts)


def run_stacked(runtime: ModelRuntime, stack: Stack, *, draws: Draws = Draws.NOTHING) -> Trained:
    """Train a stack. If the model or a loss `draws` random numbers, each lane needs its seed."""
    recipe, segment = stack.recipe, runtime.layout.parameters
    if runtime.runs_dense(recipe):
        if recipe.sum_gradients and (recipe.steps, recipe.lr) == (1, 0):
            count = len(stack)
            return DenseStack(runtime, stack).gradients(np.arange(count), np.ones(count), count)
        return DenseStack(runtime, stack).train()
    module = runtime.load(None, stack.buffers[0], training=True).module
    parameters = stacked_parameters(module, segment, runtime.to_device(stack.copies()))
    buffers = runtime.layout.buffers.unpack(runtime.to_device(stack.buffers))
    vmap = vmap_for(draws, stack.seeds, runtime.device)
    model = StackedModel(
        module,
        parameters=parameters,
        buffers={name: buffer.clone() for name, buffer in buffers.items()},
        vmap=vmap,
    )

    def forward(piece: Piece, /, *args: Any, **kwargs: Any) -> Any:
        mask = {} if piece.mask is None else {"mask": piece.mask}
        return model(*args, **kwargs, **mask)

    loader = BatchLoader(runtime, stack)
    tensors = list(parameters.values())
    gradients = Differentiator(runtime, loader, tensors, forward, vmap=vmap)
    totals = list(map(torch.zeros_like, tensors)) if recipe.sum_gradients else None
    with runtime.keeping_frozen(module):
        descend(
            tensors,
            gradients,
            recipe=recipe,
            stepping=runtime.stepping,
            corrections=stack.corrections(lambda rows: segment.views(runtime.to_device(rows))),
            totals=totals,
        )
    losses = gradients.first_losses.new_zeros(len(stack), len(runtime.task.specs))
    losses[:, runtime.columns_of(recipe)] = gradients.first_losses
    trained = runtime.trained_buffers(module, model.buffers, lanes=(len(stack),))
    parts = [tensor.detach().reshape(len(stack), -1) for tensor in totals or tensors]
    return Trained(parts, losses, buffers=trained)
