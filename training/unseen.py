"""Which of a client's rows can test a model: those that no model behind it has trained on."""

from dataclasses import replace

import numpy as np

from fedpareto.core.errors import UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Join
from fedpareto.data.policy import DataPolicy
from fedpareto.data.rows import ClientData, Index, Labelled, Rows
from fedpareto.data.tables.fingerprints import Fingerprints, TrainedRows
from fedpareto.objectives.arrays import Flags

from .failures import keeps_its_split
from .site import Site

NEVER_HELD_OUT = -1
FEW_TRAINING_ROWS = 0.02
"""So small a share of seen rows hardly moves a test figure."""


def without_seen_rows(data: ClientData, site: Site, join: Join, name: str) -> ClientData:
    """Keep the rows that the model of `start_from` has trained on out of every test.

    They become training rows, and so do the other rows of their people.
    """
    assert data.validation is not None
    store = data.train.store
    if not isinstance(store, Labelled) or data.fingerprints is None:
        if not join.is_resplit or site.job.data.is_table:
            return data
        return replace(data, test=_none_of(data.test), warnings=[*data.warnings, _NO_NOTE])
    if not join.earlier_runs:
        return data

    tested = [data.test, data.validation, *[data.train] * (store.folds is not None)]
    rows = Rows(store, np.concatenate([own.index for own in tested]))
    earlier = site.earlier_rows(join)
    is_lost = join.is_resplit and name not in earlier.sites
    fingerprints = data.fingerprints[rows.index]
    flagged = earlier.among(fingerprints) | earlier.of_known_people(fingerprints, [name]) | is_lost
    if not flagged.any():
        return data
    seen = rows.index[np.isin(rows.people, rows.people[flagged])]
    if keeps_its_split(site.job, site.access.reader):
        return data

    if store.folds is not None:
        store.folds[seen] = NEVER_HELD_OUT
    told = (
        f"the model of start_from has trained on {len(seen):,} of the {len(rows):,} rows that "
        "would test it, so they are in no test figure."
    )
    return replace(
        data,
        train=Rows(store, np.union1d(data.train.index, seen)),
        validation=Rows(store, np.setdiff1d(data.validation.index, seen)),
        test=Rows(store, np.setdiff1d(data.test.index, seen)),
        warnings=[*data.warnings, _NO_NOTE if is_lost else told],
    )


_NO_NOTE = (
    "the model of start_from has trained here under another split, and no note says on which rows. "
    "So none is tested on. To test, keep that run's seed, data.split and data.test_fraction."
)


def require_unmoved_rows(
    before: TrainedRows, tested: Fingerprints, job: ClientJob, *, by_folds: bool
) -> None:
    """An edit in mid-run can move a row to a test of the model that has trained on it."""
    stays = job.data.group or job.data.folds == "sites"
    if stays or DataPolicy.of(job).isolates_rows or not len(tested):
        return
    moved = before.among(tested)
    if by_folds and job.data.split == "stable":
        moved &= ~before.has_unchanged(tested)
    if moved.mean() > FEW_TRAINING_ROWS:
        raise UserError(
            "This site's rows were edited since the run began, so the model would be tested on "
            "rows that it has trained on. Restore the file, or start a new run."
        )


def folds_of(train: Rows, objectives: tuple[str, ...], job: ClientJob) -> Index | None:
    """Return each training row's fold from 0, if the job has folds.

    Every fold's model must have `min_count` rows of each label here. The people of a label that is
    too scarce for that train in all folds.
    """
    if not isinstance(train.store, Labelled) or train.store.folds is None:
        return None
    folds = train.store.folds[train.index]
    labels = [train.gaps.get(objective, np.ones(len(train), bool)) for objective in objectives]
    if job.data.folds != "sites" and not job.only_scores:
        for labelled in labels:
            largest = np.bincount(folds[labelled & (folds != NEVER_HELD_OUT)]).max(initial=0)
            if labelled.sum() - largest < job.data.min_count:
                folds[np.isin(train.people, train.people[labelled])] = NEVER_HELD_OUT
    _hide_the_untested(folds, train.people, labels, job.data.min_count)
    return folds


def _hide_the_untested(folds: Index, people: Index, labels: list[Flags], least: int) -> None:
    """All rows less the tested ones must not be a few people. So others join them, in place."""
    is_settled = False
    while not is_settled:
        is_settled = True
        for labelled in labels:
            untested = len(np.unique(people[labelled & (folds == NEVER_HELD_OUT)]))
            tested = np.unique(people[labelled & (folds != NEVER_HELD_OUT)])
            if 0 < untested < least and len(tested):
                folds[np.isin(people, tested[: least - untested])] = NEVER_HELD_OUT
                is_settled = False


def _none_of(rows: Rows) -> Rows:
    return rows.subset(rows.index[:0])
