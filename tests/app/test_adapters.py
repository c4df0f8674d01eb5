"""The example that tunes a pretrained encoder. It downloads that encoder."""

import json
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.problems import EXAMPLES, summary_of

TASKS, LANES = {"emotion": 4, "irony": 2, "sentiment": 3}, 6
LORA = 6 * 2 * 2 * 8 * 384  # layers, adapted matrices, factors, rank, width
TRAINABLE = LORA + sum(TASKS.values()) * (384 + 1)


@pytest.fixture
def _the_backbone():
    hub = pytest.importorskip("huggingface_hub")
    if not find_spec("peft"):
        pytest.skip("the extra 'adapters' is not installed")
    example = runpy.run_path(EXAMPLES / "adapters/tweets.py")
    try:
        for file in ("config.json", "tokenizer.json", "model.safetensors"):
            hub.hf_hub_download(example["BACKBONE"], file, revision=example["REVISION"])
    except OSError as error:
        pytest.skip(f"the model hub cannot be reached: {error}")


@pytest.mark.slow
@pytest.mark.usefixtures("_the_backbone")
def test_only_adapters_and_heads_travel_and_are_stored(monkeypatch, tmp_path):
    monkeypatch.setenv("FEDPARETO_DATA", str(tmp_path))
    for task in TASKS:
        (folder := tmp_path / "tweets" / task).mkdir(parents=True)
        for split in ("train", "test"):
            (folder / f"{split}_text.txt").write_text("awful\nso bad\nlovely\nso very good\n" * 2)
            (folder / f"{split}_labels.txt").write_text("0\n0\n1\n1\n" * 2)
    settings = ["--set", "rounds=8", "--set", "local.steps=1", "--backend", "grpc"]
    command = [sys.executable, "-m", "fedpareto", "run", EXAMPLES / "adapters/experiment.toml"]
    subprocess.run([*command, "--out", "run", *settings], check=True, timeout=600)

    scores = summary_of("run")["global"]
    assert [scores[task]["test"]["accuracy"]["pooled"] for task in TASKS] == [1, 1, 1]
    for line in map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()):
        assert line["upload_bytes"] / LANES == pytest.approx(4 * TRAINABLE, rel=0.01)
    for file in (*Path("run").rglob("initial.safetensors"), "run/model.safetensors"):
        assert sum(tensor.numel() for tensor in load_file(file).values()) == TRAINABLE
    assert sum(file.stat().st_size for file in Path("run").rglob("*")) < 5e6
