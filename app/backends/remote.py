"""Serving an experiment to clients on other machines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedpareto.core.callback import Callback
from fedpareto.core.credentials import Credentials
from fedpareto.core.errors import UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings import Experiment
from fedpareto.privacy.choice import protection_of
from fedpareto.report import reporting
from fedpareto.server.folder import RunFolder
from fedpareto.server.grpc.grid import GrpcGrid
from fedpareto.server.serving import serve


@dataclass(frozen=True)
class Listener:
    """An address that sites dial, run after run. `announce` hears when the port is open."""

    address: str
    credentials: Credentials | None
    announce: Callable[[str], None]

    def run(
        self, experiment: Experiment, out: Path, resume: bool, callbacks: Sequence[Callback]
    ) -> None:
        if protection_of(ClientJob.of(experiment)).needs_signed_keys and self.credentials is None:
            raise UserError(
                "A secure sum needs signed keys, so sites refuse one in plain text. Use "
                "--credentials in place of --insecure."
            )
        with (
            reporting(out),
            RunFolder.claim(out, experiment, resume=resume) as folder,
            GrpcGrid(self.address, self.credentials) as grid,
        ):
            self.announce(f"Listening on {self.address.rpartition(':')[0]}:{grid.port}.")
            serve(experiment, grid, folder, callbacks, real_sites=True)
