"""An analysis from end to end: its fits, its tables, its protections and its refusals."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import fedpareto
from fedpareto.commands.preparing import check, init
from fedpareto.core.errors import UserError
from fedpareto.core.protocol import messages
from fedpareto.core.settings.export import changed
from tests.privacy.jobs import recorded, with_keys
from tests.problems import EXAMPLES, as_file, train
from tests.sites import sites_of
from tests.studies import TERMS, analysis, clinics, effects_of, pooled_fit
from tests.wards import saved

FITS = [
    ("sick", "odds ratio", None),
    ("days", "difference", None),
    ("died", "hazard ratio", "time"),
]
NOISY = {"epsilon": 3.0, "rows": 1000, "secure_sum": True, "colluders": 1}
TWO = {"sick": "binary", "days": "regression"}


def without_one_label():
    sites = clinics()
    sites["b"] = sites["b"].drop(columns="days")
    return sites


@pytest.mark.parametrize(
    ("group", "privacy"), [(None, None), ("patient", None), (None, {"secure_sum": True})]
)
def test_the_effects_are_those_of_the_pooled_rows(group, privacy):
    sites = without_one_label()
    run = train(analysis(sites, {"group": group} if group else {}, privacy=privacy), "run")
    assert not run.summary["warnings"] and run.summary["analysis"]["references"] == {"ward": "a"}
    for label, measure, time in FITS:
        expected, rows = pooled_fit(sites, TERMS, label, measure, time=time, group=group)
        table, found = effects_of(run, label)
        assert found == pytest.approx(expected, abs=1e-7)
        assert (list(table.term), set(table.measure), set(table.rows)) == (TERMS, {measure}, {rows})
    assert run.to_pandas().shape == (12, 9)
    with pytest.raises(UserError, match="analysis"):
        run.predict("a.csv")


@pytest.mark.drawn
def test_the_cohort_table_and_the_curves_are_those_of_the_pooled_rows():
    sites = clinics()
    run = train(analysis(sites, by="sick"), "run")
    rows = pd.concat(sites.values())
    table = pd.read_csv("run/cohort.csv", dtype=str).set_index(["variable", "statistic"])
    groups = {"all": rows, "sick=1": rows[rows.sick == 1], "c": sites["c"]}
    for title, own in groups.items():
        cells = table[title]
        assert cells["rows", "n"] == str(len(own))
        assert cells["age", "mean (SD)"] == f"{own.age.mean():.1f} ({own.age.std():.1f})"
        assert cells["age", "blank"].startswith(f"{own.age.isna().sum()} (")
        assert cells["ward", "b"] == f"{(own.ward == 'b').sum()} ({(own.ward == 'b').mean():.1%})"
        median, low, _, high = cells["dose", "median (IQR)"].translate({40: "", 41: ""}).split()
        quartiles = own.dose.quantile([0.25, 0.5, 0.75])
        assert list(map(float, (low, median, high))) == pytest.approx(list(quartiles), abs=0.06)
    curves = pd.read_csv("run/survival.csv").query("group == 'sick=1'")
    exact = sm.SurvfuncRight(groups["sick=1"].time, groups["sick=1"].died)
    places = exact.surv_times.searchsorted(curves.time, "right") - 1
    assert len(curves) > 10 and list(curves.survival) == pytest.approx(exact.surv_prob[places])
    errors = exact.surv_prob_se[places] / (curves.survival * -np.log(curves.survival))
    assert list(curves.low) == pytest.approx(list(curves.survival ** np.exp(1.96 * errors)), 1e-3)
    page = (run.path / "report.html").read_text()
    assert page.count("<img") == 4 and "ward=a" in page and "Efron" in page


@pytest.mark.parametrize("label", ["sick", "died"])
def test_separation_names_its_term(label):
    sites = {n: t.assign(**{label: t[label].where(t.ward != "c", 0)}) for n, t in clinics().items()}
    results = train(analysis(sites)).summary["analysis"]
    assert "separation by ward=c:" in results["without_figures"][label]
    assert label not in {effect["objective"] for effect in results["effects"]}


@pytest.mark.parametrize(
    ("spoilt", "words"),
    [
        (lambda t: t.assign(dose=2 * t.age + 1), "terms age, dose are collinear"),
        (lambda t: t.assign(dose=float(t.patient[0][0])), "dose does not vary within any site"),
        (
            lambda t: t.assign(dose=((t.sick.cumsum() < 7) & (t.sick == 1)) * 1),
            "separation by dose:",
        ),
        (lambda t: t.assign(sick=(t.index < 4).astype(int)), "age, dose, ward=b, ward=c need 20"),
    ],
)
def test_collinear_terms_and_too_few_events_get_no_figure(spoilt, words):
    sites = {name: spoilt(table) for name, table in clinics().items()}
    run = train(analysis(sites, objectives={"sick": "binary"}), "run")
    assert words in run.summary["warnings"][0] and effects_of(run, "sick")[0].empty


def test_real_sites_give_the_same_tables_in_few_exchanges_and_log_them():
    experiment = analysis(without_one_label(), by="ward")
    _, passed = recorded(experiment, sites_of(experiment, agreed=as_file(experiment)))
    memory = train(experiment, "memory").summary["analysis"]
    assert json.loads(Path("run/summary.json").read_text())["analysis"] == memory
    assert sum(name == "a" for name, _, _ in passed) <= 10
    assert '"analysis"' in Path("state/a/audit.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("privacy", [None, NOISY | {"noise_from_seed": True}])
def test_a_stopped_analysis_goes_on_to_the_same_tables(privacy):
    experiment = analysis(clinics(1000), objectives=TWO, privacy=privacy)
    fedpareto.run(experiment, "run", quiet=True, on_round=lambda line: line["round"] == 2)
    for _ in range(2):
        resumed = train(experiment, "run", resume=True).summary
    whole = train(experiment).summary
    assert resumed["analysis"] == whole["analysis"] and resumed["rounds"] == whole["rounds"]


def test_with_noise_the_effects_are_near_the_exact_ones_and_the_budget_adds_up():
    sites = clinics(1000)
    privacy = {key: own for key, own in NOISY.items() if key != "colluders"} | {"epsilon": 8.0}
    experiment = analysis(sites, by="ward", objectives=TWO, privacy=privacy)
    _, passed = recorded(experiment, with_keys(sites_of(experiment, agreed=as_file(experiment))))
    assert not any(isinstance(reply, messages.StatisticSum) for _, _, reply in passed)
    summary = json.loads(Path("run/summary.json").read_text())
    for label, measure, _ in FITS[:2]:
        exact = pooled_fit(sites, TERMS, label, measure)[0]
        found = pd.DataFrame(summary["analysis"]["effects"]).query("objective == @label")
        widths = (found.high - found.low).to_numpy()
        assert (abs(found.estimate - exact[:, 0]) < widths).all()
        assert (widths / (exact[:, 2] - exact[:, 1])).mean() == pytest.approx(1.25, abs=0.25)
    releases = summary["privacy"]["releases"]
    mu = sum(own["count"] / own["noise_multiplier"] ** 2 for own in releases) ** 0.5
    assert mu == pytest.approx(1 / 0.6002, 1e-3)  # the Gaussian mechanism's, for ε = 8 and δ = 1e-5
    header, sizes, noise, *_ = summary["analysis"]["cohort"]
    assert header[3:] == ["ward=a", "ward=b", "ward=c"]
    assert abs(int(sizes[2]) - 4000) < 6 * int(noise[2])


def test_with_too_much_noise_no_interval_is_printed_and_the_need_is_named():
    privacy = NOISY | {"epsilon": 0.5, "rows": 200, "noise_from_seed": True}
    summary = train(analysis(clinics(), objectives={"sick": "binary"}, privacy=privacy)).summary
    assert "effects" not in summary["analysis"] and "ε" in summary["warnings"][-1]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"privacy": NOISY}, "no hazard ratios"),
        ({"objectives": {"sick": "multiclass"}}, "no effects for sick"),
        ({"baselines": ["alone"]}, "cannot have baselines"),
        ({"data": {"folds": 5}}, "cannot have test or validation rows"),
        ({"min_clients": 2}, "every site"),
    ],
)
def test_what_an_analysis_cannot_have_is_refused(settings, words):
    with pytest.raises(UserError, match=words):
        changed(analysis(clinics(20)), **settings)


@pytest.mark.parametrize("private", [None, False])
def test_a_draft_runs_as_it_is(private, capsys):
    files = [
        Path(saved(t.drop(columns=["time", "died"]), f"{n}.csv")) for n, t in clinics(800).items()
    ]
    init("table", files, label=["sick", "days"], private=private, analysis=True)
    check(Path("experiment.toml"))
    assert "The terms are age, dose, ward=b, ward=c." in capsys.readouterr().out
    summary = fedpareto.run("experiment.toml", quiet=True).summary
    assert ("privacy" in summary) == (private is None) and len(summary["analysis"]["effects"]) == 8


REAL = {
    "framingham": (
        "consortia/framingham/sites",
        ["DEATH", "CVD", "STROKE", "ANGINA", "HOSPMI"],
        [],
    ),
    "schools": ("consortia/schools/sites", ["aritPOST", "langPOST"], []),
    "survival": ("survival", [], ["days:died"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("name", REAL)
def test_real_studies_give_the_pooled_fit(name, grouped, data_file):
    """With `grouped`, each two rows are taken for one person's."""
    folder, labels, timed = REAL[name]
    sites = {f.stem: pd.read_csv(f) for f in data_file(folder).glob("*.csv") if f.stem != "test"}
    if grouped:
        sites = {n: t.assign(patient_id=n + (t.index // 2).astype(str)) for n, t in sites.items()}
    files = [Path(saved(table, f"{site}.csv")) for site, table in sites.items()]
    init("table", files, label=labels, survival=timed, private=False, analysis=True)
    run = fedpareto.run("experiment.toml", "run", quiet=True)
    assert not run.summary["analysis"].get("without_figures") and run.summary["rounds"] <= 11
    for label, spec in run._task.specs.items():
        table, found = effects_of(run, label)
        rows = {site: own.copy() for site, own in sites.items() if label in own}
        for own in rows.values() if spec.classes else ():
            own[label] = own[label].astype(str).eq(spec.classes[1]).where(own[label].notna())
        expected, count = pooled_fit(
            rows,
            list(table.term),
            label,
            table.measure.iloc[0],
            time="days" if timed else None,
            group="patient_id" if grouped else None,
        )
        assert found == pytest.approx(expected, abs=1e-6) and set(table.rows) == {count}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["grpc", "flower"])
def test_other_back_ends_give_the_same_tables(backend, cli):
    experiment = analysis(clinics(names="ab"), by="ward")
    cli("run", as_file(experiment), "--out", "run", "--backend", backend)
    train(experiment, "memory")
    for name in ("cohort.csv", "effects.csv", "survival.csv"):
        assert Path("run", name).read_text() == Path("memory", name).read_text()


@pytest.mark.slow
def test_private_intervals_cover_the_truth_and_are_not_much_wider():
    found = runpy.run_path(EXAMPLES / "privacy" / "intervals.py")["cell"](30, 3000, 3.0)
    assert found["printed"] == 30 and found["covered"] > 0.92 and found["width"] < 1.4


@pytest.mark.parametrize(("column", "refused"), [("days", {"days"}), ("dose", {"sick", "days"})])
def test_with_noise_a_skewed_number_gets_no_effects(column, refused):
    sites = clinics(2000)
    rng = np.random.default_rng(0)
    for table in sites.values():
        table[column] = rng.lognormal(2, 1.2, len(table)).round(2)
    privacy = NOISY | {"rows": 8000, "noise_from_seed": True}
    results = train(analysis(sites, objectives=TWO, privacy=privacy), "run").summary["analysis"]
    assert set(results["without_figures"]) == refused
    assert all(f"skewed: {column}." in why for why in results["without_figures"].values())
    assert {effect["objective"] for effect in results.get("effects", [])} == set(TWO) - refused
