"""Train the same model in a plain loop on all sites' rows, for as many steps, and score both.

python examples/adapters/one_place.py runs/adapters
"""

import random
import statistics
import sys

import torch
from encoder import Encoder
from torch.nn import functional as F
from tweets import CLASSES, collate, rows

import fedpareto


def logits(model, task, items):
    batch = collate(items)
    return model(batch["input_ids"], batch["attention_mask"])[task], batch[task]


def train(experiment):
    """Use AdamW. Each step takes a batch of every task, as large as the sites' together."""
    local, data = experiment.local, {task: rows(task, "train") for task in CLASSES}
    torch.manual_seed(experiment.seed)
    model, rng = Encoder(CLASSES), random.Random(experiment.seed)
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, local.lr, weight_decay=local.weight_decay)
    steps = experiment.rounds * local.steps
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        for task, items in data.items():
            loss = F.cross_entropy(*logits(model, task, rng.sample(items, local.batch_size)))
            (loss / len(data)).backward()
        torch.nn.utils.clip_grad_norm_(parameters, local.clip)
        optimizer.step()
        schedule.step()
    return model.eval()


@torch.no_grad()
def accuracy(model, task):
    items = sorted(rows(task, "test"), key=lambda item: len(item[0]))
    pairs = (logits(model, task, items[at : at + 32]) for at in range(0, len(items), 32))
    return sum(int((output.argmax(1) == y).sum()) for output, y in pairs) / len(items)


if __name__ == "__main__":
    run = fedpareto.load(sys.argv[1])
    for name, model in (("federated", run.model), ("in one place", train(run.experiment))):
        scores = {task: accuracy(model, task) for task in CLASSES}
        scores["mean"] = statistics.fmean(scores.values())
        print(f"{name:<13}", *(f"{task} {score:.3f}" for task, score in scores.items()), sep="  ")
