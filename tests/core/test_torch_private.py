"""Each private name of torch still does what we take it for, and no other module uses one."""

import ast
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fedpareto.core import torch_private as private
from tests.problems import ROOT

FOLDERS = (
    *("core", "objectives", "data", "training", "privacy"),
    *("federation", "strategies", "client", "server", "app"),
)
PLACES = (
    *(torch, torch.autograd, torch.utils, nn.modules.batchnorm, nn.modules.conv),
    *(nn.Module(), nn.Parameter(), nn.Parameter().sin().grad_fn),
)
TORCHS_NAMES = {name for place in PLACES for name in dir(place)} | {"_orig_mod", "_extra_state"}


def test_a_wrappers_names_lead_to_those_inside():
    model = nn.Sequential(nn.Linear(1, 1))
    compiled = torch.compile(model, backend="eager")
    assert compiled.get_submodule(private.COMPILED) is model
    for wrapped in (compiled, nn.DataParallel(model)):
        assert list(map(private.inner_name, wrapped.state_dict())) == ["0.weight", "0.bias"]


def test_extra_state_is_told_from_tensors():
    class Versioned(nn.Linear):
        def get_extra_state(self):
            return torch.tensor(2)

    state = nn.Sequential(Versioned(1, 1)).state_dict()
    assert [state[name] for name in state if private.is_extra_state(name)] == [2]


def test_copy_all_copies_each_source_into_its_target():
    targets = [torch.zeros(2), torch.zeros(1)]
    private.copy_all(targets, [torch.tensor([1.0, 2.0]), torch.tensor([3.0])])
    assert [target.tolist() for target in targets] == [[1, 2], [3]]


def test_a_write_counts_also_if_it_changes_nothing_and_a_read_does_not():
    tensor = torch.zeros(3)
    start = private.write_count(tensor)
    tensor.add_(0)
    tensor[:1].mul_(1)
    tensor.sum()
    assert private.write_count(tensor) == start + 2
    with torch.inference_mode():
        assert private.write_count(torch.zeros(1)) == 0


def test_the_families_of_layers():
    batch = [nn.BatchNorm1d(1), nn.LazyBatchNorm2d(), nn.SyncBatchNorm(1)]
    instance = [nn.InstanceNorm1d(1)]
    convolutions = [nn.Conv1d(1, 1, 1), nn.ConvTranspose3d(1, 1, 1)]
    layers = [*batch, *instance, *convolutions, nn.LayerNorm(1), nn.Linear(1, 1)]
    assert list(filter(private.is_batch_norm, layers)) == batch
    assert list(filter(private.keeps_statistics, layers)) == batch + instance
    assert list(filter(private.is_convolution, layers)) == convolutions


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_forward_hook_is_seen_until_it_is_removed(register):
    layer = nn.Identity()
    with getattr(layer, register)(print):
        assert private.has_forward_hooks(layer)
    assert not private.has_forward_hooks(layer)


def test_unsaved_buffers_are_those_that_the_state_dict_lacks():
    layer = nn.BatchNorm1d(1)
    layer.register_buffer("cache", torch.tensor(7), persistent=False)
    assert private.unsaved_buffers(layer) == {"cache": 7}
    assert private.unsaved_buffers(nn.Sequential(layer)) == {}


def test_a_tensors_hooks_are_listed_by_kind_and_in_order():
    weight = nn.Parameter(torch.zeros(1))
    assert private.gradient_hooks(weight) == private.accumulation_hooks(weight) == []
    weight.register_hook(torch.neg)
    weight.register_hook(torch.abs)
    weight.register_post_accumulate_grad_hook(print)
    assert private.gradient_hooks(weight) == [torch.neg, torch.abs]
    assert private.accumulation_hooks(weight) == [print]


def test_a_graph_holds_its_leaves_and_what_its_derivatives_need():
    weight = nn.Parameter(torch.tensor(2.0))
    loss = weight * torch.tensor(3.0) + torch.tensor(5.0)  # the sum's derivative needs no 5
    assert sorted(tensor.item() for tensor in private.graph_tensors(loss)) == [2, 3]


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_counts_only_after_the_mark(reentrant):
    start = private.graph_mark()
    hidden = checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=reentrant)
    middle = private.graph_mark()
    result = hidden.cos()
    assert private.is_checkpointed(result, since=start)
    assert not private.is_checkpointed(result, since=middle)


def test_the_functions_on_nests():
    nest = {"a": (torch.tensor(1), "b"), "c": [torch.tensor(2)]}
    assert private.tree_leaves(nest) == [1, "b", 2]
    assert private.tree_map(lambda leaf: leaf * 2, nest) == {"a": (2, "bb"), "c": [4]}
    assert private.tree_map_only(torch.Tensor, torch.neg, nest) == {"a": (-1, "b"), "c": [-2]}


def private_uses(source):
    """List the private names of torch that a file uses: as attributes, in strings or in imports."""
    nodes = list(ast.walk(ast.parse(source)))
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    has_layers = any(ast.unparse(base).startswith("nn.") for c in classes for base in c.bases)
    found = set()
    for node in nodes:
        if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            owner = ast.unparse(node.value)
            is_ours = owner in ("self", "super()") and not has_layers
            by_path = re.fullmatch(r"(torch|nn)(\.\w+)*", owner)
            if by_path or (node.attr in TORCHS_NAMES and not is_ours):
                found.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if node.value in TORCHS_NAMES or node.value.startswith("_raw_saved"):
                found.add(node.value)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            words = re.findall(r"\w+", ast.unparse(node))
            found.update(words if "torch" in words else [])
    return sorted(name for name in found if re.match(r"_[A-Za-z]", name))


def test_the_search_finds_each_way_to_use_a_private_name():
    source = """
from torch.utils._pytree import tree_map
nn.modules.linear._Unheard, model._modules, tensor._version, getattr(model, "_buffers")
self._parameters, recipe._replace, torch.__version__
"""
    assert private_uses(source) == ["_Unheard", "_buffers", "_modules", "_pytree", "_version"]
    assert private_uses("class Layer(nn.Module):\n def f(self): self._buffers") == ["_buffers"]


def test_no_other_module_touches_a_private_name_of_torch():
    files = [file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")]
    uses = {
        file.relative_to(ROOT).as_posix(): private_uses(file.read_text("utf-8")) for file in files
    }
    assert uses.pop("core/torch_private.py")

    assert {file: names for file, names in uses.items() if names} == {}
