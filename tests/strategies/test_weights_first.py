"""The weights-first round, against FMGDA's step and against steps worked out by hand."""

import numpy as np
import pytest
import torch

from fedpareto import Experiment
from fedpareto.core.errors import UserError
from fedpareto.core.protocol import messages
from fedpareto.core.settings.export import changed
from fedpareto.strategies.maths.gram import denoised, smoothed
from fedpareto.strategies.maths.minnorm import min_norm_weights
from tests.problems import as_file, bowls, clinic, flat, patients, position, saved_model, train
from tests.sites import SiteGrid, deploy, sites_of

BOWLS = {"a": ("f", [[1.0, 0.0]]), "b": ("g", [[0.0, 2.0]]), "c": ("g", [[0.0, 2.0]])}


def uneven_sites():
    first, second = patients(70), [row[:3] + row[4:] for row in patients(40, seed=1)]
    for row in first[1:30]:
        row[4] = ""
    return {"a": first, "b": second, "c": patients(30, seed=2)}


def test_steps_follow_the_weighted_loss_whoever_holds_what():
    """The gradients at 0 are (−1, 0) and (0, −2), so λ = (0.8, 0.2), and p = (1/3, 2/3)."""
    strategy = {"name": "fmgda", "weights_first": True, "normalize": False}
    run = train(bowls(BOWLS, strategy=strategy, local={"steps": 2, "lr": 0.1}))
    assert run.summary["weights"] == pytest.approx({"f": 0.8, "g": 0.2})
    by_a, by_others = 1 - (1 - 0.1 * 2.4) ** 2, 2 * (1 - (1 - 0.1 * 0.3) ** 2)
    assert position(run.model) == pytest.approx([by_a / 3, 2 * by_others / 3])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": "own", "normalize": True, "lr": 0.3},
        {"heads": "own", "average": "rows", "rule": "linear", "weight_decay": 0.1},
        {"heads": "own", "average": "rows", "optimizer": "momentum", "normalize": "convex"},
    ],
)
def test_one_full_step_with_an_exact_sketch_is_fmgdas(options):
    def trained(**more):
        strategy = {"name": "fmgda", **options, **more}
        return train(clinic(uneven_sites(), rounds=1, local={"steps": 1}, strategy=strategy))

    plain, mixed = trained(), trained(weights_first=True, sketch=2**20)
    torch.testing.assert_close(flat(mixed.model), flat(plain.model), atol=2e-6, rtol=0)
    assert mixed.summary["weights"] == pytest.approx(plain.summary["weights"], abs=1e-5)


@pytest.mark.parametrize(("rule", "weighed"), [("min-norm", [1, 4, 7]), ("linear", [])])
def test_agreed_sites_weigh_now_and_then_and_match_the_simulation(rule, weighed):
    strategy = {"weights_first": True, "weigh_every": 3, "heads": "own", "rule": rule}
    experiment = clinic(uneven_sites(), rounds=7, strategy=strategy, personal={})
    grid = SiteGrid(sites_of(experiment, agreed=as_file(experiment)))
    deploy(experiment, grid)
    asked = [r for name, r in grid.requests if name == "a" and isinstance(r, messages.Train)]
    assert [request.round for request in asked if request.returns == "sketches"] == weighed
    train(experiment, "memory")
    torch.testing.assert_close(saved_model("run"), saved_model("memory"))


def test_a_resumed_run_keeps_its_weights_and_its_average():
    strategy = {"weights_first": True, "weigh_every": 2, "scale_regression": True}
    experiment = clinic(uneven_sites(), rounds=6, strategy=strategy)
    train(changed(experiment, rounds=3), "run")
    assert flat(train(experiment, "run", resume=True).model).equal(flat(train(experiment).model))


@pytest.mark.parametrize(
    ("strategy", "cause"), [({"aggregator": "median"}, "median"), ({"name": "mgda"}, "line search")]
)
def test_what_needs_each_objectives_update_is_refused(strategy, cause):
    with pytest.raises(UserError, match=cause):
        Experiment(strategy={"weights_first": True, **strategy})


def test_the_average_counts_each_matrix_at_unit_trace_and_keeps_the_latest_scale():
    _, memory = smoothed(np.diag([100.0, 0.0]), {})
    average, _ = smoothed(np.diag([0.0, 3.4]), memory)
    assert average == pytest.approx(np.diag([1.4, 2.0]))


def test_taking_the_noise_off_the_diagonal_restores_the_weights():
    rng, size, variances = np.random.default_rng(0), 10_000, np.full(2, 0.02**2)
    raw, mended = [], []
    for _ in range(30):
        rows = rng.normal(0, 0.02, (2, size))
        rows[:, :2] += np.diag([1.0, 2.0])
        raw.append(min_norm_weights(rows @ rows.T)[0])
        estimate, _ = denoised(rows @ rows.T, variances, size, {})
        mended.append(min_norm_weights(estimate - np.diag(2 * variances * (2 * size) ** 0.5))[0])
    assert (np.mean(raw), np.mean(mended)) == pytest.approx((0.615, 0.80), abs=0.01)


def test_the_noisy_average_is_positive_and_its_ridge_shrinks_with_more_weighings():
    first, memory = denoised(np.zeros((1, 1)), np.ones(1), 32, {})
    second, _ = denoised(np.zeros((1, 1)), np.ones(1), 32, memory)
    assert (first[0, 0], second[0, 0]) == pytest.approx((16, 16 * 1.81**0.5 / 1.9))
