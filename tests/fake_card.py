"""A stand-in for a CUDA card. Its tensors hold real values, and refuse to mix with the host's.

They are CPU tensors whose memory is marked. As on a real card, a host's tensor may join in only as
a single number, as an index or as the source of a copy.
"""

import torch
from torch import Tensor
from torch.func import debug_unwrap
from torch.overrides import TorchFunctionMode

from fedpareto.core.torch_private import tree_leaves

CARD, HOST = torch.device("cuda", 0), torch.device("cpu")
INDEXING = {"__getitem__", "__setitem__", "index_put_", "index_put"}
MAY_MIX = {"copy_", "_foreach_copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to"}
ONLY_THE_SHAPE = {"view_as", "expand_as", "reshape_as"}


def is_on_card(tensor):
    return getattr(_memory(tensor), "is_on_card", False)


def _memory(tensor):
    plain = debug_unwrap(tensor)
    return plain.untyped_storage() if plain.layout == torch.strided else plain


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _placed(tree, on_card):
    for tensor in _tensors(tree) if on_card else ():
        _memory(tensor).is_on_card = True
    return tree


class FakeCard(TorchFunctionMode):
    """`refusals` also has those that the caller caught, and `calls` counts the work on the card."""

    def __init__(self):
        super().__init__()
        self.refusals = []
        self.calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.__name__
        if name == "__get__" and func.__self__.__name__ in ("device", "is_cpu", "is_cuda"):
            device = CARD if is_on_card(args[0]) else HOST
            where = {"device": device, "is_cpu": device == HOST, "is_cuda": device == CARD}
            return where[func.__self__.__name__]
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, *args, **kwargs)
        if name in MAY_MIX:
            return func(*args, **kwargs)
        operands = _tensors((args, kwargs))
        if name in ONLY_THE_SHAPE:
            operands = operands[:1]
        on_card = any(map(is_on_card, operands))
        if on_card:
            self.calls += 1
            self._check(name, args, operands)
        if kwargs.get("device") is not None:
            on_card = torch.device(kwargs["device"]).type == "cuda"
            result = func(*args, **kwargs | {"device": HOST})
            shares = name in ("as_tensor", "asarray")
            return _placed(result.clone() if shares else result, on_card)
        return _placed(func(*args, **kwargs), on_card)

    def _moved(self, name, tensor, *args, **kwargs):
        on_card = {"cpu": False, "cuda": True}.get(name, is_on_card(tensor))
        dtype = None
        for argument in [*args, *kwargs.values()]:
            if isinstance(argument, Tensor):
                on_card, dtype = is_on_card(argument), argument.dtype
            elif isinstance(argument, torch.dtype):
                dtype = argument
            elif isinstance(argument, str | torch.device):
                on_card = torch.device(argument).type == "cuda"
        copies = kwargs.get("copy", False) or on_card != is_on_card(tensor)
        return _placed(tensor.to(dtype=dtype or tensor.dtype, copy=copies), on_card)

    def _check(self, name, args, operands):
        if name in ("numpy", "__array__"):
            self._refuse("A tensor on the card cannot become a numpy array")
        if name in INDEXING:
            if not is_on_card(args[0]) and any(map(is_on_card, _tensors(args[1]))):
                self._refuse("A tensor on the host cannot take an index from the card")
            is_copy = name == "__setitem__" and not _tensors(args[1])
            operands = [] if is_copy else _tensors([args[0], args[2:]])
        on_host = [tensor for tensor in operands if not is_on_card(tensor)]
        changes_host = name.endswith("_") and on_host and on_host[0] is args[0]
        if any(tensor.dim() for tensor in on_host) or (changes_host and "__" not in name):
            self._refuse(f"{name} got tensors of two devices")

    def _refuse(self, why):
        self.refusals.append(why)
        raise RuntimeError(why)


def installed(monkeypatch):
    """Make torch believe in one card, whose random numbers are the host's."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "default_generators", [torch.default_generator])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    for flag in ("deterministic", "allow_tf32"):
        monkeypatch.setattr(torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
    return FakeCard()
