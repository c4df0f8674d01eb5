"""What a site sums over its rows for the additive model, and how far one row can move each sum.

Each row's part is bounded by itself, whatever the model and the row. A person's rows have weights
that add up to 1, so the same bounds hold for a person.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.protocol.limits import LARGEST
from fedpareto.core.protocol.messages import SumCalibration, SumGradients
from fedpareto.core.protocol.work import MARGIN
from fedpareto.core.schema import ObjectiveSpec
from fedpareto.core.task import Task
from fedpareto.objectives.arrays import Floats
from fedpareto.objectives.kinds import label_kind_of
from fedpareto.training.models.additive import CONSTANT

from .rows import AdditiveRows, Piece, heads_of

CALIBRATION_BOUND = 1.5
"""The length of what one row adds to one label's calibration."""


class Part(NamedTuple):
    """A `total` that one person moves by at most `sensitivity`, and the name of its release."""

    release: str
    total: Tensor
    sensitivity: float


class _Fit(NamedTuple):
    """How a model fits one label on some rows. All is 0 in a row that lacks the label."""

    known: Floats
    scores: Floats
    residuals: Floats
    curvatures: Floats


def with_sizes(task: Task) -> list[str]:
    """Name the labels whose residuals have a size that must be measured."""
    return [spec.name for spec in task.objectives if label_kind_of(spec).is_squared_error]


def calibration_width(spec: ObjectiveSpec) -> int:
    return 3 * label_kind_of(spec).score_outputs + 2


def gradients(rows: AdditiveRows, request: SumGradients) -> list[Part]:
    """Sum the log-likelihood's gradients, in units of the bound. A row's labels are clipped as one.

    A second part counts the residuals that are above their size, less those below.
    """
    task = rows.task
    sizes = dict(zip(task.specs, request.sizes, strict=True))
    total = np.zeros(task.layout.parameters.size)
    heads = heads_of(task, total)
    balances = dict.fromkeys(with_sizes(task), 0.0)
    for piece, fits in _fits(rows, request.parameters):
        residuals = {
            name: fit.residuals / (sizes[name] * request.bound) for name, fit in fits.items()
        }
        input_squares = np.square(piece.inputs).sum(1)
        squares = np.zeros(len(piece.weights))
        for name, own in residuals.items():
            scored = own[:, : fits[name].scores.shape[1]]
            squares += np.square(scored).sum(1) * input_squares
            squares += np.square(own).sum(1) * CONSTANT**2
        factors = piece.weights * shortening(np.sqrt(squares), 1.0)
        for name, fit in fits.items():
            clipped = residuals[name] * factors[:, None]
            weights, biases = heads[name]
            scored_outputs = fit.scores.shape[1]
            weights[:scored_outputs] += clipped[:, :scored_outputs].T @ piece.inputs
            biases += CONSTANT * clipped.sum(0)
            if name in balances:
                signs = np.sign(abs(fit.residuals[:, 0]) - sizes[name])
                balances[name] += float((signs * fit.known) @ piece.weights)
    parts = [Part("gradients", torch.from_numpy(total), 1.0)]
    if balances:
        counted = torch.tensor(list(balances.values()), dtype=torch.float64)
        parts.append(Part("residual sizes", counted, math.sqrt(len(balances))))
    return parts


def calibration(rows: AdditiveRows, request: SumCalibration) -> Part:
    """Sum what a Newton step for each label's level and slope needs.

    With r a residual, h its curvature, s the score in spreads and u that cut at ±1, those are r, h
    and hu for each score, and then ru/√2 and hus/3.
    """
    task = rows.task
    spreads = dict(zip(task.specs, request.spreads, strict=True))
    totals = {spec.name: np.zeros(calibration_width(spec)) for spec in task.objectives}
    for piece, fits in _fits(rows, request.parameters):
        for name, fit in fits.items():
            factor = rows.typical[name].residual_factor
            scored = slice(fit.scores.shape[1])
            r = (factor * fit.residuals[:, scored]).clip(-1, 1)
            h = (factor * fit.curvatures[:, scored]).clip(0, 1)
            s = (fit.scores / spreads[name]).clip(-3, 3)
            u = s.clip(-1, 1)
            vectors = np.column_stack(
                [r, h, h * u, (r * u).sum(1) / math.sqrt(2), (h * u * s).sum(1) / 3]
            )
            lengths = np.linalg.norm(vectors, axis=1)
            totals[name] += (piece.weights * shortening(lengths, CALIBRATION_BOUND)) @ vectors
    total = torch.from_numpy(np.concatenate(list(totals.values())))
    return Part("calibration", total, CALIBRATION_BOUND * math.sqrt(len(totals)))


def shortening(lengths: Floats, bound: float) -> Floats:
    """Return the factors that clip vectors of these lengths to the bound."""
    factors: Floats = MARGIN * bound / np.maximum(lengths, MARGIN * bound)
    return factors


def _fits(rows: AdditiveRows, parameters: Tensor) -> Iterator[tuple[Piece, dict[str, _Fit]]]:
    """The server chooses the model, so whatever is not finite counts as 0, and nothing warns."""
    heads = heads_of(rows.task, parameters.double().numpy())
    for piece in rows.pieces():
        fits = {}
        for name, labels in piece.labels.items():
            kind = label_kind_of(rows.task.specs[name])
            if kind.spec.unscaled:  # it would only use up the other labels' room
                continue
            weights, biases = heads[name]
            known = ~np.isnan(labels)
            with np.errstate(all="ignore"):
                scores = piece.inputs @ weights.T
                found = kind.output_derivatives(scores + biases, np.where(known, labels, 0))
            arrays = (scores[:, : kind.score_outputs], *found)
            finite = (np.where(known[:, None] & (abs(own) < LARGEST), own, 0) for own in arrays)
            fits[name] = _Fit(known.astype(float), *finite)
        yield piece, fits
