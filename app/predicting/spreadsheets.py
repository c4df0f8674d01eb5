"""Writing CSV that is safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

from fedpareto.core.errors import UserError
from fedpareto.core.storage import draft_of, owners_only

_NUMBER = re.compile(r"[+-]?[\d.,]+([eE][+-]?\d+)?")


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Write the rows, or leave the file as it was. Text that would be a formula gets a `'`."""
    draft = draft_of(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)
        with open(draft, "w", newline="", encoding="utf-8", opener=owners_only) as file:
            csv.writer(file).writerows(map(_as_text, row) for row in rows)
        draft.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        if draft.is_file():
            draft.unlink()


def _as_text(cell: object) -> object:
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return cell if _NUMBER.fullmatch(cell.strip()) else f"'{cell}"
    return cell
