"""TorchJD's weightings as rules. The library does the maths; this carries their state and seed."""

import copy
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np

from fedpareto.core.errors import UserError, blamed_on
from fedpareto.core.settings.parts import Options
from fedpareto.strategies.maths.minnorm import Floats

from .base import Losses, Rule, RuleContext, State

INSTALL = "Install it with: pip install '.[torchjd]'"


class TorchJDRule(Rule):
    """The weighting with this `class_name`. `strategy.options` are its keywords."""

    class_name: ClassVar[str]
    keywords: ClassVar[dict[str, Any]] = {}
    options: Options = {}

    def weights(
        self, gram: Floats, losses: Losses, state: State, context: RuleContext
    ) -> tuple[Floats, State]:
        with blamed_on(self.label.capitalize()):
            return apply_weighting(self._weighting, gram, state, context)

    def reads_losses(self) -> bool:
        return False

    def conflicts(self, objectives: Sequence[str] | None) -> Iterator[str]:
        """Only a server knows the objectives. A site that reads the file needs no TorchJD."""
        if objectives and find_spec("torchjd") is None:
            yield f"{self.label.capitalize()} needs TorchJD. {INSTALL}"
        elif objectives:
            _ = self._weighting  # a wrong option fails here, before any site has trained

    @cached_property
    def _weighting(self) -> Any:
        from torchjd import aggregation

        with blamed_on(f"{self.label.capitalize()}, made with strategy.options,"):
            return getattr(aggregation, self.class_name)(**self.keywords | _tensors(self.options))


class UPGrad(TorchJDRule):
    """Quinton and Rey, 2024."""

    class_name = "UPGradWeighting"


class CAGrad(TorchJDRule):
    """Liu et al., NeurIPS 2021."""

    class_name = "CAGradWeighting"
    keywords: ClassVar = {"c": 0.4}


class PCGrad(TorchJDRule):
    """Yu et al., NeurIPS 2020."""

    class_name = "PCGradWeighting"


class IMTLG(TorchJDRule):
    """Liu et al., ICLR 2021."""

    class_name = "IMTLGWeighting"


class AlignedMTL(TorchJDRule):
    """Senushkin et al., CVPR 2023."""

    class_name = "AlignedMTLWeighting"


def as_weighting(own: Any, options: dict[str, Any]) -> Any:
    """Return the TorchJD weighting that the user's rule is, holds or is the class of, or None."""
    aggregation = sys.modules.get("torchjd.aggregation")  # whoever made one has imported that
    if aggregation is None:
        return None
    if isinstance(own, type) and issubclass(own, aggregation.Weighting | aggregation.Aggregator):
        own = own(**_tensors(options))
    if isinstance(own, aggregation.GramianWeightedAggregator):
        own = own.gramian_weighting
    if isinstance(own, aggregation.Aggregator | aggregation.ExcessMTLWeighting):
        raise UserError(
            f"TorchJD's {type(own).__name__} reads whole gradients, and a rule gets only their "
            "Gram matrix. Choose a Weighting that takes that."
        )
    return own if isinstance(own, aggregation.Weighting) else None


def apply_weighting(
    weighting: Any, gram: Floats, state: State, context: RuleContext
) -> tuple[Floats, State]:
    """Call a copy that has the stored state, so that a round can be resumed or played again."""
    import torch

    from fedpareto.core.seeds import torch_seeded

    weighting = copy.deepcopy(weighting).double()
    modules = dict(weighting.named_modules())
    for path, attributes in state.items():
        for name, stored in attributes.items():
            setattr(modules[path], name, _from_json(stored))
    with torch.no_grad(), torch_seeded(context.seed, "rule", context.round):
        weights = weighting(torch.from_numpy(gram))
    next_state = {path: _attributes_of(module) for path, module in modules.items()}
    return np.asarray(weights, float).reshape(len(gram)), next_state


def _tensors(options: dict[str, Any]) -> dict[str, Any]:
    """A file writes a vector, such as `pref_vector`, as a list."""
    import torch

    return {
        key: torch.tensor(value, dtype=torch.float64) if isinstance(value, list) else value
        for key, value in options.items()
    }


def _attributes_of(module: Any) -> State:
    """TorchJD keeps a weighting's state in buffers and in plain attributes beside them."""
    attributes = vars(module) | dict(module.named_buffers(recurse=False))
    stored = {name: _to_json(value) for name, value in attributes.items()}
    return {name: value for name, value in stored.items() if value is not None}


def _to_json(value: Any) -> Any:
    """Return None for what is no state, such as a solver or a table of hooks."""
    import torch

    if isinstance(value, torch.Tensor):
        return {"tensor": value.tolist(), "dtype": _to_json(value.dtype)["dtype"]}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, tuple):
        return list(map(_to_json, value))
    return value if isinstance(value, int | float) else None


def _from_json(stored: Any) -> Any:
    import torch

    if isinstance(stored, list):
        return tuple(map(_from_json, stored))
    if not isinstance(stored, dict):
        return stored
    if "device" in stored:
        return torch.device(stored["device"])
    dtype = getattr(torch, stored["dtype"])
    return torch.tensor(stored["tensor"], dtype=dtype) if "tensor" in stored else dtype
