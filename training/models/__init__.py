"""The built-in models, and the user's own."""

import itertools
import math
from collections.abc import Callable

from torch import nn

from fedpareto.core import migrations
from fedpareto.core.errors import UserError, blamed_on
from fedpareto.core.schema import Schema
from fedpareto.core.seeds import torch_seeded
from fedpareto.core.settings.sections import Shared
from fedpareto.core.task import Task
from fedpareto.objectives.kinds import label_kind_of

from . import trunks
from .additive import additive_model
from .heads import MultiHead
from .own import materialize, unwrapped
from .point import Point
from .resnet import resnet18

__all__ = ["MultiHead", "build_model"]

MOST_PARAMETERS = 500_000_000
_IMAGE_TRUNKS = {"lenet": trunks.lenet, "cnn": trunks.cnn, "resnet18": resnet18}


def build_model(
    experiment: Shared, schema: Schema, factory: Callable[..., object] | None
) -> nn.Module:
    """Build the run's initial model, from `factory` if the experiment names one."""
    outputs = {spec.name: spec.outputs for spec in schema.objectives if spec.outputs}
    with torch_seeded(experiment.seed, "model"):
        if factory is None:
            _require_room(experiment, schema.input_shape, outputs)
            if experiment.model.is_additive:
                return additive_model(schema)
            return _with_shares(_built_in(experiment, schema.input_shape, outputs), schema)
        with blamed_on(f"model.factory, called as build({schema.input_shape}, {outputs}),"):
            model = factory(schema.input_shape, outputs)
        if not isinstance(model, nn.Module):
            raise UserError(f"model.factory must return a torch module, not {model!r:.60}.")
        if not (isinstance(schema, Task) and migrations.keeps_its_wrapper(model, schema.layout)):
            model = unwrapped(model)
        materialize(model, schema.input_shape)
    return model


def _require_room(experiment: Shared, shape: tuple[int, ...], outputs: dict[str, int]) -> None:
    """Refuse a dense model that no message could carry, before any of it is allocated."""
    if experiment.model.name != "point":
        hidden = experiment.model.hidden * (experiment.model.name in ("mlp", "tabular"))
        widths = [math.prod(shape), *hidden, sum(outputs.values())]
        if (size := sum((a + 1) * b for a, b in itertools.pairwise(widths))) > MOST_PARAMETERS:
            raise UserError(
                f"The model would have {size:,} parameters, and the limit for a built-in one is "
                f"{MOST_PARAMETERS:,}. Lower model.hidden."
            )


def _with_shares(model: nn.Module, schema: Schema) -> nn.Module:
    """Start each head at its classes' shares, where those were counted."""
    for spec in schema.objectives:
        if spec.shares and isinstance(model, MultiHead):
            bias = model.get_parameter(model.bias_of(spec.name))
            outputs = label_kind_of(spec).constant_outputs(spec.shares[-spec.outputs :])
            bias.data = bias.new_tensor(outputs)
    return model


def _built_in(experiment: Shared, shape: tuple[int, ...], outputs: dict[str, int]) -> nn.Module:
    name = experiment.model.name
    if name == "point":
        return Point(shape[0], off_centre=experiment.data.source == "fonseca-fleming")
    if name == "tabular":
        return MultiHead(
            *trunks.dense(shape, experiment.model.hidden, nn.SiLU), outputs, dense=True
        )
    if name in ("linear", "mlp"):
        return MultiHead(
            *trunks.dense(shape, experiment.model.hidden * (name == "mlp")), outputs, dense=True
        )
    if len(shape) != 3 or min(shape[1:]) < trunks.MIN_SIDE:
        raise UserError(
            f"model.name {name} needs images of at least {trunks.MIN_SIDE}x{trunks.MIN_SIDE} "
            f"pixels, and this data has rows of shape {shape}. Use mlp or linear."
        )
    return MultiHead(*_IMAGE_TRUNKS[name](shape), outputs)
