"""Which objectives a client holds, and which of its rows serve what."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from fedpareto.core.errors import DataError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Join, Split
from fedpareto.core.seeds import generator
from fedpareto.core.settings.sections import DEFAULT_LAMBDA
from fedpareto.data.partitions import split
from fedpareto.data.rows import ClientData, Index, Rows
from fedpareto.data.tables.fingerprints import Fingerprints
from fedpareto.data.tables.table import Table

from .failures import require_agreed_objectives
from .site import Site
from .unseen import NEVER_HELD_OUT, folds_of, without_seen_rows

HELD_BACK_SHARE = 0.1
LEAST_HELD_BACK = 4


@dataclass(frozen=True)
class ClientSplits:
    """A client's rows by their use. `held_back` rows choose among `lambdas`, and never train.

    `folds` has each training row's fold from 0, if the job has any. Those rows are then scored by
    the folds' models, as the split that is `cross_validated`. A table has its `fingerprints`, and
    the columns of its `subgroups`.
    """

    objectives: tuple[str, ...]
    by_objective: dict[str, Rows]
    train: Rows
    held_back: Rows
    validation: Rows
    test: Rows
    lambdas: tuple[float, ...]
    warnings: list[str]
    folds: Index | None = None
    cross_validated: Split | None = None
    trains: bool = True
    fingerprints: Fingerprints | None = None
    subgroups: Table | None = None
    table: Table | None = None

    def sides(self) -> dict[Split, Rows]:
        """Return the rows on which the final model is scored."""
        sides: dict[Split, Rows] = {"train": self.train} if self.trains else {}
        sides |= {"validation": self.validation, "test": self.test}
        return {split: rows for split, rows in sides.items() if split != self.cross_validated}

    def rows_of(self, split: Split) -> Rows:
        """Return the rows that a split's scores cover."""
        return self.held_out if split == self.cross_validated else self.sides()[split]

    @property
    def held_out(self) -> Rows:
        assert self.folds is not None
        return self.train.subset(self.folds != NEVER_HELD_OUT)

    def without_fold(self, fold: int) -> "ClientSplits":
        """Return the splits in which one fold's rows are the test rows, and do not train."""
        assert self.folds is not None
        train = self.train.subset(self.folds != fold)
        return replace(
            self,
            train=train,
            by_objective={objective: train.labelled([objective]) for objective in self.objectives},
            test=self.train.subset(self.folds == fold),
            folds=None,
            cross_validated=None,
        )


def hold(name: str, site: Site, join: Join, *, unlabelled: Collection[str] = ()) -> ClientSplits:
    """A client holds each assigned objective for which it has enough labels.

    Only its own loss can tell that an own objective is `unlabelled`.
    """
    job, source, task = site.job, site.source, join.task
    known = source.describe(name).known if task.features is None else None
    any_shape = job.data.source == "python" and job.model.factory is not None
    if known and (
        (known.input_shape != task.input_shape and not any_shape)
        or any(task.specs.get(spec.name) != spec for spec in known.objectives)
    ):
        raise DataError(
            f"The data of {name} does not fit the run's task: its rows have shape "
            f"{known.input_shape} against {task.input_shape}, or its classes differ."
        )
    if known:
        require_agreed_objectives(job, task, known)
    if join.corrupt and site.attack and site.attack.corrupts_labels:
        data = source.load_corrupt(name, task)
    else:
        data = source.load(name, task)
    if data.validation is None:
        data = _with_validation(data, job, name)
    if not join.corrupt:
        data = without_seen_rows(data, site, join, name)
    assert data.validation is not None
    least = job.data.min_count
    assigned = [s for s in join.assigned if s not in unlabelled]
    held = tuple(s for s in assigned if len(data.train.labelled([s])) >= least)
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
    warnings = data.warnings + [
        f"its loss of {objective} is NaN or a constant 0 on every batch, as when no row has that "
        "label, so it does not hold that objective."
        for objective in unlabelled
    ]
    folds = folds_of(train, held, job)
    test = data.test
    if job.only_scores and folds is not None:
        test = train.subset(folds != NEVER_HELD_OUT)
    return ClientSplits(
        objectives=held,
        by_objective=by_objective,
        train=train,
        held_back=held_back,
        validation=data.validation,
        test=test,
        lambdas=lambdas,
        warnings=warnings,
        folds=folds,
        cross_validated=job.cross_validated,
        trains=not job.only_scores,
        fingerprints=data.fingerprints,
        subgroups=data.subgroups,
        table=data.table,
    )


def _with_validation(data: ClientData, job: ClientJob, name: str) -> ClientData:
    """Set training rows aside. In a stable split each tosses a coin, so later rows move none."""
    rows, share = data.train, job.data.validation_fraction
    if not share:
        return replace(data, validation=rows.subset(rows.index[:0]))
    rng = generator(job.seed, "validation", name)
    if job.data.split == "stable" and job.data.source == "python":
        coins = rng.random(len(rows)) < share
        train, validation = np.flatnonzero(~coins), np.flatnonzero(coins)
    else:
        train, validation = split(len(rows), share, rng)
    return replace(data, train=rows.subset(train), validation=rows.subset(validation))
