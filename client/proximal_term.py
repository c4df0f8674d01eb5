"""Ditto's penalty, for a ClientApp that trains its personal model itself."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from flwr.app import Array
from torch import Tensor, nn

from fedpareto.core.errors import UserError

Anchor = nn.Module | Mapping[str, Any] | Iterable[Any]


def proximal(model: nn.Module, anchor: Anchor, lam: float) -> Tensor:
    """Return (lam / 2) ‖v − w‖² over the model's trainable parameters v, to add to its loss.

    The anchor w gets no gradient. It is the global model, its state_dict or its ArrayRecord, or a
    list in the order of the model's `parameters()` or of its `state_dict()`.
    """
    if not lam >= 0:
        raise UserError(f"Ditto's lambda must be at least 0, and is {lam}.")
    anchors, total = _by_name(model, anchor), torch.zeros(())
    for name, v in model.named_parameters():
        if v.requires_grad:
            if name not in anchors or tuple(anchors[name].shape) != v.shape:
                raise UserError(f"The anchor has no tensor {name} of shape {tuple(v.shape)}.")
            w = anchors[name]
            wide = torch.promote_types(v.dtype, torch.float32)  # a sum of float16 overflows
            w = torch.as_tensor(w.numpy() if isinstance(w, Array) else w).detach()
            total = total + (v.to(wide) - w.to(v.device, wide)).square().sum()
    return lam / 2 * total


def _by_name(model: nn.Module, anchor: Anchor) -> Mapping[str, Any]:
    if isinstance(anchor, nn.Module):
        return anchor.state_dict()
    parameters = dict(model.named_parameters())
    if isinstance(anchor, Mapping):
        # An ArrayRecord that was made from a list names its arrays "0", "1" and so on.
        if anchor.keys() & parameters.keys() or not all(map(str.isdigit, anchor)):
            return anchor
        anchor = anchor.values()
    listed = list(anchor)
    trainable = [name for name, parameter in parameters.items() if parameter.requires_grad]
    for names in (parameters, model.state_dict(), trainable):
        if len(names) == len(listed):
            return dict(zip(names, listed, strict=True))
    raise UserError(
        f"The anchor has {len(listed)} tensors, and the model has {len(parameters)} parameters."
    )
