"""A trained model, with its preprocessing, as one ONNX file."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from fedpareto.core.errors import UserError
from fedpareto.core.schema import Feature
from fedpareto.core.storage import FORMAT, write_atomic
from fedpareto.data.rows import FromDataset
from fedpareto.objectives.kinds.label import prediction_column
from fedpareto.training.models import MultiHead

from .onnx_check import require_same_predictions
from .onnx_graph import Graph, add_columns, encoded, layer
from .onnx_inputs import table_cases, tensor_batches, tensor_cases, with_shape_of
from .onnx_torch import exported_graph
from .tables import Predictor

log = logging.getLogger(__name__)

ROUNDING = 1e-4
"""A feature is warned of if float32 moves it by more than this share of its spread."""


def export_model(predictor: Predictor, out: Path, examples: FromDataset | None = None) -> None:
    """Write the file, once it has been run and has given what `predict` gives.

    It is run on made-up inputs, and on those of the user's public `examples`.
    """
    _require_free(out)
    if predictor.task.features is None:
        predictor = with_shape_of(predictor, examples)
        batches = tensor_batches(predictor, examples)
        model = _onnx_model(predictor, batches[0])
        cases = tensor_cases(predictor, batches)
    else:
        task = predictor.task
        sample = torch.zeros(5, *task.input_shape, dtype=task.layout.parameters.dtype)
        model = _onnx_model(predictor, sample)
        cases = table_cases(predictor)
    content = model.SerializeToString()
    require_same_predictions(content, predictor, cases)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(out, content)


def _onnx_model(predictor: Predictor, sample: Tensor) -> onnx.ModelProto:
    task = predictor.task
    graph = Graph()
    if task.features is None:
        x = graph.input("x", _kind(sample), task.input_shape)
    else:
        x = graph.op("Cast", encoded(graph, task.features), to=_kind(sample))
        _warn_of_rounding(task.features)
    for caution in predictor.cautions:
        log.warning("%s", caution)
    samples = predictor.outputs(sample)
    if isinstance(predictor.model, MultiHead) and predictor.model.is_dense:
        outputs = _dense(graph, predictor, x)
    else:
        included = graph.include(exported_graph(predictor, sample, list(samples)), x)
        outputs = dict(zip(samples, included, strict=True))
    specs = {prediction_column(spec.name): spec for spec in predictor.answered}
    for name, value in outputs.items():
        if spec := specs.get(name):
            add_columns(graph, predictor.kind_of(spec.name), value)
        elif (example := samples[name]).shape[1:] == (1,):
            graph.output(name, graph.op("Reshape", value, [-1]), _kind(example))
        else:
            graph.output(name, value, _kind(example), example.shape[1:])
    model = graph.model()
    onnx.helper.set_model_props(model, {"format": str(FORMAT)})
    return model


def _kind(tensor: Tensor) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(tensor.numpy().dtype)


def _dense(graph: Graph, predictor: Predictor, x: str) -> dict[str, str]:
    """Write the layers out directly, so that tables do not depend on torch's exporter."""
    trunks, outputs = dict[nn.Module, str](), {}
    for spec in predictor.answered:
        model = predictor.model if spec.name in predictor.held else predictor.fallback
        assert isinstance(model, MultiHead)
        if model not in trunks:
            trunks[model] = x
            for module in model.trunk.children():
                trunks[model] = layer(graph, module, trunks[model])
        head = model.heads[model.objectives.index(spec.name)]
        outputs[prediction_column(spec.name)] = layer(graph, head, trunks[model])
    return outputs


def _warn_of_rounding(features: Sequence[Feature]) -> None:
    for feature in features:
        if (
            feature.used
            and np.spacing(np.float32(abs(feature.offset))) / 2 > ROUNDING * feature.scale
        ):
            log.warning(
                "%r lies near %.6g and varies by only %.3g. A float32 input keeps 7 digits, so "
                "values with more can give other predictions than predict does. To avoid that, "
                "subtract a round number from the column and train again.",
                *(feature.name, feature.offset, feature.scale),
            )


def _require_free(out: Path) -> None:
    if out.suffix.lower() != ".onnx":
        raise UserError(f"--out must end in .onnx, so that no other file is replaced; it is {out}.")
