"""What of a user's model travels, what is stored, and what is warned of."""

import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import fedpareto
from fedpareto.core.errors import UserError
from tests.problems import flat
from tests.training.test_own_data import X, Y, entropy, layer, run
from tests.traits import Block

ROWS = TensorDataset(X, Y)


def test_a_language_model_is_scored_in_batches_as_small_as_trainings():
    def forward(block, tokens):
        sizes.append(len(tokens))
        return block.head(block.words(tokens))

    def loss(output, batch):
        return functional.cross_entropy(output.flatten(0, 1), batch[0].flatten())

    sizes, model = [], Block(forward, words=nn.Embedding(50257, 4), head=nn.Linear(4, 50257))
    sides = tuple(TensorDataset(torch.randint(50257, (3, 128))) for _ in range(3))
    result = run(model, sides, loss, local={"steps": 1, "batch_size": 2})
    assert max(sizes) == 2 and sizes[-6:] == [2, 1] * 3
    result.predict(sides[2])
    assert max(sizes) == 2


def test_a_frozen_backbone_keeps_its_statistics_also_in_a_model_that_was_loaded_in_eval():
    backbone = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).requires_grad_(False).eval()
    model = nn.Sequential(backbone, nn.BatchNorm1d(4), layer())
    for given in (model, copy.deepcopy(model).eval()):
        trained = run(given, ROWS, rounds=2, evaluate_every=1).model
        assert flat(trained[0]).equal(flat(backbone)) and trained[1].num_batches_tracked == 4


@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
def test_a_constant_buffer_is_not_uploaded_while_one_beside_it_is_averaged(dtype):
    def forward(block, x):
        block.calls += block.training
        return block.layer(x) + block.table[:2]

    table = torch.arange(2**20).to(dtype)
    result = run(Block(forward, layer=layer(), table=table, calls=torch.tensor(0)), ROWS)
    assert result.history[0]["upload_bytes"] < 1000
    assert result.model.table.dtype == dtype and result.model.table.equal(table)
    assert result.model.calls == 2


def test_a_buffer_that_was_wrongly_taken_for_a_constant_is_named():
    def forward(block, x):
        block.table.add_(float(len(x) > 10))
        return block.layer(x)

    with pytest.raises(UserError, match=r"buffer table was taken for a constant.*self\.table\."):
        run(Block(forward, layer=layer(), table=torch.zeros(5000)), ROWS)


def test_a_lazy_layer_gets_its_shape_or_the_mend_is_named():
    assert run(nn.LazyLinear(2), ROWS).model.weight.shape == (2, 4)
    nested = Block(lambda block, x: block.layer(x["scan"]), layer=nn.LazyLinear(2))
    with pytest.raises(UserError, match="Call the model once on a batch"):
        run(nested, [({"scan": x}, y) for x, y in ROWS])


def test_forms_that_are_dead_or_doubtful_are_warned_of():
    def counting(block, x):
        block.calls += 1
        return block.layer(x)

    model = Block(counting, layer=layer(), calls=0)
    model.layer.bias.register_hook(lambda gradient: gradient.clamp(-1, 1))
    result = run(model, ROWS, lambda o, b: entropy(o, b) + model.layer.weight.square().sum())
    told = " ".join(result.summary["warnings"])
    assert "penalty" in told and "local.clip" in told and "changes calls as it trains" in told
    assert model.layer.weight.grad is None


class Adapted(nn.Module):
    places = set()

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.backbone = nn.Sequential(nn.Linear(4, 9000), nn.BatchNorm1d(9000), nn.Linear(9000, 4))
        self.backbone.requires_grad_(False).eval()
        self.head = layer()

    def forward(self, x):
        self.places.add(self.backbone[0].weight.data_ptr())
        return self.head(self.backbone(x))


def adapted(frozen="local", model=None, rounds=2, **settings):
    return run(
        {"factory": model or Adapted(), "frozen": frozen},
        dict.fromkeys("pq", ROWS),
        objectives={"a": entropy, "b": lambda output, batch: output.square().mean()},
        rounds=rounds,
        personal={},
        local={"steps": 2, "stack": False},
        **settings,
    )


def test_a_local_backbone_is_one_copy_that_is_neither_sent_nor_stored():
    sent = adapted("sent")
    Adapted.places.clear()
    torch.set_num_threads(2)
    try:
        local = adapted(out="run")
    finally:
        torch.set_num_threads(1)
    assert len(Adapted.places) == 1
    torch.testing.assert_close(flat(local.model), flat(sent.model))
    torch.testing.assert_close(flat(local.personal_model("p")), flat(sent.personal_model("p")))
    assert set(load_file("run/model.safetensors")) == {"head.weight", "head.bias"}
    assert sum(file.stat().st_size for file in Path("run").rglob("*.safetensors")) < 9000


def test_a_local_backbone_resumes_and_loads_and_another_one_is_refused():
    adapted(out="run", rounds=1)
    other = {"model": Adapted(seed=1)}
    for use in (
        lambda: fedpareto.load("run", **other).model,
        lambda: adapted(start_from="run", **other),
        lambda: adapted(out="run", resume=True, **other),
    ):
        with pytest.raises(UserError, match=r"other frozen weights.*hash differs"):
            use()
    adapted(out="run", resume=True)
    assert flat(fedpareto.load("run", model=Adapted()).model).equal(flat(adapted().model))


class Merging(nn.Linear):
    """LoRA that adds itself to the frozen weight in `eval()`, as the paper's own layers do."""

    def __init__(self, *shape):
        super().__init__(*shape)
        self.weight.requires_grad_(False)
        self.change = nn.Parameter(torch.zeros_like(self.weight))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.change if mode else self.change
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + self.training * x @ self.change.T


@pytest.mark.parametrize("frozen", ["sent", "local"])
def test_adapters_that_merge_in_eval_are_scored_rightly_and_leave_the_original_alone(frozen):
    model, sets = layer(Merging), {"p": TensorDataset(X, Y), "q": TensorDataset(X, 1 - Y)}
    data = {name: (rows, rows) for name, rows in sets.items()}
    result = run({"factory": model, "frozen": frozen}, data, personal={}, rounds=2)
    losses = [entropy(result.personal_model(n)(X), rows[:]).item() for n, rows in sets.items()]
    reported = result.summary["personal"]["a"]["test"]["loss"]["pooled"]
    assert reported == pytest.approx(sum(losses) / 2, abs=1e-5)
    assert model.weight.equal(layer().weight)


def test_a_tensor_in_a_plain_attribute_is_warned_of():
    def centring(block, x):
        block.centre = (block.centre + x.mean(0)) / 2
        return block.layer(x - block.centre)

    model = Block(centring, layer=layer())
    model.centre = torch.zeros(4)
    assert "changes centre as it trains" in run(model, ROWS).summary["warnings"][0]


def test_a_layer_behind_a_list_of_functions_trains():
    model = Block(lambda block, x: block.steps[0](x), layer=layer())
    model.steps = [lambda x: model.layer(x)]
    assert flat(run(model, ROWS).model).equal(flat(run(layer(), ROWS).model))


def test_a_model_that_differentiates_in_forward_is_scored_and_predicts():
    def force(block, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(block.layer(x).square().sum(), x, create_graph=True)[0]

    result = run(Block(force, layer=layer()), (ROWS, ROWS))
    weight, bias = result.model.layer.parameters()
    expected = (2 * (X @ weight.T + bias) @ weight).detach()
    assert result.predict(X)["predicted"] == pytest.approx(expected.numpy(), abs=1e-5)
    reported = result.summary["global"]["a"]["test"]["loss"]["pooled"]
    assert reported == pytest.approx(entropy(expected, (X, Y)).item(), abs=1e-5)


def test_batchnorm_sees_a_full_batch_whole_where_it_fits():
    x = torch.randn(130, 4096, generator=torch.Generator().manual_seed(0))
    model = nn.Sequential(nn.BatchNorm1d(4096, momentum=1.0), nn.Linear(4096, 2))
    rows, settings = TensorDataset(x, (x[:, 0] > 0).long()), {"strategy": {"name": "fmgda"}}
    trained = run(model, rows, **settings).model
    torch.testing.assert_close(trained[0].running_var, x.var(0))
