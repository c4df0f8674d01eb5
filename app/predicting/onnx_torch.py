"""Any module as an ONNX graph, by torch's exporter."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Sequence

import onnx
import torch
from torch import Tensor, nn

from fedpareto.core.errors import UserError, blamed_on

from .onnx_graph import OPSET
from .tables import Predictor


class _Outputs(nn.Module):
    """A predictor as a module that returns the named raw outputs."""

    def __init__(self, predictor: Predictor, names: Sequence[str]) -> None:
        super().__init__()
        self.model = predictor.model
        self.fallback = predictor.fallback
        self._predictor = predictor
        self._names = names

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        found = self._predictor.forward(x)
        return tuple(found[name] for name in self._names)


def exported_graph(predictor: Predictor, sample: Tensor, names: Sequence[str]) -> onnx.GraphProto:
    """Return a graph from any number of rows like those of `sample` to the named outputs."""
    if any(isinstance(part, torch.jit.ScriptModule) for part in predictor.model.modules()):
        raise UserError(
            "The model cannot be exported: torch's ONNX exporter does not take TorchScript. Have "
            "model.factory return the module without torch.jit.script or torch.jit.trace."
        )
    module = _Outputs(predictor, names).eval()
    with blamed_on("The model cannot be exported: torch's ONNX exporter"), _quietly():
        try:
            program = torch.onnx.export(
                module,
                (sample,),
                dynamo=True,
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
                opset_version=OPSET,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise _first_cause(error) from None
        assert program is not None
        model: onnx.ModelProto = program.model_proto
    versions = {opset.domain: opset.version for opset in model.opset_import}
    if versions.get("", OPSET) != OPSET:
        raise UserError(
            f"The model cannot be exported: it needs ONNX opset {versions['']}, and not {OPSET}."
        )
    return model.graph


def _first_cause(error: BaseException) -> BaseException:
    """torch wraps the cause in pages of advice for its own developers."""
    while isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__:
        error = error.__cause__
    summary = str(error).strip().partition("\n")[0]
    if "data-dependent" in summary:
        summary = "the model's Python code depends on its input's values. Use torch.where."
    if "lifted_tensor" in summary and "is mutated" in summary:
        summary = "the model writes through .data, or to a constant. Make a new tensor."
    short = RuntimeError(summary)
    return short.with_traceback(error.__traceback__)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter logs, warns and prints whole graphs."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
