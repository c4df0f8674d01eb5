"""The whole front in one run: its maths, and its scores at private sites."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import fedpareto
from fedpareto import Experiment
from fedpareto.client.agreement import differences
from fedpareto.core.errors import UserError
from fedpareto.core.protocol import encoding, messages
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings.export import changed
from fedpareto.privacy.dp.accounting import Mechanism
from fedpareto.strategies.maths.preferences import bernstein, drawn_preference
from tests.privacy.jobs import MASKED, NOISY, SHARED, last, pinned, private, real_sites, recorded
from tests.problems import bowls, train
from tests.sites import ask

TWO = {"p": ("a", [[2, 0]]), "q": ("b", [[0, 4]])}
FRONT = {"rule": "linear", "front_points": 3}


def controls_of(folder):
    return load_file(Path(folder, "checkpoint/state.safetensors"))["control_points"]


def points_of(folder):
    return json.loads(Path(folder, "points.json").read_text())["points"]


@given(objectives=st.integers(2, 12), turn=st.integers(0, 10**6))
def test_a_drawn_preference_and_its_basis_are_shares(objectives, turn):
    preference = drawn_preference(objectives, turn)
    for shares in (preference, bernstein(preference)):
        assert shares.min() >= 0 and shares.sum() == pytest.approx(1)


def test_the_draws_and_the_basis_worked_by_hand():
    golden = (0.5 + np.arange(5) * (5**0.5 - 1) / 2) % 1
    drawn = [drawn_preference(2, turn)[0] for turn in range(5)]
    assert drawn == pytest.approx((1 - np.cos(np.pi * golden)) / 2)
    assert bernstein(np.array([1.0, 3.0])) * 64 == pytest.approx([1, 9, 27, 27])
    assert bernstein(np.array([1.0, 2.0, 3.0])) * 36 == pytest.approx([1, 4, 6, 4, 12, 9])
    mean = np.mean([drawn_preference(4, turn) for turn in range(300)], 0)
    assert mean == pytest.approx([0.25] * 4, abs=0.01)


def test_one_round_worked_by_hand():
    # At r = (½, ½) the step is (1, 2), B = (1, 3, 3, 1)/8 and ΣB² = 5/16.
    train(bowls(TWO, local={"steps": 1, "lr": 1}, strategy=FRONT), "run")
    expected = np.outer([0.7, 1.1, 1.1, 0.7], [1, 2])
    assert controls_of("run").numpy() == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"weights_first": True}, {"sketch": 64}])
def test_the_points_end_where_their_weighted_losses_are_least(more):
    train(bowls(TWO, rounds=150, local={"steps": 1, "lr": 0.5}, strategy=FRONT | more), "run")
    for point in points_of("run"):
        found = point["figures"]["global"]["a"]["train"]["loss"]["mean"]
        assert found == pytest.approx(10 * point["preference"]["b"] ** 2, abs=0.1)


@pytest.mark.parametrize(
    "more", [{"optimizer": "adam"}, {"rule": "chebyshev", "weights_first": True}]
)
def test_a_stopped_run_goes_on_to_the_same_front(more):
    def stop(line):
        if line["round"] == 7:
            raise KeyboardInterrupt

    experiment = bowls(TWO, rounds=12, strategy=FRONT | more)
    with pytest.raises(KeyboardInterrupt):
        fedpareto.run(experiment, "run", quiet=True, on_round=stop)
    train(experiment, "run", resume=True)
    train(experiment, "whole")
    assert controls_of("run").equal(controls_of("whole"))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"strategy": {"front_points": 3}}, "min-norm"),
        ({"strategy": FRONT, "personal": {}}, "Ditto"),
        ({"strategy": FRONT, "stop_below": 1.0}, "stop_below"),
    ],
)
def test_what_cannot_go_with_it_is_refused(settings, named):
    with pytest.raises(UserError, match=named):
        train(bowls(TWO, **settings))


def test_a_secure_sum_gives_the_points_their_plain_scores():
    experiment = private(MASKED, strategy=FRONT, data={"min_count": 1})
    recorded(experiment, real_sites(experiment))
    train(changed(experiment, privacy=None), "plain")
    for masked, plain in zip(points_of("run"), points_of("plain"), strict=True):
        for name, by_split in plain["figures"]["global"].items():
            found = masked["figures"]["global"][name]["test"]["loss"]["pooled"]
            assert found == pytest.approx(by_split["test"]["loss"]["pooled"], abs=1e-4)


@pytest.mark.parametrize("privacy", [NOISY, SHARED])
def test_with_epsilon_the_test_rows_are_released_once(privacy):
    experiment = private(privacy, strategy=FRONT, local={"steps": 1})
    experiment = pinned(experiment) if privacy is SHARED else experiment
    sites, passed = recorded(experiment, real_sites(experiment))
    assert not any(isinstance(request, messages.Evaluate) for _, request, _ in passed)
    front, finish = last(passed, messages.EvaluateFront), last(passed, messages.Finish)
    assert ask(sites["a"], front) == ask(sites["a"], front)
    about = {key: getattr(finish, key) for key in messages.AboutModel.model_fields}
    for other in (
        messages.Evaluate(**about),
        front.model_copy(update={"controls": front.controls + 1}),
        front.model_copy(update={"mixes": front.mixes[:1]}),
        front.model_copy(update={"round": 1}),
    ):
        assert isinstance(ask(sites["a"], other), str)


def test_a_resume_releases_nothing_again_and_the_sites_model_is_unproven():
    experiment = private(NOISY, sites=1, strategy=FRONT)
    _, passed = recorded(experiment, real_sites(experiment))
    assert set(last(passed, messages.Finish).doubts.values()) == {"unproven"}
    train(experiment, "simulated")
    first = points_of("simulated")
    train(experiment, "simulated", resume=True)
    assert points_of("simulated") == first


def test_a_run_that_has_had_its_evaluations_cannot_become_a_front():
    experiment = private(None, sites=1)
    sites, passed = recorded(experiment, real_sites(experiment))
    join = last(passed, messages.Join)
    work = join.work.model_copy(update={"front_points": 2})
    assert "front" in ask(sites["a"], join.model_copy(update={"work": work}))


@pytest.mark.slow
def test_each_of_n_points_has_the_root_of_n_times_the_noise():
    experiment = private(NOISY, sites=1, rounds=1, strategy=FRONT | {"front_points": 100})
    _, passed = recorded(experiment, real_sites(experiment))
    reply = next(own for _, request, own in passed if isinstance(request, messages.EvaluateFront))
    vectors = np.array([np.concatenate(list(point.sums.values())) for point in reply.points])
    due = Mechanism.of(ClientJob.of(experiment)).score_noise * np.sqrt(100 * 3)
    assert (vectors - vectors.mean(0)).std() == pytest.approx(due, rel=0.06)


@pytest.mark.parametrize("controls", [torch.zeros(6), torch.zeros(6, 3), torch.zeros(0, 3)])
def test_control_points_of_another_shape_are_refused(controls):
    experiment = private(NOISY, sites=1, rounds=1, strategy=FRONT)
    _, passed = recorded(experiment, real_sites(experiment))
    Path("a-ledger.json").unlink()
    [own] = real_sites(experiment, "fresh")
    ask(own, last(passed, messages.Join))
    front = last(passed, messages.EvaluateFront)
    assert isinstance(ask(own, front.model_copy(update={"controls": controls})), str)
    assert encoding.decode(ask(own, front), messages.NoisyFrontScores).points


@pytest.mark.parametrize(
    ("points", "agreed", "is_taken"),
    [
        (13, {}, True),
        (14, {}, False),
        (4, {"strategy": FRONT}, False),
        (15, {"may_vary": ["strategy"]}, False),
        (101, {"may_vary": ["rounds"]}, True),
        (101, {"strategy": FRONT | {"front_points": 101}}, True),
    ],
)
def test_the_points_stay_within_the_agreed_evaluations(points, agreed, is_taken):
    job = ClientJob.of(Experiment(strategy=FRONT | {"front_points": points}))
    assert [round for round in range(1, 101) if job.evaluates(round)] == [100]
    assert (not differences(job, Experiment(**agreed))) == is_taken
