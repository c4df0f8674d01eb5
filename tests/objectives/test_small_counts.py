"""Nothing that leaves a site covers fewer than `min_count` rows."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from fedpareto.core.protocol import messages
from fedpareto.data.drafting.description import describe_file
from fedpareto.data.tables.reading import Reading
from fedpareto.evaluating.evaluation import evaluate_file
from fedpareto.objectives.kinds import classifier_spec
from fedpareto.objectives.scores import coarsened, metrics, pool, score_of
from fedpareto.objectives.small_counts import regrouped
from tests.privacy.jobs import recorded
from tests.problems import clinic, patients, train, write_rows

BINARY = classifier_spec("y", ["no", "yes"])
FEW = {1, 2, 3, 4}


def scored(count, seed):
    rng = np.random.default_rng(seed)
    labels = rng.random(count) < 0.3
    logits = rng.normal(1.5 * labels)
    return (
        score_of(BINARY, np.array(logits)[:, None], np.array(labels, float)),
        labels,
        logits,
    )


@given(st.integers(0, 10**6), st.integers(1, 12), st.integers(1, 6), st.integers(2, 9))
def test_regrouping_keeps_every_row_and_leaves_no_small_cell(seed, height, width, least):
    counts = np.random.default_rng(seed).poisson(1.5, (height, width))
    counts[0, 0] += max(least - counts.sum(), 0)
    found = regrouped(counts, least)
    assert found.sum() == counts.sum() and (found[found > 0] >= least).all()
    assert (found >= counts)[counts >= least].all()


def test_a_sites_auc_stays_exact_and_the_pooled_one_near():
    sites = [scored(80, seed) for seed in range(6)]
    coarse = [coarsened(score, BINARY, 5) for score, _, _ in sites]
    for own, (_, labels, logits) in zip(coarse, sites, strict=True):
        assert FEW.isdisjoint([*own.negatives.values(), *own.positives.values()])
        assert metrics(own, BINARY)["auc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-3)
    labels, logits = (np.concatenate([site[at] for site in sites]) for at in (1, 2))
    pooled = metrics(pool(coarse), BINARY)["auc"]
    assert pooled == pytest.approx(roc_auc_score(labels, logits), abs=0.005)


def test_a_rare_class_is_merged_with_the_next_and_the_accuracy_stays():
    spec = classifier_spec("y", list("abc"))
    labels = torch.tensor([0.0] * 30 + [1.0] * 8 + [2.0])
    outputs = torch.eye(3)[[0] * 29 + [1] * 10]
    coarse = coarsened(score_of(spec, outputs.numpy(), labels.numpy()), spec, 5)
    assert (coarse.totals, coarse.hits, coarse.merged) == ([30, 0, 0], [29, 0, 0], (9, 8))
    assert coarse.confusion == [[29, 0, 0], [0, 0, 0], [0, 0, 0]]
    assert metrics(coarse, spec)["accuracy"] == 37 / 39
    # The true one is (29/30 + 1 + 0) / 3. Taking b and c as one class would give 0.93.
    assert "balanced_accuracy" not in metrics(coarse, spec)


def test_classes_of_42_rows_and_1_are_counted_in_no_reply():
    header, *rows = patients(43)
    table = [header, *([*row[:3], "no" if at else "yes", *row[4:]] for at, row in enumerate(rows))]
    experiment = clinic(
        {"a": table},
        {"test_fraction": 0.0, "categories": {"sick": ["no", "yes"]}},
        objectives={"sick": "binary"},
        model={"name": "tabular", "hidden": [2]},
        baselines=["constant", "alone"],
    )
    replies = [reply for _, _, reply in recorded(experiment)[1]]
    [counts] = [reply for reply in replies if isinstance(reply, messages.Counts)]
    [residuals] = [reply for reply in replies if isinstance(reply, messages.Residuals)]
    closing = [reply for reply in replies if isinstance(reply, messages.Evaluation)][-1]
    assert counts.classes == {} and residuals.sums["sick"].means == [0]
    assert set(closing.scores) == {"global", "alone"} and not closing.gains
    for by_objective in closing.scores.values():
        score = by_objective["sick"]["train"]
        assert (score.rows, score.counted, score.negatives, score.positives) == (43, 0, {}, {})


@pytest.mark.parametrize(("odd", "scored"), [("1234.5", False), ("4", True), ("2", True)])
def test_one_outlying_label_is_in_no_score_and_no_mean(odd, scored):
    header, *rows = patients()
    table = [header, *([*row[:5], str(at % 4) if at else odd] for at, row in enumerate(rows))]
    settings = {"objectives": {"sick": "binary", "days": "regression"}, "baselines": ["constant"]}
    replies = [
        reply for *_, reply in recorded(clinic({"a": table}, {"test_fraction": 0.0}, **settings))[1]
    ]
    assert ("days" in replies[-3].sums) is ("days" in replies[-2].scores["global"]) is scored


def test_the_opening_withholds_what_describe_withholds():
    header, *rows = patients(200)
    names = ["Meier", "Novak", "Olsen", "Rossi"]
    table = [[*header, "spike", "last_name", "stray"]]
    for at, row in enumerate(rows):
        table.append([*row, "0" if at else "1234.5", names[at % 4], str(at % 2) if at else "900"])
    features = {"features": ["age", "spike", "last_name", "stray"], "categorical": ["last_name"]}
    experiment = clinic({"a": table}, features | {"test_fraction": 0.0})
    told = recorded(experiment)[1][0][2].columns
    described = {own.name: own for own in describe_file(Path("site-0.csv"), Reading()).columns}
    assert told["spike"].moments is None is described["spike"].numbers
    assert told["last_name"].categories == [] == described["last_name"].categories
    assert told["stray"].moments.mean == pytest.approx(100 / 199)
    assert described["stray"].numbers.mean == pytest.approx(100 / 199, abs=1e-5)


@pytest.mark.parametrize(
    ("sizes", "shown"),
    [((3, 197), []), ((3, 47, 150), ["g2"]), ((3, 3, 194), ["g2"]), ((100, 100), ["g0", "g1"])],
)
def test_evaluate_tells_nothing_of_a_small_group_nor_lets_the_whole_give_it_away(sizes, shown):
    run, (header, *rows) = train(clinic({"a": patients()}), "run"), patients(200, 1)
    groups = [f"g{at}" for at, size in enumerate(sizes) for _ in range(size)]
    table = [[*header, "origin"], *([*row, own] for row, own in zip(rows, groups, strict=True))]
    evaluate_file(
        run, Path(write_rows("new.csv", table)), Path("out"), client=None, by=["origin"], force=True
    )
    found = json.loads(Path("out/evaluation.json").read_text())
    assert all(list(own["groups"]) == shown for own in found["objectives"].values())
    assert ("groups are left out" in str(found["warnings"])) is (len(shown) < len(sizes))
    assert all(rows >= 5 for _, _, rows in found["objectives"]["sick"]["curves"]["calibration"])
