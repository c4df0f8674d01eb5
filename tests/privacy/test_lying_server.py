"""A server that lies gets nothing from a site with an agreement, credentials and a ledger."""

import copy
import functools
import json
import operator
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
from pydantic import ValidationError

from fedpareto import Experiment
from fedpareto.core.errors import FedparetoError, UserError
from fedpareto.core.protocol import encoding, messages
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings.export import changed
from fedpareto.federation.queries.table import QUERIES
from tests.privacy.jobs import (
    ADDITIVE,
    CATEGORIES,
    MASKED,
    NOISY,
    last,
    opened,
    private,
    real_sites,
    recorded,
)
from tests.problems import ROOT, as_file, history_of, patients
from tests.sites import SiteGrid, ask, deploy, site, sites_of

TABULAR = {"model": {"name": "tabular", "hidden": [2]}, "rounds": 1, "timeout": 0.01}
JOBS = {
    "noise": (NOISY | MASKED, {"strategy": {"heads": "own"}, "personal": {}}),
    "masks": (MASKED, {"strategy": {"sketch": 16, "heads": "own"}}),
    "front": (NOISY | MASKED, {"strategy": {"rule": "linear", "front_points": 2}}),
    "additive": (
        MASKED | {"epsilon": 50.0, "rows": 60},
        ADDITIVE | {"rounds": 4, "data": {"ranges": {}}},
    ),
    "analysis": (
        MASKED | {"epsilon": 50.0, "rows": 60},
        {
            "analysis": {},
            "model": {"name": "additive"},
            "local": {"steps": 1},
            "rounds": 4,
            "objectives": {"sick": "binary"},
            "data": {
                "ranges": {},
                "categories": {key: CATEGORIES[key] for key in ("ward", "sick")},
            },
        },
    ),
}
FILLERS = [[1], ["sick"], {"global": {"sick": 0.4}}, {}, {"sick": [0.1]}, 0.5, "sick"]
"""Values to try for a field that is empty."""


class Refused(Exception):
    pass


class Lying(SiteGrid):
    """`lie(name, request)` returns the request that a site really gets."""

    def __init__(self, handlers, lie):
        super().__init__(handlers, self.stop_at_a_failure, strict=False)
        self.lie = lie

    def stop_at_a_failure(self, name, request, reply):
        if reply.has_error():
            raise Refused(reply.error.reason)
        return reply

    def send_and_receive(self, requests, *, timeout=None):
        for message in (requests := list(requests)):
            name = self.name_of(message.metadata.dst_node_id)
            told = self.lie(name, encoding.decode_request(message.content))
            message.content = encoding.encode(told)
        return super().send_and_receive(requests, timeout=timeout)


def leaves(tree, rng, path=()):
    """Yield the path of every field. One seeded entry stands for a list."""
    if isinstance(tree, dict) and tree:
        for key, value in tree.items():
            yield from leaves(value, rng, (*path, key))
    elif isinstance(tree, list) and tree:
        yield path
        yield from leaves(tree[at := rng.randrange(len(tree))], rng, (*path, at))
    else:
        yield path


def other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value + 1, value / 2, value - 1]
    if isinstance(value, str) and value:
        hexadecimal = ("1" if value[0] == "0" else "0") + value[1:]
        return [hexadecimal, "weigh", "train", "difference", "cosine", "regression", "binary"]
    return [value[::-1], value[1:]] if value else FILLERS


def with_other_value(request, path):
    """Return the request with one field changed, if the message type allows another value."""
    vectors = {key: own for key, own in vars(request).items() if isinstance(own, torch.Tensor)}
    if path[0] in vectors:
        other = vectors[path[0]] + 1 if len(vectors[path[0]]) else torch.ones(1)
        return request.model_copy(update={path[0]: other})
    fields = json.loads(request.model_dump_json())
    for value in other_values(functools.reduce(operator.getitem, path, fields)):
        edited = copy.deepcopy(fields)
        functools.reduce(operator.getitem, path[:-1], edited)[path[-1]] = value
        try:
            if edited != fields:
                return type(request).model_validate(edited | vectors)
        except ValidationError:
            continue
    return None


def kind_of(request):
    return type(request).__name__, getattr(request, "phase", None)


def choices_in_the_manual():
    """Return the fields that the manual lets the server set for one site alone."""
    page = (ROOT / "docs/security.md").read_text("utf-8")
    section = page.split("### What the server may choose")[1].split("\n#")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    return {
        name
        for row in rows
        if "may differ" in row[-1].lower()
        for name in re.findall("`(.+?)`", row[0])
    }


def is_listed(request, path, listed):
    dotted = ".".join(key for key in path if isinstance(key, str)).removeprefix("settings.")
    return bool({dotted, type(request).__name__} & listed)


def points_of(folder):
    file = Path(folder, "points.json")
    return json.loads(file.read_text())["points"] if file.exists() else []


def gets_through(experiment, request, path):
    """Lie to one site about one field, and say whether every sum could still be read."""
    for folder in ("state", "run"):
        shutil.rmtree(folder, ignore_errors=True)
    for ledger in Path().glob("*-ledger.json"):
        ledger.unlink()

    def lie(name, own):
        aimed = name == "b" and kind_of(own) == kind_of(request)
        return (with_other_value(own, path) or own) if aimed else own

    try:
        summary = deploy(experiment, Lying(real_sites(experiment), lie))
    except Refused:
        return False
    except FedparetoError as error:
        assert "do not cancel" in str(error)
        return False
    is_scored = summary["global"] or any(point["figures"] for point in points_of("run"))
    return bool(is_scored) and not any("void" in line for line in history_of("run"))


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_a_lie_in_any_one_field_is_refused_or_spoils_the_masks_or_is_listed(job):
    privacy, settings = JOBS[job]
    experiment, rng = private(privacy, **TABULAR | settings), random.Random(0)
    share = 0.4 if job == "additive" else 1  # it has three times the requests, and most are alike
    _, passed = recorded(experiment, real_sites(experiment))
    requests = {kind_of(request): request for name, request, _ in passed if name == "b"}
    if job in ("front", "analysis"):  # their other requests are those of another job
        requests = {kind: own for kind, own in requests.items() if job in str(kind).lower()}
    listed, tried, through = choices_in_the_manual(), 0, []
    for request in requests.values():
        vectors = [(key,) for key, own in vars(request).items() if isinstance(own, torch.Tensor)]
        paths = [*leaves(json.loads(request.model_dump_json()), rng), *vectors]
        absent = {"broadcast", "fold_parameters", "fold_buffers"}
        assert {path[0] for path in paths} | absent >= set(type(request).model_fields)
        for path in paths:
            # Every opening has the same job, so a sample of its keys does for all but the Join.
            same_job = path[0] in ("settings", "work") and not isinstance(request, messages.Join)
            if rng.random() < share * (0.1 if same_job else 1) and with_other_value(request, path):
                tried += 1
                if not is_listed(request, path, listed) and gets_through(experiment, request, path):
                    through.append((kind_of(request), path))
    assert not through, str(through)
    assert tried > (10 if job in ("front", "analysis") else 150) * share


@pytest.mark.slow
def test_the_walk_meets_every_request_that_a_private_site_answers():
    met = set()
    for name, (privacy, settings) in JOBS.items():
        experiment = private(privacy, **TABULAR | settings)
        handlers = real_sites(experiment, f"{name}-state", budget=120 if experiment.noisy else None)
        sites, passed = recorded(experiment, handlers, out=name)
        met |= {type(request) for _, request, _ in passed}
        join, finish = last(passed, messages.Join), last(passed, messages.Finish)
        about = {key: getattr(finish, key) for key in messages.AboutModel.model_fields}
        opening = {key: getattr(join, key) for key in messages.Opening.model_fields}
        others = [messages.Probe(**about), messages.SumResiduals(**about)]
        work = {"returns": "gradients", "steps": 1, "lr": 0.1}
        others += [
            messages.TrainFolds(**about, **work, folds=[0], batch_sizes=[0], participants=[1]),
            messages.SumUnseen(**about, recalibrations={}),
            messages.DescribeSubgroups(run=join.run),
            messages.EvaluateSubgroups(**about, cuts={}),
        ]
        if "epsilon" in privacy:
            others += [messages.Count(**opening, agreed=join.task), messages.Tally(**opening)]
        for request in others:
            assert "implies no request" in ask(sites["a"], request)
            met.add(type(request))
    assert met == {query.request for query in QUERIES}


def with_classes(classes):
    def lie(name, request):
        if not isinstance(request, messages.Join):
            return request
        specs = [
            spec.model_copy(update={"classes": classes[spec.name]})
            if spec.name in classes
            else spec
            for spec in request.task.objectives
        ]
        task = type(request.task)(**request.task.model_dump() | {"objectives": specs})
        return request.model_copy(update={"task": task})

    return lie


def test_a_class_beyond_the_last_output_is_refused_alike_with_and_without_its_patient():
    header, *rows = patients()
    told = []
    for name, grade in (("with", "9"), ("without", "3")):
        table = [header, [*rows[0][:4], grade, rows[0][5]], *rows[1:]]
        experiment = private(NOISY, files={"a": table})
        lie = with_classes({"grade": ["3", "6", "7", "9"]})
        with pytest.raises(Refused, match="the objective grade") as refusal:
            deploy(experiment, Lying(real_sites(experiment, name), lie), f"run-{name}")
        told.append(str(refusal.value))
    assert told[0] == told[1]


def test_other_classes_cannot_make_a_site_count_one_in_the_clear():
    experiment = private(MASKED)
    with pytest.raises(Refused, match="the objective sick"):
        deploy(experiment, Lying(real_sites(experiment), with_classes({"sick": ["zzz", "yes"]})))


@pytest.mark.parametrize("agreed", [True, False])
@pytest.mark.parametrize("assigned", [["days", "grade", "sick"], ["grade", "days"]])
def test_a_site_that_is_ready_cannot_be_joined_again_with_other_objectives(assigned, agreed):
    experiment = private(MASKED, rounds=1)
    sites, passed = recorded(experiment, real_sites(experiment) if agreed else None)
    join, collect = last(passed, messages.Join), last(passed, messages.Collect, phase="train")
    before = ask(sites["a"], collect)
    assert isinstance(ask(sites["a"], join.model_copy(update={"assigned": assigned})), str)
    assert ask(sites["a"], collect) == before


BACKBONE = """
import torch

def build(shape, outputs):
    backbone = torch.nn.Linear(shape[0], 3).requires_grad_(False)
    return torch.nn.Sequential(backbone, torch.nn.Linear(3, 1))
"""


@pytest.mark.parametrize("signed", [True, False])
def test_a_zero_backbone_for_all_sites_but_one_leaves_no_sum_to_read(signed):
    Path("backbone.py").write_text(BACKBONE)
    labels = {"objectives": {"sick": "binary"}, "model": {"factory": "backbone:build"}}
    categories = {"categories": {"ward": ["north", "süd"], "sick": ["no", "yes"]}}
    experiment = private(MASKED, data=categories, rounds=9, **labels)
    sites = real_sites(experiment)
    for own in sites if not signed else ():
        own.safeguards = type(own.safeguards)(own_machine=True)

    def lie(name, request):
        if isinstance(request, messages.Join) and name != "a":
            return request.model_copy(update={"frozen": request.frozen * 0})
        return request

    with pytest.raises((Refused, FedparetoError), match=r"is refused|do not cancel"):
        deploy(experiment, Lying(sites, lie))
    assert all("void" in line for line in history_of("run"))


def test_a_site_computes_with_the_backbone_that_it_signed_for():
    Path("backbone.py").write_text(BACKBONE)
    labels = {"objectives": {"sick": "binary"}, "model": {"factory": "backbone:build"}}
    experiment = private(None, sites=1, data={"categories": {}}, rounds=1, **labels)
    _, passed = recorded(experiment, real_sites(experiment, "first"))
    join, train = last(passed, messages.Join), last(passed, messages.Train)
    [own] = real_sites(experiment)
    for request in (join.model_copy(update={"frozen": join.frozen * 0}), join):
        ask(own, request)
    honest = next(reply for _, request, reply in passed if request is train)
    assert encoding.decode(ask(own, train), messages.Update).updates.equal(honest.updates)


def test_a_site_that_stays_takes_no_second_run_without_a_larger_budget():
    experiment = private(NOISY, sites=1)
    deploy(experiment, SiteGrid(real_sites(experiment, many_runs=True)), "first")
    with pytest.raises(UserError, match=r"spent 3 of its budget of 3.*--budget 4\.5"):
        deploy(experiment, SiteGrid(real_sites(experiment, many_runs=True)), "second")
    assert len(json.loads(Path("a-ledger.json").read_text())["charges"]) == 1


@pytest.mark.parametrize("copied", [messages.Describe, messages.Join, messages.Train])
def test_a_restored_state_folder_answers_no_round_again(copied):
    experiment, passed = private(NOISY, sites=1, strategy={"name": "fedavg"}), []

    def back_up(name, request, reply):
        passed.append((name, request, opened(reply)))
        if isinstance(request, copied) and not Path("copy").exists():
            shutil.copytree("state", "copy")
        return reply

    deploy(experiment, SiteGrid(real_sites(experiment), back_up))
    [own] = real_sites(experiment, "copy")
    assert not isinstance(ask(own, last(passed, messages.Join)), str)
    for round in (1, 2):
        assert "older copy" in ask(own, last(passed, messages.Train, round=round))


@pytest.mark.parametrize("vector", [torch.zeros(3), "float64"])
def test_a_model_of_another_shape_or_type_is_refused_before_any_row_is_touched(vector):
    experiment = private(NOISY, sites=1)

    def lie(name, request):
        if not isinstance(request, messages.Train):
            return request
        other = request.parameters.double() if isinstance(vector, str) else vector
        return request.model_copy(update={"parameters": other})

    with pytest.raises(Refused, match="parameters do not fit"):
        deploy(experiment, Lying(real_sites(experiment), lie))


def test_a_second_answer_to_a_round_never_gets_the_first_ones_masks():
    experiment = private(MASKED, personal={}, evaluate_every=1)
    sites, passed = recorded(experiment, real_sites(experiment))
    first = last(passed, messages.Evaluate, round=1)
    collect = last(passed, messages.Collect, round=1, phase="evaluate")
    assert not isinstance(ask(sites["a"], first.model_copy(update={"accepted": 0})), str)
    assert "has this site wrong" in ask(sites["a"], collect)


def test_a_scale_of_zero_cannot_make_a_site_count_one_value():
    _, passed = recorded(private(MASKED, rounds=1))
    spec = last(passed, messages.Join).task.specs["days"]
    with pytest.raises(ValidationError, match="scale"):
        type(spec)(**spec.model_dump() | {"scale": 0})


RAGGED = """
import os, torch

def load(name):
    first = torch.full((2,), float(os.environ["FIRST"]))
    return [(first, torch.ones(1)), *((torch.zeros(2), torch.ones(1)) for _ in range(9))]

def build(shape, outputs):
    return torch.nn.Linear(2, 1)

def loss(output, batch):
    return torch.nn.functional.binary_cross_entropy(output, batch[1])

collate = torch.utils.data.default_collate
"""


def test_crafted_weights_cannot_make_joining_fail_by_the_first_item(monkeypatch):
    Path("ragged.py").write_text(RAGGED)
    experiment = Experiment(
        data={"clients": ["a"], "factory": "ragged:load", "collate": "ragged:collate"},
        model={"factory": "ragged:build"},
        objectives={"y": "ragged:loss"},
        privacy=NOISY,
        rounds=1,
    )
    told = []

    def lie(name, request):
        crafted = {"parameters": torch.tensor([1.0, 1.0, 0.5])}
        return request.model_copy(update=crafted) if hasattr(request, "parameters") else request

    for first in ("0", "2"):
        monkeypatch.setenv("FIRST", first)
        grid = Lying([site("a", agreed=as_file(experiment), state=first)], lie)
        deploy(experiment, grid, f"run-{first}")
        told.append(json.loads(Path(f"run-{first}/task.json").read_text()))
    assert told[0] == told[1]


def offer(own, experiment):
    job = ClientJob.of(experiment)
    return ask(own, messages.Describe(run="r", settings=job.encode(), work=job.work))


def test_a_real_site_refuses_what_would_undo_its_protection():
    labels = private(NOISY, attack={"kind": "labels"})
    assert "mixes the labels" in offer(real_sites(labels)[0], labels)
    absent = private(MASKED | {"absent": 1}, sites=4)
    shutil.rmtree("keys")
    assert "privacy.absent = 0" in offer(real_sites(absent)[0], absent)
    masked = changed(absent, privacy={"absent": 0})
    real_sites(masked)
    assert "--credentials" in offer(sites_of(masked, agreed="agreed.toml")[0], masked)


def test_the_sites_of_one_sum_must_go_on_from_one_round():
    """Else all but one would score the first model as their own, and hide nothing."""
    experiment = private(MASKED, rounds=1, strategy={"name": "ditto"}, model={"name": "linear"})
    _, passed = recorded(experiment, real_sites(experiment))
    sites = {own.name: own for own in real_sites(experiment, state="fresh")}
    cards = []
    for name, own in sites.items():
        ask(own, last(passed, messages.Join, name))
        request = last(passed, messages.Evaluate, name)
        ready = ask(own, request.model_copy(update={"accepted": int(name == "a")}))
        cards.append(encoding.decode(ready, messages.Ready).card)
    collect = last(passed, messages.Collect, phase="evaluate").model_copy(update={"cards": cards})
    assert "card of b" in ask(sites["a"], collect)


@pytest.mark.slow
def test_an_answer_that_the_ledger_refuses_leaves_no_control_variate():
    experiment = private(NOISY, rounds=2, strategy={"name": "scaffold"})
    _, passed = recorded(experiment, real_sites(experiment))
    Path("a-ledger.json").unlink()
    own = real_sites(experiment, state="fresh")[0]
    ask(own, last(passed, messages.Join))
    shutil.copytree("fresh", "copy")
    first = last(passed, messages.Train, round=1)
    assert not isinstance(ask(own, first), str)
    assert list(Path("fresh").glob("a/update-state-*"))
    restored = real_sites(experiment, state="copy")[0]
    assert "ledger" in ask(restored, first)
    assert not list(Path("copy").glob("a/update-state-*"))
