"""Scoring a model on a client's rows."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.errors import DataError, blamed_on
from fedpareto.core.losses import ROW_LOSSES, prediction_of
from fedpareto.core.scores import AUC_BINS, Score, pool
from fedpareto.core.seeds import torch_seeded
from fedpareto.core.task import ObjectiveSpec
from fedpareto.data.rows import Rows

from .training.runtime import ModelRuntime

LOGIT_RANGE = 4.0
"""Scores are binned by asinh(logit) within this range, which covers logits up to 27."""


@torch.no_grad()
def score(
    runtime: ModelRuntime,
    parameters: Tensor,
    buffers: Tensor,
    rows: Rows,
    objectives: Sequence[str],
    *,
    losses_only: bool = False,
) -> dict[str, Score]:
    """Score each objective on the rows that have its label; one with no such rows is left out."""
    module = runtime.load(parameters, buffers, training=False).module
    pieces: dict[str, list[Score]] = {}
    count = -(-len(rows) // runtime.piece_rows)
    with torch_seeded("score"):
        for index in np.array_split(rows.index, count) if count else []:
            store, at = runtime.resident(rows.store, torch.from_numpy(index))
            batch = runtime.to_device(store.take(at))
            output = module(*runtime.arguments(batch, objectives))
            for name in objectives:
                found: Score | None
                if objective := runtime.custom.get(name):
                    measures = {
                        "loss": objective.loss,
                        **({} if losses_only else objective.metrics),
                    }
                    with blamed_on(f"Scoring {name}", DataError):
                        means = {key: float(f(output, batch)) for key, f in measures.items()}
                    defined = {k: v for k, v in means.items() if k == "loss" or math.isfinite(v)}
                    found = Score(rows=len(index), means=defined)
                else:
                    prediction, label = prediction_of(output, name).cpu(), batch[1][name].cpu()
                    found = _built_in(runtime.task.specs[name], prediction, label, losses_only)
                if found:
                    pieces.setdefault(name, []).append(found)
    return {name: pool(parts) if parts[1:] else parts[0] for name, parts in pieces.items()}


def losses_of(scores: Mapping[str, Score]) -> dict[str, float]:
    return {name: found.means["loss"] for name, found in scores.items()}


def _built_in(
    spec: ObjectiveSpec, prediction: Tensor, label: Tensor, losses_only: bool
) -> Score | None:
    known = ~label.isnan()
    prediction, label = prediction[known].double(), label[known].double()
    if not len(label):
        return None
    means = {"loss": float(ROW_LOSSES[spec.kind](prediction, label).mean())}
    if losses_only or spec.kind == "regression":
        return Score(rows=len(label), means=means)
    truth, logits = label.numpy().astype(int), np.nan_to_num(prediction.numpy())
    guess = logits[:, 0] > 0 if spec.kind == "binary" else logits.argmax(1)
    histograms: list[dict[int, int]] = [{}, {}]
    if spec.kind == "binary":
        scaled = (np.arcsinh(logits[:, 0]) / LOGIT_RANGE + 1) / 2 * AUC_BINS
        bins = scaled.clip(0, AUC_BINS - 1).astype(int)
        for side, histogram in enumerate(histograms):
            places, counts = np.unique(bins[truth == side], return_counts=True)
            histogram.update(zip(places.tolist(), counts.tolist(), strict=True))
    return Score(
        rows=len(label),
        means=means,
        totals=np.bincount(truth, minlength=len(spec.classes)).tolist(),
        hits=np.bincount(truth[guess == truth], minlength=len(spec.classes)).tolist(),
        negatives=histograms[0],
        positives=histograms[1],
    )
