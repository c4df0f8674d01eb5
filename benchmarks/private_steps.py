"""What a step with differential privacy costs, against one without and against Opacus."""

import copy
import statistics
import tempfile
import time
import timeit
import warnings
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from pyarrow import csv, table
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedpareto
from fedpareto import Experiment
from fedpareto.core.settings.export import changed

from .measuring import round_seconds

ROWS, RATE, STEPS = 6000, 0.05, 50
TRAINING_ROWS = 4200
CLASSES = 10
TURNS = 5
OPACUS_MODES = ("hooks", "ghost", "functorch", "ew")
FAR_BEHIND = 8
"""A slow mode that takes so many times as long as the best is timed for one step only."""


def main():
    built_in_models()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        own_models()
    finally:
        torch.set_num_threads(threads)


def loop_step_seconds(hidden, batch):
    """A step of SGD in bare PyTorch, with the ten losses taken in one call."""
    hidden_layers = [m for pair in pairwise([64, *hidden]) for m in (nn.Linear(*pair), nn.ReLU())]
    model = nn.Sequential(*hidden_layers, nn.Linear(hidden[-1], 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    rows, labels = torch.rand(batch, 64), torch.rand(batch, 10).round()

    def step():
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(rows), labels).backward()
        optimizer.step()

    return float(np.median(timeit.repeat(step, number=STEPS, repeat=5))) / STEPS


def built_in_models():
    """One site takes many steps on one lane, so a round is nearly all steps."""
    rng = np.random.default_rng(0)
    columns = {f"x{at}": rng.random(ROWS).round(2) for at in range(64)}
    labels = {f"y{at}": rng.choice(["no", "yes"], ROWS) for at in range(10)}
    batch = round(RATE * 0.7 * ROWS)
    print(f"\nms per step, 64 inputs, 10 objectives, {batch} rows")
    with tempfile.TemporaryDirectory() as scratch:
        csv.write_csv(table(columns | labels), file := Path(scratch, "site.csv"))
        data = {"source": "table", "files": {"site": str(file)}, "features": [*columns]}
        data |= {"split": "stable", "test_fraction": 0.3}
        data |= {"ranges": dict.fromkeys(columns, (0, 1))}
        data |= {"categories": dict.fromkeys(labels, ("no", "yes"))}
        for label, hidden in (("32 hidden units", [32]), ("a million parameters", [965, 965])):
            plain = Experiment(
                data=data,
                objectives=dict.fromkeys(labels, "binary"),
                model={"hidden": hidden},
                local={"steps": STEPS, "lr": 0.01, "batch_size": batch},
                strategy={"weights_first": True, "heads": "own", "weigh_every": 100},
            )
            private = changed(plain, privacy={"epsilon": 3, "rate": RATE, "rows": ROWS})
            bare, noisy = (1e3 * round_seconds(each, 7) / STEPS for each in (plain, private))
            print(
                f"{label:22}plain {bare:.2f}, private {noisy:.2f}: {noisy / bare:.1f} times; "
                f"bare PyTorch {1e3 * loop_step_seconds(hidden, batch):.2f}"
            )


def mlp(*hidden):
    layers = [m for pair in pairwise([64, *hidden]) for m in (nn.Linear(*pair), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(hidden[-1], CLASSES))
    return model, torch.rand(TRAINING_ROWS, 64)


def lenet():
    model = nn.Sequential(
        nn.Conv2d(1, 6, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(400, 120),
        nn.ReLU(),
        nn.Linear(120, 84),
        nn.ReLU(),
        nn.Linear(84, CLASSES),
    )
    return model, torch.rand(TRAINING_ROWS, 1, 28, 28)


class Transformer(nn.Module):
    """Two of torch's encoder layers, of width 64, on texts of 32 tokens out of 1,000."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(1000, 64)
        self.positions = nn.Embedding(32, 64)
        layers = [nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(2)]
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(64, CLASSES)

    def forward(self, x):
        places = torch.arange(x.shape[1], device=x.device).expand_as(x)
        return self.head(self.layers(self.tokens(x) + self.positions(places)).mean(1))


def transformer():
    return Transformer(), torch.randint(1000, (TRAINING_ROWS, 32))


OWN_MODELS = {
    "mlp, 32 units": (lambda: mlp(32), 100),
    "mlp, a million": (lambda: mlp(965, 965), 5),
    "LeNet": (lenet, 5),
    "transformer": (transformer, 3),
}
"""What makes each model and its inputs, and the steps in one turn."""


def cross_entropy(output, batch):
    return nn.functional.cross_entropy(output, batch[1])


def opacus_step(model, rows, mode):
    """Return a function that takes one step of Opacus, with its ordinary noise."""
    from opacus import PrivacyEngine
    from opacus.validators import ModuleValidator

    model = ModuleValidator.fix(copy.deepcopy(model))  # it needs its own attention layer
    criterion = nn.CrossEntropyLoss()
    made = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.01),
        criterion=criterion,
        data_loader=DataLoader(rows, batch_size=round(RATE * len(rows))),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=False,  # the step draws the sample, which is quicker than its loader
        grad_sample_mode=mode,
    )
    model, optimizer = made[:2]
    if mode == "ghost":
        criterion = made[2]

    def step():
        x, y = rows[(torch.rand(len(rows)) < RATE).nonzero()[:, 0]]
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()

    return step


def cpu_seconds(step, number):
    return timeit.timeit(step, timer=time.process_time, number=number) / number


def working_modes(model, rows):
    """Return the step of each of Opacus's modes that can train the model, and one step's time."""
    steps, seconds = {}, {}
    for mode in OPACUS_MODES:
        try:
            step = opacus_step(model, rows, mode)
            step()
        except Exception:  # each mode refuses a model in its own way
            continue
        steps[mode] = step
        seconds[mode] = cpu_seconds(step, 1)
    return steps, seconds


def step_seconds(model, rows, steps):
    """Return the median CPU time of a step, ours and each mode's. They take turns of `steps`.

    A step draws a Poisson sample, gathers its rows, clips, adds noise and moves the model. Our turn
    is a whole round of a run, so it also holds that round's messages and the server's work.
    """
    opacus, once = working_modes(model, rows)
    slowest = max(FAR_BEHIND * min(once.values()), 0.1)
    opacus = {mode: step for mode, step in opacus.items() if once[mode] <= slowest}
    seconds = {name: [] for name in ["ours", *opacus]}
    began = time.process_time()

    def after_our_turn(line):
        nonlocal began
        seconds["ours"].append((time.process_time() - began) / steps)
        for mode, step in opacus.items():
            seconds[mode].append(cpu_seconds(step, steps))
        began = time.process_time()

    experiment = Experiment(
        rounds=TURNS + 2,
        evaluate_every=TURNS + 2,
        device="cpu",
        model=model,
        data={"site": rows},
        objectives={"label": cross_entropy},
        strategy={"name": "fedavg"},
        local={"steps": steps, "lr": 0.01},
        privacy={"epsilon": 3, "rate": RATE, "rows": len(rows)},
    )
    fedpareto.run(experiment, quiet=True, on_round=after_our_turn)
    # The first round also opens the run, and the last one scores.
    return once | {name: statistics.median(turns[1:-1]) for name, turns in seconds.items()}


def own_models():
    if find_spec("opacus") is None:
        print("\nThe comparison with Opacus needs the extra `benchmark`.")
        return
    batch = round(RATE * TRAINING_ROWS)
    print(f"\nCPU ms per private step of an own model, one thread, one loss, {batch} rows")
    print(f"{'':16}" + "".join(f"{name:>11}" for name in ["ours", *OPACUS_MODES, "ours/best"]))
    for label, (make, steps) in OWN_MODELS.items():
        torch.manual_seed(0)
        model, inputs = make()
        rows = TensorDataset(inputs, torch.randint(CLASSES, (len(inputs),)))
        with warnings.catch_warnings(action="ignore"):
            seconds = step_seconds(model, rows, steps)
        ours = seconds.pop("ours")
        cells = {mode: f"{1e3 * own:.2f}" for mode, own in seconds.items()}
        modes = "".join(f"{cells.get(mode, 'fails'):>11}" for mode in OPACUS_MODES)
        print(f"{label:16}{1e3 * ours:11.2f}{modes}{ours / min(seconds.values()):11.2f}")
