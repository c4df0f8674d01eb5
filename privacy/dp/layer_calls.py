"""Recording the calls of linear layers, convolutions and embeddings from inside `torch.vmap`.

Such a call is made with a weight that takes no gradient, and an offset is added to its output. The
gradient at that offset and the call's input are the factors of each row's gradient of the weight.
Any other use of the weight is left alone, and so gets its gradient from autograd.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

from fedpareto.core.torch_private import as_batched, as_unbatched, vmap_level, write_count

from .row_gradients import Explicit, Gradients, Lookups, OuterProducts, RowGradients

Rule = Callable[[Tensor, Tensor], RowGradients]
"""Takes a call's input and the gradient at its output, each with a first axis of rows."""


@dataclass(frozen=True)
class LayerCall:
    """One use of the weight at the place `at`, and of the bias at `bias_at`.

    Its tensors have a first axis of rows. `offset` was added to the output: it is the bias, or 0.
    """

    at: int
    bias_at: int | None
    rule: Rule
    input: Tensor
    input_writes: int
    offset: Tensor

    def gradients(self, output_gradient: Tensor, dtype: torch.dtype) -> Gradients:
        if write_count(self.input) != self.input_writes:
            raise RuntimeError("The model has overwritten the input of one of its layers.")
        input = self.input.detach()
        if input.is_floating_point():
            input = input.to(dtype)
        output_gradient = output_gradient.to(dtype)
        gradients = {self.at: self.rule(input, output_gradient)}
        if self.bias_at is not None:
            gradients[self.bias_at] = Explicit(_by_position(output_gradient).sum(1))
        return gradients


class LayerCalls(TorchFunctionMode):
    """Make and enter it inside a `torch.vmap` over so many `rows`. It appends to `calls`.

    `batched` are the parameters that the model is given there, and `shared` their plain values.
    """

    def __init__(
        self,
        calls: list[LayerCall],
        *,
        batched: Sequence[Tensor],
        shared: Sequence[Tensor],
        rows: int,
    ) -> None:
        super().__init__()
        self._calls = calls
        self._places = {id(tensor): at for at, tensor in enumerate(batched)}
        self._shared = shared
        self._rows = rows
        self._level = vmap_level()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.multi_head_attention_forward:
            with self:  # a mode would not see the linear layers inside it
                return redispatch_function(func, types, args, kwargs)
        if func is functional.scaled_dot_product_attention and len(args) >= 3:
            return _unfused_attention(*args, **kwargs)
        if func not in _RULES or len(args) < 2 or vmap_level() != self._level:
            return func(*args, **kwargs)
        input, weight, *options = args
        at = self._places.get(id(weight))
        if at is None:
            return func(*args, **kwargs)
        rule = _RULES[func](weight.shape, *options, **kwargs)
        if rule is None:
            return func(*args, **kwargs)
        bias_at = None
        if func is functional.linear and options:
            bias_at = self._place_of_bias(options[0], weight)
        if bias_at is not None:
            options = []
        output = func(input, self._shared[at], *options, **kwargs)
        offset = torch.zeros((), dtype=output.dtype, device=output.device, requires_grad=True)
        if bias_at is not None:
            offset = offset + self._shared[bias_at].to(output.dtype)
        offset = offset.expand(self._rows, *output.shape)
        inputs = as_unbatched(input, self._level, self._rows)
        call = LayerCall(
            at=at,
            bias_at=bias_at,
            rule=rule,
            input=inputs,
            input_writes=write_count(inputs),
            offset=offset,
        )
        if offset.requires_grad:  # it does not under `no_grad`
            self._calls.append(call)
        return output + as_batched(offset, self._level)

    def _place_of_bias(self, bias: Tensor | None, weight: Tensor) -> int | None:
        if bias is None or bias.shape != weight.shape[:1]:
            return None
        return self._places.get(id(bias))


def _unfused_attention(
    query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """vmap runs the CPU's fused kernel in a loop. With a fifth axis, torch does not choose it."""
    attend = functional.scaled_dot_product_attention
    if query.device.type != "cpu":
        return attend(query, key, value, *args, **kwargs)
    return attend(query[None], key[None], value[None], *args, **kwargs)[0]


def _linear(shape: torch.Size, bias: Any = None) -> Rule | None:
    if len(shape) != 2:
        return None

    def rule(input: Tensor, output_gradient: Tensor) -> RowGradients:
        return OuterProducts(_by_position(input), _by_position(output_gradient))

    return rule


def _embedding(
    shape: torch.Size,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Rule | None:
    if max_norm is not None or scale_grad_by_freq:
        return None
    entries = shape[0]

    def rule(input: Tensor, output_gradient: Tensor) -> RowGradients:
        indices = input.reshape(len(input), -1).long()
        output_gradients = _by_position(output_gradient)
        if padding_idx is not None:
            is_padding = indices == padding_idx % entries
            output_gradients = output_gradients.masked_fill(is_padding[:, :, None], 0)
        return Lookups(indices, output_gradients, entries)

    return rule


def _convolution(
    shape: torch.Size,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Rule | None:
    if groups != 1 or isinstance(padding, str):
        return None
    axes = len(shape) - 2
    patches_of = partial(
        _patches,
        kernel=shape[2:],
        stride=_for_each_axis(stride, axes),
        padding=_for_each_axis(padding, axes),
        dilation=_for_each_axis(dilation, axes),
    )

    def rule(input: Tensor, output_gradient: Tensor) -> RowGradients:
        channels_last = output_gradient.movedim(-axes - 1, -1)
        return OuterProducts(patches_of(input), _by_position(channels_last))

    return rule


def _patches(
    input: Tensor,
    *,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """Return what the kernel covers at each position, as (rows, positions, channels × kernel)."""
    axes = len(kernel)
    windows = input.reshape(len(input), -1, *input.shape[-axes - 1 :])
    if any(padding):
        windows = functional.pad(windows, [side for pad in padding[::-1] for side in (pad, pad)])
    windows = windows.contiguous()
    for axis in range(axes):
        span = dilation[axis] * (kernel[axis] - 1) + 1
        windows = windows.unfold(3 + axis, span, stride[axis])[..., :: dilation[axis]]
    # From (rows, images, channels, *positions, *kernel). With positions last, the copy is quick.
    position_axes = range(3, 3 + axes)
    kernel_axes = range(3 + axes, 3 + 2 * axes)
    ordered = windows.permute(0, 2, *kernel_axes, 1, *position_axes)
    return ordered.reshape(len(input), windows.shape[2] * math.prod(kernel), -1).mT


def _for_each_axis(setting: int | Sequence[int], axes: int) -> list[int]:
    values = [setting] if isinstance(setting, int) else list(setting)
    if len(values) == 1:
        return values * axes
    return values


def _by_position(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor), -1, tensor.shape[-1])


_RULES: dict[Any, Callable[..., Rule | None]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    functional.conv1d: _convolution,
    functional.conv2d: _convolution,
    functional.conv3d: _convolution,
}
"""Each takes the weight's shape and the call's further arguments, and may decline with None."""
