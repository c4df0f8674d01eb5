"""The gRPC grid, against clients in threads of this process."""

import gc
import resource
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
import pytest
import torch
from flwr.app import Message, RecordDict
from hypothesis import given
from hypothesis import strategies as st

from fedpareto.client.connection import RunOver, take_part
from fedpareto.core import credentials
from fedpareto.core.credentials import Credentials
from fedpareto.core.errors import UserError
from fedpareto.core.protocol import encoding, flower, framing, messages
from fedpareto.core.protocol.version import PROTOCOL
from fedpareto.server.credentials.provision import provision
from fedpareto.server.grpc.grid import GrpcGrid
from fedpareto.server.grpc.session import Session
from tests.deployment import ANNOUNCING, Deployment
from tests.processes import PATIENCE, wait_until


class Member:
    """Stands in for a client's handler. It answers with nothing, once it is let go."""

    def __init__(self, name):
        self.name, self.finished, self.refusal = name, False, None
        self.asked, self.go = threading.Event(), threading.Event()

    def reply(self, message):
        self.asked.set()
        self.go.wait(PATIENCE)
        if isinstance(encoding.decode_request(message.content), messages.Finish):
            self.finished = True
        return Message(RecordDict(), reply_to=message)


@pytest.fixture
def grid():
    provision(Path("keys"), ["127.0.0.1"], [])
    with GrpcGrid("127.0.0.1:0", Credentials.read(Path("keys/server"), "server")) as grid:
        yield grid


@pytest.fixture
def join(grid):
    """Connect a member, and return it with its node and the outcome of its `take_part`."""
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(4))

        def connect(name, days=365):
            provision(Path("keys"), [], [name], days=days)
            keys, member = Credentials.read(Path("keys/clients", name), "client"), Member(name)
            stack.callback(lambda: (member.go.set(), setattr(member, "finished", True)))
            outcome = pool.submit(take_part, f"127.0.0.1:{grid.port}", member, keys)
            wait_until(lambda: name in map(grid.name_of, grid.get_node_ids()))
            return member, max(grid.get_node_ids()), outcome

        yield connect
        grid.__exit__()


def request(node, kind=messages.Probe, parameters=None, made=None, accepted=0):
    parameters = torch.ones(3) if parameters is None else parameters
    body = kind(run="r", round=1, accepted=accepted, parameters=parameters, buffers=parameters)
    return Message(encoding.encode(body, made), node, "query")


@pytest.mark.parametrize("stall", [0, 1.5])
def test_whoever_lacks_the_final_model_learns_that_the_run_is_over(grid, join, stall, monkeypatch):
    converse = Session.converse

    def stalling(*arguments):
        """A busy machine may hold a stream's thread up just before it gives the reason."""
        try:
            yield from converse(*arguments)
        finally:
            time.sleep(stall)

    monkeypatch.setattr(Session, "converse", stalling)
    (busy, busy_node, late), (_, _, left_out), (done, done_node, finished) = map(join, "abc")
    assert list(grid.send_and_receive([request(busy_node)], timeout=0)) == []
    assert busy.asked.wait(PATIENCE)
    done.go.set()
    assert len(list(grid.send_and_receive([request(done_node, messages.Finish)]))) == 1
    grid.conclude("it was too slow.")
    grid.__exit__()
    busy.go.set()
    assert finished.result(PATIENCE) is None
    for outcome in (late, left_out):
        with pytest.raises(RunOver, match="has no final model: it was too slow"):
            outcome.result(PATIENCE)


def test_a_certificate_that_expires_is_cut_off_in_the_middle_of_a_request(grid, join, monkeypatch):
    (member, node, outcome), (_, other, _) = join("short", days=1), join("long")
    replies = grid.send_and_receive([request(node)])
    assert member.asked.wait(PATIENCE)

    class Later(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.now(UTC) + timedelta(days=2)

    monkeypatch.setattr(credentials, "datetime", Later)
    assert next(replies).has_error() and grid.get_node_ids() == [other]
    assert any("cut off: The certificate of short expired" in text for text in grid.warnings.texts)
    member.go.set()
    with pytest.raises(UserError, match=r"short expired on .* Renew it"):
        outcome.result(PATIENCE)


@given(st.lists(st.tuples(st.sampled_from([0, 1]), st.integers(0, 9)), min_size=1, max_size=5))
def test_requests_share_the_bytes_of_one_model_and_each_reads_back_whole(grid, wanted):
    models, arrays, made = [torch.zeros(4), torch.arange(4.0)], {}, {}
    requests = [request(2, parameters=models[m], made=arrays, accepted=n) for m, n in wanted]
    parts = [flower.to_parts(message, made) for message in requests]
    assert len({id(vectors) for _, vectors in parts}) == len({model for model, _ in wanted})
    for (model, accepted), pieces in zip(wanted, parts, strict=True):
        read = encoding.decode_request(flower.from_bytes(b"".join(pieces)).content)
        assert read.accepted == accepted and read.parameters.equal(models[model])


def test_a_busy_client_keeps_no_old_model_alive(grid, join):
    member, node, _ = join("a")
    message = request(node)
    model = weakref.ref(message.content["vectors"]["parameters"])
    list(grid.send_and_receive([message], timeout=0))
    assert member.asked.wait(PATIENCE)
    del message
    gc.collect()
    assert model() is None


@pytest.mark.slow
@pytest.mark.parametrize("hard", [4096, 200])
def test_more_clients_connect_than_the_soft_limit_on_files_allows(processes, hard):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < hard:
        pytest.skip("the hard limit on open files is too low here")
    names = [f"site-{n}" for n in range(100)]
    deployment = Deployment(processes, names=[*names, "absent"])
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, {hard}))"
    server = deployment.server(prelude=limit + ANNOUNCING)
    server.says("Listening")
    with ExitStack() as stack:
        calls = []
        for name in names:
            options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
            channel = stack.enter_context(grpc.insecure_channel(deployment.address, options))
            metadata = [(framing.NAME_KEY, name.encode()), (framing.PROTOCOL_KEY, str(PROTOCOL))]
            method = channel.stream_stream(f"/{framing.SERVICE}/{framing.METHOD}")
            stack.callback((silence := threading.Event()).set)
            calls.append(method(iter(silence.wait, True), metadata=metadata))
        wait_until(lambda: server.output.count("dialled:") == 100, lambda: server.output)
    assert ("leaves room for 36 clients" in server.output) == (hard == 200)
