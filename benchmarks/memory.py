"""The server's peak memory with a large model, as more clients join over gRPC."""

import multiprocessing
from pathlib import Path

import fedpareto

WIDE = {"rounds": 2, "model": {"hidden": [4940, 4940]}, "local": {"steps": 1, "lr": 1e-3}}


def peak_megabytes(clients: int) -> float:
    """Serve a run from this process, which must be a fresh one. Its clients do not count."""
    experiment = fedpareto.Experiment(data={"clients": clients}, **WIDE)
    fedpareto.run(experiment, backend="grpc", quiet=True)
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2]
    return int(peak.split()[0]) * 1024 / 1e6


def main():
    print("\nthe server's peak MB over gRPC, 2 objectives, 25 million parameters")
    peaks = {}
    for clients in (2, 6):
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            peaks[clients] = fresh.apply(peak_megabytes, [clients])
        print(f"{clients} clients{peaks[clients]:10.0f}")
    print(f"6 clients take {peaks[6] / peaks[2]:.2f} times the memory of 2")
