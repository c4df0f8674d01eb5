"""What a site brings to a run, and the jobs that it refuses whatever the server says."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedpareto.core.credentials import Credentials, fingerprint, name_in
from fedpareto.core.errors import NotAgreed
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.private import opening_conflicts
from fedpareto.core.settings.sections import Shared
from fedpareto.privacy.dp.ledger import Ledger


@dataclass(frozen=True)
class Safeguards:
    """A client that `run` starts on its user's `own_machine` needs none of them.

    On Flower's runtime, a site runs `code_from_server`. A simulated site has no Safeguards at all.
    """

    credentials: Credentials | None = None
    ledger: Ledger | None = None
    own_machine: bool = False
    code_from_server: bool = False

    @property
    def list_of_folders(self) -> Path | None:
        """The file, beside the ledger, that lists the state folders which the site has used."""
        return self.ledger.path.with_suffix(".folders") if self.ledger else None

    def admit(self, job: ClientJob, agreed: Sequence[Experiment]) -> None:
        """Raise unless the site may take the job, which matches these `agreed` experiments."""
        for conflict in opening_conflicts(job, simulated=False, real_sites=not self.own_machine):
            raise NotAgreed(conflict)
        if self.own_machine:
            return
        if job.data.is_own and not agreed:
            raise NotAgreed(
                "This job reads the site's own data, and the site has agreed to no experiment. "
                "Read the consortium's file, and start the client with --agreed EXPERIMENT.toml "
                '(on a SuperNode, agreed="PATH").'
            )
        if self.ledger and self.ledger.budget is not None and not job.noisy:
            raise NotAgreed(
                "This site has a --budget, and so takes only jobs with privacy.epsilon."
            )
        if job.data.is_own and not job.noisy and not any(own.trusts_server for own in agreed):
            raise NotAgreed(
                "This job has no privacy.epsilon, so the server could work out this site's rows. "
                "If the site trusts it not to, put trusted_server = true under [privacy] in the "
                "agreed file."
            )
        if job.masked and self.credentials is None:
            raise NotAgreed(
                "A secure sum needs signed keys, or the server could pose as the other sites. "
                'Use --credentials in place of --insecure (on a SuperNode, credentials="DIR").'
            )
        self.require_own_key(job)

    def require_own_key(self, job: Shared) -> None:
        """Raise if the job pins another key for this site. The others would trust that one."""
        if self.credentials is None or not (job.masked and job.privacy and job.privacy.peers):
            return
        certificate = self.credentials.parsed
        name = name_in(certificate)
        own = fingerprint(certificate.public_key())
        if name not in job.privacy.peers:
            raise NotAgreed(f"privacy.peers pins no key for {name}, whose credentials these are.")
        if job.privacy.peers[name] != own:
            raise NotAgreed(
                f"privacy.peers pins another key for {name} than this site's own, which is {own}. "
                "Whoever holds that key could pose as this site. Tell the other sites."
            )
