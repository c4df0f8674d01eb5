"""The label attack, A1 in Li et al. (ICML 2021)."""

from dataclasses import replace

import numpy as np
import torch

from fedpareto.core.schema import Schema
from fedpareto.objectives.kinds import label_kind_of

from .rows import FromDataset, Rows, whole


def corrupt_labels(
    rows: Rows, schema: Schema, rng: np.random.Generator, *, by_row: bool = False
) -> Rows:
    """Corrupt each label as its kind does. A missing label stays missing.

    The labels of a user's own dataset are opaque, so they are shuffled among its rows.
    With `by_row`, as differential privacy needs, no row bears on another: those stay as they are.
    """
    store = rows.store
    if isinstance(store, FromDataset):
        if by_row:
            return rows
        partners = torch.from_numpy(rng.permutation(len(store.dataset)))
        labels = store.y[partners] if store.names else store.y
        return replace(rows, store=replace(store, partners=partners, y=labels))
    y = store.y.numpy()[rows.index]
    for name, labels in zip(store.names, y.T, strict=True):
        known = ~np.isnan(labels)
        if known.any():
            kind = label_kind_of(schema.specs[name])
            labels[known] = kind.corrupted(labels[known], rng, by_row=by_row)
    people = None if store.people is None else rows.people
    folds = None if store.folds is None else store.folds[rows.index]
    x = store.x[rows.index]
    corrupt = replace(store, x=x, y=torch.from_numpy(y), people=people, folds=folds)
    return whole(corrupt, len(rows))
