"""A search for the settings whose validation losses no others dominate, on Optuna."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedpareto import pareto
from fedpareto.core.errors import UserError, suggest
from fedpareto.core.settings import Experiment
from fedpareto.core.storage import make_folder, read_json, write_json
from fedpareto.report import write_report
from fedpareto.report.search import SEARCH, table_of
from fedpareto.report.terminal import complain, say, show_table
from fedpareto.server.folder import SUMMARY

from .batch import MAX_RUNS, Venue, claim_study, with_studys_settings
from .sampling import SAMPLERS, Space, Trial, propose
from .space import Range, dimension_of
from .template import Assignments, Template, pairs_of, require_count
from .validation import (
    require_exact_losses,
    validation_losses,
    warn_of_the_agreement,
    with_validation_rows,
)


def search(
    template: Template,
    out: Path,
    venue: Venue,
    *,
    space: Assignments,
    trials: int,
    sampler: str | None,
) -> None:
    """Trials run one after another, since each is proposed from those before it."""
    if sampler not in (None, *SAMPLERS):
        raise UserError(f"There is no sampler {sampler!r}.{suggest(str(sampler), SAMPLERS)}")
    require_count("trials", trials, 1, MAX_RUNS)
    claim_study(out, SEARCH)
    dimensions = _space(space, template.experiment())
    template = with_validation_rows(template, dimensions, on_sites=venue.is_remote)
    _require_valid_values(template, dimensions, venue)
    if find_spec("optuna") is None:
        raise UserError("search needs Optuna. Install it with: pip install '.[search]'")

    record = _record(out, dimensions, sampler)
    done: list[Trial] = record["trials"]
    seed = template.experiment().seed
    for trial in (trial for trial in done if trial["status"] != "refused"):
        if _run_of(trial, template, dimensions, out, venue):
            raise UserError(f"The trials in {out} had other rounds. Choose another --out.")
    make_folder(out)
    write_json(out / SEARCH, record)
    say(f"{trials} trials, of which {min(len(done), trials)} are done.")
    while len(done) < trials:
        trial = propose(dimensions, done, sampler=record["sampler"], seed=seed)
        trial["run"] = str((out / f"trial-{len(done) + 1}").absolute())
        same = next((own for own in done if own["proposal"] == trial["proposal"]), None)
        if same:  # it would be the very same run
            done.append(same | {"generation": trial["generation"]})
        else:
            done.append(trial | _outcome(trial, template, dimensions, out, venue))
        _mark_dominated(done)
        write_json(out / SEARCH, record)
        say(f"trial {len(done)}/{trials} {done[-1]['status']}")

    show_table(*table_of(record), text_columns=1 + len(dimensions))
    best = [out / Path(trial["run"]).name for trial in done if not trial["dominated"]]
    for run in dict.fromkeys(best):
        write_report(run)
    say(f"The report is {write_report(out)}")
    if not best:
        raise UserError("No trial has finished. Lower the range of local.lr or strategy.lr.")


def _space(space: Assignments, experiment: Experiment) -> Space:
    pairs = pairs_of(space)
    dimensions = {key: dimension_of(key, given, experiment) for key, given in pairs}
    if not pairs or len(dimensions) < len(pairs):
        raise UserError("Give each key to search once, as --space KEY=LOW:HIGH or --space KEY=A,B.")
    return dimensions


def _require_valid_values(template: Template, space: Space, venue: Venue) -> None:
    """Try each choice and each end of a range, so that a slip costs no run."""
    values = {
        key: [own.low, own.high] if isinstance(own, Range) else list(own.values())
        for key, own in space.items()
    }
    others = template.changed((key, own[-1]) for key, own in values.items())
    for key, value in ((key, value) for key, own in values.items() for value in own):
        try:
            experiment = template.changed([(key, value)]).experiment()
        except UserError:  # it may need the other keys, as a preference of 0 does
            experiment = others.changed([(key, value)]).experiment()
        require_exact_losses(experiment)
        if venue.is_remote:
            warn_of_the_agreement(template.experiment(), experiment)


def _record(out: Path, space: Space, sampler: str | None) -> dict[str, Any]:
    """Return the search so far. One that goes on must have the same space."""
    texts = {key: own.text if isinstance(own, Range) else list(own) for key, own in space.items()}
    if not (out / SEARCH).exists():
        return {"space": texts, "sampler": sampler, "trials": []}
    stored = read_json(out / SEARCH)
    if stored["space"] != texts:
        raise UserError(f"{out} holds a search with another --space. Choose another --out.")
    stored["sampler"] = sampler or stored["sampler"]
    for trial in stored["trials"]:  # the folder may have moved
        trial["run"] = str((out / Path(trial["run"]).name).absolute())
    return stored


def _experiment_of(trial: Trial, template: Template, space: Space) -> Experiment:
    values = [
        (key, own if isinstance(dimension, Range) else dimension[own])
        for key, dimension in space.items()
        for own in [trial["proposal"][key]]
    ]
    return template.changed(values).experiment()


def _run_of(
    trial: Trial, template: Template, space: Space, out: Path, venue: Venue
) -> dict[Path, Experiment]:
    """Return the trial's run by its folder, unless that has ended."""
    runs = {out / Path(trial["run"]).name: venue.ready(_experiment_of(trial, template, space))}
    own = [path for path in runs if path.exists()]
    return venue.unfinished(with_studys_settings(runs, own or out.glob("trial-*")))


def _outcome(
    trial: Trial, template: Template, space: Space, out: Path, venue: Venue
) -> dict[str, Any]:
    try:
        require_exact_losses(_experiment_of(trial, template, space))
    except UserError as error:  # each value is valid by itself, and these are not together
        complain("warning", str(error))
        return {"status": "refused", "losses": None}
    for path, experiment in _run_of(trial, template, space, out, venue).items():
        venue.run_one(experiment, path, report=False)
    summary = read_json(Path(trial["run"]) / SUMMARY)
    return {"status": summary["status"], "losses": validation_losses(summary)}


def _mark_dominated(trials: list[Trial]) -> None:
    finished = [trial for trial in trials if trial["losses"]]
    for trial in trials:
        trial["dominated"] = True
    if not finished:
        return
    names = list(finished[0]["losses"])
    if any(trial["losses"].keys() != set(names) for trial in finished):
        raise UserError("The trials have different objectives, so they cannot be compared.")
    rows = [[trial["losses"][name] for name in names] for trial in finished]
    for trial, is_best in zip(finished, pareto.non_dominated(rows), strict=True):
        trial["dominated"] = not is_best
