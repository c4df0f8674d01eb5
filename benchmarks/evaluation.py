"""Peak memory in training and in evaluation, for a model whose output dwarfs its weights."""

import multiprocessing
import re
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import fedpareto

WORDS, TOKENS, BATCH, ROWS = 50257, 128, 2, 64


def resident_megabytes(key: str) -> float:
    return (
        int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
    )


class Peaks:
    """The most resident memory in each phase. A phase lasts until the next one is entered."""

    def __init__(self):
        self.found, self.phase = {}, "start"

    def enter(self, phase: str) -> None:
        self.found[self.phase] = max(self.found.get(self.phase, 0), resident_megabytes("VmHWM"))
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self.phase = phase


PEAKS = Peaks()


class LanguageModel(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(WORDS, 4), nn.Linear(4, WORDS))

    def forward(self, tokens):
        PEAKS.enter("training" if self.training else "evaluation")
        return super().forward(tokens)


def loss(output, batch):
    return functional.cross_entropy(output.flatten(0, 1), batch[0].flatten())


def peaks_above_start(plain: bool) -> dict[str, float]:
    tokens, start = torch.randint(WORDS, (ROWS, TOKENS)), resident_megabytes("VmRSS")
    if plain:
        loss(LanguageModel()(tokens[:BATCH]), [tokens[:BATCH]]).backward()
    else:
        experiment = fedpareto.Experiment(
            rounds=1,
            device="cpu",
            model=LanguageModel(),
            data={"only": (TensorDataset(tokens), TensorDataset(tokens))},
            objectives={"words": loss},
            local={"steps": 2, "batch_size": BATCH},
        )
        fedpareto.run(experiment, quiet=True)
    PEAKS.enter("end")
    return {phase: peak - start for phase, peak in PEAKS.found.items()}


def main():
    print(f"\npeak MB above the start: {WORDS:,} words, rows of {TOKENS} tokens, batch {BATCH}")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        plain, ours = (fresh.apply(peaks_above_start, [chosen]) for chosen in (True, False))
    print(f"a plain loop's step{plain['training']:8.0f}")
    print(f"our training       {ours['training']:8.0f}")
    print(f"our evaluation     {ours['evaluation']:8.0f}")
    print(f"evaluation takes {ours['evaluation'] / plain['training']:.2f} times the plain step's")
