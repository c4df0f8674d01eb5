"""A copy of the user's module that trains as the module would, where `deepcopy` alone does not."""

import copy
from collections import Counter
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fedpareto.core.torch_private import tree_leaves, tree_map_only

Memo = dict[int, Any]


def copy_of(model: nn.Module, *, share_frozen: bool = False) -> nn.Module:
    """Copy a model. With `share_frozen`, both keep their frozen parameters in the same memory."""
    prepared = _prepared(model, share_frozen)
    try:
        twin = copy.deepcopy(model, memo := dict(prepared))
    except Exception:  # a lock, an open file or a session each refuse in their own way
        twin = _copy_by_attribute(model, memo := dict(prepared))
    for old, new in zip(model.parameters(), twin.parameters(), strict=False):
        if nn.parameter.is_lazy(old):
            continue
        if not new.is_leaf:  # TorchScript's copies
            new.detach_().requires_grad_(old.requires_grad)
        for hook in (old._backward_hooks or {}).values():
            new.register_hook(_rebound(hook, memo))
        for hook in (old._post_accumulate_grad_hooks or {}).values():
            new.register_post_accumulate_grad_hook(_rebound(hook, memo))
    for module in twin.modules():
        tables: list[Any] = [vars(module), module._forward_hooks, module._forward_pre_hooks]
        for table in tables:
            table.update({k: _all_rebound(f, memo) for k, f in table.items() if _has_functions(f)})
    return twin


def overlapping(model: nn.Module) -> list[Tensor]:
    """List the parameters that are tied through their memory, and not by being one object."""
    dense = [p for p in model.parameters() if type(p) is nn.Parameter and not p.is_sparse]
    starts = Counter(p.data_ptr() for p in dense)
    return [p for p in dense if p.data_ptr() and starts[p.data_ptr()] > 1]


def _prepared(model: nn.Module, share_frozen: bool) -> Memo:
    memo: Memo = {}
    for module in model.modules():
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            if isinstance(value, nn.UninitializedBuffer):
                memo[id(value)] = nn.UninitializedBuffer(dtype=value.dtype)  # type: ignore[call-arg]
            elif isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()  # as weight_norm and pruning leave it
    for tied in overlapping(model):
        memo[id(tied)] = nn.Parameter(copy.deepcopy(tied.detach(), memo), tied.requires_grad)
    written = {id(p) for m in model.modules() if _edits(m) for p in m.parameters(recurse=False)}
    for frozen in model.parameters() if share_frozen else ():
        if type(frozen) is nn.Parameter and not frozen.requires_grad and id(frozen) not in written:
            memo[id(frozen)] = nn.Parameter(frozen.detach(), requires_grad=False)
    return memo


def _edits(module: nn.Module) -> bool:
    """Whether a layer may write to its frozen weights, as one does that merges LoRA in `eval()`."""
    return type(module).train is not nn.Module.train or vars(module).get("max_norm") is not None


def _copy_by_attribute(model: nn.Module, memo: Memo) -> nn.Module:
    """Copy what can be copied, and share the rest."""
    modules = [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]
    memo |= {id(module): object.__new__(type(module)) for module in modules}
    for module in modules:
        (attributes := memo[id(module)].__dict__).update(vars(module))
        for name, value in vars(module).items():
            try:
                attributes[name] = copy.deepcopy(value, memo)
            except Exception:
                if name in ("_parameters", "_buffers", "_modules"):
                    raise
    found: nn.Module = memo[id(model)]
    return found


def _has_functions(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return any(type(leaf) is FunctionType for leaf in tree_leaves(value))
    return type(value) is FunctionType


def _all_rebound(value: Any, memo: Memo) -> Any:
    return tree_map_only(FunctionType, lambda function: _rebound(function, memo), value)


def _rebound(value: Any, memo: Memo, depth: int = 3) -> Any:
    """Point a function that closes over parts of the model at their copies."""
    if isinstance(value, MethodType) and id(value.__self__) in memo:
        return MethodType(value.__func__, memo[id(value.__self__)])
    if type(value) is not FunctionType or not value.__closure__ or not depth:
        return (
            memo.get(id(value), value)
            if isinstance(value, nn.Module | Tensor | dict | list)
            else value
        )
    cells = list(value.__closure__)
    for at, cell in enumerate(cells):
        with suppress(ValueError):  # an empty cell
            if (new := _rebound(cell.cell_contents, memo, depth - 1)) is not cell.cell_contents:
                cells[at] = CellType(new)
    function = FunctionType(
        value.__code__, value.__globals__, None, value.__defaults__, tuple(cells)
    )
    function.__kwdefaults__ = value.__kwdefaults__
    vars(function).update(vars(value))
    return function
