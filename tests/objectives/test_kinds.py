"""What every line in the table of labels must hold."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.linear_model import PoissonRegressor

from fedpareto import Experiment
from fedpareto.core.errors import UserError
from fedpareto.core.protocol.messages import BadMessage
from fedpareto.core.schema import ObjectiveSpec
from fedpareto.core.settings.sections import Data, ObjectiveSettings
from fedpareto.objectives import alone, noisy_scores
from fedpareto.objectives.bootstrap import estimates
from fedpareto.objectives.kinds import LabelKind, label_kind_named
from fedpareto.objectives.kinds.numbers import NumberKind
from fedpareto.objectives.registry import LABEL_KINDS
from fedpareto.objectives.score_checks import check_score
from fedpareto.objectives.scores import coarsened, metrics, score_of

ROWS = 400
every_kind = pytest.mark.parametrize("name", LABEL_KINDS)


def case(name):
    """Declare a label of this kind, and draw some outputs and labels."""
    kind_class = label_kind_named(name)
    event = "ended" if "event" in kind_class.settings else None
    classes = list("abc")[: kind_class.most_classes]
    data = Data(categories={"y": classes}, ranges={"y": [0.0, 4.0]})
    kind = kind_class(kind_class.declared("y", ObjectiveSettings(kind=name, event=event), data))
    rng = np.random.default_rng(0)
    values, events = rng.integers([[len(classes)], [2]], size=(2, ROWS)).astype(float)
    return kind, rng.normal(size=(ROWS, kind.spec.outputs)), kind.encode(values, events)


@every_kind
def test_a_site_and_a_file_give_the_same_figures(name):
    kind, outputs, labels = case(name)
    at_a_site = metrics(score_of(kind.spec, outputs, labels), kind.spec)
    on_a_file = estimates(kind.spec, outputs, labels, np.arange(ROWS))
    assert kind.headline in on_a_file
    for metric, estimate in on_a_file.items():
        binned = metric.startswith(("auc", "concordance", "calibration"))
        assert at_a_site[metric] == pytest.approx(estimate["value"], abs=0.01 if binned else 1e-9)


@every_kind
def test_the_default_slopes_are_the_kinds_own_even_without_gradients(name):
    kind, outputs, labels = case(name)
    with torch.inference_mode():
        given = torch.tensor(outputs), torch.tensor(labels)
        by_autograd = LabelKind.slopes.__func__(type(kind), *given)
        torch.testing.assert_close(by_autograd, kind.slopes(*given))


@every_kind
def test_no_row_adds_more_than_one_to_a_noisy_release(name):
    kind, outputs, labels = case(name)
    outputs[:4] = np.array([np.nan, np.inf, -np.inf, 1e300])[:, None]
    given = torch.tensor(outputs), torch.tensor(labels)
    vectors = noisy_scores.contributions(kind.spec, kind.loss(*given), *given)
    assert vectors.shape == (ROWS, noisy_scores.width_of(kind.spec))
    assert vectors.norm(dim=1).max() <= 1 + 1e-12
    assert kind.noisy_count(vectors.sum(0).numpy()) == pytest.approx(ROWS)


@every_kind
def test_a_score_passes_the_limits_of_its_own_kind_alone(name):
    kind, outputs, labels = case(name)
    score = coarsened(score_of(kind.spec, outputs, labels), kind.spec, 5)
    check_score(score, kind.spec)
    for other, _, _ in map(case, LABEL_KINDS):
        if other.score_fields != kind.score_fields:
            with pytest.raises(BadMessage):
                check_score(score, other.spec)


class Poisson(NumberKind):
    @staticmethod
    def loss(outputs, labels):
        return outputs[..., 0].exp() - labels * outputs[..., 0]

    def link(self, means):
        return np.log(means)

    def inverse_link(self, outputs):
        return np.exp(outputs)


def test_a_number_gets_its_offsets_and_its_model_alone_from_its_loss(monkeypatch):
    kind = Poisson(ObjectiveSpec(name="y", kind="regression", outputs=1))
    slopes, curvature = kind.derivatives(np.log([[2.0], [5.0]]), np.array([3.0, 1.0]))
    assert slopes[:, 0] == pytest.approx([1, -4]) and curvature == pytest.approx([7])

    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 3))
    x = (x - x.mean(0)) / x.std(0)
    counts = rng.poisson(np.exp(4 + x[:, 0])).astype(float)
    monkeypatch.setattr(alone, "PENALTIES", [10.0])
    expected = PoissonRegressor(alpha=10 / 200, tol=1e-10).fit(x, counts).predict(x)
    assert np.exp(kind.fit_alone(x, counts, np.arange(200)).predict(x)[:, 0]) == pytest.approx(
        expected, rel=1e-3
    )
    with pytest.raises(UserError, match="ONNX"):
        kind.onnx_predictions(None, "outputs")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"kind": "ordinal"}, "multiclass"),
        ({"kind": "custom"}, "multiclass"),
        ({"kind": "regression", "threshold": 0.2}, "threshold.*binary"),
        ({"kind": "binary", "times": [1.0]}, "times.*survival"),
        ({"kind": "survival"}, "event"),
    ],
)
def test_settings_that_the_table_does_not_allow_are_named(settings, named):
    with pytest.raises(UserError, match=named):
        Experiment(data={"source": "table", "features": ["x"]}, objectives={"y": settings})


def test_no_kind_needs_torch_to_be_loaded():
    script = (
        "import sys, fedpareto; from fedpareto.core import registry;"
        "[registry.find('objective', name) for name in registry.TABLES['objective']];"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
