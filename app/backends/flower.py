"""The flower and ray back ends: Flower's own SuperLink, with SuperNodes or with its simulation."""

import importlib.util
import logging
import socket
import tempfile
import time
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from urllib.request import getproxies

import tomli_w

from fedpareto.core.callback import Callback
from fedpareto.core.cores import chosen_threads, thread_environment, usable_cores
from fedpareto.core.errors import FedparetoError, UserError
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import to_toml
from fedpareto.core.storage import read_json
from fedpareto.server.folder import CLIENTS, SUMMARY, RunFolder
from fedpareto.training.engine.runtime import choose_device

from .children import Children, require_processes
from .inspection import inspect
from .relay import answer

log = logging.getLogger(__name__)

HOST = "127.0.0.1"
START_SECONDS = 120
_COMPONENTS = """
from fedpareto import Experiment
from fedpareto.backends.relay import Relay
from fedpareto.client import client_app
from fedpareto.server.app import app_with_callbacks

experiment = Experiment({file!r})
client = client_app(experiment, {clients!r})
server = app_with_callbacks(experiment, {out!r}, {resume}, [Relay({home!r})])
"""


def run_on_ray(
    experiment: Experiment, out: Path, resume: bool, callbacks: Sequence[Callback]
) -> None:
    run_on_flower(experiment, out, resume, callbacks, ray=True)


def run_on_flower(
    experiment: Experiment,
    out: Path,
    resume: bool,
    callbacks: Sequence[Callback],
    *,
    ray: bool = False,
) -> None:
    count = experiment.client_count or 0
    require_processes(experiment, 0 if ray else count, server_too=True)
    if ray and importlib.util.find_spec("ray") is None:
        raise UserError("The ray back end needs Ray: pip install 'flwr[simulation]'.")
    folder = RunFolder(out.absolute())
    folder.require_usable(experiment, resume=resume)
    inspect(experiment)  # mistakes show here with their message, not deep in Flower's logs
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        environment = {
            "FLWR_HOME": scratch,
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            **_without_proxy_for_loopback(),
        }
        if not ray:  # Ray gives each worker one thread, unless the user has chosen
            environment |= thread_environment(count)
        link_port, *node_ports = _free_ports(1 if ray else 1 + count)
        link = {"address": f"{HOST}:{link_port}", "insecure": True}
        (home / "config.toml").write_text(tomli_w.dumps({"superlink": {"own": link}}))
        _write_bundle(home, experiment, folder.path, resume)
        with Children(home, environment) as children:
            server = ["flower-superlink", "--insecure", "--host", HOST, "--port", link_port]
            _await_port(children, [*server, *(["--simulation"] if ray else [])], link_port)
            for place, port in enumerate(node_ports):
                node = ["flower-supernode", "--insecure", "--superlink", link["address"]]
                children.start([*node, "--port", port, "--node-config", f"partition-id={place}"])
            options = _ray_options(experiment) if ray else []
            _follow(
                children,
                ["flwr", "run", home / "bundle", "own", "--stream", *options],
                folder,
                home,
                callbacks,
            )


def _without_proxy_for_loopback() -> dict[str, str]:
    """Flower's processes call each other over HTTP and gRPC, which would both take a proxy."""
    exempt = ",".join([HOST, "localhost", *filter(None, [getproxies().get("no")])])
    return {"no_proxy": exempt, "no_grpc_proxy": exempt}


def _write_bundle(home: Path, experiment: Experiment, out: Path, resume: bool) -> None:
    file, bundle = home / "experiment.toml", home / "bundle"
    file.write_text(to_toml(experiment), encoding="utf-8")
    bundle.mkdir()
    (bundle / "pyproject.toml").write_bytes(
        resources.files(__package__).joinpath("bundle.toml").read_bytes()
    )
    places = {"file": str(file), "clients": str(out / CLIENTS), "out": str(out), "home": str(home)}
    (bundle / "components.py").write_text(_COMPONENTS.format(**places, resume=resume), "utf-8")


def _ray_options(experiment: Experiment) -> list[str]:
    """Ask for as many workers as the cores have room for."""
    threads = chosen_threads() or 1
    workers = max(usable_cores() // threads, 1)
    settings = (
        f"num-supernodes={experiment.client_count} client-resources-num-cpus=1 "
        f"client-resources-num-gpus={_gpu_share(experiment, workers)} "
        f"init-args-num-cpus={workers}"
    )
    return ["--federation-config", settings]


def _gpu_share(experiment: Experiment, workers: int) -> float:
    """Ray hides the cards from an actor that asks for no share of them."""
    on_card = choose_device(experiment.device).type == "cuda"
    return 1 / workers if on_card else 0.0


def _free_ports(count: int) -> list[int]:
    probes = [socket.create_server((HOST, 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


def _await_port(children: Children, command: list[object], port: int) -> None:
    child, deadline = children.start(command), time.monotonic() + START_SECONDS
    while child.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if not probe.connect_ex((HOST, port)):
                return
        time.sleep(0.2)
    raise FedparetoError(f"Flower's SuperLink did not start: {children.output(child)[-2000:]}")


def _follow(
    children: Children,
    command: list[object],
    folder: RunFolder,
    home: Path,
    callbacks: Sequence[Callback],
) -> None:
    """Start the run, and pass on the lines of metrics that the ServerApp writes."""
    began, shown = time.time(), len(folder.history())
    child, over = children.start(command), False
    while not over:
        time.sleep(0.02)
        over = any(process.poll() is not None for process in children.started)
        for line in folder.history()[shown:] if answer(home, callbacks) or over else ():
            for callback in callbacks:
                callback.on_written(line)
            shown += 1
    file = folder.path / SUMMARY
    summary = read_json(file) if file.exists() and file.stat().st_mtime >= began else {}
    if summary.get("status") == "diverged":
        raise UserError(summary["warnings"][-1])
    if summary.get("status") != "finished":
        raise FedparetoError(f"The run on Flower did not finish: {children.output(child)[-2000:]}")
    for warning in summary["warnings"]:
        log.warning("%s", warning)
