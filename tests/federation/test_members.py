"""A member that misbehaves is refused or dropped by name, and holds nobody up."""

import copy
import json
import os
import random
import shutil
import time
from pathlib import Path

import pytest
import torch
from flwr.app import Array

from fedpareto.core.errors import NoQuorum
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.flower import error_reply
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings.export import changed
from fedpareto.federation.exchange import Exchange
from fedpareto.federation.queries.table import QUERIES
from fedpareto.report import write_report
from tests.deployment import DIE, HOLD, Deployment, in_round, reach_round
from tests.problems import clinic, history_of, patients, saved_model
from tests.sites import SiteGrid, deploy, sites_of


@pytest.fixture
def ward():
    return clinic(
        {name: patients(seed=at) for at, name in enumerate("abc")}, timeout=0.01, min_clients=2
    )


def editing(kind, edit):
    """Have c change the fields of its replies to one kind of request."""

    def tamper(name, request, reply):
        if name == "c" and type(request) is kind:
            edit(fields := json.loads(reply.content["header"]["fields"]))
            reply.content["header"]["fields"] = json.dumps(fields)
        return reply

    return tamper


def ward_is(*categories):
    return messages.Describe, lambda told: told["columns"]["ward"].update(
        categories=list(categories)
    )


def scores(**fields):
    return messages.Evaluate, lambda told: told["scores"]["global"]["sick"]["test"].update(fields)


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        ward_is("\ud800"),
        ward_is("\x1b[2J"),
        ward_is("x" * 501),
        ward_is(*map(str, range(1001))),
        (messages.Describe, lambda told: told["columns"]["age"]["moments"].update(mean=1e31)),
        (messages.Describe, lambda told: told["columns"]["sick"].update(categories=["0", "1"])),
        (messages.Join, lambda told: told["reach"].update(sick=[99])),
        scores(means={"loss": 1, "x" * 15_000: 1}),
        scores(means={"loss": 1, "accuracy": 9e99}),
        scores(means={"loss": 1, "brier": 9e99}),
        scores(positives={"5": 10**9}),
    ],
)
def test_a_member_beyond_a_limit_is_named_and_the_others_finish(ward, kind, edit):
    summary = deploy(ward, SiteGrid(sites_of(ward), editing(kind, edit)))
    assert summary["status"] == "finished" and summary["warnings"][0].startswith("c ")
    assert summary["global"]["sick"]["test"]["accuracy"]["pooled"] <= 1
    assert all(text.isprintable() for text in summary["warnings"])
    assert sum(file.stat().st_size for file in Path("run").rglob("*")) < 100_000


def test_escape_codes_in_a_members_words_never_reach_the_terminal(ward):
    def shout(name, request, reply):
        fails = name == "c" and getattr(request, "round", 0) == 2
        return error_reply(reply, "\x1b[2J" * 9999) if fails else noisy(name, request, reply)

    noisy = editing(messages.Train, lambda told: told.update(warnings=["\x1b[2J\ud800"]))
    grid = SiteGrid(
        sites_of(ward), lambda n, request, reply: _addressed(shout(n, request, reply), reply)
    )
    warnings = deploy(ward, grid)["warnings"]
    assert len(warnings) > 1 and all(text.isprintable() and len(text) < 2200 for text in warnings)


def _addressed(message, like):
    message.metadata.__dict__["_src_node_id"] = like.metadata.src_node_id
    return message


def test_one_members_nan_is_not_taken_for_divergence(ward):
    grid = SiteGrid(
        sites_of(ward), editing(messages.Train, lambda told: told["losses"].update(sick=torch.nan))
    )
    with pytest.raises(NoQuorum, match=r"Absent: c \(.*not finite"):
        deploy(changed(ward, min_clients=3), grid)


def test_a_member_that_is_always_too_slow_is_asked_less_and_less_often(ward):
    def slow(name, request, reply):
        return (
            None
            if name == "c" and isinstance(request, messages.Train | messages.Evaluate)
            else reply
        )

    summary = deploy(changed(ward, rounds=20), grid := SiteGrid(sites_of(ward), slow))
    asked = [
        r.round for name, r in grid.requests if name == "c" and isinstance(r, messages.AboutModel)
    ]
    assert asked == [1, 4, 13, 20] and isinstance(grid.requests[-1][1], messages.Finish)
    assert "c keeps taking longer than timeout" in str(summary["warnings"])


def test_on_flower_a_request_expires_with_the_timeout(ward):
    SiteGrid([])  # lets Flower make messages
    request = messages.Describe(run="run", settings={}, work=ClientJob.of(ward).work)
    [message] = Exchange(object(), {2: request}, {}, None, None, 7, None).messages()
    assert message.metadata.ttl == 7


@pytest.mark.slow
def test_rounds_go_on_while_a_client_rejoins(processes):
    slow_to_read = """
import os, time
from fedpareto.data.sources import pooled
load = pooled._Pooled.load
def held(*arguments):
    print("reading", flush=True)
    while not os.path.exists("read"): time.sleep(0.02)
    return load(*arguments)
pooled._Pooled.load = held
"""
    deployment = Deployment(processes, rounds=12, timeout=2)
    server = deployment.server()
    _, b, _ = deployment.clients(a=in_round(3, HOLD), b=in_round(2, DIE))
    b.handle.join()
    b = deployment.client("b", prelude=slow_to_read)
    b.says("reading")
    Path("go").touch()
    reach_round(12)
    Path("read").touch()
    assert server.finish() and all("b" in line["missed"] for line in history_of("run")[1:])


@pytest.mark.slow
def test_a_resumed_run_does_not_wait_for_a_client_that_was_removed(processes, cli):
    deployment = Deployment(processes, tls=True, timeout=3600)
    for process in (deployment.server(), *deployment.clients()):
        process.finish()
    cli("provision", "--out=keys", "--remove=c")
    for process in (deployment.server("--resume", "--set=rounds=8"), *map(deployment.client, "ab")):
        process.finish()
    assert history_of("run")[-1]["clients"] == 2


ODD = [None, True, -1, 0, 1, 2**40, 10**30, -1e30, 1e99, 1e-300, float("nan"), float("inf")]
ODD += ["", "\ud800", "\x1b[2J", "sick", "x" * 9999, [], [[]], [0] * 2000, ["a"], {}, {"x": 1}]


def garble(rng, reply):
    """Change one field, key or vector of a reply, or put an error in its place."""
    content, choice = reply.content, rng.random()
    if choice < 0.05:
        return _addressed(error_reply(reply, str(rng.choice(ODD))), reply)
    if choice < 0.2 and content["vectors"]:
        array = content["vectors"][key := rng.choice(list(content["vectors"]))]
        data = rng.choice([rng.randbytes(len(array.data)), bytes(len(array.data)), array.data[4:]])
        content["vectors"][key] = Array(
            array.dtype, rng.choice([array.shape, (0,)]), array.stype, data
        )
        return reply
    top = {"": json.loads(content["header"]["fields"])}
    parent, key = top, ""
    while isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.93:
        parent = parent[key]
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
    if choice < 0.35 and parent is not top:
        value = parent.pop(key)
        if isinstance(parent, dict) and rng.random() < 0.5:
            parent[str(rng.choice(ODD))] = value
    else:
        parent[key] = copy.deepcopy(rng.choice(ODD))
    content["header"]["fields"] = json.dumps(top[""])
    return reply


def fuzz(ward, seed):
    """A well-formed lie is for a robust aggregator to withstand, so these runs have one."""
    rng = random.Random(seed)
    recipe = {
        "model": {"name": "tabular"},
        "baselines": ["constant", "alone"],
        "personal": {"kind": "offsets"},
    }
    recipe["objectives"] = {"sick": {"kind": "binary", "threshold": "balanced"}}
    extras = rng.choice([recipe, recipe, {"personal": {"lambda": "auto"}}, {}])
    strategy = {"aggregator": "median", "name": rng.choice(["fsmgda", "fsmgda", "ditto", "mgda"])}
    experiment = changed(ward, strategy=strategy, **extras)
    kinds = rng.sample([query.request for query in QUERIES], rng.choice([1, 3, 9]))

    def tamper(name, request, reply):
        chosen = name == "c" and type(request) in kinds and not reply.has_error()
        return garble(rng, reply) if chosen else reply

    handlers = sites_of(experiment)
    summary = deploy(experiment, SiteGrid(handlers, tamper, strict=False))
    assert summary["status"] == "finished" and saved_model("run").isfinite().all(), seed
    assert all(handler.finished and not handler.refusal for handler in handlers[:2]), seed
    json.dumps(summary, allow_nan=False)
    if seed % 20 == 0:
        write_report(Path("run"))
    for folder in ("run", "state"):
        shutil.rmtree(folder)


@pytest.mark.slow
def test_no_message_of_a_member_ends_the_server_or_an_honest_client(ward):
    """FEDPARETO_FUZZ_SECONDS keeps it going for so long, with further seeds."""
    deadline, seed = time.monotonic() + float(os.getenv("FEDPARETO_FUZZ_SECONDS", "0")), 0
    while (seed := seed + 1) <= 12 or time.monotonic() < deadline:
        print("seed", seed)
        fuzz(ward, seed)
