"""A copy of the user's module that trains as the module would, where `deepcopy` alone does not."""

import copy
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from fedpareto.core.torch_private import accumulation_hooks, gradient_hooks

from .closures import ORIGINALS_LOCK, Memo, redirections


def copy_of(model: nn.Module, *, share_frozen: bool = False) -> nn.Module:
    """Copy a model, with its hooks. What cannot be copied, such as a lock, is shared.

    With `share_frozen`, both keep their frozen parameters in the same memory.
    """
    with ORIGINALS_LOCK:
        ready = [p for p in model.parameters() if not nn.parameter.is_lazy(p)]
        hooks = [hook for p in ready for hook in gradient_hooks(p) + accumulation_hooks(p)]
        redirected = redirections(model, hooks)
        prepared = _special_tensors(model, share_frozen) | redirected
        try:
            memo = dict(prepared)
            twin = copy.deepcopy(model, memo)
        except Exception:  # a lock, an open file or a session each refuse in their own way
            memo = dict(prepared)
            twin = _copy_by_attribute(model, memo)
        for function in redirected.values():
            function.point_at_copies(memo)
        for old, new in zip(model.parameters(), twin.parameters(), strict=False):
            if not nn.parameter.is_lazy(old):
                _finish_parameter(old, new, memo)
    return twin


def overlapping(model: nn.Module) -> list[Tensor]:
    """List the parameters that are tied through their memory, and not by being one object."""
    dense = [p for p in model.parameters() if type(p) is nn.Parameter and not p.is_sparse]
    starts = Counter(p.data_ptr() for p in dense)
    return [p for p in dense if p.data_ptr() and starts[p.data_ptr()] > 1]


def _special_tensors(model: nn.Module, share_frozen: bool) -> Memo:
    """Make the copies of the tensors that `deepcopy` would refuse, untie or needlessly double."""
    memo: Memo = {}
    for module in model.modules():
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            if isinstance(value, nn.UninitializedBuffer):
                memo[id(value)] = nn.UninitializedBuffer(dtype=value.dtype)  # type: ignore[call-arg]
            elif isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()  # as weight_norm and pruning leave it
    for tied in overlapping(model):
        memo[id(tied)] = nn.Parameter(copy.deepcopy(tied.detach(), memo), tied.requires_grad)
    if share_frozen:
        for frozen in _read_only_parameters(model):
            memo[id(frozen)] = nn.Parameter(frozen.detach(), requires_grad=False)
    return memo


def _read_only_parameters(model: nn.Module) -> list[Tensor]:
    writers = filter(_may_write_to_its_weights, model.modules())
    written = {id(p) for module in writers for p in module.parameters(recurse=False)}
    frozen = [p for p in model.parameters() if type(p) is nn.Parameter and not p.requires_grad]
    return [p for p in frozen if id(p) not in written]


def _may_write_to_its_weights(module: nn.Module) -> bool:
    """An embedding with `max_norm` does, and so does a layer that merges LoRA in `eval()`."""
    return type(module).train is not nn.Module.train or vars(module).get("max_norm") is not None


def _finish_parameter(old: Tensor, new: Tensor, memo: Memo) -> None:
    if not new.is_leaf:  # as TorchScript copies them
        new.detach_().requires_grad_(old.requires_grad)
    for hook in gradient_hooks(old):
        new.register_hook(memo.get(id(hook), hook))
    for hook in accumulation_hooks(old):
        new.register_post_accumulate_grad_hook(memo.get(id(hook), hook))


def _copy_by_attribute(model: nn.Module, memo: Memo) -> nn.Module:
    modules = [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]
    for module in modules:
        memo[id(module)] = object.__new__(type(module))
    for module in modules:
        attributes = {name: _copy_or_share(value, memo) for name, value in vars(module).items()}
        memo[id(module)].__dict__.update(attributes)
    twin: nn.Module = memo[id(model)]
    return twin


def _copy_or_share(value: Any, memo: Memo) -> Any:
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        if isinstance(value, Tensor | nn.Module):
            raise
        for unfinished in list(memo)[known:]:
            del memo[unfinished]
    if isinstance(value, dict):  # such as a module's hooks, of which only one may be at fault
        twin = copy.copy(value)
        twin.update({key: _copy_or_share(item, memo) for key, item in value.items()})
        return twin
    return value
