"""A shared trunk with one linear head per objective."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn


class MultiHead(nn.Module):
    """Heads are numbered in the objectives' order, since a name may be any text.

    A `dense` trunk is nothing but linear layers, each followed by one kind of activation.
    In training, a `mask` from the caller drops some of the trunk's `width` outputs.
    """

    def __init__(
        self, trunk: nn.Module, width: int, outputs: Mapping[str, int], *, dense: bool = False
    ) -> None:
        super().__init__()
        self.trunk = trunk
        self.width = width
        self.heads = nn.ModuleList(nn.Linear(width, size) for size in outputs.values())
        self.objectives = list(outputs)
        self.is_dense = dense
        self._by_name = dict(zip(outputs, self.heads, strict=True))

    def bias_of(self, objective: str) -> str:
        """Return the state_dict's name for the bias of an objective's head."""
        return f"heads.{self.objectives.index(objective)}.bias"

    def keep_only_bias(self, objective: str) -> None:
        """Make an objective's outputs the same for every row."""
        nn.init.zeros_(self._by_name[objective].get_parameter("weight"))

    def forward(
        self, x: Tensor, only: Iterable[str] | None = None, mask: Tensor | None = None
    ) -> dict[str, Tensor]:
        features = self.trunk(x) if mask is None else self.trunk(x) * mask
        return {name: self._by_name[name](features) for name in only or self._by_name}
