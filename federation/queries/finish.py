"""The last exchange of a run: a site is handed the final model."""

from fedpareto.core.protocol.messages import Finish, Finished
from fedpareto.federation.participant import Participant
from fedpareto.federation.terms import Terms
from fedpareto.privacy.answers import Disclosure, UnderMasks, UnderNoise
from fedpareto.privacy.dp.noise import SecretNoise
from fedpareto.training.failures import failing_here

from .base import MODEL_FIELDS, Query, Sender, Verdicts, fold_verdicts
from .residuals import RESIDUALS


class FinishQuery(Query[Finish], UnderMasks, UnderNoise):
    request = Finish
    servers_choices = (*MODEL_FIELDS, "thresholds", "doubts")  # they only say what the site stores
    serves_scoring = True
    discloses = Disclosure(Finished, "finished", "that the final model has arrived")
    discloses_noisy = discloses

    def verdicts(self, request: Finish, terms: Terms) -> Verdicts:
        return fold_verdicts(request, terms) | {
            "round": terms.has_round(request.round),
            "closing": request.closing is None or RESIDUALS.is_asked(terms.protection),
        }

    def answer(self, request: Finish, site: Participant) -> Finished:
        return site.client(request).close(site.with_own_closing(request))

    def answer_masked(self, request: Finish, site: Participant) -> Finished:
        return site.keep_warnings(self.answer(request, site))

    def answer_noisy(self, request: Finish, site: Participant, noise: SecretNoise) -> Finished:
        with failing_here("Storing the final models", noisy=True):
            site.keep_warnings(self.answer(request, site))
        return Finished()

    def check(self, request: Finish, reply: Finished, sender: Sender) -> None:
        """The reply holds only warnings, and its type limits those."""
