"""The experiments that a site has agreed to, and whether a job is one of them."""

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fedpareto.core.errors import NotAgreed, UserError, listing, printable
from fedpareto.core.migrations import CHANGED_DEFAULTS
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import flatten
from fedpareto.core.settings.relevance import unused_keys
from fedpareto.core.stored_settings import with_stored
from fedpareto.federation.queries.base import SPARE_EVALUATIONS
from fedpareto.privacy.choice import protection_of

log = logging.getLogger(__name__)

HARMLESS = ("device", "local.stack")
"""These say how a site computes, and not what."""

# The key of the file from which a part of the job follows.
_FOLLOWS_FROM = {
    "work.returns": "strategy.name",
    "work.full_batch": "strategy.name",
    "work.line_search": "strategy.name",
    "work.update": "strategy.name",
    "work.steps": "local.steps",
    "work.sketch": "strategy.sketch",
    "work.weigh_every": "strategy.weigh_every",
    "work.schedule": "strategy.schedule",
    "work.true_stationarity": "strategy.true_stationarity",
    "work.front_points": "the number of the front's points",
    "global_model": "strategy.name",
}


@dataclass(frozen=True)
class Agreement:
    """An experiment file, or a folder of them. It is read afresh for each job."""

    path: Path

    def experiments(self) -> dict[Path, Experiment]:
        """One damaged file in a folder costs only that experiment."""
        if not self.path.is_dir():
            return {self.path: Experiment(self.path)}
        found: dict[Path, Experiment] = {}
        for file in sorted(self.path.iterdir()):
            try:
                found |= {file: Experiment(file)} if file.suffix.lower() == ".toml" else {}
            except UserError as error:
                log.warning("%s", error)
        return found

    def match(self, job: ClientJob, joined: Mapping[str, Any] | None = None) -> list[Experiment]:
        """Return the agreed experiments that this job is, or raise with what differs.

        A run that the site has `joined`, with these settings, may keep the defaults of its day.
        """
        try:
            agreed = self.experiments()
        except UserError as error:
            log.error("%s", error)
            raise NotAgreed("The site's agreed experiment cannot be read.") from error
        apart = {file: differences(job, experiment) for file, experiment in agreed.items()}
        if joined and all(apart.values()):
            kept = {key: flatten(joined)[key] for key in CHANGED_DEFAULTS}
            agreed = {file: with_stored(experiment, kept) for file, experiment in agreed.items()}
            apart = {file: differences(job, experiment) for file, experiment in agreed.items()}
        if not apart:
            raise NotAgreed("The site's folder of agreed experiments holds none.")
        if apart[nearest := min(apart, key=lambda file: len(apart[file]))]:
            raise NotAgreed(
                f"The job is not the agreed {nearest.name}: {listing(apart[nearest], 12)}."
            )
        return [agreed[file] for file in agreed if not apart[file]]


def code_of(experiment: Experiment) -> str:
    """Name all that a site agrees to, pinned keys included, in a form that can be read aloud.

    Comments, the order of keys and the paths of the sites' files do not change it. Its 96 bits are
    too many for anybody to find another file with the same code.
    """
    terms = {k: v for k, v in _keys(ClientJob.of(experiment)).items() if k not in HARMLESS}
    holders = {name: own.clients for name, own in experiment.objectives.items() if own.clients}
    beside = [holders, experiment.data.assignment, experiment.may_vary, experiment.trusts_server]
    text = json.dumps([terms, beside], sort_keys=True, default=str)
    digits = hashlib.sha256(text.encode()).hexdigest()[:24].upper()
    return "-".join(digits[at : at + 4] for at in range(0, len(digits), 4))


def differences(job: ClientJob, agreed: Experiment) -> list[str]:
    """Describe each key in which the job departs from the agreement, and may not."""
    agreed_job = ClientJob.of(agreed)
    ours = _keys(agreed_job)
    theirs = _keys(job)
    free = [*HARMLESS, *agreed.may_vary]
    unused: list[str] = []
    if {"strategy", "strategy.name"} & set(free):
        free += ["personal"]  # Ditto and training alone bring their own
        ours["work.steps"] = 1 if job.work.steps == 1 else job.local.steps
    elif "model.name" not in free:  # so a key that has no effect cannot be given one
        unused = [
            key for key in unused_keys(agreed) if key.startswith(("local.", "model.", "personal."))
        ]
    if agreed.client_count is None:  # the agreement leaves the other sites open
        free += ["data.clients"]
    if "strategy.weights_first" in free and not agreed.private:
        free += ["strategy.weigh_every", "strategy.sketch"]
        if {job.work.returns, ours["work.returns"]} == {"gradients", "mixture"}:
            ours["work.returns"] = job.work.returns
    if not agreed_job.work.front_points and _may_score_a_front(job, agreed):
        ours["work.front_points"] = job.work.front_points
    if "single" in job.baselines and "single" not in agreed.baselines:
        free = [key for key in free if key != "baselines"]  # this one is more training
    found = []
    for key in sorted(ours.keys() | theirs.keys()):
        origin = _FOLLOWS_FROM.get(key, key.replace("work.update_settings.", "strategy."))
        varies = any(fnmatchcase(origin, p) or origin.startswith(f"{p}.") for p in free)
        if key == "rounds":  # with none, every row is a test row
            varies &= job.only_scores == agreed.only_scores
        if key == "work.steps":
            varies &= job.work.steps == job.local.steps
        if key.startswith("objectives."):  # an objective's name may hold dots, and so pose as a key
            varies &= key.endswith(".threshold")
        varies |= key in unused  # which frees the key alone, and no work that follows from it
        if ours.get(key) != theirs.get(key) and not varies:
            name = key if origin == key else f"{origin} ({key.removeprefix('work.')})"
            found.append(printable(f"{name} is {_change(theirs.get(key), ours.get(key))}", 200))
    return found


def _may_score_a_front(job: ClientJob, agreed: Experiment) -> bool:
    """A front's points may take the place of the agreed evaluations, but not add to them."""
    if not protection_of(ClientJob.of(agreed)).gives_exact_figures:
        return True  # they share the one release of the test rows
    if {"rounds", "evaluate_every"} & set(agreed.may_vary):
        return True
    allowed = agreed.rounds // agreed.evaluate_every + SPARE_EVALUATIONS
    return job.work.front_points + 2 <= allowed  # the last model has its evaluation and a spare


def _keys(job: ClientJob) -> dict[str, Any]:
    def flat(tree: dict[str, Any], prefix: str) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        for key, value in tree.items():
            keys |= (
                flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
            )
        return keys

    clients = job.client_names or job.client_count
    if isinstance(clients, list) and job.data.source in ("table", "python"):
        clients = sorted(clients)
    keys = flat(job.model_dump(by_alias=True), "") | {"model.dropout": job.model.drops}
    return keys | {"data.clients": clients}


def _change(asked: Any, agreed: Any) -> str:
    both_lists = isinstance(asked, list) and isinstance(agreed, list)
    if both_lists and (added := [item for item in asked if item not in agreed]) and len(asked) > 3:
        return (
            f"longer by {listing(added)}"
            if len(asked) > len(agreed)
            else f"changed to hold {listing(added)}"
        )
    return " in place of ".join(
        "unset" if value is None else f"{value!r:.70}" for value in (asked, agreed)
    )
