"""The task and the model that a run starts from."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from fedpareto.core.errors import UserError
from fedpareto.core.imports import resolve
from fedpareto.core.layout import Layout, sha256_of, tensors_of
from fedpareto.core.models import build_model
from fedpareto.core.models.constants import constant_buffers
from fedpareto.core.models.own import inner_name
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.conflicts import conflicts
from fedpareto.core.storage import read_json, read_tensors
from fedpareto.core.task import Schema, Task

from ..state import RunSetup


def draw_up(experiment: Experiment, schema: Schema, given: Mapping[str, Tensor] | None) -> RunSetup:
    """Start from the `given` state_dict, from `start_from`, or else from the seed."""
    origin, started = "The initial arrays do", None
    if problems := list(conflicts(experiment, list(schema.specs))):
        raise UserError(" ".join(problems[:5]))
    if experiment.start_from and not given:
        folder = experiment.locate(experiment.start_from)
        if not (folder / "model.safetensors").is_file():
            raise UserError(f"start_from: {folder} is no run folder with a model.safetensors.")
        given, origin = read_tensors(folder / "model.safetensors")[0], f"start_from: {folder} does"
        # The earlier model only makes sense with the scaling and the classes that it learnt.
        earlier = Task.model_validate(read_json(folder / "task.json")["task"])
        if _outline(earlier) != _outline(schema):
            raise UserError(f"{origin} not have this experiment's features and objectives.")
        for name in experiment.event_columns:
            table, old, new = experiment.objectives[name], earlier.specs[name], schema.specs[name]
            declared = experiment.data.range_of(table.column or name)
            if (declared and old.edges != new.edges) or (table.times and old.times != new.times):
                raise UserError(f"{origin} not have this experiment's range and times for {name}.")
        schema, started = earlier if schema.features else schema, earlier.layout
    schema = _with_thresholds(experiment, schema)
    factory = resolve("model.factory", experiment.model.factory, Path(experiment.base_dir))
    model = build_model(experiment, schema, factory)
    constants, built = constant_buffers(model, schema.input_shape), tensors_of(model)
    layout = Layout.of(model, constants, frozen_local=experiment.model.frozen != "sent")
    given = {inner_name(name): tensor for name, tensor in (given or {}).items()} | dict(given or {})
    if started and started.local:
        started.require_local(model)
        given |= {name: built[name] for name in started.local.names}
    try:
        initial = layout.flatten(given or built)
        for name in given.keys() & set(layout.local.names if layout.local else ()):
            if sha256_of([given[name]]) != sha256_of([built[name]]):
                raise ValueError(
                    f'its {name} is not model.factory\'s, so set model.frozen = "sent"'
                )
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
