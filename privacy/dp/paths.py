"""The ways to each row's gradient, and the choice of the quickest that fits a model."""

from dataclasses import dataclass

from fedpareto.core.layout import ModelState
from fedpareto.core.torch_private import has_backward_hooks
from fedpareto.data.rows import Store
from fedpareto.training.engine.probe import with_gradient_hooks
from fedpareto.training.engine.runtime import ModelRuntime

from .dense import DensePerRow, is_dense
from .layers import LayerPerRow
from .per_row import Batch, PerRow, Weights


@dataclass(frozen=True)
class GradientPath:
    """A kind of `PerRow`, and the numbers that it holds for a row. Without those, it loops."""

    kind: type[PerRow] = PerRow
    row_numbers: int | None = None

    def per_row(self, runtime: ModelRuntime, store: Store, initial: ModelState) -> PerRow:
        return self.kind(runtime, store, initial, row_numbers=self.row_numbers)


def choose_path(
    runtime: ModelRuntime, store: Store, initial: ModelState, *, made_up: Batch, weights: Weights
) -> GradientPath:
    """Take the first path that gives the loop's gradients on made-up rows.

    That decides speed and accuracy. Each path keeps rows apart and clips them, whatever is chosen.
    """
    module = runtime.replica.module
    if any(map(has_backward_hooks, module.modules())) or with_gradient_hooks(module):
        return GradientPath()  # a stack would pass them by, which a trial need not show
    kinds = [DensePerRow] if is_dense(runtime) else [LayerPerRow, PerRow]
    for kind in kinds:
        row_numbers = kind(runtime, store, initial).try_stacking(made_up, weights)
        if row_numbers is not None:
            return GradientPath(kind, row_numbers)
    return GradientPath()
