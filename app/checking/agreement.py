"""What `fedpareto check` shows of an agreement: its code, and whether it pins this site's key."""

from pathlib import Path

from fedpareto.client.agreement import code_of
from fedpareto.core.errors import printable
from fedpareto.core.settings import Experiment
from fedpareto.report.terminal import say


def show_code(experiment: Experiment, credentials: Path | None, site: str | None) -> None:
    """Equal codes prove the pinned keys only if each site has seen that its own is right."""
    peers = experiment.privacy.peers if experiment.privacy else {}
    if peers and credentials:
        from fedpareto.core.credentials import Credentials
        from fedpareto.privacy.safeguards import Safeguards

        Safeguards(Credentials.read(credentials, "client")).require_own_key(experiment)
        say("The file pins this site's own key.")
    elif peers:
        pinned = f" For {site} it has {peers[site]}." if site in peers else ""
        advice = "Before you rely on the code, add --credentials DIR to see that your own is right."
        say(printable(f"The file pins the sites' keys.{pinned} {advice}"))
    say(f"The code of this agreement is {code_of(experiment)}. Compare it with the other sites'.")
