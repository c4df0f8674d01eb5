"""Joining items into a batch in which each is what it would be alone."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import default_collate

from fedpareto.data.rows import FromDataset, Store


def only_alike(store: Store) -> Store:
    """Return the store such that taking items of different forms together is an error.

    torch gives a batch the keys of its first item, and the widest of its items' types. So one item
    could change all the others.
    """
    if isinstance(store, FromDataset) and store.collate is None and not store.stackable:
        return replace(store, collate=_collate)
    return store


def _collate(items: list[Any]) -> Any:
    form = _form(items[0])
    if any(_form(item) != form for item in items[1:]):
        raise ValueError("The items differ in their keys or types.")
    return default_collate(items)


def _form(item: Any) -> object:
    if isinstance(item, tuple | list):
        return type(item), [_form(part) for part in item]
    if isinstance(item, Mapping):
        return type(item), {key: _form(part) for key, part in item.items()}
    return type(item), getattr(item, "dtype", None)
