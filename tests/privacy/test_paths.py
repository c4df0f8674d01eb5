"""Each way to a clipped sum agrees with a plain loop, and lets no unit sway another."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from fedpareto import Objective
from fedpareto.core.layout import Layout
from fedpareto.core.protocol.work import MARGIN
from fedpareto.data.rows import FromDataset
from fedpareto.privacy.dp import per_row
from fedpareto.privacy.dp.layers import LayerPerRow
from fedpareto.privacy.dp.paths import choose_path
from fedpareto.privacy.dp.row_gradients import Explicit, Lookups, OuterProducts
from fedpareto.privacy.dp.single_row import SingleRow
from fedpareto.privacy.dp.trial import PrivateTrial
from fedpareto.privacy.dp.units import Units
from fedpareto.training.engine.runtime import ModelRuntime
from tests.privacy.jobs import PATHS
from tests.privacy.models import MODELS, SLOWER_MODELS, TOKENS, mlp, tokens_of
from tests.problems import train
from tests.traits import TRAITS, Block

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")

ROWS = 6
WEIGHTS = {"a": 0.7, "b": -2.0}
EVERY_MODEL = MODELS | {name: make for name, (make, _) in SLOWER_MODELS.items()}


def squared_error(output, batch):
    return (output - batch[1]).square().mean()


def masked_mean(output, batch):
    """It is 0/0 on a row without this label."""
    return (output[:, 0].tanh() * batch[2]).sum() / batch[2].sum()


LOSSES = {"a": squared_error, "b": masked_mean}


def some_rows(seed=0):
    draws = torch.Generator().manual_seed(seed)
    x = 6 * torch.rand(ROWS, 6, generator=draws) - 3
    return x, torch.randn(ROWS, 3, generator=draws), torch.arange(ROWS) % 3 != 1


def built(make):
    torch.manual_seed(0)
    return make()


@pytest.fixture(scope="module")
def template():
    """The runtime of a private site with an own model and two own objectives."""
    runtimes = []
    run = PrivateTrial.run

    def spy(trial, *arguments):
        runtimes.append(trial._runtime)
        return run(trial, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PrivateTrial, "run", spy)
        train(
            rounds=1,
            model=mlp(),
            data={"p": TensorDataset(*some_rows())},
            objectives=LOSSES,
            local={"steps": 1},
            privacy={"epsilon": 3.0, "rate": 1.0, "rows": ROWS},
        )
    return runtimes[0]


def site_of(template, model, rows):
    """Return the runtime, the store and the initial state of a site with this model."""
    layout = Layout.of(model)
    task = template.task.model_copy(update={"layout": layout})
    objectives = {name: Objective(loss) for name, loss in LOSSES.items()}
    runtime = ModelRuntime(template.job, task, model, objectives)
    x = rows[0].to(layout.parameters.dtype)
    return runtime, FromDataset(TensorDataset(x, *rows[1:])), layout.flatten(model.state_dict())


def per_row_of(template, model, rows, path):
    runtime, store, initial = site_of(template, model, rows)
    found = PATHS[path].per_row(runtime, store, initial)
    found.load(initial.parameters, training=True)
    return found


def units_of(sizes):
    return Units(np.arange(sum(sizes)), np.array(sizes))


def plain_gradients(model, rows, factors):
    """Each row's gradient by autograd, without the objective that it has no label for."""
    model = copy.deepcopy(model)
    trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
    vectors = []
    for x, y, has_label in zip(*(tensor.split(1) for tensor in rows), strict=True):
        output = model(x.to(trained[0].dtype))
        names = ["a", "b"] if has_label else ["a"]
        loss = sum(WEIGHTS[name] * LOSSES[name](output, (x, y, has_label)) for name in names)
        parts = torch.autograd.grad(loss, trained, materialize_grads=True)
        vectors.append(torch.cat([f * g.flatten() for f, g in zip(factors, parts, strict=True)]))
    return torch.stack(vectors).double()


def assert_is_the_plain_sum(template, *, name, path, sizes, seed):
    model = built(EVERY_MODEL[name])
    rows = some_rows(seed)
    found = per_row_of(template, model, rows, path)
    factors = np.random.default_rng(seed).uniform(0.2, 3, len(found.segment.slots)).tolist()
    gradients = plain_gradients(model, rows, factors)
    means = torch.stack([unit.mean(0) for unit in gradients.split(sizes)])
    bound = float(means.norm(dim=1).mean())
    expected = (bound / means.norm(dim=1)).clamp(max=1) @ means
    total = found.clipped_sum(units_of(sizes), WEIGHTS, factors, bound)
    assert (total - expected).norm() <= 2e-5 * bound


SIZES = st.sampled_from([[1] * 6, [2, 1, 3], [1, 2, 1, 2], [6]])
SEEDS = st.integers(0, 99)


@pytest.mark.parametrize("name", MODELS)
def test_layer_by_layer_a_clipped_sum_is_that_of_a_plain_loop(template, name, monkeypatch):
    monkeypatch.delattr(per_row.PerRow, "_add_whole")  # it would hide a failure
    assert_is_the_plain_sum(template, name=name, path="layers", sizes=[1, 2, 1, 2], seed=0)


@settings(max_examples=15)
@given(st.sampled_from([*EVERY_MODEL]), st.sampled_from([*PATHS]), SIZES, SEEDS)
def test_any_clipped_sum_is_that_of_a_plain_loop(template, name, path, sizes, seed):
    assert_is_the_plain_sum(template, name=name, path=path, sizes=sizes, seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", EVERY_MODEL)
@settings(max_examples=4)
@given(sizes=SIZES, seed=SEEDS)
def test_every_clipped_sum_is_that_of_a_plain_loop(template, name, path, sizes, seed):
    assert_is_the_plain_sum(template, name=name, path=path, sizes=sizes, seed=seed)


@pytest.mark.parametrize("path", ["layers", "vmap"])
def test_pieces_and_a_unit_too_large_for_one_change_nothing(template, path, monkeypatch):
    monkeypatch.setattr(per_row, "STACK_NUMBERS", 2 * PATHS[path].row_numbers)
    assert_is_the_plain_sum(template, name="sequence", path=path, sizes=[1, 3, 2], seed=0)


def assert_bounded(template, *, name, path, value, whole_row, size):
    """The first unit ends in an odd row. The sum with it is the others' plus its own."""
    rows = some_rows()
    rows[0][size - 1, : 6 if whole_row else 1] = value
    found = per_row_of(template, built(EVERY_MODEL[name]), rows, path)
    factors = [2.0] * len(found.segment.slots)
    units = units_of([size] + [1] * (ROWS - size))
    is_first = np.arange(len(units.sizes)) == 0
    together, own, others = (
        found.clipped_sum(chosen, WEIGHTS, factors, 0.1)
        for chosen in (units, units.where(is_first), units.where(~is_first))
    )
    assert own.norm() <= 0.1 and others.norm() > 0.01
    assert (together - others).norm() <= 0.1 * (1 + 1e-5)
    assert (together - others - own).norm() <= 1e-5


ODD = [0.0, 1e-30, 5.0, -5.0, 1e18, 3e38, -math.inf, math.nan]


@pytest.mark.parametrize("path", PATHS)
@settings(max_examples=6)
@given(
    name=st.sampled_from([*MODELS]),
    value=st.sampled_from(ODD),
    whole_row=st.booleans(),
    size=st.integers(1, 2),
)
def test_any_unit_moves_the_sum_by_at_most_the_bound(template, path, name, value, whole_row, size):
    assert_bounded(template, name=name, path=path, value=value, whole_row=whole_row, size=size)


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", EVERY_MODEL)
def test_every_odd_unit_moves_the_sum_by_at_most_the_bound(template, name, path):
    for at, value in enumerate(ODD):
        size = 1 + at % 2
        assert_bounded(template, name=name, path=path, value=value, whole_row=at < 6, size=size)


@pytest.mark.parametrize("path", ["layers", "vmap"])
@pytest.mark.parametrize("name", ["derived table", "table of the row"])
def test_a_token_beyond_the_table_reaches_no_other_row(template, name, path):
    rows = some_rows()
    rows[0][0, 0] = 5.0
    assert tokens_of(rows[0])[0, 0] > TOKENS
    found = per_row_of(template, built(EVERY_MODEL[name]), rows, path)
    gradients = found.gradients(np.arange(2), {"a": 1.0})
    assert not gradients[0].any()
    torch.testing.assert_close(gradients[1:], found.gradients(np.array([1]), {"a": 1.0}))


@pytest.mark.parametrize("path", ["layers", "vmap"])
def test_a_fill_beyond_the_row_reaches_no_other_row(template, path):
    def forward(block, x):
        return torch.index_fill(block.layer(x), 1, x[0, :1].long(), 0)

    rows = some_rows()
    rows[0][:2, 0] = torch.tensor([4.0, 0.0])
    found = per_row_of(template, Block(forward, layer=nn.Linear(6, 3)), rows, path)
    gradients = found.gradients(np.arange(2), {"a": 1.0})
    assert not gradients[0].any()
    torch.testing.assert_close(gradients[1:], found.gradients(np.array([1]), {"a": 1.0}))


@pytest.mark.parametrize("path", ["layers", "vmap"])
@pytest.mark.parametrize("odd", [{}, {"scale": torch.tensor(3.0)}], ids=["key", "type"])
def test_an_item_of_another_form_does_not_change_the_others(template, path, odd):
    def forward(block, parts):
        scale = parts.get("scale", torch.ones(1))
        return block.layer(parts["values"]) * (scale if scale.is_floating_point() else -scale)

    x, y, _ = rows = some_rows()
    extras = [odd] + [{"scale": torch.tensor(2)}] * (ROWS - 1)
    items = [({"values": x[at], **extra}, y[at]) for at, extra in enumerate(extras)]
    runtime, _, initial = site_of(template, Block(forward, layer=nn.Linear(6, 3)), rows)
    found = PATHS[path].per_row(runtime, FromDataset(items), initial)
    with_it, without = (found.gradients(np.arange(first, ROWS), {"a": 1.0}) for first in (0, 1))
    assert with_it.any(1).all()
    torch.testing.assert_close(with_it[1:], without)


def test_a_table_of_the_row_has_its_padding_at_every_place_in_a_stack(template):
    def forward(block, x):
        table = block.layer(x).view(TOKENS, 3)
        return functional.embedding(tokens_of(x), table, padding_idx=3).sum(1)

    model = Block(forward, layer=nn.Linear(6, 3 * TOKENS))
    rows = some_rows()
    rows[0][:, 0] = 0.0
    found = per_row_of(template, model, rows, "layers")
    expected = plain_gradients(model, rows, [1, 1])
    torch.testing.assert_close(found.gradients(np.arange(ROWS), WEIGHTS), expected.float())


@pytest.mark.parametrize("label", [0, 2, -100])
@pytest.mark.parametrize(
    "options", [{}, {"ignore_index": 2}, {"label_smoothing": 0.1}, {"reduction": "sum"}]
)
def test_a_single_rows_cross_entropy_is_torchs_own(label, options):
    logits = torch.tensor([[0.3, -1.0, 2.0]], requires_grad=True)
    labels = torch.tensor([options.get("ignore_index", -100) if label < 0 else label])
    expected = functional.cross_entropy(logits, labels, **options)
    with SingleRow():
        found = functional.cross_entropy(logits, labels, **options)
    torch.testing.assert_close(found, expected, equal_nan=True)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (found, expected)))


def cancelling():
    """A wide layer's two uses nearly cancel, so its gradient is far shorter than either term."""

    def forward(block, x):
        steps = block.first(x)[:, None] * torch.tensor([[1.0], [1 + 2.0**-22]])
        outputs = block.wide(1e6 * steps)
        return (outputs[:, 0] - outputs[:, 1])[:, :3]

    first = nn.Linear(6, 32).requires_grad_(False)
    return Block(forward, first=first, wide=nn.Linear(32, 32, bias=False))


@pytest.mark.parametrize("path", PATHS)
def test_terms_that_cancel_are_never_clipped_too_little(template, path):
    found = per_row_of(template, built(cancelling), some_rows(), path)
    for row in range(ROWS):
        total = found.clipped_sum(Units(np.array([row]), np.array([1])), {"a": 1.0}, [1.0], 1e-3)
        assert 0 < total.norm() <= 1e-3


@settings(max_examples=30)
@given(SEEDS, st.integers(-60, 0), st.sampled_from([1e-170, 1.0, 1e100]), st.integers(1, 2))
def test_a_gram_norm_is_never_below_the_norm_of_what_is_summed(seed, bits, scale, size):
    draws = torch.Generator().manual_seed(seed)
    a, nudge, slope = torch.randn(3, size, 1, 40, dtype=torch.float64, generator=draws)
    inputs = scale * torch.cat([a, a + 2.0**bits * nudge], 1)
    output_gradients = torch.cat([slope, -slope], 1) / scale**0.5
    unit = OuterProducts(inputs, output_gradients).pooled(size)
    assert isinstance(unit, OuterProducts)
    total = torch.zeros(1600, dtype=torch.float64)
    unit.add_weighted(total, unit.squared_norms().rsqrt())
    assert total.norm() <= 1 / MARGIN


def test_a_row_that_fails_does_not_change_how_the_others_are_taken(template):
    """The others' gradients overflow float32, but their factors do not."""

    def forward(block, x):
        scale = block.scales(tokens_of(x[:, 0]))
        return block.layer(1e30 * x) * scale

    scales = nn.Embedding.from_pretrained(torch.full((TOKENS, 1), 1e20))
    model = Block(forward, layer=nn.Linear(6, 3, bias=False), scales=scales)
    nn.init.zeros_(model.layer.weight)
    rows = some_rows()
    rows[0][-1, 0] = 50.0
    found = per_row_of(template, model, rows, "layers")
    without, with_it = (
        found.clipped_sum(units_of([1] * count), {"a": 1.0}, [1.0], 1.0) for count in (5, 6)
    )
    assert without.norm() > 1
    torch.testing.assert_close(with_it, without)


@pytest.mark.parametrize("path", PATHS)
def test_code_that_would_mix_rows_sees_only_one(template, path):
    def forward(block, x):
        return block.layer(x + x.sum(0)) * len(x)

    model = Block(forward, layer=nn.Linear(6, 3))
    found = per_row_of(template, model, some_rows(), path)
    expected = plain_gradients(model, some_rows(), [1, 1])
    torch.testing.assert_close(found.gradients(np.arange(ROWS), WEIGHTS), expected.float())


@pytest.mark.parametrize("path", PATHS)
def test_a_hook_on_saved_tensors_sees_only_one_row(template, path):
    sizes = set()

    def pack(tensor):
        sizes.add(tensor.numel())
        return tensor

    def forward(block, x):
        output = block.layer(x)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            return output.tanh()

    found = per_row_of(template, Block(forward, layer=nn.Linear(6, 3)), some_rows(), path)
    assert found.clipped_sum(units_of([1] * ROWS), WEIGHTS, [1.0] * 2, 1.0).any()
    assert sizes == {3}


@pytest.mark.parametrize("path", PATHS)
def test_each_row_has_its_own_dropout_and_is_clipped_with_it(template, path):
    model = nn.Sequential(nn.Linear(6, 64), nn.Dropout(), nn.Linear(64, 3))
    x, y, has_label = some_rows()
    rows = (x[:1].expand_as(x), y[:1].expand_as(y), has_label)
    found = per_row_of(template, model, rows, path)
    torch.manual_seed(0)
    kept = found.gradients(np.arange(ROWS), {"a": 1.0})[:, 6 * 64 : 7 * 64] != 0
    assert len(kept.unique(dim=0)) == ROWS
    total = found.clipped_sum(units_of([1]), {"a": 1.0}, [1.0] * 4, 1e-3)
    assert float(total.norm()) == pytest.approx(1e-3 * MARGIN, rel=1e-9)


def path_of(template, model):
    runtime, store, initial = site_of(template, model, some_rows())
    made_up = per_row.Batch(store.take(torch.arange(4)), {})
    path = choose_path(runtime, store, initial, made_up=made_up, weights=WEIGHTS)
    if path.row_numbers is None:
        return "loop"
    return "layers" if path.kind is LayerPerRow else "vmap"


@pytest.mark.parametrize("name", SLOWER_MODELS)
def test_the_trial_falls_back_to_a_path_that_fits(template, name):
    make, expected = SLOWER_MODELS[name]
    assert path_of(template, built(make)) == expected


def test_a_hook_that_acts_only_on_some_gradients_is_not_passed_by(template):
    def idle_so_far(layer, inputs, outputs):
        return None

    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 3))
    assert path_of(template, model) == "layers"
    model[1].register_full_backward_hook(idle_so_far)
    assert path_of(template, model) == "loop"


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_rows_are_not_stacked_if_they_would_share_a_random_draw(template, draw):
    def forward(block, x):
        return block.layer(x) * (draw() if block.training else 1)

    assert path_of(template, Block(forward, layer=nn.Linear(6, 3))) == "loop"


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_trial_takes_common_models_layer_by_layer(template, name):
    assert path_of(template, built(MODELS[name])) == "layers"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_an_embedding_in_torchscript_is_not_taken_layer_by_layer(template):
    table = torch.jit.script(nn.Embedding(TOKENS, 3))
    model = Block(lambda block, x: block.table(tokens_of(x)).sum(1), table=table)
    assert path_of(template, model) != "layers"


@pytest.mark.parametrize(
    ("name", "weight", "form"),
    [
        ("mlp", "0.weight", OuterProducts),
        ("used twice", "1.weight", OuterProducts),
        ("sequence", "wide.weight", OuterProducts),
        ("conv1d", "layer.weight", OuterProducts),
        ("embedding", "table.weight", Lookups),
        ("used outside", "layer.weight", Explicit),
    ],
)
def test_a_common_layers_gradients_are_never_formed(template, name, weight, form):
    found = per_row_of(template, built(MODELS[name]), some_rows(), "layers")
    gradients = found._stacked_gradients(found.batch(np.arange(ROWS)), {"a": 1.0})
    at = [slot.name for slot in found.segment.slots].index(weight)
    assert type(gradients[at].pooled(1)) is form


@pytest.mark.slow
@pytest.mark.parametrize(
    "trait",
    [
        "tied",
        "tied by data",
        "unused",
        "frozen",
        "no_grad",
        "resting batch norm",
        "weight norm",
        "old weight norm",
        "orthogonal",
        "pruned",
        "forward hook",
        "sparse gradient",
        "infinite mask",
        "scalar",
        "empty",
        "transposed",
    ],
)
def test_layers_with_unusual_traits_get_the_loops_clipped_sum(template, trait):
    model = built(lambda: nn.Sequential(nn.Linear(6, 4), TRAITS[trait](), nn.Linear(4, 3)))
    assert path_of(template, model) == "layers"
    totals = []
    for path in ("layers", "loop"):
        found = per_row_of(template, model, some_rows(), path)
        factors = [1.0] * len(found.segment.slots)
        totals.append(found.clipped_sum(units_of([1, 2, 3]), WEIGHTS, factors, 0.5))
    torch.testing.assert_close(*totals, rtol=0, atol=1e-5)
