"""python -m benchmarks.release [models|speed]: today's code against a release's."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import tomllib
from contextlib import suppress
from pathlib import Path

import tomli_w
import torch

import fedpareto
from fedpareto.core.errors import UserError
from tests.compatibility.release import RELEASES, ROOT, NotInHistory, Release
from tests.problems import flat, history_of

from .measuring import EXAMPLES, typical_round

BACKENDS = ("memory", "grpc", "flower", "ray")
MODELS = {
    "demo": ROOT / "app/templates/fsmgda.toml",
    **{
        name: EXAMPLES / f"{name}.toml"
        for name in ("multi-mnist", "river-flow", "fashion-ditto", "hospitals")
    },
}
TURNS = 5  # the two take turns, so that a busy spell of the machine hits both
_LOOPBACK_ONLY = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def read(file, **changes):
    settings = tomllib.loads(file.read_text(encoding="utf-8"))
    for key, value in changes.items():
        settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
    return settings


def run(settings, backend, out, environment):
    """Run in a fresh process. Flower's runtimes get a network that has only loopback."""
    file = out.with_suffix(".toml")
    file.write_text(tomli_w.dumps(settings), encoding="utf-8")
    command = [sys.executable, "-P", "-m", "fedpareto", "run", file, "--out", out]
    done = subprocess.run(
        [*_LOOPBACK_ONLY * (backend in ("flower", "ray")), *command, "--backend", backend],
        env=environment,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"The {out.name} run on {backend} failed:\n{done.stdout}{done.stderr}")
    return out


def run_both(release, settings, backend, scratch):
    return [
        run(settings, backend, Path(scratch, name), environment)
        for name, environment in (("released", release.environment), ("current", os.environ))
    ]


def shortened(name, backend):
    settings = read(MODELS[name], rounds=3 if backend in ("memory", "grpc") else 2)
    if backend != "memory" and name != "hospitals":  # the hospitals are four already
        settings["data"]["clients"] = 2
        settings.pop("clients_per_round", None)
    return settings


def personal_models(run):
    """Those of the clients that took part in a round, by name."""
    models = {}
    for name in json.loads((run.path / "task.json").read_text(encoding="utf-8"))["clients"]:
        with suppress(UserError):
            models[name] = flat(run.personal_model(name))
    return models


def models(release, backends):
    print(f"\n{'largest difference':28}{'global':>10}{'personal':>10}{'of clients':>12}")
    for backend in backends:
        for name in MODELS:
            with tempfile.TemporaryDirectory() as scratch:
                folders = run_both(release, shortened(name, backend), backend, scratch)
                old, new = map(fedpareto.load, folders)
                shared = (flat(old.model) - flat(new.model)).abs().max()
                before, now = personal_models(old), personal_models(new)
            if before.keys() != now.keys():
                sys.exit(f"{name} on {backend}: {sorted(before)} trained, and now {sorted(now)}.")
            gaps = [(before[client] - now[client]).abs().max() for client in before]
            personal = f"{torch.stack(gaps).max():.1e}" if gaps else "-"
            label = f"{name}, {backend}"
            print(f"{label:28}{shared:10.1e}{personal:>10}{len(gaps):12}", flush=True)


def speed(release):
    """The rounds of speed.py and of transport.py."""
    river = read(MODELS["river-flow"], data={"clients": 100}, local={"batch_size": 16})
    small = {"data": {"clients": 2}, "local": {"steps": 1}}
    work = {
        "River Flow, 100 clients, memory": (river, 30, "memory"),
        "2 clients, grpc with TLS": (small, 100, "grpc"),
    }
    print(f"\n{f'ms per round, best of {TURNS}':36}{release.name:>10}{'today':>10}{'ratio':>8}")
    for label, (settings, rounds, backend) in work.items():
        short, turns = settings | {"rounds": rounds, "evaluate_every": rounds}, []
        for _ in range(TURNS):
            with tempfile.TemporaryDirectory() as scratch:
                folders = run_both(release, short, backend, scratch)
                turns.append([typical_round(history_of(folder)) for folder in folders])
        old, new = map(min, zip(*turns, strict=True))
        print(f"{label:36}{1e3 * old:10.1f}{1e3 * new:10.1f}{new / old:8.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description="Compare today's code with a release's.")
    parser.add_argument("part", nargs="?", choices=["models", "speed"], help="by default both")
    parser.add_argument(
        "--backend", action="append", choices=BACKENDS, help="for models; by default memory"
    )
    parser.add_argument("--release", choices=RELEASES, default=list(RELEASES)[-1])
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as source:
        try:
            release = Release(chosen.release, source)
        except NotInHistory as error:
            parser.error(str(error))
        if chosen.part != "speed":
            models(release, chosen.backend or ["memory"])
        if chosen.part != "models":
            speed(release)


if __name__ == "__main__":
    main()
