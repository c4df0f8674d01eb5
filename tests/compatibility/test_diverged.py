"""A run that diverged under a release goes on from the model that the release kept."""

from pathlib import Path

import pytest

import fedpareto
from fedpareto.core.settings.export import changed
from tests.problems import flat, history_of, patients, saved_model, summary_of, train, write_rows

EXPERIMENT = """
rounds = 20
personal = {}
model = { hidden = [8] }
objectives = { sick = "binary", grade = "multiclass", days = "regression" }
local = { steps = 2, batch_size = 16, lr = RATE }
[data]
source = "table"
features = ["age", "dose"]
files = { a = "a.csv", b = "b.csv" }
"""
RUN = """
import contextlib, fedpareto
for name in ("personal", "global"):
    with contextlib.suppress(Exception):
        fedpareto.run(f"{name}.toml", name, quiet=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("release", ["a1e2a81"], indirect=True)
def test_a_folder_that_diverged_under_a_release_resumes(release):
    for seed, name in enumerate("ab"):
        write_rows(f"{name}.csv", patients(seed=seed))
    for name, rate in {"personal": "2", "global": "30"}.items():
        Path(f"{name}.toml").write_text(EXPERIMENT.replace("RATE", rate))
    release.python("-c", RUN)
    assert summary_of("personal")["status"] == summary_of("global")["status"] == "diverged"

    # The release checkpointed the round that followed the one whose model it kept.
    kept, rounds = saved_model("global"), len(history_of("global"))
    still = changed(fedpareto.Experiment("global.toml"), local={"lr": 1e-12}, rounds=rounds)
    assert train(still, "global", resume=True).summary["status"] == "finished"
    assert (saved_model("global") - kept).abs().max() < 1e-4

    mended = changed(fedpareto.Experiment("personal.toml"), local={"lr": 0.05})
    run = train(mended, "personal", resume=True)
    assert run.summary["status"] == "finished" and "has diverged" in str(run.summary["warnings"])
    assert flat(run.personal_model("a")).abs().max() < 10
