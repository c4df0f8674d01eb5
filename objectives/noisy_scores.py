"""The one release from the test rows: a short vector for each objective, and its score.

A row adds at most 1, in length, to each vector.

    binary       a count for its class and its tenth of the probabilities
    multiclass   a count for its class and whether it was right, and its capped loss
    regression   a count, and its squared and absolute error, each capped at 1
    survival     a count for its band of risk, its interval and its event, and its capped loss
    any other    a count, and its capped loss
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedpareto.core.protocol.scores import Score
from fedpareto.core.protocol.work import LOSS_CAP
from fedpareto.core.task import ObjectiveSpec

from . import follow_up
from .curves import bin_of
from .offsets import Floats
from .survival import INTERVALS, risks_of

BINS = 10
_COUNT, _LOSS = 0.9, math.sqrt(1 - 0.9**2)
"""How the length of a multiclass or a survival row is shared."""
RISK_EDGES = np.array([0, 0.02, 0.05, 0.1, 0.17, 0.25, 0.35, 0.45, 0.55, 0.7, 1])
_FOLLOW_UP = (BINS, INTERVALS + 1, 2)


def width_of(spec: ObjectiveSpec) -> int:
    widths = {"binary": 2 * BINS, "multiclass": 2 * spec.outputs + 1, "regression": 3}
    return (widths | {"survival": math.prod(_FOLLOW_UP) + 1}).get(spec.kind, 2)


def contributions(spec: ObjectiveSpec, losses: Tensor, outputs: Tensor, labels: Tensor) -> Tensor:
    """Return each labelled row's vector. Only the built-in kinds read outputs and labels."""
    losses = losses.double().nan_to_num(LOSS_CAP)
    capped, ones = losses.clamp(0, LOSS_CAP) / LOSS_CAP, torch.ones_like(losses)
    if spec.kind == "binary":
        chances = outputs[:, 0].double().nan_to_num().sigmoid()
        bins = torch.bucketize(chances, torch.from_numpy(_edges(spec)[1:-1]))
        return functional.one_hot(labels.long() * BINS + bins, 2 * BINS).double()
    if spec.kind == "multiclass":
        cells = 2 * labels.long() + (outputs.argmax(1) == labels)
        counts = functional.one_hot(cells, 2 * spec.outputs)
        return torch.column_stack([_COUNT * counts.double(), _LOSS * capped])
    if spec.kind == "survival":
        bands = RISK_EDGES[1:-1].searchsorted(risks_of(outputs.double().nan_to_num().numpy()))
        intervals = follow_up.periods_of(labels.numpy()) // follow_up.PERIODS_EACH
        places = np.ravel_multi_index((bands, intervals, labels.numpy() > 0), _FOLLOW_UP)
        counts = functional.one_hot(torch.as_tensor(places), math.prod(_FOLLOW_UP))
        return torch.column_stack([_COUNT * counts.double(), _LOSS * capped])
    if spec.kind == "regression":
        squares = losses.clamp(0, 1)
        return torch.column_stack([ones, squares, squares.sqrt()]) / math.sqrt(3)
    return torch.column_stack([ones, capped]) / math.sqrt(2)


def score_from(spec: ObjectiveSpec, sums: Floats) -> Score | None:
    """Read the sites' summed vectors. There is no score if the noise has left no rows."""
    if spec.kind == "binary":
        return _binary(spec, _whole(sums).reshape(2, BINS))
    if spec.kind == "survival":
        return _survival(sums)
    if spec.kind == "multiclass":
        counts = _whole(sums[:-1] / _COUNT).reshape(-1, 2)
        if not (rows := int(counts.sum())):
            return None
        loss = float(np.clip(sums[-1] / _LOSS / rows, 0, 1)) * LOSS_CAP
        totals, hits = counts.sum(1).tolist(), counts[:, 1].tolist()
        return Score(rows=rows, means={"loss": loss}, totals=totals, hits=hits)
    if not (rows := int(_whole(sums[:1] * math.sqrt(len(sums)))[0])):
        return None
    means = (sums[1:] / sums[0]).clip(0, 1).tolist()
    if spec.kind == "regression":
        return Score(rows=rows, means={"loss": means[0], "mae": means[1] * spec.scale})
    return Score(rows=rows, means={"loss": means[0] * LOSS_CAP})


def _binary(spec: ObjectiveSpec, counts: Floats) -> Score | None:
    """Each row is taken to lie in the middle of its bin."""
    if not (rows := int(counts.sum())):
        return None
    edges = _edges(spec)
    chances = (edges[:-1] + edges[1:]) / 2
    wrong, says_yes = np.stack([chances, 1 - chances]), chances > spec.threshold
    histograms: list[dict[int, int]] = [{}, {}]
    for (side, at), count in np.ndenumerate(counts):
        place = bin_of(float(chances[at]))
        histograms[side][place] = histograms[side].get(place, 0) + int(count)
    return Score(
        rows=rows,
        means={
            "loss": float(-(counts * np.log1p(-wrong)).sum()) / rows,
            "brier": float((counts * wrong**2).sum()) / rows,
        },
        totals=counts.sum(1).tolist(),
        hits=[int(counts[0, ~says_yes].sum()), int(counts[1, says_yes].sum())],
        negatives=histograms[0],
        positives=histograms[1],
    )


def _survival(sums: Floats) -> Score | None:
    """Each row is taken to lie in the middle of its band, and at the start of its interval."""
    counts = _whole(_without_negatives(sums[:-1] / _COUNT)).reshape(_FOLLOW_UP)
    if not (rows := int(counts.sum())):
        return None
    cells = np.zeros(follow_up.SHAPE, np.int64)
    middles = follow_up.risk_bins((RISK_EDGES[:-1] + RISK_EDGES[1:]) / 2)
    cells[middles, :: follow_up.PERIODS_EACH] = counts
    loss = float(np.clip(sums[-1] / _LOSS / rows, 0, 1)) * LOSS_CAP
    return Score(rows=rows, means={"loss": loss}, follow_up=follow_up.sparse(cells))


def _without_negatives(counts: Floats) -> Floats:
    """Return the nearest counts with the same sum. Mere clipping would fill the empty cells."""
    ordered = np.sort(counts)[::-1]
    cut = ((ordered.cumsum() - max(counts.sum(), 0)) / np.arange(1, len(counts) + 1)).max()
    kept: Floats = (counts - cut).clip(0)
    return kept


def _edges(spec: ObjectiveSpec) -> Floats:
    """The edge nearest to the threshold moves onto it, so that right answers can be counted."""
    edges = np.linspace(0.0, 1.0, BINS + 1)
    edges[min(max(round(spec.threshold * BINS), 1), BINS - 1)] = spec.threshold
    return edges


def _whole(counts: Floats) -> Floats:
    whole: Floats = np.rint(counts.clip(0, 2**30))
    return whole
