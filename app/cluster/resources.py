"""How many workers a cluster has room for, and what each asks Ray for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedpareto.core.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Slots:
    """A cluster has room for `count` workers with so many cores and cards each."""

    count: int
    num_cpus: int
    num_gpus: int


def slots_on(nodes: Sequence[Mapping[str, float]], device: str, threads: int) -> Slots:
    """Go by each node's resources, as Ray lists them. A worker on a GPU gets a whole card.

    Ray hides the cards from a worker that asks for none.
    """
    if device.startswith("cuda:"):
        raise UserError(
            f'On a cluster, Ray chooses the cards. Set device to "cuda", not "{device}".'
        )
    with_cores = [node for node in nodes if node.get("CPU", 0) >= 1]
    with_cards = [node for node in with_cores if node.get("GPU", 0) >= 1]
    if not with_cores:
        raise UserError("No node of the cluster has a core for workers. Add one with `ray start`.")
    if device == "cuda" and not with_cards:
        raise UserError('device is "cuda", and no node of the cluster has a GPU. Use "auto".')
    on_cards = device != "cpu" and bool(with_cards)
    usable = with_cards if on_cards else with_cores
    threads = min(threads, int(max(node["CPU"] for node in usable)))
    counts = [int(node["CPU"] // threads) for node in usable]
    if on_cards:
        counts = [min(count, int(node["GPU"])) for count, node in zip(counts, usable, strict=True)]
    return Slots(count=sum(counts), num_cpus=threads, num_gpus=int(on_cards))
