"""The task and the model that a run starts from."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from fedpareto.core.errors import UserError, listing
from fedpareto.core.imports import resolve
from fedpareto.core.layout import Layout, sha256_of, tensors_of
from fedpareto.core.schema import ObjectiveSpec, Schema
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.conflicts import conflicts
from fedpareto.core.storage import blaming, read_json, read_tensors
from fedpareto.core.task import Task
from fedpareto.core.torch_private import inner_name
from fedpareto.data.declared import departures, own_objective, with_threshold
from fedpareto.data.policy import DataPolicy
from fedpareto.federation.state import Origin, RunSetup
from fedpareto.privacy.dp.start import require_private_start
from fedpareto.privacy.protection import Protection
from fedpareto.training.models import build_model
from fedpareto.training.models.constants import constant_buffers

from .agreeing import Agreeing
from .origin import origin_of, require_unseen_test_rows


def check_beforehand(experiment: Experiment, protection: Protection) -> None:
    """Find the mistakes that need no site to show, so that no site is asked in vain."""
    for name, table in experiment.objectives.items():
        if table.factory is not None:
            own_objective(experiment, name)
    resolve("model.factory", experiment.model.factory, Path(experiment.base_dir))
    protection.check_beforehand()
    if experiment.start_from:
        _, earlier = _earlier_run(experiment)
        if protection.is_binding:
            folder = experiment.locate(experiment.start_from)
            require_unseen_test_rows(experiment, origin_of(experiment, folder, earlier))
    if experiment.only_scores:
        draw_up(experiment, scored_schema(experiment), None)
    elif experiment.data.is_table and not protection.gives_exact_figures:  # its task is declared
        agreeing = Agreeing(
            experiment=experiment,
            protection=protection,
            offer={},
            descriptions={},
            ask=lambda *_: {},
        )
        draw_up(experiment, agreeing.schema(), None)


def scored_schema(experiment: Experiment) -> Schema:
    """A run that only scores agrees on nothing. It takes the model's task, and its thresholds."""
    _, task = _earlier_run(experiment)
    summary = experiment.locate(experiment.start_from or "") / "summary.json"
    found = read_json(summary).get("thresholds", {}).get("global", {}) if summary.exists() else {}
    objectives = [
        spec.model_copy(update={"threshold": found.get(spec.name, spec.threshold)})
        for spec in task.objectives
    ]
    return Schema(input_shape=task.input_shape, objectives=objectives, features=task.features)


def draw_up(experiment: Experiment, schema: Schema, given: Mapping[str, Tensor] | None) -> RunSetup:
    """Start from the `given` state_dict, from `start_from`, or else from the seed."""
    origin, started, lineage = "The initial arrays do", None, Origin()
    if problems := list(conflicts(experiment, list(schema.specs))):
        raise UserError(" ".join(problems[:5]))
    if experiment.start_from and not given:
        origin = f"start_from: {experiment.locate(experiment.start_from)} does"
        given, earlier = _earlier_run(experiment)
        schema, started = _continued(experiment, schema, earlier, origin), earlier.layout
        lineage = origin_of(experiment, experiment.locate(experiment.start_from), earlier)
    objectives = [with_threshold(experiment, spec) for spec in schema.objectives]
    schema = Schema(input_shape=schema.input_shape, objectives=objectives, features=schema.features)
    factory = resolve("model.factory", experiment.model.factory, Path(experiment.base_dir))
    model = build_model(experiment, schema, factory)
    # A site that isolates its rows never checks its constants, so a trial would be the only proof.
    trial = not DataPolicy.of(experiment).isolates_rows
    constants = constant_buffers(model, schema.input_shape, trial=trial)
    built = tensors_of(model)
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
    return RunSetup(Task(**dict(schema), layout=layout), initial, origin=lineage)


def _earlier_run(experiment: Experiment) -> tuple[Mapping[str, Tensor], Task]:
    """Read the model and the task that `start_from` names."""
    folder = experiment.locate(experiment.start_from or "")
    if not (folder / "model.safetensors").is_file():
        raise UserError(f"start_from: {folder} is no run folder with a model.safetensors.")
    tensors, _ = read_tensors(folder / "model.safetensors")
    with blaming(folder / "task.json"):
        task = Task.model_validate(read_json(folder / "task.json")["task"])
    require_private_start(experiment, folder)
    return tensors, task


def _continued(experiment: Experiment, schema: Schema, earlier: Task, origin: str) -> Schema:
    """The earlier model only makes sense with the scaling and the classes that it learnt."""
    if _outline(earlier) != _outline(schema):
        raise UserError(f"{origin} not have this experiment's features and objectives.")
    if not schema.features:
        return schema
    for name in experiment.event_columns:
        table, old, new = experiment.objectives[name], earlier.specs[name], schema.specs[name]
        declared = experiment.data.range_of(table.column or name)
        if (declared and old.edges != new.edges) or (table.times and old.times != new.times):
            raise UserError(f"{origin} not have this experiment's range and times for {name}.")
    objectives = [
        _continued_objective(experiment, spec, schema.specs[spec.name])
        for spec in earlier.objectives
    ]
    kept = Schema(input_shape=earlier.input_shape, objectives=objectives, features=earlier.features)
    if parts := list(departures(experiment, kept, thresholds=False)):
        raise UserError(
            f"{origin} not have {listing(parts)} as this experiment declares it. Declare only "
            "the ranges, categories and positive class that it was trained with."
        )
    return kept


def _continued_objective(
    experiment: Experiment, earlier: ObjectiveSpec, now: ObjectiveSpec
) -> ObjectiveSpec:
    """The counts are of this run's rows. Only the additive model still needs them."""
    if earlier.kind == "custom" or experiment.only_scores:
        return now
    is_needed = experiment.model.is_additive and earlier.classes == now.classes
    return earlier.model_copy(update={"shares": now.shares if is_needed else [], "rows": now.rows})


def _outline(schema: Schema) -> object:
    features = [(feature.name, feature.categories is None) for feature in schema.features or ()]
    ramps = any(feature.cut for feature in schema.features or ())
    return features, ramps, [(spec.name, spec.kind) for spec in schema.objectives]
