"""A site's part in recalibration: how well each fold's model fits the rows that it never saw."""

import numpy as np

from fedpareto.core.protocol.messages import SumUnseen, UnseenSums
from fedpareto.core.protocol.scores import RecalibrationSums
from fedpareto.data.rows import Rows
from fedpareto.objectives.kinds import label_kind_of
from fedpareto.objectives.recalibration import recalibration_sums
from fedpareto.training.client import Client

from .scoring import outputs_of
from .trials import fold_models


def unseen_sums(client: Client, request: SumUnseen) -> UnseenSums:
    models = fold_models(client, request)
    unseen = [own.splits.test for own in client.held_out_folds()]
    if len(models) < len(unseen):
        unseen = [client.splits.held_out]
    found = []
    for model, rows in zip(models, unseen, strict=True):
        sums: dict[str, RecalibrationSums] = {}
        for name in client.splits.objectives:
            spec = client.join.task.specs[name]
            line = request.recalibrations.get(name)
            labelled = rows.labelled([name])
            if line and name not in request.untrained and _may_tell(client, labelled, name):
                outputs = outputs_of(
                    client.trainer.runtime, model.parameters, model.buffers, labelled, name
                )
                labels = labelled.labels(name)[labelled.index].astype(np.float64)
                sums[name] = recalibration_sums(spec, outputs, labels, line)
        found.append(sums)
    return UnseenSums(folds=found)


def _may_tell(client: Client, rows: Rows, objective: str) -> bool:
    least = client.site.job.data.min_count
    if len(np.unique(rows.people)) < least:
        return False
    labels = rows.labels(objective)[rows.index]
    return not label_kind_of(client.join.task.specs[objective]).shows_few_rows(labels, least)
