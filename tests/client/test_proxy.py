import select
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from fedpareto.client.proxy import proxy_for
from fedpareto.server.credentials.provision import provision
from tests.deployment import Deployment
from tests.problems import ROOT, figure, summary_of
from tests.processes import free_port
from tests.project.manual import assert_shown, blocks

VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy", "no_grpc_proxy", "no_proxy")


class Tunnel(BaseHTTPRequestHandler):
    """A CONNECT proxy with a password, for which every host is this machine."""

    def do_CONNECT(self):
        if self.headers["Proxy-Authorization"] != "Basic YW5uOnNAY3JldA==":  # ann:s@cret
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
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def environment(**variables):
    return f"import os; [os.environ.pop(v, 0) for v in {VARIABLES}]; os.environ |= {variables}"


@pytest.mark.parametrize(
    ("host", "variables", "expected"),
    [
        ("fl.example.org", {}, "the proxy p:1 (http_proxy)"),
        ("fl.example.org", {"https_proxy": "http://u:pw@q:2/"}, "the proxy q:2 (https_proxy)"),
        ("a", {"https_proxy": "http://q", "grpc_proxy": "http://r"}, "the proxy r (grpc_proxy)"),
        ("a", {"https_proxy": ""}, None),
        ("a", {"https_proxy": "socks5://q:2"}, None),
        ("a", {"https_proxy": "http://q:port"}, None),
        ("LocalHost", {}, None),
        ("127.0.0.2", {}, None),
        ("[::1]", {}, None),
        ("fl.example.org", {"no_proxy": "a, .example.org"}, None),
        ("badexample.org", {"no_proxy": "example.org,"}, "the proxy p:1 (http_proxy)"),
        ("10.1.2.3", {"no_proxy": "10.0.0.0/8"}, None),
        ("server", {"no_grpc_proxy": "server", "no_proxy": "other"}, None),
        ("other", {"no_grpc_proxy": "server", "no_proxy": "other"}, "the proxy p:1 (http_proxy)"),
    ],
)
def test_which_proxy_is_taken(monkeypatch, host, variables, expected):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name, value in ({"http_proxy": "http://p:1"} | variables).items():
        monkeypatch.setenv(name, value)
    found = proxy_for(f"{host}:9092")
    assert (found and str(found)) == expected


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
    locked_out, misnamed = client("ann:wrong", "first"), client("ann:s%40cret", "second", "b.test")
    locked_out.says("407")
    assert f"{port}, through the proxy {proxy} (https_proxy)." in locked_out.output
    assert "wrong" not in locked_out.output
    assert "Hostname mismatch" in misnamed.finish(2)
    client("ann:s%40cret", "third").finish()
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
