import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fedpareto import Experiment
from fedpareto.backends.inspection import inspect, with_clients
from fedpareto.core.errors import UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.data.sources import Access, open_source
from tests.problems import EXAMPLES, figure, train


def opened(**data):
    return inspect(with_clients(Experiment(data=data)))


def test_the_forty_questions_have_one_yes_for_each_corner():
    source = open_source(ClientJob.of(Experiment(data={"source": "digit-grid"})), Access())
    schema = source.describe("client-0").known
    x, labels = source.load("client-0", schema).train.store.take(torch.arange(50))
    assert len(schema.objectives) == 40 and x.shape == (50, 1, 16, 16)
    assert (sum(labels[f"se-{digit}"] for digit in range(10)) == 1).all()


def test_mnist_by_writer_splits_inside_each_writer(data_file):
    data_file("mnist")
    clients = opened(source="mnist", partition="natural", test_fraction=0.0).clients
    assert len(clients) == 539 and sum(client.rows for client in clients.values()) == 60_000


def test_river_flow_trains_on_the_first_complete_rows(data_file):
    data_file("river-flow")
    setup = opened(source="river-flow")
    assert " ".join(setup.objectives) == "CHSI2 NASI2 EADM7 SCLM7 CLKM7 VALI2 NAPM7 DLDI4"
    assert sum(client.rows for client in setup.clients.values()) == int(0.7 * (9125 - 120))


def test_the_hospitals_hold_the_labels_that_they_really_have(data_file):
    data_file("heart-disease")
    clients = opened(source="heart-disease", test_fraction=0.0).clients
    assert clients["cleveland"].labelled == {"disease": 303, "thal": 301, "ca": 299}
    assert list(clients["va"].labelled) == ["disease", "thal"]


def test_ditto_trains_on_vehicle_through_the_leaf_source(data_file):
    file = EXAMPLES / "papers/vehicle-ditto.toml"
    run = train(Experiment(file, rounds=200, data={"path": data_file("vehicle")}))
    assert figure(run.summary, "label", model="personal", of="pooled") > 0.8


def leaf_file(path, users):
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    content = {name: {"x": x, "y": y} for name, (x, y) in users.items()}
    Path(path).write_text(json.dumps({"users": list(users), "user_data": content}))


def test_leaf_reads_femnists_folders_of_images():
    leaf_file("femnist/train/a.json", {"f1": ([[0.5] * 784] * 3, [0, 10, 2])})
    leaf_file("femnist/train/b.json", {"f2": ([[0.1] * 784] * 2, [2, 61])})
    leaf_file("femnist/test/a.json", {"f1": ([[0.5] * 784], [0])})
    setup = opened(source="leaf", path="femnist")
    assert setup.task.input_shape == (1, 28, 28)
    assert setup.task.specs["label"].classes == ["0", "2", "10", "61"]
    assert [client.rows for client in setup.clients.values()] == [3, 2]


@pytest.mark.parametrize(
    ("x", "y", "words"),
    [([[1], [2]], [1], "each with a label"), ([["a"]], [1], "user_data.u.x.0.0")],
)
def test_a_broken_leaf_file_is_explained(x, y, words):
    leaf_file("leaf/a.json", {"u": (x, y)})
    with pytest.raises(UserError, match=words):
        opened(source="leaf", path="leaf")


@pytest.mark.slow
def test_celeba_loads_from_the_official_layout_and_trains_resnet18():
    rng, files = np.random.default_rng(0), [f"{n:06}.jpg" for n in range(1, 13)]
    for folder in ("Img/img_align_celeba", "Anno", "Eval"):
        Path("celeba", folder).mkdir(parents=True)
    marks = rng.choice(["-1", " 1"], (12, 40))
    for file in files:
        pixels = rng.integers(256, size=(218, 178, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"celeba/Img/img_align_celeba/{file}")
    lines = ["12", " ".join(f"A{n}" for n in range(40)) + " "]
    lines += [f"{file} {' '.join(row)}" for file, row in zip(files, marks, strict=True)]
    Path("celeba/Anno/list_attr_celeba.txt").write_text("\r\n".join(lines))
    splits = "".join(f"{file} {part}\n" for file, part in zip(files, "000000112222", strict=True))
    Path("celeba/Eval/list_eval_partition.txt").write_text(splits)

    experiment = Experiment(
        rounds=1,
        data={"source": "celeba", "path": "celeba", "clients": 1},
        local={"steps": 1, "lr": 0.001},
        strategy={"name": "fedavg"},
    )
    run = train(experiment)
    # ResNet-18 has 11,689,512 parameters, of which 513,000 are its 1,000-way head.
    assert sum(p.numel() for p in run.model.parameters()) == 11_689_512 - 513_000 + 40 * 513
    source = open_source(ClientJob.of(experiment), Access(Path("celeba")))
    test = source.load("client-0", None).test
    x, labels = test.store.take(torch.from_numpy(test.index))
    assert x.shape == (4, 3, 64, 64) and labels["A7"].tolist() == list(marks[8:, 7] == " 1")
    assert len(run.summary["global"]) == 40
