"""A site is handed the task and the first model, and says which objectives it holds."""

from fedpareto.core.protocol.limits import require
from fedpareto.core.protocol.messages import Join, Joined
from fedpareto.core.settings import Experiment
from fedpareto.federation.participant import Participant
from fedpareto.federation.roles import assign, choose_corrupt
from fedpareto.federation.terms import Terms
from fedpareto.privacy.answers import Disclosure, UnderMasks, UnderNoise
from fedpareto.privacy.dp.noise import SecretNoise

from .base import Query, Sender, Verdicts


class JoinQuery(Query[Join], UnderMasks, UnderNoise):
    request = Join
    servers_choices = ("parameters", "buffers", "frozen", "earlier_runs")
    serves_scoring = True
    discloses = Disclosure(
        Joined, "joined", "the number of training rows, in all and with each label"
    )
    discloses_noisy = Disclosure(Joined, "joined", "the site's size, as the experiment declares it")

    def verdicts(self, request: Join, terms: Terms) -> Verdicts:
        if request.task != terms.trained:
            terms.require_schema(request.task, thresholds=True)
        return {
            "task": True,
            "is_resplit": not (request.is_resplit and terms.protection.is_binding),
            "assigned": _is_assigned(request.assigned, list(request.task.specs), terms),
            "corrupt": request.corrupt in _may_be_corrupt(terms),
        }

    def answer(self, request: Join, site: Participant) -> Joined:
        return site.join(request).joined()

    def answer_masked(self, request: Join, site: Participant) -> Joined:
        return site.keep_warnings(self.answer(request, site))

    def answer_noisy(self, request: Join, site: Participant, noise: SecretNoise) -> Joined:
        site.keep_warnings(self.answer(request, site))
        return site.noisy_client().joined()

    def check(self, request: Join, reply: Joined, sender: Sender) -> None:
        sender.require_name(reply.name)
        require(set(reply.reach) == set(reply.labelled) <= set(request.assigned), "objectives")
        require(all(rows <= reply.rows for rows in reply.labelled.values()), "row counts")
        slots = range(len(request.task.layout.parameters.slots))
        require(all(at in slots for reach in reply.reach.values() for at in reach), "parameters")


def _is_assigned(assigned: list[str], objectives: list[str], terms: Terms) -> bool:
    """A protected site holds just what the agreed file gives it, and any other at most that."""
    allowed = [name for name in objectives if name in assigned and _may_hold(name, terms)]
    if assigned != allowed:
        return False
    names = terms.job.client_names or [terms.name]
    if not (terms.protection.is_binding and terms.agreed and terms.name in names):
        return True

    def implies(experiment: Experiment) -> bool:
        rule = experiment.data.assignment
        by_place = rule != "all" and not isinstance(rule, dict)
        if "data.assignment" in experiment.may_vary or (by_place and not terms.job.client_names):
            return True
        return assigned == assign(experiment, names, objectives)[terms.name]

    return any(map(implies, terms.agreed))


def _may_hold(objective: str, terms: Terms) -> bool:
    def allows(experiment: Experiment) -> bool:
        table = experiment.objectives.get(objective)
        if table and table.clients is not None and terms.name not in table.clients:
            return False
        rule = experiment.data.assignment
        if not isinstance(rule, dict) or "data.assignment" in experiment.may_vary:
            return True
        return objective in rule.get(terms.name, ())

    return not terms.agreed or any(map(allows, terms.agreed))


def _may_be_corrupt(terms: Terms) -> tuple[bool, ...]:
    job = terms.job
    if not (job.attack and job.attack.fraction):
        return (False,)
    if terms.protection.is_binding and job.client_names:
        return (terms.name in choose_corrupt(job, job.client_names),)
    return False, True
