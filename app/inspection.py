"""Looking at an experiment's data without training."""

from pathlib import Path

from .backends.memory import MemoryGrid
from .core.settings import Experiment
from .core.settings.export import changed
from .data.sources import SOURCES, Access
from .strategies.federation import Charter, Federation


def with_clients(experiment: Experiment) -> Experiment:
    """Name the clients that only the data knows, such as the values of `split_by`."""
    if experiment.client_names is not None:
        return experiment
    source = SOURCES[experiment.data.source](experiment, Access.granted_by(experiment))
    return changed(experiment, data={"clients": source.clients()})


def inspect(experiment: Experiment) -> Charter:
    """Open the run in this process, as a real one would, and write nothing."""
    return Federation(experiment, MemoryGrid(experiment, Path()), run="inspection").charter
