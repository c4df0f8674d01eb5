"""What `compare`, `front` and `search` return in Python."""

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpareto.core.settings.overrides import parse_value
from fedpareto.core.storage import read_json
from fedpareto.loading import Run
from fedpareto.report import front, search, tabulation
from fedpareto.report.frames import data_frame, table_html

from .comparison import rows_of
from .picking import pick
from .template import Template

if TYPE_CHECKING:
    import pandas


class Study(ABC):
    """A finished study. Its `path` holds report.html, and lasts as long as it and its runs do."""

    def __init__(self, path: Path, template: Template, keeps_alive: object = None) -> None:
        self.path = path.absolute()
        self._template = template
        self._scratch = keeps_alive

    def to_pandas(self) -> "pandas.DataFrame":
        """Return the study's results as a table. This needs pandas."""
        return data_frame(self._rows())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.path}>"

    def _repr_html_(self) -> str:
        return table_html([], *self._table())

    @abstractmethod
    def _rows(self) -> list[dict[str, Any]]: ...

    @abstractmethod
    def _table(self) -> tuple[list[str], list[list[str]]]: ...


class Comparison(Study):
    """`to_pandas` gives the rows of comparison.csv."""

    @property
    def cells(self) -> list[dict[str, Any]]:
        """As in comparison.json: each has its `settings`, and its `runs` as folders in `path`."""
        return list(read_json(self.path / tabulation.COMPARISON)["cells"])

    def _rows(self) -> list[dict[str, Any]]:
        keys = [*self.cells[0]["settings"], *self.cells[0].get("tuned", ())]
        rows = rows_of(tabulation.read_cells(self.path))
        return [row | {key: _as_cell(row[key]) for key in keys} for row in rows]

    def _table(self) -> tuple[list[str], list[list[str]]]:
        return tabulation.table_of(tabulation.read_cells(self.path))


class Front(Study):
    """`to_pandas` gives a row for each point, with `preference.NAME` and `loss.NAME`."""

    @property
    def points(self) -> list[dict[str, Any]]:
        """As in front.json: each has its `preference`, `losses`, `dominated` and `run`."""
        return list(read_json(self.path / front.FRONT)["points"])

    @property
    def hypervolume(self) -> float | None:
        volume: float | None = read_json(self.path / front.FRONT)["hypervolume"]
        return volume

    def pick(
        self, preference: Mapping[str, float], out: str | os.PathLike[str] | None = None
    ) -> Run:
        """Return the model for a preference, which has a number for each objective, as a `Run`.

        A front from one run has a model for any preference, and another only for its `points`.
        Without `out`, nothing is kept on disk.
        """
        scratch = tempfile.TemporaryDirectory() if out is None else None
        path = Path(scratch.name if scratch else out or "")
        experiment = pick(self.path, preference, path, code=self._template.experiment())
        return Run(path, experiment, scratch)

    def _rows(self) -> list[dict[str, Any]]:
        return [
            _prefixed("preference", point["preference"]) | _outcome(point) for point in self.points
        ]

    def _table(self) -> tuple[list[str], list[list[str]]]:
        return front.table_of(read_json(self.path / front.FRONT))


class Search(Study):
    """`to_pandas` gives a row for each trial, with its settings and each `loss.NAME`."""

    @property
    def trials(self) -> list[dict[str, Any]]:
        """As in search.json: each has its `settings`, `losses`, `dominated` and `run`."""
        return list(read_json(self.path / search.SEARCH)["trials"])

    def _rows(self) -> list[dict[str, Any]]:
        return [trial["settings"] | _outcome(trial) for trial in self.trials]

    def _table(self) -> tuple[list[str], list[list[str]]]:
        return search.table_of(read_json(self.path / search.SEARCH))


def _outcome(entry: Mapping[str, Any]) -> dict[str, Any]:
    losses = _prefixed("loss", entry["losses"] or {})
    return losses | {"dominated": entry["dominated"], "run": entry["run"]}


def _prefixed(prefix: str, by_objective: Mapping[str, float]) -> dict[str, Any]:
    return {f"{prefix}.{name}": number for name, number in by_objective.items()}


def _as_cell(text: str) -> Any:
    """A list or a table stays text, so that pandas can group by it."""
    value = parse_value(text)
    return text if isinstance(value, list | dict) else value
