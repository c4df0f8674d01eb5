"""Where the settings look up the names that an experiment file may use.

Each higher folder has its own table in a `registry.py`, and enters it here when `fedpareto` is
imported. A line gives a name and the import path of its code, which is loaded when it is needed.
"""

import functools
import pkgutil
from collections.abc import Mapping
from typing import Any, NamedTuple


class SourceEntry(NamedTuple):
    """A data source's code, and the keys of [data] that it reads. Its file may need torch."""

    code: str
    reads: str = ""


TABLES: dict[str, Mapping[str, str]] = {}
"""By kind of part, such as "strategy" or "rule", the import path for each name."""
USERS_OWN: dict[str, str] = {}
"""By kind of part, the part that stands in for a user's function."""
SOURCES: dict[str, SourceEntry] = {}


def register(kind: str, table: Mapping[str, str], *, users_own: str | None = None) -> None:
    TABLES[kind] = table
    if users_own:
        USERS_OWN[kind] = users_own


def register_sources(table: Mapping[str, SourceEntry]) -> None:
    SOURCES.update(table)


def load(code: str) -> Any:
    return pkgutil.resolve_name(f"fedpareto.{code}")


@functools.cache
def find(kind: str, name: str) -> Any:
    """Load the code that a table has under this name."""
    return load(TABLES[kind][name])


@functools.cache
def fields_of(*kinds: str) -> dict[str, Any]:
    """Gather the settings of every part of these kinds. Parts that share a key must agree on it."""
    fields: dict[str, Any] = {}
    owners: dict[str, str] = {}
    for kind in kinds:
        for code in filter(None, [*TABLES[kind].values(), USERS_OWN.get(kind)]):
            for key, field in load(code).model_fields.items():
                if field.is_required() or key in ("name", "kind", "fraction"):
                    raise TypeError(
                        f"The key {key} of {code} needs a default, and a name that is free."
                    )
                if repr(fields.setdefault(key, field)) != repr(field):
                    raise TypeError(f"{code} and {owners[key]} give the key {key} two meanings.")
                owners.setdefault(key, code)
    return fields
