"""A release's client and today's train side by side, under either one's server."""

from contextlib import ExitStack
from pathlib import Path
from shutil import copytree

import pytest
import tomli_w
import torch

import fedpareto
from tests.compatibility.cases import SITES, on_tables, write_tables
from tests.problems import flat, patients, train
from tests.processes import free_port

pytestmark = pytest.mark.slow

CASES = {
    "sketched": on_tables(
        strategy={"rule": "chebyshev", "sketch": 16, "heads": "own"}, personal={"lambda": "auto"}
    ),
    "ditto": on_tables(strategy={"name": "ditto"}),
    "local": on_tables(strategy={"name": "local"}),
    "mgda": on_tables(strategy={"name": "mgda"}, local={"weight_decay": 0.01}),
}


@pytest.fixture(scope="module")
def released_keys(release, tmp_path_factory):
    """The release's credentials for the server and for north."""
    keys = tmp_path_factory.mktemp("provision") / "keys"
    release.cli("provision", "--host=127.0.0.1", "--client=north", f"--out={keys}")
    return keys


def assert_close(model, expected):
    torch.testing.assert_close(flat(model), flat(expected), rtol=0, atol=1e-5)


@pytest.mark.parametrize("server", ["released", "current"])
@pytest.mark.parametrize("case", CASES)
def test_a_released_and_a_current_client_reach_the_memory_back_ends_models(
    case, server, release, released_keys, processes, cli
):
    write_tables(patients)
    Path("experiment.toml").write_text(tomli_w.dumps(CASES[case]))
    copytree(released_keys, "keys")
    cli("provision", "--client=south", "--out=keys")  # today's code adds to the release's authority
    address = f"127.0.0.1:{free_port()}"
    serve = ("server", "experiment.toml", "--out=run", f"--listen={address}")

    def client(name):
        own = (f"--credentials=keys/clients/{name}", f"--state={name}", f"--data={name}.csv")
        return ("client", f"--server={address}", *own)

    with ExitStack() as stack:

        def released(*arguments):
            return stack.enter_context(release.start(*arguments))

        # North, which has every label, is always of another release than the server.
        same, other = (
            (released, processes.start) if server == "released" else (processes.start, released)
        )
        started = [
            same(*serve, "--credentials=keys/server"),
            same(*client("south")),
            other(*client("north")),
        ]
        expected = train(fedpareto.Experiment("experiment.toml"))
        for process in started:
            process.finish()

    run = fedpareto.load("run")
    assert run.summary["status"] == "finished"
    assert [line["clients"] for line in run.history] == [
        line["clients"] for line in expected.history
    ]
    if case != "local":
        for folder in ("run", *SITES):
            assert_close(fedpareto.load(folder).model, expected.model)
    if case != "mgda":
        for name in SITES:
            assert_close(fedpareto.load(name).personal_model(name), expected.personal_model(name))
