"""The table of attacks, by the names that an experiment uses."""

from fedpareto.core.registry import register

ATTACKS = {
    "labels": "training.attacks:LabelAttack",
    "noise": "training.attacks:NoiseAttack",
    "replacement": "training.attacks:ReplacementAttack",
}

register("attack", ATTACKS, users_own="training.attacks:OwnAttack")
