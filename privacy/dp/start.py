"""Which earlier run a private one may go on from."""

from pathlib import Path

from fedpareto.core.errors import UserError
from fedpareto.core.settings import Experiment
from fedpareto.core.stored_settings import read_stored


def require_private_start(experiment: Experiment, folder: Path) -> None:
    """Raise if the model in `folder` would carry exact rows into a run with ε."""
    privacy = experiment.privacy
    if privacy is None or not experiment.noisy or privacy.public_start:
        return
    earlier = read_stored(folder)
    from_seed = earlier.privacy is not None and earlier.privacy.noise_from_seed
    if not earlier.noisy or (from_seed and not privacy.noise_from_seed):
        raise UserError(
            f"start_from: {folder} was trained without differential privacy, so a model that "
            "goes on from it can give its rows away. If those rows are public, and none of "
            "this run's, say so in the agreed file with privacy.public_start = true."
        )
