"""The ClientApp, and how a Flower node tells it who it is."""

import functools
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast

from flwr.app import Context, Message, UserConfig
from flwr.clientapp import ClientApp

from fedpareto.core.credentials import Credentials
from fedpareto.core.errors import UserError
from fedpareto.core.names import client_folders
from fedpareto.core.settings import Experiment
from fedpareto.data.sources import Access
from fedpareto.privacy.dp.ledger import Ledger
from fedpareto.privacy.safeguards import Safeguards
from fedpareto.training.site import Host, Permissions

from .agreement import Agreement
from .home import SiteFolder
from .site_handler import SiteHandler

log = logging.getLogger(__name__)

_Folder = str | os.PathLike[str] | None


def client_app(experiment: Experiment | None = None, state: _Folder = None) -> ClientApp:
    """Return the ClientApp for Flower's own runtimes.

    A node's config gives its `name` and its `state` folder. It may give `data`, `agreed`, `device`,
    `allow` (import paths, separated by commas), `allow-attack`, `credentials`, `ledger` and
    `budget`, as `fedpareto client` has them.

    Args:
        experiment: The operator's own experiment. Its files and code are allowed, and a node
            with no name is the client at its `partition-id`. Such a node is taken
            to be on the operator's own machine, and needs no agreement.
        state: A folder in which nodes with no `state` of their own each get one.
    """

    # Ray pickles the app for every message, so it must hold nothing but its arguments.
    return app_around(functools.partial(_reply, experiment, state))


def _reply(
    experiment: Experiment | None, state: _Folder, message: Message, context: Context
) -> Message:
    hosts, handlers = _kept_for(context.run_id)
    if context.node_id not in handlers:
        config = context.node_config
        data, allow, agreed, device = (
            str(config.get(key, "")) for key in ("data", "allow", "agreed", "device")
        )
        attack = config.get("allow-attack") is True
        granted = Permissions.granted_by(experiment) if experiment else Permissions()
        own_machine = experiment is not None and not config.keys() & {"name", "data", "agreed"}
        access = Access(Path(data)) if data else granted.access
        permissions = replace(
            granted,
            access=access if own_machine else replace(access, reader="site"),
            allow=allow.replace(",", " ").split(),
            allow_attack=granted.allow_attack or attack,
            device=device or None,
        )
        host = hosts.setdefault((data, allow, attack, device, own_machine), Host(permissions))
        agreement = Agreement(Path(agreed)) if agreed else None
        folder = _state_folder(experiment, state, config)
        handlers[context.node_id] = SiteHandler(
            folder,
            host,
            agreement,
            many_runs=True,
            safeguards=_safeguards(folder, config, own_machine=own_machine),
        )
    handler = handlers[context.node_id]
    handler.refusal, handler.finished = None, False
    answer = handler.reply(message)
    if refusal := cast(Exception | None, handler.refusal):
        log.error("%s cannot take part: %s", handler.name, refusal)
    # A simulated site has no use for its own figures, unless they are the only exact ones.
    if handler.finished and (experiment is None or handler.keeps_scores):
        handler.write_scores()
    return answer


@functools.lru_cache(maxsize=1)
def _kept_for(flower_run: int) -> tuple[dict[object, Host], dict[int, SiteHandler]]:
    """What this process keeps between a run's messages, so that data is loaded once."""
    return {}, {}


def _safeguards(folder: SiteFolder, config: UserConfig, *, own_machine: bool) -> Safeguards:
    keys, ledger = (
        Path(str(config[k])) if k in config else None for k in ("credentials", "ledger")
    )
    if not isinstance(budget := config.get("budget"), int | float | None):
        raise UserError("In the node's config, budget must be a number.")
    credentials = Credentials.read(keys, "client") if keys else None
    if own_machine and ledger is None and budget is None:
        return Safeguards(credentials, own_machine=True)
    account = Ledger.of_site(folder.name, folder.path, ledger, budget)
    return Safeguards(credentials, account, own_machine, code_from_server=not own_machine)


def _state_folder(experiment: Experiment | None, state: _Folder, config: UserConfig) -> SiteFolder:
    name = str(config.get("name", ""))
    if not name and "partition-id" in config:
        place, names = int(config["partition-id"]), experiment and experiment.client_names
        name = names[place] if names and place < len(names) else f"client-{place}"
    everyone = [name, *((experiment and experiment.client_names) or ())]
    folder = config.get("state") or (state and client_folders(Path(state), everyone)[name])
    if not name or not folder:
        raise UserError('Give the SuperNode --node-config \'name="NAME" state="DIR"\'.')
    store = SiteFolder(Path(str(folder)), name)
    store.check_usable()
    return store


def app_around(reply: Callable[[Message, Context], Message]) -> ClientApp:
    app = ClientApp()
    for register in (app.query, app.train, app.evaluate):
        register()(reply)
    return app
