"""Writing a draft's values and comments into TOML tables."""

import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import tomlkit
from tomlkit import TOMLDocument
from tomlkit.items import Item, Table

from fedpareto.core.errors import printable
from fedpareto.core.settings.sections import Data


def put(table: Table, entries: Mapping[str, Any], remark: str = "") -> None:
    """Add each entry on a line of its own, with a remark at its end."""
    for key, value in entries.items():
        item = _item(value)
        if remark:
            item.comment(remark)
            item.trivia.comment_ws = "   "
        table.add(key, item)


def note(container: Table | TOMLDocument, text: str) -> None:
    """Add a comment on lines of its own. The text may come from a site, so it is made plain."""
    for line in textwrap.wrap(printable(text, 5000), 98, subsequent_indent="  "):
        container.add(tomlkit.comment(line))


def as_text(document: TOMLDocument, disagreements: Iterable[str] = ()) -> str:
    """Return the file, with the sites' disagreements at its top."""
    top = tomlkit.document()
    for text in disagreements:
        if not top.body:
            note(top, "Where the sites disagree:")
        note(top, f"- {text}")
    if top.body:
        top.add(tomlkit.nl())
    return top.as_string() + document.as_string()


def line_for_missing(data: Data, column: str, code: int) -> str:
    """Write the line of `data.missing` that adds a code for one column to what the file has."""
    marks: dict[str, list[Any]] = {key: own for key, own in data.missing_by_column.items() if own}
    marks[column] = [*marks.get(column, ()), code]
    return f"missing = {_item(marks).as_string()}"


def _item(value: Any) -> Item:
    if isinstance(value, Mapping):
        table = tomlkit.inline_table()
        table.update(value)
        return table
    item: Item = tomlkit.item(value)
    return item
