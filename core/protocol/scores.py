"""The records in which a site reports on a model. `objectives/` fills them, and reads them."""

from typing import Annotated

from pydantic import Field

from fedpareto.core.record import Record
from fedpareto.core.schema import Size

AUC_BINS = 2048


Histogram = dict[Annotated[int, Field(ge=0, lt=AUC_BINS)], Size]


class Score(Record):
    """Means and counts, from which every metric follows for one client or for a pool of them.

    The objective's kind says which fields it fills. `totals` and `hits` count each class's rows
    and right answers, and `confusion` the rows by true and predicted class. `negatives` and
    `positives` are the histograms of two classes' scores. `labels` is the mean and variance of a
    numeric label. `follow_up` and `close_pairs` count times to an event, as in `follow_up.py`, and
    `by_time` as in `horizons.py`. `people` is 0 unless one person may have several rows.

    The kind withholds or merges what covers few rows. `merged` then has the rows and hits of the
    rare classes together. `ranking_lost` is what the merging of bins took off the AUC or the
    concordance, times the rows.
    """

    rows: Annotated[Size, Field(ge=1)]
    means: Annotated[dict[str, float], Field(max_length=100)]
    totals: list[Size] = Field(default_factory=list)
    hits: list[Size] = Field(default_factory=list)
    confusion: list[list[Size]] = Field(default_factory=list)
    negatives: Histogram = Field(default_factory=dict)
    positives: Histogram = Field(default_factory=dict)
    labels: tuple[float, Annotated[float, Field(ge=0)]] | None = None
    follow_up: dict[Size, Size] = Field(default_factory=dict)
    close_pairs: list[Annotated[int, Field(ge=0, le=2**62)]] = Field(default_factory=list)
    by_time: Annotated[list[dict[Size, Size]], Field(max_length=20)] = Field(default_factory=list)
    people: Size = 0
    merged: tuple[Size, Size] = (0, 0)
    ranking_lost: Annotated[float, Field(ge=-(2**40), le=2**40)] = 0.0

    @property
    def counted(self) -> int:
        """The rows that the counts cover. Those of a site that withheld its counts are missing."""
        return sum(self.totals) + self.merged[0] + sum(self.follow_up.values())


Figure = Annotated[float, Field(ge=-1e30, le=1e30)]


class Gain(Record):
    """A site's headline metric with the run's model and alone, and their difference's error.

    `shared` is the figure of the run's model as the site uses it: its personal model if it has
    one, and else the global model. `error` is a standard error with `freedom` degrees of freedom.
    That is one less than the people in the rarest class. `variance` is that of a numeric label, by
    which R² divides. The two models had the `trained_share` of the final models' rows.
    """

    rows: Annotated[Size, Field(ge=1)]
    shared: Figure
    alone: Figure
    error: Annotated[Figure, Field(ge=0)]
    freedom: Annotated[Size, Field(ge=1)]
    variance: Annotated[Figure, Field(ge=1e-12)] = 1.0
    trained_share: Annotated[float, Field(ge=0.5, le=1)] = 1.0


Amount = Annotated[float, Field(ge=0, le=1e30)]


class ResidualSums(Record):
    """One site's sums for one objective, with an entry for each of the head's outputs.

    `means` are its labels' means, its classes' shares, or the shares that survive to each edge.
    If the loss is a squared error, `statistics` (g²/h) and `curvatures` (h) are those of a unit
    variance, and `squares` sums the squared residuals.
    """

    rows: Annotated[Size, Field(ge=1)]
    means: list[Annotated[float, Field(ge=-1e31, le=1e31)]]
    statistics: list[Amount]
    curvatures: list[Amount]
    squares: Amount


class Recalibration(Record):
    """Outputs z become `centre` + `slope` (z − `centre`), and then shift by `level`."""

    centre: list[Figure]
    level: Annotated[float, Field(ge=-100, le=100)] = 0.0
    slope: Annotated[float, Field(gt=0, le=100)] = 1.0


class RecalibrationSums(Record):
    """Some rows' log-likelihood: its gradient in the level and the slope, and minus its Hessian."""

    gradient: tuple[Figure, Figure]
    information: tuple[Amount, Figure, Amount]


class Prior(Record):
    """τ² for each output, and the variance of the residuals if the loss is a squared error."""

    spreads: list[Amount]
    variance: Annotated[float, Field(gt=0, le=1e30)] = 1.0
