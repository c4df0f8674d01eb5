"""Three noisy histograms find a column's scale, or say that they cannot."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedpareto import Experiment
from fedpareto.data.histograms import POWERS, Counted
from fedpareto.data.tables.table import Table
from fedpareto.data.tables.units import features_in_other_units, label_in_other_units
from fedpareto.federation.opening.private_schema import Histograms, schema_from, unknown_scales
from fedpareto.federation.opening.scales import first_sample

EXPERIMENT = Experiment(
    data={"source": "table", "features": ["x"], "clients": 3},
    objectives={"y": "regression"},
    model={"name": "additive"},
    privacy={"epsilon": 1.0, "rows": 1000},
)
COLUMNS = [Counted("x", is_label=False), Counted("y", is_label=True)]


def opened(values, deviation, seed=0):
    """Both columns have these values."""
    rng = np.random.default_rng(seed)
    others = values[~np.isnan(values) & (values != 0)]

    def histogram(phase, edges):
        cells = {}
        for column, own in zip(COLUMNS, edges or [POWERS] * 2, strict=True):
            bins = np.bincount(np.digitize(others, own), minlength=len(own) + 1)
            counts = np.array([np.isnan(values).sum(), (values == 0).sum(), *bins])
            cells[column] = counts + rng.normal(0, deviation, len(counts))
        return cells, deviation

    return schema_from(EXPERIMENT, Histograms.taken(EXPERIMENT, histogram))


@given(st.integers(-4, 9), st.sampled_from([-200, -3, 0, 1, 30, 200]), st.integers(0, 50))
def test_a_normal_column_is_found_at_any_scale(power, spreads_from_zero, seed):
    values = 10.0**power * np.random.default_rng(seed).normal(spreads_from_zero, 1, 2000)
    schema = opened(values, deviation=10, seed=seed)
    [feature], [label] = schema.features, schema.objectives
    for mean, spread in ((feature.offset, feature.scale), (label.mean, label.scale)):
        assert abs(mean - values.mean()) < 0.5 * values.std()
        assert 0.75 < spread / values.std() < 2
    assert label.rows == pytest.approx(2000, abs=100)


def test_zeros_and_missing_values_have_their_shares():
    values = np.random.default_rng(0).choice([0, np.nan, 50.5], 2000, p=[0.6, 0.25, 0.15])
    schema = opened(values, deviation=10)
    assert schema.features[0].shares == pytest.approx([0.25, 0.8], abs=0.03)
    assert schema.objectives[0].mean == pytest.approx(np.nanmean(values), rel=0.1)
    assert schema.objectives[0].rows == pytest.approx(1500, abs=100)


def in_other_units(schema, values):
    table = Table("new.csv", np.arange(len(values)), {"x": values, "y": values}, {})
    features = features_in_other_units(table, schema.features, EXPERIMENT.data)
    labels = label_in_other_units(table, "y", schema.objectives[0], EXPERIMENT.data)
    return [found.column for found in (*features, *labels)]


def shapes_of_columns():
    rng = np.random.default_rng(0)
    return {
        "grades": np.tile([1.0, 2.0, 3.0, 4.0, 5.0], 100),
        "signed": rng.normal(0, 1, 500),
        "signed, with zeros": np.r_[rng.normal(0, 1, 280), np.zeros(220)],
        "two groups": np.r_[rng.normal(2, 0.1, 200), rng.lognormal(6, 1, 300)],
    }


@pytest.mark.parametrize("shape", shapes_of_columns())
@pytest.mark.parametrize("deviation", [5, 10, 16, 20, 40])
def test_the_rows_of_training_do_not_seem_to_have_another_unit(shape, deviation):
    values = shapes_of_columns()[shape]
    for seed in range(20):
        assert not in_other_units(opened(values, deviation, seed), values)


def test_a_column_keeps_its_scale_if_noise_gives_it_more_zeros_than_rows():
    counts = np.zeros(len(POWERS) + 1)
    fullest = np.digitize(100, POWERS)
    counts[fullest - 1 : fullest + 2] = 30
    sample = first_sample(counts, deviation=10, rows=-5)
    assert 32 <= sample.min() < 64 and 128 < sample.max() <= 256


def test_a_rough_scale_still_shows_a_gross_change_of_unit():
    values = np.random.default_rng(0).normal(100, 10, 500)
    rough = opened(values, deviation=40)
    assert in_other_units(rough, values / 18) == ["x", "y"]
    assert in_other_units(opened(values, deviation=5), values * 2.2) == ["x", "y"]


def test_noise_is_never_taken_for_a_scale():
    for seed in range(50):
        schema = opened(np.linspace(10, 20, 30), deviation=30, seed=seed)
        assert schema.objectives[0].unscaled and not schema.features[0].quantiles
    assert "no shared model for y" in next(unknown_scales(schema))
