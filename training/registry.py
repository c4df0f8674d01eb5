"""The tables of local updates and of attacks, by the names that an experiment uses."""

from fedpareto.core.registry import register

UPDATES = {
    "fedprox": "training.updates.proximal:Proximal",
    "scaffold": "training.updates.scaffold:Scaffold",
}
"""Each of these names is also a strategy: FedAvg, with that update at the clients."""

ATTACKS = {
    "labels": "training.attacks:LabelAttack",
    "noise": "training.attacks:NoiseAttack",
    "replacement": "training.attacks:ReplacementAttack",
}

register("update", UPDATES)
register("attack", ATTACKS, users_own="training.attacks:OwnAttack")
