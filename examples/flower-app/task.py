"""The model and the data: read a handwritten digit, and say whether it is odd."""

import torch
from flwr.app import Context
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU())
        self.heads = nn.ModuleDict({"digit": nn.Linear(64, 10), "odd": nn.Linear(64, 2)})

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        features = self.trunk(images)
        return {name: head(features) for name, head in self.heads.items()}


def labels_of(digits: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"digit": digits, "odd": digits % 2}


def load_data(context: Context) -> tuple[DataLoader, TensorDataset]:
    """Return this node's training batches and its test rows."""
    node = context.node_config
    share = slice(int(node["partition-id"]), None, int(node["num-partitions"]))
    pixels, digits = (torch.tensor(column[share]) for column in load_digits(return_X_y=True))
    images, cut = pixels.float() / 16, len(digits) * 4 // 5
    batches = DataLoader(TensorDataset(images[:cut], digits[:cut]), 32, True, drop_last=True)
    return batches, TensorDataset(images[cut:], digits[cut:])
