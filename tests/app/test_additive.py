"""The additive model and its refit, from a draft to predictions."""

import logging
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from sklearn.metrics import r2_score, roc_auc_score

import fedpareto
from fedpareto import Experiment
from fedpareto.commands.preparing import init
from fedpareto.core.errors import UserError
from fedpareto.core.settings.export import changed, given, warnings_for
from fedpareto.loading import choose_model
from fedpareto.predicting.exporting import export_model
from fedpareto.report import write_report
from tests.privacy.jobs import SHARED, additive, recorded
from tests.problems import flat, train, write_rows

LABELS = ["bend", "sick", "grade", "noise"]
WARDS = {"categories": {"ward": ["north", "süd"]}}
SEEDED = {"noise_from_seed": True}


def cohort(count, seed, shift=0.0, unit=1.0):
    """Each patient has two rows. `bend` and `sick` are no straight functions of x."""
    rng = np.random.default_rng(seed)
    x, lab = rng.uniform(-2, 2, (2, count))
    ward = rng.choice(["north", "<b>süd"], count)
    times = rng.exponential(100 * np.exp(-lab))
    return {
        "patient_id": np.array([f"P{seed}-{at // 2}" for at in range(count)]),
        "x": (2000 + 10 * x).round(2),
        "lab": np.where(rng.random(count) < 0.1, "", (unit * (9 + lab)).round(2).astype(str)),
        "ward": ward,
        "bend": (50 + 10 * (abs(x) + (ward == "north") + shift + rng.normal(0, 0.2, count))).round(
            1
        ),
        "sick": np.where(3 * abs(x) + rng.logistic(size=count) > 4, "yes", "no"),
        "grade": np.array(list("abc"))[np.digitize(lab + rng.normal(0, 0.4, count), [-0.5, 1])],
        "noise": rng.normal(size=count).round(2),
        "days": np.minimum(times, 200).round(1),
        "died": 1 * (times < 200),
    }


def written(name, columns, without=()):
    kept = {key: own.astype(str) for key, own in columns.items() if key not in without}
    return Path(write_rows(f"{name}.csv", [list(kept), *zip(*kept.values(), strict=True)]))


def drafted(rows=1200, unit=1.0, **changes):
    files = [
        written("a", cohort(rows, 0)),
        written("b", cohort(rows, 1), without=["sick", "noise"]),
        written("c", cohort(rows // 3, 2, shift=1.0, unit=unit)),
    ]
    init("table", files, LABELS, survival=["days:died"])
    return Experiment("experiment.toml", privacy=SEEDED, **changes)


def with_protection(experiment, privacy):
    if privacy == "noise":
        return experiment
    return Experiment(**given(experiment) | {"privacy": privacy})


@pytest.fixture(autouse=True)
def _no_reports(monkeypatch):
    monkeypatch.setattr("fedpareto.report.write_report", lambda folder: None)


@pytest.mark.slow
@pytest.mark.parametrize("privacy", ["noise", None, {"secure_sum": True, "min_sites": 2}])
def test_all_four_kinds_are_learnt_refitted_and_exported(privacy):
    experiment = with_protection(drafted(), privacy)
    assert experiment.data.group == "patient_id" and warnings_for(experiment) == []
    run = train(experiment, "run")
    new = cohort(1500, 9, shift=1.0)
    file = written("new", new)
    shared, own = run.predict(file), run.predict(file, client="c")
    assert r2_score(new["bend"], own["predicted_bend"]) > 0.85
    assert r2_score(new["bend"], shared["predicted_bend"]) < 0.3  # site c has its own level
    assert np.corrcoef(new["bend"], shared["predicted_bend"])[0, 1] > 0.85
    for found in (shared, own):
        assert roc_auc_score(new["sick"], found["probability_sick_yes"]) > 0.78
        assert found["probability_sick_yes"].mean() == pytest.approx(0.35, abs=0.07)
        assert np.mean(found["predicted_grade"] == new["grade"]) > 0.72
        assert roc_auc_score(new["days"] < 50, found["predicted_died"]) > 0.74
        for column in (name for name in found if name.startswith("survival_")):
            surviving = np.mean(new["days"] > float(column.split("_")[-1]))
            assert found[column].mean() == pytest.approx(surviving, abs=0.08)
    lacking = run.predict(file, client="b")["probability_sick_yes"]
    assert lacking == pytest.approx(shared["probability_sick_yes"])
    assert ("gains" in run.summary) == (privacy is None)

    for client, expected in ((None, shared), ("c", own)):
        export_model(choose_model(run, client)[0], Path(f"{client}.onnx"))
        session = onnxruntime.InferenceSession(f"{client}.onnx")
        inputs = {"x": new["x"], "lab": np.where(new["lab"] == "", "nan", new["lab"])}
        inputs = {name: values.astype(np.float32) for name, values in inputs.items()}
        outputs = session.run(None, inputs | {"ward": new["ward"].astype(object)})
        assert [port.name for port in session.get_outputs()] == list(expected)
        for values, due in zip(outputs, expected.values(), strict=True):
            if values.dtype != object:
                assert values == pytest.approx(due, rel=1e-3, abs=1e-3)


@pytest.mark.slow
def test_a_label_with_nothing_to_learn_gets_a_constant_and_says_so(caplog):
    run = train(drafted(), "run")
    assert run.summary["doubts"] == {"noise": "replaced by a constant"}
    assert any("no better than a constant for noise" in text for text in run.summary["warnings"])
    r2 = run.summary["global"]["bend"]["test"]["r2"]
    assert 0 < r2["low"] < r2["pooled"] < r2["high"]
    file = written("new", cohort(50, 9))
    for folder in ("run", "run/clients/b"):
        caplog.clear()
        assert np.ptp(fedpareto.load(folder).predict(file)["predicted_noise"]) == 0
        assert "no better than a constant for noise" in caplog.text
    caplog.clear()
    fedpareto.load("run/clients/a").predict(file)
    assert "constant" not in caplog.text


@pytest.mark.slow
def test_both_reports_draw_the_curves_and_give_both_epsilons():
    train(drafted(rounds=12), "run")
    for folder in (Path("run"), Path("run/clients/c")):
        page = write_report(folder).read_text("utf-8")
        assert all(f'aria-label="The curve of {name}"' in page for name in ("x", "lab", "ward"))
        assert "ε = 3 " in page and "ε = 4.46" in page and "<b>süd" not in page


def test_a_label_whose_scale_is_hidden_is_fitted_alone_and_never_by_the_shared_model(caplog):
    experiment = changed(drafted(rows=60, rounds=4), privacy={"epsilon": 0.3})
    run = train(experiment, "run")
    assert any("no shared model for bend" in text for text in run.summary["warnings"])
    new = cohort(300, 9)
    file = written("new", new)
    assert "predicted_bend" not in run.predict(file) and "no shared model" in caplog.text
    assert r2_score(new["bend"], run.predict(file, client="a")["predicted_bend"]) > 0.5
    write_report(Path("run"))


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1, 18, 1 / 18])
def test_a_site_with_another_unit_is_told_and_the_server_is_not(unit, caplog):
    with caplog.at_level(logging.WARNING):
        experiment = changed(drafted(unit=unit, rounds=1), privacy={"noise_from_seed": False})
        caplog.clear()
        recorded(experiment)
    told = [
        record.getMessage() for record in caplog.records if "Check its unit" in record.getMessage()
    ]
    assert [text[:13] for text in told] == ["c: column lab"] * (unit != 1)
    assert "its unit" not in Path("run/summary.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("stop", [3, 14])
def test_a_stopped_run_resumes_to_the_same_model(stop):
    experiment = drafted(rows=300, rounds=16)
    whole = train(experiment, "whole")

    def stop_there(line):
        if line["round"] == stop:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fedpareto.run(experiment, "run", quiet=True, on_round=stop_there)
    resumed = train(experiment, "run", resume=True)
    assert flat(resumed.model).equal(flat(whole.model))
    assert flat(resumed.personal_model("c")).equal(flat(whole.personal_model("c")))


def test_a_run_with_no_shared_model_at_all_still_has_its_reports():
    train(additive(SHARED | {"epsilon": 0.1}, objectives={"days": "regression"}, data=WARDS), "run")
    assert "no shared model for days" in write_report(Path("run")).read_text("utf-8")
    assert "The curve of ward" in write_report(Path("run/clients/a")).read_text("utf-8")


@pytest.mark.slow
def test_a_wide_range_neither_turns_a_label_into_a_false_constant_nor_warns_of_a_unit(caplog):
    run = train(drafted(data={"ranges": {"lab": [0, 500], "bend": [0, 365]}}))
    assert "replaced by a constant" not in run.summary["doubts"].values()
    assert "its unit" not in caplog.text
    found = run.predict(written("new", new := cohort(500, 9)))["predicted_bend"]
    assert found.mean() == pytest.approx(new["bend"].mean(), abs=5)


@pytest.mark.slow
def test_a_declared_range_spares_its_histogram_and_a_run_can_start_from_another():
    first = train(drafted(data={"ranges": {"x": [1980, 2020], "bend": [40, 100]}}), "first")
    file = written("new", new := cohort(500, 9))
    assert first._task.features[0].offset == 2000
    assert r2_score(new["bend"], first.predict(file)["predicted_bend"]) > 0.7
    second = train(changed(first.experiment, start_from="first", rounds=2))
    assert r2_score(new["bend"], second.predict(file)["predicted_bend"]) > 0.6


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "rounds"), [("grpc", 4), ("flower", 1)])
def test_every_back_end_gives_the_model_of_the_simulation(backend, rounds):
    experiment = additive(None, rounds=rounds, baselines=["alone"])
    there = fedpareto.run(experiment, "run", backend=backend, quiet=True)
    here = train(experiment)
    assert flat(there.model) == pytest.approx(flat(here.model))
    assert flat(there.personal_model("a")) == pytest.approx(
        flat(here.personal_model("a")), abs=1e-5
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"local": {"steps": 2}}, "local.steps"),
        ({"strategy": {"aggregator": "median"}}, "strategy.aggregator"),
        ({"personal": {"kind": "ditto"}}, "refit"),
        ({"model": {"name": "mlp"}}, 'needs model.name = "additive"'),
        ({"clients_per_round": 2}, "clients_per_round"),
    ],
)
def test_what_the_additive_model_cannot_have_is_refused(changes, cause):
    with pytest.raises(UserError, match=cause):
        changed(additive(None), **changes)


def test_a_weighting_rule_is_said_to_have_no_effect():
    experiment = changed(additive(None), strategy={"rule": "chebyshev"})
    assert warnings_for(experiment) == ["strategy.rule has no effect with model additive."]
