"""Finding out how the user's model and losses may be run, before any real training."""

import gc
import random
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedpareto.core.errors import DataError, blamed_on, listing
from fedpareto.core.seeds import torch_seeded
from fedpareto.core.torch_private import (
    accumulation_hooks,
    gradient_hooks,
    has_backward_hooks,
    has_forward_hooks,
    tree_leaves,
    unsaved_buffers,
)

from .collating import with_collated_rows
from .draws import Draws, default_generator
from .lanes import Lane
from .runners import run_alone, run_stacked
from .runtime import ModelRuntime
from .stack import Stack
from .trial import Trial

MOST_STACKED_BYTES = {"cpu": 16 * 2**20, "cuda": 256 * 2**20}
"""A step that holds more than this gains nothing from a stack."""


@dataclass(frozen=True)
class Traits:
    """What a step on one objective does.

    `reach` lists the parameters in its autograd graph. A step that `draws` needs its seed, and
    outside a stack it must not run beside another. `paddable` means that rows which count for
    nothing may be added to its batch.
    """

    reach: list[int]
    draws: Draws
    stackable: bool
    paddable: bool
    warnings: list[str]


def probe_model(runtime: ModelRuntime, trial: Trial) -> Traits:
    """Repeat a trial's step, alone and in a stack, to see how such steps may be run."""
    [[lane]] = with_collated_rows(runtime, [trial.lane])
    module = runtime.replica.module
    [objective] = lane.recipe.objectives
    with torch_seeded(*lane.seed), blamed_on(f"A step on {objective}", DataError):
        torchs_generators = _torchs_random_state(runtime)
        other_generators = _other_random_states(runtime)
        before = _unshared_state(runtime)
        [vector], [buffers], _ = run_alone(runtime, lane)
        after = _unshared_state(runtime)
        moved = [name for name, value in before.items() if after.get(name, value) != value]
        has_drawn = torchs_generators != _torchs_random_state(runtime)
        takes_turns = (
            other_generators != _other_random_states(runtime)
            or not lane.rows.store.stackable
            or bool(moved)
            or runtime.stepping.is_own
            # A hook may hand its result on through a variable that threads would share.
            or any(map(has_forward_hooks, module.modules()))
            or _keeps_a_tensor(runtime, lane)
        )
        draws = Draws.ANYTHING if has_drawn or takes_turns else Draws.NOTHING
        stackable = False
        paddable = False
        if not takes_turns and _may_stack(runtime, lane):
            agrees = partial(_stack_agrees, runtime, vector=vector, buffers=buffers)
            pair = [replace(lane, client_seed=("another",)), lane]
            if has_drawn and agrees(pair, draws=Draws.DROPOUT):
                draws = Draws.DROPOUT
            stackable = draws == Draws.DROPOUT or agrees(pair, draws=draws)
            changes_buffers = not buffers.cpu().equal(lane.buffers)
            if not (objective in runtime.custom or has_drawn or changes_buffers):
                longer = replace(lane, batches=np.c_[lane.batches, lane.batches[:, :3]])
                paddable = agrees([longer, lane], draws=draws)
    return Traits(
        reach=trial.reach,
        draws=draws,
        stackable=stackable,
        paddable=paddable,
        warnings=_warnings(module, trial, moved),
    )


def _warnings(module: nn.Module, trial: Trial, moved: list[str]) -> list[str]:
    warnings = [trial.advice] if trial.advice else []
    if trial.strays:
        warnings.append(
            f"the loss of {trial.lane.recipe.objectives[0]} reads parameters outside the copy of "
            "the model that trains, and they have no effect on it and never change. Give a term "
            "on the model's weights as Objective(penalty=...), and put a loss's own parameters "
            "into the model."
        )
    hooked = with_gradient_hooks(module)
    if hooked:
        warnings.append(
            f"the gradient hook on {listing(hooked, 3)} runs on a copy of the model, and sees "
            "each piece of a large batch apart. To bound a step's gradient, set local.clip."
        )
    if moved:
        warnings.append(
            f"the model changes {listing(moved, 3)} as it trains, which is neither averaged nor "
            "stored. Keep it in a persistent buffer, with register_buffer."
        )
    return warnings


def with_gradient_hooks(module: nn.Module) -> list[str]:
    """Name the parameters that have a hook on their gradient."""
    return [n for n, p in module.named_parameters() if gradient_hooks(p) or accumulation_hooks(p)]


def _may_stack(runtime: ModelRuntime, lane: Lane) -> bool:
    """A stack holds its parameters outside the model, where hooks and penalties miss them."""
    module = runtime.replica.module
    objective = runtime.custom.get(lane.recipe.objectives[0])
    held = runtime.row_bytes.get(lane.rows.store, 0) * runtime.job.local.batch_size
    return runtime.job.local.stack and not (
        (runtime.device.type == "cpu" and runtime.convolutional)
        or runtime.stepping.inexact
        or (objective and objective.penalty)
        or with_gradient_hooks(module)
        or any(map(has_backward_hooks, module.modules()))
        or held > MOST_STACKED_BYTES["cpu" if runtime.device.type == "cpu" else "cuda"]
    )


class _NewTensors(TorchFunctionMode):
    """Knows which of the tensors that were made under it are still `alive`, by their identity."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = set(map(id, tree_leaves((args, kwargs))))
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor) and id(leaf) not in given:
                self.alive[id(leaf)] = leaf
        return result


def _keeps_a_tensor(runtime: ModelRuntime, lane: Lane) -> bool:
    """Whether the user's code holds on to a tensor of a step, other than in a stored buffer.

    In a stack, that would be one of `vmap`'s, which fails on every later use.
    """
    if not (runtime.has_users_code and _may_stack(runtime, lane)):
        return False
    runtime.forget_replicas()  # a cache fills in the first call
    replica = runtime.replica
    with _NewTensors() as made:
        run_alone(runtime, lane)
    stored = set(map(id, replica.buffers().values()))
    if set(made.alive) - stored:
        gc.collect()  # a cycle may be all that holds one
    return bool(set(made.alive) - stored)


def random_states(runtime: ModelRuntime) -> object:
    """The states of all the global generators."""
    return _torchs_random_state(runtime), _other_random_states(runtime)


def _torchs_random_state(runtime: ModelRuntime) -> bytes:
    return default_generator(runtime.device).get_state().numpy().tobytes()


def _other_random_states(runtime: ModelRuntime) -> object:
    """The states of the generators that a stack does not keep for each lane."""
    _, keys, place, *_ = np.random.get_state()
    is_elsewhere = default_generator(runtime.device) is not torch.default_generator
    on_host = torch.get_rng_state().numpy().tobytes() if is_elsewhere else b""
    return on_host, np.asarray(keys).tobytes(), place, random.getstate()


def _unshared_state(runtime: ModelRuntime) -> dict[str, str]:
    """Sum up the model's numbers that no message carries, such as counters."""
    if runtime.job.model.factory is None:
        return {}
    found = {}
    for path, part in runtime.replica.module.named_modules():
        prefix = f"{path}." if path else ""
        plain = {key: value for key, value in vars(part).items() if _is_plain_state(value)}
        for key, value in (plain | unsaved_buffers(part)).items():
            found[prefix + key] = repr(_checksum(value))
    return found


def _is_plain_state(value: Any) -> bool:
    dense = type(value) is Tensor and value.layout == torch.strided
    return type(value) in (int, float) or (dense and not value.requires_grad)


def _checksum(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.sum().item() if value.is_floating_point() and value.itemsize > 1 else value.numel()


def _stack_agrees(
    runtime: ModelRuntime, lanes: list[Lane], *, vector: Tensor, buffers: Tensor, draws: Draws
) -> bool:
    """Whether the last lane of a stack comes to the `vector` and `buffers` that it did alone."""
    try:
        trained = run_stacked(runtime, Stack.of(lanes), draws=draws)
    except Exception:  # vmap refuses much that is fine in a loop, each with its own error
        return False
    if trained.buffers is not None and not trained.buffers[-1].allclose(buffers, 1e-3, 1e-5):
        return False
    tolerance = 1e-4 if draws else 1e-2  # other draws in a weak branch move the gradient little
    return bool((trained.vectors()[-1] - vector).norm() <= tolerance * vector.norm())
