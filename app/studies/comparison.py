"""A grid of settings times seeds."""

import hashlib
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedpareto.backends.inspection import with_clients
from fedpareto.backends.remote import Listener
from fedpareto.core.errors import UserError
from fedpareto.core.settings.experiment import load_experiment
from fedpareto.core.settings.export import changed
from fedpareto.core.settings.overrides import split_assignment, split_values
from fedpareto.core.storage import make_folder, write_json
from fedpareto.predicting.spreadsheets import write_csv
from fedpareto.report import write_report
from fedpareto.report.tabulation import COMPARISON, FIGURES, Cell, read_cells, table_of
from fedpareto.report.terminal import say, show_table

from .batch import MAX_RUNS, claim_study, run_all, unfinished, with_studys_settings


def compare(
    file: Path,
    changes: Sequence[str],
    out: Path,
    vary: Sequence[str],
    seeds: int,
    listener: Listener | None,
) -> None:
    grid = _grid(vary, seeds)
    claim_study(out, COMPARISON)
    runs, cells = {}, []
    for values in itertools.product(*grid.values()):
        settings = dict(zip(grid, values, strict=True))
        varied = [f"{key}={value}" for key, value in settings.items()]
        experiment = load_experiment(file, [*changes, *varied])
        experiment = experiment if listener else with_clients(experiment)
        folders = []
        for seed in range(experiment.seed, experiment.seed + seeds):
            folders.append(f"runs/{_slug(settings)}/seed-{seed}")
            runs[out / folders[-1]] = changed(experiment, seed=seed)
        cells.append({"settings": settings, "runs": folders})
    left = unfinished(with_studys_settings(runs, out.glob("runs/*/*")))
    make_folder(out)
    write_json(out / COMPARISON, {"cells": cells})
    say(f"{len(runs)} runs, of which {len(runs) - len(left)} are done.")
    run_all(left, out, listener)

    results = read_cells(out)
    write_csv(out / "comparison.csv", _csv_rows(list(grid), results))
    header, rows = table_of(results)
    show_table(header, rows, text_columns=len(header) - 3)
    say(f"The figures are in {out / 'comparison.csv'}, and the report is {write_report(out)}")


def _grid(vary: Sequence[str], seeds: int) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for key, text in map(split_assignment, vary):
        values = list(dict.fromkeys(split_values(text)))
        if key in grid or not all(values):
            raise UserError(f"Give --vary {key} once, with its values between commas.")
        grid[key] = values
    if (count := seeds * math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise UserError(f"This grid has {count:,} runs, and the limit is {MAX_RUNS:,}.")
    return grid


def _slug(settings: Mapping[str, str]) -> str:
    """Name a folder readably, and uniquely whatever the values hold."""
    words = re.sub(r"[^\w.+]+", "-", "-".join(settings.values()), flags=re.ASCII).strip("-.")
    digest = hashlib.blake2b(ascii(sorted(settings.items())).encode(), digest_size=4).hexdigest()
    return f"{words[:60] or 'base'}-{digest}"


def _csv_rows(keys: list[str], cells: Sequence[Cell]) -> list[list[object]]:
    rows: list[list[object]] = [
        [*keys, "model", "objective", "split", "metric", *FIGURES, "seeds", "diverged"]
    ]
    for cell in cells:
        counts = [len(cell.summaries), cell.diverged]
        for result in cell.results():
            figures = [result.figures[figure] for figure in FIGURES]
            rows.append(
                [
                    *cell.settings.values(),
                    result.model,
                    result.objective,
                    result.split,
                    result.metric,
                    *figures,
                    *counts,
                ]
            )
        if not cell.summaries:
            rows.append([*cell.settings.values(), *[""] * (4 + len(FIGURES)), *counts])
    return rows
