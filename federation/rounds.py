"""The frame around an algorithm's round, for our loop and for Flower's `start` alike."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from fedpareto.core.errors import EXPLOSION, Diverged, listing, printable
from fedpareto.core.protocol.messages import (
    Closing,
    Doubts,
    Evaluate,
    EvaluateFront,
    Evaluation,
    Finish,
    Finished,
    FrontScores,
    Thresholds,
)
from fedpareto.core.seeds import generator
from fedpareto.federation.cohorts.base import ClientsLost, Failure, short_of_quorum
from fedpareto.federation.cohorts.grid import GridCohort
from fedpareto.federation.cohorts.sampling import ClientSampler

from .algorithm import Front, Metrics, algorithm_in
from .closing import Closed, ask_honest, closing_for, recalibrated_run, subgroup_results
from .cohorts.drawn import DrawnCohort, RoundRecord
from .cohorts.protected import ProtectedCohort
from .evaluation import Results, collect, with_clients_as_objectives
from .exchange import Exchange
from .federation import OFFLINE, Federation
from .folds import fold_models, play_folds
from .queries.subgroups import SUBGROUPS
from .state import ServerState
from .sum_journal import SumJournal

if TYPE_CHECKING:
    from flwr.app import Message


class Rounds:
    """Draws each round's cohort, lets the algorithm play on it, and keeps the books."""

    def __init__(self, federation: Federation, journal: SumJournal) -> None:
        self.federation = federation
        self.experiment = federation.experiment
        self.algorithm = algorithm_in(self.experiment)
        self._job = federation.job
        self._journal = journal
        self._sampler: ClientSampler | None = None
        self._is_closing = False
        federation.warnings.add(*self.algorithm.warnings(federation.setup))
        attack, clients = self.experiment.attack, federation.setup.clients.values()
        if attack and attack.fraction and not any(client.corrupt for client in clients):
            federation.warnings.add(
                f"attack.fraction makes none of the {len(clients)} clients corrupt."
            )

    def configure_train(self, state: ServerState) -> DrawnCohort:
        """Draw the clients of the round after `state`."""
        experiment = self.experiment
        federation = self.federation
        round = state.round + 1
        chosen, absent = federation.gather(federation.awaited, round)
        if experiment.clients_per_round:
            rng = generator(experiment.seed, "sample", round)
            chosen = self._sampler_of(chosen).draw(experiment.clients_per_round, rng)
        return self._cohort(replace(state, round=round), chosen, absent, federation.quorum)

    def aggregate_train(
        self, before: ServerState, cohort: DrawnCohort
    ) -> tuple[ServerState, Metrics]:
        """Play the round out. Return where the run then stands, and the round's figures."""
        federation = self.federation
        received = federation.received_bytes
        cohort.require_present()
        folds: tuple[ServerState, ...] = ()
        if self._job.fold_count:
            work = self.algorithm.local_work(before.round + 1, federation.setup)
            folds = play_folds(before, cohort, job=self._job, work=work, play=self._play_fold)
        state, metrics, record = self._play(before, cohort)
        accepted = {**state.accepted, **dict.fromkeys(record.answered, state.round)}
        state = replace(state, accepted=accepted, folds=folds)
        missed = {name: failure.reason for name, failure in cohort.failures.items()}
        figures = {
            "clients": len(record.answered),
            "upload_bytes": federation.received_bytes - received,
            "losses": record.losses,
            **metrics,
            "missed": missed | federation.never_asked(),
            "idle": record.idle,
        }
        if len(self._job.ditto_lambdas) > 1 and cohort.lambdas:
            figures["lambdas"] = cohort.lambdas
        return state, figures

    def _play(
        self, before: ServerState, cohort: DrawnCohort
    ) -> tuple[ServerState, Metrics, RoundRecord]:
        played = None
        while played is None:
            with suppress(ClientsLost):
                played = self.algorithm.play(replace(before, round=before.round + 1), cohort)
        state, metrics = played
        outcome = cohort.outcome
        assert outcome is not None, "an algorithm's round must call cohort.aggregate"
        self.federation.warnings.add(*outcome.warnings)
        record = cohort.record()
        state = replace(
            state,
            parameters=state.parameters.to(before.parameters.dtype),
            buffers=outcome.buffers,
            first_loss=record.typical_loss if before.first_loss is None else before.first_loss,
        )
        self.require_sound(before, state, record.typical_loss)
        return state, metrics, record

    def _play_fold(self, before: ServerState, cohort: DrawnCohort) -> ServerState:
        return self._play(before, cohort)[0]

    def evaluates(self, round: int) -> bool:
        return self._job.evaluates(round) and self.federation.protection.may_evaluate(round)

    def configure_evaluate(self, state: ServerState, closing: Closing | None = None) -> Exchange:
        return ask_honest(self.federation, Evaluate, state, closing=closing)

    def aggregate_evaluate(
        self, state: ServerState, exchange: Exchange, arrived: Iterable[Message] | None = None
    ) -> Results:
        federation, failures = self.federation, dict[str, Failure]()
        replies = list(federation.receive(exchange, Evaluation, failures, arrived))
        task, cross_validated = federation.setup.task, self._job.cross_validated
        results = collect(task, replies, cross_validated=cross_validated)
        honest, scored = federation.honest_holders(), len(results.by_client)
        quorum = min(federation.quorum, len(honest))
        broken = sum(failure.kind == "not finite" for failure in failures.values())
        most_broke = scored < broken and scored < quorum <= scored + broken
        if most_broke or (broken and not results.summary):
            raise Diverged(f"the losses after round {state.round} are not finite")
        absent = {n: failures.get(n, OFFLINE).reason for n in honest if n not in results.by_client}
        unheard = {name: failures.get(name, OFFLINE) for name in absent}
        if federation.lacks_someone(unheard):
            quorum = len(honest)
        if scored < quorum:
            names = listing(f"{name} ({why})" for name, why in absent.items())
            raise short_of_quorum(f"its figures need {quorum} clients. Absent: {names}.", unheard)
        for name, why in absent.items():
            if state.accepted.get(name) == state.round:
                federation.warnings.add(
                    f"{name} is not in the evaluation of round {state.round}: {why}."
                )
        thresholds = results.summary.get("thresholds")
        if self._is_closing and thresholds and self.experiment.data.min_count > 1:
            results = collect(task, replies, self._recount(exchange, thresholds), cross_validated)
        cohort = self._cohort(state, federation.honest_at_hand(0, state.round), {}, quorum=1)
        results = self._by_objective(results)
        measured = self.algorithm.evaluate(state, cohort) if state.round else {}
        return replace(results, summary=results.summary | measured)

    def evaluate_front(self, state: ServerState, front: Front) -> list[Results]:
        """Score each point. They are compared with each other, so all have the same clients."""
        federation, failures = self.federation, dict[str, Failure]()
        request = self._front_request(state, front)
        exchange = federation.prepare(
            dict.fromkeys(federation.honest_at_hand(federation.awaited, state.round), request)
        )
        replies = dict(federation.receive(exchange, FrontScores, failures))
        honest = federation.honest_holders()
        absent = {name: failures.get(name, OFFLINE) for name in honest if name not in replies}
        if any(failure.kind == "not finite" for failure in absent.values()):
            raise Diverged("the losses of some points of the front are not finite")
        names = listing(f"{name} ({failure.reason})" for name, failure in absent.items())
        if len(replies) < min(federation.quorum, len(honest)) or federation.lacks_someone(absent):
            raise short_of_quorum(f"the scores of its front lack {names}.", absent)
        if absent:
            federation.warnings.add(f"The scores of the front lack {names}.")
        points = zip(*(reply.points for reply in replies.values()), strict=True)
        task = federation.setup.task
        return [self._by_objective(collect(task, zip(replies, own, strict=True))) for own in points]

    def _front_request(self, state: ServerState, front: Front) -> EvaluateFront:
        return EvaluateFront(
            run=self.federation.run,
            round=state.round,
            mixes=front.mixes,
            controls=front.controls,
            buffers=state.buffers,
        )

    def _by_objective(self, results: Results) -> Results:
        is_per_client = self.experiment.data.is_per_client
        return with_clients_as_objectives(results) if is_per_client else results

    def _recount(self, exchange: Exchange, thresholds: Thresholds) -> dict[str, Evaluation]:
        """Coarse histograms find a threshold, but only the sites can count exactly at it."""
        requests = {
            exchange.names[node]: request.model_copy(update={"thresholds": thresholds})
            for node, request in exchange.requests.items()
        }
        return dict(self.federation.receive(self.federation.prepare(requests), Evaluation, {}))

    def close(self, state: ServerState, *, evaluate: bool) -> Closed:
        """Recalibrate, work out the job's offsets, baselines and thresholds, and evaluate."""
        federation = self.federation
        if self._job.analysis is not None:
            return Closed(state)
        state, figures = recalibrated_run(federation, state)
        closing = closing_for(federation, state)
        is_balanced = any(spec.balanced for spec in federation.setup.task.objectives)
        has_subgroups = SUBGROUPS.is_asked(federation.protection)
        if not (evaluate or closing or is_balanced or has_subgroups):
            return Closed(state)
        self._is_closing = True
        results = self.aggregate_evaluate(state, self.configure_evaluate(state, closing))
        if has_subgroups:
            thresholds = results.summary.get("thresholds", {})
            figures["subgroups"] = subgroup_results(federation, state, closing, thresholds)
        return Closed(state, closing, replace(results, summary=results.summary | figures))

    def finish(self, closed: Closed, doubts: Doubts | None = None) -> None:
        """Hand every client the final model."""
        federation = self.federation
        state, closing, results = closed
        folds_for = fold_models(state, self._job, federation.setup)
        federation.await_joining(self.experiment.timeout)
        present, failures = federation.gather(0)
        thresholds = results.summary.get("thresholds", {}) if results else {}
        requests = {
            name: Finish(
                **federation.about_model(state, name),
                **folds_for(name),
                closing=closing,
                thresholds=thresholds,
                doubts=dict(doubts or {}),
            )
            for name in present + federation.idle_clients()
        }
        for name, reply in federation.receive(federation.prepare(requests), Finished, failures):
            federation.warnings.add(*(f"{name}: {printable(text)}" for text in reply.warnings))
        for name, failure in failures.items():
            federation.warnings.add(
                f"{name} did not get the final model ({failure.reason}); --resume offers it again."
            )
        unseen = [name for name in federation.honest_holders() if name not in state.accepted]
        if unseen and self._job.ditto_lambdas:
            federation.warnings.add(
                f"{listing(unseen)} took part in no round, so the personal figures count the "
                "untrained model for them."
            )

    def _cohort(
        self, state: ServerState, names: list[str], absent: dict[str, Failure], quorum: int
    ) -> DrawnCohort:
        if self._job.work.returns == "sums":  # an unprotected site may be asked again
            return ProtectedCohort(
                self.federation,
                state,
                names=names,
                absent=absent,
                quorum=quorum,
                journal=SumJournal(),
            )
        return GridCohort(self.federation, state, names=names, absent=absent, quorum=quorum)

    def _sampler_of(self, present: list[str]) -> ClientSampler:
        """The sampler is made anew only when the list of those present is another object."""
        if self._sampler is None or self._sampler.names is not present:
            clients = [self.federation.setup.clients[name] for name in present]
            sizes = [client.rows for client in clients]
            by_size = self.experiment.sampling == "size"
            self._sampler = ClientSampler(
                present, [c.labelled for c in clients], sizes if by_size else None
            )
        return self._sampler

    def require_sound(self, before: ServerState, state: ServerState, loss: float | None) -> None:
        """`loss` is that of the model before the step. Under an attack, a bad one is a result."""
        if not state.parameters.sum().isfinite():
            raise Diverged(f"the model of round {state.round} is not finite")
        first, attack = state.first_loss or 0, self.experiment.attack
        if loss is not None and loss > first and not (attack and attack.fraction):
            start = self.federation.setup.initial.parameters.abs().max().clamp(1)
            if max(loss / max(first, 1), float(before.parameters.abs().max() / start)) > EXPLOSION:
                raise Diverged(
                    f"by round {state.round} the loss has grown from {first:.3g} to {loss:.3g}"
                )
