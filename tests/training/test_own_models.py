"""What of a user's model travels, what is stored, and what is warned of."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import MethodType, SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import fedpareto
from fedpareto.core.errors import UserError
from fedpareto.training.models.constants import constant_buffers
from fedpareto.training.models.copying import copy_of
from tests.problems import flat
from tests.training.test_own_data import X, Y, entropy, layer, run
from tests.traits import Block

ROWS = TensorDataset(X, Y)


@pytest.mark.slow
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
        if len(x) > 10:
            block.table.add_(1)
        return block.layer(x)

    def mended(block, x):
        block.table.add_(0)
        return forward(block, x)

    with pytest.raises(UserError, match=r"buffer table was taken for a constant.*self\.table\."):
        run(Block(forward, layer=layer(), table=torch.zeros(5000)), ROWS)
    trained = run(Block(mended, layer=layer(), table=torch.zeros(5000)), ROWS).model
    assert trained.table.unique().tolist() == [2]


def test_a_model_that_takes_no_made_up_rows_has_its_finite_buffers_averaged():
    def forward(block, x):
        block.table.add_(block.training)
        return block.layer((x["scan"] + block.mask).softmax(1))

    mask = torch.tensor([0, 0, 0, -torch.inf])
    model = Block(forward, layer=layer(), table=torch.zeros(5000), mask=mask)
    trained = run(model, [({"scan": x}, y) for x, y in ROWS]).model
    assert trained.table.unique().tolist() == [2] and trained.mask.equal(mask)


def test_without_a_trial_only_what_cannot_be_averaged_is_constant():
    model = Block(lambda block, x: x, table=torch.zeros(5000), mask=torch.tensor(torch.inf))
    assert constant_buffers(model, (4,)) == {"table", "mask"}
    assert constant_buffers(model, (4,), trial=False) == {"mask"}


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


def holding(make_function, **parts):
    """A layer behind a function that `make_function` builds around the model itself."""
    model = Block(lambda block, x: block.step(x), layer=layer(), **parts)
    model.step = make_function(model)
    return model


def by_method(model):
    inner = model.layer.forward
    return MethodType(lambda self, x: inner(x), model)


def by_helper(model):
    helper = SimpleNamespace(deep=[{"down": lambda: model}])
    return lambda x: helper.deep[0]["down"]().layer(x)


def with_constants(model):
    ones, order = model.ones, model.order
    return lambda x: model.layer(x * ones)[:, order]


@pytest.mark.parametrize(
    "make_function",
    [
        lambda model: lambda x, inner=model.layer: inner(x),
        lambda model: partial(lambda x, scale: scale * model.layer(x), scale=1),
        by_method,
        by_helper,
        with_constants,
    ],
)
@pytest.mark.parametrize("lock", [None, threading.Lock()], ids=["plain", "with a lock"])
def test_a_function_that_refers_to_the_model_acts_on_each_copy(make_function, lock):
    model = holding(make_function, ones=torch.ones(4), order=[0, 1], lock=lock)
    twin = copy_of(copy_of(model))
    with torch.no_grad():
        twin.layer.weight.zero_()
        twin.layer.bias.fill_(3)
    twin(X).sum().backward()
    assert twin(X).unique().tolist() == [3] and twin.layer.bias.grad.tolist() == [len(X)] * 2
    assert model(X).equal(layer()(X)) and model.layer.bias.grad is None


def test_hooks_that_refer_to_the_model_act_on_the_copy():
    model = Block(lambda block, x: block.layer(x), layer=layer(), factor=1)
    model.layer.bias.register_hook(lambda gradient: model.factor * gradient)
    model.layer.register_forward_hook(lambda _, x, output: setattr(model, "seen", len(output)))
    twin = copy_of(model)
    twin.factor = 5
    twin(X[:2]).sum().backward()
    assert twin.layer.bias.grad.tolist() == [10, 10]
    assert twin.seen == 2 and not hasattr(model, "seen")


def test_threads_take_turns_in_a_function_that_refers_to_the_model():
    model = holding(lambda model: lambda x: (time.sleep(0.001), model.layer(x))[1])

    def outputs_with_bias(bias):
        twin = copy_of(model).requires_grad_(False)
        twin.layer.bias.fill_(bias)
        return {twin(torch.zeros(4))[0].item() for _ in range(10)}

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(outputs_with_bias, range(3))) == [{0}, {1}, {2}]


@pytest.mark.parametrize(
    ("make_function", "cause"),
    [
        (lambda m: lambda x, w=m.layer.weight: x @ w.T, "Parameter"),
        (lambda m: lambda x, log=m.log: log.append(1) or m.layer(x), "list"),
        (lambda m: lambda x: checkpoint(lambda: m.layer(x), use_reentrant=False), "checkpointing"),
        (
            lambda m: lambda x: checkpoint(m.layer, x.requires_grad_(), use_reentrant=True),
            "checkpointing",
        ),
    ],
)
def test_a_function_that_cannot_act_on_a_copy_is_refused_with_the_mend(make_function, cause):
    model = holding(make_function, log=[])
    with pytest.raises(UserError, match=rf"<lambda>.*{cause}.*method"):
        run(model, ROWS)
    assert flat(model).equal(flat(layer())) and model.layer.weight.grad is None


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
