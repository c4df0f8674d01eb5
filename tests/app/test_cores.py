"""The processes that a run starts keep to the user's threads, and to the cores that it may use."""

import os
from pathlib import Path

import pytest

import fedpareto
from fedpareto.backends.children import Children
from fedpareto.backends.flower import _ray_options
from fedpareto.core.cores import usable_cores
from fedpareto.studies.batch import Venue


class Started(Exception):
    """Ends a run where it would start its first process."""


def allow(monkeypatch, cores, threads):
    monkeypatch.setattr("joblib.cpu_count", lambda: cores)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if threads is not None:
        monkeypatch.setenv("OMP_NUM_THREADS", threads)


def stop(*arguments, **options):
    raise Started(*arguments, options)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
def test_a_process_bound_to_one_core_of_many_counts_one(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, before)


@pytest.mark.parametrize(
    ("backend", "cores", "threads", "expected"),
    [
        ("grpc", 8, None, "4"),
        ("grpc", 1, None, "1"),
        ("grpc", 8, "3", "3"),
        ("flower", 8, None, "4"),
        ("flower", 8, "3", "3"),
    ],
)
def test_two_clients_get_the_users_threads_or_else_half_of_the_cores(
    monkeypatch, backend, cores, threads, expected
):
    allow(monkeypatch, cores, threads)
    monkeypatch.setattr(Children, "start", stop)
    with pytest.raises(Started) as started:
        fedpareto.run(fedpareto.Experiment(data={"clients": 2}), backend=backend, quiet=True)
    children = started.value.args[0]
    assert children._environment["OMP_NUM_THREADS"] == expected


@pytest.mark.parametrize(
    ("threads", "workers"), [(None, 6), ("", 6), ("0", 6), ("2", 3), ("3,1", 2), ("16", 1)]
)
def test_rays_workers_fit_into_the_cores(monkeypatch, threads, workers):
    allow(monkeypatch, 6, threads)
    _, settings = _ray_options(fedpareto.Experiment())
    assert f"init-args-num-cpus={workers}" in settings.split()


@pytest.mark.parametrize(("cores", "torch_threads"), [(2, 64), (64, 2)])
def test_a_study_keeps_to_the_cores_and_to_torchs_threads(monkeypatch, cores, torch_threads):
    allow(monkeypatch, cores, None)
    monkeypatch.setattr("torch.get_num_threads", lambda: torch_threads)
    monkeypatch.setattr("fedpareto.studies.batch.ProcessPoolExecutor", stop)
    runs = {Path(name): fedpareto.Experiment() for name in "abc"}
    with pytest.raises(Started) as started:
        Venue(on_all_cores=True).run_all(runs, Path())
    assert started.value.args[0] == 2
