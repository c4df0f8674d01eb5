"""Which release of fedpareto this is."""

import functools
from importlib import metadata


@functools.cache
def release() -> str:
    return metadata.version("fedpareto")
