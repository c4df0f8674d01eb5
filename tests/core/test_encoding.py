"""The server's decoder, from the bytes on the wire to a checked reply."""

import contextlib
import io
import json

import pytest
import torch
from flwr.app import Array, Message
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpareto import Experiment
from fedpareto.core.protocol import encoding, flower, framing, messages
from fedpareto.federation.cohorts.base import Failure
from fedpareto.federation.evaluation import collect
from fedpareto.federation.federation import Federation
from fedpareto.federation.protected_rounds import rounds_of
from fedpareto.server.grpc.session import Call
from tests.memory_grid import MemoryGrid


@pytest.fixture(scope="module", params=["train", "evaluate"])
def genuine(request, tmp_path_factory):
    """A real exchange, its one request, the reply's kind and the reply."""
    experiment = Experiment(data={"clients": 1}, model={"hidden": [1]}, strategy={"name": "ditto"})
    grid = MemoryGrid(experiment, tmp_path_factory.mktemp("clients"))
    rounds, trains = rounds_of(Federation(experiment, grid, "run")), request.param == "train"
    state = (setup := rounds.federation.setup).first_state()
    work = rounds.algorithm.local_work(1, setup)
    exchange = (
        rounds.configure_train(state)._prepare(work) if trains else rounds.configure_evaluate(state)
    )
    [message] = exchange.messages()
    [reply] = grid.send_and_receive([message])
    return (
        exchange,
        message,
        messages.Update if trains else messages.Evaluation,
        flower.to_bytes(reply),
    )


def receive(genuine, payload):
    """Return the reply if it is accepted, having made sure that it can be used."""
    exchange, message, kind, _ = genuine
    [(node, outcome)] = exchange.replies(kind, [Call(message, payload=io.BytesIO(payload)).reply()])
    replies = {} if isinstance(outcome, Failure) else {node: outcome}
    for reply in replies.values():
        if kind is messages.Update:
            assert reply.updates.shape == (1, 171) and reply.updates.isfinite().all()
        else:
            json.dumps(collect(exchange.setup.task, [("a", reply)]).summary, allow_nan=False)
    return replies


def test_the_genuine_reply_is_accepted(genuine):
    assert receive(genuine, genuine[3])


@given(data=st.data())
def test_a_truncated_reply_is_dropped(genuine, data):
    payload = genuine[3]
    assert not receive(genuine, payload[: data.draw(st.integers(0, len(payload) - 1))])


@settings(max_examples=400)
@given(data=st.data())
def test_a_garbled_reply_is_dropped_or_sound(genuine, data):
    payload = bytearray(genuine[3])
    for _ in range(data.draw(st.integers(1, 4))):
        at = data.draw(st.integers(0, len(payload) - 1))
        payload[at : at + data.draw(st.integers(0, 2))] = data.draw(st.binary(max_size=2))
    receive(genuine, bytes(payload))


any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda own: st.lists(own, max_size=3) | st.dictionaries(st.text(max_size=5), own, max_size=3),
    max_leaves=4,
)


@settings(max_examples=300)
@given(data=st.data())
def test_a_reply_with_any_one_field_replaced_is_dropped_or_sound(genuine, data):
    message = flower.from_bytes(genuine[3])
    top = {"": json.loads(message.content["header"]["fields"])}
    parent, key = top, ""
    while isinstance(parent[key], dict) and parent[key] and data.draw(st.integers(0, 9)):
        parent, key = parent[key], data.draw(st.sampled_from(list(parent[key])))
    parent[key] = data.draw(any_json)
    message.content["header"]["fields"] = json.dumps(top[""])
    receive(genuine, flower.to_bytes(message))


@pytest.mark.parametrize(
    "array",
    [
        Array("float32", (1, 3), "fedpareto.raw", bytes(8)),
        Array("float32", (-1, -2), "fedpareto.raw", bytes(8)),
        Array("object", (1,), "fedpareto.raw", bytes(8)),
        Array(torch.zeros(2)),
    ],
)
def test_a_vector_must_be_what_it_declares(array):
    content = encoding.encode(messages.Combination(update=torch.zeros(2)))
    content["vectors"]["update"] = array
    with pytest.raises(encoding.BadMessage, match="vector"):
        encoding.decode(content, messages.Combination)


def test_another_protocol_is_named():
    content = encoding.encode(messages.Finished())
    content["header"]["protocol"] = 1
    with pytest.raises(encoding.BadMessage, match="Upgrade fedpareto at the site"):
        encoding.decode(content, messages.Finished)


@given(st.lists(st.binary(max_size=40), max_size=3))
def test_frames_carry_messages_whole(payloads):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(framing, "CHUNK_BYTES", 7)
        stream = iter([frame for payload in payloads for frame in framing.frames(payload)])
    assert [b"".join(framing.chunks(stream, 40)) for _ in payloads] == payloads


@given(st.lists(st.binary(max_size=9) | st.integers(0, 30).map(lambda n: n.to_bytes(8))))
def test_stray_frames_never_yield_more_than_the_limit(frames):
    taken = 0
    with contextlib.suppress(ValueError, EOFError):
        for chunk in framing.chunks(iter(frames), 20):
            taken += len(chunk)
    assert taken <= 20


def test_pushed_messages_can_be_pulled_by_id(genuine):
    exchange, message, *_ = genuine
    copy = Message(message.content, message.metadata.dst_node_id, "train")
    [key] = exchange.grid.push_messages([copy])
    [reply] = exchange.grid.pull_messages([key])
    assert reply.metadata.reply_to_message_id == key and exchange.grid.pull_messages([key]) == []
