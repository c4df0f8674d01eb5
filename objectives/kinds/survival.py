"""The time to an event, with censoring. `hazards.py` has its model, `follow_up.py` its counts."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.errors import UserError
from fedpareto.core.protocol.scores import Score
from fedpareto.core.schema import ObjectiveSpec
from fedpareto.core.settings.sections import Data, ObjectiveSettings
from fedpareto.objectives import follow_up, hazards, horizons
from fedpareto.objectives.alone import PENALTIES, Fit
from fedpareto.objectives.arrays import Flags, Floats, Index, midpoints
from fedpareto.objectives.concordance import concordance_samples
from fedpareto.objectives.cox import fit_cox
from fedpareto.objectives.hazards import INTERVALS, OUTPUTS
from fedpareto.objectives.resampling import Resamples
from fedpareto.objectives.small_counts import (
    are_few,
    regrouped,
    restored,
    sparse,
    with_ranking_lost,
)

from .base import cells_with_loss, counts_in, filled_span, loss_in, ratio, whole_counts
from .label import (
    EVIDENCE,
    TYPICAL_ROWS,
    LabelKind,
    OnnxGraph,
    PooledLabel,
    are_common,
    few_trials,
    prediction_column,
)

if TYPE_CHECKING:
    from torch import Tensor

RISK_EDGES = np.array([0, 0.02, 0.05, 0.1, 0.17, 0.25, 0.35, 0.45, 0.55, 0.7, 1])
NOISY_CELLS = (len(RISK_EDGES) - 1, INTERVALS + 1, 2)
"""A noisy release counts the rows by band of risk, by interval, and by event."""
LEAST_PICKED_EVENTS = 200


def survival_spec(name: str, edges: list[float], times: list[float] | None) -> ObjectiveSpec:
    """The last interval is stretched to hold all the `times`."""
    times = sorted(set(times or edges[2:-1:2]))
    edges = [*edges[:-1], max(edges[-1], times[-1])]
    return ObjectiveSpec(name=name, kind="survival", outputs=OUTPUTS, edges=edges, times=times)


class Survival(LabelKind):
    headline = "concordance"
    effect_measure = "hazard ratio"
    ranks_rows = True
    without_headline = "has no event that a row outlives, so it has no concordance"
    settings = ("event", "start", "times")
    described_by_sites = False
    counts_rows = True
    score_fields = ("follow_up", "close_pairs", "by_time", "ranking_lost")

    @classmethod
    def declared(cls, name: str, settings: ObjectiveSettings, data: Data) -> ObjectiveSpec | None:
        ends = data.range_of(settings.column or name)
        if not ends:
            return None
        return survival_spec(name, hazards.edges_of_range(*ends), settings.times)

    @classmethod
    def agreed(
        cls, name: str, settings: ObjectiveSettings, data: Data, column: PooledLabel
    ) -> ObjectiveSpec:
        """The sites tell the times of their events, and not those of their censored rows."""
        if not column.has_moments:
            raise UserError(
                f"The times of {name} cannot be divided into intervals: too few clients have "
                f"{data.min_count} events among their training rows (data.min_count). Give "
                f"{settings.column or name} its [shortest, longest] in [data.ranges]."
            )
        edges = hazards.edges_of_events(*column.mean_and_spread())
        return survival_spec(name, edges, settings.times)

    def validate(self) -> None:
        spec = self.spec
        has_sizes = spec.outputs == OUTPUTS and len(spec.edges) == INTERVALS + 1
        rises = all(start < end for start, end in itertools.pairwise(spec.edges))
        if not has_sizes or spec.edges[0] != 0 or not rises or spec.classes:
            raise ValueError(f"a survival objective has {INTERVALS} intervals, from 0 on")

    def encode(self, values: Floats, events: Floats | None) -> Floats:
        assert events is not None
        return hazards.labels_of(values, events, self.spec.edges)

    @staticmethod
    def loss(outputs: "Tensor", labels: "Tensor") -> "Tensor":
        return hazards.survival_loss(outputs, labels)

    @classmethod
    def slopes(cls, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        return hazards.survival_slopes(outputs, labels)

    def score_counts(self, outputs: Floats, labels: Floats) -> dict[str, Any]:
        return {
            "follow_up": follow_up.tally(hazards.risks_of(outputs), labels),
            "close_pairs": follow_up.close_pairs(labels),
            "by_time": [
                horizons.tally(risks, labels, horizon) for horizon, risks in self._risks(outputs)
            ],
        }

    def derived_metrics(self, score: Score) -> dict[str, float]:
        concordance = _binned_concordance(score)
        metrics = {} if concordance is None else {"concordance": restored(concordance, score)}
        for name, cells in zip(self._ratio_names(), score.by_time, strict=False):
            predicted, observed = horizons.predicted_and_observed(cells)
            if observed > 0:
                metrics[name] = predicted / observed
        return metrics

    def score_faults(self, score: Score) -> Iterator[str]:
        if max(score.follow_up, default=0) >= follow_up.CELLS:
            yield "histograms"
        if len(score.by_time) != len(self.spec.times):
            yield "histograms"
        for cells in score.by_time:
            if max(cells, default=0) >= horizons.CELLS or sum(cells.values()) > score.counted:
                yield "histograms"
        pairs = score.close_pairs
        if len(pairs) != 4 or not all(map(operator.le, pairs[::2], pairs[1::2])):
            yield "pairs"
        yield from super().score_faults(score)

    def hides_counts(self, score: Score, least: int) -> bool:
        """Whether the events, or the censored rows, are too few."""
        return are_few(follow_up.dense(score.follow_up).sum((0, 1)), least)

    def coarsened(self, score: Score, least: int) -> Score:
        if self.hides_counts(score, least):
            blank = {"follow_up": {}, "close_pairs": [0] * 4, "by_time": [{}] * len(score.by_time)}
            return score.model_copy(update=blank)
        censored, events = np.moveaxis(follow_up.dense(score.follow_up), 2, 0)
        cells = np.stack([regrouped(censored, least), regrouped(events, least)], 2)
        by_time = horizons.coarsened_together(score.by_time, events=int(events.sum()), least=least)
        coarse = score.model_copy(update={"follow_up": sparse(cells), "by_time": by_time})
        return with_ranking_lost(coarse, score, _binned_concordance)

    def curves(self, score: Score) -> dict[str, Any]:
        calibrations = zip(
            self.spec.times, map(horizons.calibration_of, score.by_time), strict=False
        )
        return {
            "risk_groups": follow_up.risk_groups(score.follow_up),
            "edges": self.spec.edges,
            "by_time": [{"time": time, **own} for time, own in calibrations if own],
        }

    def beats_a_constant(self, metrics: Mapping[str, float], curves: Mapping[str, Any]) -> bool:
        """The error is taken to be that of an AUC, of the events against all rows."""
        if "concordance" not in metrics:
            return True
        events = sum(group["events"] for group in curves.get("risk_groups", ()))
        error = math.sqrt((1 / max(events, 1) + 1 / curves["rows"]) / 12)
        return metrics["concordance"] - 0.5 > EVIDENCE * error

    def noisy_width(self) -> int:
        return math.prod(NOISY_CELLS) + 1

    def noisy_rows(self, losses: Floats, outputs: Floats, labels: Floats) -> Floats:
        """A count in one of the NOISY_CELLS, and the capped loss."""
        bands = RISK_EDGES[1:-1].searchsorted(hazards.risks_of(outputs))
        intervals = follow_up.periods_of(labels) // follow_up.PERIODS_EACH
        cells = np.ravel_multi_index((bands, intervals, labels > 0), NOISY_CELLS)
        return cells_with_loss(np.asarray(cells), math.prod(NOISY_CELLS), losses)

    def noisy_count(self, sums: Floats) -> Floats:
        rows: Floats = counts_in(sums).sum(-1)
        return rows

    def filled_cells(self, sums: Floats, deviation: float) -> Flags:
        by_band = sums[:-1].reshape(NOISY_CELLS[0], -1)
        bands = filled_span(by_band.sum(1), deviation * math.sqrt(by_band.shape[1]))
        return np.append(bands.repeat(by_band.shape[1]), True)

    def noisy_metrics(self, sums: Floats) -> dict[str, Floats]:
        """Pairs that end in one interval count half of the time, and so do pairs in one band."""
        cells = counts_in(sums).reshape(*sums.shape[:-1], *NOISY_CELLS)
        events = cells[..., 1]
        rows = cells.sum(-1)
        outliving = rows.sum(-1, keepdims=True) - rows.cumsum(-1) + rows / 2
        lower = outliving.cumsum(-2) - outliving / 2
        pairs = (events * outliving.sum(-2, keepdims=True)).sum((-2, -1))
        concordance = ratio((events * lower).sum((-2, -1)), pairs)
        return {"loss": loss_in(sums), "concordance": concordance.clip(0, 1)}

    def noisy_leads(self, sums: Floats) -> list[Floats]:
        return [self.noisy_metrics(sums)["concordance"] - 0.5]

    def noisy_score(self, sums: Floats) -> Score | None:
        """Each row is taken to lie in the middle of its band, and at the start of its interval."""
        counts = whole_counts(counts_in(sums)).reshape(NOISY_CELLS)
        rows = int(counts.sum())
        if not rows:
            return None
        cells = np.zeros(follow_up.SHAPE, np.int64)
        middles = follow_up.risk_bins((RISK_EDGES[:-1] + RISK_EDGES[1:]) / 2)
        cells[middles, :: follow_up.PERIODS_EACH] = counts
        return Score(rows=rows, means={}, follow_up=sparse(cells))

    def counted_groups(self, labels: Floats) -> list[Flags]:
        return [labels > 0, labels <= 0]

    def tellable_labels(self, labels: Floats, least: int) -> Floats:
        """Rows count as alike if they end in the same interval, and in the same way."""
        return labels[are_common(np.sign(labels) * np.ceil(abs(labels)), least)]

    @property
    def score_outputs(self) -> int:
        """Hazards are proportional: only the level differs between rows, or between sites."""
        return 1

    def output_derivatives(self, outputs: Floats, labels: Floats) -> tuple[Floats, Floats]:
        return hazards.derivatives(outputs, labels)

    def typical_labels(self) -> Floats:
        """The intervals hold about as many events each. Any other row outlives them all."""
        with_event = self.spec.shares[-1] if self.spec.shares else 0.5
        events = max(round(TYPICAL_ROWS * min(with_event, 0.95)), INTERVALS)
        censored = np.full(TYPICAL_ROWS - events, -float(INTERVALS))
        return np.concatenate([INTERVALS * midpoints(events), censored])

    def label_means(self, labels: Floats) -> list[float]:
        """Return the share of the rows that survives to each edge."""
        return [1.0, *hazards.life_table(labels).tolist()]

    def constant_outputs(self, means: Sequence[float]) -> list[float]:
        by_interval = -np.diff(np.log(np.clip(means, 1e-6, 1)))
        return list(hazards.outputs_for(by_interval.clip(1e-6)).tolist())

    def fit_alone(self, x: Floats, labels: Floats, people: Index) -> Fit:
        return fit_cox(x, labels, PENALTIES, people)

    def headline_samples(self, outputs: Floats, labels: Floats) -> list[Floats]:
        samples = concordance_samples(hazards.risks_of(outputs), labels)
        return [] if samples is None else [samples]

    def scarce_groups(self, labels: Floats) -> list[Flags]:
        return [labels > 0]

    def pick_rows(self, labels: Floats, order: Index, most: int) -> Index:
        """The first rows alone might hold none of a few events."""
        known = order[~np.isnan(labels[order])]
        return np.union1d(known[:most], known[labels[known] > 0][:LEAST_PICKED_EVENTS])

    def resampled_metrics(
        self, outputs: Floats, labels: Floats, resamples: Resamples
    ) -> dict[str, Floats]:
        metrics = {}
        for samples in self.headline_samples(outputs, labels):
            metrics["concordance"] = resamples.mean(samples).clip(0, 1)
        for name, (horizon, risks) in zip(self._ratio_names(), self._risks(outputs), strict=True):
            endings = horizons.endings_of(labels, horizon)
            counts = resamples.sum_by_class(np.ones(len(labels)), endings, horizons.ENDINGS)
            metrics[name] = resamples.mean(risks) / horizons.observed_risk(counts)
        return metrics | {"loss": resamples.mean(self.row_losses(outputs, labels))}

    def trials(self, metric: str, outputs: Floats, labels: Floats, *, unvaried: bool) -> int:
        if metric != "concordance":
            return 0
        return few_trials(int((labels > 0).sum()), unvaried=unvaried)

    def predictions(self, outputs: Floats) -> dict[str, NDArray[Any]]:
        chances = hazards.chances_of_surviving(outputs, self._positions_of_times())
        by_time = zip(self._survival_columns(), chances.T, strict=True)
        return {prediction_column(self.spec.name): hazards.risks_of(outputs), **dict(by_time)}

    def onnx_predictions(self, graph: OnnxGraph, outputs: str) -> dict[str, str]:
        mixing = np.vstack([np.ones(INTERVALS), hazards.DEPARTURE * np.eye(INTERVALS)])
        logits = graph.op("Add", graph.op("MatMul", outputs, mixing), hazards.USUAL_LOGIT)
        # onnxruntime has no Softplus in double precision.
        small = graph.op("Exp", graph.op("Neg", graph.op("Abs", logits)))
        rest = graph.op("Log", graph.op("Add", small, 1.0))
        by_interval = graph.op("Add", graph.op("Max", logits, 0.0), rest)

        def surviving(places: Floats) -> str:
            return graph.op("Exp", graph.op("MatMul", by_interval, -hazards.exposures(places)))

        mean = graph.op("ReduceMean", surviving(np.arange(1.0, INTERVALS + 1)), [1], keepdims=0)
        columns = {prediction_column(self.spec.name): graph.op("Sub", 1.0, mean)}
        chances = surviving(self._positions_of_times())
        for place, column in enumerate(self._survival_columns()):
            columns[column] = graph.op("Gather", chances, place, axis=1)
        return columns

    def _positions_of_times(self) -> Floats:
        return hazards.positions(self.spec.times, self.spec.edges)

    def _risks(self, outputs: Floats) -> Iterator[tuple[float, Floats]]:
        """Yield the position of each of the `times`, with each row's risk of an event by then."""
        positions = self._positions_of_times()
        risks = 1 - hazards.chances_of_surviving(outputs, positions)
        return zip(positions.tolist(), risks.T, strict=True)

    def _ratio_names(self) -> list[str]:
        return [f"calibration_ratio_{time!r}".removesuffix(".0") for time in self.spec.times]

    def _survival_columns(self) -> list[str]:
        name = self.spec.name
        return [f"survival_{name}_{time!r}".removesuffix(".0") for time in self.spec.times]


def _binned_concordance(score: Score) -> float | None:
    if not score.follow_up:
        return None
    return follow_up.binned_concordance(score.follow_up, score.close_pairs)
