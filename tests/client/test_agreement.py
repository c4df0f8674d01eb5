"""A site takes the job that it agreed to and what that job implies, and logs what leaves."""

import json
import logging
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fedpareto
from fedpareto import Experiment
from fedpareto.client import agreement
from fedpareto.client.home import SiteFolder
from fedpareto.commands.site import runs
from fedpareto.core.errors import NotAgreed, UserError
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings.export import changed
from fedpareto.federation import terms
from fedpareto.federation.queries import table
from fedpareto.federation.queries.table import QUERIES, query_of, require_implied
from fedpareto.privacy.secure_sum.protection import READY
from fedpareto.report import write_report
from tests.problems import as_file, clinic, flat, patients, train
from tests.sites import SiteGrid, ask, deploy, site, sites_of

RECIPE = {
    "model": {"name": "tabular", "hidden": [4]},
    "baselines": ["constant", "alone"],
    "personal": {"kind": "offsets"},
    "local": {"steps": 2, "batch_size": 16, "round_rows": 60},
    "objectives": {"sick": {"kind": "binary", "threshold": "balanced"}, "days": "regression"},
}
JOBS = {
    "recipe": RECIPE
    | {"strategy": {"schedule": "cosine", "sketch": 64, "true_stationarity": True}},
    "mgda": {"strategy": {"name": "mgda"}, "personal": {}},
    "ditto": {"strategy": {"name": "ditto", "schedule": "corollary"}, "attack": {}},
    "local": {"strategy": {"name": "local"}},
}


def agreed(**more):
    experiment = clinic({"a": patients(), "b": patients(seed=1)}, **{"rounds": 4} | more)
    as_file(experiment, "agreed.toml")
    return experiment


def audit(name="a"):
    return list(map(json.loads, Path("state", name, "audit.jsonl").read_text().splitlines()))


def offer(experiment, run="run"):
    job = ClientJob.of(experiment)
    return messages.Describe(run=run, settings=job.encode(), work=job.work)


@pytest.mark.parametrize("job", JOBS)
def test_an_agreed_job_runs_and_its_audit_log_adds_up_to_what_the_server_received(job):
    experiment = agreed(**JOBS[job], evaluate_every=3)
    summary = deploy(experiment, SiteGrid(sites_of(experiment, agreed="agreed.toml")))
    for name in "ab":
        assert sum(line["bytes"] for line in audit(name)) == summary["received_bytes"][name] > 1000
        assert [line["kind"] for line in audit(name)].count("job") == 1
    assert all({"time", "run", "kind", "bytes", "held"} <= set(line) for line in audit())
    torch.testing.assert_close(
        flat(fedpareto.load("state/a").personal_model("a")),
        flat(train(experiment).personal_model("a")),
    )


def test_every_kind_of_reply_has_its_words_and_every_request_its_check():
    told = {query.discloses.reply for query in QUERIES} | {READY.reply, messages.StatisticSum}
    told |= {query.discloses_noisy.reply for query in QUERIES if hasattr(query, "discloses_noisy")}
    assert told == set(messages.Reply.__subclasses__())
    on_the_wire = {k for k in messages.Request.kinds.values() if k.__module__ == messages.__name__}
    bases = {messages.Opening, messages.AboutModel, messages.AboutFold, messages.WithFolds}
    assert {query.request for query in QUERIES} | {messages.SumStatistic} == on_the_wire - bases


def test_nothing_leaves_if_it_cannot_be_logged():
    experiment, handler = agreed(), site("a", "site-0.csv")
    Path("state/a/audit.jsonl").mkdir()
    with pytest.raises(UserError, match="Nothing may leave"):
        ask(handler, offer(experiment))


def leaves(tree, path=()):
    if isinstance(tree, dict) and tree:
        return [leaf for key, value in tree.items() for leaf in leaves(value, (*path, key))]
    return [(path, tree)]


def other_than(value):
    if isinstance(value, bool):
        return st.just(not value)
    if isinstance(value, int | float):
        return st.sampled_from([value + 1, value * 2 + 1, type(value)(value / 2), 0, 10**6])
    if isinstance(value, list):
        return st.sampled_from([value[1:], value[::-1], [*value, *value[:1]], [*value, "hiv"]])
    words = [
        "random",
        "stable",
        "cpu",
        "mlp",
        "difference",
        "nothing",
        "cosine",
        "constant",
        "ditto",
    ]
    return st.sampled_from([*words, "name", ",", 1, 0.2, ["a"]])


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """An agreed experiment, and every request of an honest run of it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("recorded"))
        experiment = agreed(**JOBS["recipe"], may_vary=["local.weight_decay"])
        deploy(experiment, grid := SiteGrid(sites_of(experiment)))
    return experiment, [request for name, request in grid.requests if name == "a"]


@settings(max_examples=400)
@given(data=st.data())
def test_a_job_with_any_one_field_changed_is_refused_unless_that_field_is_free(recorded, data):
    job = ClientJob.of(experiment := recorded[0])
    whole = job.model_dump(by_alias=True, exclude={"global_model"})
    path, value = data.draw(st.sampled_from(leaves(whole)))
    table = whole
    for key in path[:-1]:
        table = table[key]
    table[path[-1]] = data.draw(other_than(value))
    try:
        work = type(job.work)(**whole.pop("work"))
        offered = ClientJob.decode(whole, work)
    except (UserError, ValueError):
        return  # it is no job at all
    key, unchanged = ".".join(path), offered == job
    reordered = key == "data.clients" and sorted(offered.client_names or ()) == ["a", "b"]
    free = unchanged or reordered or key in ("local.weight_decay", "device", "local.stack")
    free |= key in ("personal.lambda", "personal.candidates")  # offsets read neither
    assert bool(agreement.differences(offered, experiment)) != free


@settings(max_examples=400)
@given(data=st.data())
def test_a_request_with_any_one_field_changed_is_refused_unless_that_field_is_harmless(
    recorded, data
):
    experiment, requests = recorded
    harmless = "run parameters buffers frozen accepted keep thresholds exact_losses participants"
    harmless += " broadcast task_specific shared own mix cards by_rows doubts bound controls"
    harmless += " earlier_runs recalibrations coefficients"
    assert set(harmless.split()) == {"run"}.union(*(query.servers_choices for query in QUERIES))
    check = partial(require_implied, terms=terms.Terms(ClientJob.of(experiment), [experiment], "a"))
    check(request := data.draw(st.sampled_from(requests)))
    key = data.draw(
        st.sampled_from(sorted(type(request).model_fields.keys() - {"settings", "work"}))
    )
    if key in ("task", "agreed"):
        schema = getattr(request, key)
        parts = [
            {"features": schema.features[1:]},
            {"objectives": schema.objectives[1:]},
            {"input_shape": (9**9,)},
        ]
        value = schema.model_copy(update=data.draw(st.sampled_from(parts)))
    elif key.startswith("fold_"):
        value = request.parameters[None]
    elif key in query_of(request).servers_choices or key in ("run", "closing", "thresholds"):
        return
    else:
        value = data.draw(
            other_than(getattr(request, key)).filter(lambda v: v != getattr(request, key))
        )
    # These stay within what was agreed: another round, fewer objectives, a batch in range.
    within = {
        "round": lambda: 1 <= value <= 4 and not getattr(request, "lr", 0),
        "assigned": lambda: value == [name for name in request.assigned if name in value],
        "batch_size": lambda: value <= 60,
        "is_resplit": lambda: True,  # it only withholds test figures
    }
    try:
        check(request.model_copy(update={key: value}))
    except NotAgreed:
        assert not within.get(key, bool)()
    else:
        assert within[key]()


def test_a_field_or_a_request_that_nobody_has_thought_about_is_refused(recorded, monkeypatch):
    class Nosy(messages.Evaluate):
        by_row: bool = False

    experiment, requests = recorded
    check = partial(require_implied, terms=terms.Terms(ClientJob.of(experiment), [experiment], "a"))
    nosy = Nosy(**dict(next(r for r in requests if isinstance(r, messages.Evaluate))))
    with pytest.raises(NotAgreed, match="no request of the kind Nosy"):
        check(nosy)
    monkeypatch.setitem(table._BY_REQUEST, Nosy, table.EVALUATE)
    with pytest.raises(NotAgreed, match="by_row"):
        check(nosy)


@pytest.mark.parametrize(
    ("kind", "answered"), [(messages.Train, 1 + 10), (messages.Evaluate, 1 + 5)]
)
def test_a_server_cannot_ask_more_often_than_agreed_even_after_a_restart(kind, answered):
    experiment = agreed()
    deploy(experiment, grid := SiteGrid(sites_of(experiment, agreed="agreed.toml")))
    last = [request for _, request in grid.requests if type(request) is kind][-2]
    replies = [
        ask(
            site("a", "site-0.csv", "agreed.toml"),
            last.model_copy(update={"parameters": last.parameters + n}),
        )
        for n in (0, 0, *range(1, answered + 1))
    ]
    assert [isinstance(reply, str) for reply in replies] == [False] * (answered + 1) + [True]
    assert "more often than" in replies[-1]


def first_of(kinds, experiment):
    """The first request of each kind that `a` gets in a run at sites with no agreement."""
    deploy(experiment, grid := SiteGrid(sites_of(experiment, state="elsewhere")))
    return [next(r for name, r in grid.requests if name == "a" and type(r) is k) for k in kinds]


def test_joining_again_with_another_model_buys_no_more_evaluations():
    experiment = agreed(strategy={"name": "ditto"}, rounds=1)
    join, evaluate = first_of([messages.Join, messages.Evaluate], experiment)
    handler, replies = site("a", "site-0.csv", "agreed.toml"), []
    for n in range(7):  # an untrained personal model is the one that came with the Join
        ask(handler, join.model_copy(update={"parameters": join.parameters + n}))
        replies.append(ask(handler, evaluate.model_copy(update={"accepted": 0})))
    assert [isinstance(reply, str) for reply in replies] == [False] * 6 + [True]


def test_an_agreed_offer_does_not_revive_another_job_that_was_joined_before():
    experiment = agreed(rounds=1)
    greedy = changed(experiment, local={"batch_size": 1})
    join, request = first_of([messages.Join, messages.Train], greedy)
    assert not isinstance(ask(site("a", "site-0.csv"), join), str)
    handler = site("a", "site-0.csv", "agreed.toml")
    assert not isinstance(ask(handler, offer(experiment, join.run)), str)
    assert "local.batch_size is 1 in place of 16" in ask(handler, request)


@pytest.mark.parametrize("strategy", ["smgda", "mgda"])
def test_steps_that_a_strategy_ignores_are_free_but_its_work_is_not(strategy):
    experiment = agreed(strategy={"name": strategy})
    job = ClientJob.of(changed(experiment, local={"steps": 10**6}))
    assert not agreement.differences(job, experiment)
    job = job.model_copy(update={"work": job.work.model_copy(update={"steps": 10**6})})
    assert agreement.differences(job, experiment) == [
        "local.steps (steps) is 1000000 in place of 1"
    ]


def test_an_objective_cannot_pose_as_a_key_that_may_vary():
    experiment = agreed(may_vary=["objectives.sick.threshold"])
    handler = site("a", "site-0.csv", "agreed.toml")
    other = changed(experiment, objectives={"sick": {"kind": "binary", "threshold": 0.3}})
    assert not isinstance(ask(handler, offer(other)), str)
    label = {"kind": "multiclass", "column": "name"}
    greedy = changed(experiment, objectives={"sick.threshold": label})
    assert "column is 'name' in place of unset" in ask(handler, offer(greedy))


def test_a_site_is_not_made_to_hold_an_objective_that_it_was_not_agreed_to_hold():
    experiment = agreed(
        objectives={"sick": "binary", "days": {"kind": "regression", "clients": ["b"]}}
    )
    wider = changed(experiment, objectives={"days": "regression"})
    with pytest.raises(UserError, match="no Join with this assigned"):
        deploy(wider, SiteGrid(sites_of(experiment, agreed="agreed.toml")))


@pytest.mark.parametrize(
    ("may_vary", "changes", "words"),
    [
        ([], {"timeout": 9, "strategy": {"rule": "chebyshev", "lr": 0.5}, "device": "cpu"}, None),
        (
            [],
            {"strategy": {"name": "fedavg"}},
            "strategy.name (returns) is 'difference' in place of",
        ),
        ([], {"rounds": 5, "seed": 1}, "rounds is 5 in place of 4, seed is 1 in place of 0"),
        (["rounds", "local.lr"], {"rounds": 5, "local": {"lr": 0.5}}, None),
        (["local.steps"], {"local": {"steps": 7}}, None),
        (["strategy.name"], {"strategy": {"name": "local"}}, None),
        (["strategy.name"], {"strategy": {"name": "smgda"}}, None),
        (["strategy.name"], {"local": {"steps": 7}}, "local.steps is 7"),
        (["personal"], {"personal": {"lambda": 3}}, None),
    ],
)
def test_may_vary_frees_its_keys_and_no_others(may_vary, changes, words):
    experiment = agreed(may_vary=may_vary)
    reply = ask(site("a", "site-0.csv", "agreed.toml"), offer(changed(experiment, **changes)))
    assert (
        words in reply and words in audit()[-1]["refused"] if words else not isinstance(reply, str)
    )


@pytest.mark.parametrize(
    "key",
    [
        "seed",
        "data",
        "data.test_fraction",
        "data.features",
        "data.min_count",
        "local",
        "local.batch_size",
        "objectives",
        "roundz",
    ],
)
def test_what_decides_the_rows_or_columns_can_never_vary(key):
    with pytest.raises(UserError, match=f"may_vary (cannot hold {key}:|names 'roundz')"):
        Experiment(may_vary=[key])


def test_a_folder_is_read_afresh_and_a_broken_file_costs_only_itself():
    experiment, _ = agreed(), Path("folder").mkdir()
    Path("folder/broken.toml").write_text("rounds =")
    assert "holds none" in ask(handler := site("a", "site-0.csv", "folder"), offer(experiment))
    as_file(changed(experiment, seed=5), "folder/first.toml")
    assert "not the agreed first.toml: seed" in ask(handler, offer(experiment))
    as_file(experiment, "folder/second.toml")
    assert not isinstance(ask(handler, offer(experiment)), str)


def test_without_an_agreement_the_job_is_shown_and_a_fourth_that_differs_is_refused(caplog):
    experiment, handler = agreed(), site("a", "site-0.csv")
    with caplog.at_level(logging.INFO, "fedpareto"):
        replies = [
            ask(handler, offer(changed(experiment, data={"test_fraction": share}), f"run-{at}"))
            for at, share in enumerate((0.1, 0.1, 0.2, 0.3, 0.4))
        ]
    assert [isinstance(reply, str) for reply in replies] == [False] * 4 + [True]
    assert [line["kind"] for line in audit()] == ["job", "description"] * 4 + ["error"]
    assert "reads the columns age, dose, ward" in caplog.text and "add --agreed" in caplog.text
    assert "opened 3 runs that differ" in str(handler.refusal)


def test_a_site_lists_its_runs_reports_on_each_and_forgets_one(capsys):
    first = agreed(**RECIPE, may_vary=["rounds"])
    for out, experiment in (("one", first), ("two", changed(first, rounds=2))):
        handlers = sites_of(first, agreed="agreed.toml", many_runs=True)
        summary = deploy(experiment, SiteGrid(handlers), out)
        page = write_report(handlers[0].write_scores().path).read_text("utf-8")
        assert f"{summary['gains']['days']['sites']['a']['gain']:+.3f} (" in page
        assert (
            "a coarse histogram of each number" in page
            and "It reads the labels sick, days." in page
        )
    assert flat(fedpareto.load("state/a").model).equal(flat(fedpareto.load("two").model))
    older, newer = SiteFolder(Path("state/a")).runs()
    before = Path("state/a/audit.jsonl").read_bytes()
    runs(Path("state/a"), newer[:8])
    assert flat(fedpareto.load("state/a").model).equal(flat(fedpareto.load("one").model))
    runs(Path("state/a"), older)
    assert [path.name for path in Path("state/a").rglob("*.*")] == ["audit.jsonl"]
    assert Path("state/a/audit.jsonl").read_bytes().startswith(before)
    capsys.readouterr()
    runs(Path("state/a"))
    listed = capsys.readouterr().out
    assert listed.count("forgotten") == 2 and "4 update" in listed and "2 update" in listed
