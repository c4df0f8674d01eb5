"""What sketched rounds save, and what they cost in loss."""

import statistics

import fedpareto

from .measuring import EXAMPLES


def main():
    print(f"\n{'40 objectives':16}{'parameters':>12}{'upload, MB':>12}{'mean test loss':>16}")
    figures = []
    for sketch in (0, 2048):
        experiment = fedpareto.Experiment(
            EXAMPLES / "forty-objectives.toml", model={"hidden": [900]}, strategy={"sketch": sketch}
        )
        run = fedpareto.run(experiment, quiet=True)
        size = sum(parameter.numel() for parameter in run.model.parameters())
        upload = run.summary["upload_bytes"] / 1e6
        loss = statistics.fmean(o["test"]["loss"]["pooled"] for o in run.summary["global"].values())
        print(f"{f'sketch = {sketch}':16}{size:12,}{upload:12,.1f}{loss:16.5f}")
        figures.append((upload, loss))
    (whole, exact), (sketched, near) = figures
    print(f"{whole / sketched:.1f} times less upload; the loss changes by {near / exact - 1:+.2%}")
