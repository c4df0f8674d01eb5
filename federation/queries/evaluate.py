"""A site's scores of the global model, of its personal one, and of the baselines."""

from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.limits import check_finite, require
from fedpareto.core.protocol.messages import Evaluate, Evaluation, NoisyScores
from fedpareto.core.sums import Sums, Weighted
from fedpareto.core.task import Task
from fedpareto.federation.participant import Participant
from fedpareto.federation.score_sums import scores_from, sums_of_scores
from fedpareto.federation.terms import Terms
from fedpareto.objectives.kinds import has_labels
from fedpareto.objectives.noisy_scores import width_of
from fedpareto.objectives.score_checks import check_score
from fedpareto.privacy.answers import Disclosure, UnderMasks, UnderNoise
from fedpareto.privacy.dp.noise import SecretNoise
from fedpareto.privacy.protection import Protection
from fedpareto.training.evaluation.evaluate import evaluate
from fedpareto.training.evaluation.withholding import safe_scores

from .base import MODEL_FIELDS, Answered, Quota, Sender, SummedQuery, Verdicts, fold_verdicts
from .residuals import RESIDUALS


class EvaluateQuery(SummedQuery[Evaluate], UnderMasks, UnderNoise):
    """With noise, one unit moves each objective's vector by at most 1."""

    request = Evaluate
    phases = ("evaluate",)
    servers_choices = MODEL_FIELDS
    serves_scoring = True
    discloses = Disclosure(
        Evaluation,
        "evaluation",
        "metrics, and counts of rows by predicted risk, and by class or period of follow-up",
    )
    discloses_noisy = Disclosure(
        NoisyScores, "noisy scores", "counts and errors on the test rows, with noise"
    )

    def is_planned_by(self, job: ClientJob, protection: Protection) -> bool:
        return job.analysis is None

    def verdicts(self, request: Evaluate, terms: Terms) -> Verdicts:
        protection = terms.protection
        return fold_verdicts(request, terms, is_due=request.only is None) | {
            "round": terms.has_round(request.round) and protection.may_evaluate(request.round),
            "closing": request.closing is None or RESIDUALS.is_asked(protection),
            "thresholds": not (request.thresholds and protection.is_binding),
            "only": request.only is None or terms.has_singles,
        }

    def quota(self, request: Evaluate, job: ClientJob) -> Quota:
        is_last = request.round == job.rounds
        if request.only is not None:
            return Quota(f"the scores of {request.only} alone", due=is_last)
        if request.thresholds:
            return Quota("a count at the thresholds", due=is_last)
        if request.closing:
            return Quota("closing Evaluate", due=is_last)
        if job.work.front_points:  # those have taken the spare evaluations
            return Quota("Evaluate", due=is_last, spare=1)
        return Quota("Evaluate", due=job.evaluates(request.round))

    def answer(self, request: Evaluate, site: Participant) -> Evaluation:
        client = site.client(request)
        return safe_scores(evaluate(client, request), client)

    def answer_masked(self, request: Evaluate, site: Participant) -> Evaluation:
        """A run's figures are those of its honest clients, which the server cannot pick out."""
        if site.client(request).join.corrupt:
            return Evaluation(scores={})
        return self.answer(request, site)

    def answer_noisy(self, request: Evaluate, site: Participant, noise: SecretNoise) -> NoisyScores:
        if site.client(request).join.corrupt:
            return NoisyScores(sums={})
        return site.noisy_client().scores(request, noise)

    def check(self, request: Evaluate, reply: Evaluation | NoisyScores, sender: Sender) -> None:
        if isinstance(reply, NoisyScores):
            for objective, vector in reply.sums.items():
                require(len(vector) == width_of(sender.held(objective)), "scores")
                check_finite(vector)
            return
        has_baselines = bool(reply.gains or reply.scores.keys() & {"constant", "alone"})
        require(request.closing is not None or not has_baselines, "models")
        for objective in reply.gains:
            require(has_labels(sender.held(objective)), "objectives")
        for by_objective in reply.scores.values():
            for objective, by_split in by_objective.items():
                for score in by_split.values():
                    check_score(score, sender.held(objective))

    def sums(self, reply: Evaluation | NoisyScores, answered: Answered) -> Sums:
        if isinstance(reply, Evaluation):
            return sums_of_scores(reply)
        return Sums({("scores", name): Weighted(vector) for name, vector in reply.sums.items()})

    def read(self, pooled: Sums, task: Task) -> Evaluation:
        """Return all sites' exact scores together. Raises BadMessage unless they fit the task."""
        evaluation = scores_from(pooled)
        for by_objective in evaluation.scores.values():
            for objective, by_split in by_objective.items():
                require(objective in task.specs, "objectives")
                for score in by_split.values():
                    check_score(score, task.specs[objective], partly=True)
        return evaluation
