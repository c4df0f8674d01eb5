"""Real sites' handlers in this process, behind a Grid that a test can tamper with."""

from dataclasses import replace
from pathlib import Path

from flwr.app import Message

from fedpareto.client.agreement import Agreement
from fedpareto.client.home import SiteFolder
from fedpareto.client.site_handler import SiteHandler
from fedpareto.core.credentials import Credentials
from fedpareto.core.errors import UserError
from fedpareto.core.protocol import encoding, flower
from fedpareto.data.sources import Access
from fedpareto.privacy.safeguards import Safeguards
from fedpareto.server.credentials.provision import provision
from fedpareto.server.folder import RunFolder
from fedpareto.server.serving import serve
from fedpareto.training.site import Host, Permissions


def site(name, data=None, agreed=None, state="state", **options):
    """Without an agreement or safeguards, it is like the clients that `run` starts."""
    (folder := SiteFolder(Path(state, name), name)).check_usable()
    real = agreed is not None or "safeguards" in options
    access = Access(data and Path(data), reader="site" if real else "owner")
    host = Host(Permissions(access, allow_attack=True))
    options.setdefault("safeguards", Safeguards(own_machine=not real))
    return SiteHandler(folder, host, agreed and Agreement(Path(agreed)), **options)


def sites_of(experiment, **options):
    return [
        site(name, experiment.data.files.get(name), **options) for name in experiment.client_names
    ]


def with_keys(handlers, folder="keys"):
    """Give the sites credentials from one authority, which is made on the first call."""
    if not Path(folder).exists():
        provision(Path(folder), ["localhost"], [handler.name for handler in handlers])
    for handler in handlers:
        keys = Credentials.read(Path(folder, "clients", handler.name), "client")
        handler.safeguards = replace(handler.safeguards, credentials=keys)
    return handlers


def ask(handler, request):
    """Return a site's reply to a request, or the reason that it gave for failing."""
    SiteGrid([])  # lets Flower make messages
    reply = handler.reply(Message(encoding.encode(request), 2, "query"))
    return reply.error.reason if reply.has_error() else reply.content


class SiteGrid(flower.NamedGrid):
    """`tamper(name, request, reply)` returns the reply that arrives, or None for a timeout.

    With `strict`, a site's refusal ends the run, where a real server would wait for that site.
    """

    def __init__(self, handlers, tamper=lambda name, request, reply: reply, strict=True):
        super().__init__()
        self.handlers, self.tamper, self.strict = dict(enumerate(handlers, 2)), tamper, strict
        self.requests, self.dismissed = [], {}

    def get_node_ids(self):
        return list(self.handlers)

    def name_of(self, node_id):
        return self.handlers[node_id].name

    def dismiss(self, node_id, reason):
        self.dismissed[self.handlers.pop(node_id).name] = reason

    def send_and_receive(self, messages, *, timeout=None):
        for message in messages:
            handler = self.handlers[message.metadata.dst_node_id]
            self.requests.append(
                (handler.name, request := encoding.decode_request(message.content))
            )
            reply = handler.reply(message)
            if self.strict and handler.refusal:
                raise UserError(str(handler.refusal))
            if (reply := self.tamper(handler.name, request, reply)) is not None:
                yield reply


def deploy(experiment, grid, out="run", resume=False, callbacks=(), **options):
    with RunFolder.claim(Path(out), experiment, resume=resume) as folder:
        serve(experiment, grid, folder, callbacks, **options)
    return RunFolder(Path(out)).summary()
