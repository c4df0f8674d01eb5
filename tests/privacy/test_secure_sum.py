"""Masks that cancel, the plain run's model, and what a site refuses of a lying server."""

import collections
import os
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Error, Message
from hypothesis import given
from hypothesis import strategies as st

import fedpareto
from fedpareto.core.callback import numbers_in
from fedpareto.core.credentials import Credentials, fingerprint
from fedpareto.core.errors import FedparetoError, NotAgreed, UserError
from fedpareto.core.protocol import encoding, messages
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings.export import changed
from fedpareto.core.sums import Weighted
from fedpareto.privacy.dp.noise import SecretNoise
from fedpareto.privacy.dp.protection import Noise
from fedpareto.privacy.secure_sum.blocks import shares_of
from fedpareto.privacy.secure_sum.masking import Masker
from fedpareto.privacy.secure_sum.masks import NARROW, WIDE
from fedpareto.privacy.secure_sum.unmasking import SecureSum, UnreadableSum
from fedpareto.server.credentials.provision import provision
from tests.privacy.jobs import MASKED, NOISY, last, opened, private, recorded
from tests.problems import as_file, history_of, patients, saved_model, summary_of, train
from tests.sites import SiteGrid, ask, deploy, sites_of, with_keys

JOBS = {
    "gradients": {"strategy": {"normalize": True, "true_stationarity": True}},
    "sketched": {"strategy": {"sketch": 64, "heads": "own", "average": "rows"}},
    "weights first": {"strategy": {"weights_first": True, "weigh_every": 2, "rule": "chebyshev"}},
    "ditto": {"strategy": {"name": "ditto"}},
    "local": {"strategy": {"name": "local"}},
    "tabular": {
        "model": {"name": "tabular", "hidden": [4]},
        "objectives": {
            "sick": {"kind": "binary", "threshold": "balanced"},
            "grade": "multiclass",
            "days": "regression",
        },
        "data": {"validation_fraction": 0.2, "min_count": 1},  # merged bins blur a threshold
        "keep": "best",
        "evaluate_every": 1,
        "strategy": {"scale_regression": True},
    },
}


def test_the_encoding_of_two_numbers():
    assert NARROW.encode([1.5, -0.25], Fraction(1)).tolist() == [0x1800000000, 0xFFFFFFFC00000000]


def maskers(names, job=None, keys=None):
    job = job or ClientJob.of(
        fedpareto.Experiment(data={"clients": list(names)}, privacy=MASKED | {"min_sites": 2})
    )
    credentials = {n: keys and Credentials.read(Path(keys, "clients", n), "client") for n in names}
    return job, {
        name: Masker(
            name=name,
            run="run",
            job=job,
            secret=name.encode(),
            credentials=credentials[name],
            simulated=False,
        )
        for name in names
    }


def summed(values, weights, label=("update",), request=lambda name: "request"):
    names = [f"site-{at}" for at in range(len(values))]
    job, sites = maskers(names)
    blocks = {n: {label: Weighted(v, w)} for n, v, w in zip(names, values, weights, strict=True)}
    cards = [sites[name].card(blocks[name], request(name), "1") for name in names]
    total, sent = SecureSum(cards, job, by_rows=True), []
    for name in names:
        context = request(name)
        sent.append(sites[name].mask(blocks[name], cards, shares_of(cards, job, True), context))
        total.add(name, sent[-1])
    return total.read()[label].values, sent


@given(st.data(), st.integers(2, 5), st.sampled_from([(("update",), 6e7), (("moments",), 1e45)]))
def test_masks_cancel_and_leave_the_weighted_mean(data, sites, kind):
    label, most = kind
    vector = st.lists(st.floats(-most, most), min_size=3, max_size=3)
    values = [data.draw(vector) for _ in range(sites)]
    weights = [data.draw(st.integers(1, 10**6)) for _ in range(sites)]
    mean, _ = summed(values, weights, label)
    for at in range(3):
        exact = sum(w * Fraction(v[at]) for v, w in zip(values, weights, strict=True)) / sum(
            weights
        )
        assert abs(Fraction(mean[at]) - exact) < (1e-7 if label == ("update",) else 1e-27)


def test_a_mean_of_ten_long_vectors_errs_by_rounding_and_each_part_looks_uniform():
    values = np.random.default_rng(0).normal(size=(10, 40_000))
    mean, sent = summed(list(values), [1] * 10)
    assert abs(mean - values.mean(0)).max() < 1e-10
    assert abs(np.unpackbits(sent[0].words.numpy().view(np.uint8)).mean() - 0.5) < 0.002


def test_a_site_that_was_given_another_model_garbles_the_sum():
    with pytest.raises(UnreadableSum, match="do not cancel"):
        summed([[1.0]] * 3, [1] * 3, request=lambda name: "other" if name == "site-0" else "one")


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 2.0**26])
def test_a_number_out_of_range_gets_no_card(value):
    assert maskers("ab")[1]["a"].card({("update",): Weighted([0.0, value])}, "request", "1") is None
    assert WIDE.holds([value]) == (value == 2.0**26)


def test_a_card_must_be_signed_by_its_site_for_this_request_under_our_authority():
    provision(Path("keys"), ["localhost"], list("abc"))
    provision(Path("forged"), ["localhost"], list("abc"))
    job, sites = maskers("abc", keys="keys")
    block = {("update",): Weighted([1.0])}
    a, b, c = (sites[name].card(block, "request", "1") for name in "abc")
    forged = maskers("abc", keys="forged")[1]["c"].card(block, "request", "1")
    sites["a"].require_sound([a, b, c], a, "request")
    for wrong in (
        forged,
        sites["c"].card(block, "an earlier request", "1"),
        c.model_copy(update={"key": b.key}),
        c.model_copy(update={"blocks": {}}),
        b.model_copy(update={"name": "c"}),
        c.model_copy(update={"certificate": "", "signature": ""}),
    ):
        with pytest.raises(NotAgreed, match="card of c is refused"):
            sites["a"].require_sound([a, b, wrong], a, "request")

    def key_of(folder, name):
        keys = Credentials.read(Path(folder, "clients", name), "client")
        return fingerprint(keys.parsed.public_key())

    pins = {"a": key_of("keys", "a"), "b": key_of("keys", "b"), "c": key_of("forged", "c")}
    pinned = job.model_copy(update={"privacy": job.privacy.model_copy(update={"peers": pins})})
    with pytest.raises(NotAgreed, match=r"c is refused: its key is not the one in privacy\.peers"):
        maskers("abc", pinned, "keys")[1]["a"].require_sound([a, b, c], a, "request")


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_a_masked_run_gives_the_plain_runs_model_and_pooled_scores(job):
    plain = train(private(None, rounds=3, **JOBS[job]), "plain")
    experiment = private(MASKED, rounds=3, **JOBS[job])
    recorded(experiment, with_keys(sites_of(experiment, agreed=as_file(experiment))))
    torch.testing.assert_close(saved_model("run"), saved_model("plain"), atol=1e-5, rtol=0)

    def pooled(summary):
        figures = numbers_in({key: summary.get(key, {}) for key in ("global", "personal")})
        return {key: value for key, value in figures if key.endswith("pooled")}

    for key, exact in pooled(plain.summary).items():
        assert pooled(summary_of("run"))[key] == pytest.approx(exact, abs=1e-3), key
    assert (
        len(pooled(plain.summary)) > 20 and fedpareto.load("run").summary["privacy"]["secure_sum"]
    )
    train(experiment, "memory")
    assert saved_model("memory").equal(saved_model("run"))


class Killed(BaseException):
    pass


def grid_of(experiment, tamper):
    return SiteGrid(with_keys(sites_of(experiment)), tamper)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("privacy", "job"), [(MASKED, "sketched"), (MASKED | NOISY, "weights first"), (NOISY, "ditto")]
)
def test_the_bits_survive_a_kill_of_everyone_at_every_message(privacy, job, monkeypatch):
    """The second run gets the first one's secrets and noise, as if that one had been killed."""
    keys = collections.defaultdict(lambda: os.urandom(32))

    def same_noise(protection, *site_round_and_phase):
        return SecretNoise(keys[site_round_and_phase])

    monkeypatch.setattr(Noise, "fresh_noise", same_noise)
    experiment = private(privacy, **JOBS[job])
    _, passed = recorded(experiment, out="whole")
    Path("state").rename("first")
    Path("run/checkpoint").mkdir(parents=True)
    shutil.copy("whole/checkpoint/run.json", "run/checkpoint")
    for name in "abc":
        Path("state", name, "privacy").mkdir(parents=True)
        shutil.copy(f"first/{name}/privacy/secret.json", f"state/{name}/privacy")

    def step(request):
        return type(request), request.model_dump_json(exclude={"cards"})

    fatal = {(name, step(request)) for name, request, _ in passed if name == "b"}
    kills = len(fatal)

    def kill(name, request, reply):
        if (key := (name, step(request))) in fatal:
            fatal.remove(key)
            raise Killed
        return reply

    for _ in range(kills):
        with pytest.raises(Killed):
            deploy(experiment, grid_of(experiment, kill), resume=True)
    deploy(experiment, grid_of(experiment, kill), resume=True)
    assert saved_model("run").equal(saved_model("whole")) and kills > 4
    assert summary_of("run")["global"] == summary_of("whole")["global"]


@pytest.mark.slow
def test_a_site_that_restarts_in_every_phase_changes_no_bit():
    experiment = private(MASKED | {"absent": 1}, sites=4, **JOBS["sketched"])
    train(experiment, "memory")
    seen = set()

    def restart(name, request, reply):
        if name != "b" or isinstance(request, messages.Opening | messages.Finish):
            return reply
        if request.model_dump_json() in seen:
            return reply
        seen.add(request.model_dump_json())
        del grid.handlers[node := reply.metadata.src_node_id]
        grid.handlers[max(node, *grid.handlers) + 1] = with_keys(sites_of(experiment))[1]
        return Message(error=Error(0, "its connection was lost"), metadata=reply.metadata)

    deploy(experiment, grid := grid_of(experiment, restart))
    assert saved_model("run").equal(saved_model("memory")) and len(seen) == 10


def test_a_site_that_vanishes_after_ready_voids_the_round_and_no_smaller_set_is_asked():
    experiment = private(MASKED | {"absent": 1}, sites=4, rounds=3, timeout=0.1)

    def vanish(name, request, reply):
        silent = name == "b" and isinstance(request, messages.Collect) and request.round == 2
        return None if silent else reply

    deploy(experiment, grid := grid_of(experiment, vanish))
    collects = [r for _, r in grid.requests if isinstance(r, messages.Collect) and r.round == 2]
    assert [len(request.cards) for request in collects] == [4] * 4
    assert [line["clients"] for line in history_of("run")] == [4, 0, 3]
    models = [r.parameters for _, r in grid.requests if isinstance(r, messages.Train)]
    assert models[4].equal(models[8]) and not models[0].equal(models[4])
    told = " ".join(summary_of("run")["warnings"])
    assert "Round 2 is void" in told and "absent site's update" in told


def test_void_rounds_in_a_row_stop_the_run():
    experiment = private(MASKED, rounds=9, timeout=0.1)

    def garble(name, request, reply):
        if name == "b" and isinstance(request, messages.Collect):
            reply.content = encoding.encode(messages.Masked(words=opened(reply).words + 1))
        return reply

    with pytest.raises(FedparetoError, match="after 2 void rounds"):
        deploy(experiment, grid_of(experiment, garble))


def test_an_objective_with_too_few_holders_present_sits_out_and_is_not_sent():
    files = {name: patients(60, at) for at, name in enumerate("abcd")}
    files["d"] = [row[:3] + row[4:] for row in files["d"]]
    experiment = private(MASKED | {"absent": 1}, files=files, timeout=0.1)

    def late(name, request, reply):
        return None if name == "a" and isinstance(request, messages.Train) else reply

    deploy(experiment, grid_of(experiment, late))
    assert [line["idle"] for line in history_of("run")] == [["sick"]] * 2
    with pytest.raises(UserError, match="Only 3 of the sites can hold sick"):
        train(changed(experiment, strategy={"name": "fedavg"}))


@pytest.mark.parametrize("privacy", [MASKED | {"absent": 1}, NOISY, MASKED | NOISY | {"absent": 1}])
def test_a_replay_gets_the_same_bytes_and_any_other_request_is_refused(privacy):
    experiment = private(privacy, sites=4)
    _, passed = recorded(experiment)
    [site, *_] = with_keys(sites_of(experiment))  # a new process
    request = last(passed, messages.Train)
    for name, asked, reply in passed:
        if name == "a" and getattr(asked, "round", 0) == 2 and type(asked) is not messages.Finish:
            again = ask(site, asked)
            assert again["header"]["fields"] == reply.model_dump_json()
            vectors = [v.numpy().tobytes() for v in vars(reply).values() if torch.is_tensor(v)]
            assert [array.data for array in again["vectors"].values()] == vectors
    other_model = request.model_copy(update={"parameters": request.parameters + 1e-3})
    assert "answered another train request for round 2" in ask(site, other_model)
    assert "start_from" in ask(
        site,
        last(passed, messages.Train, round=1).model_copy(update={"parameters": request.parameters}),
    )
    scoring = last(passed, messages.Evaluate)
    assert "only one" in ask(site, scoring.model_copy(update={"parameters": request.parameters}))
    if experiment.masked:
        collect = last(passed, messages.Collect, phase="train")
        fewer = collect.model_copy(update={"cards": collect.cards[:3]})
        assert "another set of sites" in ask(site, fewer)
        assert "sums over 3 sites" in ask(
            site, collect.model_copy(update={"cards": collect.cards[:2]})
        )


def test_an_old_copy_of_the_run_folder_is_refused_with_the_way_on():
    experiment = private(MASKED, rounds=1)
    recorded(experiment)
    shutil.copytree("run", "old")
    recorded(longer := changed(experiment, rounds=3), resume=True)
    with pytest.raises(UserError, match=r"cannot go back to round 2.*start_from"):
        recorded(longer, out="old", resume=True)


def test_a_site_that_lost_its_journal_does_not_go_on():
    experiment = private(NOISY)
    _, passed = recorded(experiment)
    shutil.rmtree("state/a/privacy")
    assert "lost its journal" in ask(sites_of(experiment)[0], last(passed, messages.Train))


def test_a_garbled_reply_voids_the_round():
    experiment = private(MASKED)

    def garble(name, request, reply):
        if name == "b" and isinstance(request, messages.Collect) and request.round == 1:
            short = messages.Masked(words=opened(reply).words[:-1])
            reply.content = encoding.encode(short)
        return reply

    deploy(experiment, grid_of(experiment, garble))
    assert "b do not fit" in history_of("run")[0]["void"] and history_of("run")[1]["clients"] == 3


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"strategy": {"aggregator": "median"}}, "Aggregator median reads each site's reply"),
        *(({"strategy": {"name": n}}, "reads each") for n in ("term", "qffl", "fedmgda+", "mgda")),
        ({"clients_per_round": 2}, "leaves out more sites"),
        ({"sites": 2}, "needs privacy.min_sites = 3"),
        ({"data": {"categories": {}}}, r"\[data.categories\]"),
    ],
)
def test_what_a_sum_cannot_serve_is_refused(settings, cause):
    with pytest.raises(UserError, match=cause):
        private(MASKED, **settings)
