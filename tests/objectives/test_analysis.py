"""The cohort table's small cells, and what one person can do to the sums that get noise."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpareto.objectives.analysis import cohort
from fedpareto.objectives.analysis.cohort import Variable
from fedpareto.objectives.analysis.cohort_table import HIDDEN, exact_table
from fedpareto.objectives.analysis.likelihoods import Sample
from fedpareto.objectives.analysis.noisy_sums import noisy_sums, sensitivities

LEAST = 5
ROWS = Variable("rows", levels=[])


def table_of(variable, values, groups, people=None):
    values, groups = np.array(values, float), np.array(groups, int)
    people = np.arange(len(values)) if people is None else np.array(people)
    variables = [ROWS, variable]
    sums = cohort.exact_sums(variables, [values * np.nan, values], groups, 4, people)
    return exact_table(variables, sums.sum(0), [dict(zip("pqrs", sums, strict=True))], LEAST)


def count_in(cell):
    return None if cell == HIDDEN else int(cell.split()[0])


def tables_with(row_sums, column_sums):
    """Yield every table of counts that has these sums."""
    if len(column_sums) == 1:
        yield [tuple(row_sums)]
        return
    for first in itertools.product(*(range(total + 1) for total in row_sums[:-1])):
        first = (*first, column_sums[0] - sum(first))
        if 0 <= first[-1] <= row_sums[-1]:
            rest = np.subtract(row_sums, first).tolist()
            yield from ([first, *others] for others in tables_with(rest, column_sums[1:]))


@settings(max_examples=150)
@given(st.lists(st.lists(st.integers(0, 9), min_size=3, max_size=3), min_size=2, max_size=4))
def test_no_count_is_small_and_no_small_one_follows_from_the_others(counts):
    """`counts` has each group's rows of a, of b and with a blank."""
    rows = [
        (g, v)
        for g, own in enumerate(counts)
        for v, n in zip((0, 1, np.nan), own, strict=True)
        for _ in range(n)
    ]
    if not rows:
        return
    groups, values = zip(*rows, strict=True)
    header, *body = table_of(Variable("x", ["a", "b"]), values, groups)
    assert body or len(rows) < LEAST
    shown = [[count_in(cell) for cell in row[2:]] for row in body]
    assert not any(0 < (count or 0) < LEAST for row in shown for count in row)
    if not body or None not in shown[-1]:
        return
    sizes, *levels = shown
    hidden = [at for at in range(1, len(sizes)) if levels[0][at] is None]
    left = [row[0] - sum(count or 0 for count in row[1:]) for row in levels]
    assert len(hidden) > 1 and not any(0 < count < LEAST for count in left)
    possible = np.array(
        list(itertools.islice(tables_with(left, [sizes[at] for at in hidden]), 3000))
    )
    is_fixed = (possible == possible[0]).all(0) & (len(possible) < 3000)
    assert not (is_fixed & (possible[0] > 0) & (possible[0] < LEAST)).any(), header


def test_one_patients_many_rows_are_a_small_cell():
    values, people = [0] * 20 + [1] * 8, [*range(20), *[99] * 8]
    assert table_of(Variable("x", ["a", "b"]), values, [0] * 28, people)[2:] == [
        ["x", "a or b", "28 (100.0%)"]
    ]


def test_no_mean_gives_a_few_values_away():
    score = table_of(Variable("x"), [0] * 30 + [1] * 9 + [2.5], [0] * 40)
    assert [row[1:] for row in score[2:]] == [["0 or other", "31 (77.5%)"], ["1", "9 (22.5%)"]]
    nearly_constant = table_of(Variable("x"), [0] * 30 + [1, 1.01], [0] * 32)
    assert [row[2] for row in nearly_constant[2:]] == [HIDDEN, HIDDEN]
    values = [*np.linspace(-1, 1, 52), *[np.nan] * 18]
    rare_in_one = table_of(Variable("x"), values, [0] * 30 + [1] * 20 + [2] * 20)
    assert rare_in_one[2][3:] == ["-0.43 (0.35)", HIDDEN, HIDDEN]


def test_a_site_without_the_column_hides_no_other_sites_blank():
    values = [np.nan, *np.linspace(-1, 1, 59), *[np.nan] * 10]
    blanks = table_of(Variable("x"), values, [0] * 20 + [1] * 40 + [2] * 10)[-1]
    assert blanks[1:] == ["blank", "11 (15.7%)", HIDDEN, HIDDEN, "10 (100.0%)"]


NUMBERS = st.floats(-1e30, 1e30) | st.floats(-3, 3)


@given(
    st.sampled_from(["odds ratio", "difference"]),
    st.lists(st.lists(NUMBERS, min_size=3, max_size=3), min_size=1, max_size=3),
    st.lists(st.floats(-1e12, 1e12) | st.floats(-2, 2), min_size=4, max_size=4),
)
def test_one_person_moves_a_noisy_sum_by_at_most_its_sensitivity(measure, visits, coefficients):
    rng = np.random.default_rng(0)
    rows = np.concatenate([rng.normal(size=(6, 3)), visits])
    people = np.array([0, 0, 1, 2, 3, 4, *[5] * len(visits)])
    y = rows[:, 2] if measure == "difference" else (rows[:, 2] > 0).astype(float)
    variables = [ROWS, Variable("x"), Variable("y", ["a", "b"])]

    def sums(count):
        sample = Sample(rows[:count, :2], y[:count], people[:count])
        values = [y[:count] * np.nan, rows[:count, 0], 1.0 * (y[:count] > 0)]
        groups = (rows[:count, 1] > 0).astype(int)
        table = cohort.sums_for_noise(variables, values, groups, 2, people[:count])
        return *noisy_sums(measure, sample, np.array(coefficients), site=1, sites=2), table

    bounds = (*sensitivities(measure, 2), cohort.noisy_sensitivity(variables))
    for without, with_, bound in zip(sums(6), sums(None), bounds, strict=True):
        assert np.linalg.norm(with_ - without) <= bound * (1 + 1e-9)


def test_the_scores_sensitivity_is_reached():
    sample = Sample(np.ones((1, 2)), np.ones(1), np.zeros(1, int))
    score, _ = noisy_sums("odds ratio", sample, np.array([-50.0, 0, 0]), site=0, sites=1)
    assert np.linalg.norm(score) == pytest.approx(sensitivities("odds ratio", 2)[0])
