"""A fairness objective on the same output that predicts the disease."""

import torch

from fedpareto import Objective

SEX = 1  # the feature's place in data.features; once standardised, it is above 0 for men


def gap(output, batch):
    """How much higher the mean predicted risk is for men than for women."""
    x, _labels = batch
    risk, men = torch.sigmoid(output["disease"][:, 0]), (x[:, SEX] > 0).float()
    both = (men.sum() > 0) & (men.sum() < len(men))
    means = [(risk * group).sum() / group.sum().clamp(min=1) for group in (men, 1 - men)]
    return (means[0] - means[1]) * both


parity = Objective(
    loss=lambda output, batch: 10 * gap(output, batch) ** 2,
    metrics={"gap": lambda output, batch: gap(output, batch).abs()},
    lower_is_better=["gap"],
    outputs=0,  # no head of its own
)
