"""Calls and their outcomes as bytes. A mistake or a warning on a worker reads as it would here."""

import io
import logging
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpareto.core.errors import FedparetoError

from .files import without_scratch

log = logging.getLogger(__name__)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Torch would write all the storage of a view, and so a whole wave for each client."""
        if not isinstance(value, Tensor):
            return NotImplemented
        flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return _tensor, (flat.view(torch.uint8).numpy(), value.dtype, tuple(value.shape))


def _tensor(content: NDArray[np.uint8], dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(-1).view(torch.uint8).numpy()[:] = content
    return tensor


def dumps(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


@dataclass
class _Outcome:
    """A call's value, or its error's class and text. `logged` has levels and texts."""

    value: Any = None
    error: tuple[type[Exception], str] | None = None
    logged: list[tuple[int, str]] = field(default_factory=list)


class _Recorder(logging.Handler):
    def __init__(self, outcome: _Outcome) -> None:
        super().__init__(logging.WARNING)
        self._outcome = outcome

    def emit(self, record: logging.LogRecord) -> None:
        self._outcome.logged.append((record.levelno, without_scratch(record.getMessage())))


class Callee:
    """A worker's side. A method takes a pickled `partial`, and returns what `result_of` reads."""

    def __init__(self) -> None:
        self._held: object = None

    def run(self, message: bytes) -> bytes:
        """Make a call whose log nobody reads, as that of a study's run."""
        outcome = _attempt(pickle.loads(message))
        outcome.logged.clear()
        return dumps(outcome)

    def hold(self, message: bytes) -> bytes:
        """Make a call, and keep its value here."""
        outcome = _attempt(pickle.loads(message))
        self._held = outcome.value
        outcome.value = None
        return dumps(outcome)

    def call(self, message: bytes) -> bytes:
        """Make a call with the kept value as its first argument."""
        call = pickle.loads(message)
        return dumps(_attempt(partial(call.func, self._held, *call.args, **call.keywords)))


def _attempt(function: Callable[[], object]) -> _Outcome:
    outcome = _Outcome()
    recorder = _Recorder(outcome)
    logger = logging.getLogger("fedpareto")
    logger.addHandler(recorder)
    try:
        outcome.value = function()
    except (FedparetoError, OSError) as error:
        outcome.error = type(error), without_scratch(str(error))
    finally:
        logger.removeHandler(recorder)
    return outcome


def result_of(message: bytes) -> Any:
    """Log what a call has logged, and return its value or raise its error."""
    outcome: _Outcome = pickle.loads(message)
    for level, text in outcome.logged:
        log.log(level, "%s", text)
    if outcome.error is None:
        return outcome.value
    kind, text = outcome.error
    error = kind.__new__(kind)  # its constructor may add to the text
    error.args = (text,)
    raise error
