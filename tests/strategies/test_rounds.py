import itertools
from pathlib import Path

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.serverapp import Grid
from torch import nn
from torch.utils.data import TensorDataset

import fedpareto
from fedpareto import Experiment
from fedpareto.core.errors import Diverged, UserError
from fedpareto.core.layout import Layout
from fedpareto.core.settings.export import changed
from fedpareto.strategies import FMGDA, FSMGDA, Ditto
from fedpareto.strategies.base import algorithm_of
from tests.memory_grid import MemoryGrid
from tests.problems import bowls, figure, position, saved_model, summary_of, train

THREE = {"p": ("a", [[2, 0]]), "q": ("a", [[4, 0]]), "r": ("b", [[0, 4]])}
HALVES = {"steps": 2, "lr": 0.5}


@pytest.mark.parametrize("name", ["fmgda", "fsmgda"])
def test_a_round_worked_by_hand(name):
    run = train(bowls(THREE, local=HALVES, strategy={"name": name, "normalize": False}))
    assert run.summary["weights"] == pytest.approx({"a": 0.64, "b": 0.36})
    assert position(run.model) == pytest.approx([1.44, 1.08])
    assert run.history[0]["stationarity"] == pytest.approx((2.88**2 + 2.16**2) / 4)
    assert run.history[0]["losses"] == {"a": 5, "b": 8}


def test_averaging_by_rows():
    clients = {"p": ("a", [[0.0]] * 3), "q": ("a", [[4.0]])}
    run = train(bowls(clients, local={"steps": 1, "lr": 1}, strategy={"average": "rows"}))
    assert position(run.model) == [1]


def test_weight_decay_is_part_of_the_summed_gradients():
    # Gradients x − 3 + x/2 at x = 1 and 1.75 are −1.5 and −0.375.
    run = train(bowls({"p": ("a", [[3]])}, [1.0], local={**HALVES, "weight_decay": 0.5}))
    assert position(run.model) == pytest.approx([1 + 0.5 * 1.875])


def test_opposed_objectives_are_reported_as_pareto_stationary_and_stop_the_run():
    run = train(bowls({"p": ("a", [[1]]), "q": ("b", [[-1]])}, rounds=9, stop_below=1e-9))
    assert run.summary["pareto_stationary"] and run.summary["rounds"] == 1
    assert figure(run.summary, "a", "loss", split="train") == pytest.approx(0.5)


def test_an_objective_that_sits_out_is_reported_and_never_stops_the_run():
    clients = {"p": ("a", [[0]]), "q": ("b", [[0]])}
    run = train(bowls(clients, rounds=4, clients_per_round=1, stop_below=1.0))
    assert [len(line["idle"]) for line in run.history] == [1] * 4
    assert all(list(line["weights"].values()) == [1] for line in run.history)


def test_resuming_a_converged_run_trains_no_further():
    experiment = bowls({"p": ("a", [[1]])}, rounds=99, stop_below=1e-4)
    rounds = train(experiment, "run").summary["rounds"]
    assert train(experiment, "run", resume=True).summary["rounds"] == rounds < 99


def test_clients_that_were_never_drawn_are_announced():
    run = train(bowls(THREE, clients_per_round=2, personal={}))
    assert "took part in no round" in run.summary["warnings"][-1]


def test_the_true_measure_comes_from_full_gradients_at_the_new_model():
    run = train(
        bowls(THREE, local=HALVES, strategy={"true_stationarity": True, "normalize": False})
    )
    # It is the squared distance from (1.44, 1.08) to the line through (3, 0) and (0, 4).
    assert run.summary["true_stationarity"] == pytest.approx(((12 - 4 * 1.44 - 3 * 1.08) / 5) ** 2)


def test_own_heads_take_their_whole_update_at_the_local_rate():
    settings = {"rounds": 1, "data": {"clients": 2}, "local": {"steps": 1, "lr": 0.1}}
    start = train(**settings, strategy={"lr": 1e-30}).model.state_dict()
    own = train(**settings, strategy={"heads": "own", "lr": 3.0}).model.state_dict()
    aim = {"rule": "linear", "preference": {"left": 1, "right": 0}}
    alone = train(**settings, strategy=aim).model.state_dict()
    torch.testing.assert_close(own["heads.0.weight"], alone["heads.0.weight"])
    assert alone["heads.1.weight"].equal(start["heads.1.weight"])
    assert not own["heads.1.weight"].equal(start["heads.1.weight"])


def test_ditto_pulls_toward_the_model_as_it_was_received():
    # v starts at 0, and the global model is made 1 by hand.
    for steps, expected in ((1, 0.4), (2, 0.72)):
        experiment = bowls({"p": ("a", [[3]])}, local={"steps": steps, "lr": 0.1})
        strategy = Ditto(experiment)
        grid = MemoryGrid(strategy.experiment, Path(f"clients-{steps}"))
        strategy.configure_train(1, ArrayRecord(), None, grid)
        moved = ArrayRecord({"x": torch.ones(1, dtype=torch.float64)})
        list(grid.send_and_receive(strategy.configure_train(1, moved, None, grid)))
        assert grid._clients._states["p"].personal(1).parameters.item() == pytest.approx(expected)


def test_ditto_settles_between_the_clients_and_reports_both_models():
    clients = {"up": ("a", [[1]]), "down": ("a", [[-1]])}
    run = train(bowls(clients, [0.3], rounds=30, strategy={"name": "ditto"}))
    assert position(run.model) == pytest.approx([0], abs=1e-9)
    assert position(run.personal_model("up")) == pytest.approx([0.5])
    assert position(run.personal_model("down")) == pytest.approx([-0.5])
    assert figure(run.summary, "a", "loss", "global", "train") == pytest.approx(0.5)
    assert figure(run.summary, "a", "loss", "personal", "train") == pytest.approx(0.125)


def test_local_trains_alone_and_reports_under_personal():
    run = train(
        bowls({"up": ("a", [[1]]), "down": ("a", [[-1]])}, local=HALVES, strategy={"name": "local"})
    )
    assert position(run.personal_model("up")) == [0.75]
    assert run.summary["global"] == {} and list(run.summary["personal"]) == ["a"]


@pytest.mark.parametrize("name", ["fsmgda", "fedavg"])
def test_batchnorm_statistics_are_averaged_and_the_counter_stays_whole(name):
    model = nn.BatchNorm1d(1, momentum=1.0)
    data = {"p": TensorDataset(torch.zeros(4, 1)), "q": TensorDataset(torch.full((4, 1), 10.0))}
    objectives = {"a": lambda output, batch: output.square().mean()}
    settings = {"rounds": 1, "local": {"steps": 3}, "strategy": {"name": name}}
    trained = train(model=model, data=data, objectives=objectives, **settings).model
    assert trained.running_mean.item() == 5 and trained.num_batches_tracked.item() == 3

    layout = Layout.of(model)
    mean = torch.tensor([[0, 1, 3], [10, 1, 4], [5, 1, 4]], dtype=torch.float64).mean(0)
    counter = layout.buffers.unpack(mean)["num_batches_tracked"]
    assert counter.dtype == torch.int64 and counter.item() == 4  # 3⅔ is rounded, not cut


class Shuffling(Grid):
    """A foreign Grid, like Flower's: other node ids, no names, and replies in any order."""

    def __init__(self, inner, order):
        self.inner, self.ids = inner, dict(zip(order, inner.get_node_ids(), strict=True))

    def get_node_ids(self):
        return sorted(self.ids)

    def send_and_receive(self, messages, *, timeout=None):
        replies = []
        for message in sorted(messages, key=lambda own: own.metadata.dst_node_id):
            node = message.metadata.dst_node_id
            message.metadata.dst_node_id = self.ids[node]
            [reply] = self.inner.send_and_receive([message])
            message.metadata.dst_node_id = node
            replies.append(type(reply)(reply.content, reply_to=message))
        return replies

    set_run = run = create_message = push_messages = pull_messages = None


def test_the_order_of_arrival_and_the_node_ids_change_no_bit(tmp_path):
    # In float64 these sum to 0 or to 1, depending on the order.
    for big in (1e8, 1e17):
        clients = {"p": ("a", [[big]]), "q": ("a", [[1]]), "r": ("a", [[-big]])}
        experiment = bowls(clients, local={"steps": 1, "lr": 1})
        results = set()
        for order in itertools.permutations([71, 5, 300]):
            grid = Shuffling(MemoryGrid(experiment, tmp_path), order)
            results.add(FMGDA(experiment).start(grid, ArrayRecord(), 1).arrays["x"].numpy().item())
        assert results == {((big + 1) - big) / 3}


@pytest.mark.parametrize(
    ("kind", "strategy"), [(FSMGDA, {}), (FSMGDA, {"sketch": 64}), (FMGDA, {}), (Ditto, {})]
)
def test_flowers_own_start_gives_our_loops_model(kind, strategy, tmp_path):
    experiment = Experiment(
        rounds=3, data={"clients": 3}, local={"steps": 2}, strategy={"name": kind.name, **strategy}
    )
    ours = train(experiment)
    result = kind(experiment).start(MemoryGrid(experiment, tmp_path), ArrayRecord(), num_rounds=3)
    theirs = result.arrays.to_torch_state_dict()
    # Our loop trains by waves, which sum in another order than clients that answer messages.
    torch.testing.assert_close(theirs, ours.model.state_dict(), rtol=0, atol=1e-7)
    accuracy = result.evaluate_metrics_clientapp[3]["global/left/test/accuracy/mean"]
    assert accuracy == figure(ours.summary, "left")
    handed = fedpareto.load(tmp_path / "client-0").model.state_dict()
    torch.testing.assert_close(handed, theirs, rtol=0, atol=0)


def test_a_client_with_fewer_rows_than_a_batch_still_trains():
    run = train(bowls({"p": ("a", [[1], [3]])}, local={"steps": 1, "lr": 1, "batch_size": 64}))
    assert position(run.model) == [2]


@pytest.mark.parametrize("name", ["fsmgda", "ditto"])
@pytest.mark.parametrize("lr", [1e3, 1e30])
def test_far_too_high_a_rate_stops_names_the_cause_and_keeps_a_good_model(name, lr):
    with pytest.raises(Diverged, match="learning rate that is too high"):
        train(Experiment(data={"clients": 2}, local={"lr": lr}, strategy={"name": name}), "run")
    assert summary_of("run")["status"] == "diverged" and saved_model("run").abs().max() < 1


@pytest.mark.parametrize(
    ("assignment", "held"),
    [
        ("all", [2, 2, 2]),
        ("identity", [1, 1, 1]),
        (0.5, [1, 1, 1]),
        ({"client-0": ["left"], "client-1": ["left", "right"]}, [1, 2, 0]),
    ],
)
def test_any_matrix_a_uploads_one_update_for_each_objective_held(assignment, held):
    run = train(rounds=1, data={"clients": 3, "assignment": assignment})
    assert run.summary["upload_bytes"] == pytest.approx(sum(held) * 4 * 9684, rel=0.01)
    assert list(run.summary["weights"]) == ["left", "right"]


def test_an_objective_that_nobody_holds_is_refused_and_leaves_no_folder(tmp_path):
    with pytest.raises(UserError, match="Nobody holds the objective right"):
        train(Experiment(data={"clients": 1, "assignment": "identity"}), "run")
    assert not list(tmp_path.iterdir())


def test_schedules():
    base = Experiment(rounds=16, local={"lr": 1, "steps": 10}, strategy={"lr": 2})

    def at(round, **strategy):
        return algorithm_of(changed(base, strategy=strategy)).rates(round)

    assert at(4, schedule="inverse-sqrt") == (0.5, 1)
    assert at(9, schedule="cosine") == pytest.approx((0.5, 1))
    assert at(1, schedule="corollary", name="fmgda") == (0.25, 0.2)
    assert at(1, schedule="corollary") == (0.5, 0.05)
    assert at(4, schedule="inverse-sqrt", name="fedavg") == (0.5, 2)


@pytest.mark.parametrize("normalize", [False, True])
def test_one_objective_taking_the_weight_is_announced(normalize):
    clients = {"p": ("near", [[1, 0]]), "q": ("far", [[0, 100]])}
    run = train(bowls(clients, rounds=20, local={"lr": 1e-4}, strategy={"normalize": normalize}))
    told = [text for text in run.summary["warnings"] if "near has taken 100%" in text]
    assert len(told) == (not normalize) and all("strategy.normalize" in text for text in told)


def test_scores_that_overflow_at_most_clients_are_a_divergence_and_not_an_absence():
    """Two personal models are thrown far off by one step, in ways that cancel in the mean."""
    clients = {"p": ("a", [[1e40]]), "q": ("a", [[-1e40]]), "r": ("a", [[0.0]])}
    experiment = bowls(clients, local={"steps": 1, "lr": 1e20}, strategy={"name": "ditto"})
    with pytest.raises(Diverged, match="losses after round 1 are not finite"):
        train(experiment)
