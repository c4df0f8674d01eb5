import pytest
import torch
from flwr.app import ArrayRecord
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpareto.strategies import FSMGDA
from fedpareto.training.sketch import Sketcher
from tests.memory_grid import MemoryGrid
from tests.problems import bowls, flat, train


@settings(max_examples=20)
@given(st.integers(0, 999))
def test_a_sketch_is_linear_and_keeps_inner_products(seed):
    updates = torch.randn(3, 20_000, generator=torch.Generator().manual_seed(seed)).double() + 0.5
    sketch = Sketcher.draw(seed, 1, 2048, torch.zeros(20_000, dtype=torch.bool))
    torch.testing.assert_close(sketch(updates).sum(0), sketch(updates.sum(0)[None])[0])
    gram = updates @ updates.T
    assert (sketch(updates) @ sketch(updates).T - gram).abs().max() < 0.15 * gram.max()


@pytest.mark.parametrize(
    "options", [{}, {"heads": "own"}, {"normalize": True}, {"average": "rows"}, {"rule": "wc-mgda"}]
)
def test_a_sketched_step_is_close_to_the_exact_one(options):
    data = {
        "clients": 3,
        "sizes": "lognormal",
        "assignment": {"client-0": ["left"], "client-1": ["left", "right"], "client-2": ["right"]},
    }

    def model(**strategy):
        return flat(train(rounds=1, data=data, strategy=options | strategy).model)

    start = flat(train(rounds=1, data=data, strategy={"lr": 1e-30}).model)
    exact, sketched = model() - start, model(sketch=4096) - start
    assert (sketched - exact).norm() < 0.05 * exact.norm()


def test_the_upload_is_one_update_and_a_sketch_for_each_objective():
    data = {"source": "digit-grid", "clients": 2}
    run = train(rounds=1, data=data, local={"steps": 1}, strategy={"sketch": 128})
    size = 257 * 64 + 65 * 40
    assert run.summary["upload_bytes"] == pytest.approx(2 * 4 * (size + 40 * 128), rel=0.02)


class LosingQ(MemoryGrid):
    def send_and_receive(self, messages, *, timeout=None):
        for reply in super().send_and_receive(messages):
            combination = reply.content["header"]["kind"] == "Combination"
            if not (combination and self.name_of(reply.metadata.src_node_id) == "q"):
                yield reply


def test_losing_a_client_between_the_exchanges_gives_the_survivors_step(tmp_path):
    clients = {"p": ("a", [[3, 0]]), "q": ("a", [[40, 9]]), "r": ("b", [[0, 4]])}
    experiment = bowls(
        clients, local={"steps": 2, "lr": 0.5}, strategy={"sketch": 4096, "normalize": False}
    )
    result = FSMGDA(experiment).start(LosingQ(experiment, tmp_path), ArrayRecord(), 1)
    assert result.arrays["x"].numpy() == pytest.approx([1.44, 1.08])
    assert result.train_metrics_clientapp[1]["clients"] == 2
