"""Which runs have trained the model of `start_from`, and whose test rows it may have seen."""

from pathlib import Path

from fedpareto.core import migrations
from fedpareto.core.errors import UserError, listing
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.relevance import unused_keys
from fedpareto.core.spelling import caseless, normalized_name
from fedpareto.core.storage import blaming, read_json
from fedpareto.core.stored_settings import EXPERIMENT, read_stored
from fedpareto.core.task import Task
from fedpareto.federation.state import Origin

_SPLIT_KEYS = ("source", "partition", "split", "group", "split_by", "validation_fraction")


def origin_of(experiment: Experiment, folder: Path, task: Task) -> Origin:
    """Read the run in `folder`, whose `task` this is."""
    with blaming(folder / "task.json"):
        stored = migrations.run_setup(read_json(folder / "task.json"))
        before = Origin.model_validate(stored["origin"])
        holders = [name for name, client in stored["clients"].items() if client["labelled"]]
    identity = folder / "checkpoint" / "run.json"
    runs = [read_json(identity)["run"]] if identity.exists() else []
    earlier = read_stored(folder) if (folder / EXPERIMENT).exists() else None
    if earlier and earlier.only_scores:
        holders, runs = [], []
    sites = sorted({*before.sites, *holders})
    is_alike = earlier is not None and _splits_alike(experiment, earlier, task)
    resplit = before.resplit if is_alike else sites
    if not _holds_out(experiment):
        resplit = []
    return Origin(runs=[*before.runs, *runs], sites=sites, resplit=resplit)


def require_unseen_test_rows(experiment: Experiment, origin: Origin) -> None:
    """For a run whose sites may move no row to the other side."""
    seen = [name for name in origin.resplit if name in (experiment.client_names or [name])]
    if seen:
        raise UserError(
            f"The model of start_from has trained at {listing(seen)}, on rows that this run would "
            "test on. Keep that run's seed, data.split and data.test_fraction, or leave out those "
            "sites."
        )


def _holds_out(experiment: Experiment) -> bool:
    """Whether the run draws its test rows. Other sources bring their own."""
    data = experiment.data
    is_drawn = bool(data.test_fraction) and "data.test_fraction" not in unused_keys(experiment)
    return is_drawn or experiment.cross_validated is not None


def _splits_alike(now: Experiment, earlier: Experiment, task: Task) -> bool:
    """Whether every row that this run holds out was held out before, if it is unchanged."""
    if now.cross_validated or earlier.only_scores or now.seed != earlier.seed:
        return False
    if any(getattr(now.data, key) != getattr(earlier.data, key) for key in _SPLIT_KEYS):
        return False
    words = [word for feature in task.features or () for word in feature.categories or ()]
    words += [word for spec in task.objectives for word in spec.classes]
    is_typeset = any(caseless(word) != normalized_name(word) for word in words)
    if is_typeset and now.data.fold_punctuation != earlier.data.fold_punctuation:
        return False
    is_fewer = now.data.is_table and now.data.split == "stable"
    is_fewer &= now.data.test_fraction < earlier.data.test_fraction
    return is_fewer or now.data.test_fraction == earlier.data.test_fraction
