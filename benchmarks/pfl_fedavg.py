"""FedAvg on a squared error, in pfl-research."""

import copy
import itertools
import time

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import nn
from torch.nn import functional

from .measuring import typical_interval


class WithLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = copy.deepcopy(model)

    def loss(self, x, y):
        if not self.training:
            self.train()
        return functional.mse_loss(self.model(x), y)

    @torch.no_grad()
    def metrics(self, x, y):
        return {"loss": Weighted(functional.mse_loss(self.model(x), y).item(), 1)}


class Clock(TrainingProcessCallback):
    def __init__(self):
        self.times = []

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        self.times.append(time.process_time())
        return False, Metrics()


def pfl_round_seconds(model, clients, *, rounds, steps, batch_size, lr):
    """pfl goes through a client's rows once, so each gets a round's batches ready drawn."""
    users = []
    for dataset in clients:
        users.append(Dataset(dataset[torch.randint(len(dataset), (steps * batch_size,))]))
    turns = itertools.cycle(range(len(users)))
    data = FederatedDataset(users.__getitem__, lambda: next(turns))
    module = WithLoss(model)
    clock = Clock()
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=rounds,
            evaluation_frequency=rounds,
            train_cohort_size=len(users),
            val_cohort_size=0,
        ),
        SimulatedBackend(training_data=data, val_data=None),
        PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), 1.0)),
        NNTrainHyperParams(
            local_num_epochs=None,
            local_num_steps=steps,
            local_learning_rate=lr,
            local_batch_size=batch_size,
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[clock],
        send_metrics_to_platform=False,
    )
    return typical_interval(clock.times)
