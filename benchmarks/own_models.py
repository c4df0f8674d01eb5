"""Own models and datasets as people write them, against a plain loop and against pfl-research.

100 clients have 50 rows each. The model is an mlp of 64, 64 and 8 units, which takes 10 steps on
batches of 16.
"""

import copy
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import Dataset, TensorDataset, default_collate

from fedpareto import Experiment
from fedpareto.strategies import min_norm

from .measuring import cpu_seconds_of, in_turns, one_thread, round_cpu_seconds

CLIENTS, ROWS, INPUTS, OUTPUTS = 100, 50, 64, 8
OBJECTIVES, STEPS, BATCH, LR = 4, 10, 16, 0.01


class ByItem(Dataset):
    """An ordinary map-style dataset, which gives one item at a time."""

    def __init__(self, x, y):
        self.x = x
        self.y = y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, at):
        return self.x[at], self.y[at]


CASES = {
    "Dropout": (partial(nn.Dropout, 0.1), TensorDataset),
    "BatchNorm": (partial(nn.BatchNorm1d, 64), TensorDataset),
    "own Dataset": (nn.Identity, ByItem),
}


def mlp(middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(INPUTS, 64), middle(), nn.ReLU(), nn.Linear(64, OUTPUTS))


def datasets(kind):
    torch.manual_seed(0)
    inputs = torch.randn(CLIENTS, ROWS, INPUTS)
    return [kind(x, x[:, :OUTPUTS].tanh()) for x in inputs]


def loss_on(columns, output, batch):
    return functional.mse_loss(output[:, columns], batch[1][:, columns])


def experiment(model, clients, losses, strategy):
    return Experiment(
        model=model,
        data={f"client-{at}": dataset for at, dataset in enumerate(clients)},
        objectives={f"objective-{at}": loss for at, loss in enumerate(losses)},
        local={"steps": STEPS, "lr": LR, "batch_size": BATCH},
        strategy={"name": strategy},
    )


class PlainFsmgda:
    """One model and one optimiser serve all. A client's objectives share its batches."""

    def __init__(self, model, clients, losses):
        self.model = copy.deepcopy(model)
        self.clients = clients
        self.losses = losses
        self.parameters = list(self.model.parameters())
        self.optimiser = torch.optim.SGD(self.parameters, LR)
        self.x = parameters_to_vector(self.parameters).detach()

    def round(self):
        sums = torch.zeros(len(self.losses), len(self.x))
        for dataset in self.clients:
            batches = [self.batch(dataset) for _ in range(STEPS)]
            for row, loss in zip(sums, self.losses, strict=True):
                row += self.x - self.train(batches, loss)
        updates = sums / len(self.clients)
        self.x = self.x - torch.from_numpy(min_norm(updates).weights).float() @ updates

    def batch(self, dataset):
        rows = torch.randint(ROWS, (BATCH,))
        if isinstance(dataset, TensorDataset):
            return dataset[rows]
        return default_collate([dataset[row] for row in rows.tolist()])

    def train(self, batches, loss):
        vector_to_parameters(self.x.clone(), self.parameters)
        for batch in batches:
            self.optimiser.zero_grad()
            loss(self.model(batch[0]), batch).backward()
            self.optimiser.step()
        return parameters_to_vector(self.parameters).detach()


@one_thread()
def against_loop():
    print(f"\n{'CPU ms per round, 4 objectives':40}{'fedpareto':>10}{'plain loop':>12}{'ratio':>8}")
    losses = [partial(loss_on, slice(2 * at, 2 * at + 2)) for at in range(OBJECTIVES)]
    for label, (middle, kind) in CASES.items():
        model = mlp(middle)
        clients = datasets(kind)
        ours, plain = in_turns(
            partial(round_cpu_seconds, experiment(model, clients, losses, "fsmgda"), rounds=6),
            partial(cpu_seconds_of, PlainFsmgda(model, clients, losses).round),
        )
        print(f"{label:40}{1e3 * ours:10.1f}{1e3 * plain:12.1f}{plain / ours:8.1f}")


@one_thread()
def against_pfl():
    from .pfl_fedavg import pfl_round_seconds

    print(f"\n{'CPU ms per round, FedAvg':40}{'fedpareto':>10}{'pfl':>12}{'ratio':>8}")
    loss = partial(loss_on, slice(None))
    clients = datasets(TensorDataset)
    steps = {"steps": STEPS, "batch_size": BATCH, "lr": LR}
    for label, middle in {"own mlp": nn.Identity, "with Dropout": CASES["Dropout"][0]}.items():
        model = mlp(middle)
        ours, pfl = in_turns(
            partial(round_cpu_seconds, experiment(model, clients, [loss], "fedavg"), rounds=10),
            partial(pfl_round_seconds, model, clients, rounds=4, **steps),
        )
        print(f"{label:40}{1e3 * ours:10.1f}{1e3 * pfl:12.1f}{pfl / ours:8.1f}")
