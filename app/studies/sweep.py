"""The Pareto front: from a run for each preference, or from one run for all of them."""

import math
import shlex
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedpareto import pareto
from fedpareto.backends.inspection import inspect
from fedpareto.core.callback import training_losses
from fedpareto.core.errors import UserError, listing
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.work import MOST_FRONT_POINTS
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import changed, given
from fedpareto.core.storage import draft_of, make_folder, read_json, write_json
from fedpareto.core.stored_settings import read_stored
from fedpareto.privacy.choice import protection_of
from fedpareto.report import write_report
from fedpareto.report.front import FRONT, NOISY, table_of
from fedpareto.report.front_control import pick_command
from fedpareto.report.terminal import say, show_table
from fedpareto.server.folder import EXPERIMENT, POINTS, SUMMARY, TASK
from fedpareto.strategies.base import algorithm_of
from fedpareto.strategies.maths.preferences import spread_preferences
from fedpareto.strategies.multigradient import MultiGradient
from fedpareto.strategies.rules.base import TowardIdeal
from fedpareto.strategies.rules.minnorm import MinNormRule
from fedpareto.strategies.starvation import is_about_starvation

from .batch import Venue, claim_study, with_studys_settings
from .picking import ONE_RUN, write_point
from .template import Assignments, pairs_of, require_count, value_of

DEFAULT_POINTS, MOST_POINTS = 11, 1000
MOST_FOR_HYPERVOLUME = 10


class _Point(NamedTuple):
    """A trained point. Its `figures` are nested by objective, split and metric."""

    folder: Path
    preference: dict[str, float]
    figures: dict[str, Any]


def front(
    experiment: Experiment,
    out: Path,
    venue: Venue,
    *,
    points: int,
    reference: Assignments,
    one_run: bool,
) -> None:
    require_count("points", points, 2, MOST_FRONT_POINTS if one_run else MOST_POINTS)
    is_exact = protection_of(ClientJob.of(experiment)).gives_exact_figures
    if not (is_exact or one_run):
        raise UserError(
            "With privacy.epsilon, a run for each point would spend ε again and again. Add "
            "--one-run."
        )
    experiment = _with_a_rule_to_sweep(experiment, is_exact)
    claim_study(out, FRONT)
    if any(out.glob("point-*")) and one_run != (out / ONE_RUN).exists():
        other = "without" if one_run else "with"
        raise UserError(f"{out} holds a front made {other} --one-run. Choose another --out.")
    if venue.is_remote and (experiment.data.is_table or experiment.data.source == "python"):
        names = list(experiment.objectives)  # the data is at the sites
    else:
        experiment = replace(venue, listener=None).ready(experiment)
        names = venue.simulating(_objectives_of, experiment)
    if experiment.data.is_per_client:
        names = sorted(experiment.client_names or ())
    if len(names) < 2:
        raise UserError(f"A front needs two objectives, and this experiment has only {names[0]}.")
    corner = _given_corner(reference, names, experiment)

    venue = replace(venue, is_expected=is_about_starvation)  # as each end of a front is
    folders = [out / f"point-{at:0{len(str(points))}}" for at in range(1, points + 1)]
    if one_run:
        learnt = _learn_in_one_run(experiment, folders, out, venue)
    else:
        learnt = _learn_each_point(experiment, folders, out, venue, names)
    by_rows = algorithm_of(experiment).averaging.by_rows
    found = _measure(learnt, names, corner, split="train" if is_exact else "test", by_rows=by_rows)
    write_json(out / FRONT, found | {"one_run": one_run})
    _conclude(found, out)


def _objectives_of(experiment: Experiment) -> list[str]:
    return inspect(experiment).objectives


def _with_a_rule_to_sweep(experiment: Experiment, is_exact: bool) -> Experiment:
    algorithm = algorithm_of(experiment)
    if experiment.model.is_additive:
        raise UserError(
            "Model additive learns each label by itself, so it has no trade-off and no front. "
            "Choose a model with shared layers, such as mlp."
        )
    if isinstance(algorithm, MultiGradient):
        if isinstance(algorithm.weighting, MinNormRule):
            rule = "chebyshev" if is_exact else "linear"
            say(f"Rule min-norm takes no preference, so the front uses {rule}.")
            settings = given(experiment)
            table = settings.get("strategy", {})
            kept = {key: own for key, own in table.items() if key not in MinNormRule.model_fields}
            return Experiment(**settings | {"strategy": kept | {"rule": rule}})
        if algorithm.weighting.reads_preference:
            return experiment
    raise UserError(
        "front needs a strategy that weighs objectives, such as fsmgda, with a strategy.rule that "
        "reads a preference: linear, chebyshev, wc-mgda, global-criterion, or your own with the "
        "parameter `preference`."
    )


def _learn_each_point(
    experiment: Experiment, folders: list[Path], out: Path, venue: Venue, names: list[str]
) -> list[_Point]:
    if len(names) <= len(folders) and _lacks_an_ideal(experiment, out):
        ideal = _least_losses(experiment, out, venue, names)
        experiment = changed(experiment, strategy={"ideal": ideal})
    preferences = spread_preferences(len(names), len(folders)).tolist()
    runs = {
        folder: changed(
            experiment,
            strategy={"preference": dict(zip(names, row, strict=True)), "front_points": 0},
        )
        for folder, row in zip(folders, preferences, strict=True)
    }
    _run(venue.unfinished(with_studys_settings(runs, out.glob("point-*"))), out, venue)
    summaries = {folder: read_json(folder / SUMMARY) for folder in runs}
    return [
        _Point(folder, dict(runs[folder].strategy)["preference"], summary["global"])
        for folder, summary in summaries.items()
        if summary["status"] == "finished"
    ]


def _lacks_an_ideal(experiment: Experiment, out: Path) -> bool:
    """A front that has points already keeps their ideal. Fonseca–Fleming's is known to be 0."""
    algorithm = algorithm_of(experiment)
    return (
        isinstance(algorithm, MultiGradient)
        and isinstance(algorithm.weighting, TowardIdeal)
        and not algorithm.weighting.ideal
        and experiment.data.source != "fonseca-fleming"
        and not any(out.glob(f"point-*/{TASK}"))
    )


def _least_losses(
    experiment: Experiment, out: Path, venue: Venue, names: list[str]
) -> dict[str, float]:
    """Train for each objective alone. Measured from 0, many preferences would meet at one end."""
    runs = {
        out / f"ideal-{at}": changed(
            experiment,
            baselines=[],
            strategy={
                "preference": {other: float(other == name) for other in names},
                "front_points": 0,
            },
        )
        for at, name in enumerate(names, 1)
    }
    venue = replace(venue, is_expected=lambda warning: True)
    _run(venue.unfinished(with_studys_settings(runs, runs)), out, venue)
    by_rows = algorithm_of(experiment).averaging.by_rows
    least = {}
    for name, folder in zip(names, runs, strict=True):
        summary = read_json(folder / SUMMARY)
        losses = training_losses(summary, by_rows) if summary["status"] == "finished" else {}
        least[name] = losses.get(name, 0.0)
    return least


def _learn_in_one_run(
    experiment: Experiment, folders: list[Path], out: Path, venue: Venue
) -> list[_Point]:
    """The figures are that run's. A point's folder is written once, and is then the user's."""
    source = out / ONE_RUN
    rounds = 2 * experiment.rounds
    if (source / POINTS).exists() and read_stored(source).rounds != rounds:
        raise UserError(
            f"{out} holds a front with rounds = {read_stored(source).rounds // 2}, whose steps "
            "have died down. For other rounds, choose another --out."
        )
    strategy = {"front_points": len(folders), "preference": {}}
    runs = {source: changed(experiment, rounds=rounds, strategy=strategy)}
    _run(venue.unfinished(with_studys_settings(runs, runs)), out, venue)
    if read_json(source / SUMMARY)["status"] != "finished":
        raise UserError("The front's run diverged. Lower local.lr or strategy.lr.")
    learnt = []
    for folder, point in zip(folders, read_json(source / POINTS)["points"], strict=True):
        if not folder.exists():
            shutil.rmtree(draft_of(folder), ignore_errors=True)
            write_point(source, point, draft_of(folder))
            draft_of(folder).rename(folder)
        learnt.append(_Point(folder, point["preference"], point["figures"].get("global", {})))
    return learnt


def _run(left: dict[Path, Experiment], out: Path, venue: Venue) -> None:
    make_folder(out)
    if left:
        write_json(out / FRONT, {"points": []})
    replace(venue, on_all_cores=venue.on_all_cores and len(left) > 1).run_all(left, out)


def _conclude(found: dict[str, Any], out: Path) -> None:
    show_table(*table_of(found))
    if found["hypervolume"] is not None:
        say(f"Hypervolume {found['hypervolume']:.3g}.")
    if found["split"] == "test":
        say(NOISY)
    say(f"The report is {write_report(out)}")
    point = found["points"][len(found["points"]) // 2]
    say(f"To take a point: {pick_command(out, point['preference'])}")
    middle = out / Path(point["run"]).name
    command = ["fedpareto", "run", str(middle / EXPERIMENT), "--out", "DIR"]
    say(
        f"To go on from a point: {shlex.join([*command, '--set', f'start_from={middle}'])} "
        "--set strategy.preference.NAME=WEIGHT, for each weight to change. Only their ratios count."
    )


def _given_corner(
    reference: Assignments, names: list[str], experiment: Experiment
) -> list[float] | None:
    if not reference:
        return [1.0, 1.0] if experiment.data.source == "fonseca-fleming" else None
    given = {name: value_of(loss) for name, loss in pairs_of(reference)}
    numeric = all(isinstance(loss, int | float) and math.isfinite(loss) for loss in given.values())
    if set(given) != set(names) or not numeric:
        raise UserError(
            f"Give --reference OBJECTIVE=LOSS, with a number, for each of {listing(names)}."
        )
    return [given[name] for name in names]


def _losses_of(point: _Point, split: str, by_rows: bool) -> dict[str, float]:
    if split == "train":
        return training_losses({"global": point.figures}, by_rows)
    figures = {name: by_split[split] for name, by_split in point.figures.items()}
    return {name: own["loss"]["pooled"] for name, own in figures.items() if "loss" in own}


def _measure(
    learnt: Iterable[_Point],
    names: list[str],
    corner: list[float] | None,
    *,
    split: str,
    by_rows: bool,
) -> dict[str, Any]:
    points: list[dict[str, Any]] = []
    for own in learnt:
        losses = _losses_of(own, split, by_rows)
        if losses.keys() == set(names):
            points.append(
                {
                    "preference": own.preference,
                    "losses": {name: losses[name] for name in names},
                    "run": str(own.folder.absolute()),
                    "figures": own.figures,
                }
            )
    if not points and split == "test":
        raise UserError(
            "The noise hides the losses of every point. `pick` still gives their models. "
            "Another front needs fewer --points, or more test rows."
        )
    if not points:
        raise UserError("Every point of the front diverged. Lower local.lr or strategy.lr.")
    rows = np.array([list(point["losses"].values()) for point in points])
    for point, optimal in zip(points, pareto.non_dominated(rows), strict=True):
        point["dominated"] = not optimal
    ideal, nadir = pareto.ideal(rows), pareto.nadir(rows)
    corner = corner or (nadir + 0.1 * np.where(nadir > ideal, nadir - ideal, abs(nadir))).tolist()
    exact = len(names) <= MOST_FOR_HYPERVOLUME
    marks = {"ideal": ideal.tolist(), "nadir": nadir.tolist(), "reference": corner}
    return {
        "points": points,
        "split": split,
        **{key: dict(zip(names, values, strict=True)) for key, values in marks.items()},
        "hypervolume": pareto.hypervolume(rows, corner) if exact else None,
    }
