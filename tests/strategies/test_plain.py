"""The strategies with a ClientApp that knows nothing of fedpareto."""

import math

import numpy as np
import pytest
import torch
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Error,
    Message,
    MetricRecord,
    RecordDict,
)
from flwr.serverapp.strategy import (
    DifferentialPrivacyServerSideAdaptiveClipping,
    DifferentialPrivacyServerSideFixedClipping,
    FedAvg,
)
from hypothesis import given
from hypothesis import strategies as st

from fedpareto import Experiment
from fedpareto.core.errors import UserError
from fedpareto.strategies import FMGDA, FSMGDA, Ditto
from tests.plain import PlainGrid

AB = ["a", "b"]
PAPERS = {"normalize": False}


def record(**arrays):
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})


def answer(message, arrays=None, examples=1, **metrics):
    content = RecordDict({"metrics": MetricRecord({"num-examples": examples, **metrics})})
    if arrays is not None:
        content["arrays"] = arrays
    return Message(content, reply_to=message)


def node(examples=1, metrics=(), **deltas):
    """A node whose training takes a fixed Δ off the array w. Ditto's is under `model`."""

    def handle(message):
        key = message.content["config"].get("objective", "model")
        if key not in deltas:
            return answer(message, examples=0)
        trained = record(w=message.content["arrays"]["w"].numpy() - deltas[key])
        return answer(message, trained, examples, **dict(metrics).get(key, {}))

    return handle


def play(strategy, *nodes, rounds=1, start=None, **keywords):
    start = record(w=[0.0, 0.0]) if start is None else start
    return strategy.start(PlainGrid(nodes, evaluates=False), start, rounds, **keywords)


def w(result):
    return pytest.approx(result.arrays["w"].numpy().tolist(), abs=1e-9)


# Δ_a = (2, 0) and Δ_b = (0, 1) whatever the nodes' sizes, so λ = (1/5, 4/5).
TWO = [
    node(10, {"a": {"loss": 1.0}, "b": {"loss": 4.0}}, a=[3, 0], b=[0, 1]),
    node(30, {"a": {"loss": 3.0}}, a=[1, 0]),
]


@pytest.mark.parametrize("kind", [FMGDA, FSMGDA])
@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        (PAPERS, [-0.4, -0.8]),
        ({"lr": 0.5, **PAPERS}, [-0.2, -0.4]),
        ({}, [-0.75, -0.75]),  # both are scaled to the median length, 1.5
        ({"normalize": "convex"}, [-2 / 3, -2 / 3]),
        ({"average": "rows", **PAPERS}, [-1.5 * 4 / 13, -9 / 13]),  # Δ_a = (1.5, 0)
        ({"rule": "linear", "preference": {"a": 3, "b": 1}}, [-1.5, -0.25]),
        ({"rule": "global-criterion"}, [-2 / 3, -2 / 3]),  # λ follows the losses, 2 and 4
        ({"rule": lambda gram, losses, state: (gram.diagonal() / 10, state)}, [-0.8, -0.1]),
    ],
)
def test_one_round_by_hand(kind, keywords, expected):
    assert w(play(kind(objectives=AB, **keywords), *TWO)) == expected


def test_a_rounds_metrics():
    metrics = play(FSMGDA(objectives=AB, **PAPERS), *TWO).train_metrics_clientapp[1]
    ours = {"weights/a": 0.2, "weights/b": 0.8, "stationarity": 0.8, "step_size": 1}
    assert dict(metrics) == pytest.approx({"loss": 2.8, "loss/a": 2.5, "loss/b": 4, **ours})


@pytest.mark.parametrize(
    "keywords",
    [
        {"rule": "chebyshev"},
        {"rule": "wc-mgda"},
        {"rule": "epsilon-constraint", "limits": {"b": 1.0}},
        {"rule": "lexicographic", "order": AB},
        {"rule": "utility", "utility": lambda f: f["a"] * f["b"]},
    ],
)
def test_every_rule_steps_along_its_weights(keywords):
    result = play(FSMGDA(objectives=AB, **keywords), *TWO, rounds=2)
    a, b = (sum(m[f"weights/{s}"] for m in result.train_metrics_clientapp.values()) for s in AB)
    assert a + b > 0 and w(result) == [-2 * a, -b]


def test_each_node_gets_a_message_for_each_objective():
    grid, config = PlainGrid(TWO), ConfigRecord({"epochs": 2})
    FSMGDA(objectives=AB, fraction_evaluate=0).start(grid, record(w=[0.0, 0]), 1, 30, config)
    assert sorted((m.metadata.dst_node_id, *m.content["config"].items()) for m in grid.sent) == [
        (at, ("epochs", 2), ("server-round", 1), ("objective", s)) for at in (2, 3) for s in AB
    ]
    assert {(*m.content, m.metadata.ttl) for m in grid.sent} == {("arrays", "config", 30)}


@pytest.mark.parametrize(
    ("keywords", "config", "expected"),
    [({}, {}, 1), ({"lam": 0}, {}, 0), ({}, {"lambda": 3}, 3), ({"lam": 0.1}, {"lambda": 3}, 0.1)],
)
def test_ditto_sends_its_lambda(keywords, config, expected):
    grid = PlainGrid([node(model=[1, 1])] * 2, evaluates=False)
    Ditto(**keywords).start(grid, record(w=[0.0, 0]), 1, train_config=ConfigRecord(config))
    configs = [dict(m.content["config"]) for m in grid.sent if m.metadata.message_type == "train"]
    assert configs == [{"server-round": 1, "lambda": expected}] * 2


@given(st.lists(st.tuples(st.integers(1, 999), st.floats(-9, 9)), min_size=2, max_size=5))
def test_dittos_global_model_and_metrics_are_those_of_flowers_fedavg(sites):
    nodes = [node(n, {"model": {"loss": d, "list": [d, 1.0]}}, model=[d, 1]) for n, d in sites]
    ours, flowers = play(Ditto(), *nodes), play(FedAvg(), *nodes)
    assert w(ours) == flowers.arrays["w"].numpy().tolist()
    for key, value in flowers.train_metrics_clientapp[1].items():
        assert ours.train_metrics_clientapp[1][key] == pytest.approx(value, abs=1e-9)


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"lr": 0.5}, -4),
        ({"average": "clients"}, -6),
        ({"aggregator": "median"}, -4),
        ({"optimizer": "momentum"}, -4 - 7.6),
    ],
)
def test_dittos_options_over_two_rounds_and_in_a_second_run(keywords, expected):
    strategy = Ditto(**keywords)
    nodes = [node(1, model=[1, 0]), node(1, model=[2, 0]), node(2.5, model=[6, 0])]
    assert [w(play(strategy, *nodes, rounds=2)) for _ in "12"] == [[expected, 0]] * 2


def test_buffers_are_averaged_and_every_array_keeps_its_type_and_place():
    start = {
        "half": np.float16([0]),
        "bn.running_var": np.float32([1]),
        "bn.num_batches_tracked": np.int64(5),
        "double": np.float64([1]),
        "ema": np.float32([0]),
        "seed": np.int64([2**60 + 1]),
        "flags": np.array([True, False]),
        "mask": np.float32([0, -math.inf]),
        "empty": np.float32([]),
    }
    moves = {
        "a": {"half": -2, "bn.running_var": -0.5, "bn.num_batches_tracked": 3, "ema": 8},
        "b": {"double": -1, "bn.running_var": 99.5, "bn.num_batches_tracked": 5},
    }

    def handle(message):
        moved = {k: start[k] + d for k, d in moves[message.content["config"]["objective"]].items()}
        return answer(message, record(**dict(reversed((start | moved).items()))))

    strategy = FSMGDA(objectives=AB, lr=2.5, buffers=["ema"], **PAPERS)
    arrays = play(strategy, handle, handle, start=record(**start)).arrays
    assert [(k, a.dtype) for k, a in arrays.items()] == [(k, a.dtype) for k, a in start.items()]
    assert [array.numpy().tolist() for array in arrays.values()] == [
        *([-1], [50.5], 9, [pytest.approx(-1)], [4]),
        *([2**60 + 1], [True, False], [0, -math.inf], []),
    ]


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("names_back", [False, True])
def test_arrays_from_a_list_are_matched_by_their_place(named, names_back):
    def pack(arrays, with_names):
        names = {f"layer{at}": array for at, array in enumerate(arrays)}
        return record(**names) if with_names else ArrayRecord(arrays)

    def handle(message):
        sent = message.content["arrays"].to_numpy_ndarrays()
        return answer(message, pack([2 * array for array in sent], names_back))

    start = pack([np.full(1, float(at)) for at in range(12)], named)
    arrays = play(Ditto(), handle, handle, start=start).arrays
    assert list(arrays) == list(start)
    assert np.concatenate(arrays.to_numpy_ndarrays()).tolist() == list(range(0, 24, 2))


def dead(message):
    reply = Message(Error(3, "it is gone"), reply_to=message)
    reply.metadata.__dict__.update(_src_node_id=1, _group_id="")
    return reply


FAR = record(w=[50.0, 50])
FAULTS = {
    "did not answer": lambda m: None,
    "out of memory": lambda m: Message(Error(0, "out of\nmemory"), reply_to=m),
    "it is gone": dead,
    "are not finite": lambda m: answer(m, record(w=[math.nan, 0])),
    "arrays are not finite": lambda m: answer(m, record(w=[math.inf, 0])),
    "in shape (2,)": lambda m: answer(m, record(w=[[1.0, 1]])),
    "no array w": lambda m: answer(m, record(v=[1.0, 1])),
    "of real numbers": lambda m: answer(m, record(w=["1", "2"])),
    "v, which was not sent": lambda m: answer(m, record(w=[1.0, 1], v=[1.0])),
    "cannot be read": lambda m: answer(
        m, ArrayRecord({"w": Array("float64", (2,), "numpy.ndarray", b"")})
    ),
    "no ArrayRecord": answer,
    "need num-examples": lambda m: Message(RecordDict({"arrays": FAR}), reply_to=m),
    "at least 0": lambda m: answer(m, FAR, -1),
    "as a number": lambda m: answer(m, FAR, [1, 2]),
    "a number that is": lambda m: answer(m, FAR, math.nan),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_bad_reply_is_left_out_with_its_reason(reason, caplog):
    assert w(play(FSMGDA(objectives=AB, **PAPERS), *TWO, FAULTS[reason])) == [-0.4, -0.8]
    assert w(play(Ditto(), node(model=[1, 2]), FAULTS[reason])) == [-1, -2]
    for who in ("node 4 for a", "node 4 for b", "node 3"):
        assert any(f"leaves out {who}:" in text and reason in text for text in caplog.messages)


def test_replies_are_matched_without_message_ids_and_count_once_and_only_in_their_round():
    strategy, grid, start = FSMGDA(objectives=AB, **PAPERS), PlainGrid(TWO), record(w=[0.0, 0])
    stale = [answer(m, FAR) for m in strategy.configure_train(1, start, ConfigRecord(), grid)]
    asked = strategy.configure_train(2, start, ConfigRecord(), grid)
    replies = [TWO[m.metadata.dst_node_id - 2](m) for m in asked]
    arrays, _ = strategy.aggregate_train(2, iter([*replies, *replies[:2], *stale]))
    assert arrays["w"].numpy().tolist() == pytest.approx([-0.4, -0.8])


def test_an_objective_that_nobody_holds_sits_out(caplog):
    assert w(play(FSMGDA(objectives=["c", *AB], **PAPERS), *TWO)) == [-0.4, -0.8]
    assert "No node trained objective c in round 1." in caplog.messages


@pytest.mark.parametrize(
    ("handle", "reason"), [(node(), "no node sent"), (node(model=[4e4, 0]), "w would no longer")]
)
def test_a_round_without_a_usable_model_does_not_count(handle, reason, caplog):
    result = play(Ditto(lr=2), handle, handle, start=record(w=np.float16([0, 0])))
    assert not result.arrays and not result.train_metrics_clientapp and reason in caplog.text


def test_a_rule_that_reads_losses_needs_them():
    silent = node(a=[9, 9], b=[9, 9])
    strategy = FSMGDA(objectives=AB, rule="global-criterion")
    assert w(play(strategy, *TWO, silent)) == [-2 / 3, -2 / 3]
    with pytest.raises(UserError, match=r"rule global-criterion, .* loss or train_loss"):
        play(strategy, silent, silent)


def test_lopsided_weights_are_pointed_out(caplog):
    play(FSMGDA(objectives=AB, **PAPERS), node(a=[9, 0]), node(b=[0, 0.1]), rounds=20)
    assert "a (0.0%) is starved" in caplog.text and "strategy.normalize" in caplog.text


def test_evaluation_averages_each_metric_over_the_nodes_that_report_it():
    nodes = [
        lambda m: answer(m, examples=1, a=1.0, b=5.0),
        lambda m: answer(m, examples=3, a=3.0),
        lambda m: answer(m, examples=4, b=math.nan),
        lambda m: answer(m, examples=0, a=99.0),
        dead,
        FAULTS["need num-examples"],
    ]
    strategy = FSMGDA(objectives=AB, fraction_train=0)
    result = strategy.start(PlainGrid(nodes), record(w=[0.0]), 1)
    assert dict(result.evaluate_metrics_clientapp[1]) == {"a": 2.5, "b": 5}


def test_flowers_keywords_choose_the_nodes_the_keys_and_the_metrics():
    def handle(message):
        assert message.content["setup"]["server-round"] == 1
        trained = record(w=message.content["model"]["w"].numpy() + 1)
        content = {"model": trained, "other": FAR, "figures": MetricRecord({"rows": 7})}
        return Message(RecordDict(content), reply_to=message)

    def count(contents, key):
        return MetricRecord({"rows": sum(content["figures"][key] for content in contents)})

    strategy = FSMGDA(
        objectives=AB,
        fraction_train=0.5,
        fraction_evaluate=0.1,
        min_evaluate_nodes=4,
        weighted_by_key="rows",
        arrayrecord_key="model",
        configrecord_key="setup",
        train_metrics_aggr_fn=count,
        evaluate_metrics_aggr_fn=count,
    )
    result = strategy.start(
        PlainGrid([handle] * 6),
        record(w=[0.0]),
        1,
        evaluate_fn=lambda _, arrays: MetricRecord({"w": arrays["w"].numpy().item()}),
    )
    assert result.train_metrics_clientapp[1]["rows"] == 3 * 2 * 7
    assert result.evaluate_metrics_clientapp[1]["rows"] == 4 * 7
    assert result.evaluate_metrics_serverapp[1]["w"] == pytest.approx(1)


def test_a_subclass_may_change_the_arrays_and_the_config():
    class Doubling(FSMGDA):
        def __init__(self):
            super().__init__(objectives=AB, **PAPERS)

        def configure_train(self, server_round, arrays, config, grid):
            config["lr"] = 1 / server_round
            return super().configure_train(server_round, arrays, config, grid)

        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            return record(w=2 * arrays["w"].numpy()), metrics

    grid = PlainGrid(TWO, evaluates=False)
    assert w(Doubling().start(grid, record(w=[0.0, 0]), 2)) == [-2.4, -4.8]
    assert {m.content["config"].get("lr") for m in grid.sent} == {1, 0.5, None}


def test_flowers_server_side_clipping_wraps_ditto():
    nodes = node(1, model=[3, 4]), node(3, model=[0, 0.4])  # the first is cut to (0.6, 0.8)
    fixed = DifferentialPrivacyServerSideFixedClipping(Ditto(), 0, 1.0, 2)
    assert w(play(fixed, *nodes, rounds=2)) == [-0.3, -1.0]
    adaptive = DifferentialPrivacyServerSideAdaptiveClipping(Ditto(), 0, 2, 1.0)
    assert w(play(adaptive, *nodes)) == [-0.15, -0.5]


def test_a_batchnorm_model_loads_again_after_clipping_and_noise():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))

    def handle(message):
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        model(torch.eye(2))
        return answer(message, ArrayRecord(model.state_dict()))

    strategy = DifferentialPrivacyServerSideFixedClipping(Ditto(), 1e-3, 5.0, 2)
    start = ArrayRecord(model.state_dict())
    state = play(strategy, handle, handle, rounds=3, start=start).arrays.to_torch_state_dict()
    model.load_state_dict(state)
    assert state["1.num_batches_tracked"].equal(torch.tensor(3))


def test_a_wrapped_rule_that_goes_by_the_rounds_must_be_told_them():
    def wrapped(**keywords):
        strategy = FSMGDA(objectives=AB, rule="lexicographic", order=AB, **keywords)
        return DifferentialPrivacyServerSideFixedClipping(strategy, 0, 99.0, 4)

    with pytest.raises(UserError, match="rounds=num_rounds"):
        play(wrapped(), *TWO)
    bare = play(FSMGDA(objectives=AB, rule="lexicographic", order=AB), *TWO, rounds=2)
    assert w(play(wrapped(rounds=2), *TWO, rounds=2)) == bare.arrays["w"].numpy().tolist()


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (FSMGDA, "objectives must list names"),
        (lambda: FSMGDA(objectives="ab"), "objectives must list names"),
        (lambda: FSMGDA(objectives=["a", "a"]), "each once"),
        (lambda: FSMGDA(AB), "only keywords"),
        (lambda: FSMGDA(Experiment(), lr=1), "leave out lr"),
        (lambda: FSMGDA(objectives=AB, normalise=True), "Did you mean 'normalize'"),
        (lambda: FSMGDA(objectives=AB, sketch=64), "sketch needs clients that"),
        (lambda: FMGDA(objectives=AB, weights_first=True), "weights_first needs clients that"),
        (lambda: FSMGDA(objectives=AB, weigh_every=5), "weigh_every needs clients that"),
        (lambda: Ditto(privacy={"epsilon": 3}), "privacy needs clients that"),
        (lambda: FSMGDA(objectives=AB, lr=-1), "lr"),
        (lambda: FSMGDA(objectives=AB, rule="linear", preference={"c": 1}), "no objective"),
        (lambda: Ditto(rule="linear"), "Ditto takes no keyword rule"),
        (lambda: Ditto(lam=-1), "lambda"),
        (lambda: Ditto(lam="auto"), "must be a number"),
        (lambda: play(Ditto(), start=ArrayRecord()), "needs the model's weights"),
        (lambda: play(Ditto(), start=record(w=[math.nan])), "no NaN"),
        (lambda: play(Ditto(buffers=["v"])), "'v', which is no array"),
        (lambda: Ditto().aggregate_train(1, []), "configure_train before it"),
    ],
)
def test_a_mistake_is_named(mistake, text):
    with pytest.raises(UserError, match=text):
        mistake()
