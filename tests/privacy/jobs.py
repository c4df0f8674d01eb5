"""Private experiments on small tables, and a way to catch what their sites send."""

from pathlib import Path

from fedpareto.core.credentials import fingerprint
from fedpareto.core.protocol import encoding, messages
from fedpareto.core.settings.export import changed
from fedpareto.privacy.dp.layers import LayerPerRow
from fedpareto.privacy.dp.ledger import Ledger
from fedpareto.privacy.dp.paths import GradientPath
from fedpareto.privacy.dp.per_row import PerRow
from fedpareto.privacy.safeguards import Safeguards
from tests.problems import as_file, clinic, patients
from tests.sites import SiteGrid, deploy, site, sites_of, with_keys

CATEGORIES = {"ward": ["north", "süd"], "sick": ["no", "yes"], "grade": [3, 6, 7]}
RANGES = {"age": [20, 90], "dose": [0, 5], "days": [100, 250]}
MASKED = {"secure_sum": True}
NOISY = {"epsilon": 3.0, "rate": 0.25, "rows": 60}
SHARED = {"epsilon": 3.0, "rows": 60, "secure_sum": True, "colluders": 1}
ADDITIVE = {"model": {"name": "additive"}, "personal": {"kind": "refit"}, "local": {"steps": 1}}
PATHS = {
    "layers": GradientPath(LayerPerRow, row_numbers=1000),
    "vmap": GradientPath(PerRow, row_numbers=1000),
    "loop": GradientPath(),
}
"""The ways to each row's gradient that an own model may take."""


def private(privacy, sites=3, data=(), files=None, **settings):
    """Without noise, the columns' ranges are left to be measured."""
    files = files or {name: patients(50 + 10 * at, at) for at, name in enumerate("abcde"[:sites])}
    ranges = RANGES if privacy and "epsilon" in privacy else {}
    declared = {"categories": CATEGORIES, "ranges": ranges, "split": "stable", **dict(data)}
    return clinic(files, declared, privacy=privacy, **settings)


def additive(privacy=SHARED, data=(), **settings):
    """The additive model and its refit, with no range declared."""
    return private(
        privacy, data={"ranges": {}, **dict(data)}, **ADDITIVE | {"rounds": 8} | settings
    )


def pinned(experiment):
    """Pin the keys that `real_sites` will have."""
    with_keys(sites := sites_of(experiment))
    keys = {own.name: own.safeguards.credentials.parsed.public_key() for own in sites}
    return changed(experiment, privacy={"peers": {n: fingerprint(k) for n, k in keys.items()}})


def real_sites(experiment, state="state", budget=None, **options):
    """Sites with all their safeguards: an agreement, credentials and a ledger."""
    agreed, sites = as_file(experiment, "agreed.toml"), []
    for name, file in experiment.data.files.items():
        ledger = Ledger(Path(f"{name}-ledger.json"), budget)
        sites.append(
            site(name, file, agreed, state, safeguards=Safeguards(ledger=ledger), **options)
        )
    return with_keys(sites)


def opened(reply):
    kind = getattr(messages, reply.content["header"]["kind"])
    return encoding.decode(reply.content, kind)


def recorded(experiment, handlers=None, **options):
    """Deploy, and return the sites with each (name, request, reply) that passed."""
    passed = []

    def record(name, request, reply):
        passed.append((name, request, opened(reply)))
        return reply

    handlers = handlers or with_keys(sites_of(experiment))
    deploy(experiment, SiteGrid(handlers, record), **options)
    return {handler.name: handler for handler in handlers}, passed


def last(passed, kind, name="a", **fields):
    return next(
        request
        for sender, request, _ in reversed(passed)
        if sender == name
        and type(request) is kind
        and all(getattr(request, key) == value for key, value in fields.items())
    )
