"""The kinds of objective, by the names that an experiment and a stored task use."""

from fedpareto.core.registry import register

LABEL_KINDS = {
    "binary": "objectives.kinds.binary:Binary",
    "multiclass": "objectives.kinds.multiclass:Multiclass",
    "regression": "objectives.kinds.regression:Regression",
    "survival": "objectives.kinds.survival:Survival",
}
"""What a table's label can be. A draft takes the first kind that is `drafted_for` a column."""

OWN = "custom"
UNLABELLED_KINDS = {
    OWN: "objectives.kinds.own:Own",
    "fonseca-fleming": "objectives.kinds.synthetic:FonsecaFleming",
    "point-estimation": "objectives.kinds.synthetic:PointEstimation",
}
"""The objectives whose loss reads a whole batch, and no column of labels."""

register("label", LABEL_KINDS)
register("objective", LABEL_KINDS | UNLABELLED_KINDS)
