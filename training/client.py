"""A client that has joined a run: its rows, and the models that it keeps and scores on them."""

import copy
import logging
import math
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.errors import EXPLOSION, NotAgreed, UserError
from fedpareto.core.layout import ModelState
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.messages import AboutModel, Join
from fedpareto.core.protocol.scores import Score
from fedpareto.data.policy import DataPolicy
from fedpareto.data.rows import Rows
from fedpareto.objectives.analysis.plan import AnalysisPlan
from fedpareto.training.additive.rows import AdditiveRows
from fedpareto.training.evaluation.closing import ClosingEvaluator
from fedpareto.training.evaluation.scoring import losses_of, score

from .analysis import AnalysisRows
from .data_watch import watch_data
from .earlier_rows import ROWS, note_of
from .failures import objectives_to_drop, on_own_rows
from .holdings import Holdings
from .round_store import PersonalModel, RoundStore
from .site import Site
from .splits import ClientSplits, hold
from .state import StateFolder
from .unseen import require_unmoved_rows

log = logging.getLogger(__name__)


class Client:
    """One client in one run. How it trains is decided in `planning.py`."""

    def __init__(self, name: str, site: Site, join: Join, state: StateFolder) -> None:
        self.name = name
        self.join = join
        self.site = site
        self.state = state
        self.attack = site.attack if join.corrupt else None
        self._initial = ModelState(join.parameters, join.buffers, join.frozen)
        self.splits = hold(name, site, join)
        self.trainer = site.trainer(join.task, self._initial)
        self.reach: dict[str, list[int]] = {}
        self._remarks: list[str] = []
        with on_own_rows("Trying the model on this site's rows", site.job):
            self._try_model()
        self.trainer.forget_trials()
        self._untold = watch_data(site.job, join, self.splits.train.store, state)
        """Warnings that the next reply carries."""
        self.closing_evaluator = ClosingEvaluator(self.trainer.runtime, self.splits)
        self._folds: dict[int, Client] = {}
        self._note_rows()

    def in_fold(self, fold: int) -> "Client":
        """Return this client as it trains a fold's model: with that model's rows and state."""
        if not fold:
            return self
        if fold not in self._folds:
            by_site = self.site.job.data.folds == "sites"
            splits = self.splits if by_site else self.splits.without_fold(fold - 1)
            self._folds[fold] = self._with(splits, self.state.of_fold(fold))
        return self._folds[fold]

    def held_out_folds(self) -> list["Client"]:
        """Return this client once for each fold of its rows, with that fold as its test rows."""
        job = self.site.job
        if job.data.folds == "sites" or job.only_scores:
            return self._own_folds
        return [self.in_fold(fold) for fold in range(1, job.fold_count + 1)]

    @cached_property
    def _own_folds(self) -> list["Client"]:
        folds = range(self.site.job.folds_at_a_site)
        return [self._with(self.splits.without_fold(fold), self.state) for fold in folds]

    def _with(self, splits: ClientSplits, state: StateFolder) -> "Client":
        other = copy.copy(self)
        vars(other).pop("additive_rows", None)
        other.splits = splits
        other.state = state
        other.closing_evaluator = ClosingEvaluator(self.trainer.runtime, splits)
        other._untold = []
        return other

    def _note_rows(self) -> None:
        splits = self.splits
        if splits.fingerprints is not None and splits.trains:
            file = self.state.path / ROWS
            on_change = partial(
                require_unmoved_rows,
                tested=splits.fingerprints[splits.rows_of("test").index],
                job=self.site.job,
                by_folds=splits.cross_validated == "test",
            )
            note = note_of(
                file,
                splits.fingerprints,
                splits.train,
                run=self.join.run,
                site=self.name,
                on_change=on_change,
            )
            if note:
                self.state.note_rows(note)

    @cached_property
    def analysis_rows(self) -> AnalysisRows:
        splits = self.splits
        assert splits.table is not None
        return AnalysisRows(
            AnalysisPlan.of(self.site.job, self.join.task),
            splits.table,
            site=self.name,
            held=splits.objectives,
            people=Rows(splits.train.store, np.arange(len(splits.table))).people,
        )

    @cached_property
    def additive_rows(self) -> AdditiveRows:
        splits = self.splits
        by_person = DataPolicy.of(self.site.job).isolates_rows
        return AdditiveRows(self.join.task, splits.train, splits.objectives, by_person=by_person)

    def _try_model(self) -> None:
        """Find the objectives that the rows have labels for, and what each one's loss reaches."""
        trainer, initial = self.trainer, self._initial
        unlabelled = [
            objective
            for objective, rows in self.splits.by_objective.items()
            if not trainer.has_labels(objective, initial, rows, self.name)
        ]
        dropped = objectives_to_drop(self.site.job, unlabelled)
        if dropped:
            self.splits = hold(self.name, self.site, self.join, unlabelled=dropped)
        scored = (rows.store for rows in (self.splits.validation, self.splits.test))
        trainer.runtime.size_like(self.splits.train.store, scored)
        traits = {
            objective: trainer.traits(objective, initial, rows)
            for objective, rows in self.splits.by_objective.items()
        }
        if not DataPolicy.of(self.site.job).isolates_rows:
            for objective, rows in self.splits.by_objective.items():
                trainer.require_whole_gradient(objective, initial, rows)
        self.reach = {objective: found.reach for objective, found in traits.items()}
        self._remarks = list(dict.fromkeys(text for t in traits.values() for text in t.warnings))

    def joined(self) -> messages.Joined:
        """At a real site, the warnings about its file stay in its own log."""
        splits, job = self.splits, self.site.job
        if splits.lambdas and not job.attack:  # under attack, a bad model is a result
            with on_own_rows("Checking the stored personal models", job):
                self.state.personal_models.set_aside(self._has_diverged)
        about_rows = splits.warnings
        if self.site.access.reader == "site":
            for warning in about_rows:
                log.warning("%s: %s", self.name, warning)
            about_rows = []
        return messages.Joined(
            name=self.name,
            rows=len(splits.train),
            labelled={name: len(rows) for name, rows in splits.by_objective.items()},
            reach=self.reach,
            warnings=(self.take_warnings() + about_rows + self._remarks)[:100],
        )

    def require_held(self, objective: str) -> None:
        if objective not in self.splits.objectives:
            raise NotAgreed("The server asks for an objective that this site does not hold.")

    def combine(self, request: messages.Combine) -> messages.Combination:
        updates = self.state.stashed(request.round)
        if updates is None:
            raise UserError(f"The updates of round {request.round} are no longer at hand.")
        shared, heads = torch.tensor([request.shared, request.own], dtype=updates.dtype) @ updates
        task_specific = self.trainer.runtime.layout.parameters.mask(request.task_specific)
        return messages.Combination(update=torch.where(task_specific, heads, shared))

    def probe(self, request: AboutModel) -> messages.Losses:
        unknown = dict.fromkeys(self.splits.objectives, math.nan)
        return messages.Losses(losses=unknown | self.losses(request, self.splits.train))

    def losses(self, model: AboutModel | PersonalModel, rows: Rows) -> dict[str, float]:
        return losses_of(self.score(model, rows, losses_only=True))

    def close(self, request: messages.Finish) -> messages.Finished:
        """Store the final model, and leave only what it, or a run that goes on, needs."""
        personal_round = request.accepted
        if self.site.job.fits_at_close:
            personal_round = request.round
            closing = request.closing or messages.Closing()
            fitted = self.closing_evaluator.personal_model(request, closing)
            self.state.personal_models.keep(personal_round, fitted, [])
        elif self.splits.lambdas and request.accepted:
            self.personal_model(request)  # so that the one to keep is there before the others go
        if self.site.update.state_name and request.accepted:
            self.update_state(request)  # likewise
            self.state.update_states.close([request.accepted, *request.keep])
        for fold in self._folds.values():
            fold.state.personal_models.close([request.accepted, *request.keep])
            fold.state.update_states.close([request.accepted, *request.keep])
        self.state.personal_models.close([personal_round, *request.keep])
        final = ModelState(request.parameters, request.buffers, self._initial.frozen)
        notes: dict[str, object] = {
            "held": list(self.splits.objectives),
            "thresholds": request.thresholds,
        }
        notes["doubts"] = request.doubts
        self.state.close(self.trainer.runtime.layout.state_dict(final), personal_round, notes)
        return messages.Finished(warnings=self.take_warnings())

    def personal_model(self, request: AboutModel) -> PersonalModel:
        """Return the personal model to go on from. At first, that is the run's initial model."""
        stored = self._resume(self.state.personal_models, request, "personal model")
        return stored or PersonalModel(self._initial.parameters, self._initial.buffers)

    def keep_personal_model(self, request: AboutModel, model: PersonalModel) -> None:
        self.state.personal_models.keep(request.round, model, [request.accepted, *request.keep])

    def update_state(self, request: AboutModel) -> Tensor:
        """Return the state of the job's local update to go on from. At first, that is zero."""
        assert self.site.update.state_name is not None
        stored = self._resume(self.state.update_states, request, self.site.update.state_name)
        return stored.parameters if stored else torch.zeros_like(self._initial.parameters)

    def keep_update_state(self, request: AboutModel, state: Tensor) -> None:
        stored = PersonalModel(state, buffers=torch.zeros(0))
        self.state.update_states.keep(request.round, stored, [request.accepted, *request.keep])

    def take_warnings(self) -> list[str]:
        """Return the warnings that no reply has carried yet."""
        untold = self._untold
        self._untold = []
        return untold

    def _resume(self, store: RoundStore, request: AboutModel, name: str) -> PersonalModel | None:
        size = len(self._initial.parameters)
        stored, warnings = store.resume(request.accepted, round=request.round, size=size, name=name)
        self._untold += [text for text in warnings if text not in self._untold]
        return stored

    def _has_diverged(self, model: PersonalModel) -> bool:
        """Huge weights alone may be right, so the loss must also be worse than at the start."""
        initial = PersonalModel(self._initial.parameters, self._initial.buffers)
        if model.parameters.shape != initial.parameters.shape:
            return False
        if model.parameters.abs().max() <= EXPLOSION * initial.parameters.abs().max().clamp(1):
            return False
        now, first = (sum(self.losses(m, self.splits.train).values()) for m in (model, initial))
        return math.isnan(now) or now > first

    def score(
        self, model: AboutModel | PersonalModel, rows: Rows, *, losses_only: bool = False
    ) -> dict[str, Score]:
        runtime, objectives = self.trainer.runtime, self.splits.objectives
        if not objectives:
            return {}
        if self.closing_evaluator.is_refit(model):
            scores = self.closing_evaluator.scores(model, rows)
        else:
            scores = score(
                runtime, model.parameters, model.buffers, rows, objectives, losses_only=losses_only
            )
        if losses_only or self.site.job.data.group is None:
            return scores
        return {name: _with_people(own, rows.labelled([name])) for name, own in scores.items()}


def _with_people(score: Score, rows: Rows) -> Score:
    return score.model_copy(update={"people": min(len(np.unique(rows.people)), score.rows)})


def holdings_of(clients: Sequence[Client]) -> Holdings:
    """Tabulate what some clients of one site hold."""
    objectives = list(clients[0].join.task.specs)
    lambdas = clients[0].site.job.ditto_lambdas
    coverage = np.zeros((len(clients), len(objectives)))
    candidates = np.ones((len(clients), len(lambdas)), bool)
    reach: dict[str, list[int]] = {}
    for place, client in enumerate(clients):
        splits = client.splits
        for name, rows in splits.by_objective.items():
            coverage[place, objectives.index(name)] = len(rows) / len(splits.train)
        if splits.lambdas != lambdas:  # it has too few rows to choose, and takes one of them
            candidates[place] = np.arange(len(lambdas)) == lambdas.index(splits.lambdas[0])
        reach |= client.reach
    return Holdings.of(objectives, reach=reach, coverage=coverage, candidates=candidates)
