"""Writing the sites' own keys into an experiment file, as [privacy.peers]."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit

from fedpareto.core.credentials import fingerprint
from fedpareto.core.errors import UserError, listing
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.relevance import unused_keys
from fedpareto.core.storage import write_atomic

from .manifest import Manifest


def sites_to_pin(file: Path) -> Sequence[str]:
    """Return the sites of an experiment, or none if it has no use for pinned keys."""
    experiment = Experiment(file)
    if "privacy.peers" in unused_keys(experiment):
        return []
    if experiment.client_names is None:
        raise UserError(f"{file} must name its sites, in data.clients, before keys can be pinned.")
    return experiment.client_names


def keys_of(sites: Sequence[str], manifest: Manifest) -> dict[str, str]:
    """A key that the authority made is no proof of a site, since the authority has seen it."""
    removed = [site for site in sites if site in manifest.enrolled.keys() - manifest.clients.keys()]
    if removed:
        raise UserError(
            f"Nothing was changed: the experiment still names {listing(removed)}, whose key would "
            "be revoked. Take that site out of the file, or leave out --experiment."
        )
    keys = {site: manifest.key_of(site) for site in sites}
    lacking = [site for site, key in keys.items() if key is None]
    if lacking:
        others = sorted(manifest.enrolled.keys() - set(sites))
        raise UserError(
            f"--experiment pins only keys that the sites made themselves, and there is none for "
            f"{listing(lacking)}. Have each run `fedpareto enrol`, and give its request to --sign."
            + (f" The experiment does not name {listing(others)}." if others else "")
        )
    return {site: fingerprint(key) for site, key in keys.items() if key}


def pin(file: Path, peers: dict[str, str]) -> None:
    """Replace any earlier pins. The rest of the file stays as it is, comments included."""
    document: Any = tomlkit.parse(file.read_text(encoding="utf-8-sig"))
    privacy = document["privacy"]
    is_inline = isinstance(privacy, tomlkit.items.InlineTable)
    table = tomlkit.inline_table() if is_inline else tomlkit.table()
    table.update(peers)
    privacy["peers"] = table if is_inline else table.add(tomlkit.nl())
    mode = file.stat().st_mode
    write_atomic(file.resolve(), document.as_string().encode())
    file.chmod(mode)
