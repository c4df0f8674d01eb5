"""The loss, concordance, the counts that leave a site and Cox's model, against the textbook."""

import math

import numpy as np
import pytest
import scipy
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedpareto.objectives import follow_up, hazards, noisy_scores
from fedpareto.objectives.concordance import concordance_samples
from fedpareto.objectives.cox import PartialLikelihood
from fedpareto.objectives.gains import Paired, gain_of
from fedpareto.objectives.kinds.survival import survival_spec
from fedpareto.objectives.scores import coarsened, metrics, pool, score_of
from tests.objectives.cohorts import cohort, harrell, kaplan_meier

EDGES = [0, 5, 10, 20, 40, 70, 110, 180, 300]
SPEC = survival_spec("death", EDGES, None)


def outputs_of(risks):
    return hazards.outputs_for(np.exp(risks)[:, None] * np.diff(EDGES) / 100)


def scored(risks, times, events, spec=SPEC):
    labels = hazards.labels_of(times, events, spec.edges)
    return score_of(spec, outputs_of(risks), labels)


@pytest.mark.parametrize(
    ("time", "event", "chance"),
    [
        (0, 0, 1),
        (0, 1, 1 - math.exp(-0.05)),
        (30, 0, math.exp(-0.3)),
        (30, 1, math.exp(-0.2) - math.exp(-0.4)),
        (40, 1, math.exp(-0.2) - math.exp(-0.4)),
        (40, 0, math.exp(-0.4)),
        (999, 1, math.exp(-3)),
    ],
)
def test_the_loss_is_the_likelihood_of_a_constant_hazard(time, event, chance):
    label = torch.tensor(hazards.labels_of(np.array([time]), np.array([event]), EDGES)).float()
    loss = hazards.survival_loss(torch.tensor(outputs_of(np.zeros(1))).float(), label)
    assert loss.item() == pytest.approx(-math.log(chance), abs=1e-5)


@given(st.floats(0, 1e30), st.floats(0, 1e30))
def test_any_times_give_rising_edges(mean, spread):
    assert (np.diff(hazards.edges_of_events(mean, spread)) > 0).all()


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9), st.booleans()), min_size=1))
def test_concordance_is_that_of_all_pairs_with_ties(rows):
    risks, times, events = map(np.array, zip(*rows, strict=True))
    samples = concordance_samples(risks, hazards.labels_of(times * 50, events, EDGES))
    with np.errstate(invalid="ignore"):
        expected = harrell(risks, times, events)
    assert np.isnan(expected) if samples is None else samples.mean() == pytest.approx(expected)


def test_the_gains_error_is_its_spread_over_cohorts():
    gains = []
    for seed in range(200):
        x, risks, times, events = cohort(150, seed)
        labels = hazards.labels_of(times, events, EDGES)
        gains.append(
            gain_of(
                SPEC, [Paired(outputs_of(risks), outputs_of(x[:, 0]), labels, np.arange(len(x)))]
            )
        )
    spread = np.std([gain.shared - gain.alone for gain in gains])
    assert np.mean([gain.error for gain in gains]) == pytest.approx(spread, rel=0.15)


@pytest.mark.parametrize("recorded", ["exactly", "in whole steps", "until one day"])
def test_the_sites_counts_add_up_to_the_pooled_concordance(recorded):
    _, risks, times, events = cohort(1500, 0)
    if recorded == "in whole steps":
        times = np.ceil(times / 50) * 50
    if recorded == "until one day":
        times, events = times.clip(max=14), events & (times < 14)
    sites = [scored(risks[at::3], times[at::3], events[at::3]) for at in range(3)]
    found = metrics(pool(sites), SPEC)["concordance"]
    assert found == pytest.approx(harrell(risks, times, events), abs=0.004)


def test_risk_groups_follow_kaplan_and_meier():
    _, risks, times, events = cohort(3000, 0)
    groups = follow_up.risk_groups(scored(risks, times, events).follow_up)
    thirds = np.split(risks.argsort(), np.cumsum([group["rows"] for group in groups[:2]]))
    for group, rows in zip(groups, thirds, strict=True):
        assert (len(rows), group["events"]) == (pytest.approx(1000, abs=60), events[rows].sum())
        expected = [kaplan_meier(times[rows], events[rows], edge) for edge in EDGES]
        assert group["survival"] == pytest.approx(expected[: len(group["survival"])], abs=0.01)


@given(st.integers(5, 60), st.integers(0, 99))
def test_no_count_that_leaves_covers_fewer_than_min_count_rows(count, seed):
    exact = scored(*cohort(count, seed)[1:])
    before, after = (follow_up.dense(own.follow_up) for own in (exact, coarsened(exact, SPEC, 5)))
    assert set(after.ravel()).isdisjoint(range(1, 5))
    kinds = before.sum((0, 1))
    assert (after.sum((0, 1)) == kinds * set(kinds).isdisjoint(range(1, 5))).all()


def test_a_noisy_release_bounds_each_row_and_keeps_the_concordance():
    _, risks, times, events = cohort(2000, 0)
    outputs = torch.tensor(outputs_of(risks))
    labels = torch.tensor(hazards.labels_of(times, events, EDGES))
    outputs[0], outputs[1] = math.nan, math.inf
    vectors = noisy_scores.contributions(
        SPEC, hazards.survival_loss(outputs, labels), outputs, labels
    )
    assert vectors.norm(dim=1).max() <= 1 + 1e-12
    found = noisy_scores.estimate_from(SPEC, vectors.sum(0).numpy(), deviation=0)
    assert found.score.rows == 2000
    expected = harrell(risks, times, events)
    assert found.metrics["concordance"][0] == pytest.approx(expected, abs=0.015)


def test_cox_maximises_the_partial_likelihood():
    x, _, times, events = cohort(200, 0)
    times = np.ceil(times / 10)

    def loss(weights):
        scores = x @ weights
        at_risk = [np.exp(scores[times >= time]).sum() for time in times[events]]
        return (np.log(at_risk) - scores[events]).sum() + 3 * weights @ weights / 2

    found, _ = PartialLikelihood(x, hazards.labels_of(times, events, EDGES)).fit(3, np.zeros(3), 1)
    assert found == pytest.approx(scipy.optimize.minimize(loss, np.zeros(3)).x, abs=1e-4)
