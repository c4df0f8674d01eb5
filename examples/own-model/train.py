import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import fedpareto


def site(shift):  # your data: any torch Dataset whose items start with the model's input
    x = torch.randn(500, 8) + shift
    return TensorDataset(x, (x[:, 0] > x[:, 1]).long(), x[:, 2] + x[:, 3])


grade = fedpareto.Objective(  # a loss and metrics, of the model's output and the batch
    loss=lambda out, batch: F.cross_entropy(out[:, :2], batch[1]),
    metrics={"accuracy": lambda out, batch: (out[:, :2].argmax(1) == batch[1]).float().mean()},
)
dose = fedpareto.Objective(lambda out, batch: F.mse_loss(out[:, 2], batch[2]))
experiment = fedpareto.Experiment(
    rounds=40,
    model=nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 3)),
    data={"north": (site(0), site(0)), "south": (site(0.3), site(0.3))},  # (train, test)
    objectives={"grade": grade, "dose": dose},
    local={"lr": 0.05},
    strategy={"name": "fsmgda"},
)
result = fedpareto.run(experiment)
print(result.summary["global"]["grade"]["test"]["accuracy"]["pooled"])
