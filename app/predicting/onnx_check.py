"""Running an exported file, and comparing its answers with those of `predict`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from torch import nn

from fedpareto.core.errors import UserError
from fedpareto.data.tables.arrays import Flags
from fedpareto.objectives.kinds.classes import ClassKind
from fedpareto.objectives.kinds.label import prediction_column

from .onnx_inputs import Case
from .tables import Columns, Predictor

TOLERANCE = 1e-4
"""For a probability, and for any other number as a share of its column's largest."""
ONLY_FATAL = 4


def require_same_predictions(content: bytes, predictor: Predictor, cases: Iterable[Case]) -> None:
    """Raise UserError unless onnxruntime gives each case's columns."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = ONLY_FATAL
    options.intra_op_num_threads = 1
    try:
        onnx.checker.check_model(content)
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no common class
        raise _refusal(f"onnxruntime cannot load it: {error}{_of_types(predictor)}") from error
    names = [port.name for port in session.get_outputs()]
    sizes = {name: _least_size(predictor, name) for name in names}
    for case in cases:
        rows = len(next(iter(case.inputs.values())))
        try:
            found = dict(zip(names, session.run(None, case.inputs), strict=True))
        except Exception as error:
            raise _refusal(f"onnxruntime cannot run it on {rows} rows: {error}") from error
        ties = _ties(predictor, case.expected)
        for name, expected in case.expected.items():
            if name not in found or found[name].shape != expected.shape:
                raise _refusal(f"for {rows} rows, its {name} has another shape than predict's.")
            if expected.dtype.kind != "f":
                differs = found[name] != expected
                gap = "for some" if (differs & ~ties.get(name, np.False_)).any() else ""
            else:
                size = max(sizes[name], float(abs(expected[np.isfinite(expected)]).max(initial=0)))
                sizes[name] = sizes[name] or size  # one row's output may happen to be near 0
                gap = _gap(found[name], expected, size)
            if gap:
                raise _refusal(
                    f"on a batch of {rows}, its {name} differs from predict's {gap}. "
                    + _likely_cause(predictor)
                )


def _gap(found: NDArray[Any], expected: NDArray[Any], size: float) -> str:
    """Say how far two columns lie apart, if that is more than rounding. NaN is no prediction."""
    rounding = max(TOLERANCE, 10 * float(np.finfo(expected.dtype).eps))
    differs = ~np.isclose(found, expected, rtol=0, atol=rounding * size) & ~np.isnan(expected)
    return f"by {abs(found[differs] - expected[differs]).max():.2g}" if differs.any() else ""


def _least_size(predictor: Predictor, column: str) -> float:
    """A built-in objective's columns are judged by its label's scale, or as probabilities."""
    scales = {prediction_column(spec.name): spec.scale for spec in predictor.answered}
    return scales.get(column, 1.0 if scales else 0.0)


def _ties(predictor: Predictor, expected: Columns) -> dict[str, Flags]:
    """Flag the rows whose class rounding may change, for each column of classes."""
    ties = {}
    for spec in predictor.answered:
        kind = predictor.kind_of(spec.name)
        if isinstance(kind, ClassKind):
            chances = np.array([expected[column] for column in kind.probability_columns()])
            if spec.outputs == 1:
                margins = abs(chances[1] - kind.spec.threshold)
            else:
                margins = np.ptp(np.sort(chances, 0)[-2:], 0)
            ties[prediction_column(spec.name)] = margins < TOLERANCE
    return ties


def _of_types(predictor: Predictor) -> str:
    others = {slot.dtype for slot in predictor.task.layout.parameters.slots} - {"float32"}
    return f". It lacks some layers in {min(others)}, so train in float32." if others else ""


def _likely_cause(predictor: Predictor) -> str:
    encoders = [m for m in predictor.model.modules() if isinstance(m, nn.TransformerEncoder)]
    if any(encoder.use_nested_tensor for encoder in encoders):
        return (
            "A TransformerEncoder gives zeros at padded places in predict, and not in the file. "
            "Leave those places out, or build it with enable_nested_tensor=False."
        )
    return (
        "torch's exporter misses writes through .data or numpy, and cannot repeat random numbers "
        "or a state that changes from call to call."
    )


def _refusal(cause: str) -> UserError:
    return UserError(f"The model cannot be exported, and no file was written: {cause}")
