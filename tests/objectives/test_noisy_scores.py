"""Noisy scores are unbiased, and their intervals hold the truth."""

import numpy as np
import pytest
import torch

from fedpareto.core.schema import ObjectiveSpec
from fedpareto.objectives import hazards, noisy_scores
from fedpareto.objectives.arrays import softmax
from fedpareto.objectives.kinds import classifier_spec, label_kind_of
from fedpareto.objectives.kinds.survival import survival_spec
from fedpareto.objectives.scores import metrics, score_of

DEVIATION = 3.0
"""That of six sites with three labels, at ε = 3."""
ROWS, RUNS = 1000, 100


def rare(rng, count, signal):
    logits = rng.normal(-2.8, 0.8, (count, 1))
    truth = logits[:, 0] if signal else np.full(count, -2.5)
    return classifier_spec("y", ["no", "yes"]), logits, 1.0 * (rng.logistic(size=count) < truth)


def three(rng, count, signal):
    logits = rng.normal(size=(count, 3)) + np.array([1, 0, -0.5])
    chances = softmax(logits if signal else np.tile([1, 0, -0.5], (count, 1)))
    labels = (rng.random((count, 1)) > chances.cumsum(1)).sum(1)
    return classifier_spec("y", list("abc")), logits, labels.astype(float)


def number(rng, count, signal):
    guesses = rng.normal(0, 0.6, (count, 1))
    spec = ObjectiveSpec(name="y", kind="regression", outputs=1, scale=10.0, quantiles=[0.0])
    return spec, guesses, signal * guesses[:, 0] + rng.normal(0, 0.8, count)


def timed(rng, count, signal):
    levels = rng.normal(0, 0.7, count)
    times = rng.exponential(8 * np.exp(-levels * signal))
    ends = rng.uniform(2, 20, count)
    spec = survival_spec("y", hazards.edges_of_events(4, 4), None)
    labels = hazards.labels_of(np.minimum(times, ends), 1.0 * (times < ends), spec.edges)
    return spec, np.column_stack([levels, np.zeros((count, hazards.INTERVALS))]), labels


def released(rng, spec, outputs, labels):
    given = torch.tensor(outputs), torch.tensor(labels)
    sums = noisy_scores.contributions(spec, label_kind_of(spec).loss(*given), *given).sum(0).numpy()
    return noisy_scores.estimate_from(spec, sums + rng.normal(0, DEVIATION, len(sums)), DEVIATION)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "names"),
    [
        (rare, ["auc", "brier"]),
        (three, ["accuracy", "balanced_accuracy"]),
        (number, ["r2", "rmse"]),
        (timed, ["concordance"]),
    ],
)
def test_the_mean_is_the_truth_and_the_intervals_hold_it(case, names):
    rng = np.random.default_rng(0)
    spec, *population = case(rng, 100_000, True)
    truth = metrics(score_of(spec, *population), spec)
    found = [released(rng, *case(rng, ROWS, True)) for _ in range(RUNS)]
    for name in names:
        values, lows, highs = np.array([own.metrics[name] for own in found]).T
        assert values.mean() == pytest.approx(truth[name], abs=0.005 + 0.3 * values.std()), name
        assert np.mean((lows <= truth[name]) & (truth[name] <= highs)) >= 0.9, name
        assert np.mean(highs - lows) < 6 * values.std(), name


@pytest.mark.slow
@pytest.mark.parametrize("case", [rare, three, number, timed])
def test_a_model_that_knows_nothing_seldom_leads_a_constant(case):
    rng = np.random.default_rng(1)
    leads = [released(rng, *case(rng, ROWS, False)).lead for _ in range(40)]
    assert np.mean(np.array(leads) >= 2) <= 0.08
    assert released(rng, *case(rng, 5 * ROWS, True)).lead > 2


def test_noise_alone_gives_no_figure():
    spec, *_ = number(np.random.default_rng(0), 1, True)
    draws = np.random.default_rng(0).normal(0, DEVIATION, (20, noisy_scores.width_of(spec)))
    assert sum(bool(noisy_scores.estimate_from(spec, own, DEVIATION)) for own in draws) <= 1


def test_a_weak_regression_is_told_from_a_constant_on_a_few_hundred_rows():
    rng = np.random.default_rng(0)
    spec, *_ = number(rng, 1, True)
    guesses = rng.normal(0, 0.35, (30, 450, 1))
    found = [released(rng, spec, own, own[:, 0] + rng.normal(0, 0.94, 450)) for own in guesses]
    assert sum(own.lead < 1 and own.most_lead < 0.15 for own in found) <= 3
    assert np.median([own.lead for own in found]) > 1.8
