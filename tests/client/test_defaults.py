"""What a site does when its operator has set nothing."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from fedpareto import Experiment
from fedpareto.core.errors import UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings.export import changed
from fedpareto.data.overlap import overlaps
from fedpareto.privacy.guarantee import guarantee_of
from fedpareto.privacy.safeguards import Safeguards
from fedpareto.privacy.words import in_words
from tests.privacy.jobs import NOISY, private, real_sites, recorded
from tests.problems import as_file, clinic, patients, train
from tests.sites import SiteGrid, deploy, site, sites_of


def kinds_sent(name="a"):
    lines = Path("state", name, "audit.jsonl").read_text().splitlines()
    return {json.loads(line)["kind"] for line in lines}


def test_a_job_on_own_data_needs_an_agreement_and_either_epsilon_or_trust():
    experiment = clinic({"a": patients()})
    with pytest.raises(UserError, match="--agreed"):
        deploy(experiment, SiteGrid(sites_of(experiment, safeguards=Safeguards())))
    trusting = changed(experiment, privacy={"trusted_server": True})
    agreed = as_file(experiment, "agreed.toml", trusting=False)
    with pytest.raises(UserError, match="trusted_server = true"):  # it is not the server's to say
        deploy(trusting, SiteGrid(sites_of(experiment, agreed=agreed)))
    assert kinds_sent() == {"error"}
    deploy(experiment, SiteGrid(real_sites(experiment)))
    assert "update" in kinds_sent() and not Path("a-ledger.json").exists()


def test_a_job_on_a_public_source_needs_nothing():
    experiment = Experiment(rounds=1, data={"clients": ["a"]}, model={"hidden": [2]})
    assert deploy(experiment, SiteGrid([site("a", safeguards=Safeguards())]))["rounds"] == 1


def with_cell(column, value):
    header, first, *rows = patients()
    return [
        header,
        [value if name == column else cell for name, cell in zip(header, first, strict=True)],
        *rows,
    ]


def test_a_running_site_logs_no_cell_and_keeps_its_warnings(caplog):
    experiment = clinic({"a": with_cell("age", "Jane")})
    with pytest.raises(UserError, match=r"line 2, column 'age'.*fedpareto check") as refusal:
        deploy(experiment, SiteGrid(real_sites(experiment)))
    assert "Jane" not in str(refusal.value) + caplog.text
    with pytest.raises(UserError, match="'Jane'"):
        train(experiment)
    experiment = clinic({"a": with_cell("age", "unknown")})
    summary = deploy(experiment, SiteGrid(real_sites(experiment)))
    assert "line 2" in caplog.text and "line 2" not in str(summary["warnings"])


@pytest.mark.parametrize("cell", ["Jane", '"1,234"', "5%", "1e40"])
def test_with_epsilon_no_cell_makes_a_site_fail_or_answer_otherwise(cell, caplog):
    def opening(table, name):
        experiment = private(NOISY, files={"a": table})
        _, passed = recorded(
            experiment, real_sites(experiment, name, budget=9.0), out=f"run-{name}"
        )
        return [(type(reply), getattr(reply, "warnings", None)) for _, _, reply in passed]

    assert opening(with_cell("dose", cell), "odd") == opening(patients(), "clean")
    assert "line 2, column 'dose'" in caplog.text


@pytest.mark.parametrize("line", [b"50,1,5,north,no,3,150", b"50,1", b"50,1,s\xfcd,no,3,150"])
def test_with_epsilon_a_misshapen_line_does_not_make_a_site_fail(line, caplog):
    experiment = private(NOISY, files={"a": patients()})
    Path("site-0.csv").write_bytes(Path("site-0.csv").read_bytes() + line + b"\n")
    assert deploy(experiment, SiteGrid(real_sites(experiment)))["status"] == "finished"
    assert "line 62" in caplog.text
    with pytest.raises(UserError, match="line 62"):
        train(experiment)


def test_own_code_that_raises_on_a_row_at_the_opening_tells_the_server_nothing(caplog):
    def loss(output, batch):
        assert not (torch.is_grad_enabled() and (batch[0] > 5).any()), "a row of its own"
        return output.square().mean()

    rows = TensorDataset(torch.cat([torch.full((1, 2), 9.0), torch.rand(20, 2)]))
    settings = {"model": torch.nn.Linear(2, 1), "objectives": {"a": loss}, "privacy": NOISY}
    assert train(data={"p": rows}, rounds=1, **settings).summary["status"] == "finished"
    assert "a row of its own" in caplog.text


X = torch.randn(100, 3, generator=torch.Generator().manual_seed(0))
ROWS, CODES = TensorDataset(X), (X > 0).float()


@pytest.mark.parametrize(
    ("training", "test", "shared"),
    [
        (ROWS, ROWS, True),
        (Subset(ROWS, range(60)), Subset(ROWS, range(59, 100)), True),
        (Subset(ROWS, range(60)), Subset(ROWS, range(60, 100)), False),
        (TensorDataset(X[:60]), TensorDataset(X[59:]), True),
        (TensorDataset(X[:60]), TensorDataset(X[60:]), False),
        (ROWS, TensorDataset(X[:20].clone()), True),
        ([(row, 1) for row in X[:70]], [(row.clone(), 1) for row in X[50:]], True),
        (TensorDataset(X.repeat(2, 1)), TensorDataset(X[:20].clone()), True),
        ([(x, np.int64(1)) for x in X], [(x.clone(), np.int64(1)) for x in X[:9]], True),
        (TensorDataset(CODES[:60]), TensorDataset(CODES[60:]), False),
    ],
)
def test_test_rows_that_also_train_are_told_from_rows_that_are_only_alike(training, test, shared):
    assert overlaps(training, test) is shared


def test_no_guarantee_is_claimed_against_a_server_that_ships_the_code():
    job = ClientJob.of(private(NOISY))
    assert "even against the server" in " ".join(in_words(guarantee_of(job)))
    shipped = " ".join(in_words(guarantee_of(job, code_from_server=True)))
    assert "even against" not in shipped and "nothing is guaranteed against the server" in shipped
