"""The baseline: the same rounds as a careful person would write them in plain PyTorch.

The model and the rows are fedpareto's own, and already on the device. A lane computes only its
own head, one optimiser is reused, and nothing is checked, encoded or logged.
"""

import statistics
import time

import numpy as np
import torch
from torch.nn import functional
from torch.nn.utils import parameters_to_vector

from fedpareto.core.protocol.job import ClientJob
from fedpareto.data.sources import Access, open_source
from fedpareto.strategies import min_norm
from fedpareto.strategies.base import algorithm_of
from fedpareto.training.engine.runtime import choose_device
from fedpareto.training.models import build_model


class PlainLoop:
    def __init__(self, experiment):
        source = open_source(job := ClientJob.of(experiment), Access())
        self.lambdas = job.ditto_lambdas
        schema = source.describe(experiment.client_names[0]).known
        self.device = choose_device(experiment.device)
        self.experiment, self.local, self.specs = experiment, experiment.local, schema.specs
        self.model = build_model(experiment, schema, None).to(self.device)
        self.parameters = list(self.model.parameters())
        self.optimiser = torch.optim.SGD(self.parameters, self.local.lr)
        self.x = parameters_to_vector(self.parameters).detach()
        self.personal = {}
        self.clients = []
        for name in experiment.client_names:
            rows = source.load(name, schema).train
            x, labels = rows.store.take(torch.from_numpy(rows.index))
            kinds = {"regression": torch.float32, "multiclass": torch.int64}
            y = {o: labels[o].to(self.device, kinds[spec.kind]) for o, spec in self.specs.items()}
            self.clients.append((x.to(self.device), y))

    def round_seconds(self, rounds: int) -> float:
        play = self.ditto if self.experiment.strategy.name == "ditto" else self.fsmgda
        seconds = []
        for _ in range(rounds):
            began = time.perf_counter()
            play()
            float(self.x[0])  # waits for a GPU
            seconds.append(time.perf_counter() - began)
        return statistics.median(seconds[1:])

    def fsmgda(self):
        sums = torch.zeros(len(self.specs), len(self.x), device=self.device)
        for client in self.clients:
            batches = self.batches(client)
            for row, objective in zip(sums, self.specs, strict=True):
                row += self.x - self.train(self.x, batches, objective)
        updates = sums / (len(self.clients) * self.local.lr)
        weights = torch.from_numpy(min_norm(updates.cpu()).weights).to(updates)
        self.x = self.x - algorithm_of(self.experiment).server_lr * weights @ updates

    def ditto(self):
        sizes = np.array([len(x) for x, _ in self.clients])
        count = self.experiment.clients_per_round
        drawn = np.random.default_rng().choice(len(sizes), count, False, sizes / sizes.sum())
        total = torch.zeros_like(self.x)
        for k in drawn:
            batches = self.batches(self.clients[k])
            total += self.train(self.x, batches, "label")
            start = self.personal.get(k, self.x)
            self.personal[k] = self.train(start, batches, "label", self.pieces(self.x))
        self.x = total / count

    def batches(self, client):
        x, y = client
        shape = (self.local.steps, min(self.local.batch_size, len(x)))
        return [(x[rows], y, rows) for rows in torch.randint(len(x), shape, device=self.device)]

    def pieces(self, vector):
        parts = vector.split([parameter.numel() for parameter in self.parameters])
        return [part.view_as(own) for part, own in zip(parts, self.parameters, strict=True)]

    def train(self, start, batches, objective, anchor=None):
        with torch.no_grad():
            for parameter, piece in zip(self.parameters, self.pieces(start), strict=True):
                parameter.copy_(piece)
        for x, y, rows in batches:
            self.optimiser.zero_grad()
            output, label = self.model(x, [objective])[objective], y[objective][rows]
            if label.is_floating_point():
                functional.mse_loss(output[:, 0], label).backward()
            else:
                functional.cross_entropy(output, label).backward()
            for parameter, w in zip(self.parameters, anchor or (), strict=False):
                parameter.grad.add_(parameter.detach() - w, alpha=self.lambdas[0])
            self.optimiser.step()
        return parameters_to_vector(self.parameters).detach()
