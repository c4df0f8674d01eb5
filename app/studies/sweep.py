"""A sweep of preferences along the Pareto front."""

import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedpareto import pareto
from fedpareto.backends.inspection import inspect, with_clients
from fedpareto.backends.remote import Listener
from fedpareto.core import registry
from fedpareto.core.callback import training_losses
from fedpareto.core.errors import UserError, listing
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.seeds import generator
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import changed
from fedpareto.core.settings.overrides import parse_value, split_assignment
from fedpareto.core.storage import make_folder, read_json, write_json
from fedpareto.privacy.choice import protection_of
from fedpareto.report import write_report
from fedpareto.report.front import FRONT, table_of
from fedpareto.report.outcome import number
from fedpareto.report.terminal import say, show_table
from fedpareto.server.folder import EXPERIMENT, SUMMARY
from fedpareto.strategies.base import algorithm_of
from fedpareto.strategies.maths.minnorm import Floats
from fedpareto.strategies.multigradient import MultiGradient
from fedpareto.strategies.rules.minnorm import MinNormRule

from .batch import claim_study, run_all, unfinished, with_studys_settings

MARGIN = 0.1
"""The share of a preference that is spread evenly, so that no objective is given up wholly."""
MOST_FOR_HYPERVOLUME = 10


def front(
    experiment: Experiment,
    out: Path,
    count: int,
    reference: Sequence[str],
    listener: Listener | None,
) -> None:
    if not protection_of(ClientJob.of(experiment)).gives_exact_figures:
        raise UserError(
            "A front is drawn from training losses, which privacy.epsilon withholds. Use compare, "
            "with --vary on strategy.preference."
        )
    rule = _rule_to_sweep(experiment)
    claim_study(out, FRONT)
    if listener and (experiment.data.is_table or experiment.data.source == "python"):
        names = list(experiment.objectives)  # the data is at the sites
    else:
        experiment = with_clients(experiment)
        names = inspect(experiment).objectives
    if len(names) < 2:
        raise UserError(f"A front needs two objectives, and this experiment has only {names[0]}.")
    corner = _given_corner(reference, names, experiment)
    runs = {
        out / f"point-{at:0{len(str(count))}}": changed(
            experiment, strategy={"rule": rule, "preference": dict(zip(names, row, strict=True))}
        )
        for at, row in enumerate(preferences(len(names), count).tolist(), 1)
    }
    runs = with_studys_settings(runs, out.glob("point-*"))
    left = unfinished(runs)
    make_folder(out)
    if left:
        write_json(out / FRONT, {"points": []})
    run_all(left, out, listener)

    found = _measure(runs, names, corner)
    write_json(out / FRONT, found)
    show_table(*table_of(found))
    if found["hypervolume"] is not None:
        say(f"Hypervolume {number(found['hypervolume'])}.")
    say(f"The report is {write_report(out)}")
    middle = out / Path(found["points"][len(found["points"]) // 2]["run"]).name
    command = [
        "fedpareto",
        "run",
        middle / EXPERIMENT,
        "--out",
        "DIR",
        "--set",
        f"start_from={middle}",
    ]
    say(
        f"To go on from a point: {shlex.join(map(str, command))} "
        "--set strategy.preference.NAME=WEIGHT, for each weight to change. Only their ratios count."
    )


def _rule_to_sweep(experiment: Experiment) -> str:
    if isinstance(algorithm := algorithm_of(experiment), MultiGradient):
        if isinstance(algorithm.weighting, MinNormRule):
            say("Rule min-norm takes no preference, so the sweep uses chebyshev.")
            return "chebyshev"
        if algorithm.weighting.sweepable:
            return str(algorithm.rule)
    rules = (
        name for name, code in registry.TABLES["rule"].items() if registry.load(code).sweepable
    )
    raise UserError(
        f"front needs a strategy that weighs objectives, such as fsmgda, with a strategy.rule "
        f"among {listing(rules)}."
    )


def preferences(objectives: int, count: int) -> Floats:
    """Spread preferences over the simplex: evenly for two, and else each far from the earlier."""
    if objectives == 2:
        first = np.linspace(0, 1, count)
        chosen = np.c_[first, 1 - first]
    else:
        draws = generator("preferences").dirichlet(np.ones(objectives), 20 * count + 1000)
        pool = np.r_[np.full((1, objectives), 1 / objectives), np.eye(objectives), draws]
        distances, places = np.full(len(pool), np.inf), []
        for _ in range(count):
            places.append(distances.argmax())
            distances = np.minimum(distances, np.square(pool - pool[places[-1]]).sum(1))
        chosen = pool[places]
    spread: Floats = np.round(MARGIN / objectives + (1 - MARGIN) * chosen, 6)
    return spread


def _given_corner(
    reference: Sequence[str], names: list[str], experiment: Experiment
) -> list[float] | None:
    if not reference:
        return [1.0, 1.0] if experiment.data.source == "fonseca-fleming" else None
    given = {name: parse_value(text) for name, text in map(split_assignment, reference)}
    numeric = all(isinstance(loss, int | float) and math.isfinite(loss) for loss in given.values())
    if set(given) != set(names) or not numeric:
        raise UserError(
            f"Give --reference OBJECTIVE=LOSS, with a number, for each of {listing(names)}."
        )
    return [given[name] for name in names]


def _measure(
    runs: Mapping[Path, Experiment], names: list[str], corner: list[float] | None
) -> dict[str, Any]:
    points: list[dict[str, Any]] = []
    for path, experiment in runs.items():
        summary = read_json(path / SUMMARY)
        losses = training_losses(summary, algorithm_of(experiment).averaging.by_rows)
        if summary["status"] == "finished" and losses.keys() == set(names):
            preference = dict(experiment.strategy)["preference"]
            points.append(
                {
                    "preference": preference,
                    "losses": {name: losses[name] for name in names},
                    "run": str(path.absolute()),
                }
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
        **{key: dict(zip(names, values, strict=True)) for key, values in marks.items()},
        "hypervolume": pareto.hypervolume(rows, corner) if exact else None,
    }
