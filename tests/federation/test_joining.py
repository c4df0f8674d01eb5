"""What is caught when a client joins, and what a client refuses."""

from pathlib import Path

import pytest

from fedpareto import Experiment
from fedpareto.core.errors import UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.training.site import Permissions, Site
from tests.deployment import ANNOUNCING, HOLD, Deployment, in_round, reach_round
from tests.problems import as_file, clinic, history_of, patients, write_rows
from tests.processes import wait_until

FACTORY = """
open("imported", "a").close()
from fedpareto.training.models import MultiHead, trunks

def build(input_shape, outputs):
    return MultiHead(*trunks.dense(input_shape, [WIDTH]), outputs)
"""


def test_a_client_imports_only_what_its_operator_allows(processes):
    Path("mine.py").write_text(FACTORY.replace("WIDTH", "4"))
    deployment = Deployment(processes, names=["a"], model={"factory": "mine:build"})
    server = deployment.server()
    wait_until(Path("imported").exists)  # the server tries the code before it asks anybody
    Path("imported").unlink()
    assert "add --allow mine:build" in deployment.client("a", "--allow", "mine:other").finish(2)
    assert not Path("imported").exists()
    deployment.client("a", "--allow", "mine:build").finish()
    server.finish()


@pytest.mark.parametrize(
    "settings",
    [
        {"data": {"factory": "os:getcwd"}, "objectives": {"a": "os:getcwd"}},
        {"objectives": {"a": "os:getcwd"}},
    ],
)
def test_no_other_code_that_the_server_names_is_imported(settings):
    with pytest.raises(UserError, match="--allow os:getcwd"):
        Site(ClientJob.of(Experiment(**settings)), Permissions())


@pytest.mark.parametrize(
    "where", [{"files": {"a": "t.csv"}}, {"path": "t.csv", "split_by": "ward"}]
)
def test_a_path_that_the_server_names_is_not_followed(where):
    write_rows("t.csv", patients())
    data = {"source": "table", "features": ["age"], **where}
    site = Site(ClientJob.of(Experiment(data=data, objectives={"sick": "binary"})), Permissions())
    with pytest.raises(UserError, match="Give a client --data"):
        site.source.describe("a")


def test_an_attack_needs_the_operators_consent():
    with pytest.raises(UserError, match="--allow-attack"):
        Site(ClientJob.of(Experiment(attack={})), Permissions())


def test_mismatches_are_caught_at_joining_and_the_server_waits_on(processes):
    Path("mine.py").write_text(FACTORY.replace("WIDTH", "int(__import__('os').getenv('W', 4))"))
    deployment = Deployment(processes, names=["a"], model={"factory": "mine:build"})
    server, allow = deployment.server(), "--allow=mine:build"
    newer = "import fedpareto.client.connection as c; c.PROTOCOL = 3"
    assert "Upgrade fedpareto at the server" in deployment.client("a", allow, prelude=newer).finish(
        2
    )
    assert "no client 'z'" in deployment.client("z", allow).finish(2)
    wider = "import os; os.environ['W'] = '5'"
    assert "other parameters than the server's" in deployment.client(
        "a", allow, prelude=wider
    ).finish(2)
    deployment.client("a", allow).finish()
    assert "a speaks protocol 3" in server.finish()


@pytest.mark.slow
def test_a_new_site_joins_late_and_a_misfits_cells_stay_with_it(processes):
    deployment = Deployment(processes)
    as_file(clinic({"a": patients(), "b": patients(seed=1)}, rounds=5, may_vary=["data.clients"]))
    server = deployment.server(prelude=ANNOUNCING)
    deployment.client("a", "--data=site-0.csv", prelude=in_round(2, HOLD))
    deployment.client("b", "--data=site-1.csv")
    reach_round(1)
    bad = write_rows("bad.csv", [*patients(), ["confidential", "1", "north", "no", "3", "1"]])
    misfit = deployment.client("misfit", "--data", bad)
    late = deployment.client("late", "--data", write_rows("late.csv", patients(seed=2)))
    server.says("dialled: misfit")
    server.says("dialled: late")
    Path("go").touch()
    assert "line 62, column 'age'" in misfit.finish(2) and "confidential" not in misfit.output
    late.finish()
    assert "misfit cannot join" in server.finish() and "confidential" not in server.output
    assert [history_of("run")[at]["clients"] for at in (0, -1)] == [2, 3]


SHAPES = """
import os, torch
width = int(os.getenv("WIDTH", 3))
def load(name):
    return torch.utils.data.TensorDataset(torch.ones(9, width))
def loss(output, batch):
    return output["y"].square().mean()
"""


def test_another_shape_or_failing_code_costs_only_that_client_and_tells_no_data(processes):
    Path("mine.py").write_text(SHAPES)
    deployment = Deployment(processes, data={"factory": "mine:load"}, objectives={"y": "mine:loss"})
    server, allow = deployment.server(), ["--allow=mine:load", "--allow=mine:loss"]

    def client(name, width):
        return deployment.client(
            name, *allow, prelude=f"import os; os.environ['WIDTH'] = '{width}'"
        )

    assert "confidential" in client("a", "confidential").finish(2)
    client("b", 3), client("c", 3)
    assert "does not fit the run's task" in client("a", 4).finish(2)
    client("a", 3).finish()
    assert "a cannot join" in server.finish() and "confidential" not in server.output


def test_a_run_that_fails_to_open_leaves_the_state_folder_free(processes):
    deployment, rows = Deployment(processes), patients()
    as_file(clinic({"a": [rows[0], *([*row[:5], ""] for row in rows[1:])]}))
    client = deployment.client("a", "--data=site-0.csv")
    assert "Nobody holds the objective days" in deployment.server().finish(2)
    as_file(clinic({"a": rows}))
    deployment.server().finish()
    client.finish()
