"""Calibration, its repair and a fair gain, against scikit-learn and plain arithmetic."""

import numpy as np
import pytest
import scipy
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import linear_model
from sklearn import metrics as sk

from fedpareto.core.protocol.scores import Gain, Recalibration
from fedpareto.core.schema import ObjectiveSpec
from fedpareto.objectives import hazards, horizons
from fedpareto.objectives.bootstrap import estimates
from fedpareto.objectives.curves import calibrated_bin, chance_at
from fedpareto.objectives.gains import Paired, figures_of, figures_over_sites, gain_of
from fedpareto.objectives.kinds import classifier_spec, label_kind_of
from fedpareto.objectives.kinds.survival import survival_spec
from fedpareto.objectives.leaving_out import changes_if_left_out
from fedpareto.objectives.positive import positive_class
from fedpareto.objectives.recalibration import for_all_rows, newton_step, recalibration_sums
from fedpareto.objectives.scores import beats_a_constant, coarsened, curves, metrics, pool, score_of
from fedpareto.report.gains import Comparison, Finding, finding_of
from fedpareto.report.worth import answer_of

BINARY = classifier_spec("y", ["no", "yes"]).model_copy(update={"threshold": 0.3})
NUMBER = ObjectiveSpec(name="y", kind="regression", outputs=1)
seeds = st.integers(0, 9999)


def overconfident(seed, count=2000):
    """Logits whose true calibration line is −0.3 + 0.6 z."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(-1, 2, (count, 1))
    return logits, (rng.logistic(size=count) < 0.6 * logits[:, 0] - 0.3).astype(float)


def fitted_line(logits, labels):
    fit = linear_model.LogisticRegression(C=1e9, tol=1e-10).fit(logits, labels)
    return fit.intercept_[0], fit.coef_[0, 0]


@settings(max_examples=10)
@given(seeds)
def test_calibration_and_predictive_values_are_scikit_learns(seed):
    logits, y = overconfident(seed)
    chances = scipy.special.expit(logits[:, 0])
    expected = {
        "calibration_slope": fitted_line(logits, y)[1],
        "calibration_ratio": chances.mean() / y.mean(),
        "ppv": sk.precision_score(y, chances > 0.3),
        "npv": sk.precision_score(y, chances > 0.3, pos_label=0),
    }
    on_a_file = estimates(BINARY, logits, y, np.arange(len(y)))
    assert {key: on_a_file[key]["value"] for key in expected} == pytest.approx(expected, abs=1e-4)
    halves = (slice(700), slice(700, None))
    sent = pool([coarsened(score_of(BINARY, logits[at], y[at]), BINARY, 5) for at in halves])
    assert {key: metrics(sent, BINARY)[key] for key in expected} == pytest.approx(
        expected, abs=0.02
    )


def test_the_slopes_interval_covers_the_truth():
    found = [estimates(BINARY, *overconfident(seed, 300), np.arange(300)) for seed in range(60)]
    slopes = [own["calibration_slope"] for own in found]
    assert sum(own["low"] < 0.6 < own["high"] for own in slopes) >= 52
    assert np.mean([own["high"] - own["low"] for own in slopes]) < 0.45


def test_classes_that_are_parted_completely_have_no_slope():
    logits = np.linspace(-3, 3, 60)[:, None]
    assert "calibration_slope" not in metrics(
        score_of(BINARY, logits, 1.0 * (logits[:, 0] > 0)), BINARY
    )


def test_the_decision_curve_is_the_net_benefit():
    logits, y = overconfident(0)
    by_threshold = {
        own[0]: own[1:] for own in curves(score_of(BINARY, logits, y), BINARY)["decision"]
    }
    treated = scipy.special.expit(logits[:, 0]) > 0.2
    benefit = np.mean(treated * y) - np.mean(treated * (1 - y)) / 4
    assert by_threshold[0.2] == pytest.approx([benefit, y.mean() - (1 - y.mean()) / 4], abs=1e-3)


def test_the_threshold_is_where_the_true_risk_is_the_share_of_yes():
    logits, y = overconfident(1, 50_000)
    threshold = chance_at(calibrated_bin(score_of(BINARY, logits, y)))
    assert 0.6 * scipy.special.logit(threshold) - 0.3 == pytest.approx(
        scipy.special.logit(y.mean()), abs=0.03
    )


@pytest.mark.parametrize("spec", [BINARY, NUMBER], ids=lambda spec: spec.kind)
def test_newtons_method_on_the_sites_sums_finds_the_pooled_line(spec):
    outputs, y = overconfident(2, 20_000)
    level, slope = (
        fitted_line(outputs, y)
        if spec is BINARY
        else np.polyfit(outputs[:, 0], y + 0.3 * outputs[:, 0], 1)[::-1]
    )
    y = y if spec is BINARY else y + 0.3 * outputs[:, 0]
    line = Recalibration(centre=[0.0])
    for _ in range(8):
        sites = (slice(500), slice(500, None))
        line = newton_step(
            line, [recalibration_sums(spec, outputs[at], y[at], line) for at in sites]
        )
    assert (line.level, line.slope) == pytest.approx((level, slope), abs=2e-3)


def test_a_line_never_reverses_the_order_and_eases_for_more_rows():
    outputs, y = overconfident(3)
    line = Recalibration(centre=[0.0])
    assert newton_step(line, []) == line
    for _ in range(8):
        line = newton_step(line, [recalibration_sums(BINARY, -outputs, y, line)])
    assert line.slope == pytest.approx(0.1)
    eased = for_all_rows(Recalibration(centre=[0.0], level=0.9, slope=0.5), 0.8)
    assert (eased.level, eased.slope) == pytest.approx((0.8, 1 / 1.8))


def test_survival_is_calibrated_at_each_time_against_kaplan_and_meier():
    rng = np.random.default_rng(0)
    spec = survival_spec("death", [0.0, *range(25, 225, 25)], [60.0, 150.0])
    rates = np.exp(rng.normal(size=4000)) / 150
    event, end = rng.exponential(1 / rates), rng.exponential(200, 4000)
    times, died = np.minimum(event, end), event <= end
    labels = hazards.labels_of(times, 1.0 * died, spec.edges)
    outputs = hazards.outputs_for(np.tile(2 * 25 * rates[:, None], 8))  # twice the true hazard
    survival = scipy.stats.ecdf(scipy.stats.CensoredData.right_censored(times, ~died)).sf
    sent = coarsened(score_of(spec, outputs, labels), spec, 5)
    on_a_file = estimates(spec, outputs, labels, np.arange(4000))
    for time, drawn in zip((60, 150), curves(sent, spec)["by_time"], strict=True):
        predicted, observed = np.mean(1 - np.exp(-2 * rates * time)), 1 - survival.evaluate(time)
        assert (drawn["predicted"], drawn["observed"]) == pytest.approx(
            (predicted, observed), abs=0.01
        )
        name = f"calibration_ratio_{time}"
        ratios = metrics(sent, spec)[name], on_a_file[name]["value"]
        assert ratios == pytest.approx([predicted / observed] * 2, abs=0.02)
        assert all(group[0] > group[1] for group in drawn["groups"])
    assert min(count for cells in sent.by_time for count in cells.values()) >= 5


@settings(max_examples=15)
@given(seeds, st.sampled_from([1, 3]))
def test_leaving_a_person_out_is_a_refit_without_them(seed, visits):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(20, 4)).repeat(visits, 0), rng.normal(size=20 * visits)
    people = np.arange(20).repeat(visits)

    def fit(rows):
        return linear_model.Ridge(2.0, fit_intercept=False).fit(x[rows], y[rows]).predict(x)

    outputs = fit(people >= 0)
    changes = changes_if_left_out(
        x, x.T @ x + 2 * np.eye(4), slopes=y - outputs, curvatures=np.ones(len(y)), people=people
    )
    assert (outputs + changes)[:visits] == pytest.approx(fit(people > 0)[:visits])


def test_a_persons_rows_are_no_more_proof_against_a_constant_than_one():
    counts = {"rows": 300, "totals": [150, 150], "hits": [90, 90]}
    figures = {"loss": 0.675, "auc": 0.61, "accuracy": 0.6}
    assert beats_a_constant(BINARY, figures, counts)
    assert not beats_a_constant(BINARY, figures, counts | {"people": 100})


def test_no_finding_rests_on_a_few_rows_of_a_class():
    swiss = Gain(rows=40, shared=0.9, alone=0.2, error=0.15, freedom=3)
    others = Gain(rows=90, shared=0.85, alone=0.85, error=0.02, freedom=39)
    own = figures_of(BINARY, swiss)
    assert own["low"] > 0 and own["high"] == 1 and finding_of(own) is Finding.TOO_FEW
    assert figures_over_sites(BINARY, {"swiss": swiss, "other": others})["overall"]["gain"] == 0


def test_the_level_of_a_folds_model_does_not_count_against_it():
    """A constant from the other folds is lowest where its own fold has most of the yeses."""
    rng = np.random.default_rng(0)
    y, folds = (rng.random(100) < 0.3).astype(float), np.arange(100) % 5
    paired = []
    for fold in range(5):
        constant = np.full((20, 1), y[folds != fold].mean())
        paired.append(
            Paired(np.zeros((20, 1)), constant, y[folds == fold], np.flatnonzero(folds == fold))
        )
    assert gain_of(BINARY, paired).alone == 0.5


def consortium(seed, visits, *, pooled):
    """Cross-validate four sites' own fits against one of all their rows, or of as many others.

    Return the reported gain, and the true one of the models that are fitted on all rows.
    """
    rng = np.random.default_rng(seed)
    spec = [BINARY, NUMBER][seed % 2]
    kind = label_kind_of(spec)

    def draw(count, visits):
        x = rng.normal(size=(count, 6)).repeat(visits, 0) + 0.2 * rng.normal(
            size=(count * visits, 6)
        )
        y = 0.4 * x.sum(1) + rng.normal(size=count).repeat(visits) + 0.4 * rng.normal(size=len(x))
        return x, (y > 0).astype(float) if spec is BINARY else y, np.arange(count).repeat(visits)

    def fitted(parts, fold):
        x, y, people = (np.concatenate(own) for own in zip(*parts, strict=True))
        people = np.arange(len(x)) // visits
        return kind.fit_alone(*(own[people % 5 != fold] for own in (x, y, people))).predict

    sites = [draw(60, visits) for _ in range(4)]
    sources = [sites] * 4 if pooled else [[draw(60, visits)] for _ in sites]
    new_x, new_y, _ = draw(3000, 1)
    gains, truths = {}, []
    for name, ((x, y, people), source) in enumerate(zip(sites, sources, strict=True)):
        paired = []
        for fold in range(5):
            own = people % 5 == fold
            shared, alone = fitted(source, fold), fitted([(x, y, people)], fold)
            paired.append(Paired(shared(x[own]), alone(x[own]), y[own], people[own]))
        gains[name] = gain_of(spec, paired)
        metric = sk.roc_auc_score if spec is BINARY else sk.r2_score
        shared, alone = fitted(source, None), fitted([(x, y, people)], None)
        truths.append(metric(new_y, shared(new_x)[:, 0]) - metric(new_y, alone(new_x)[:, 0]))
    return figures_over_sites(spec, gains)["overall"], np.mean(truths)


@pytest.mark.slow
@pytest.mark.parametrize("visits", [1, 3])
def test_a_cross_validated_verdict_is_seldom_wrong_and_its_interval_covers(visits):
    without = [consortium(seed, visits, pooled=False)[0] for seed in range(100)]
    answers = [answer_of([Comparison("y", "auc", 0.5, 0.7, 0.7, gain)]).word for gain in without]
    assert answers.count("Yes") <= 5
    known = [consortium(seed, visits, pooled=True) for seed in range(100)]
    assert sum(gain["low"] <= truth <= gain["high"] for gain, truth in known) >= 90


@pytest.mark.parametrize(
    ("no", "yes"),
    [
        *[("control", "case"), ("Survived", "died"), ("normal", "abnormal"), ("good", "bad")],
        *[("no", "Yes"), ("2", "10"), ("-1", "1"), ("non-smoker", "smoker"), ("no AKI", "AKI")],
        *[("survivor", "non-survivor"), ("healthy", "asthma"), ("not admitted", "admitted")],
    ],
)
def test_the_positive_class_follows_from_the_names_and_not_from_their_order(no, yes):
    assert positive_class([no, yes]) == positive_class([yes, no]) == yes


@pytest.mark.parametrize("classes", [["A", "B"], ["F", "M"], ["left", "right"], ["yes", "sick"]])
def test_names_that_do_not_tell_give_no_positive_class(classes):
    assert positive_class(classes) is None


def test_the_interval_of_a_gain_by_folds_allows_for_the_final_models_more_rows():
    spec = ObjectiveSpec(name="y", kind="regression", outputs=1)
    gain = Gain(rows=10**6, shared=0.7, alone=0.2, error=0.01, freedom=10**6, trained_share=0.8)
    figures = figures_of(spec, gain)
    assert (figures["low"], figures["high"]) == pytest.approx((0.4 - 0.0196, 0.5 + 0.0196), 1e-4)


def test_two_times_do_not_tell_the_few_events_between_them():
    labels = np.array([1.0] * 10 + [2.5] + [3.5] * 9 + [-8.0] * 30)
    by_time = [horizons.tally(np.full(50, 0.3), labels, time) for time in (2, 3, 4)]
    told = horizons.coarsened_together(by_time, events=20, least=5)
    assert [sum(own.values()) for own in told] == [50, 0, 50]
