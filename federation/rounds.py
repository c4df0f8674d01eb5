"""The frame around an algorithm's round, for our loop and for Flower's `start` alike."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fedpareto.core.errors import EXPLOSION, Diverged, NoQuorum, listing, printable
from fedpareto.core.protocol.messages import (
    AboutModel,
    Closing,
    Doubts,
    Evaluate,
    EvaluateFront,
    Evaluation,
    Finish,
    Finished,
    FrontScores,
    Residuals,
    SumResiduals,
    Thresholds,
)
from fedpareto.core.protocol.scores import ResidualSums
from fedpareto.core.seeds import generator
from fedpareto.federation.cohorts.base import ClientsLost, Failure, short_of_quorum
from fedpareto.federation.cohorts.grid import GridCohort
from fedpareto.federation.cohorts.sampling import ClientSampler
from fedpareto.objectives.offsets import closing_of

from .algorithm import Front, Metrics, algorithm_in
from .cohorts.drawn import DrawnCohort
from .cohorts.protected import ProtectedCohort
from .evaluation import Results, collect, with_clients_as_objectives
from .exchange import Exchange
from .federation import OFFLINE, Federation
from .queries.residuals import RESIDUALS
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
        played = None
        cohort.require_present()
        while played is None:
            with suppress(ClientsLost):
                played = self.algorithm.play(replace(before, round=before.round + 1), cohort)
        state, metrics = played
        outcome = cohort.outcome
        assert outcome is not None, "an algorithm's round must call cohort.aggregate"
        federation.warnings.add(*outcome.warnings)
        record = cohort.record()
        state = replace(
            state,
            parameters=state.parameters.to(before.parameters.dtype),
            buffers=outcome.buffers,
            accepted={**state.accepted, **dict.fromkeys(record.answered, state.round)},
            first_loss=record.typical_loss if before.first_loss is None else before.first_loss,
        )
        self.require_sound(before, state, record.typical_loss)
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

    def evaluates(self, round: int) -> bool:
        return self._job.evaluates(round) and self.federation.protection.may_evaluate(round)

    def configure_evaluate(self, state: ServerState, closing: Closing | None = None) -> Exchange:
        return self._ask_honest(Evaluate, state, closing=closing)

    def aggregate_evaluate(
        self, state: ServerState, exchange: Exchange, arrived: Iterable[Message] | None = None
    ) -> Results:
        federation, failures = self.federation, dict[str, Failure]()
        replies = list(federation.receive(exchange, Evaluation, failures, arrived))
        results = collect(federation.setup.task, replies)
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
            results = collect(federation.setup.task, replies, self._recount(exchange, thresholds))
        cohort = self._cohort(state, self._honest(0, state), {}, quorum=1)
        results = self._by_objective(results)
        return replace(results, summary=results.summary | self.algorithm.evaluate(state, cohort))

    def evaluate_front(self, state: ServerState, front: Front) -> list[Results]:
        """Score each point. They are compared with each other, so all have the same clients."""
        federation, failures = self.federation, dict[str, Failure]()
        request = self._front_request(state, front)
        exchange = federation.prepare(
            dict.fromkeys(self._honest(federation.awaited, state), request)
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

    def close(self, state: ServerState, *, evaluate: bool) -> tuple[Closing | None, Results | None]:
        """Work out the job's offsets, baselines and thresholds, and evaluate with them."""
        task = self.federation.setup.task
        closing = None
        if RESIDUALS.is_asked(self.federation.protection):
            constants, priors = closing_of(task.objectives, self._residual_sums(state))
            closing = Closing(constants=constants, priors=priors)
        if not (evaluate or closing or any(spec.balanced for spec in task.objectives)):
            return None, None
        self._is_closing = True
        return closing, self.aggregate_evaluate(state, self.configure_evaluate(state, closing))

    def _residual_sums(self, state: ServerState) -> list[dict[str, ResidualSums]]:
        federation, failures = self.federation, dict[str, Failure]()
        exchange = self._ask_honest(SumResiduals, state)
        replies = dict(federation.receive(exchange, Residuals, failures))
        absent = {
            n: failures.get(n, OFFLINE) for n in federation.honest_holders() if n not in replies
        }
        if federation.lacks_someone(absent):
            names = listing(f"{name} ({failure.reason})" for name, failure in absent.items())
            raise NoQuorum(f"its closing needs all clients. Absent: {names}.")
        return [reply.sums for reply in replies.values()]

    def finish(
        self,
        state: ServerState,
        closing: Closing | None,
        results: Results | None,
        doubts: Doubts | None = None,
    ) -> None:
        """Hand every client the final model."""
        federation = self.federation
        federation.await_joining(self.experiment.timeout)
        present, failures = federation.gather(0)
        thresholds = results.summary.get("thresholds", {}) if results else {}
        requests = {
            name: Finish(
                **federation.about_model(state, name),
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

    def _ask_honest(self, kind: type[AboutModel], state: ServerState, **more: Any) -> Exchange:
        federation = self.federation
        names = self._honest(federation.awaited, state)
        return federation.prepare(
            {n: kind(**federation.about_model(state, n), **more) for n in names}
        )

    def _honest(self, least: int, state: ServerState) -> list[str]:
        present, _ = self.federation.gather(least, state.round)
        return [name for name in present if not self.federation.setup.clients[name].corrupt]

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
