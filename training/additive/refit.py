"""A site's refit of the additive model, as the personal model that it stores."""

import numpy as np
import torch
from torch import Tensor, nn

from fedpareto.core.task import Task
from fedpareto.objectives.refit import refit
from fedpareto.training.models.additive import Basis, agreed_basis, own_scales
from fedpareto.training.round_store import PersonalModel
from fedpareto.training.splits import ClientSplits

from .rows import heads_of, through

MOST_ROWS = 50_000
"""A larger site refits on so many of its rows."""


def refitted(task: Task, splits: ClientSplits, parameters: Tensor) -> PersonalModel:
    """Each head has weights on the agreed basis, and then on the site's own.

    The buffers are the site's own scales. The head of a label that the site lacks stays as it is.
    """
    rows = splits.train
    if len(rows) > MOST_ROWS:
        rows = rows.subset(np.random.default_rng(0).permutation(len(rows))[:MOST_ROWS])
    features = task.features or []
    x = through(nn.Identity(), rows).double().numpy()
    scales = own_scales(features, x if len(x) else np.zeros((1, x.shape[1])))
    agreed = through(agreed_basis(task), rows).double().numpy()
    own = through(Basis(features, scales), rows).double().numpy()
    vectors = []
    for name, (weights, biases) in heads_of(task, parameters.double().numpy()).items():
        corrections = np.zeros_like(weights)
        labels = rows.labels(name)[rows.index].astype(float)
        known = np.isfinite(labels)
        if name in splits.objectives and known.any():
            found = refit(
                task.specs[name],
                labels[known],
                inputs=own[known],
                shared=agreed[known] @ weights.T + biases,
                biases=biases,
                people=rows.people[known],
            )
            scored = slice(len(found.slopes))
            weights[scored] *= found.slopes[:, None]
            corrections[scored] = found.weights
            biases = found.biases
        vectors += [np.hstack([weights, corrections]).ravel(), biases]
    return PersonalModel(torch.from_numpy(np.concatenate(vectors)).float(), torch.tensor(scales))
