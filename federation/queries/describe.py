"""The first exchange of a run: what does a site's data look like?"""

import math

from fedpareto.core.protocol.limits import require
from fedpareto.core.protocol.messages import BadMessage, Describe, Description
from fedpareto.core.schema import (
    MOST_CATEGORIES,
    MOST_CATEGORIES_IN_ALL,
    ColumnSummary,
    Schema,
    is_shareable,
)
from fedpareto.federation.participant import Participant
from fedpareto.objectives.score_checks import check_spec
from fedpareto.privacy.answers import Disclosure, UnderMasks, UnderNoise
from fedpareto.privacy.dp.noise import SecretNoise
from fedpareto.privacy.dp.trial import may_be_ragged

from .base import Query, Sender

MOST_INPUTS = 2**28
MOST_AXES = 8
_NAME_ALONE = Disclosure(Description, "description", "the site's name, and no figure from its rows")


class DescribeQuery(Query[Describe], UnderMasks, UnderNoise):
    request = Describe
    serves_scoring = True
    discloses = Disclosure(
        Description, "description", "each column's mean and spread, or its categories"
    )
    discloses_masked = _NAME_ALONE
    discloses_noisy = _NAME_ALONE

    def answer(self, request: Describe, site: Participant) -> Description:
        told = site.source(request).describe(site.name)
        return told.model_copy(update={"columns": {}}) if site.job.only_scores else told

    def answer_masked(self, request: Describe, site: Participant) -> Description:
        """The columns are named, and their moments are left to a `Tally`."""
        told = self.answer(request, site)
        columns = dict.fromkeys(told.columns, ColumnSummary())
        return Description(name=site.name, known=told.known, columns=columns)

    def answer_noisy(self, request: Describe, site: Participant, noise: SecretNoise) -> Description:
        known = self.answer(request, site).known
        if known and site.job.model.factory and may_be_ragged(site.job):
            known = known.model_copy(update={"input_shape": ()})  # it would be one item's
        return Description(name=site.name, known=known)

    def check(self, request: Describe, reply: Description, sender: Sender) -> None:
        sender.require_name(reply.name)
        is_table = bool(request.settings["data"]["features"])
        require(is_table or reply.known is not None, "description")
        for summary in reply.columns.values():
            _check_words(summary.categories, MOST_CATEGORIES, "categories of one column")
        if reply.known:
            _check_schema(reply.known)


def _check_schema(schema: Schema) -> None:
    require(schema.features is None and len(schema.input_shape) <= MOST_AXES, "inputs")
    require(0 < math.prod(schema.input_shape) <= MOST_INPUTS, "inputs")
    require(len(schema.specs) == len(schema.objectives), "objectives")
    _check_words(list(schema.specs), MOST_CATEGORIES, "objectives")
    for spec in schema.objectives:
        _check_words(spec.classes, MOST_CATEGORIES_IN_ALL, "classes")
        check_spec(spec)


def _check_words(words: list[str], most: int, what: str) -> None:
    if len(words) > most:
        raise BadMessage(f"it has {len(words):,} {what}, and the limit is {most:,}")
    if not all(map(is_shareable, words)):
        raise BadMessage(f"one of its {what} is empty, too long, or holds control characters")
