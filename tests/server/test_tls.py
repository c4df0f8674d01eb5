import shutil
import socket
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from socketserver import BaseRequestHandler, TCPServer
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedpareto.client import connection
from fedpareto.core.credentials import CERTIFICATE, KEY, Credentials
from fedpareto.core.errors import UserError
from fedpareto.server.credentials import authority
from fedpareto.server.credentials.provision import provision
from tests.deployment import ANNOUNCING, HOLD, Deployment, in_round, reach_round
from tests.problems import history_of

KEYS = Path("keys")


def health(address, root, own=None):
    tls = grpc.ssl_channel_credentials(root.authority, *([own.key, own.certificate] if own else []))
    with grpc.secure_channel(address, tls) as channel:
        return health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(), timeout=20
        )


def test_provision_writes_private_keys_and_adds_clients_without_touching_others(cli):
    cli("provision", "--host", "localhost", "--client", "a", "--client", "../x", "--out", KEYS)
    keys = {file: file.read_bytes() for file in KEYS.rglob("key.pem")}
    assert len(keys) == 4 and {stat.S_IMODE(file.stat().st_mode) for file in keys} == {0o600}
    assert sorted(path.name for path in (KEYS / "clients").iterdir()) == ["%2E.%2Fx", "a"]
    assert provision(KEYS, ["localhost"], ["a", "b"]) == [KEYS / "clients/b"]
    assert all(file.read_bytes() == content for file, content in keys.items())
    assert len(provision(KEYS, [], [], renew=True)) == 4


@pytest.mark.parametrize("other_authority", [True, False])
@pytest.mark.slow
def test_another_authority_or_no_certificate_is_refused_on_both_sides(processes, other_authority):
    deployment = Deployment(processes, names=["a"], tls=True)
    provision(Path("other"), ["127.0.0.1"], ["a"])
    server = deployment.server()
    server.says("Listening")
    security = ["--credentials=other/clients/a"] if other_authority else ["--insecure", "--name=a"]
    output = deployment.client("a", security=security).finish(2)
    assert ("same authority" if other_authority else "have no certificate") in output
    server.says("refused in the TLS handshake")


def dial(address, folder, waits=20):
    """Take part until an error, or until the client has waited that often."""

    class Site:
        name, refusal, finished = "a", None, False

    def wait(_):
        waited.append(1)
        site.finished = len(waited) >= waits

    site, waited = Site(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(connection, "time", SimpleNamespace(sleep=wait))
        connection.take_part(address, site, folder and Credentials.read(Path(folder), "client"))


@pytest.mark.parametrize(
    ("server", "client", "named"),
    [
        ("keys", "other", "same authority"),
        ("keys", None, "--credentials"),
        (None, "keys", "--insecure"),
        ("elsewhere", "elsewhere", "provision --host"),
        ("early", "keys", "clock"),
        ("late", "keys", "expired"),
    ],
)
def test_a_tls_failure_ends_the_client_and_names_the_mend(monkeypatch, server, client, named):
    for folder, host in (("keys", "127.0.0.1"), ("other", "127.0.0.1"), ("elsewhere", "b.test")):
        provision(Path(folder), [host], ["a"])
    for folder, skew, days in (("early", -2, 365), ("late", 9, -1)):
        shutil.copytree("keys", folder)
        monkeypatch.setattr(authority, "CLOCK_SKEW", timedelta(days=skew))
        provision(Path(folder), ["127.0.0.1"], [], renew=True, days=days)
    listener = grpc.server(ThreadPoolExecutor(1))
    if server is None:
        port = listener.add_insecure_port("127.0.0.1:0")
    else:
        pair = [Path(server, "server", file).read_bytes() for file in (KEY, CERTIFICATE)]
        port = listener.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    listener.start()
    try:
        with pytest.raises(UserError, match=named):
            dial(f"127.0.0.1:{port}", client and f"{client}/clients/a")
    finally:
        listener.stop(0)


@pytest.mark.parametrize("folder", [None, "keys/clients/a"])
def test_a_client_waits_at_a_tunnel_whose_server_is_down(folder, caplog):
    provision(KEYS, ["127.0.0.1"], ["a"])
    caplog.set_level("INFO")
    with TCPServer(("127.0.0.1", 0), BaseRequestHandler) as tunnel:  # it hangs up on everyone
        threading.Thread(target=tunnel.serve_forever, args=[0.01], daemon=True).start()
        dial(f"127.0.0.1:{tunnel.server_address[1]}", folder, waits=3)
        tunnel.shutdown()
    assert caplog.text.count("Waiting") == 1


def test_a_client_whose_certificate_expires_while_it_waits_is_told(monkeypatch):
    provision(KEYS, ["127.0.0.1"], ["a"], days=0)
    monkeypatch.setattr(Credentials, "_require_current", lambda _: None)
    with unanswered_address() as address, pytest.raises(UserError, match=r"expired.*--renew"):
        dial(address, "keys/clients/a")


@contextmanager
def unanswered_address():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def test_the_health_service_answers_only_those_with_a_certificate_of_ours(processes):
    deployment = Deployment(processes, names=["a"], tls=True)
    provision(Path("other"), ["127.0.0.1"], ["a"])
    deployment.server().says("Listening")
    own, foreign = (
        Credentials.read(Path(f"{top}/clients/a"), "client") for top in ("keys", "other")
    )
    assert health(deployment.address, own, own).status == health_pb2.HealthCheckResponse.SERVING
    for presented in (None, foreign):
        with pytest.raises(grpc.RpcError):
            health(deployment.address, own, presented)


def test_a_client_cannot_speak_under_anothers_name(processes):
    deployment = Deployment(processes, names=["a", "b"], tls=True)
    server = deployment.server()
    lie = "import fedpareto.commands.site as d; d._client_name = lambda *_: 'b'"
    assert "cannot speak under the name b" in deployment.client("a", prelude=lie).finish(2)
    inside = """
        from fedpareto.data.sources.base import FixedSchema
        describe = FixedSchema.describe
        FixedSchema.describe = lambda self, name: describe(self, "b")
    """
    assert "it speaks under the name b" in deployment.client("a", prelude=inside).finish(2)
    server.says("a cannot join")


def test_a_removed_client_is_cut_off_and_a_renewed_one_goes_on(processes):
    deployment = Deployment(processes, tls=True)
    provision(KEYS, [], ["c"], renew=True, days=10)
    server = deployment.server(prelude=ANNOUNCING)
    _, b, c = deployment.clients(a=in_round(2, HOLD))
    reach_round(1)
    provision(KEYS, [], [], remove=["b"])
    assert "b has been removed" in b.finish(2)
    assert "b has been removed" in deployment.client("b").finish(2)
    Path("go").touch()
    assert "The certificate of c expires on" in server.finish()
    assert "The certificate of c expires on" in c.finish()
    assert history_of("run")[-1]["clients"] == 2


def test_unusable_credentials_are_explained():
    provision(KEYS, ["localhost"], ["a"])
    provision(KEYS, [], ["old"], days=0)
    provision(Path("other"), ["localhost"], ["a"])
    shutil.copy("other/clients/a/ca.pem", "keys/clients/a")
    cases = {
        "server": "server's credentials",
        "clients/old": "expired",
        "clients/a": "cannot be used",
        "": "no credentials",
    }
    for folder, words in cases.items():
        with pytest.raises(UserError, match=words):
            Credentials.read(KEYS / folder, "client")


def test_plain_text_needs_insecure(cli):
    assert "--insecure" in cli("client", "--server", "127.0.0.1:1", "--state", "s", status=2)
