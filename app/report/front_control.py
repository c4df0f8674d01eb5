"""What the control on a front's page shows at each of its stops."""

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedpareto.core.storage import read_json
from fedpareto.server.folder import SUMMARY

from .outcome import Result, number, results


@dataclass(frozen=True)
class ObjectiveAtStop:
    """`place` says where its loss lies, from 0 for the front's lowest to 1 for its highest."""

    name: str
    preference: float
    loss: str
    place: float
    metrics: list[str]


@dataclass(frozen=True)
class Stop:
    name: str
    dominated: bool
    split: str
    objectives: list[ObjectiveAtStop]
    command: str


def stops_of(folder: Path, front: Mapping[str, Any]) -> list[Stop]:
    """Return the points in the order of their preferences."""
    points = sorted(front["points"], key=lambda point: list(point["preference"].values()))
    losses = {name: [point["losses"][name] for point in points] for name in front["ideal"]}
    ranges = {name: (min(own), max(own) - min(own)) for name, own in losses.items()}
    stops = []
    for point in points:
        run = folder / Path(point["run"]).name
        found = list(results({"global": point["figures"]} if "figures" in point else _summary(run)))
        objectives = [
            ObjectiveAtStop(
                name=name,
                preference=point["preference"][name],
                loss=number(point["losses"][name]),
                place=(point["losses"][name] - lowest) / (extent or 1.0),
                metrics=_metrics([own for own in found if own.objective == name]),
            )
            for name, (lowest, extent) in ranges.items()
        ]
        stops.append(
            Stop(
                name=run.name,
                dominated=point["dominated"],
                split="test" if front.get("split") == "test" else "training",
                objectives=objectives,
                command=pick_command(folder, point["preference"]),
            )
        )
    return stops


def pick_command(folder: Path, preference: Mapping[str, float]) -> str:
    """The folder stands as it was typed, so that a shared report shows no more of its machine."""
    pairs = ",".join(f"{_quoted(name)}={share:g}" for name, share in preference.items())
    words = ["fedpareto", "pick", str(folder), "--preference", pairs, "--out", "picked"]
    return shlex.join(words)


def _summary(run: Path) -> dict[str, Any]:
    return read_json(run / SUMMARY) if (run / SUMMARY).exists() else {}


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"\w[\w.-]*", name) else json.dumps(name, ensure_ascii=False)


def _metrics(found: list[Result]) -> list[str]:
    """Give the global model's figures on the test rows, or else on the training rows."""
    of_global = [result for result in found if result.model == "global"]
    split = "test" if any(result.split == "test" for result in of_global) else "train"
    texts = []
    for result in (result for result in of_global if result.split == split):
        figures = result.figures
        text = f"{result.measure} {number(figures['pooled'])}"
        if "low" in figures:
            text += f" ({number(figures['low'])} to {number(figures['high'])})"
        texts.append(text)
    return texts
