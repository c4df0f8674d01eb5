"""The table of queries. A request that is not in it is refused."""

from typing import Any

from fedpareto.core import registry
from fedpareto.core.errors import NotAgreed, printable
from fedpareto.core.protocol.messages import Opening, Ready, Reply, Request, SumStatistic
from fedpareto.federation.terms import Terms
from fedpareto.privacy.answers import Summed

from .additive import CalibrationQuery, GradientsQuery
from .analysis import AnalysisQuery
from .base import Query, Sender
from .bins import BinsQuery
from .collect import CollectOpeningQuery, CollectQuery, check_ready
from .combine import CombineQuery
from .count import CountQuery
from .describe import DescribeQuery
from .evaluate import EvaluateQuery
from .finish import FinishQuery
from .folds import UNSEEN, TrainFoldsQuery
from .front import EvaluateFrontQuery
from .join import JoinQuery
from .probe import ProbeQuery
from .residuals import RESIDUALS
from .statistic import Statistic
from .subgroups import SUBGROUPS, SpreadsQuery
from .tally import TallyQuery
from .train import TrainQuery

TALLY = TallyQuery()
COUNT = CountQuery()
BINS = BinsQuery()
TRAIN = TrainQuery()
COMBINE = CombineQuery()
EVALUATE = EvaluateQuery()
FRONT = EvaluateFrontQuery()
ROUND_SUMS = {
    "gradients": GradientsQuery(),
    "calibration": CalibrationQuery(),
    "analysis": AnalysisQuery(),
}
STATISTICS: dict[str, Statistic] = {
    name: registry.load(code)(name) for name, code in registry.TABLES["statistic"].items()
}

QUERIES: list[Query[Any]] = [
    DescribeQuery(),
    TALLY,
    COUNT,
    BINS,
    JoinQuery(),
    TRAIN,
    TrainFoldsQuery(),
    COMBINE,
    *ROUND_SUMS.values(),
    ProbeQuery(),
    RESIDUALS,
    UNSEEN,
    EVALUATE,
    SpreadsQuery(),
    SUBGROUPS,
    FRONT,
    FinishQuery(),
]


def _by_phase(*, opening: bool) -> dict[str, Summed]:
    by_phase: dict[str, Summed] = {}
    for query in (*QUERIES, *STATISTICS.values()):
        if isinstance(query, Summed) and issubclass(query.request, Opening) == opening:
            if taken := by_phase.keys() & query.phases:
                raise ValueError(f"Two queries are named {taken.pop()}. Rename the new one.")
            by_phase |= dict.fromkeys(query.phases, query)
    return by_phase


QUERIES += [CollectOpeningQuery(_by_phase(opening=True)), CollectQuery(_by_phase(opening=False))]
_BY_REQUEST = {query.request: query for query in QUERIES}


def query_of(request: Request) -> Query[Any]:
    query = _BY_REQUEST.get(type(request))
    kind = type(request).__name__
    if isinstance(request, SumStatistic):
        query = STATISTICS.get(request.statistic)
        kind = request.statistic
    if query is None:
        raise NotAgreed(printable(f"The agreed job implies no request of the kind {kind}."))
    return query


def require_implied(request: Request, terms: Terms) -> None:
    """At a site: raise NotAgreed unless the job implies this request."""
    query_of(request).require_implied(request, terms)


def check_reply(request: Request, reply: Reply, sender: Sender) -> None:
    """At the server: raise BadMessage unless the reply is a proper answer to the request."""
    if isinstance(reply, Ready):
        check_ready(reply, sender)
    else:
        query_of(request).check(request, reply, sender)
