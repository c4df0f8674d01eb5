"""A site's scores of many points of a front, in one exchange and so in one noisy release."""

from collections.abc import Iterator

from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.limits import require
from fedpareto.core.protocol.messages import (
    Evaluate,
    EvaluateFront,
    Evaluation,
    FrontScores,
    NoisyFrontScores,
    NoisyScores,
)
from fedpareto.core.sums import Sums
from fedpareto.federation.participant import Participant
from fedpareto.federation.state import mixed
from fedpareto.federation.terms import Terms
from fedpareto.privacy.answers import Disclosure, UnderMasks, UnderNoise
from fedpareto.privacy.choice import protection_of
from fedpareto.privacy.dp.noise import SecretNoise
from fedpareto.privacy.protection import Protection

from .base import Answered, Quota, Sender, SummedQuery, Verdicts
from .evaluate import EvaluateQuery

_ONE_MODEL = EvaluateQuery()


class EvaluateFrontQuery(SummedQuery[EvaluateFront], UnderMasks, UnderNoise):
    """With noise, it takes the place of `Evaluate`. Each of N points has √N times that noise."""

    request = EvaluateFront
    phases = ("front",)
    servers_choices = ("controls", "buffers")
    discloses = Disclosure(FrontScores, "front", "an evaluation of each point of the front")
    discloses_noisy = Disclosure(
        NoisyFrontScores,
        "noisy front",
        "counts and errors on the test rows for each point of the front, with noise",
    )

    def is_planned_by(self, job: ClientJob, protection: Protection) -> bool:
        return job.work.front_points > 0

    def verdicts(self, request: EvaluateFront, terms: Terms) -> Verdicts:
        widths = {len(mix) for mix in request.mixes}
        is_planned = len(request.mixes) == terms.job.work.front_points
        return {
            "round": request.round == terms.job.rounds,
            "mixes": is_planned and {(width,) for width in widths} == {request.controls.shape[:1]},
        }

    def quota(self, request: EvaluateFront, job: ClientJob) -> Quota | None:
        if protection_of(job).is_binding:
            return None  # the journal has one answer, and repeats it
        return Quota("the scores of the front", due=True, spare=0)

    def answer(self, request: EvaluateFront, site: Participant) -> FrontScores:
        return FrontScores(points=[_ONE_MODEL.answer(own, site) for own in _points_of(request)])

    def answer_masked(self, request: EvaluateFront, site: Participant) -> FrontScores:
        points = _points_of(request)
        return FrontScores(points=[_ONE_MODEL.answer_masked(own, site) for own in points])

    def answer_noisy(
        self, request: EvaluateFront, site: Participant, noise: SecretNoise
    ) -> NoisyFrontScores:
        count = len(request.mixes)
        if site.client(request).join.corrupt:
            return NoisyFrontScores(points=[NoisyScores(sums={})] * count)
        client = site.noisy_client()
        return NoisyFrontScores(
            points=[client.scores(own, noise, models=count) for own in _points_of(request)]
        )

    def check(
        self, request: EvaluateFront, reply: FrontScores | NoisyFrontScores, sender: Sender
    ) -> None:
        require(len(reply.points) == len(request.mixes), "points")
        example = next(_points_of(request))
        points: list[Evaluation | NoisyScores] = [*reply.points]
        for point in points:
            _ONE_MODEL.check(example, point, sender)

    def sums(self, reply: FrontScores | NoisyFrontScores, answered: Answered) -> Sums:
        """Each label ends in its point's place."""
        points: list[Evaluation | NoisyScores] = [*reply.points]
        sums = Sums()
        for place, point in enumerate(points):
            for label, values in _ONE_MODEL.sums(point, answered).items():
                sums[*label, str(place)] = values
        return sums

    def by_point(self, pooled: Sums, count: int) -> list[Sums]:
        """Return the sums that `Evaluate` would have given for each point."""
        points = {str(place): Sums() for place in range(count)}
        for label, values in pooled.items():
            points[label[-1]][label[:-1]] = values
        return list(points.values())


def _points_of(request: EvaluateFront) -> Iterator[Evaluate]:
    for mix in request.mixes:
        yield Evaluate(
            run=request.run,
            round=request.round,
            accepted=0,
            parameters=mixed(request.controls, mix),
            buffers=request.buffers,
        )
