"""Looking at an experiment's data without training."""

from collections.abc import Callable
from pathlib import Path

from fedpareto.core.errors import UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Describe
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import changed
from fedpareto.core.settings.private import opening_conflicts
from fedpareto.data.sources import Access, Source, open_source
from fedpareto.federation.federation import Federation
from fedpareto.federation.protected_rounds import rounds_of
from fedpareto.federation.state import RunSetup

from .simulated import SimulatedClients


def with_clients(experiment: Experiment, access: Access | None = None) -> Experiment:
    """Name the clients that only the data knows, such as the values of `split_by`.

    A run that is given the same `access` need not read the file again.
    """
    if experiment.client_names is not None:
        return experiment
    source = open_source(ClientJob.of(experiment), access or Access.granted_by(experiment))
    return changed(experiment, data={"clients": source.clients()})


def inspect(
    experiment: Experiment,
    preview: Callable[[Source], None] | None = None,
    access: Access | None = None,
) -> RunSetup:
    """Open the run in this process, as a real one would, and write nothing.

    `preview` first sees the source that the clients will use, so that no file is read twice.
    """
    for conflict in opening_conflicts(experiment, simulated=True, real_sites=False):
        raise UserError(conflict)
    grid = SimulatedClients(experiment, Path(), access)
    run = "inspection"
    if preview:
        job = ClientJob.of(experiment)
        preview(grid.host.site(Describe(run=run, settings=job.encode(), work=job.work)).source)
    return rounds_of(Federation(experiment, grid, run)).federation.setup
