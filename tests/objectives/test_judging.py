"""The maths of ramps, offsets, thresholds, curves and gains, against independent answers."""

import numpy as np
import pytest
import scipy
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import linear_model
from sklearn import metrics as sk

from fedpareto.core.protocol.scores import Gain
from fedpareto.core.schema import ObjectiveSpec
from fedpareto.data.tables import ramps
from fedpareto.objectives import alone, offsets
from fedpareto.objectives.curves import balanced_bin, chance_at, decided_at
from fedpareto.objectives.gains import Paired, figures_of, figures_over_sites, gain_of
from fedpareto.objectives.kinds import classifier_spec, label_kind_of
from fedpareto.objectives.scores import curves, metrics, pool, score_of

BINARY = classifier_spec("y", ["no", "yes"])
THREE = classifier_spec("y", list("abc"))
NUMBER = ObjectiveSpec(name="y", kind="regression", outputs=1, scale=10)
seeds = st.integers(0, 9999)


def pooled(spec, outputs, labels):
    outputs = outputs.reshape(len(labels), -1)
    return pool(
        [score_of(spec, outputs[rows], labels[rows]) for rows in (slice(9), slice(9, None))]
    )


def gain_on(spec, shared, alone, labels, people=None):
    people = np.arange(len(labels)) if people is None else people
    return gain_of(spec, [Paired(shared, alone, labels, people)])


def binary_case(seed, count=200):
    rng = np.random.default_rng(seed)
    y = np.r_[0, 1, 0, 1, rng.random(count - 4) < 0.2].astype(int)
    return y, rng.normal(y - 2, 1)


@given(st.lists(st.floats(-1e6, 1e6), min_size=5, max_size=60), st.integers(1, 5))
def test_a_histogram_counts_every_row_and_no_bin_has_too_few(values, least):
    counts = ramps.histogram(np.array(values), np.arange(len(values)), least)
    assert sum(counts) == len(values) and min(filter(None, counts)) >= least


def test_a_histogram_counts_people_and_hides_an_extreme_value():
    assert ramps.histogram(np.r_[np.zeros(9), 7.0], np.arange(10), 3)[64] == 10
    visits = ramps.histogram(np.r_[np.zeros(9), np.full(5, 7.0)], np.r_[np.arange(9), [9] * 5], 3)
    assert visits[64] == 14


def test_knots_are_quantiles_and_a_column_of_mostly_zeros_still_gets_ramps():
    z = np.random.default_rng(0).normal(size=50_000)
    knots = ramps.knots_of(np.array(ramps.histogram(z, np.arange(len(z)), 5)))
    assert knots == pytest.approx(scipy.stats.norm.ppf(np.linspace(0.005, 0.995, 7)), abs=0.08)
    spiky = np.r_[np.zeros(9000), np.linspace(1, 4, 1000)]
    assert len(ramps.knots_of(np.array(ramps.histogram(spiky, np.arange(10_000), 5)))) >= 6
    assert ramps.ramps(np.array([-9, 0.5, 2.5]), [0, 1, 3]).tolist() == [[-1, 0, 1], [-1, -1, 0.5]]


def test_offsets_worked_by_hand():
    # The residuals (3, 1) and (−1, −3) have variance 5, so g = ±0.8, h = 0.4 and τ² = 1.2 / 0.8.
    sites = [(np.zeros((2, 1)), np.array(labels)) for labels in ([3.0, 1], [-1.0, -3])]
    prior = offsets.prior_of(NUMBER, [offsets.residual_sums(NUMBER, *site) for site in sites])
    assert (prior.spreads, prior.variance) == (pytest.approx([1.5]), 5)
    assert offsets.offsets(NUMBER, *sites[0], prior) == pytest.approx([0.8 / (0.4 + 1 / 1.5)])
    # At even odds, eight yeses give g = 4 and h = 2. With eight noes, τ² = (16 − 2) / 4.
    sites = [(np.zeros((8, 1)), np.full(8, label)) for label in (1.0, 0.0)]
    prior = offsets.prior_of(BINARY, [offsets.residual_sums(BINARY, *site) for site in sites])
    assert offsets.offsets(BINARY, *sites[1], prior) == pytest.approx([-4 / (2 + 1 / 3.5)])


def test_sites_that_differ_no_more_than_chance_get_no_offset():
    site = (np.zeros((4, 3)), np.array([0.0, 1, 2, 2]))
    prior = offsets.prior_of(THREE, [offsets.residual_sums(THREE, *site)] * 3)
    assert offsets.offsets(THREE, *site, prior).tolist() == [0, 0, 0]


@settings(max_examples=15)
@given(seeds)
def test_pooled_metrics_are_scikit_learns(seed):
    y, logits = binary_case(seed)
    chances = scipy.special.expit(logits)
    score = pooled(spec := BINARY.model_copy(update={"threshold": 0.2}), logits, y)
    expected = {
        "brier": sk.brier_score_loss(y, chances),
        "sensitivity": sk.recall_score(y, chances > 0.2),
        "specificity": sk.recall_score(y, chances > 0.2, pos_label=0),
    }
    assert {key: metrics(score, spec)[key] for key in expected} == pytest.approx(expected)
    assert curves(score, spec)["confusion"] == sk.confusion_matrix(y, chances > 0.2).tolist()
    truth = logits + np.arange(200) / 50
    found = metrics(pooled(NUMBER, logits + 2, truth), NUMBER)
    assert found["r2"] == pytest.approx(sk.r2_score(truth, logits + 2))
    assert found["mae"] == pytest.approx(10 * sk.mean_absolute_error(truth, logits + 2))
    outputs, classes = np.random.default_rng(seed).normal(size=(200, 3)), np.arange(200) % 3
    table = sk.confusion_matrix(classes, outputs.argmax(1)).tolist()
    assert curves(pooled(THREE, outputs, classes), THREE)["confusion"] == table


@settings(max_examples=15)
@given(seeds)
def test_the_balanced_threshold_is_the_best_and_its_counts_are_exact(seed):
    y, logits = binary_case(seed)
    logits = logits.round(1)  # coarser than the bins
    place = balanced_bin(score := pooled(BINARY, logits, y))
    reached = sk.balanced_accuracy_score(y, scipy.special.expit(logits) > chance_at(place))
    false, true, _ = sk.roc_curve(y, logits)
    assert reached == pytest.approx((1 + (true - false).max()) / 2)
    assert metrics(decided_at(score, place), BINARY)["balanced_accuracy"] == pytest.approx(reached)


def test_the_curves_follow_from_the_counts():
    y, logits = binary_case(0, 3000)
    found = curves(pooled(BINARY, logits, y), BINARY)
    assert sk.auc(*zip(*found["roc"], strict=True)) == pytest.approx(
        sk.roc_auc_score(y, logits), abs=0.002
    )
    chances, shares, rows = np.array(found["calibration"]).T
    assert (
        rows.sum() == 3000 and len(rows) == 10 and shares @ rows == pytest.approx(y.sum(), abs=0.5)
    )
    assert chances @ rows == pytest.approx(scipy.special.expit(logits).sum(), rel=0.005)


@pytest.mark.parametrize("spec", [BINARY, NUMBER, THREE], ids=lambda spec: spec.kind)
def test_a_gains_interval_covers_the_true_gain_19_times_in_20(spec):
    rng = np.random.default_rng(0)

    def draw(count):
        y = (
            rng.normal(size=count)
            if spec is NUMBER
            else rng.integers(len(spec.classes), size=count)
        )
        signal = np.eye(3)[y] if spec is THREE else y[:, None]
        common = rng.normal(size=signal.shape)
        return *(signal + size * (common + rng.normal(size=signal.shape)) for size in (0.3, 0.6)), y

    truth = figures_of(spec, gain_on(spec, *draw(200_000)))["gain"]
    found = [figures_of(spec, gain_on(spec, *draw(120))) for _ in range(600)]
    assert 0.92 < np.mean([gain["low"] < truth < gain["high"] for gain in found]) < 0.98
    shared, other, y = draw(120)
    metric = {"binary": sk.roc_auc_score, "regression": sk.r2_score}.get(spec.kind)
    expected = metric(y, shared[:, 0]) if metric else sk.accuracy_score(y, shared.argmax(1))
    assert gain_on(spec, shared, other, y).shared == pytest.approx(expected)


@pytest.mark.parametrize("spec", [BINARY, NUMBER, THREE])
def test_repeating_each_persons_row_does_not_narrow_the_interval(spec):
    rng = np.random.default_rng(1)
    y = rng.normal(size=60) if spec is NUMBER else rng.integers(len(spec.classes), size=60)
    once = [*rng.normal(size=(2, 60, 3 if spec is THREE else 1)), y]
    repeated = [np.repeat(values, 8, axis=0) for values in (*once, np.arange(60))]
    expected = figures_of(spec, gain_on(spec, *once)) | {"rows": 480}
    assert figures_of(spec, gain_on(spec, *repeated)) == pytest.approx(expected)


def test_too_few_rows_give_no_gain_and_sites_are_averaged_by_rows():
    assert gain_on(BINARY, np.ones((9, 1)), np.ones((9, 1)), np.eye(9)[0]) is None
    assert gain_on(NUMBER, np.ones((9, 1)), np.ones((9, 1)), np.ones(9)) is None
    first = Gain(rows=10, shared=0.9, alone=0.5, error=0.16, freedom=9)
    second = Gain(rows=30, shared=0.5, alone=0.5, error=0.04, freedom=29)
    both = figures_over_sites(NUMBER, {"a": first, "b": second})["overall"]
    freedom = round(0.05**4 / (0.04**4 / 9 + 0.03**4 / 29))
    assert both["gain"] == pytest.approx(0.1)
    assert both["high"] == pytest.approx(0.1 + 0.05 * scipy.stats.t.ppf(0.975, freedom))


@pytest.mark.parametrize("spec", [BINARY, NUMBER], ids=lambda spec: spec.kind)
def test_the_model_alone_is_scikit_learns(spec, monkeypatch):
    rng = np.random.default_rng(0)
    x = scipy.stats.zscore(rng.normal(size=(150, 12)))
    y = x[:, 0] + 2 * rng.normal(size=150)
    if spec is NUMBER:
        expected = linear_model.RidgeCV(alone.PENALTIES).fit(x, y).predict(x)
    else:
        monkeypatch.setattr(alone, "PENALTIES", [10.0])
        model = linear_model.LogisticRegression(C=0.1, tol=1e-8).fit(x, y := (y > 0).astype(float))
        expected = model.decision_function(x)
    fit = label_kind_of(spec).fit_alone(x, y, np.arange(150))
    assert fit.predict(x)[:, 0] == pytest.approx(expected, abs=1e-3)
