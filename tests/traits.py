"""Small layers, four numbers in and four out, each with one trait that real models have."""

import threading
import warnings

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    """`function(block, x)` is the forward pass. A plain tensor among the parts is a buffer."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def linear():
    return nn.Linear(4, 4)


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def tied_by_data():
    first, second = linear(), linear()
    second.weight.data = first.weight.data
    return nn.Sequential(first, nn.Tanh(), second)


def frozen_bias():
    layer = linear()
    layer.bias.requires_grad_(False)
    return layer


def gradient_hook():
    layer = linear()
    layer.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return layer


def forward_hook():
    block = Block(lambda b, x: b.layer(x) + b.seen["last"].tanh(), layer=linear(), seen={})
    block.layer.register_forward_hook(lambda _, x, output: block.seen.update(last=output))
    return block


def quietly(make):
    def made():
        with warnings.catch_warnings(action="ignore"):
            return make()

    return made


def autocast(block, x):
    with torch.autocast("cpu", torch.bfloat16):
        return block.layer(x.float()).to(x.dtype)


def packed(block, x):
    lengths = torch.arange(len(x)) % 4 + 1
    steps = nn.utils.rnn.pack_padded_sequence(x[..., None], lengths, True, enforce_sorted=False)
    return block.rnn(steps)[1][0][0]


def looked_up(block, x):
    return x + block.table((x[:, 0] > 0).long())


def in_its_type(block, x):
    return block.layer(x.to(block.layer.weight.dtype)).to(x.dtype)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Queue(nn.Module):
    """A large buffer that only every other step writes to."""

    def __init__(self):
        super().__init__()
        self.register_buffer("memory", torch.zeros(1024, 4))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.calls += 1
            if self.calls % 2 == 0:
                self.memory[: len(x)] = x.detach()
        return x + self.memory[:8].mean(0)


class Calibrated(nn.Linear):
    """It sets its own bias from the first batch that it sees."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("ready", torch.tensor(False))

    def forward(self, x):
        if not self.ready:
            self.bias.data.copy_(-x.mean(0).detach())
            self.ready.fill_(True)
        return super().forward(x)


class Versioned(nn.Linear):
    def get_extra_state(self):
        return {"version": 2}

    def set_extra_state(self, state):
        assert state == {"version": 2}


class AlwaysResting(nn.Sequential):
    def train(self, mode=True):
        return super().train(False)


def running_mean(block, x):
    if block.training:
        block.mean = 0.9 * block.mean + 0.1 * x.detach().mean(0)
    return x - block.mean


TRAITS = {
    "tied": tied,
    "tied by data": tied_by_data,
    "used twice": lambda: nn.Sequential(layer := linear(), nn.Tanh(), layer),
    "unused": lambda: Block(lambda b, x: x, spare=linear()),
    "frozen": lambda: linear().requires_grad_(False),
    "frozen bias": frozen_bias,
    "no_grad": lambda: Block(lambda b, x: x + torch.no_grad()(b.layer)(x), layer=linear()),
    "batch norm": lambda: nn.BatchNorm1d(4),
    "cumulative batch norm": lambda: nn.BatchNorm1d(4, momentum=None),
    "resting batch norm": lambda: nn.BatchNorm1d(4).eval(),
    "resting dropout": lambda: nn.Dropout().eval(),
    "own train()": lambda: AlwaysResting(nn.BatchNorm1d(4)).train(),
    "weight norm": lambda: parametrizations.weight_norm(linear()),
    "old weight norm": quietly(lambda: nn.utils.weight_norm(linear())),
    "spectral norm": lambda: parametrizations.spectral_norm(linear()),
    "old spectral norm": lambda: nn.utils.spectral_norm(linear()),
    "orthogonal": lambda: parametrizations.orthogonal(linear()),
    "pruned": lambda: prune.l1_unstructured(linear(), "weight", 0.3),
    "gradient hook": gradient_hook,
    "forward hook": forward_hook,
    "own backward": lambda: Block(lambda b, x: Reversed.apply(b.layer(x)), layer=linear()),
    "checkpoint": lambda: Block(
        lambda b, x: checkpoint(b.layer, x, use_reentrant=False), layer=linear()
    ),
    "reentrant checkpoint": lambda: Block(
        lambda b, x: checkpoint(b.layer, x, use_reentrant=True), layer=linear()
    ),
    "scripted": quietly(lambda: torch.jit.script(nn.Sequential(linear(), nn.BatchNorm1d(4)))),
    "sparse gradient": lambda: Block(looked_up, table=nn.Embedding(2, 4, sparse=True)),
    "max_norm": lambda: Block(looked_up, table=nn.Embedding(2, 4, max_norm=0.5)),
    "sparse buffer": lambda: Block(lambda b, x: (b.graph @ x.T).T, graph=torch.eye(4).to_sparse()),
    "infinite mask": lambda: Block(
        lambda b, x: (x + b.mask).softmax(1), mask=torch.tensor([0, 0, 0, -torch.inf])
    ),
    "constant table": lambda: Block(lambda b, x: x + b.table[0], table=torch.randn(1024, 4)),
    "queue": Queue,
    "reassigned buffer": lambda: Block(running_mean, mean=torch.zeros(4)),
    "calibrated": Calibrated,
    "extra state": lambda: Versioned(4, 4),
    "lock": lambda: Block(lambda b, x: b.layer(x), layer=linear(), lock=threading.Lock()),
    "scalar": lambda: Block(lambda b, x: x * b.gain, gain=nn.Parameter(torch.tensor(1.5))),
    "empty": lambda: Block(lambda b, x: x + b.none.sum(), none=nn.Parameter(torch.zeros(0))),
    "transposed": lambda: Block(lambda b, x: x @ b.w, w=nn.Parameter(torch.randn(4, 4).T / 2)),
    "branching": lambda: Block(lambda b, x: b.layer(x) if x.sum() > 0 else x, layer=linear()),
    "packed LSTM": lambda: Block(packed, rnn=nn.LSTM(1, 4)),
    "attention": lambda: Block(
        lambda b, x: b.layer(x.view(-1, 2, 2)).flatten(1),
        layer=nn.TransformerEncoderLayer(2, 1, 4, 0, batch_first=True, layer_norm_eps=0.1),
    ),
    "convolution": lambda: Block(
        lambda b, x: b.layer(x.view(-1, 1, 2, 2)).view(-1, 4), layer=nn.Conv2d(1, 4, 2)
    ),
    "gradient in forward": lambda: Block(
        torch.enable_grad()(
            lambda b, x: torch.autograd.grad(
                b.layer(x.requires_grad_()).tanh().sum(), x, create_graph=True
            )[0]
        ),
        layer=linear(),
    ),
}

OWN_TYPES = {
    "autocast": lambda: Block(autocast, layer=linear()),
    "bfloat16": lambda: Block(in_its_type, layer=linear().bfloat16()),
    "frozen float16": lambda: Block(in_its_type, layer=linear().half().requires_grad_(False)),
    "float64": lambda: Block(in_its_type, layer=linear().double()),
    "complex": lambda: Block(
        lambda b, x: torch.fft.ifft(torch.fft.fft(x) * b.filter).real.to(x.dtype),
        filter=nn.Parameter(torch.randn(4, dtype=torch.complex64)),
    ),
    "int8": lambda: Block(
        lambda b, x: functional.linear(x, b.weight.to(x.dtype) / 8),
        weight=nn.Parameter(torch.randint(-8, 8, (4, 4), dtype=torch.int8), requires_grad=False),
    ),
}
"""Traits whose tensors keep their types, whatever the rest of the model has."""
