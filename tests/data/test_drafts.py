"""From the sites' files, by way of their descriptions, to a draft and to predictions."""

import csv
import json
import re
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedpareto import Experiment
from fedpareto.commands.preparing import check, describe, init
from fedpareto.core.errors import DataError, UserError
from fedpareto.data.drafting.description import describe_file
from fedpareto.data.sources import table as source
from fedpareto.data.tables.reading import Reading
from fedpareto.evaluating.evaluation import evaluate_file
from fedpareto.loading import predict_file
from tests.problems import as_file, clinic, flat, patients, train, write_rows

LABELS = ["sick", "grade", "days"]


def beside(rows, **columns):
    header, *body = rows
    more = ([str(make(n)) for make in columns.values()] for n in range(len(body)))
    return [[*header, *columns], *([*row, *cells] for row, cells in zip(body, more, strict=True))]


def files_of(sites):
    return [Path(write_rows(f"{name}.csv", rows)) for name, rows in sites.items()]


def described(sites, **options):
    """Describe each site's file, and then take the file away."""
    for file in files_of(sites):
        describe(file, file.with_suffix(".json"), **options)
        file.unlink()
    return [Path(f"{name}.json") for name in sites]


def drafted(files, labels=LABELS, out="experiment.toml", **options):
    init("table", files, labels, Path(out), **options)
    return tomllib.loads(Path(out).read_text(encoding="utf-8"))


def test_descriptions_give_the_draft_that_the_files_give(capsys):
    sites = {"a": patients(60, 0, True), "b": [row[:-1] for row in patients(90, 1, True)]}
    direct = drafted(files_of(sites), out="direct.toml")
    remote = drafted(described(sites))
    assert direct["data"].pop("files") == {"a": "a.csv", "b": "b.csv"}
    assert remote["data"].pop("clients") == ["a", "b"] and remote == direct
    drafted([Path("a.json"), *files_of({"b": sites["b"]})], out="mixed.toml")
    check(Path("mixed.toml"))
    shown = capsys.readouterr().out
    assert "b.csv can be used" in shown and "The files of a are not named here" in shown


def leaves(node):
    if isinstance(node, dict | list):
        for part in node.values() if isinstance(node, dict) else node:
            yield from leaves(part)
    else:
        yield node


@given(
    st.lists(st.tuples(*[st.integers(0, most) for most in (2, 6, 30)]), min_size=1, max_size=50),
    st.integers(2, 6),
)
def test_a_description_holds_no_value_that_fewer_than_min_count_rows_share(draws, least):
    rows = [
        [f"w{a}x", f"v{c}x", str(7001 + b), f"{c * c}.0625", str(-9 if b == 0 else c)]
        for a, b, c in draws
    ]
    [file] = described({"a": [["ward", "town", "code", "dose", "lab"], *rows]}, min_count=least)
    for at, column in enumerate(json.loads(file.read_text())["columns"]):
        counts = Counter(row[at] for row in rows)
        summary = column.pop("numbers", None)
        assert summary is None or summary["count"] >= least
        assert summary is None or set(summary) == {"count", "mean", "spread"}
        told = {f"{leaf:g}" if type(leaf) is float else leaf for leaf in leaves(column)}
        assert not told & {value for value, count in counts.items() if count < least}


@pytest.mark.parametrize(
    ("name", "each", "group"),
    [("PATID", 6, None), ("patient_id", 15, None), ("last_name", 6, None), ("dog", 6, "dog")],
)
def test_a_description_counts_people_where_an_identifier_repeats(name, each, group):
    people = {name: lambda n: f"{chr(97 + n // each)}x"}
    rows = beside(patients(120), **people, town=lambda n: "Tiny" if n < 6 else "Big")
    text = described({"a": rows}, group=group)[0].read_text()
    assert "Tiny" not in text and "Big" in text


def test_a_mean_does_not_give_away_a_rare_value():
    rows = beside(
        patients(100), lone=lambda n: 0 if n else 73.5, odd=lambda n: n % 2 if n > 1 else 60
    )
    lone, odd = describe_file(files_of({"a": rows})[0], Reading()).columns[-2:]
    assert lone.numbers is None and dict(odd.numbers) == {"count": 100, "mean": 0.5, "spread": 0.5}


def test_a_description_holds_no_figure_of_the_rows_and_the_site_sees_all_of_it(capsys):
    rows = beside(
        patients(137),
        patient_id=lambda n: f"P{n // 3:04}",
        bmi=lambda n: -9 if n < 18 else 20 + n % 19,
        unit=lambda n: f"unit {chr(65 + n % 11)}",
    )
    told = json.loads(described({"a": rows}, missing=["n.d."])[0].read_text())
    shown = " ".join(" ".join(capsys.readouterr()).split())
    numbers = [leaf for leaf in leaves(told) if type(leaf) in (int, float)]
    assert numbers == [2, 100, 5, 50]  # the format, the rows, min_count and the patients
    assert {"about 100 rows", "about 50", "a.csv", "n.d.", "bmi has -9"} <= set(
        re.findall(r"about 100 rows|about 50|a\.csv|n\.d\.|bmi has -9", shown)
    )
    for column in told["columns"]:
        assert all(word in shown for word in (column["name"], *column.get("categories", ())))


def test_a_description_of_the_first_format_is_still_drafted_from():
    [file] = described({"a": patients()})
    told = json.loads(file.read_text()) | {"format": 1, "rows": 137}
    told["columns"][0] |= {"signed": True, "numbers": {"count": 137, "mean": 55, "spread": 20}}
    file.write_text(json.dumps(told))
    assert drafted([file])["privacy"]["rows"] == {"a": 100}


PEOPLE = [
    [f"Family{n}", f"Given{n}", "FM"[n % 2], str(40 + n * 7 % 30), "NA" if n == 3 else str(n % 3)]
    for n in range(30)
]


@pytest.mark.parametrize(
    "header",
    [["", "", "sex", "age", "2024"], ["who", "1", "2", "2023", "2024"], ["a", "b", "F", "c", "d"]],
)
def test_a_row_with_more_words_than_the_header_is_no_header(header):
    told = json.loads(described({"a": [header, *PEOPLE]})[0].read_text())
    assert [column["name"] for column in told["columns"]] == list(filter(None, header))
    assert told["rows"] == len(PEOPLE)


@pytest.mark.parametrize("last", [[], [["Smith", "Ann", "F", "pending", "1"]]])
def test_a_file_without_a_header_is_refused(last):
    with pytest.raises(DataError, match="seems to have no header"):
        described({"a": PEOPLE + last})


def test_describe_names_stray_words_and_columns_of_one_name(capsys):
    rows = beside(patients(), lab=lambda n: n / 8 if n != 7 else "pending", a=str, b=str)
    rows[0][-2:] = ["note", "note"]
    described({"a": rows})
    shown = capsys.readouterr().out
    assert "line 9, column 'lab': 'pending' is no" in shown and "2 columns are named" in shown


def test_one_sites_decimal_mark_may_not_change_anothers_numbers():
    a = described({"a": beside(patients(), lab=lambda n: f'"1,{100 + n}"')}, decimal=",")
    b = described({"b": beside(patients(), lab=lambda n: f"1.{100 + n}")})
    with pytest.raises(UserError, match="would change the numbers of b"):
        drafted(a + b)


@pytest.mark.parametrize(
    ("name", "event"), [("CNSR", 0), ("survived", 0), ("is_alive", 0), ("survival_status", 1)]
)
def test_the_draft_says_which_value_is_the_event(name, event, caplog):
    caplog.set_level("INFO")
    files = files_of({"a": beside(patients(), **{name: lambda n: n % 2})})
    data = drafted(files, [], survival=[f"days:{name}"])["data"]
    assert data.get("categories", {}).get(name, ["0", "1"])[1] == str(event)
    assert f"In {name}, {event} is taken for an event" in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "reason", "groups"),
    [
        ("last_name", lambda n: f"Family{n % 15}", "people's names", False),
        ("Nachname", lambda n: "abcde"[n % 5], "people's names", False),
        ("PATID", lambda n: 500 + n % 40, "an identifier", True),
        ("nhs_number", lambda n: f"943 476 {5919 + n % 40}", "an identifier", True),
        ("c1", lambda n: 9434765919 + 7 * (n % 40), "an identifier", True),
        ("c2", lambda n: 1 + n // 4, "an identifier", True),
        ("c3", lambda n: f"K-{n % 90:04}", "an identifier", True),
        ("c4", lambda n: f"p{n % 15}@example.org", "contact details", False),
        ("c5", lambda n: f"+44 20 7946 00{n % 15:02}", "contact details", False),
        ("telephone", lambda n: 79460000 + n % 15, "contact details", False),
        ("c6", lambda n: f"{1 + n % 15}.03.2024", "dates", False),
        ("c8", lambda n: 20240301 + n % 25, "dates", False),
        ("c7", lambda n: f"{50 + n} kg", "numbers with units", False),
    ],
)
def test_what_names_people_is_left_out_with_its_reason(name, value, reason, groups, caplog):
    [file] = described({"a": beside(patients(200), **{name: value})})
    assert set(json.loads(file.read_text())["columns"][-1]).isdisjoint({"numbers", "categories"})
    assert drafted([file])["data"]["features"] == ["age", "dose", "ward"]
    text = Path("experiment.toml").read_text(encoding="utf-8")
    assert f"# Left out, as {reason}: {name}." in text
    assert (f'\ngroup = "{name}"' in text) == ("data.group" in caplog.text) == groups


def test_measurements_that_look_like_identifiers_or_words_stay():
    columns = {
        "lipid": lambda n: n % 50,
        "drug_name": lambda n: "abc"[n % 3],
        "saturation": lambda n: f"{80 + n / 10:.1f}%",
        "platelets": lambda n: f'"{150_000 + 500 * n:,}"',
        "income": lambda n: 1000 + (n * 37 % 200) ** 3,
        "band": lambda n: ["<40", ">40"][n % 2],
    }
    data = drafted(files_of({"a": beside(patients(200, exceptions=True), **columns)}))["data"]
    assert data["features"][3:] == list(columns)
    assert data["categorical"] == ["ward", "drug_name", "band"]


def test_the_draft_shows_where_sites_disagree(caplog):
    a = beside(
        patients(exceptions=True),
        glucose=lambda n: 70 + n % 59 + 0.5,
        sex=lambda n: "MF"[n % 2],
        creatinine=lambda n: n % 7,
        bmi=lambda n: 20 + n % 9,
    )
    b = beside(
        patients(seed=1, exceptions=True),
        glucose=lambda n: round((70 + n % 59) / 18, 1),
        sex=lambda n: 1 + n % 2,
        Creatinin=lambda n: n % 7,
        bmi=lambda n: -9 if n < 5 else 20 + n % 9,
    )
    files = files_of({"a": a, "b": b})
    drafted(files, out="private.toml")
    assert "glucose has mean" in caplog.text and "5.47" not in Path("private.toml").read_text()
    caplog.clear()
    assert drafted(files, private=False)["data"]["optional"] == ["creatinine", "Creatinin"]
    text = " ".join(Path("experiment.toml").read_text(encoding="utf-8").replace("#", "").split())
    for words in (
        "creatinine is missing at b. If Creatinin is the same column",
        "glucose has mean 99 at a and 5.47 at b",
        "sex has no value in common between two sites (a has F, M; b has 1, 2)",
        "bmi has -9 at b",
    ):
        assert words in text and words in caplog.text
    assert len(caplog.records) == 5


def test_a_label_may_be_given_its_kind():
    files = files_of({"a": beside(patients(), **{"a:b": lambda n: n % 2})})
    objectives = drafted(files, ["grade:regression", "a:b"])["objectives"]
    assert objectives["grade"] == "regression" and objectives["a:b"]["kind"] == "binary"
    for label, named in (("grade:survival", "multiclass"), ("ward:regression", "ward")):
        with pytest.raises(UserError, match=named):
            drafted(files, [label], out="other.toml")


def test_a_descriptions_text_cannot_add_a_key_to_the_draft():
    [file] = described({"a": patients()})
    content = json.loads(file.read_text())
    content["columns"].append({"name": 'x"\nstart_from = "y', "kind": "empty"})
    file.write_text(json.dumps(content))
    assert "start_from" not in drafted([file])["data"]


@pytest.mark.parametrize(
    ("content", "words"), [("[]", "no description"), ('{"format": 3}', "Upgrade")]
)
def test_another_file_is_neither_taken_for_a_description_nor_replaced_by_one(content, words):
    Path("a.json").write_text(content)
    with pytest.raises(UserError, match=words):
        drafted([Path("a.json")])
    with pytest.raises(UserError, match="Choose another --out"):
        described({"a": patients()})


def test_the_options_that_a_site_needed_go_into_the_draft():
    rows = beside(patients(), lab=lambda n: -9 if n % 4 else n)
    [file] = described({"a": rows}, missing=["-9"], encoding="cp1250")
    assert json.loads(file.read_text())["columns"][-1]["serial"]  # so -9 was no value
    data = drafted([file])["data"]
    assert (data["missing"], data["encoding"]) == (["-9"], "cp1250")


def test_init_takes_the_sheet_with_the_labels_or_else_the_numbers():
    book = openpyxl.Workbook()
    book.active.append(["variable", "meaning", "unit", "range", "source", "since", "until"])
    book.active.append(["sick", "at entry"])
    sheet = book.create_sheet("Rows")
    for row in patients(exceptions=True):
        sheet.append([float(cell) if cell[0].isdigit() else cell for cell in row])
    book.save("a.xlsx")
    describe(Path("a.xlsx"), Path("a.json"))
    for file in ("a.xlsx", "a.json"):
        assert drafted([Path(file)], out=f"{file}.toml")["data"]["features"] == patients()[0][:3]


def test_classes_with_four_cases_at_each_site_are_declared_by_the_draft():
    sites = {
        f"s{n}": beside(patients(40, n), rare=lambda at: "yes" if at < 4 else "no")
        for n in range(6)
    }
    files = described(sites)
    assert drafted(files, ["rare"], "private.toml")["data"]["categories"]["rare"] == ["no", "yes"]
    assert drafted(files, ["rare"], private=False)["data"]["categories"] == {"rare": ["no", "yes"]}


@pytest.mark.parametrize("source_of", [files_of, described])
def test_a_draft_is_private_and_declares_only_categories_and_sizes(source_of):
    sites = {"a": patients(310), "b": patients(180, 1), "c": [r[:-1] for r in patients(95, 2)]}
    draft = drafted(source_of(sites), epsilon=2.0)
    data, privacy = draft["data"], draft["privacy"]
    assert data["categories"] == {
        "ward": ["north", "süd"],
        "sick": ["no", "yes"],
        "grade": list("367"),
    }
    assert "ranges" not in data
    assert (draft["model"], draft["personal"]) == ({"name": "additive"}, {"kind": "refit"})
    assert privacy["rows"] == {"a": 300, "b": 200, "c": 100}
    assert privacy["secure_sum"] and privacy["epsilon"] == 2 and privacy["colluders"] == 1
    assert draft["objectives"]["days"] == {"kind": "regression", "clients": ["a", "b"]}
    assert Experiment("experiment.toml").noisy and "alone" in draft["baselines"]
    two = drafted(source_of({name: sites[name] for name in "ab"}), out="two.toml")
    assert set(two["privacy"]) == {"epsilon", "delta", "rows"}


def test_the_sample_drafts_without_a_doubt_and_is_never_overwritten(caplog):
    init("sample")
    files = [Path(f"{name}.csv") for name in ("north", "south", "west")]
    assert len(drafted(files, ["diagnosis", "worst_area"])["data"]["features"]) == 10
    assert [record.getMessage() for record in caplog.records if record.levelname == "WARNING"] == [
        "Column worst_area is missing at west."
    ]
    assert "CC BY 4.0" in Path("sample-credit.txt").read_text()
    with pytest.raises(UserError, match="never overwritten"):
        init("sample")


def test_describing_and_drafting_import_neither_torch_nor_flower():
    script = (
        "import sys, fedpareto.data.drafting.private_draft;"
        "print({'torch', 'flwr', 'bs4', 'xlrd'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_site_may_lack_an_optional_feature(capsys):
    lacking = [[row[0], *row[3:]] for row in patients(seed=1)]
    blank = [patients()[0], *([row[0], "", "", *row[3:]] for row in patients(seed=1)[1:])]
    with pytest.raises(UserError, match=r"data.optional"):
        train(clinic({"a": patients(), "b": lacking}))
    experiment = clinic({"a": patients(), "b": lacking}, {"optional": ["dose", "WARD"]})
    check(Path(as_file(experiment)))
    assert "missing dose 0 no column" in " ".join(capsys.readouterr().out.split())
    assert flat(train(experiment).model).equal(
        flat(train(clinic({"a": patients(), "b": blank})).model)
    )
    with pytest.raises(UserError, match=r"data.optional names 'bmi'"):
        clinic({"a": patients()}, {"optional": ["bmi"]})


def test_predict_and_evaluate_read_a_file_as_training_did(caplog):
    data = {
        "missing": [-9],
        "encoding": "cp850",
        "optional": ["dose"],
        "sheet": "New",
        "min_count": 1,
    }
    run = train(clinic({"a": patients()}, data), "run")
    clean = [["age", "dose", "ward", "days"], ["", "", "süd", "150"], ["60", "", "süd", "170"]]
    expected = run.predict(write_rows("clean.csv", clean))["predicted_days"]
    Path("new.csv").write_bytes("age,ward,days\n-9,süd,150\n60,süd,170\n".encode("cp850"))
    book = openpyxl.Workbook()
    for name, age in (("Old", 20), ("New", 60)):
        sheet = book.create_sheet(name)
        for row in (["age", "ward", "days"], [-9, "süd", 150], [age, "süd", 170]):
            sheet.append(row)
    book.save("new.xlsx")
    for file in ("new.csv", "new.xlsx"):
        assert run.predict(file)["predicted_days"] == pytest.approx(expected)
        evaluate_file(run, Path(file), Path("scored"), client=None, by=[], force=True)
        error = json.loads(Path("scored/scores.json").read_text())["days"]["mae"]["value"]
        assert error == pytest.approx(abs(expected - [150, 170]).mean(), rel=1e-4)
    assert "lacks dose" in caplog.text


def test_predict_writes_plain_numbers_leaves_totals_out_and_warns_of_a_far_value(caplog):
    train(clinic({"a": patients()}), "run")
    rows = [["age", "dose", "ward"], ["99.999", "1,50", "süd"], *[["50", "2", "süd"]] * 9]
    new = write_rows("new.csv", [*rows, ["100.449", "19,5", ""]], ";")
    predict_file(Path("run"), Path(new), Path("out.csv"), None, use_global=False)
    written = list(csv.reader(Path("out.csv").read_text(encoding="utf-8").splitlines()))
    assert len(written) == 11 and written[1][:2] == ["99999", "1.50"]
    assert "line 2, column 'age': the value is far" in caplog.text and "line 12 sums" in caplog.text


def test_check_warns_of_other_units_and_of_codes_and_counts_limits(capsys, caplog):
    a = beside(patients(), glucose=lambda n: 70 + n, lab=lambda n: "<0.01" if n < 3 else n / 8)
    b = beside(patients(), glucose=lambda n: (70 + n) / 20, lab=lambda n: -9 if n < 2 else n / 8)
    check(
        Path(as_file(clinic({"a": a, "b": b}, {"features": ["glucose", "lab"], "categorical": []})))
    )
    shown = "".join(capsys.readouterr()) + caplog.text
    for words in (
        "Feature glucose has mean",
        "3 of the values are written",
        "b: column lab has -9",
    ):
        assert words in shown


def test_a_file_that_split_by_shares_out_is_read_once(monkeypatch):
    opened, original = [], source.open_table
    monkeypatch.setattr(source, "open_table", lambda *given: opened.append(1) or original(*given))
    file = write_rows("all.csv", beside(patients(), site=lambda n: "ab"[n % 2]))
    train(experiment := clinic({}, {"path": file, "split_by": "site"}))
    assert len(opened) == 1
    check(Path(as_file(experiment)))
    assert len(opened) == 2


def test_a_private_draft_names_no_rare_class_even_with_the_files_at_hand():
    files = files_of({"a": beside(patients(), dx=lambda n: "none found" if n else "rabies")})
    with pytest.raises(UserError, match="too rare"):
        drafted(files, ["dx"])
