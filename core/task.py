"""What a run learns from its clients at the start, and then holds fixed."""

from .layout import Layout
from .schema import (
    MOST_CATEGORIES,
    MOST_CATEGORIES_IN_ALL,
    ColumnSummary,
    Feature,
    Moments,
    ObjectiveSpec,
    Schema,
    Size,
    is_shareable,
)

__all__ = [
    "MOST_CATEGORIES",
    "MOST_CATEGORIES_IN_ALL",
    "ColumnSummary",
    "Feature",
    "Moments",
    "ObjectiveSpec",
    "Schema",
    "Size",
    "Task",
    "is_shareable",
]


class Task(Schema):
    """The schema, and the layout of the model that was built for it."""

    layout: Layout
