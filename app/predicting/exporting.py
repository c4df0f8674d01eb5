"""A trained model, with its preprocessing, as one ONNX file."""

import io
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from fedpareto.core.errors import UserError, blamed_on
from fedpareto.core.schema import Feature
from fedpareto.core.storage import FORMAT, write_atomic
from fedpareto.objectives.kinds.label import prediction_column
from fedpareto.training.models import MultiHead

from .onnx_graph import OPSET, Graph, add_columns, encoded, layer
from .tables import Predictor

log = logging.getLogger(__name__)

ROUNDING = 1e-4
"""A feature is warned of if float32 moves it by more than this share of its spread."""
SAMPLE_ROWS = 3


def export_model(predictor: Predictor, out: Path) -> None:
    _require_free(out)
    task, graph, sample = predictor.task, Graph(), _sample(predictor)
    if task.features is None:
        x = graph.input("x", _kind(sample), task.input_shape)
    else:
        x = graph.op("Cast", encoded(graph, task.features), to=_kind(sample))
        _warn_of_rounding(task.features)
    for caution in predictor.cautions:
        log.warning("%s", caution)
    examples = predictor.outputs(sample)
    if isinstance(predictor.model, MultiHead) and predictor.model.is_dense:
        outputs = _dense(graph, predictor, x)
    else:
        traced = graph.include(_traced(predictor, sample, list(examples)), x)
        outputs = dict(zip(examples, traced, strict=True))
    specs = {prediction_column(spec.name): spec for spec in predictor.answered}
    for name, value in outputs.items():
        if spec := specs.get(name):
            add_columns(graph, predictor.kind_of(spec.name), value)
        elif (example := examples[name]).shape[1:] == (1,):
            graph.output(name, graph.op("Reshape", value, [-1]), _kind(example))
        else:
            graph.output(name, value, _kind(example), example.shape[1:])
    model = graph.model()
    onnx.helper.set_model_props(model, {"format": str(FORMAT)})
    onnx.checker.check_model(model)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(out, model.SerializeToString())


def _sample(predictor: Predictor) -> Tensor:
    """Return some rows of zeros. A run does not record whether its inputs were whole numbers."""
    task = predictor.task
    sample = torch.zeros(SAMPLE_ROWS, *task.input_shape, dtype=task.layout.parameters.dtype)
    try:
        predictor.outputs(sample)
    except RuntimeError:
        with blamed_on("The model cannot be exported: called on rows of zeros, it"):
            predictor.outputs(sample := sample.long())
    return sample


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


class _Outputs(nn.Module):
    """A predictor as a module that returns the named raw outputs."""

    def __init__(self, predictor: Predictor, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.fallback = predictor.model, predictor.fallback
        self._predictor, self._names = predictor, names

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        found = self._predictor.forward(x)
        return tuple(found[name] for name in self._names)


def _traced(predictor: Predictor, sample: Tensor, names: Sequence[str]) -> onnx.GraphProto:
    """Trace any other model. One that branches on its input would be wrong on other rows."""
    content, module = io.BytesIO(), _Outputs(predictor, names).eval()
    with (
        blamed_on("The model cannot be exported: torch's ONNX exporter"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        unsafe = torch.jit.TracerWarning  # type: ignore[attr-defined,unused-ignore]
        warnings.filterwarnings("error", category=unsafe, module=r"(?!torch\.)")
        torch.onnx.export(
            module,
            (sample,),
            content,  # type: ignore[arg-type,unused-ignore]
            input_names=["x"],
            dynamic_axes={"x": {0: "rows"}},
            opset_version=OPSET,
            dynamo=False,
        )
    return onnx.load_from_string(content.getvalue()).graph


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
