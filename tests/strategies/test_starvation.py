from pathlib import Path

import pytest

from fedpareto.strategies.starvation import Starvation
from tests.problems import bowls, position, train

APART = {"p": ("big", [[30, 0]]), "q": ("small", [[0, 1]])}


def watch(**options):
    return Starvation("Mend it.", **{"paced": False, "by_weight_alone": False} | options)


def line(share, **losses):
    return {"weights": {"a": 1 - share, "b": share}, "losses": losses}


@pytest.mark.parametrize(("share", "told"), [(0.13, []), (0.12, [20])])
def test_under_a_quarter_of_an_even_weight_is_named_once(share, told):
    own = watch()
    assert [round for round in range(1, 50) if own.on_round(line(share)).warnings] == told
    end = own.on_end([], {})
    assert not end.warnings and end.summary.get("starved", []) == ["b"] * len(told)


@pytest.mark.parametrize(
    ("last", "by_weight_alone", "starved"),
    [(0.5, False, False), (0.9, False, True), (0.5, True, True)],
)
def test_little_weight_is_no_harm_if_the_loss_falls_all_the_same(last, by_weight_alone, starved):
    own = watch(by_weight_alone=by_weight_alone)
    own.on_start([line(0, a=1, b=1), *[line(0, a=0.2, b=last)] * 11])
    assert bool(own.on_end([], {}).warnings) == starved


def test_a_rule_that_takes_the_objectives_in_turn_is_judged_only_at_its_end():
    own = watch(paced=True)
    assert not any(own.on_round(line(round // 25)).warnings for round in range(50))
    assert not own.on_end([], {}).warnings


@pytest.mark.parametrize(
    ("strategy", "starved", "mend"),
    [
        ({"normalize": False}, "big", "strategy.normalize"),
        ({"rule": "chebyshev", "lr": 0.01}, "small", "strategy.preference"),
        ({"rule": "linear", "preference": {"big": 0, "small": 1}}, "big", "strategy.preference"),
        ({"rule": lambda gram, losses, state: ([1, 0], state)}, "small", "strategy.rule"),
    ],
)
def test_a_starved_objective_is_named_under_any_rule(strategy, starved, mend):
    summary = train(bowls(APART, rounds=12, local={"steps": 1}, strategy=strategy)).summary
    [warning] = summary["warnings"]
    assert (
        summary["starved"] == [starved] and f"Objective {starved} " in warning and mend in warning
    )


def test_the_default_normalises_and_every_report_says_which_rule_ran():
    default = train(bowls(APART, local={"steps": 1, "lr": 1}), "default")
    assert position(default.model) == pytest.approx([15.5 / 2, 15.5 / 2])
    train(bowls(APART, strategy={"normalize": False}), "papers")
    assert "one length" in Path("default/report.html").read_text("utf-8")
    assert "normalize = false" in Path("papers/report.html").read_text("utf-8")


def test_a_resumed_run_keeps_the_rule_that_it_began_with():
    train(bowls(APART, strategy={"normalize": False}), "run")
    assert train(bowls(APART, rounds=2), "run", resume=True).summary["normalize"] is False


def test_an_own_rule_gets_the_true_gram_matrix_unless_it_asks_otherwise():
    seen = []

    def rule(gram, losses, state):
        seen.append(gram.diagonal().tolist())
        return [1, 1], state

    for more in ({}, {"normalize": True}):
        train(bowls(APART, local={"steps": 1}, strategy={"rule": rule, **more}))
    assert seen == [pytest.approx([900, 1]), pytest.approx([15.5**2] * 2)]
