import numpy as np
import pytest
import torch
from torchjd import aggregation

from fedpareto.core.errors import UserError
from tests.problems import bowls, position, train

CENTRES = [(4.0, -1.0, 1.0), (-6.0, -1.0, 2.0), (1.0, 3.0, -1.0)]
CLIENTS = {f"c{at}": (f"f{at}", [row]) for at, row in enumerate(CENTRES)}


def run_with(rule, out=None, resume=False, rounds=1, **strategy):
    experiment = bowls(
        CLIENTS, rounds=rounds, local={"steps": 1, "lr": 0.1}, strategy={"rule": rule, **strategy}
    )
    return train(experiment, out, resume)


def plain_loop(aggregator, rounds=1):
    x = torch.zeros(3).double()
    for _ in range(rounds):
        x = x - 0.1 * aggregator(x - torch.tensor(CENTRES).double())
    return pytest.approx(x.tolist(), abs=1e-6)


@pytest.mark.parametrize(
    ("rule", "options", "aggregator"),
    [
        ("upgrad", {}, aggregation.UPGrad()),
        ("cagrad", {}, aggregation.CAGrad(c=0.4)),
        ("cagrad", {"c": 0.9}, aggregation.CAGrad(c=0.9)),
        ("imtl-g", {}, aggregation.IMTLG()),
        ("aligned-mtl", {}, aggregation.AlignedMTL()),
        (aggregation.DualProjWeighting(), {}, aggregation.DualProj()),
        (aggregation.MGDA(), {}, aggregation.MGDA()),
        (aggregation.ConstantWeighting(torch.ones(3)), {}, aggregation.Sum()),
        ("torchjd.aggregation:FairGradWeighting", {"alpha": 3}, aggregation.FairGrad(3)),
    ],
)
def test_a_weighting_takes_torchjds_own_step(rule, options, aggregator):
    run = run_with(rule, options=options)
    assert position(run.model) == plain_loop(aggregator) and not run.summary["normalize"]


def test_pcgrads_draws_follow_from_the_seed_and_leave_the_callers_alone():
    before = torch.get_rng_state()
    first, second = (position(run_with("pcgrad", rounds=4).model) for _ in range(2))
    assert first == second and torch.get_rng_state().equal(before)


@pytest.mark.parametrize(
    "make",
    [
        lambda: aggregation.CRMOGMWeighting(aggregation.UPGradWeighting(), alpha=0.5),
        lambda: aggregation.PCDWeighting(),
    ],
)
def test_a_weighting_with_a_state_resumes_and_the_callers_object_stays_fresh(make):
    mine, theirs = make(), make()
    run_with(mine, "run", rounds=2)
    resumed = run_with(mine, "run", resume=True, rounds=5)
    assert position(resumed.model) == plain_loop(lambda rows: theirs(rows @ rows.T) @ rows, 5)
    assert not list(mine.buffers())


def test_a_state_whose_key_holds_a_type_and_a_device_resumes():
    run_with(aggregation.MoDoWeighting(), "run", rounds=2)
    resumed = run_with(aggregation.MoDoWeighting(), "run", resume=True, rounds=4)
    theirs = aggregation.MoDoWeighting()
    assert position(resumed.model) == plain_loop(lambda rows: theirs(rows @ rows.T) @ rows, 4)
    assert np.isfinite(position(resumed.model)).all()


@pytest.mark.parametrize("rule", [aggregation.ExcessMTLWeighting(), aggregation.GradDrop()])
def test_what_reads_whole_gradients_is_refused(rule):
    with pytest.raises(UserError, match=f"{type(rule).__name__}.*Gram"):
        run_with(rule)


def test_a_wrong_option_and_a_missing_library_are_named(monkeypatch):
    with pytest.raises(UserError, match=r"strategy\.options.*sea"):
        run_with("cagrad", options={"sea": 1})
    monkeypatch.setattr("fedpareto.strategies.rules.torchjd.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"\[torchjd\]"):
        run_with("upgrad")
