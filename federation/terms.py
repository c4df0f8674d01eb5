"""The requests that an agreed job implies. Whatever is not listed here is refused.

A request's field is either the server's own choice, or has a check that the job decides.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fedpareto.core.errors import NotAgreed, listing, printable
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.schedules import decay
from fedpareto.core.settings import Experiment
from fedpareto.core.task import Schema, Task
from fedpareto.data.declared import departures

from .roles import assign, choose_corrupt

SERVERS_CHOICES = {
    *("run", "parameters", "buffers", "frozen", "broadcast"),  # the model's values
    *("accepted", "keep", "thresholds"),  # they say what the site stores
    *("exact_losses", "participants"),  # losses over all rows tell less than those of a batch
    *("task_specific", "shared", "own", "mix"),  # a mix of updates tells no more than they do
    *("phase", "cards", "by_rows"),  # privacy/masking.py holds these to the job
}
"""The fields that may have any value. The job's `settings` and `work` are matched beforehand."""

Verdicts = dict[str, bool]


@dataclass(frozen=True)
class Terms:
    """A job that this site has agreed to, and the agreed experiments that it matches.

    A private job binds the server even where the site has named no experiment. `trained` is the
    task on which a run without privacy has trained here, and which so stands.
    """

    job: ClientJob
    agreed: Sequence[Experiment]
    name: str
    trained: Task | None = None

    def check(self, request: messages.Request) -> None:
        """Raise unless the job implies this request."""
        kind = type(request).__name__
        verdicts = _CHECKS[type(request)](self, request) if type(request) in _CHECKS else None
        if verdicts is None:
            raise NotAgreed(f"The agreed job implies no request of the kind {kind}.")
        if isinstance(request, messages.Opening):
            verdicts |= {"settings": True, "work": True}
        fields = type(request).model_fields
        if wrong := [key for key in fields if key not in SERVERS_CHOICES and not verdicts.get(key)]:
            values = {key: getattr(request, key) for key in wrong}
            shown = (
                f"{k} = {v!r:.60}" if isinstance(v, int | float | str | list) else k
                for k, v in values.items()
            )
            raise NotAgreed(
                printable(f"The agreed job implies no {kind} with this {listing(shown)}.")
            )

    def _describe(self, request: messages.Describe) -> Verdicts:
        return {}

    def _count(self, request: messages.Count) -> Verdicts | None:
        counts = self.job.model.is_tabular and not self.job.private
        return {"agreed": self._fits(request.agreed)} if counts else None

    def _join(self, request: messages.Join) -> Verdicts:
        return {
            "task": request.task == self.trained or self._fits(request.task, thresholds=True),
            "assigned": self._is_assigned(request.assigned, list(request.task.specs)),
            "corrupt": request.corrupt in self._may_be_corrupt(),
        }

    def _train(self, request: messages.Train) -> Verdicts:
        job, work = self.job, self.job.work
        due: dict[str, Any] = {"returns": "gradients", "steps": 1, "full_batch": True, "sketch": 0}
        due |= {"personal": False, "lr": 0.0}
        if request.returns == "sketches" and work.weighs(request.round):
            due |= {"returns": "sketches", "full_batch": work.full_batch, "sketch": work.sketch}
        elif not (request.measures and work.true_stationarity):
            round = min(max(request.round, 1), job.rounds)
            factor = decay(work.schedule, round, job.rounds, steps=1, exact=work.full_batch).local
            due = {key: getattr(work, key) for key in ("returns", "steps", "full_batch", "sketch")}
            due |= {"personal": bool(job.ditto_lambdas), "lr": job.local.lr * factor}
            due["sketch"] *= work.returns != "mixture"
        return {key: getattr(request, key) == value for key, value in due.items()} | {
            "lr": math.isclose(request.lr, due["lr"]),
            "returns": request.returns == due["returns"] and not (job.noisy and request.measures),
            "batch_size": request.batch_size <= (job.local.round_rows or 0),
            **self._in_run(request),
        }

    def _combine(self, request: messages.Combine) -> Verdicts | None:
        sketched = self.job.work.sketch and self.job.work.returns == "gradients"
        return self._in_run(request) if sketched else None

    def _probe(self, request: messages.Probe) -> Verdicts | None:
        searches = self.job.work.line_search and not self.job.private
        return self._in_run(request) if searches else None

    def _sum_residuals(self, request: messages.SumResiduals) -> Verdicts | None:
        return self._in_run(request) if self._closes else None

    def _with_closing(self, request: messages.Evaluate | messages.Finish) -> Verdicts | None:
        verdicts = {"closing": self._closes or request.closing is None, **self._in_run(request)}
        if self.job.private and isinstance(request, messages.Evaluate) and request.thresholds:
            return None
        if self.job.noisy and isinstance(request, messages.Evaluate):
            verdicts["round"] = request.round == self.job.rounds
        return verdicts

    @property
    def _closes(self) -> bool:
        """In a private run, a site keeps its residuals, offsets and baselines to itself."""
        return bool(self.job.offsets or self.job.baselines) and not self.job.private

    def _tally(self, request: messages.Tally) -> Verdicts | None:
        if not self.job.masked or self.job.noisy or not self.job.data.is_table:
            return None
        counts = request.agreed
        return {"agreed": counts is None or (self.job.model.is_tabular and self._fits(counts))}

    def _collect(self, request: messages.Collect) -> Verdicts | None:
        return self._in_run(request) if self.job.masked else None

    def _in_run(
        self, request: messages.AboutModel | messages.Combine | messages.Collect
    ) -> Verdicts:
        return {"round": 1 <= request.round <= self.job.rounds}

    def _is_assigned(self, assigned: list[str], objectives: list[str]) -> bool:
        """In a private run a site holds just what the agreed file gives it, and else at most."""
        if assigned != [name for name in objectives if name in assigned and self._may_hold(name)]:
            return False
        names = self.job.client_names or [self.name]
        if not (self.job.private and self.agreed and self.name in names):
            return True

        def implies(experiment: Experiment) -> bool:
            rule = experiment.data.assignment
            by_place = rule != "all" and not isinstance(rule, dict)
            if "data.assignment" in experiment.may_vary or (by_place and not self.job.client_names):
                return True
            return assigned == assign(experiment, names, objectives)[self.name]

        return any(map(implies, self.agreed))

    def _may_be_corrupt(self) -> tuple[bool, ...]:
        job = self.job
        if not (job.attack and job.attack.fraction):
            return (False,)
        if job.private and job.client_names:
            return (self.name in choose_corrupt(job, job.client_names),)
        return False, True

    def _may_hold(self, objective: str) -> bool:
        def allows(experiment: Experiment) -> bool:
            table, rule = experiment.objectives.get(objective), experiment.data.assignment
            if table and table.clients is not None and self.name not in table.clients:
                return False
            fixed = (
                rule
                if isinstance(rule, dict) and "data.assignment" not in experiment.may_vary
                else None
            )
            return fixed is None or objective in fixed.get(self.name, ())

        return not self.agreed or any(map(allows, self.agreed))

    def _fits(self, schema: Schema, *, thresholds: bool = False) -> bool:
        """Other sources than tables are checked further on joining."""
        if parts := list(departures(self.job, schema, thresholds=thresholds)):
            raise NotAgreed(
                printable(f"The server's task is not the agreed job's, in {listing(parts)}.")
            )
        return True


_CHECKS: dict[type[messages.Request], Callable[[Terms, Any], Verdicts | None]] = {
    messages.Describe: Terms._describe,
    messages.Count: Terms._count,
    messages.Join: Terms._join,
    messages.Train: Terms._train,
    messages.Combine: Terms._combine,
    messages.Probe: Terms._probe,
    messages.SumResiduals: Terms._sum_residuals,
    messages.Evaluate: Terms._with_closing,
    messages.Finish: Terms._with_closing,
    messages.Tally: Terms._tally,
    messages.Collect: Terms._collect,
}
