"""Noticing that a site's data has changed since its run began."""

import hashlib
import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpareto.core import migrations
from fedpareto.core.errors import UserError, listing
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Join
from fedpareto.data.policy import DataPolicy
from fedpareto.data.rows import FromDataset, Labelled, Store
from fedpareto.objectives.kinds import label_kind_of

from .state import StateFolder

log = logging.getLogger(__name__)

SHIFT = 2.0
"""A mean that moves by this many standard deviations is another unit or column, not new rows."""


def watch_data(job: ClientJob, join: Join, store: Store, state: StateFolder) -> list[str]:
    """Compare the rows with those that the run began on. Warn of a change; raise at a gross one."""
    if not (arrays := _arrays(job, store)) or not len(arrays[0]):
        return []
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    run = join.run + hashlib.sha256(join.task.model_dump_json().encode()).hexdigest()[:16]
    note: dict[str, Any] = {"run": run, "digest": digest.hexdigest()}
    before = state.data_note()
    if before is not None:
        before = migrations.data_note(before, join.run, run)
    if before is not None and before["run"] == run and before["digest"] == note["digest"]:
        return []
    columns = _columns(join, store)
    note["means"] = {name: float(values.mean()) for name, values in columns.items()}
    if before is None or before["run"] != run:
        note["spreads"] = {name: max(float(values.std()), 1) for name, values in columns.items()}
        state.note_data(note)
        return []
    moved = [
        name
        for name, mean in note["means"].items()
        if abs(mean - before["means"].get(name, mean)) > SHIFT * before["spreads"].get(name, 1)
    ]
    if moved:
        text = (
            f"This site's data has changed since the run began: {listing(moved)} now lies far from "
            "its earlier values, as with another unit. Restore the file, or start a new run."
        )
        if not DataPolicy.of(job).isolates_rows:
            raise UserError(text)
        log.warning("%s", text)  # one row can move a mean so far, so the server must not see it
    state.note_data(before | {"digest": note["digest"]})
    return [
        "its data has changed since the run began, so the results mix the old rows and the new."
    ]


def _arrays(job: ClientJob, store: Store) -> list[NDArray[Any]]:
    """Public data sets do not change, and a dataset's own code may draw new rows at each call."""
    if isinstance(store, FromDataset):
        tensors = store.dataset.tensors if store.stackable else ()
        return [tensor.detach().cpu().double().numpy() for tensor in tensors]
    users_files = job.data.is_table or job.data.source == "leaf"
    return [store.x.numpy(), store.y.numpy()] if users_files and not store.decode else []


def _columns(join: Join, store: Store) -> dict[str, NDArray[np.float64]]:
    """Return a table's numeric features and labels, as the model gets them."""
    columns, at = {}, 0
    if isinstance(store, Labelled) and join.task.features:
        for feature in join.task.features:
            if feature.categories is None:
                columns[feature.name] = store.x[:, at].double().numpy()
            at += feature.width
        for name, labels in zip(store.names, store.y.double().numpy().T, strict=True):
            if label_kind_of(join.task.specs[name]).is_measurement and not np.isnan(labels).all():
                columns[name] = labels[~np.isnan(labels)]
    return columns
