"""A site's note of the rows that it has trained on, so that no later figure comes from them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from fedpareto.core.storage import blaming, read_notes, read_tensors, tensor_bytes
from fedpareto.data.rows import Rows
from fedpareto.data.tables.fingerprints import Fingerprints, TrainedRows, digests_of
from fedpareto.objectives.arrays import Flags

ROWS = "rows.safetensors"
_PLACES = (ROWS, f"*/{ROWS}", f"runs/*/{ROWS}", f"*/runs/*/{ROWS}")


def note_of(
    file: Path,
    fingerprints: Fingerprints,
    train: Rows,
    *,
    run: str,
    site: str,
    on_change: Callable[[TrainedRows], None],
) -> bytes | None:
    """Return the new content of a site's note, or None if the `file` has these rows already."""
    rows = fingerprints[train.index]
    now = TrainedRows(rows, train.people, digests_of(rows, fingerprints))
    if file.exists() and read_notes(file)["run"] == run:
        if now.digests <= set(read_notes(file)["digests"]):
            return None
        before = _read(file)
        on_change(before)
        now = before.with_more(now)
    tensors = {"rows": now.rows.view(np.int32), "people": now.people.astype(np.int32)}
    notes = {"run": run, "site": site, "digests": sorted(now.digests)}
    return tensor_bytes({key: torch.from_numpy(own) for key, own in tensors.items()}, notes)


@dataclass(frozen=True)
class EarlierRows:
    """What some runs have trained on, as far as the notes of these `sites` tell."""

    by_run: Sequence[TrainedRows]
    sites: Mapping[str, Sequence[TrainedRows]]

    @classmethod
    def found_in(cls, folders: Iterable[Path], runs: Collection[str]) -> "EarlierRows":
        """Each folder is a state folder, or holds some."""
        files = {f.resolve() for own in folders for place in _PLACES for f in own.glob(place)}
        by_run: dict[str, list[TrainedRows]] = {}
        sites: dict[str, list[TrainedRows]] = {}
        for file in sorted(files):
            notes = read_notes(file)
            if notes["run"] in runs:
                trained = _read(file)
                by_run.setdefault(notes["run"], []).append(trained)
                sites.setdefault(notes["site"], []).append(trained)
        return cls(list(map(TrainedRows.together, by_run.values())), sites)

    def among(self, rows: Fingerprints) -> Flags:
        flagged = np.zeros(len(rows), bool)
        for trained in self.by_run if len(rows) else ():
            flagged |= trained.among(rows)
        return flagged

    def of_known_people(self, rows: Fingerprints, sites: Iterable[str]) -> Flags:
        """Flag the rows whose `data.group` one of these sites has trained on."""
        flagged = np.zeros(len(rows), bool)
        for site in sites:
            for trained in self.sites.get(site, ()):
                flagged |= trained.has_people_of(rows)
        return flagged


def _read(file: Path) -> TrainedRows:
    tensors, notes = read_tensors(file)
    with blaming(file):
        return TrainedRows(
            rows=tensors["rows"].numpy().view(np.uint32),
            people=tensors["people"].numpy().astype(np.int64),
            digests=frozenset(notes["digests"]),
        )
