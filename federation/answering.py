"""A client's side of every exchange."""

from fedpareto.core.protocol.messages import Reply, Request

from .participant import Participant
from .queries.table import query_of


def answer(site: Participant, request: Request) -> Reply:
    """Return what leaves the client. In a protected run, that is what its guard lets out."""
    query = query_of(request)
    site.take_up(request)
    if site.guard is None:
        return query.answer(request, site)
    query.require_implied(request, site.terms)
    return site.guard.answer(query, request)
