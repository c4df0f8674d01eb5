"""Objectives with heads of their own, on a model of three numbers."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests.problems import train


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.a, self.b = (nn.Parameter(torch.zeros(1).double()) for _ in range(3))

    def forward(self, rows):
        return {"trunk": self.trunk, "a": self.a, "b": self.b}


def one_round(a, b, curvature=1, **strategy):
    """Each objective is a bowl, given by its centre on the trunk and on its head."""

    def bowl(head, centre):
        return lambda out, batch: (
            curvature * ((out["trunk"] - centre[0]) ** 2 + (out[head] - centre[1]) ** 2).sum() / 2
        )

    run = train(
        rounds=1,
        model=TwoHeads(),
        data={"p": TensorDataset(torch.zeros(1, 1).double())},
        objectives={"a": bowl("a", a), "b": bowl("b", b)},
        local={"steps": 1, "lr": 0.25},
        strategy={"heads": "own", "normalize": False, **strategy},
    )
    return run.history[0], torch.cat(list(run.model.parameters())).tolist()


@pytest.mark.parametrize("sketch", [0, 64])
def test_the_weights_go_by_the_trunk_and_heads_move_at_the_local_rate(sketch):
    line, end = one_round((1, 8), (2, 4), lr=0.5, sketch=sketch)
    assert line["weights"] == pytest.approx({"a": 1, "b": 0})
    assert end == pytest.approx([0.5 * 1, 0.25 * 8, 0.25 * 4])


@pytest.mark.parametrize("sketch", [0, 64])
def test_stationarity_counts_the_heads(sketch):
    # The trunk's updates cancel, and half of each head's is left.
    line, _ = one_round((1, 3), (-1, 3), sketch=sketch)
    assert line["stationarity"] == pytest.approx(1.5**2 + 1.5**2)
    assert "pareto_stationary" not in line


@pytest.mark.parametrize(
    ("weights", "measure"),
    [
        ([3, 1], 1.25**2 + 1.5**2 + 1**2),  # the mix ¾ (1, 2, 0) + ¼ (2, 0, 4)
        ([1, 0], 1**2 + 2**2),
        ([2, -0.5], 1**2 + 2**2),  # no mix, so the shortest update stands in
        ([0, 0], 1**2 + 2**2),
    ],
)
def test_a_sketched_round_measures_the_mix_that_it_took(weights, measure):
    line, _ = one_round((1, 2), (2, 4), sketch=64, rule=lambda gram, f, state: (weights, state))
    assert line["stationarity"] == pytest.approx(measure)


@pytest.mark.parametrize(("a", "trunk"), [((0, 0.5), 0.25 * 2), ((0, 0), 0)])
def test_an_objective_that_moves_only_its_head_does_not_hold_the_trunk_still(a, trunk):
    _, end = one_round(a, (2, 4))
    assert end == pytest.approx([trunk, 0.25 * a[1], 0.25 * 4])


@pytest.mark.parametrize(("curvature", "step"), [(1.79, 1), (1.81, 0.5)])
def test_the_line_search_predicts_the_fall_that_comes_from_the_heads(curvature, step):
    line, _ = one_round((0, 3), (0, 4), curvature, name="mgda")
    assert line["step_size"] == step
