"""torch's class weights, which cancel out in the mean over a single row."""

from typing import Any

from torch.nn import functional
from torch.overrides import TorchFunctionMode


class ClassWeights(TorchFunctionMode):
    """Within it, such a mean divides by the labels' number, and not by their weights' sum.

    So the weights have their effect on rows that no trial has `seen` them on.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (functional.cross_entropy, functional.nll_loss) and _cancel(args, kwargs):
            self.seen = True
            return func(*args, **kwargs | {"reduction": "none"}).mean()
        return func(*args, **kwargs)


def _cancel(args: Any, kwargs: Any) -> bool:
    """With probabilities for labels, torch does not divide by the weights."""
    weight = kwargs.get("weight")
    if weight is None or kwargs.get("reduction") != "mean" or args[1].is_floating_point():
        return False
    counted = weight[weight != 0]
    return bool((counted != counted[:1]).any())
