"""What `fedpareto check` says of a private run's guarantee."""

from fedpareto.core.errors import printable
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings import Experiment
from fedpareto.privacy.guarantee import guarantee_of
from fedpareto.privacy.words import in_words, unprotected

from .terminal import say


def show_privacy(experiment: Experiment) -> None:
    if experiment.data.is_own and not (experiment.noisy or experiment.trusts_server):
        say(
            "A real site refuses this job until its agreed file sets privacy.epsilon, or "
            "privacy.trusted_server = true. A run on one machine needs neither."
        )
    if not experiment.private:
        return
    figures = guarantee_of(ClientJob.of(experiment))
    say(printable(" ".join(in_words(figures))))
    if experiment.noisy and not experiment.model.is_additive:
        say(
            f"The noise is σ = {figures['noise_multiplier']:g} times the clipping bound, in each "
            f"of {figures['steps']:,} steps. A step samples each {printable(figures['unit'])} with "
            f"a chance of {figures['rate']:.3g}."
        )
    if experiment.shares_noise and experiment.privacy and not experiment.privacy.peers:
        say(
            "Real sites refuse this job until their keys are pinned, by `fedpareto provision "
            "--experiment`. A run on one machine needs no keys."
        )
    say(f"Not protected: {'; '.join(unprotected(figures))}.")
