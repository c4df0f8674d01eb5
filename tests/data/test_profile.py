"""`describe` and the opening of a run withhold by one rule."""

from pathlib import Path

import pytest

from fedpareto import Experiment
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.schema import Feature, Schema
from fedpareto.data.drafting.description import describe_file
from fedpareto.data.tables.reading import Reading
from fedpareto.data.tables.site import SiteTable, open_table
from fedpareto.objectives.kinds import classifier_spec
from tests.problems import write_rows

ROWS = 120


def table(**columns):
    columns["sick"] = lambda n: n % 2
    rows = [[str(cell(n)) for cell in columns.values()] for n in range(ROWS)]
    return Path(write_rows("a.csv", [list(columns), *rows]))


def site(file, features, **data):
    data = {"source": "table", "features": features, "test_fraction": 0.0, **data}
    job = ClientJob.of(Experiment(data=data, objectives={"sick": "binary"}))
    return SiteTable(job, "a", open_table(file, job))


def described(file):
    return {column.name: column for column in describe_file(file, Reading()).columns}


@pytest.mark.parametrize("identifier", ["patient_id", "last_name"])
def test_both_count_people_by_an_identifier_that_the_experiment_does_not_name(identifier):
    """The first patient's six visits are all that is rare here."""
    file = table(
        **{identifier: lambda n: f"{chr(97 + n // 6)}x"},
        town=lambda n: "Tiny" if n < 6 else "Big",
        dose=lambda n: 73.5 if n < 6 else 0,
    )
    told = site(file, ["town", "dose"], categorical=["town"]).summaries()
    assert told["town"].categories == described(file)["town"].categories == ["Big"]
    assert told["dose"].moments is None and described(file)["dose"].numbers is None


def test_a_histogram_counts_people_by_such_an_identifier():
    file = table(patient_id=lambda n: n // 6, dose=lambda n: 9 if n < 6 else n % 3 - 1)
    own = site(file, ["dose"])
    spec = classifier_spec("sick", ["0", "1"])
    schema = Schema(input_shape=(1,), objectives=[spec], features=[Feature(name="dose")])
    counts = own.counts(schema).histograms["dose"]
    assert sorted(filter(None, counts)) == [38, 38, 44]  # the six nines join the ones


@pytest.mark.parametrize(
    ("name", "cell"),
    [("mrn", lambda n: 5000 + 7 * n), ("seen", lambda n: 20240301 + n % 25)],
)
def test_neither_tells_the_mean_of_numbers_that_name_people_or_days(name, cell):
    file = table(**{name: cell}, age=lambda n: 40 + n % 3 * 10)
    told = site(file, [name, "age"]).summaries()
    assert told[name].moments is None and described(file)[name].numbers is None
    assert told["age"].moments.mean == described(file)["age"].numbers.mean == 50


def test_a_site_is_told_when_an_identifier_names_too_few_people():
    own = site(table(patient_id=lambda n: n % 3, age=lambda n: 40 + n % 7), ["age"])
    [warning] = own.too_few_people()
    assert "patient_id" in warning and own.summaries()["age"].moments is None


def test_a_row_with_a_blank_identifier_counts_as_one_person():
    """Only two patients have a number, and each of them has three rows."""
    file = table(mrn=lambda n: 70001 + n // 3 if n < 6 else "", dose=lambda n: n % 7 + 0.5)
    mean = sum(n % 7 + 0.5 for n in range(ROWS)) / ROWS
    assert site(file, ["dose"]).summaries()["dose"].moments.mean == pytest.approx(mean)
    assert described(file)["dose"].numbers is not None
