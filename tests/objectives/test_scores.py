import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, log_loss, roc_auc_score

from fedpareto.core.protocol.scores import Score
from fedpareto.core.schema import ObjectiveSpec
from fedpareto.objectives.kinds import classifier_spec
from fedpareto.objectives.losses import ROW_LOSSES, row_slopes
from fedpareto.objectives.scores import score_of, summarise

BINARY = classifier_spec("y", ["no", "yes"])


def score(spec, outputs, labels):
    return score_of(spec, np.array(outputs)[:, None], np.array(labels, float))


@given(st.integers(0, 1000))
def test_pooled_figures_equal_those_of_all_rows_together(seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=300)
    logits = rng.normal(y - 0.5, 2)
    parts = np.split(np.arange(300), [40, 110])
    figures = summarise([score(BINARY, logits[rows], y[rows]) for rows in parts], BINARY)
    assert figures["auc"]["pooled"] == pytest.approx(roc_auc_score(y, logits), abs=1e-3)
    assert figures["loss"]["pooled"] == pytest.approx(log_loss(y, 1 / (1 + np.exp(-logits))))
    assert figures["accuracy"]["pooled"] == pytest.approx(np.mean(y == (logits > 0)))
    balanced = balanced_accuracy_score(y, logits > 0)
    assert figures["balanced_accuracy"]["pooled"] == pytest.approx(balanced)


def test_a_client_with_one_class_has_no_auc_of_its_own():
    figures = summarise(
        [score(BINARY, [1.0, 2.0], [1, 1]), score(BINARY, [0.0, 1.5], [0, 0])], BINARY
    )
    assert figures["auc"] == {"pooled": 0.75, "mean": None, "std": None, "worst": None}


def test_rmse_is_in_the_users_units_and_the_worst_is_the_highest():
    spec = ObjectiveSpec(name="y", kind="regression", outputs=1, scale=10)
    figures = summarise([Score(rows=1, means={"loss": 1}), Score(rows=3, means={"loss": 9})], spec)
    assert figures["rmse"] == pytest.approx(
        {"pooled": 10 * 7**0.5, "mean": 20, "std": 10, "worst": 30}
    )


@given(kind=st.sampled_from(list(ROW_LOSSES)), seed=st.integers(0, 999), spread=st.floats(0.1, 30))
def test_the_written_out_slopes_are_autograds(kind, seed, spread):
    rng = np.random.default_rng(seed)
    width = {"multiclass": 4, "survival": 9}.get(kind, 1)
    prediction = torch.tensor(rng.normal(0, spread, (2, 5, width)), requires_grad=True)
    classes = rng.integers(max(width, 2), size=(2, 5)).astype(float)
    label = torch.tensor(classes if kind in ("binary", "multiclass") else rng.normal(0, 5, (2, 5)))
    ROW_LOSSES[kind](prediction, label).sum().backward()
    torch.testing.assert_close(row_slopes(kind, prediction.detach(), label), prediction.grad)
