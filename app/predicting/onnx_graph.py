"""An ONNX graph under construction, and the steps of a prediction as its nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from fedpareto.core.errors import UserError
from fedpareto.core.task import Feature, ObjectiveSpec
from fedpareto.data.tables.ramps import CUT
from fedpareto.objectives import survival

from .patterns import pattern_of
from .tables import column_of, logit, probability_columns, survival_columns

OPSET, IR_VERSION = 20, 9
"""The first with RegexFullMatch."""
DOUBLE, FLOAT, STRING = TensorProto.DOUBLE, TensorProto.FLOAT, TensorProto.STRING


class Graph:
    """Nodes in order. A value is known by its name, and any other operand is a constant."""

    def __init__(self) -> None:
        self.proto = helper.make_graph([], "fedpareto", [], [])

    def op(self, kind: str, *operands: Any, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in operands]
        result = f"fedpareto/{kind}/{len(self.proto.node)}"
        self.proto.node.append(helper.make_node(kind, names, [result], **attributes))
        return result

    def input(self, name: str, kind: int, shape: Sequence[int] = ()) -> str:
        self.proto.input.append(helper.make_tensor_value_info(name, kind, ["rows", *shape]))
        return name

    def output(self, name: str, value: str, kind: int, shape: Sequence[int] = ()) -> None:
        if any(port.name == name for port in (*self.proto.input, *self.proto.output)):
            raise UserError(f"Two inputs or outputs would be named {name!r}; rename that column.")
        self.proto.node.append(helper.make_node("Identity", [value], [name]))
        self.proto.output.append(helper.make_tensor_value_info(name, kind, ["rows", *shape]))

    def include(self, other: onnx.GraphProto, x: str) -> list[str]:
        """Add a graph with at most one input, and return its outputs."""
        other = onnx.compose.add_prefix_graph(other, "fedpareto/model/")
        links = [helper.make_node("Identity", [x], [port.name]) for port in other.input]
        self.proto.node.extend([*links, *other.node])
        self.proto.initializer.extend(other.initializer)
        return [port.name for port in other.output]

    def model(self) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            self.proto, opset_imports=opsets, ir_version=IR_VERSION, producer_name="fedpareto"
        )

    def _constant(self, value: Any) -> str:
        name = f"fedpareto/constant/{len(self.proto.initializer)}"
        self.proto.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def encoded(graph: Graph, features: Sequence[Feature]) -> str:
    """Add an input for each feature, and encode them as `encode_features` does."""
    parts = []
    for feature in features:
        column = graph.input(feature.name, FLOAT if feature.categories is None else STRING)
        column = graph.op("Unsqueeze", column, [1])
        if feature.categories is None:
            parts += _numbers(graph, column, feature)
        for category in feature.categories or ():
            parts.append(graph.op("RegexFullMatch", column, pattern=pattern_of(category)))
    return graph.op("Concat", *(graph.op("Cast", part, to=FLOAT) for part in parts), axis=1)


def _numbers(graph: Graph, column: str, feature: Feature) -> list[str]:
    """In float32, the offset of a column far from 0 would itself be rounded."""
    missing = graph.op("IsNaN", column)
    values = graph.op("Where", missing, feature.fill, graph.op("Cast", column, to=DOUBLE))
    z = graph.op("Mul", graph.op("Sub", values, feature.offset), feature.used / feature.scale)
    parts = [graph.op("Clip", z, -CUT, CUT) if feature.cut else z, *[missing] * feature.flag]
    if feature.ramps:
        knots = np.array(feature.knots)
        rising = graph.op(
            "Div", graph.op("Sub", z, (knots[:-1] + knots[1:]) / 2), np.diff(knots) / 2
        )
        parts.append(graph.op("Clip", rising, -1.0, 1.0))
    return parts


def layer(graph: Graph, module: nn.Module, x: str) -> str:
    """Add one layer of a dense built-in model."""
    if isinstance(module, nn.Linear):
        weight, bias = (tensor.detach().numpy() for tensor in (module.weight, module.bias))
        return graph.op("Gemm", x, weight, bias, transB=1)
    if isinstance(module, nn.SiLU):
        return graph.op("Mul", x, graph.op("Sigmoid", x))
    return graph.op({nn.Flatten: "Flatten", nn.ReLU: "Relu"}[type(module)], x)


def add_columns(graph: Graph, spec: ObjectiveSpec, output: str, threshold: float) -> None:
    """Turn an objective's raw output into `predict`'s columns."""
    output, name = graph.op("Cast", output, to=DOUBLE), column_of(spec.name)
    if spec.kind == "survival":
        _add_survival(graph, spec, output)
        return
    if not spec.classes:
        scaled = graph.op("Mul", graph.op("Reshape", output, [-1]), spec.scale)
        graph.output(name, graph.op("Add", scaled, spec.mean), DOUBLE)
        return
    if spec.kind == "binary":
        yes = graph.op("Greater", graph.op("Reshape", output, [-1]), logit(threshold))
        chosen = graph.op("Cast", yes, to=TensorProto.INT64)
        output = graph.op("Mul", output, [0.0, 1.0])
    else:
        chosen = graph.op("ArgMax", output, axis=1, keepdims=0)
    graph.output(name, graph.op("Gather", np.array(spec.classes, object), chosen), STRING)
    chances = graph.op("Softmax", output, axis=1)
    for at, column in enumerate(probability_columns(spec)):
        graph.output(column, graph.op("Gather", chances, at, axis=1), DOUBLE)


def _add_survival(graph: Graph, spec: ObjectiveSpec, output: str) -> None:
    count = survival.INTERVALS
    mixing = np.vstack([np.ones(count), survival.DEPARTURE * np.eye(count)])
    logits = graph.op("Add", graph.op("MatMul", output, mixing), survival.USUAL_LOGIT)
    # onnxruntime has no Softplus in double precision.
    rest = graph.op("Exp", graph.op("Neg", graph.op("Abs", logits)))
    hazards = graph.op(
        "Add", graph.op("Max", logits, 0.0), graph.op("Log", graph.op("Add", rest, 1.0))
    )

    def surviving(places: survival.Floats) -> str:
        return graph.op("Exp", graph.op("MatMul", hazards, -survival.exposures(places)))

    mean = graph.op("ReduceMean", surviving(np.arange(1.0, count + 1)), [1], keepdims=0)
    graph.output(column_of(spec.name), graph.op("Sub", 1.0, mean), DOUBLE)
    chances = surviving(survival.positions(spec.times, spec.edges))
    for at, column in enumerate(survival_columns(spec)):
        graph.output(column, graph.op("Gather", chances, at, axis=1), DOUBLE)
