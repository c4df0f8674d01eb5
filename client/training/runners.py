"""The two ways to run lanes: one in the model itself, or a stack in one batched computation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedpareto.core.layout import Segment, as_real

from .batches import BatchLoader, Piece
from .descent import descend
from .gradients import Differentiator
from .lanes import Lane
from .runtime import ModelRuntime
from .stacking import dense_forward, stacked_forward

Block = tuple[Tensor, Tensor, Tensor]
"""The vectors, buffers and first losses of some lanes, one row each, still on the device."""


def run_alone(runtime: ModelRuntime, lane: Lane) -> Block:
    recipe, segment = lane.recipe, runtime.layout.parameters
    replica = runtime.load(lane.parameters, lane.buffers, training=True)

    def forward(piece: Piece, /, *args: Any, **kwargs: Any) -> Any:
        mask = {} if piece.mask is None else {"mask": piece.mask[0]}
        return replica.module(*args, **kwargs, **mask)

    gradients = Differentiator(
        runtime,
        BatchLoader(runtime, [lane]),
        recipe.objectives,
        replica.parameters,
        forward,
        stacked=False,
    )
    vector = torch.zeros(segment.size, dtype=segment.dtype, device=runtime.device)
    views, anchors = segment.views(vector), None
    if lane.anchor is not None:
        pull = vector.new_full((), lane.pull)
        anchors = [(w, pull) for w in segment.tensors(runtime.to_device(lane.anchor))]
    totals = None
    if recipe.sum_gradients:
        pairs = zip(views, replica.parameters, strict=True)
        totals = [
            torch.view_as_complex(view.clone()) if v.is_complex() else view for view, v in pairs
        ]
    descend(replica.parameters, gradients, recipe, runtime.stepping, totals, anchors)
    if totals is None or not segment.uniform:
        torch._foreach_copy_(views, [as_real(t.detach()) for t in totals or replica.parameters])
    return vector[None], runtime.trained_buffers(replica)[None], gradients.first_losses


def run_stacked(runtime: ModelRuntime, lanes: Sequence[Lane]) -> Block:
    """The lanes share a recipe, their buffers and any anchor, and the model changes no buffer."""
    first, segment = lanes[0], runtime.layout.parameters
    if runtime.head_kind(first.recipe):
        return _run_by_head(runtime, lanes)
    module = runtime.load(None, first.buffers, training=True).module
    starts = [lane.parameters for lane in lanes]
    if all(start is first.parameters for start in starts):
        stack = runtime.to_device(first.parameters).repeat(len(lanes), 1)
    else:
        stack = runtime.to_device(torch.stack(starts))
    parameters = [view.detach().requires_grad_() for view in segment.views(stack)]
    named = {slot.name: tensor for slot, tensor in zip(segment.slots, parameters, strict=True)}

    model = stacked_forward(module, named)

    def forward(piece: Piece, x: Tensor, *rest: Any) -> Any:
        if any(isinstance(more, Tensor) for more in rest):
            raise TypeError("A stack takes one input.")
        return model(x.unflatten(0, piece.shape), piece.mask, *rest)

    recipe = first.recipe
    gradients = Differentiator(
        runtime, BatchLoader(runtime, lanes), recipe.objectives, parameters, forward, stacked=True
    )
    vectors, totals, anchors = stack, None, None
    if recipe.sum_gradients:
        vectors = torch.zeros_like(stack)
        totals = segment.views(vectors)
    anchor = next((lane.anchor for lane in lanes if lane.anchor is not None), None)
    if anchor is not None:
        pulls = runtime.to_device(torch.tensor([lane.pull for lane in lanes], dtype=stack.dtype))
        views = segment.views(runtime.to_device(anchor))
        anchors = [(w, pulls.view(-1, *[1] * w.dim())) for w in views]
    descend(parameters, gradients, recipe, runtime.stepping, totals, anchors)
    buffers = first.buffers.expand(len(lanes), -1)
    return vectors, buffers, gradients.first_losses


def _run_by_head(runtime: ModelRuntime, lanes: Sequence[Lane]) -> Block:
    """Sum the gradients of lanes that each train one head of a dense model, all of one kind.

    A lane holds only the trunk and its head, so lanes of different objectives share the stack.
    """
    first, (trunk, heads) = lanes[0], runtime.dense_parts
    [name] = first.recipe.objectives
    segment = Segment(slots=trunk.slots + heads[name][1].slots)
    starts = torch.tensor([heads[lane.recipe.objectives[0]][0] for lane in lanes])
    places = runtime.to_device(starts[:, None] + torch.arange(heads[name][1].size))
    x = runtime.to_device(first.parameters)
    stack = torch.cat([x[: trunk.size].expand(len(lanes), -1), x[places]], 1)
    parameters = [view.detach().requires_grad_() for view in segment.views(stack)]
    model = dense_forward(runtime.replica.module, parameters, [name])

    def forward(piece: Piece, x: Tensor, *rest: Any) -> Any:
        return model(x.unflatten(0, piece.shape), piece.mask)

    loader, sums = BatchLoader(runtime, lanes, as_one=True), torch.zeros_like(stack)
    gradients = Differentiator(runtime, loader, [name], parameters, forward, stacked=True)
    descend(parameters, gradients, first.recipe, runtime.stepping, segment.views(sums), None)
    vectors = stack.new_zeros(len(lanes), len(x))
    vectors[:, : trunk.size] = sums[:, : trunk.size]
    vectors.scatter_(1, places, sums[:, trunk.size :])
    return vectors, first.buffers.expand(len(lanes), -1), gradients.first_losses
