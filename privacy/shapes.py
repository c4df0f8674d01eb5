"""Whether a request's vectors fit the run's model."""

from torch import Tensor

from fedpareto.core.errors import NotAgreed
from fedpareto.core.layout import Segment
from fedpareto.core.protocol import messages
from fedpareto.core.task import Task


def require_shapes(request: messages.Request, task: Task) -> None:
    """Raise unless a request's vectors fit the model. Others could fail on some rows only."""

    def fits(vector: Tensor, segment: Segment) -> bool:
        return vector.shape == (segment.size,) and vector.dtype == segment.dtype

    for key, value in vars(request).items():
        if key == "controls" and value.dim() == 2 and len(value):  # a model in each row
            value = value[0]
        elif key == "controls":
            raise NotAgreed("The server's controls do not fit the run's model.")
        segment = "parameters" if key in ("broadcast", "controls") else key
        if isinstance(value, Tensor) and not fits(value, getattr(task.layout, segment)):
            raise NotAgreed(f"The server's {key} do not fit the run's model.")
    flags = getattr(request, "task_specific", [])
    if flags and len(flags) != len(task.layout.parameters.slots):
        raise NotAgreed("The server's task_specific does not fit the run's model.")
