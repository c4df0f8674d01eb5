"""What every objective has, with or without labels: its metrics, and what a site may report."""

import math
from collections.abc import Collection, Iterator
from typing import ClassVar

import numpy as np

from fedpareto.core.objective import Objective
from fedpareto.core.protocol.scores import Score
from fedpareto.core.protocol.work import LOSS_CAP
from fedpareto.core.schema import ObjectiveSpec
from fedpareto.objectives.arrays import Flags, Floats, Index

_COUNT_SHARE = 0.9
_LOSS_SHARE = math.sqrt(1 - _COUNT_SHARE**2)
"""How a row's length of 1 is divided between its count in a cell and its loss."""


class ObjectiveKind:
    """All that differs by the kind of an objective. An instance serves one `spec`.

    Settings are validated with a kind's class, so its file must import without torch.
    """

    objective: ClassVar[Objective | None] = None
    """The loss and the metrics over a batch, for a built-in kind that has no labels."""
    described_by_sites: ClassVar[bool] = True
    """Whether a site may offer such a spec ready made, as sources other than tables do."""
    is_squared_error: ClassVar[bool] = False
    """Whether the loss is a squared error, whose size says how much the residuals vary."""
    score_fields: ClassVar[tuple[str, ...]] = ()
    """The fields of a `Score` that this kind fills, beside `rows` and `means`."""
    counts_rows: ClassVar[bool] = False
    """Whether those fields count every row, unless the site withholds its counts."""

    def __init__(self, spec: ObjectiveSpec) -> None:
        self.spec = spec

    def validate(self) -> None:
        """Raise ValueError for a spec that this kind could not compute with."""

    def has_its_shape(self) -> bool:
        """Whether the spec has as many outputs and classes as this kind gives it."""
        return True

    def mean_names(self) -> Collection[str]:
        """Name the `means` that a score may have beside its loss."""
        return self.objective.metrics if self.objective else ()

    def metrics(self, score: Score) -> dict[str, float]:
        """Return each metric that a score defines, be it one site's or a pool of them."""
        return {"loss": score.means["loss"], **self.derived_metrics(score), **score.means}

    def derived_metrics(self, score: Score) -> dict[str, float]:
        """Return the metrics that are no means over rows."""
        return {}

    def score_faults(self, score: Score) -> Iterator[str]:
        """Name each part of a reported score that no rows could have given."""
        yield from ()

    def hides_counts(self, score: Score, least: int) -> bool:
        """Whether some group of the rows is too small to be counted."""
        return False

    def coarsened(self, score: Score, least: int) -> Score:
        """Merge or withhold a score's counts, until none covers fewer than `least` rows."""
        return score

    # The one noisy release from the test rows. Its `sums` may have leading axes.

    def noisy_width(self) -> int:
        """Return the length of the vectors of `noisy_rows`."""
        return 2

    def noisy_rows(self, losses: Floats, outputs: Floats, labels: Floats) -> Floats:
        """Return what each row adds to the noisy release: a vector of length at most 1.

        By default that is a count and the capped loss.
        """
        parts: Floats = np.column_stack([np.ones(len(losses)), _capped(losses)])
        return parts / math.sqrt(2)

    def noisy_count(self, sums: Floats) -> Floats:
        """Return the number of rows."""
        return sums[..., 0] * math.sqrt(2)

    def noisy_metrics(self, sums: Floats) -> dict[str, Floats]:
        """Work each metric out from the sums as they are. Cutting them at 0 would bias it."""
        return {"loss": ratio(sums[..., 1], sums[..., 0]).clip(0, 1) * LOSS_CAP}

    def noisy_leads(self, sums: Floats) -> list[Floats]:
        """Return figures that are above 0 only for a model that beats a constant, as R² is."""
        return []

    def filled_cells(self, sums: Floats, deviation: float) -> Flags:
        """Flag the entries that may hold rows. The others hold only noise, and count as 0."""
        return np.ones(len(sums), bool)

    def sampling_variances(self, sums: Floats) -> Floats:
        """Say how much each sum would vary between sets of test rows. By default, as a count."""
        variances = sums.clip(0)
        if not self.counts_rows:  # the first sum is then the number of rows, which is given
            variances[0] = 0
        return variances

    def noisy_score(self, sums: Floats) -> Score | None:
        """Return the nearest possible counts, if a report can draw any."""
        return None


def ratio(numerator: Floats, denominator: Floats) -> Floats:
    """Divide. Where the noise has left nothing to divide by, the result is NaN."""
    quotient: Floats = numerator / np.where(denominator > 0, denominator, np.nan)
    return quotient


def whole_counts(counts: Floats) -> Floats:
    """Return the nearest whole counts with the same sum. Mere clipping would fill empty cells."""
    ordered = np.sort(counts)[::-1]
    cut = ((ordered.cumsum() - max(counts.sum(), 0)) / np.arange(1, len(counts) + 1)).max()
    whole: Floats = np.rint((counts - cut).clip(0, 2**30))
    return whole


def filled_span(rows: Floats, deviation: float) -> Flags:
    """Flag the bins from just before the first that clearly has rows to just after the last."""
    clear = np.flatnonzero(rows > 3 * deviation)
    places = np.arange(len(rows))
    if not len(clear):
        return places >= 0
    span: Flags = (places >= clear[0] - 1) & (places <= clear[-1] + 1)
    return span


def one_hot(cells: Index, count: int) -> Floats:
    """Return a row for each of the `cells`, with a 1 in that one of `count` places."""
    vectors = np.zeros((len(cells), count))
    vectors[np.arange(len(cells)), cells] = 1
    return vectors


def cells_with_loss(cells: Index, count: int, losses: Floats) -> Floats:
    """Return noisy rows that each count in one of `count` cells, and add their capped loss."""
    return np.column_stack([_COUNT_SHARE * one_hot(cells, count), _LOSS_SHARE * _capped(losses)])


def counts_in(sums: Floats) -> Floats:
    """Read the cells' noisy counts from a sum of `cells_with_loss`."""
    return sums[..., :-1] / _COUNT_SHARE


def loss_in(sums: Floats) -> Floats:
    """Read the mean loss from a sum of `cells_with_loss`."""
    shares: Floats = ratio(sums[..., -1] / _LOSS_SHARE, counts_in(sums).sum(-1)).clip(0, 1)
    return shares * LOSS_CAP


def _capped(losses: Floats) -> Floats:
    shares: Floats = losses.clip(0, LOSS_CAP) / LOSS_CAP
    return shares
