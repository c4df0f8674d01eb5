"""Writing one point of a front as an ordinary run folder."""

import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedpareto.backends.inspection import inspect
from fedpareto.backends.memory import run_in_memory
from fedpareto.core.errors import UserError, listing, suggest
from fedpareto.core.imports import LIVE_OBJECT
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import changed, given
from fedpareto.core.settings.overrides import parse_value, split_values
from fedpareto.core.storage import is_vacant, read_json, tensor_bytes, write_atomic, write_json
from fedpareto.core.stored_settings import read_stored
from fedpareto.federation.noisy_evaluation import unscored_results
from fedpareto.federation.state import CONTROL_POINTS, mixed
from fedpareto.privacy.choice import protection_of
from fedpareto.report import write_report
from fedpareto.report.front import FRONT
from fedpareto.report.terminal import complain, say, silenced
from fedpareto.server.checkpoint import Checkpoint, Checkpoints
from fedpareto.server.folder import METRICS, MODEL, POINTS, SCORES, SUMMARY, TASK, RunFolder
from fedpareto.server.metrics_file import Checksums, as_line
from fedpareto.server.review import ResultReview
from fedpareto.server.single import delta_m
from fedpareto.server.summary import summarise
from fedpareto.strategies.maths.preferences import bernstein

ONE_RUN = "run"
"""The folder, inside a front's, of the one run that learnt it."""
SAME_PREFERENCE = 1e-5
_OF_THE_WHOLE_FRONT = ("round", "seconds", "clients", "upload_bytes", "missed", "void")
"""The other figures of a round are those of its own preference."""


def pick(
    front: Path, preference: Mapping[str, float] | str, out: Path, *, code: Experiment | None = None
) -> Experiment:
    """Write the model for a preference, with its figures if they are known or can be had here.

    Return its settings. `code` has the Python objects that a folder cannot hold.
    """
    if not (front / FRONT).is_file():
        raise UserError(f"{front} holds no front. `fedpareto front` writes one.")
    source = front / ONE_RUN
    is_one_run = (source / POINTS).exists()
    points = read_json(source / POINTS if is_one_run else front / FRONT)["points"]
    if not points or (is_one_run and RunFolder(source).summary().get("status") != "finished"):
        raise UserError(f"The front in {front} has not finished. Give its command again.")
    shares = _shares(preference, list(points[0]["preference"]))
    if not is_vacant(out):
        raise UserError(f"{out} already exists, and is never overwritten. Choose another --out.")
    scored = _matching(points, shares)
    if not is_one_run:
        _copy_point(front, scored, out)
        return _with_objects(read_stored(out), code)
    write_point(source, scored or {"preference": shares}, out)
    experiment = _with_objects(read_stored(out), code)
    if not scored:
        _close_here(experiment, source, out, lacking="scores")
    elif experiment.personal or experiment.baselines:
        _close_here(experiment, source, out, lacking="offsets or baselines")
    write_report(out)
    return experiment


def write_point(source: Path, point: Mapping[str, Any], out: Path) -> None:
    """Write a `point` as if a run had ended at it. It has a preference, and may have scores."""
    whole = read_stored(source)
    experiment = changed(
        whole,
        baselines=whole.site_baselines,
        strategy={"front_points": 0, "preference": point["preference"]},
    )
    saved = Checkpoints(RunFolder(source)).load(whole)
    assert saved is not None
    moments = dict(saved.state.moments)
    mix = bernstein(np.array(list(point["preference"].values()))).tolist()
    parameters = mixed(moments.pop(CONTROL_POINTS), mix)
    state = replace(
        saved.state, parameters=parameters, moments=moments, accepted={}, preference={}, weighing={}
    )

    history = [
        {key: line[key] for key in _OF_THE_WHOLE_FRONT if key in line}
        for line in RunFolder(source).history()
    ]
    if "figures" in point:
        history[-1] |= point["figures"]
    job = ClientJob.of(whole)
    if not protection_of(job).gives_exact_figures and not point.get("figures"):
        history[-1] |= unscored_results(saved.setup, job).summary  # so no resume scores it
    lines = list(map(as_line, history))
    summary = _with_outcome_of(source, summarise(experiment, history))
    summary["warnings"] = saved.warnings

    with RunFolder.claim(out, experiment, resume=False) as folder:
        write_atomic(out / METRICS, b"".join(lines))
        checkpoint = Checkpoint(saved.setup, state, state, warnings=saved.warnings)
        Checkpoints(folder).save(checkpoint, Checksums(lines).of_first(state.round))
        model = saved.setup.state_dict(state)
        write_atomic(out / MODEL, tensor_bytes(model, {"round": state.round}))
        if "scores" in point:
            write_json(out / SCORES, point["scores"])
        review = ResultReview(experiment, saved.setup.task, out / SCORES)
        summary["warnings"] = [*saved.warnings, *review.on_end(history, summary).warnings]
        write_json(out / SUMMARY, {"status": "finished", **summary})


def _with_outcome_of(source: Path, summary: Mapping[str, Any]) -> dict[str, Any]:
    """Add what holds for every point: how it was trained, and the models for single objectives."""
    outcome = read_json(source / SUMMARY)
    joined = dict(summary)
    for key in ("rule", "privacy", "received_bytes"):
        if key in outcome:
            joined[key] = outcome[key]
    singles = outcome.get("baselines", {}).get("single")
    if singles:
        joined["baselines"] = summary.get("baselines", {}) | {"single": singles}
        joined["delta_m"] = delta_m(joined)
    return joined


def _shares(wish: Mapping[str, float] | str, names: Sequence[str]) -> dict[str, float]:
    """Return the preference in the order of the objectives, and scaled to sum to 1."""
    if not isinstance(wish, Mapping | str):
        raise UserError(f"A preference is a dict, with a number for each of {listing(names)}.")
    pairs = list(map(_pair, split_values(wish)) if isinstance(wish, str) else wish.items())
    for name in (name for name, _ in pairs if name not in names):
        raise UserError(f"The front has no objective {name!r}.{suggest(name, names)}")
    numbers = dict(pairs)
    if len(pairs) != len(numbers) or len(numbers) < len(names):
        raise UserError(f"Give the preference one number for each of {listing(names)}.")
    is_number = all(isinstance(own, int | float | np.number) for own in numbers.values())
    if not (is_number and min(numbers.values()) >= 0 and 0 < sum(numbers.values()) < math.inf):
        raise UserError("A preference has numbers of 0 or more, and at least one above 0.")
    return {name: float(numbers[name] / sum(numbers.values())) for name in names}


def _pair(text: str) -> tuple[str, Any]:
    name, equals, number = text.rpartition("=")
    if not equals:
        raise UserError(f"--preference should be NAME=WEIGHT,NAME=WEIGHT, and {text!r} is not.")
    name = name.strip()
    is_quoted = name.startswith(('"', "'"))
    try:
        return str(parse_value(name)) if is_quoted else name, float(number)
    except ValueError:
        raise UserError(f"The weight of {name} should be a number, and not {number!r}.") from None


def _matching(
    points: Sequence[Mapping[str, Any]], shares: Mapping[str, float]
) -> Mapping[str, Any] | None:
    for point in points:
        if all(abs(point["preference"][name] - shares[name]) < SAME_PREFERENCE for name in shares):
            return point
    return None


def _copy_point(front: Path, point: Mapping[str, Any] | None, out: Path) -> None:
    if point is None:
        raise UserError(
            f"The front in {front} has a model only for the preferences in its report. For any "
            "preference, train it with --one-run."
        )
    shutil.copytree(front / Path(point["run"]).name, out, dirs_exist_ok=True)


def _with_objects(stored: Experiment, code: Experiment | None) -> Experiment:
    def restored(value: Any, original: Any) -> Any:
        if isinstance(value, dict) and isinstance(original, dict):
            return {key: restored(own, original.get(key)) for key, own in value.items()}
        return original if value == LIVE_OBJECT else value

    return Experiment(**restored(given(stored), given(code))) if code else stored


def _close_here(experiment: Experiment, source: Path, out: Path, *, lacking: str) -> None:
    """Resume the finished run, which gives it any scores, offsets and baselines that it lacks."""
    if not protection_of(ClientJob.of(experiment)).gives_exact_figures:
        say(f"This folder has no {lacking}, since the test rows have had their one noisy release.")
        return
    try:
        with silenced():
            sites = {name: own.model_dump() for name, own in inspect(experiment).clients.items()}
            if sites != read_json(source / TASK)["clients"]:
                raise UserError("The sites have other rows than those that the front learnt from.")
            run_in_memory(experiment, out, True, [])
    except UserError as error:
        say(f"This folder has no {lacking}, since they cannot be worked out here: {error}")
    summary = _with_outcome_of(source, read_json(out / SUMMARY))
    write_json(out / SUMMARY, summary)
    for warning in summary["warnings"]:
        complain("warning", warning)
