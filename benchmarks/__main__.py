"""python -m benchmarks [PART ...]"""

import argparse
import platform

import torch

from fedpareto.core.cores import usable_cores

from . import (
    cluster,
    evaluation,
    memory,
    objectives,
    own_models,
    privacy,
    private_steps,
    sketch,
    speed,
    start,
    table,
    tiny,
    transport,
)

PARTS = {
    "speed": speed.against_loop,
    "sgemm": speed.against_sgemm,
    "own": own_models.against_loop,
    "pfl": own_models.against_pfl,
    "objectives": objectives.main,
    "tiny": tiny.against_loop,
    "scale": tiny.at_scale,
    "cluster": cluster.main,
    "ray": speed.against_ray,
    "transport": transport.main,
    "memory": memory.main,
    "evaluation": evaluation.main,
    "masks": privacy.secure_sums,
    "noise": private_steps.main,
    "sketch": sketch.main,
    "start": start.main,
    "table": table.main,
}

parser = argparse.ArgumentParser(description="Measure fedpareto on this machine.")
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
chosen = parser.parse_args().parts or list(PARTS)
if unknown := set(chosen) - set(PARTS):
    parser.error(f"there is no part {unknown.pop()}")
device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
print(f"{usable_cores()} cores, {platform.machine()}, {device}, torch {torch.__version__}")
for part in chosen:
    PARTS[part]()
