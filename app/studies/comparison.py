"""A grid of settings times seeds. With tuning, each of those first chooses one key's value."""

import hashlib
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedpareto.core.errors import UserError
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import changed
from fedpareto.core.settings.overrides import parse_value
from fedpareto.core.storage import make_folder, read_json, write_json
from fedpareto.predicting.spreadsheets import write_csv
from fedpareto.report import write_report
from fedpareto.report.tabulation import (
    COMPARISON,
    FIGURES,
    Cell,
    further_tables,
    read_cells,
    table_of,
)
from fedpareto.report.terminal import complain, say, show_table
from fedpareto.server.folder import SUMMARY

from .batch import MAX_RUNS, Venue, claim_study, with_studys_settings
from .space import tuning_choices
from .template import Assignments, Choices, Template, choices_of, pairs_of, require_count
from .validation import (
    least_of,
    require_exact_losses,
    validation_losses,
    warn_of_the_agreement,
    with_validation_rows,
)


@dataclass(frozen=True)
class _Setting:
    """One cell of the grid. Each seed has a folder under `out` for each value that it tries."""

    texts: dict[str, str]
    seeds: list[dict[str, str]]


def compare(
    template: Template, out: Path, venue: Venue, *, vary: Assignments, seeds: int, tune: Assignments
) -> None:
    grid = _grid(vary, seeds)
    key, given = _tuned(tune, grid)
    claim_study(out, COMPARISON)
    _require_same_tuning(out, key)
    if key:
        template = with_validation_rows(template, [key], on_sites=venue.is_remote)
    runs: dict[Path, Experiment] = {}
    settings = []
    for texts in itertools.product(*grid.values()):
        named = dict(zip(grid, texts, strict=True))
        cell = template.changed((name, grid[name][text]) for name, text in named.items())
        tries = _tries(cell, key, given, venue) if key else {"": cell.experiment()}
        setting = _Setting(named, [{} for _ in range(seeds)])
        for text, experiment in tries.items():
            experiment = venue.ready(experiment)
            slug = _slug(named | {key: text} if key else named)
            for seed, folders in enumerate(setting.seeds, experiment.seed):
                folders[text] = f"runs/{slug}/seed-{seed}"
                runs[out / folders[text]] = changed(experiment, seed=seed)
        _require_few(len(runs))
        settings.append(setting)

    left = venue.unfinished(with_studys_settings(runs, out.glob("runs/*/*")))
    make_folder(out)
    cells = [{"settings": own.texts, "runs": [] if key else _untuned(own)} for own in settings]
    write_json(out / COMPARISON, {"cells": cells, "tune": key})
    say(f"{len(runs)} runs, of which {len(runs) - len(left)} are done.")
    venue.run_all(left, out, reports=not key)
    if key:
        cells = [_choose(own, key, out) for own in settings]
        write_json(out / COMPARISON, {"cells": cells, "tune": key})
    _conclude(out)


def _grid(vary: Assignments, seeds: int) -> dict[str, Choices]:
    require_count("seeds", seeds, 1, MAX_RUNS)
    grid: dict[str, Choices] = {}
    for key, listed in pairs_of(vary):
        if key in grid:
            raise UserError(f"Give --vary {key} once, with its values between commas.")
        grid[key] = choices_of(key, listed)
    _require_few(seeds * math.prod(map(len, grid.values())))
    return grid


def _require_few(runs: int) -> None:
    if runs > MAX_RUNS:
        raise UserError(f"This grid has at least {runs:,} runs, and the limit is {MAX_RUNS:,}.")


def _tuned(tune: Assignments, grid: Mapping[str, Choices]) -> tuple[str, Any]:
    """Return the key to tune, which may be empty, and any values that were given for it."""
    pairs: list[tuple[str, Any]] = list(tune.items()) if isinstance(tune, Mapping) else []
    if not isinstance(tune, Mapping):
        for text in [tune] if isinstance(tune, str) else tune or ():
            pairs += pairs_of(text) if "=" in text else [(text.strip(), None)]
    if len(pairs) > 1:
        raise UserError("compare tunes one key. For more, use search.")
    key, given = pairs[0] if pairs else ("", None)
    if key in grid:
        raise UserError(f"Give {key} to --vary or to --tune, and not to both.")
    return key, given


def _require_same_tuning(out: Path, key: str) -> None:
    """A tuned study sets validation rows aside, so its runs are not those of another."""
    before = read_json(out / COMPARISON).get("tune", "") if (out / COMPARISON).exists() else key
    if before != key:
        how = f"with --tune {before}" if before else "without --tune"
        raise UserError(f"{out} holds a comparison made {how}. Choose another --out.")


def _tries(cell: Template, key: str, given: Any, venue: Venue) -> dict[str, Experiment]:
    base = cell.experiment()
    choices = tuning_choices(key, given, base)
    tries = {}
    for text, value in choices.items():
        try:
            tries[text] = cell.changed([(key, value)]).experiment()
        except UserError:
            if given is not None:  # else the default range only reaches past the key's limits
                raise
    for experiment in tries.values():
        require_exact_losses(experiment)
    if venue.is_remote:
        warn_of_the_agreement(base, next(iter(tries.values())))
    return tries


def _untuned(setting: _Setting) -> list[str]:
    return [folders[""] for folders in setting.seeds]


def _choose(setting: _Setting, key: str, out: Path) -> dict[str, Any]:
    """Each seed chooses for itself, since its validation rows may be another seed's test rows."""
    chosen = []
    for folders in setting.seeds:
        found = {t: validation_losses(read_json(out / run / SUMMARY)) for t, run in folders.items()}
        finished = {text: losses for text, losses in found.items() if losses}
        chosen.append(least_of(finished) if finished else next(iter(folders)))
    runs = [folders[text] for folders, text in zip(setting.seeds, chosen, strict=True)]
    for run in runs:
        write_report(out / run)
    tried = list(setting.seeds[0])
    is_range = all(type(parse_value(text)) in (int, float) for text in tried)
    tried.sort(key=float if is_range else lambda text: 0)
    if is_range and len(tried) > 2 and {tried[0], tried[-1]} & set(chosen):
        where = "".join(f" with {name}={text}" for name, text in setting.texts.items())
        complain(
            "warning",
            f"The best {key}{where} is at an end of those tried, {tried[0]} to {tried[-1]}. A "
            "wider range may do better.",
        )
    return {"settings": setting.texts, "runs": runs, "tuned": {key: chosen}, "tried": setting.seeds}


def _conclude(out: Path) -> None:
    cells = read_cells(out)
    rows = rows_of(cells)
    write_csv(out / "comparison.csv", [list(rows[0]), *(row.values() for row in rows)])
    header, lines = table_of(cells)
    show_table(header, lines, text_columns=len(header) - 3)
    for _, header, lines in further_tables(cells):
        show_table(header, lines)
    say(f"The figures are in {out / 'comparison.csv'}, and the report is {write_report(out)}")


def _slug(settings: Mapping[str, str]) -> str:
    """Name a folder readably, and uniquely whatever the values hold."""
    words = re.sub(r"[^\w.+]+", "-", "-".join(settings.values()), flags=re.ASCII).strip("-.")
    digest = hashlib.blake2b(ascii(sorted(settings.items())).encode(), digest_size=4).hexdigest()
    return f"{words[:60] or 'base'}-{digest}"


def rows_of(cells: Sequence[Cell]) -> list[dict[str, Any]]:
    """Give a row for each setting, model, objective, split and metric."""
    has_delta_m = any(cell.delta_m is not None for cell in cells)
    rows = []
    for cell in cells:
        names = ("model", "objective", "split", "metric")
        found = [
            {name: getattr(result, name) for name in names}
            | {figure: result.figures[figure] for figure in FIGURES}
            for result in cell.results()
        ]
        common: dict[str, Any] = {"seeds": len(cell.summaries), "diverged": cell.diverged}
        common |= {"delta_m": cell.delta_m} if has_delta_m else {}
        common |= {
            key: " ".join(chosen if len(set(chosen)) > 1 else chosen[:1])
            for key, chosen in cell.tuned.items()
        }
        for figures in found or [dict.fromkeys((*names, *FIGURES))]:
            rows.append(cell.settings | figures | common)
    return rows
