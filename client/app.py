"""The ClientApp, and how a Flower node tells it who it is."""

import functools
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedpareto.core.errors import UserError
from fedpareto.core.names import folder_name
from fedpareto.core.settings import Experiment
from fedpareto.data.sources import Access

from .responder import Responder
from .site import Host, Permissions
from .state import StateFolder

log = logging.getLogger(__name__)


def client_app(
    experiment: Experiment | None = None, state: str | os.PathLike[str] | None = None
) -> ClientApp:
    """Return the ClientApp for Flower's own runtimes.

    A node's config gives its `name` and its `state` folder, and may give `data`, `allow` (import
    paths, separated by commas) and `allow-attack`, as `fedpareto client` takes them.

    Args:
        experiment: The operator's own experiment. Its files and code are allowed, and a node
            with no name is the client at its `partition-id`.
        state: A folder in which nodes with no `state` of their own each get one.
    """

    @functools.cache
    def host(data: str, allow: str, allow_attack: bool) -> Host:
        own = Permissions.granted_by(experiment) if experiment else Permissions()
        return Host(
            replace(
                own,
                access=Access(Path(data)) if data else own.access,
                allow=allow.replace(",", " ").split(),
                allow_attack=own.allow_attack or allow_attack,
            )
        )

    responders: dict[tuple[int, int], Responder] = {}

    def responder_for(context: Context) -> Responder:
        key, config = (context.run_id, context.node_id), context.node_config
        if key not in responders:
            name = str(config.get("name", ""))
            if not name and "partition-id" in config:
                place, names = int(config["partition-id"]), experiment and experiment.client_names
                name = names[place] if names and place < len(names) else f"client-{place}"
            folder = config.get("state") or (state and Path(state, folder_name(name)))
            if not name or not folder:
                raise UserError('Give the SuperNode --node-config \'name="NAME" state="DIR"\'.')
            store = StateFolder(Path(str(folder)), name)
            store.check_usable()
            data, allow = (str(config.get(option, "")) for option in ("data", "allow"))
            responders[key] = Responder(
                name, host(data, allow, config.get("allow-attack") is True), store
            )
        return responders[key]

    def reply(message: Message, context: Context) -> Message:
        responder = responder_for(context)
        answer = responder.reply(message)
        if responder.refusal:
            log.error("%s cannot join: %s", responder.name, responder.refusal)
        return answer

    return app_around(reply)


def app_around(reply: Callable[[Message, Context], Message]) -> ClientApp:
    app = ClientApp()
    for register in (app.query, app.train, app.evaluate):
        register()(reply)
    return app
