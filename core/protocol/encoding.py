"""The one place where typed messages become Flower records, and back."""

import json
import math
import warnings
from typing import TypeVar

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import ValidationError
from torch import Tensor

from fedpareto.core.errors import printable
from fedpareto.core.record import Record

from .messages import BadMessage as BadMessage
from .messages import Evaluate, Request, Train, TrainFolds
from .version import PROTOCOL, mismatch

RecordT = TypeVar("RecordT", bound=Record)

_RAW = "fedpareto.raw"
_DTYPES = {"float32": torch.float32, "float64": torch.float64, "int64": torch.int64}

# Received tensors are views of the message's bytes, which nothing here writes to.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)


def message_type(request: Request) -> str:
    """Return Flower's category for a request."""
    if isinstance(request, Train | TrainFolds):
        return "train"
    return "evaluate" if isinstance(request, Evaluate) else "query"


def encode(body: Record, made: dict[int, Array] | None = None) -> RecordDict:
    """Encode a message. `made` remembers tensors, so that requests share one copy of the model."""
    made = {} if made is None else made
    arrays = ArrayRecord()
    for name, value in vars(body).items():
        if isinstance(value, Tensor):
            if id(value) not in made:
                dtype = str(value.dtype).removeprefix("torch.")
                made[id(value)] = Array(dtype, tuple(value.shape), _RAW, value.numpy().tobytes())
            arrays[name] = made[id(value)]
    header = ConfigRecord(
        {"protocol": PROTOCOL, "kind": type(body).__name__, "fields": body.model_dump_json()}
    )
    return RecordDict({"header": header, "vectors": arrays})


def decode(content: RecordDict, kind: type[RecordT]) -> RecordT:
    """Decode a message that should be of the given kind; nothing about it is trusted."""
    found, fields, arrays = _open(content)
    if found != kind.__name__:
        raise BadMessage(f"{kind.__name__} was expected, and {printable(found, 40)!r} came")
    try:
        vectors = {name: _tensor(array) for name, array in arrays.items()}
        return kind.model_validate(json.loads(fields) | vectors)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise BadMessage(printable(f"its field {place} is wrong: {first['msg']}")) from error
    except (ValueError, TypeError, RuntimeError) as error:
        raise BadMessage(printable(f"it cannot be read: {error}")) from error


def decode_request(content: RecordDict) -> Request:
    kind = _open(content)[0]
    if kind not in Request.kinds:
        raise BadMessage(f"this release knows no request {printable(kind, 40)!r}")
    return decode(content, Request.kinds[kind])


def size_of(content: RecordDict) -> int:
    """Count the bytes of a decodable message's fields and vectors."""
    _, fields, arrays = _open(content)
    return len(fields) + sum(len(array.data) for array in arrays.values())


def _open(content: RecordDict) -> tuple[str, str, ArrayRecord]:
    header, arrays = content.get("header"), content.get("vectors")
    if not isinstance(header, ConfigRecord) or not isinstance(arrays, ArrayRecord):
        raise BadMessage("it is no fedpareto message")
    if (protocol := header.get("protocol")) != PROTOCOL:
        from_server = header.get("kind") in list(Request.kinds)
        spoken = (PROTOCOL, protocol) if from_server else (protocol, PROTOCOL)
        raise BadMessage(mismatch("the site", *spoken).removesuffix("."))
    kind, fields = header.get("kind"), header.get("fields")
    if not isinstance(kind, str) or not isinstance(fields, str):
        raise BadMessage("its header is incomplete")
    return kind, fields, arrays


def _tensor(array: Array) -> Tensor:
    dtype = _DTYPES.get(array.dtype)
    if array.stype != _RAW or dtype is None or len(array.shape) > 2:
        raise ValueError("a vector has an unknown type")
    if min(array.shape, default=0) < 0 or math.prod(array.shape) * dtype.itemsize != len(
        array.data
    ):
        raise ValueError("a vector's bytes do not match its shape")
    if not array.data:
        return torch.zeros(array.shape, dtype=dtype)
    return torch.frombuffer(array.data, dtype=dtype).view(array.shape)
