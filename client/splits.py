"""Which objectives a client holds, and which of its rows serve what."""

from dataclasses import dataclass

from fedpareto.core.errors import DataError
from fedpareto.core.protocol.messages import Join
from fedpareto.core.seeds import generator
from fedpareto.core.settings.sections import DEFAULT_LAMBDA
from fedpareto.data.partitions import split
from fedpareto.data.rows import Rows

from .site import Site

HELD_BACK_SHARE = 0.1
LEAST_HELD_BACK = 4


@dataclass(frozen=True)
class ClientSplits:
    """A client's rows by their use. `held_back` rows choose among `lambdas`, and never train."""

    objectives: tuple[str, ...]
    by_objective: dict[str, Rows]
    train: Rows
    held_back: Rows
    test: Rows
    lambdas: tuple[float, ...]
    warnings: list[str]


def hold(name: str, site: Site, join: Join, corrupt_data: bool) -> ClientSplits:
    """A client holds each assigned objective for which it has enough labels."""
    job, source, task = site.job, site.source, join.task
    known = source.describe(name).known if task.features is None else None
    if known and (
        known.input_shape != task.input_shape
        or any(task.specs.get(spec.name) != spec for spec in known.objectives)
    ):
        raise DataError(
            f"The data of {name} does not fit the run's task: its rows have shape "
            f"{known.input_shape} against {task.input_shape}, or its classes differ."
        )
    data = source.load_corrupt(name, task) if corrupt_data else source.load(name, task)
    least = job.data.min_count
    held = tuple(s for s in join.assigned if len(data.train.labelled([s])) >= least)
    train = data.train.labelled(held) if held else data.train.subset(data.train.index[:0])
    held_back, lambdas = train.subset(train.index[:0]), job.ditto_lambdas
    if len(lambdas) > 1:
        rng = generator(job.seed, "held back", name)
        kept, aside = map(train.subset, split(len(train), HELD_BACK_SHARE, rng))
        if len(aside) >= LEAST_HELD_BACK and all(len(kept.labelled([o])) >= least for o in held):
            train, held_back = kept, aside
        else:
            lambdas = (min(lambdas, key=lambda pull: abs(pull - DEFAULT_LAMBDA)),)
    by_objective = {objective: train.labelled([objective]) for objective in held}
    return ClientSplits(held, by_objective, train, held_back, data.test, lambdas, data.warnings)
