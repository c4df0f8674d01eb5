"""Differential privacy: the accountant, clipping, the noise, and what a private site sends."""

import json
import math
from pathlib import Path

import dp_accounting
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.utils.data import TensorDataset

import fedpareto
from fedpareto.core.errors import UserError
from fedpareto.core.layout import ModelState
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings.export import changed
from fedpareto.data.rows import Labelled
from fedpareto.privacy.dp.accounting import epsilon_of, least_noise
from fedpareto.privacy.dp.dense import DensePerRow
from fedpareto.privacy.dp.noise import SecretNoise
from fedpareto.privacy.dp.paths import GradientPath
from fedpareto.privacy.dp.units import Units
from fedpareto.privacy.secure_sum.masks import Keystream
from tests.privacy.jobs import MASKED, NOISY, PATHS, last, private, recorded
from tests.problems import figure, flat, history_of, patients, saved_model, summary_of, train
from tests.sites import SiteGrid, ask, deploy, sites_of


@pytest.mark.parametrize(
    ("noise", "rate", "steps", "epsilon"),
    [(10, 1, 100, 4.3772), (1, 0.01, 1000, 1.8282), (2, 0.05, 240, 1.7156), (5, 0.25, 240, 3.3557)],
)
def test_epsilon_for_a_given_noise(noise, rate, steps, epsilon):
    assert epsilon_of(noise, 1e-5, rate, steps, 5e-4) == pytest.approx(epsilon, abs=5e-4)


@pytest.mark.parametrize(("epsilon", "noise"), [(1, 3.075), (3, 1.361), (8, 0.817)])
def test_the_least_noise_for_a_given_epsilon(epsilon, noise):
    assert least_noise(epsilon, 1e-5, 0.05, 240) == pytest.approx(noise, abs=0.002)


def test_a_delta_that_would_call_for_no_noise_is_refused():
    with pytest.raises(UserError, match="ever sampled"):
        least_noise(1.0, 0.01, 1e-4, 5)


@pytest.mark.slow
def test_epsilon_recomputed_from_the_summary_matches_and_every_release_is_counted(monkeypatch):
    released, release = [], SecretNoise.release
    monkeypatch.setattr(
        SecretNoise, "release", lambda *given: released.append(given[2]) or release(*given)
    )
    strategy, local = {"weigh_every": 2}, {"steps": 2, "optimizer": "adamw"}
    train(private(NOISY | {"clip": 2.0}, sites=1, rounds=3, strategy=strategy, local=local), "run")
    told = summary_of("run")["privacy"]
    step = dp_accounting.PoissonSampledDpEvent(
        told["rate"], dp_accounting.GaussianDpEvent(sigma := told["noise_multiplier"])
    )
    accountant = dp_accounting.pld.PLDAccountant().compose(step, told["steps"])
    assert 2.99 < accountant.get_epsilon(told["delta"]) <= told["epsilon"] == 3
    weighing, steps, scores = [2 * sigma], [2 * sigma / 3**0.5] * 2, [1.391 * 3**0.5] * 3
    assert released == pytest.approx(weighing + steps * 2 + weighing + steps + scores)
    assert (told["steps"], told["secure_sum"], told["simulated"]) == (8, False, True)


def test_the_noise_is_normal_and_samples_are_poisson():
    noise = SecretNoise(bytes(32))
    values = noise.release(torch.full((50_000,), 7.0), 3.0).numpy()
    assert stats.kstest(values, "norm", (7, 3)).pvalue > 0.01
    assert not (values * 2**10 % 1).any()
    units = Units(np.arange(300), np.full(100, 3))
    samples = [units.sample(0.2, noise) for _ in range(2000)]
    sizes = [len(sample.sizes) for sample in samples]
    assert (np.mean(sizes), np.var(sizes)) == pytest.approx((20, 16), rel=0.07)
    assert all(set(np.bincount(sample.index // 3)) <= {0, 3} for sample in samples[:50])


def test_each_normal_value_sums_four_quantiles_of_the_keystream():
    count = 1000
    uniform = SecretNoise(bytes(32)).uniform(4 * count)
    expected = stats.norm.ppf(uniform).reshape(4, count).sum(0) / 2
    np.testing.assert_allclose(SecretNoise(bytes(32)).normal(count), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize(("word", "sign"), [(0, -1), (2**64 - 1, 1)])
def test_the_most_extreme_noise_is_finite_and_sixteen_deviations_out(word, sign, monkeypatch):
    monkeypatch.setattr(Keystream, "fill", lambda self, words: np.full_like(words, word))
    [value] = SecretNoise(bytes(32)).normal(1)
    assert value == pytest.approx(sign * 2 * stats.norm.isf(2.0**-53), rel=1e-12)
    assert abs(value) > 16


def test_long_noise_has_normal_tails_and_repeats_no_part():
    values = SecretNoise(bytes(32)).normal(500_003)
    assert stats.kstest(values, "norm").pvalue > 0.01
    assert len(np.unique(values)) == len(values)
    for limit in (2, 3, 4):
        beyond = int((abs(values) > limit).sum())
        assert stats.binomtest(beyond, len(values), 2 * stats.norm.sf(limit)).pvalue > 0.01


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    """The runtime of a tabular model's site, and the state that it starts from."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("site"))
        model = {"name": "tabular", "hidden": [5, 4], "dropout": 0.0}
        sites, passed = recorded(private(NOISY, sites=1, rounds=1, model=model))
    join = last(passed, messages.Join)
    runtime = sites["a"]._participant.client(join).trainer.runtime
    return runtime, ModelState(join.parameters, join.buffers, join.frozen)


ODD = st.sampled_from([0.0, 1.0, -3.0, 1e-30, 1e18, 3e38, math.inf, math.nan])
WEIGHTS = {"sick": 0.7, "grade": 1e-12, "days": -2.0}
EVERY_PATH = PATHS | {"dense": GradientPath(DensePerRow, row_numbers=1000)}


def per_row(path, joined, x, y):
    runtime, initial = joined
    rows = EVERY_PATH[path].per_row(runtime, Labelled(x, y, [*WEIGHTS]), initial)
    rows.load(initial.parameters, training=True)
    return rows


def some_rows(joined, count=6):
    draws = torch.Generator().manual_seed(0)
    x = torch.randn(count, *joined[0].task.input_shape, generator=draws)
    y = torch.randint(2, (count, 3), generator=draws).float()
    y[1, 0] = y[2, 2] = math.nan
    return x, y


@pytest.mark.parametrize("sizes", [[1] * 6, [2, 1, 3]])
@pytest.mark.parametrize("path", EVERY_PATH)
def test_a_clipped_sum_is_that_of_a_plain_loop_over_units(joined, path, sizes):
    rows = per_row(path, joined, *(data := some_rows(joined)))
    model, factors = joined[0].replica.module, [1, 1, 1, 1, 0.5, 0.5, 1e12, 1e12, 2, 3]

    def gradient(x, y):
        out = model(x[None])
        losses = [
            nn.functional.binary_cross_entropy_with_logits(out["sick"][0, 0], y[0].nan_to_num()),
            nn.functional.cross_entropy(out["grade"], y[1:2].long()),
            (out["days"][0, 0] - y[2].nan_to_num()) ** 2,
        ]
        total = sum(w * f * ~t.isnan() for w, f, t in zip(WEIGHTS.values(), losses, y, strict=True))
        parts = torch.autograd.grad(total, list(model.parameters()))
        return torch.cat([f * part.flatten() for f, part in zip(factors, parts, strict=True)])

    units = [unit.mean(0) for unit in torch.stack(list(map(gradient, *data))).split(sizes)]
    bound = float(torch.stack(units).norm(dim=1).median())
    expected = sum(unit * min(1, bound / float(unit.norm())) for unit in units)
    found = rows.clipped_sum(Units(np.arange(6), np.array(sizes)), WEIGHTS, factors, bound)
    torch.testing.assert_close(found.float(), expected, atol=1e-5 * bound, rtol=1e-4)


@pytest.mark.parametrize("path", EVERY_PATH)
@settings(max_examples=10)
@given(first=ODD, rest=ODD, label=ODD, last_size=st.sampled_from([1, 2]))
def test_any_unit_moves_a_clipped_sum_by_at_most_the_bound(
    joined, path, first, rest, label, last_size
):
    x, y = some_rows(joined)
    x[5], x[5, 0], y[5, 2] = rest, first, label
    rows = per_row(path, joined, x, y)
    others = [1] * (6 - last_size)
    without, with_it = (
        rows.clipped_sum(Units(np.arange(sum(sizes)), np.array(sizes)), WEIGHTS, [1.0] * 10, 0.1)
        for sizes in (others, [*others, last_size])
    )
    assert (with_it - without).norm() <= 0.1 and without.norm() > 0.05


@pytest.mark.parametrize("strategy", [{"heads": "own", "rule": "linear"}, {"name": "fedavg"}])
def test_with_no_noise_to_speak_of_and_every_row_drawn_it_is_the_plain_round(strategy, monkeypatch):
    monkeypatch.setattr(SecretNoise, "release", lambda self, total, deviation: total.double())
    files = {"a": patients(40), "b": patients(20, 1)}
    data = {"test_fraction": 0.0, "min_count": 1}
    privacy = {"epsilon": 3.0, "rate": 1.0, "clip": 1e3, "rows": {"a": 40, "b": 20}}
    local = {"steps": 3, "batch_size": 99, "weight_decay": 0.01}
    noisy_run = private(privacy, files=files, data=data, strategy=strategy, local=local)
    mixes = {"weights_first": True} if "heads" in strategy else {}
    plain = fedpareto.Experiment(
        **noisy_run.model_dump(exclude_unset=True, exclude={"privacy", "strategy"}),
        strategy=strategy | mixes | {"average": "rows"},
    )
    torch.testing.assert_close(
        flat(train(noisy_run).model), flat(train(plain).model), atol=1e-5, rtol=0
    )


LEAVES = {
    "Description": {"name"},
    "Joined": {"name", "rows", "labelled", "reach"},
    "NoisyUpdate": {"updates"},
    "NoisyScores": {"sums"},
    "Ready": {"card"},
    "Masked": {"words"},
    "Finished": set(),
}


@pytest.mark.parametrize(
    ("privacy", "kinds"),
    [
        (NOISY, "Description Joined NoisyUpdate NoisyScores Finished"),
        (NOISY | MASKED, "Description Joined Ready Masked Finished"),
        (MASKED, "Description Joined Ready Masked Finished"),
    ],
)
@pytest.mark.parametrize("personal", [{"lambda": "auto"}, {"kind": "offsets"}])
def test_every_kind_of_message_that_leaves_a_private_site(privacy, kinds, personal):
    """A new kind of reply, or a new field in one, must be judged and then listed here."""
    files = {name: patients(60, at) for at, name in enumerate("abc")}
    files["a"][1][2] = "an undeclared ward"
    model = {"name": "tabular", "hidden": [4]}
    baselines = ["constant", "alone"]
    sites, passed = recorded(
        private(privacy, files=files, personal=personal, model=model, baselines=baselines)
    )
    assert {type(reply).__name__ for _, _, reply in passed} == set(kinds.split())
    for _, _, reply in passed:
        filled = {key for key, value in vars(reply).items() if torch.is_tensor(value) or value}
        if isinstance(reply, messages.Description) and "epsilon" not in privacy:
            assert not any(
                summary.model_dump(exclude_defaults=True) for summary in reply.columns.values()
            )
            filled.remove("columns")
        assert filled == LEAVES[type(reply).__name__]
    assert set(messages.Card.model_fields) == {
        "name",
        "key",
        "answer",
        "blocks",
        "certificate",
        "signature",
    }
    never = {"Counts", "Update", "Combination", "Losses", "Residuals", "Evaluation"}
    never |= {"StatisticSum"}  # no built-in job has a statistic; see test_statistics.py
    never |= {"FoldUpdates", "UnseenSums", "Spreads", "SubgroupScores"}
    never |= {"FrontScores", "NoisyFrontScores"}  # only a front has these; see test_front.py
    assert {kind.__name__ for kind in messages.Reply.__subclasses__()} == never | set(LEAVES)
    assert not {"baselines", "gains", "lambdas"} & set(summary_of("run"))
    own = json.loads((sites["a"].write_scores().path / "scores.json").read_text())["scores"]
    assert set(own) == {"global", "personal", "constant", "alone"}


def test_the_opening_is_the_same_whatever_the_rows():
    def opening(rows, folder):
        experiment = private(NOISY, files={"a": rows}, rounds=1)
        _, passed = recorded(experiment, sites_of(experiment, state=folder), out=f"{folder}-run")
        return [reply for _, asked, reply in passed if isinstance(asked, messages.Opening)]

    unlabelled = [row[:3] for row in patients(5, 1)]
    assert opening(patients(90), "one") == opening(unlabelled, "other")
    assert history_of("other-run")[0]["clients"] == 1 and "losses" not in history_of("one-run")[0]


def test_a_private_site_refuses_what_its_settings_do_not_imply_without_any_agreement():
    experiment = private(NOISY, sites=1, rounds=3, baselines=["constant"])
    grid = SiteGrid(sites := sites_of(experiment))
    deploy(experiment, grid, callbacks=[fedpareto.server.callbacks.OnRound(lambda line: True)])
    passed = [(name, request, None) for name, request in grid.requests]
    train_request, join = last(passed, messages.Train), last(passed, messages.Join)
    about = {key: getattr(train_request, key) for key in messages.AboutModel.model_fields}
    opening = {key: getattr(join, key) for key in messages.Opening.model_fields}
    changes = [{"steps": 3}, {"round": 4}, {"returns": "gradients"}, {"returns": "sketches"}]
    for request in (
        *(train_request.model_copy(update={"round": 2} | change) for change in changes),
        messages.Probe(**about),
        messages.SumResiduals(**about),
        messages.Evaluate(**about),
        messages.Count(**opening, agreed=join.task),
        messages.Tally(**opening),
    ):
        assert "implies no" in ask(sites[0], request)
    for work in ({"steps": 0}, {"returns": "sketches"}, {"returns": "gradients"}):
        lying = join.model_copy(update={"work": join.work.model_copy(update=work)})
        assert "does not cover" in ask(sites[0], lying)
    longer = join.model_copy(update={"settings": join.settings | {"rounds": 30}})
    assert "other settings than it began with" in ask(sites[0], longer)


def test_noise_comes_from_the_system_unless_a_simulation_asks_for_the_seed():
    experiment = private(NOISY, sites=1)
    for out in ("one", "other"):
        recorded(experiment, sites_of(experiment, state=f"{out}-state"), out=out)
    assert not saved_model("one").equal(saved_model("other"))
    assert not summary_of("one")["privacy"]["simulated"]
    assert Path("one-state/a/privacy/secret.json").stat().st_mode & 0o077 == 0
    assert not flat(train(experiment).model).equal(flat(train(experiment).model))
    experiment = changed(experiment, privacy={"noise_from_seed": True})
    with pytest.raises(UserError, match="noise_from_seed"):
        fedpareto.run(experiment, backend="grpc")
    job = ClientJob.of(experiment)
    offer = messages.Describe(run="r", settings=job.encode(), work=job.work)
    assert "noise_from_seed" in ask(sites_of(experiment)[0], offer)
    fedpareto.run(experiment, "run", quiet=True, on_round=lambda line: True)
    assert flat(train(experiment, "run", resume=True).model).equal(flat(train(experiment).model))
    with pytest.raises(UserError, match=r"fixed for its 2 rounds.*start_from"):
        train(changed(experiment, rounds=3), "run", resume=True)


def test_the_personal_model_trains_without_noise():
    def personal(epsilon):
        settings = {"strategy": {"name": "ditto"}, "personal": {"lambda": 0.0}}
        return flat(train(private(NOISY | {"epsilon": epsilon}, **settings)).personal_model("a"))

    assert personal(3.0).equal(personal(1.0))


@pytest.mark.parametrize("masked", [{}, MASKED])
def test_released_scores_are_near_the_sites_own(masked):
    files = {name: patients(900, at) for at, name in enumerate("abc")}
    privacy = {"epsilon": 30.0, "rows": 900, "rate": 0.25, "noise_from_seed": True} | masked
    settings = {"rounds": 3, "local": {"steps": 5, "lr": 0.5}, "strategy": {"rule": "chebyshev"}}
    summary = train(private(privacy, files=files, **settings), "run").summary
    own = [json.loads(Path("run/clients", n, "scores.json").read_text())["scores"] for n in "abc"]
    for name, metric, near in [
        *(("sick", metric, 0.03) for metric in ("auc", "accuracy", "brier", "loss")),
        *(("grade", metric, 0.03) for metric in ("accuracy", "loss")),
        *(("days", metric, 1.5) for metric in ("rmse", "mae")),
    ]:
        exact = np.mean([scores["global"][name]["test"][metric] for scores in own])
        assert figure(summary, name, metric, of="pooled") == pytest.approx(exact, abs=near)


def test_a_patient_with_many_rows_is_one_unit(monkeypatch):
    rows = patients(40)
    rows = [[*row, "who" if not at else f"p{min(at, 10)}"] for at, row in enumerate(rows)]
    totals = []
    monkeypatch.setattr(
        SecretNoise,
        "release",
        lambda self, total, deviation: totals.append(total.double()) or totals[-1].clone(),
    )
    privacy = {"epsilon": 3.0, "rate": 1.0, "rows": 10, "clip": 1e-3}
    data = {"group": "who", "test_fraction": 0.0}
    train(private(privacy, files={"a": rows}, data=data, rounds=1))
    assert 2e-3 < totals[0].norm() <= 10e-3 and 1e-3 < totals[1].norm() <= 10e-3 / 3**0.5


def own_model(model, loss=lambda output, batch: (output - batch[1]).square().mean(), **more):
    data = {"a": [TensorDataset(torch.randn(30, 3), torch.randn(30, 1)) for _ in range(2)]}
    return fedpareto.Experiment(
        model=model, data=data, objectives={"y": loss}, privacy=NOISY, rounds=1, **more
    )


def test_own_models_train_unless_they_mix_rows():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(torch.stack([row if row.sum() > 0 else -row for row in x]))

    for layer in (nn.Sequential(nn.LayerNorm(3), nn.Dropout(), nn.Linear(3, 1)), Branching(3, 1)):
        run = train(own_model(layer))
        assert not flat(run.model).equal(flat(layer)) and run.summary["privacy"]["steps"] == 11
    with pytest.raises(UserError, match="BatchNorm, which mixes rows"):
        train(own_model(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))))
    with pytest.raises(UserError, match="couples rows"):
        train(
            own_model(nn.Linear(3, 1), lambda output, batch: (output - output.mean()).abs().mean())
        )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"strategy": {"name": "mgda"}}, "line search"),
        ({"strategy": {"name": "term"}}, "reads losses"),
        ({"strategy": {"name": "ditto", "aggregator": "k-loss"}}, "reads losses"),
        ({"strategy": {"true_stationarity": True}}, "true_stationarity needs exact"),
        ({"stop_below": 0.1}, "stop_below goes by"),
        ({"data": {"split": "random"}}, 'split = "stable"'),
        ({"data": {"ranges": {}}}, r"\[data.ranges\]"),
        ({"privacy": {"epsilon": 1.0}}, r"needs privacy\.rows"),
        ({"privacy": NOISY | {"rows": {"a": 5}}}, "no size for b, c"),
        ({"privacy": {"clip": 1.0}}, "protects nothing"),
        ({"rounds": 10**6}, "the limit is"),
    ],
)
def test_what_the_guarantee_does_not_cover_is_refused(settings, cause):
    with pytest.raises(UserError, match=cause):
        private(**{"privacy": NOISY} | settings)
