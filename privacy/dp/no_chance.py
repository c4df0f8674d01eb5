"""Taking the chance out of a model and a loss, so that a batch can be held against its rows."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
_DRAWS = (torch.rand, torch.rand_like, torch.randn, torch.randn_like, Tensor.normal_)


class NoChance(TorchFunctionMode):
    """Within it, dropout drops nothing, and torch's usual draws give one value for all rows."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DROPOUTS:
            return args[0]
        result = func(*args, **kwargs or {})
        if func in _DRAWS:
            result.detach().fill_(0.5)
        elif func is torch.randint:
            limits = [value for value in args if isinstance(value, int)]
            result.fill_((kwargs or {}).get("high", max(limits, default=1)) - 1)
        return result
