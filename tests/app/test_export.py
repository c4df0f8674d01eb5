import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fedpareto
from fedpareto.commands.judging import export
from fedpareto.core.errors import UserError
from fedpareto.core.layout import Layout
from fedpareto.core.schema import ObjectiveSpec, Schema
from fedpareto.core.spelling import normalized_name, tidy
from fedpareto.core.task import Task
from fedpareto.data.rows import FromDataset
from fedpareto.objectives.kinds import classifier_spec
from fedpareto.predicting.tables import Predictor
from fedpareto.training.models import build_model
from tests.problems import clinic, patients, train, write_rows

onnxruntime = pytest.importorskip("onnxruntime")

from fedpareto.predicting import onnx_graph  # noqa: E402
from fedpareto.predicting.exporting import export_model  # noqa: E402
from fedpareto.predicting.onnx_graph import STRING, Graph, TensorProto  # noqa: E402
from fedpareto.predicting.patterns import pattern_of  # noqa: E402


def answers(inputs, model="model.onnx"):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [port.name for port in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, column in expected.items():
        assert found[name].shape == column.shape
        if column.dtype == object:
            assert found[name].tolist() == column.tolist()
        else:
            np.testing.assert_allclose(found[name], column, rtol=0, atol=1e-4)


def awkward(count, seed):
    """Ages lie far from 0, where float32 has only whole numbers, and some cells are blank."""
    header, *rows = patients(count, seed)
    for at, row in enumerate(rows):
        row[0] = str(int(row[0]) + 16_000_000)
        if at % 4 == 0:
            row[at % 3] = ""
    return [header, *rows]


@pytest.mark.parametrize(
    ("model", "personal"),
    [
        ("tabular", {"kind": "offsets"}),
        pytest.param("mlp", {"lambda": 0.1}, marks=pytest.mark.slow),
        pytest.param("linear", {"kind": "offsets"}, marks=pytest.mark.slow),
    ],
)
def test_raw_columns_give_what_predict_gives(model, personal):
    files = {"a": awkward(80, 0), "b": [row[:4] for row in awkward(80, 1)]}
    sick = {"kind": "binary", "threshold": "balanced"}
    objectives = {"sick": sick, "grade": "multiclass", "days": "regression"}
    experiment = clinic(files, objectives=objectives, model={"name": model}, personal=personal)
    run, rows = train(experiment, "run"), awkward(60, 2)
    for row, ward in zip(rows[1:], [" NORTH\xa0", "SU\u0308D", "moon", "N/A"], strict=False):
        row[2] = ward
    rows[5][1] = "40"
    age, dose, ward = np.array(rows[1:], object)[:, :3].T
    inputs = {"ward": ward} | {
        name: np.where(cells == "", "nan", cells).astype(np.float32)
        for name, cells in (("age", age), ("dose", dose))
    }
    for folder, client, whose in (
        ("run", None, None),
        ("run", "a", "a"),
        ("run/clients/b", None, "b"),
    ):
        export(Path(folder), Path("model.onnx"), client)
        assert_same(answers(inputs), run.predict(write_rows("new.csv", rows), whose))


SPELLINGS = st.one_of(st.text("013.,+- ", max_size=5), st.text("aAéÉ1.(\\ \t\xa0", max_size=4))


@given(SPELLINGS.filter(tidy), st.lists(SPELLINGS, max_size=40))
def test_text_is_matched_as_predict_matches_it(category, cells):
    cells += [category, category.swapcase(), f" {category}0", f"+0{category}", f"{category},0 "]
    graph = Graph()
    match = graph.op("RegexFullMatch", graph.input("x", STRING), pattern=pattern_of(tidy(category)))
    graph.output("y", match, TensorProto.BOOL)
    found = answers({"x": np.array(cells, object)}, graph.model().SerializeToString())["y"]
    assert found.tolist() == [normalized_name(cell) == normalized_name(category) for cell in cells]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp", "lenet"])
def test_a_built_in_model_of_images(name):
    x = torch.rand(5, 1, 16, 16)
    outputs = classifier_spec("y", ["0", "1", "2"])
    model = build_model(
        fedpareto.Experiment(model={"name": name}),
        Schema(input_shape=(1, 16, 16), objectives=[outputs]),
        None,
    )
    predictor = predictor_of(model, x, outputs)
    export_model(predictor, Path("model.onnx"))
    assert_same(answers({"x": x.numpy()}), predictor.predict(x))


def predictor_of(model, x, spec=None):
    spec = spec or ObjectiveSpec(name="y", kind="custom", outputs=0)
    task = Task(input_shape=x.shape[1:], objectives=[spec], layout=Layout.of(model))
    return Predictor(model.eval(), task, None, {"y": 0.5}, ["y"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "x"),
    [(nn.Linear(4, 8), torch.rand(7, 4)), (nn.Embedding(9, 2), torch.arange(8).view(2, 4))],
)
def test_a_users_own_model(first, x):
    model = nn.Sequential(first, nn.Flatten(), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    export_model(predictor := predictor_of(model, x), Path("model.onnx"))
    assert_same(answers({"x": x.numpy()}), predictor.predict(x))


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else -super().forward(x)


class Clamping(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        hidden.data.clamp_(-3, 3)
        return hidden


class Doubling(nn.Linear):
    def forward(self, x):
        return super().forward(x * torch.tensor(2.0))


class BySize(nn.Linear):
    def forward(self, x):
        return super().forward(x) + (1 if len(x) == 1 else 0)


class Text(nn.Module):
    def __init__(self, pool, padding=0):
        super().__init__()
        self.pool, self.padding, self.words = pool, padding, nn.Embedding(10, 4)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1
        )

    def forward(self, x):
        return self.pool(self.encoder(self.words(x), src_key_padding_mask=x == self.padding))


class Sorted(nn.Linear):
    def forward(self, x):
        if not torch.compiler.is_exporting() and (x.diff() < 0).any():
            raise ValueError("the times must rise")
        return super().forward(x)


TOKENS = torch.tensor([[3, 4, 5, 0, 0], [1, 2, 9, 8, 7], [6, 0, 0, 0, 0]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "x"),
    [
        (lambda: nn.Sequential(nn.RMSNorm(4), nn.Linear(4, 2)), torch.randn(3, 4)),
        (lambda: Doubling(4, 2), torch.randn(3, 4)),
        (lambda: nn.Linear(4, 2).double(), torch.randn(3, 4).double()),
        (lambda: Text(lambda hidden: hidden[:, 0]), TOKENS),
    ],
    ids=["RMSNorm", "a constant tensor", "float64", "padded tokens"],
)
def test_the_file_gives_what_the_module_gives(build, x):
    model = build()
    export_model(predictor_of(model, x), Path("model.onnx"))
    assert_same(answers({"x": x.numpy()}), {"predicted": model(x).detach().numpy()})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "x", "cause"),
    [
        (lambda: Branching(4, 1), torch.rand(2, 4), r"test_export.py, line.*input's values"),
        (lambda: Clamping(4, 2), torch.rand(2, 4), r"\.data"),
        (lambda: BySize(4, 2), torch.rand(2, 4), "batch of 1.*differs.*by 1"),
        (lambda: nn.Conv1d(1, 2, 3).double(), torch.rand(2, 1, 4), "Conv.*float64"),
        (lambda: Text(lambda hidden: hidden.mean(1)), TOKENS, "enable_nested_tensor"),
    ],
    ids=["a branch", "data", "one row", "float64", "padded places"],
)
def test_a_file_that_would_be_wrong_is_not_written(build, x, cause):
    with pytest.raises(UserError, match=cause):
        export_model(predictor_of(build(), x), Path("model.onnx"))
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_public_examples_stand_in_for_rows_that_cannot_be_made_up():
    x = torch.rand(3, 12).cumsum(1)
    predictor = predictor_of(Sorted(12, 2), x)
    with pytest.raises(UserError, match=r"must rise.*data\.public_examples"):
        export_model(predictor, Path("model.onnx"))
    export_model(predictor, Path("model.onnx"), FromDataset([(row, 0) for row in x]))
    assert_same(answers({"x": x.numpy()}), {"predicted": predictor.model(x).detach().numpy()})


def test_a_table_model_is_compared_too(monkeypatch):
    train(clinic({"a": patients()}, rounds=1), "run")
    monkeypatch.setattr(onnx_graph, "pattern_of", lambda *_: "no such ward")
    with pytest.raises(UserError, match="differs"):
        export(Path("run"), Path("model.onnx"))
    assert not Path("model.onnx").exists()


def test_refusals(monkeypatch):
    scripted = predictor_of(torch.jit.script(nn.Linear(4, 1)), torch.rand(2, 4))
    with pytest.raises(UserError, match="TorchScript"):
        export_model(scripted, Path("model.onnx"))
    predictor = predictor_of(nn.Bilinear(4, 4, 1), torch.rand(2, 4))
    with pytest.raises(UserError, match=r"one tensor.*input2"):
        export_model(predictor, Path("model.onnx"))
    with pytest.raises(UserError, match=r"must end in \.onnx"):
        export_model(predictor, Path("north.csv"))
    assert not list(Path().iterdir())
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(UserError, match=r"fedpareto\[onnx\]"):
        export(Path("run"), Path("model.onnx"))
