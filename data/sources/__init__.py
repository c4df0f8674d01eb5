"""The data sources. Their table is in `data/registry.py`."""

from fedpareto.core import registry
from fedpareto.core.protocol.job import ClientJob

from .base import Access, Source

__all__ = ["Access", "Source", "open_source"]


def open_source(job: ClientJob, access: Access) -> Source:
    source: Source = registry.load(registry.SOURCES[job.data.source].code)(job, access)
    return source
