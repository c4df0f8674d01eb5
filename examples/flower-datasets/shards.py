"""Clients' data from a Flower Datasets partitioner."""

import functools

import torch
from datasets import Dataset
from flwr_datasets.partitioner import DirichletPartitioner
from sklearn.datasets import load_digits
from torch.nn import functional
from torch.utils.data import TensorDataset

from fedpareto import Objective

CLIENTS = 8


@functools.cache
def partitioner():
    """For a data set from the Hugging Face hub, use `flwr_datasets.FederatedDataset` instead."""
    digits = load_digits()
    shards = DirichletPartitioner(CLIENTS, partition_by="label", alpha=0.5, seed=0)
    shards.dataset = Dataset.from_dict({"x": digits.data / 16, "label": digits.target})
    return shards


def load(name):
    shard = partitioner().load_partition(int(name.removeprefix("client-")))
    parts = (part[:] for part in shard.train_test_split(0.25, seed=0).values())
    return tuple(TensorDataset(torch.tensor(p["x"]), torch.tensor(p["label"])) for p in parts)


digit = Objective(
    loss=lambda out, batch: functional.cross_entropy(out["digit"], batch[1]),
    metrics={"accuracy": lambda out, batch: (out["digit"].argmax(1) == batch[1]).float().mean()},
    outputs=10,
)
