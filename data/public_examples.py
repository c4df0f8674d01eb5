"""The items of `data.public_examples`: like the real ones, and anybody may see them."""

from collections.abc import Callable, Sized
from typing import Any

from fedpareto.core.errors import UserError, blamed_on
from fedpareto.core.seeds import torch_seeded

from .rows import FromDataset

LEAST_EXAMPLES = 2


def public_examples(
    load: Callable[[], Any], collate: Callable[[list[Any]], Any] | None
) -> FromDataset:
    """Call the user's function, which takes no argument and returns a dataset."""
    with torch_seeded("public examples"), blamed_on("data.public_examples"):
        dataset = load()
    is_dataset = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if not is_dataset or len(dataset) < LEAST_EXAMPLES:
        raise UserError(
            f"data.public_examples must give a dataset of {LEAST_EXAMPLES} items or more."
        )
    return FromDataset(dataset, collate=collate)
