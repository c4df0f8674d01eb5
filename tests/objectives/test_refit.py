"""A site's refit, against fits that are worked out in another way."""

import numpy as np
import pytest
import scipy

from fedpareto.core.schema import ObjectiveSpec
from fedpareto.objectives import refit as module
from fedpareto.objectives.kinds import classifier_spec
from fedpareto.objectives.refit import refit

NUMBER = ObjectiveSpec(name="y", kind="regression", outputs=1)
BINARY = classifier_spec("y", ["no", "yes"])


def fitted(spec, labels, inputs, scores, people=None):
    people = np.arange(len(labels)) if people is None else people
    shared = scores[:, None] + 0.3
    return refit(spec, labels, inputs=inputs, shared=shared, biases=np.array([0.3]), people=people)


def test_one_candidate_minimises_dittos_objective(monkeypatch):
    monkeypatch.setattr(module, "NEAR_THE_SHARED", (0.5,))
    monkeypatch.setattr(module, "ON_ITS_OWN", ())
    rng = np.random.default_rng(0)
    inputs, scores = rng.normal(size=(80, 3)), rng.normal(size=80)
    labels = 1.0 * (rng.logistic(size=80) < scores / 2 + inputs[:, 0] - 1)

    def objective(v):
        logits = v[0] + v[1] * scores + inputs @ v[2:]
        pull = ((v[0] - 0.3) / 0.5) ** 2 + ((v[1] - 1) / 0.2) ** 2 + v[2:] @ v[2:] / 0.5**2
        return (np.logaddexp(0, logits) - labels * logits).sum() + pull / 2

    found = fitted(BINARY, labels, inputs, scores)
    best = scipy.optimize.minimize(objective, np.zeros(5)).x
    assert [*found.biases, *found.slopes, *found.weights[0]] == pytest.approx(best, abs=1e-3)


def test_a_site_keeps_a_good_shared_model_and_drops_a_wild_one():
    rng = np.random.default_rng(0)
    inputs, scores = rng.normal(size=(60, 5)) / 2, rng.normal(size=60)
    kept = fitted(NUMBER, 0.3 + scores + rng.normal(0, 0.3, 60), inputs, scores)
    assert kept.slopes == pytest.approx([1], abs=0.1) and abs(kept.weights).max() < 0.1
    dropped = fitted(NUMBER, 5000 + 100 * inputs[:, 0] + rng.normal(0, 5, 60), inputs, 1e4 * scores)
    assert dropped.biases == pytest.approx([5000], abs=3) and abs(dropped.slopes) < 1e-3
    assert dropped.weights[0] == pytest.approx([100, 0, 0, 0, 0], abs=5)


@pytest.mark.parametrize("spec", [NUMBER, BINARY])
def test_copies_of_a_patients_row_change_nothing(spec):
    rng = np.random.default_rng(0)
    inputs, scores = rng.normal(size=(30, 8)), rng.normal(size=30)
    labels = 1.0 * (rng.logistic(size=30) < scores)
    people = np.arange(30).repeat(4)
    once = fitted(spec, labels, inputs, scores)
    copied = fitted(spec, labels[people], inputs[people], scores[people], people)
    assert copied.weights == pytest.approx(once.weights, abs=1e-6)


@pytest.mark.parametrize("spec", [NUMBER, BINARY, NUMBER.model_copy(update={"unscaled": True})])
@pytest.mark.parametrize("rows", [1, 2, 20])
def test_labels_that_are_all_alike_give_a_finite_model(spec, rows):
    rng = np.random.default_rng(0)
    found = fitted(spec, np.zeros(rows), rng.normal(size=(rows, 3)), rng.normal(size=rows))
    assert abs(np.concatenate([found.biases, found.slopes, *found.weights])).max() < 10
