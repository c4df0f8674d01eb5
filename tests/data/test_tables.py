"""From the sites' tables to one task."""

import numpy as np
import pytest
import torch

from fedpareto.backends.inspection import inspect
from fedpareto.core.errors import UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.data.sources import Access, open_source
from tests.problems import clinic, flat, patients, train, write_rows

ALL_TRAINING = {"test_fraction": 0.0}


def edited(rows, column, change):
    at = rows[0].index(column)
    return [rows[0], *([*r[:at], change(n, r[at]), *r[at + 1 :]] for n, r in enumerate(rows[1:]))]


def without(rows, column):
    at = rows[0].index(column)
    return [row[:at] + row[at + 1 :] for row in rows]


def source_of(experiment):
    return open_source(ClientJob.of(experiment), Access.granted_by(experiment))


@pytest.mark.parametrize("blank", ["", "?", "NA", " n/a "])
@pytest.mark.parametrize("label", ["sick", "grade", "days"])
@pytest.mark.parametrize("strategy", ["fmgda", "fedavg"])
def test_a_row_without_a_label_is_left_out_of_that_objective(blank, label, strategy):
    rows = patients()
    settings = {
        "data": {**ALL_TRAINING, "standardize": False},
        "objectives": {label: {"sick": "binary", "grade": "multiclass"}.get(label, "regression")},
        "local": {"lr": 1e-5, "steps": 2},
        "strategy": {"name": strategy},
    }
    gaps = train(
        clinic({"a": edited(rows, label, lambda n, own: own if n < 40 else blank)}, **settings)
    )
    fewer = train(clinic({"a": rows[:41]}, **settings))
    torch.testing.assert_close(flat(gaps.model), flat(fewer.model), rtol=0, atol=1e-6)


def test_the_matrix_a_follows_from_the_labels_that_each_site_has():
    few = edited(patients(), "days", lambda n, own: own if n < 4 else "")
    files = {"full": patients(), "lacks": without(patients(), "grade"), "few": few}
    clients = inspect(clinic(files, ALL_TRAINING)).clients
    assert clients["full"].labelled == {"sick": 60, "grade": 60, "days": 60}
    assert list(clients["lacks"].labelled) == ["sick", "days"]
    assert list(clients["few"].labelled) == ["sick", "grade"]


def test_an_objective_that_nobody_holds_is_an_error():
    with pytest.raises(UserError, match="Nobody holds the objective grade"):
        inspect(clinic({"a": without(patients(), "grade")}))
    with pytest.raises(UserError, match="Nobody holds the objective days"):
        inspect(clinic({"a": edited(patients(), "days", lambda n, own: "")}))


def test_scaling_is_that_of_all_sites_together_and_fills_gaps_alike():
    first = edited(patients(seed=1), "age", lambda n, own: own if n % 3 else "?")
    second = edited(patients(seed=2), "age", lambda n, own: "?")
    files = {"a": first, "b": second, "c": patients(seed=3)}
    files = {name: edited(rows, "dose", lambda n, own: "0.1") for name, rows in files.items()}
    experiment = clinic(files, ALL_TRAINING)
    task = inspect(experiment).task
    ages = [float(row[0]) for rows in files.values() for row in rows[1:] if row[0] != "?"]
    age, dose, ward = task.features
    assert (age.offset, age.scale) == pytest.approx((np.mean(ages), np.std(ages)))
    assert dose.scale == 1 and ward.categories == ["north", "süd"]
    assert source_of(experiment).load("b", task).train.store.x[:, :2].abs().max() < 1e-9


def test_a_number_that_no_site_may_summarise_does_not_reach_the_model():
    experiment = clinic({"a": edited(patients(), "dose", lambda n, own: "250000" * (n < 3))})
    store = source_of(experiment).load("a", inspect(experiment).task).train.store
    assert not store.x[:, 1].any()


def test_spellings_of_one_class_are_one_class():
    loud = edited(patients(), "sick", lambda n, own: own.capitalize())
    other = edited(
        edited(patients(), "sick", lambda n, own: f" {own}"), "grade", lambda n, own: own + ".0"
    )
    specs = inspect(clinic({"a": loud, "b": other})).task.specs
    assert specs["sick"].classes == ["No", "Yes"] and specs["grade"].classes == ["3", "6", "7"]


def test_sites_that_code_a_binary_label_differently_are_told():
    coded = edited(patients(), "sick", lambda n, own: str(int(own == "yes")))
    with pytest.raises(UserError, match="a has no, yes; b has 0, 1"):
        inspect(clinic({"a": patients(), "b": coded}))


@pytest.mark.parametrize("column", ["grade", "ward"])
def test_sites_with_no_value_in_common_are_warned(column):
    coded = edited(patients(), column, lambda n, own: f"code {own}")
    [warning] = train(clinic({"a": patients(), "b": coded})).summary["warnings"]
    assert f"{column} has no value in common" in warning and "b has code" in warning


def test_a_label_header_that_is_nearly_right_is_pointed_out():
    rows = patients()
    rows[0][rows[0].index("grade")] = "Grades"
    [warning] = train(clinic({"a": patients(), "b": rows})).summary["warnings"]
    assert warning == "b: it has no column 'grade'; if 'Grades' is that label, rename it."


def test_other_order_case_and_extra_columns_train_the_same_model():
    rows = patients()
    other = [["NOTE", *map(str.upper, rows[0][::-1])], *(["x", *row[::-1]] for row in rows[1:])]
    assert flat(train(clinic({"a": other})).model).equal(flat(train(clinic({"a": rows})).model))


def visits(count, each):
    rows = patients(count * each)
    return [[*rows[0], "patient"], *([*row, f"P{n // each}"] for n, row in enumerate(rows[1:]))]


def test_a_group_stays_on_one_side_of_the_split_at_every_site():
    source = source_of(clinic({"a": visits(50, 4), "b": visits(50, 2)}, {"group": "patient"}))
    a, b = source.site("a"), source.site("b")
    assert 5 < len(set(a.test // 4)) < 25 and not set(a.test // 4) & set(a.train // 4)
    assert set(a.test // 4) == set(b.test // 2)


@pytest.mark.parametrize(
    ("count", "each", "group"), [(60, 1, None), (30, 10, None), (8, 20, "patient")]
)
def test_an_identifier_marked_categorical_does_not_leave_its_site(count, each, group):
    data = {"features": ["age", "patient"], "categorical": ["patient"], "group": group}
    experiment = clinic({"a": visits(count, each)}, data)
    assert "P" not in source_of(experiment).describe("a").model_dump_json()
    assert "looks like an identifier" in str(train(experiment).summary["warnings"])


def test_rare_categories_and_small_test_sets_are_withheld():
    rows = edited(patients(), "ward", lambda n, own: "secret" if n < 4 else own)
    experiment = clinic({"a": rows}, {"test_fraction": 0.05, "split": "random"})
    assert "secret" not in source_of(experiment).describe("a").model_dump_json()
    assert list(train(experiment).summary["global"]["sick"]) == ["train"]


def test_one_file_split_by_a_column_equals_a_file_for_each_site():
    a, b = patients(seed=1), patients(seed=2)
    pooled = [[*a[0], "site"], *([*row, "a"] for row in a[1:]), *([*row, "b"] for row in b[1:])]
    random = {"split": "random"}  # a stable split goes by the site's name too
    one = clinic({}, {"path": write_rows("all.csv", pooled), "split_by": "site", **random})
    assert flat(train(one).model).equal(flat(train(clinic({"a": a, "b": b}, random)).model))
