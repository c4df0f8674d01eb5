"""Real processes, and real kills."""

import signal
from pathlib import Path

import pytest

import fedpareto
from tests.deployment import (
    ANNOUNCING,
    DIE,
    HOLD,
    Deployment,
    dying_before_rename,
    in_round,
    reach_round,
    sending,
)
from tests.problems import flat, history_of, saved_model, summary_of
from tests.processes import wait_until

KILLED = -signal.SIGKILL
DITTO = {"strategy": {"name": "ditto"}, "min_clients": 3}


def assert_equals_unbroken(deployment):
    assert saved_model("run").equal(saved_model("unbroken"))
    lines = [
        [(line["round"], line["losses"]) for line in history_of(out)] for out in ("run", "unbroken")
    ]
    assert lines[0] == lines[1]
    for name in deployment.names:
        own, unbroken = (fedpareto.load(f"{s}/{name}") for s in ("state", "unbroken-state"))
        assert flat(own.personal_model(name)).equal(flat(unbroken.personal_model(name)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"updates": "reply.updates * torch.nan"}, "not finite"),
        ({"updates": "reply.updates[:, 1:]"}, "vector of shape (1, 1227)"),
        ({"losses": "{'right': 1.0}"}, "answers for right, and holds left"),
        ({"updates": "torch.zeros(1, 5_000_000)"}, "over the limit"),
    ],
)
def test_a_bad_reply_is_dropped_and_its_client_named(processes, fields, words):
    deployment = Deployment(processes, data={"assignment": "identity"})
    server = deployment.server()
    deployment.clients(c=sending(3, **fields))
    output = server.finish()
    assert "c missed round 3: its reply was dropped" in output and words in output
    assert history_of("run")[2]["clients"] == 2 and saved_model("run").isfinite().all()


@pytest.mark.parametrize("action", [DIE, "os.kill(os.getpid(), signal.SIGSTOP)"])
@pytest.mark.slow
def test_the_only_holder_of_an_objective_dies_or_hangs_and_the_rest_go_on(processes, action):
    deployment = Deployment(processes, data={"assignment": "identity"}, timeout=4)
    server = deployment.server()
    deployment.clients(b=in_round(3, action))
    assert "Objective right sits out from round 3: no reply came from b" in server.finish()
    history = history_of("run")
    assert [line.get("idle") for line in history] == [None] * 2 + [["right"]] * 4
    assert history[-1]["weights"] == {"left": 1} and "b" in history[-1]["missed"]


@pytest.mark.slow
def test_a_ditto_client_that_is_killed_and_restarted_has_the_unbroken_personal_model(processes):
    deployment = Deployment(processes, **DITTO)
    deployment.unbroken()
    server = deployment.server()
    a, b, c = deployment.clients(b=in_round(3, DIE))
    b.finish(KILLED)
    for process in (deployment.client("b"), a, c, server):
        process.finish()
    assert_equals_unbroken(deployment)


@pytest.mark.parametrize(
    "strategy",
    [{"name": "ditto"}, {"rule": "epsilon-constraint", "limits": {"left": 1.0}, "sketch": 64}],
)
@pytest.mark.slow
def test_a_server_killed_mid_round_and_mid_write_resumes_to_the_unbroken_run(processes, strategy):
    deployment = Deployment(processes, tls=True, strategy=strategy, personal={}, rounds=8)
    deployment.unbroken()
    clients = deployment.clients(b=in_round(3, HOLD))
    server = deployment.server()
    wait_until(Path("state/b/personal-3.safetensors").exists)
    server.signal(signal.SIGKILL)
    server.finish(KILLED)
    Path("go").touch()
    # This one has written round 5's line of metrics, and dies inside that round's checkpoint.
    deployment.server("--resume", prelude=dying_before_rename("state.safetensors", 4)).finish(
        KILLED
    )
    assert len(history_of("run")) == 5
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"round": 6, "sec')
    for process in (deployment.server("--resume"), *clients):
        process.finish()
    assert_equals_unbroken(deployment)


@pytest.mark.slow
def test_a_server_killed_before_its_first_checkpoint_resumes(processes):
    deployment = Deployment(processes)
    clients = deployment.clients()
    deployment.server(prelude=dying_before_rename("state.safetensors", 1)).finish(KILLED)
    for process in (deployment.server("--resume"), *clients):
        process.finish()
    assert summary_of("run")["rounds"] == 6


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
@pytest.mark.slow
def test_a_signal_stops_either_side_cleanly(processes, number, status):
    deployment = Deployment(processes, **DITTO)
    server = deployment.server()
    a, b, c = deployment.clients(b=in_round(3, HOLD))
    reach_round(2)
    server.signal(number)
    assert "--resume" in server.finish(status)
    assert (summary_of("run")["status"], summary_of("run")["rounds"]) == ("stopped", 2)
    a.signal(number)
    assert "Stopped" in a.finish(status)
    Path("go").touch()
    for process in (deployment.server("--resume"), deployment.client("a"), b, c):
        process.finish()
    assert summary_of("run")["status"] == "finished"


@pytest.mark.slow
def test_clients_wait_for_the_server_and_one_rejoins_under_its_name(processes):
    deployment = Deployment(processes)
    _, b, c = deployment.clients(a=in_round(4, HOLD), b=in_round(2, DIE))
    c.says("Waiting for the server")
    assert "already running" in deployment.client("c").finish(2)
    server = deployment.server(prelude=ANNOUNCING)
    b.finish(KILLED)
    reach_round(3)
    b = deployment.client("b")
    server.says("(?s)dialled: b.*dialled: b")
    Path("go").touch()
    assert "b is back" in server.finish() and "has finished" in b.finish()
    assert [line["clients"] for line in history_of("run")][:3] == [3, 2, 2]
    assert history_of("run")[-1]["clients"] == 3


@pytest.mark.slow
def test_too_few_clients_end_the_run_after_a_bounded_wait(processes):
    deployment = Deployment(processes, min_clients=3, timeout=1.5, give_up_after=10.0)
    deployment.clients(b=in_round(2, DIE))
    server = deployment.server()
    assert "Round 2 has waited for give_up_after = 10 s" in server.finish(1)
    assert summary_of("run")["rounds"] == 1


@pytest.mark.slow
def test_a_state_folder_of_another_run_is_refused_and_left_alone(processes):
    deployment = Deployment(processes, names=["a"], strategy={"name": "ditto"})
    deployment.unbroken()
    files = [file for file in Path("unbroken-state/a").iterdir() if file.name != "audit.jsonl"]
    before = {file: file.read_bytes() for file in files}
    server = deployment.server()
    assert "belongs to another run" in deployment.client("a", state="unbroken-state").finish(2)
    server.says("a cannot join: The state folder")
    assert {file: file.read_bytes() for file in files} == before
    assert len(list(Path("unbroken-state/a").iterdir())) == len(files) + 1


@pytest.mark.slow
def test_a_state_folder_that_cannot_be_written_is_said_at_the_start(processes):
    Path("file").touch()
    assert "cannot be written" in Deployment(processes).client("a", state="file").finish(2)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="memory is read from /proc")
@pytest.mark.slow
def test_memory_after_200_rounds_is_within_a_tenth_of_round_20s(processes):
    def resident(process):
        return int(Path(f"/proc/{process.handle.pid}/statm").read_text().split()[1])

    deployment = Deployment(
        processes, names=["a", "b"], rounds=201, model={"hidden": [512]}, personal={}
    )
    pause = in_round(
        "21 or plan.request.round == 201",
        "while not os.path.exists(f'go{plan.request.round}'): time.sleep(0.02)",
    )
    everyone, sizes = [deployment.server(), *deployment.clients(a=pause)], []
    for round in (20, 200):
        reach_round(round)
        sizes.append(list(map(resident, everyone)))
        Path(f"go{round + 1}").touch()
    assert all(late < 1.1 * early for early, late in zip(*sizes, strict=True))
    everyone[0].finish()
