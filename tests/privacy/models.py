"""Own models that take six numbers or tokens and give three, and use their weights in many ways."""

import torch
from torch import nn
from torch.nn import functional

from tests.traits import Block

TOKENS = 7


def tokens_of(x):
    """Numbers from -3 to 3 give tokens in range."""
    return (x.nan_to_num() + 3.5).clamp(-99, 99).long()


def mlp():
    return nn.Sequential(nn.Linear(6, 5), nn.ReLU(inplace=True), nn.Linear(5, 3))


def used_twice():
    wide = nn.Linear(24, 24)
    return nn.Sequential(nn.Linear(6, 24), wide, nn.Tanh(), wide, nn.Linear(24, 3))


def used_outside():
    def forward(block, x):
        return block.layer(x) * block.layer.weight.sum(1) + x @ block.layer.weight.T

    return Block(forward, layer=nn.Linear(6, 3))


def sequence():
    def forward(block, x):
        steps = block.first(x.view(-1, 2, 3))
        return block.head(block.wide(block.norm(steps)).tanh().mean(1))

    parts = {"first": nn.Linear(3, 24), "wide": nn.Linear(24, 24), "head": nn.Linear(24, 3)}
    return Block(forward, norm=nn.LayerNorm(24), **parts)


def frozen():
    model = mlp()
    model[0].weight.requires_grad_(False)
    model[2].bias.requires_grad_(False)
    return model


def idle_calls():
    def forward(block, x):
        block.spare(x)
        with torch.no_grad():
            target = block.layer(2 * x)
        return block.layer(x) + target

    return Block(forward, layer=nn.Linear(6, 3), spare=nn.Linear(6, 1), unused=nn.Linear(1, 1))


def embedding(**options):
    def forward(block, x):
        tokens = tokens_of(x)
        return block.table(tokens).tanh().sum(1) * block.table(tokens[:, 0])

    return Block(forward, table=nn.Embedding(TOKENS, 3, **options))


def tied_embedding():
    def forward(block, x):
        return block.head(block.table(tokens_of(x)).mean(1))[:, :3]

    block = Block(forward, table=nn.Embedding(TOKENS, 4), head=nn.Linear(4, TOKENS))
    block.head.weight = block.table.weight
    return block


def derived_table():
    def forward(block, x):
        return functional.embedding(tokens_of(x), 2 * block.table).sum(1)

    return Block(forward, table=nn.Parameter(torch.randn(TOKENS, 3)))


def table_of_the_row():
    def forward(block, x):
        table = block.layer(x).view(TOKENS, 3)
        return functional.embedding(tokens_of(x), table).sum(1)

    return Block(forward, layer=nn.Linear(6, 3 * TOKENS))


def filled():
    """Half of its indices count from the end."""

    def forward(block, x):
        return block.layer(x).index_fill(1, index=tokens_of(x[0, :1]) % 6 - 3, value=0)

    return Block(forward, layer=nn.Linear(6, 3))


class Capped(torch.autograd.Function):
    """It shortens a long gradient, and under vmap it is given all rows at once."""

    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(context, inputs, output):
        pass

    @staticmethod
    def backward(context, gradient):
        return gradient * (100 / gradient.norm().nan_to_num()).clamp(max=1)

    @staticmethod
    def vmap(info, axes, x):
        return Capped.apply(x), axes[0]


def own_backward():
    return Block(lambda block, x: Capped.apply(block.layer(x)), layer=nn.Linear(6, 3))


def convolution(layer, shape):
    def forward(block, x):
        return block.head(block.layer(block.first(x).view(shape)).tanh().reshape(1, -1))

    images = torch.zeros(shape)
    head = nn.Linear(layer(images).numel(), 3)
    return Block(forward, first=nn.Linear(6, images.numel()), layer=layer, head=head)


def attention():
    def forward(block, x):
        return block.head(block.layer(block.first(x).view(-1, 3, 4)).mean(1))

    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    return Block(forward, first=nn.Linear(6, 12), layer=layer, head=nn.Linear(4, 3))


def inner_vmap():
    def forward(block, x):
        return torch.vmap(block.layer, in_dims=1)(x.view(-1, 2, 3)).tanh().sum(0)

    return Block(forward, layer=nn.Linear(3, 3))


def some_rows_only():
    def forward(block, x):
        return block.layer(x) * (block.layer.weight.sum() if x[0, 0] > 1.5 else 1)

    return Block(forward, layer=nn.Linear(6, 3))


def strided():
    return nn.Conv2d(2, 3, (2, 3), stride=(2, 1), padding=(1, 2), dilation=(1, 2))


MODELS = {
    "mlp": mlp,
    "float64": lambda: mlp().double(),
    "used twice": used_twice,
    "used outside": used_outside,
    "sequence": sequence,
    "frozen": frozen,
    "idle calls": idle_calls,
    "embedding": lambda: embedding(padding_idx=3),
    "tied embedding": tied_embedding,
    "conv1d": lambda: convolution(nn.Conv1d(12, 24, 3), (1, 12, 4)),
    "conv2d": lambda: convolution(strided(), (2, 2, 4, 5)),
    "unbatched conv3d": lambda: convolution(nn.Conv3d(2, 2, 2, padding=1), (2, 2, 3, 2)),
    "grouped conv": lambda: convolution(nn.Conv2d(2, 4, 2, groups=2), (1, 2, 3, 3)),
    "same padding": lambda: convolution(nn.Conv1d(2, 2, 3, padding="same"), (1, 2, 4)),
    "attention": attention,
    "inner vmap": inner_vmap,
    "filled": filled,
}
"""The trial gives each of these the path `layers`."""

SLOWER_MODELS = {
    "derived table": (derived_table, "vmap"),
    "table of the row": (table_of_the_row, "vmap"),
    "own backward": (own_backward, "vmap"),
    "some rows only": (some_rows_only, "loop"),
}
"""Each with the path that the trial gives it."""
