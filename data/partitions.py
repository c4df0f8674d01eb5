"""Dealing one data set to many clients.

Every partition is a table of counts, clients by classes. Training rows are dealt by that table,
and test rows in the same proportions.
"""

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.errors import UserError
from fedpareto.core.settings.sections import Data

from .rows import Index

SIZE_SIGMA = 0.7
SHARE_SIGMA = 1.0


def partition(
    data: Data, train: Index, test: Index, clients: int, rng: np.random.Generator
) -> tuple[list[Index], list[Index]]:
    """Given each row's class, return every client's training rows and test rows."""
    if clients * data.min_rows > len(train):
        raise UserError(
            f"It is impossible to give {clients:,} clients at least {data.min_rows} rows each "
            f"from {len(train):,} training rows. Lower data.clients or data.min_rows."
        )
    if data.partition == "iid":
        train, test = np.zeros_like(train), np.zeros_like(test)
    train, test = np.split(np.unique(np.r_[train, test], return_inverse=True)[1], [len(train)])
    classes = int(max(train.max(), test.max(initial=0))) + 1
    counts = _apportion(_shares(data, clients, classes, rng), np.bincount(train, None, classes))
    _top_up(counts, data.min_rows)
    test_counts = _apportion(counts.astype(float), np.bincount(test, None, classes))
    return _deal(train, counts, rng), _deal(test, test_counts, rng)


def split(count: int, test_fraction: float, rng: np.random.Generator) -> tuple[Index, Index]:
    """Split one client's rows at random; at least one stays for training."""
    order = rng.permutation(count)
    tests = min(round(count * test_fraction), max(count - 1, 0))
    return np.sort(order[tests:]), np.sort(order[:tests])


def _shares(
    data: Data, clients: int, classes: int, rng: np.random.Generator
) -> NDArray[np.float64]:
    shares = np.ones((clients, classes))
    if data.partition == "dirichlet":
        shares = rng.dirichlet(np.full(clients, data.alpha), classes).T
    elif data.partition == "classes":
        shares = _held_classes(clients, classes, data.classes_per_client, rng)
        if data.sizes == "lognormal":
            shares *= rng.lognormal(0, SHARE_SIGMA, shares.shape)
            shares /= shares.sum(1, keepdims=True)
    if data.sizes == "lognormal":
        shares *= rng.lognormal(0, SIZE_SIGMA, (clients, 1))
    return shares


def _held_classes(
    clients: int, classes: int, each: int, rng: np.random.Generator
) -> NDArray[np.float64]:
    """Give each client the classes that have had the fewest holders so far, ties at random."""
    if not classes / clients <= each <= classes:
        raise UserError(
            f"data.classes_per_client is {each}, but to cover {classes} classes with {clients} "
            f"clients it must be from {-(-classes // clients)} to {classes}."
        )
    held, holders = np.zeros((clients, classes)), np.zeros(classes)
    for row in held:
        row[np.argsort(holders + rng.random(classes))[:each]] = 1
        holders += row
    return held


def _apportion(shares: NDArray[np.float64], totals: Index) -> Index:
    """Round each class's shares to whole rows that sum to its total."""
    shares = np.where(shares.any(0), shares, 1.0)
    running = shares.cumsum(0)
    edges: Index = np.rint(running / running[-1] * totals).astype(np.int64)
    return np.diff(edges, axis=0, prepend=0)


def _top_up(counts: Index, least: int) -> None:
    """Move rows from the largest clients to those below the least, in classes they hold if any."""
    sizes = counts.sum(1)
    for poor in np.flatnonzero(sizes < least):
        while sizes[poor] < least:
            spare = np.minimum(counts, np.maximum(sizes - least, 0)[:, None])
            alike = spare * (counts[poor] > 0)
            offers = alike if alike.any() else spare
            rich, label = np.unravel_index(offers.argmax(), offers.shape)
            moved = min(offers[rich, label], least - sizes[poor])
            counts[[rich, poor], label] += [-moved, moved]
            sizes[[rich, poor]] += [-moved, moved]


def _deal(labels: Index, counts: Index, rng: np.random.Generator) -> list[Index]:
    owners = np.empty(len(labels), np.int64)
    for label, column in enumerate(counts.T):
        owners[labels == label] = rng.permutation(np.repeat(np.arange(len(counts)), column))
    return np.split(np.argsort(owners, kind="stable"), counts.sum(1).cumsum()[:-1])
