"""One machine's side of a run: what its operator allows, and what its clients share."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from fedpareto.core.errors import DataError, UserError
from fedpareto.core.imports import LIVE_OBJECT, resolve
from fedpareto.core.layout import ModelState
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Join, Opening, Train
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.parts import part_of
from fedpareto.core.task import Task
from fedpareto.data.public_examples import public_examples
from fedpareto.data.rows import FromDataset
from fedpareto.data.sources import Access, Source, open_source
from fedpareto.objectives.losses import SYNTHETIC, as_objective
from fedpareto.training.engine.runtime import ModelRuntime
from fedpareto.training.engine.trainer import Trainer
from fedpareto.training.updates.base import update_of

from .attacks import Attack, OwnAttack
from .earlier_rows import EarlierRows
from .failures import require_agreed_objective, require_protected_update
from .models import build_model
from .sketch import Sketcher


@dataclass(frozen=True)
class Permissions:
    """The operator's choices. Nothing that the server sends can widen them."""

    access: Access = field(default_factory=Access)
    allow: Collection[str] = ()
    own_code: Mapping[str, Any] = field(default_factory=dict)
    folder: Path = field(default_factory=Path.cwd)
    allow_attack: bool = False
    device: str | None = None

    @classmethod
    def granted_by(cls, experiment: Experiment) -> "Permissions":
        """Allow what the operator's own experiment names."""
        attack = experiment.attack is not None
        return cls(
            Access.granted_by(experiment),
            (),
            experiment.client_code,
            Path(experiment.base_dir),
            attack,
        )

    def code(self, key: str, reference: str) -> Any:
        if key not in self.own_code and reference not in (*self.allow, LIVE_OBJECT):
            raise UserError(
                f"The server's experiment sets {key} to {reference}, and a client imports only "
                f"what its operator allows. If you trust that code, add --allow {reference}."
            )
        with _kept_here():
            return resolve(key, self.own_code.get(key, reference), self.folder)


class Site:
    """The data source, the model and the trainer of one run."""

    def __init__(self, job: ClientJob, permissions: Permissions) -> None:
        self.folder = permissions.folder
        self.job = job = job.model_copy(update={"device": permissions.device or job.device})
        if job.attack and job.attack.fraction and not permissions.allow_attack:
            raise UserError(
                "The server's experiment has an [attack], in which clients corrupt their own "
                "labels and updates. To take part, add --allow-attack."
            )
        self.update = update_of(job.work)
        require_protected_update(job, self.update)
        self._code = {key: permissions.code(key, ref) for key, ref in job.client_code.items()}
        self.access = replace(permissions.access, factory=self._code.get("data.factory"))
        self._trainer: Trainer | None = None
        self._frozen: Tensor | None = None
        self._sketcher: tuple[int, Sketcher] | None = None
        self._earlier: tuple[list[str], EarlierRows] | None = None

    @cached_property
    def source(self) -> Source:
        data = self.job.data.model_copy(update={"collate": self._code.get("data.collate")})
        return open_source(self.job.model_copy(update={"data": data}), self.access)

    @cached_property
    def attack(self) -> Attack | None:
        """What this run's corrupt clients do."""
        if self.job.attack is None:
            return None
        attack: Attack = part_of(self.job, "attack", self.job.attack.kind, self.job.attack)
        if isinstance(attack, OwnAttack):
            attack._function = self._code["attack.kind"]
        return attack

    def public_examples(self) -> FromDataset | None:
        """Return the user's items on which a model may be tried in the open, if there are any."""
        load = self._code.get("data.public_examples")
        if load is None or self.job.data.source != "python":
            return None
        with _kept_here():
            return public_examples(load, self._code.get("data.collate"))

    def trainer(self, task: Task, initial: ModelState) -> Trainer:
        """Return the trainer of a task. Its model holds the frozen weights of `initial`."""
        if self._trainer is None or not self._serves(task, initial):
            with _kept_here():
                model = build_model(self.job, task, self._code.get("model.factory"))
            if not task.layout.fits(model):
                raise UserError(
                    "This client builds a model with other parameters than the server's. Give "
                    "both the same code for model.factory."
                )
            task.layout.require_local(model)
            task.layout.load(model, initial)
            custom = {s.name: SYNTHETIC[s.kind] for s in task.objectives if s.kind in SYNTHETIC}
            for name in self.job.objectives:
                if (key := f"objectives.{name}") in self._code:
                    custom[name] = as_objective(key, self._code[key])
                    require_agreed_objective(self.job, task, name=name, own=custom[name])
            optimizer, self._frozen = self._code.get("local.optimizer"), initial.frozen
            self._trainer = Trainer(ModelRuntime(self.job, task, model, custom, optimizer))
        return self._trainer

    def _serves(self, task: Task, initial: ModelState) -> bool:
        assert self._trainer is not None and self._frozen is not None
        same = self._frozen is initial.frozen or self._frozen.equal(initial.frozen)
        return same and self._trainer.runtime.task == task

    def earlier_rows(self, join: Join) -> EarlierRows:
        """Return what the runs behind the first model have trained on, on this machine."""
        runs = join.earlier_runs
        if self._earlier is None or self._earlier[0] != runs:
            self._earlier = runs, EarlierRows.found_in(self.access.earlier, runs)
        return self._earlier[1]

    def sketcher(self, request: Train) -> Sketcher:
        if self._sketcher is None or self._sketcher[0] != request.round:
            assert self._trainer is not None
            task_specific = self._trainer.runtime.layout.parameters.mask(request.task_specific)
            drawn = Sketcher.draw(self.job.seed, request.round, request.sketch, task_specific)
            self._sketcher = request.round, drawn
        return self._sketcher[1]


class Host:
    """Keeps the site of the current run, so that data is loaded once for all requests."""

    def __init__(self, permissions: Permissions) -> None:
        self.permissions = permissions
        self._site: tuple[object, Site] | None = None

    def site(self, opening: Opening) -> Site:
        offer = (opening.run, opening.settings, opening.work)
        if self._site is None or self._site[0] != offer:
            job = ClientJob.decode(opening.settings, opening.work)
            site = Site(job, self.permissions)
        else:
            site = self._site[1]
        self._site = offer, site  # the next client's offer is this very object, which compares fast
        return site


@contextmanager
def _kept_here() -> Iterator[None]:
    """A failure of the operator's own code may quote data, so its text must not be sent."""
    try:
        yield
    except UserError as error:
        raise DataError(str(error)) from error
