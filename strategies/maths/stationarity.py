"""How far a model is from Pareto-stationary: min ‖Σ λ_s g_s‖² over the simplex."""

from typing import Any

import numpy as np

from fedpareto.core.errors import NoQuorum
from fedpareto.core.protocol.messages import Train, Update
from fedpareto.core.settings import Experiment

from ..aggregators import Averager
from ..gathering import Jacobian, Whole
from ..runtime.federation import Federation
from ..state import ServerState
from ..tally import Tally
from .minnorm import cancels, min_norm_weights, squared_norm


def measure(updates: Jacobian, steps: int, *, normalized: bool) -> dict[str, Any]:
    """Measure with the min-norm weights, whatever the rule, over all parameters.

    A normalised run leaves zero updates out here too, so that one cannot end it.
    """
    gram = updates.gram + np.diag(updates.own_squares)
    if normalized and (moving := np.diag(gram) > 0).any():
        gram = gram[np.ix_(moving, moving)]
    weights = min_norm_weights(gram)
    figures: dict[str, Any] = {"stationarity": squared_norm(gram, weights) / steps**2}
    return figures | ({"pareto_stationary": True} if cancels(gram, weights) else {})


def true_stationarity(
    experiment: Experiment, federation: Federation, progress: ServerState
) -> dict[str, float]:
    """Measure on the honest clients' full gradients. No figure if an objective lacks one."""
    requests = {
        name: Train(
            **progress.about_model(federation.run, name),
            returns="gradients",
            steps=1,
            lr=0.0,
            full_batch=True,
        )
        for name in federation.gather(0)
        if not federation.setup.clients[name].corrupt
    }
    tally = Tally(experiment, federation, federation.ask(requests, Update), quorum=1)
    try:
        gradients = Whole(Averager(federation.setup.objectives, "mean"), federation, tally, [])
    except NoQuorum:
        return {}
    if gradients.objectives != federation.setup.objectives:
        return {}
    figures = measure(gradients, 1, normalized=experiment.normalizes)
    return {"true_stationarity": figures["stationarity"]}
