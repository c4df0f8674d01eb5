"""The label attack, A1 in Li et al. (ICML 2021)."""

from dataclasses import replace

import numpy as np
import torch

from fedpareto.core.task import Schema

from .rows import FromDataset, Rows, whole


def corrupt_labels(
    rows: Rows, schema: Schema, rng: np.random.Generator, *, by_row: bool = False
) -> Rows:
    """Flip binary labels, and draw the others uniformly. A missing label stays missing.

    The labels of a user's own dataset are opaque, so they are shuffled among its rows.
    With `by_row`, as differential privacy needs, no row bears on another: those stay as they are.
    """
    store = rows.store
    if isinstance(store, FromDataset):
        if by_row:
            return rows
        partners = torch.from_numpy(rng.permutation(len(store.dataset)))
        return replace(rows, store=replace(store, partners=partners))
    y = store.y.numpy()[rows.index]
    for name, labels in zip(store.names, y.T, strict=True):
        spec, known = schema.specs[name], ~np.isnan(labels)
        if spec.kind == "binary":
            labels[known] = 1 - labels[known]
        elif spec.kind == "multiclass":
            labels[known] = rng.integers(spec.outputs, size=known.sum())
        elif known.any():
            low, high = (-1, 1) if by_row else (np.nanmin(labels), np.nanmax(labels))
            labels[known] = rng.uniform(low, high, known.sum())
    people = None if store.people is None else rows.people
    corrupt = replace(store, x=store.x[rows.index], y=torch.from_numpy(y), people=people)
    return whole(corrupt, len(rows))
