"""The gRPC stream between a client and the server: its name, its options and its framing.

A message is a frame with its length in eight bytes, and then its bytes in chunks.
"""

from collections.abc import Iterator

SERVICE = "fedpareto.Federation"
METHOD = "Session"
NAME_KEY = "fedpareto-name-bin"
PROTOCOL_KEY = "fedpareto-protocol"
PROCESS_KEY = "fedpareto-process"
"""A random name by which the server tells two processes with one client's name apart."""
REPLACED_KEY = "fedpareto-replaced"
"""In a refusal's trailing metadata: another process has taken this client's place."""
OVER_KEY = "fedpareto-over"
"""In a refusal's trailing metadata: the client did nothing wrong, but the run has finished."""

CHUNK_BYTES = 2**20
MAX_MESSAGE_BYTES = 2_000_000_000  # protobuf stops at 2 GiB

KEEP_ALIVE = [
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]


def frames(*parts: bytes) -> Iterator[bytes]:
    """Yield the frames of the one message that the parts make up."""
    yield sum(map(len, parts)).to_bytes(8)
    for part in parts:
        for start in range(0, len(part), CHUNK_BYTES):
            yield part[start : start + CHUNK_BYTES]


def chunks(stream: Iterator[bytes], limit: int) -> Iterator[bytes]:
    """Yield the next message's chunks.

    Raises EOFError if the stream ends first, and ValueError if the message is malformed or
    announces more than `limit` bytes.
    """
    header = next(stream, None)
    if header is None:
        raise EOFError
    left = int.from_bytes(header)
    if len(header) != 8:
        raise ValueError("its message has a malformed header")
    if left > limit:
        raise ValueError(f"its message of {left:,} bytes is over the limit of {limit:,}")
    while left:
        chunk = next(stream, None)
        if chunk is None:
            raise EOFError
        if not 0 < len(chunk) <= left:
            raise ValueError("its message does not have the length that it announced")
        left -= len(chunk)
        yield chunk
