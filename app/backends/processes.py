"""The grpc back end on one machine: real client processes, over mutual TLS on loopback."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from fedpareto.core.callback import Callback
from fedpareto.core.cores import thread_environment
from fedpareto.core.credentials import Credentials
from fedpareto.core.errors import FedparetoError, UserError
from fedpareto.core.names import client_folders
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings import Experiment
from fedpareto.data.sources import Access, open_source
from fedpareto.server.credentials.provision import provision
from fedpareto.server.folder import CLIENTS, RunFolder
from fedpareto.server.grpc.grid import GrpcGrid
from fedpareto.server.serving import serve

from .children import Children, require_processes

HOST = "127.0.0.1"
_DOWNLOADED = ("mnist", "multi-mnist", "fashion-mnist", "river-flow")


def run_over_grpc(
    experiment: Experiment, out: Path, resume: bool, callbacks: Sequence[Callback]
) -> None:
    names, access = experiment.client_names or [], Access.granted_by(experiment)
    require_processes(experiment, len(names), server_too=False)
    if experiment.data.source in _DOWNLOADED:  # download once, not once for each client
        open_source(ClientJob.of(experiment), access)
    with (
        RunFolder.claim(out, experiment, resume=resume) as folder,
        tempfile.TemporaryDirectory() as scratch,
    ):
        keys = Path(scratch)
        provision(keys, [HOST], names)
        credentials = client_folders(keys / "clients", names)
        states = client_folders(out.absolute() / CLIENTS, names)
        children = Children(keys, thread_environment(len(names)))
        with _WatchfulGrid(Credentials.read(keys / "server", "server"), children) as grid, children:
            for name in names:
                command = [
                    *(sys.executable, "-P", "-m", "fedpareto", "client", "--with-parent"),
                    *("--server", f"{HOST}:{grid.port}"),
                    *("--credentials", credentials[name], "--state", states[name]),
                    *(f"--allow={code}" for code in experiment.client_code.values()),
                    *(f"--earlier={folder}" for folder in access.earlier),
                    *(["--allow-attack"] if experiment.attack else []),
                    *([f"--data={path}"] if (path := access.files.get(name, access.path)) else []),
                ]
                children.start(command, cwd=experiment.base_dir)
            serve(experiment, grid, folder, callbacks)


class _WatchfulGrid(GrpcGrid):
    """Stops the run when one of its own clients has given up, since nobody will restart that."""

    def __init__(self, credentials: Credentials, children: Children) -> None:
        super().__init__(f"{HOST}:0", credentials)
        self._children = children

    def get_node_ids(self) -> list[int]:
        for child in self._children.started:
            if child.poll():
                last = self._children.output(child).rpartition("error: ")[2][-2000:]
                if child.returncode == UserError.exit_status:
                    raise UserError(last)
                raise FedparetoError(f"A client ended with status {child.returncode}: {last}")
        return super().get_node_ids()
