"""Three tasks of TweetEval (Barbieri et al., 2020), dealt to three sites.

The texts and labels are those of SemEval 2017 task 4 and SemEval 2018 tasks 1 and 3.
"""

import functools
import os
from pathlib import Path

import pooch
import torch
from transformers import AutoTokenizer

BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
REVISION = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
CLASSES = {"emotion": 4, "irony": 2, "sentiment": 3}
HOLDERS = {
    "emotion": ("north", "south"),
    "irony": ("south", "west"),
    "sentiment": ("west", "north"),
}
NO_LABEL = -100  # cross_entropy ignores it
MOST_ROWS = {"train": 3000, "test": 1000}
URL = "https://raw.githubusercontent.com/cardiffnlp/tweeteval/4fbd22cd78421f05b1ecdb4fc5725bc7a7bd8f66"


def lines(task, split, kind):
    """Read a file from $FEDPARETO_DATA/tweets, or else download it once."""
    name = f"{task}/{split}_{kind}.txt"
    file = Path(os.environ.get("FEDPARETO_DATA", "."), "tweets", name)
    if not file.is_file():
        # Sentiment's validation split is about as large as the other tasks' training splits.
        remote = name.replace("sentiment/train", "sentiment/val")
        cache = pooch.os_cache("fedpareto") / "tweets"
        file = Path(pooch.retrieve(f"{URL}/datasets/{remote}", None, path=cache))
    return file.read_bytes().decode().removesuffix("\n").split("\n")[: MOST_ROWS[split]]


def rows(task, split):
    texts, labels = lines(task, split, "text"), lines(task, split, "labels")
    return [(text, {task: int(label)}) for text, label in zip(texts, labels, strict=True)]


def load(site):
    """A site has every other row of each task that it holds."""
    held = {task: sites.index(site) for task, sites in HOLDERS.items() if site in sites}
    return tuple(
        [row for task, first in held.items() for row in rows(task, split)[first::2]]
        for split in ("train", "test")
    )


@functools.cache
def tokenizer():
    return AutoTokenizer.from_pretrained(BACKBONE, revision=REVISION)


def collate(items):
    """Pad a batch to its longest text. The model gets the keys that its `forward` names."""
    texts, labels = zip(*items, strict=True)
    tokens = tokenizer()(
        list(texts), padding=True, truncation=True, max_length=48, return_tensors="pt"
    )
    by_task = {task: torch.tensor([y.get(task, NO_LABEL) for y in labels]) for task in CLASSES}
    return {**tokens, **by_task}
