"""Public data files: found on disk, or downloaded, and checked either way."""

import gzip
import hashlib
import logging
import os
import tempfile
import zlib
from pathlib import Path

import pooch

from fedpareto.core.errors import UserError

log = logging.getLogger(__name__)


def fetch(folder: str, url: str, md5: str) -> bytes:
    """Return a file's content, decompressed if it is gzip.

    The checksum is that of the decompressed content, for mirrors compress it differently.
    """
    name = url.rpartition("/")[2]
    roots = [os.environ.get("FEDPARETO_DATA"), pooch.os_cache("fedpareto")]
    places = [Path(root) / folder / name for root in roots if root]
    for place in places:
        if place.is_file():
            return _checked(
                place, md5, f"{place} is damaged. Delete it, and it is downloaded again."
            )
    target = places[0] if os.access(places[0].parents[1], os.W_OK) else places[-1]
    log.info("Downloading %s", url)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            draft = Path(scratch, name)
            pooch.HTTPDownloader(timeout=30)(url, str(draft), None)
            content = _checked(draft, md5, f"The download of {url} has the wrong checksum.")
            draft.replace(target)
    except OSError as error:
        raise UserError(
            f"{name} is not on this machine and could not be downloaded ({type(error).__name__}). "
            f"Get it from {url} and save it as {places[0]}."
        ) from error
    return content


def _checked(path: Path, md5: str, complaint: str) -> bytes:
    content = path.read_bytes()
    try:
        content = gzip.decompress(content) if path.suffix == ".gz" else content
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(complaint) from error
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
        raise UserError(complaint)
    return content
