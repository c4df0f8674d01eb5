import select
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from fedpareto.client.proxy import is_loopback
from fedpareto.server.credentials.provision import provision
from tests.deployment import Deployment
from tests.problems import ROOT, figure, summary_of
from tests.processes import free_port
from tests.project.manual import assert_shown, blocks
from tests.server.test_tls import dial, unanswered_address

VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy", "no_grpc_proxy", "no_proxy")


class Tunnel(BaseHTTPRequestHandler):
    """A CONNECT proxy with a password, for which every host is this machine."""

    def do_CONNECT(self):
        if self.headers["Proxy-Authorization"] != "Basic YW5uOnNlY3JldA==":  # ann:secret
            self.send_error(407)
            return
        try:
            far = socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2])))
        except OSError:
            self.send_error(502)
            return
        self.send_response(200)
        self.end_headers()
        other = {far: self.connection, self.connection: far}
        with far, suppress(OSError):
            while data := (near := select.select(list(other), [], [])[0][0]).recv(2**16):
                other[near].sendall(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy():
    with ThreadingHTTPServer(("127.0.0.1", 0), Tunnel) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def environment(**variables):
    return f"import os; [os.environ.pop(v, 0) for v in {VARIABLES}]; os.environ |= {variables}"


def test_which_addresses_are_loopback():
    own = ["LocalHost", "site.localhost", "127.0.0.2", "[::1]"]
    others = ["notlocalhost", "localhost.example.org", "128.0.0.1", "[::2]"]
    assert [host for host in own + others if is_loopback(f"{host}:9092")] == own


@pytest.mark.parametrize(("host", "through_proxy"), [("b.test", True), ("127.0.0.1", False)])
def test_a_waiting_client_shows_its_proxys_refusal_and_loopback_passes_it_by(
    monkeypatch, caplog, proxy, host, through_proxy
):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", f"http://ann:mistyped@{proxy}")
    caplog.set_level("INFO")
    with unanswered_address() as address:
        dial(address.replace("127.0.0.1", host), None, waits=2)
    assert (proxy in caplog.text) == ("code 407" in caplog.text) == through_proxy
    assert "mistyped" not in caplog.text


@pytest.mark.slow
def test_a_client_trains_through_a_proxy_and_says_what_stands_in_its_way(processes, proxy):
    deployment = Deployment(processes, names=["a"], tls=True, rounds=2)
    provision(Path("keys"), ["fl.example.org"], [])
    port = deployment.address.rpartition(":")[2]

    def client(login, state, host="fl.example.org"):
        prelude = environment(https_proxy=f"http://{login}@{proxy}")
        return deployment.client("a", f"--server={host}:{port}", state=state, prelude=prelude)

    server = deployment.server()
    server.says("Listening")
    locked_out, misnamed = client("ann:wrong", "first"), client("ann:secret", "second", "b.test")
    locked_out.says("407")
    assert proxy in locked_out.output
    assert "wrong" not in locked_out.output
    assert "provision --host" in misnamed.finish(2)
    client("ann:secret", "third").finish()
    server.finish()
    assert summary_of("run")["status"] == "finished"


@pytest.mark.slow
def test_the_demo_learns_both_digits_and_passes_by_a_proxy_that_is_down(processes):
    closed = f"http://127.0.0.1:{free_port()}"
    prelude = environment(http_proxy=closed, https_proxy=closed)
    output = processes.start("demo", prelude=prelude).finish()
    assert min(figure(summary_of("runs/demo"), name) for name in ("left", "right")) >= 0.92
    assert "round 100/100  loss left" in output and "\x1b" not in output
    assert Path("runs/demo/report.html").exists()
    assert_shown(*blocks(ROOT / "README.md", "text"), output)
