"""Which objectives each client may hold, and which clients an experiment makes corrupt."""

from collections.abc import Sequence

from fedpareto.core.seeds import generator
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.sections import Shared


def assign(
    experiment: Experiment, clients: Sequence[str], objectives: Sequence[str]
) -> dict[str, list[str]]:
    """Return the matrix A as far as the settings fix it; a client's labels may narrow its row."""
    rule, size = experiment.data.assignment, len(objectives)
    if isinstance(rule, dict):
        chosen = [rule.get(client, []) for client in clients]
    elif rule in ("all", "per-client"):
        chosen = [list(objectives)] * len(clients)
    elif rule == "identity":
        chosen = [[objectives[at % size]] for at in range(len(clients))]
    else:
        # The first clients share out the objectives, so that each is held if the count allows.
        each, rng = max(round(rule * size), 1), generator(experiment.seed, "assignment")
        deck = rng.permutation(size).tolist()
        chosen = []
        for at in range(len(clients)):
            order = dict.fromkeys([*deck[at * each :], *rng.permutation(size).tolist()])
            chosen.append([objectives[index] for index in list(order)[:each]])
    only = {
        name: table.clients
        for name, table in experiment.objectives.items()
        if table.clients is not None
    }
    return {
        client: [name for name in objectives if name in held and client in only.get(name, [client])]
        for client, held in zip(clients, chosen, strict=True)
    }


def choose_corrupt(experiment: Shared, clients: Sequence[str]) -> set[str]:
    """Draw the attackers. At least one client stays honest."""
    if experiment.attack is None:
        return set()
    count = min(int(experiment.attack.fraction * len(clients) + 0.5), len(clients) - 1)
    drawn = generator(experiment.seed, "attackers").permutation(len(clients))[:count]
    return {clients[at] for at in drawn}
