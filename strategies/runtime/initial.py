"""The task and the model that a run starts from."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from fedpareto.core.errors import UserError
from fedpareto.core.imports import resolve
from fedpareto.core.layout import Layout
from fedpareto.core.models import build_model
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.conflicts import conflicts
from fedpareto.core.storage import read_json, read_tensors
from fedpareto.core.task import Schema, Task

from ..state import RunSetup


def draw_up(experiment: Experiment, schema: Schema, given: Mapping[str, Tensor] | None) -> RunSetup:
    """Start from the `given` state_dict, from `start_from`, or else from the seed."""
    origin = "The initial arrays do"
    if problems := list(conflicts(experiment, list(schema.specs))):
        raise UserError(" ".join(problems[:5]))
    if experiment.start_from and not given:
        folder = experiment.locate(experiment.start_from)
        if not (folder / "model.safetensors").is_file():
            raise UserError(f"start_from: {folder} is no run folder with a model.safetensors.")
        given, origin = read_tensors(folder / "model.safetensors")[0], f"start_from: {folder} does"
        # The earlier model only makes sense with the scaling and the classes that it learnt.
        earlier = Schema.model_validate(read_json(folder / "task.json")["task"])
        if _outline(earlier) != _outline(schema):
            raise UserError(f"{origin} not have this experiment's features and objectives.")
        schema = earlier if schema.features else schema
    schema = _with_thresholds(experiment, schema)
    factory = resolve("model.factory", experiment.model.factory, Path(experiment.base_dir))
    model = build_model(experiment, schema, factory)
    layout = Layout.of(model)
    try:
        initial = layout.flatten(given or model.state_dict())
    except ValueError as error:
        raise UserError(f"{origin} not fit this experiment's model: {error}.") from error
    return RunSetup(Task(**dict(schema), layout=layout), initial)


def _with_thresholds(experiment: Experiment, schema: Schema) -> Schema:
    objectives = []
    for spec in schema.objectives:
        chosen = table.threshold if (table := experiment.objectives.get(spec.name)) else None
        balanced = chosen == "balanced"
        threshold = 0.5 if balanced else chosen or 0.5
        objectives.append(spec.model_copy(update={"threshold": threshold, "balanced": balanced}))
    return Schema(input_shape=schema.input_shape, objectives=objectives, features=schema.features)


def _outline(schema: Schema) -> object:
    features = [(feature.name, feature.categories is None) for feature in schema.features or ()]
    ramps = any(feature.cut for feature in schema.features or ())
    return features, ramps, [(spec.name, spec.kind) for spec in schema.objectives]
