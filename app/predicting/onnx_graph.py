"""An ONNX graph under construction, and the steps of a prediction as its nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from fedpareto.core.errors import UserError
from fedpareto.core.schema import Feature
from fedpareto.data.tables.ramps import CUT
from fedpareto.objectives.kinds import LabelKind
from fedpareto.objectives.kinds.label import prediction_column

from .patterns import pattern_of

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
            pattern = pattern_of(category, feature.categories or ())
            parts.append(graph.op("RegexFullMatch", column, pattern=pattern))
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


def add_columns(graph: Graph, kind: LabelKind, outputs: str) -> None:
    """Turn an objective's raw outputs into `predict`'s columns."""
    columns = kind.onnx_predictions(graph, graph.op("Cast", outputs, to=DOUBLE))
    for name, value in columns.items():
        is_class = kind.has_classes and name == prediction_column(kind.spec.name)
        graph.output(name, value, STRING if is_class else DOUBLE)
