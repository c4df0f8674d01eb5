"""Three noisy histograms find a column's scale, or say that they cannot."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedpareto import Experiment
from fedpareto.data.histograms import POWERS, Counted
from fedpareto.federation.opening.private_schema import Histograms, schema_from, unknown_scales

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


def test_noise_is_never_taken_for_a_scale():
    for seed in range(50):
        schema = opened(np.linspace(10, 20, 30), deviation=30, seed=seed)
        assert schema.objectives[0].unscaled and not schema.features[0].quantiles
    assert "no shared model for y" in next(unknown_scales(schema))
