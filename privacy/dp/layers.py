"""Per-row gradients of any model, in which the common layers' are kept as their factors.

The forward pass runs under `torch.vmap`, so the user's code sees one row. Each row is given a view
of the parameters of its own. One plain backward pass then keeps the rows' gradients apart.
"""

from collections import defaultdict

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import disable_saved_tensors_hooks

from fedpareto.core.torch_private import tree_flatten, tree_unflatten
from fedpareto.training.engine.stacking import with_parameters

from .layer_calls import LayerCall, LayerCalls
from .per_row import Batch, PerRow, Weights
from .row_gradients import Explicit, Gradients, RowGradients, sum_by_tensor


class LayerPerRow(PerRow):
    def _stacked_gradients(self, batch: Batch, weights: Weights) -> Gradients:
        replica = self.runtime.replica
        names = [slot.name for slot in self.segment.slots]
        leaves, structure = tree_flatten(batch)
        rows = len(leaves[0])
        shared = [tensor.detach() for tensor in replica.parameters]
        views = [tensor.expand(rows, *tensor.shape).requires_grad_() for tensor in shared]
        calls: list[LayerCall] = []

        # vmap is slow to take nests apart, so it is given the tensors one by one.
        def row_loss(*tensors: Tensor) -> Tensor:
            parameters = tensors[: len(views)]
            row = tree_unflatten(tensors[len(views) :], structure)
            model = with_parameters(replica.module, dict(zip(names, parameters, strict=True)))
            with LayerCalls(calls, batched=parameters, shared=shared, rows=rows):
                output = self._output(model, row, list(weights))
            return self._weighted_loss(output, row, weights)

        single_rows = [leaf.unsqueeze(1) for leaf in leaves]
        with disable_saved_tensors_hooks("Such a hook would see all rows at once."):
            losses = torch.vmap(row_loss, randomness="different")(*views, *single_rows)
        if not losses.requires_grad:
            return {}
        if _may_mix_rows(losses):
            raise NotImplementedError("One backward pass could mix this model's rows.")
        offsets = [call.offset for call in calls]
        found = torch.autograd.grad(losses.sum(), views + offsets, allow_unused=True)

        terms: dict[int, list[RowGradients]] = defaultdict(list)
        for at, gradient in enumerate(found[: len(views)]):
            if gradient is not None:
                terms[at].append(Explicit(gradient.reshape(rows, -1)))
        for call, gradient in zip(calls, found[len(views) :], strict=True):
            if gradient is not None:
                for at, term in call.gradients(gradient, self.segment.dtype).items():
                    terms[at].append(term)
        return sum_by_tensor(terms)


def _may_mix_rows(losses: Tensor) -> bool:
    """Whether the graph has a backward function of the user's, or an unrecorded embedding.

    The first would be given all rows at once. For the second, vmap joins the rows' tables: then
    `padding_idx` holds only for the first row, and in TorchScript an index can reach another row.
    """
    waiting = [losses.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        if isinstance(node, BackwardCFunction) or node.name().startswith("EmbeddingBackward"):
            return True
        seen.add(node)
        waiting += [source for source, _ in node.next_functions]
    return False
