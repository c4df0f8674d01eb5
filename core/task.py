"""What a run learns from its clients at the start, and then holds fixed."""

from .layout import Layout
from .schema import (
    Schema,
)


class Task(Schema):
    """The schema, and the layout of the model that was built for it."""

    layout: Layout
