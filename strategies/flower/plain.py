"""The algorithms for a Flower app that has its own ClientApp."""

import inspect
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from fedpareto.core import registry
from fedpareto.core.callback import Callback, numbers_in
from fedpareto.core.errors import NoQuorum, UserError, printable, suggest
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.conflicts import conflicts
from fedpareto.core.settings.export import changed, given, warnings_for
from fedpareto.core.settings.parts import UsersFunction
from fedpareto.core.settings.sections import Personal
from fedpareto.federation.cohorts.base import MODEL
from fedpareto.federation.state import ServerState
from fedpareto.strategies.base import algorithm_of
from fedpareto.strategies.multigradient import MultiGradient

from .plain_cohort import PlainCohort, ReplyKeys
from .plain_metrics import examples_in, mean_metrics
from .plain_model import PlainModel

log = logging.getLogger("flwr")  # `flwr run --stream` shows this one

FLOWERS_KEYWORDS = list(inspect.signature(FedAvg).parameters)
CLIENTS_WORK = {
    "sketch": "send sketches of their updates",
    "weights_first": "train on a weighted sum of their losses",
    "weigh_every": "train on a weighted sum of their losses",
    "privacy": "protect their updates before sending them",
}
"""Settings that the server cannot honour alone, and what clients would have to do."""


class PlainStrategy(FedAvg):
    """Samples and evaluates as Flower's FedAvg does, and lets an algorithm play each round.

    Flower's wrappers never call `start`, so a round goes only by what `configure_train` is given.
    """

    name: ClassVar[str]

    def __init__(self, **keywords: Any) -> None:
        several = issubclass(registry.load(registry.TABLES["strategy"][self.name]), MultiGradient)
        known = [*FLOWERS_KEYWORDS, "buffers", "lr", "optimizer", "aggregator"]
        known += ["objectives", "rounds", "rule", *registry.fields_of("rule")] * several
        known += ["lam"] * (not several) + [*registry.fields_of("aggregator")]
        for key in (key for key in keywords if key in CLIENTS_WORK):
            raise UserError(
                f"{key} needs clients that {CLIENTS_WORK[key]}, and your own ClientApp does not. "
                "Leave it out, or pass an Experiment and use fedpareto.client.client_app()."
            )
        for key in (key for key in keywords if key not in known):
            raise UserError(f"{type(self).__name__} takes no keyword {key}.{suggest(key, known)}")
        keywords = {key: value for key, value in keywords.items() if value is not None}
        keywords.setdefault("train_metrics_aggr_fn", mean_metrics)
        keywords.setdefault("evaluate_metrics_aggr_fn", mean_metrics)
        super().__init__(**{key: keywords.pop(key) for key in FLOWERS_KEYWORDS if key in keywords})
        self._objectives = _names("objectives", keywords.pop("objectives", ()), int(several))
        self._buffers = _names("buffers", keywords.pop("buffers", ()), 0)
        more = {"rounds": keywords.pop("rounds")} if "rounds" in keywords else {}
        if "lam" in keywords:
            more["personal"] = {"lambda": keywords.pop("lam")}
        if not several and keywords.get("aggregator", "mean") == "mean":
            keywords.setdefault("average", "rows")
        # The server cannot see the local steps. So Δ counts as one gradient, at a rate of 1.
        self._settings = Experiment(
            strategy={"name": self.name, **keywords}, local={"steps": 1, "lr": 1.0}, **more
        )
        if problems := list(conflicts(self._settings, self._objectives)):
            raise UserError(" ".join(problems))
        if self._settings.personal and self._settings.personal.lambda_ == "auto":
            raise UserError("lam must be a number, since your ClientApp trains the personal model.")
        for warning in warnings_for(self._settings):
            log.warning("%s", warning)
        self._ttl: float | None = None
        self._played: ServerState | None = None
        self._asked: PlainCohort | None = None
        self._watchers: list[Callback] = []

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._algorithm = algorithm = algorithm_of(self._settings)
        if (paced := algorithm.paced_by()) and "rounds" not in self._settings.model_fields_set:
            raise UserError(f"Inside a wrapper, {paced} needs the keyword rounds=num_rounds.")
        model = PlainModel(arrays, self._buffers)
        self._asked = cohort = PlainCohort(model, self._objectives, server_round, self._reading())
        if self._played is None or server_round == 1:
            self._played = cohort.setup.first_state()
            self._watchers = algorithm.callbacks(cohort.setup)
        for sampled in super().configure_train(server_round, arrays, config, grid):
            for group, key in cohort.groups.items():
                entries = {**config, **self._entries(key, config)}
                content = RecordDict()
                content[self.arrayrecord_key] = ArrayRecord(dict(arrays))
                content[self.configrecord_key] = ConfigRecord(entries)
                node, kind = sampled.metadata.dst_node_id, sampled.metadata.message_type
                cohort.asked.append(Message(content, node, kind, ttl=self._ttl, group_id=group))
        return list(cohort.asked)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        cohort, self._asked = self._asked, None
        if cohort is None or self._played is None:
            raise UserError("Each aggregate_train needs this strategy's configure_train before it.")
        if not cohort.asked:
            return None, None
        cohort.arrived, sent = replies, cohort.model.state
        state = replace(
            self._played, round=server_round, parameters=sent.parameters, buffers=sent.buffers
        )
        try:
            state, figures = self._algorithm.round(state, cohort)
            assert cohort.outcome is not None
            arrays = cohort.model.record(state.parameters, cohort.outcome.buffers)
        except (NoQuorum, OverflowError) as error:
            log.warning("Round %s does not count: %s", server_round, error)
            return None, None
        finally:
            for name, failure in cohort.failures.items():
                log.warning("Round %s leaves out %s: %s.", server_round, name, failure.reason)
        self._played = state
        idle = [name for name in self._objectives if name not in cohort.counted]
        line = {"round": server_round, "losses": cohort.outcome.losses, "idle": idle, **figures}
        warnings = [f"No node trained objective {name} in round {server_round}." for name in idle]
        warnings += [text for each in self._watchers for text in each.on_round(line).warnings]
        for warning in (*cohort.outcome.warnings, *warnings):
            log.warning("%s", warning)
        return arrays, MetricRecord({**self._train_metrics(cohort), **dict(numbers_in(figures))})

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        contents = []
        for reply in replies:
            try:
                if reply.has_error():
                    raise ValueError(printable(reply.error.reason or "it failed"))
                contents += [reply.content] * bool(examples_in(reply.content, self.weighted_by_key))
            except ValueError as error:
                node = reply.metadata.src_node_id
                log.warning("Evaluation %s leaves out node %s: %s.", server_round, node, error)
        return self.evaluate_metrics_aggr_fn(contents, self.weighted_by_key) if contents else None

    def summary(self) -> None:
        objectives = {"objectives": self._objectives} if self._objectives else {}
        log.info("\t├──> %r", given(self._settings.strategy) | objectives)
        super().summary()

    def _begin(self, rounds: int, timeout: float) -> None:
        """Take what only `start` knows. Requests expire when Flower stops waiting for them."""
        self._settings = changed(self._settings, rounds=max(rounds, 1))
        self._ttl = float(timeout) if timeout else None

    def _entries(self, key: str, config: ConfigRecord) -> dict[str, Any]:
        """What a request adds to the config. Without `lam`, a lambda of the user's own stands."""
        if key != MODEL:
            return {"objective": key}
        if self._settings.personal is None and "lambda" in config:
            return {}
        return {"lambda": (self._settings.personal or Personal.model_validate({})).lambda_}

    def _reading(self) -> ReplyKeys:
        """A user's own function may not read the losses at all, so it gets NaN for missing ones."""
        algorithm, reader = self._algorithm, None
        if isinstance(algorithm, MultiGradient) and algorithm.weighting.reads_losses():
            reader = None if isinstance(algorithm.weighting, UsersFunction) else algorithm.weighting
        part = algorithm.averaging if algorithm.averaging.reads_losses else reader
        return ReplyKeys(self.arrayrecord_key, self.weighted_by_key, part.label if part else None)

    def _train_metrics(self, cohort: PlainCohort) -> dict[str, Any]:
        """The nodes' metrics over all replies, as FedAvg gives them, and for each objective."""
        contents = [content for replies in cohort.counted.values() for content in replies]
        metrics = dict(self.train_metrics_aggr_fn(contents, self.weighted_by_key))
        for name in (name for name in self._objectives if name in cohort.counted):
            means = mean_metrics(cohort.counted[name], self.weighted_by_key)
            metrics |= {f"{key}/{name}": mean for key, mean in means.items()}
        return metrics


def _names(keyword: str, listed: Any, least: int) -> Sequence[str]:
    names = list(listed) if isinstance(listed, Iterable) and not isinstance(listed, str) else [0]
    if not all(isinstance(n, str) for n in names) or not least <= len(set(names)) == len(names):
        raise UserError(f'{keyword} must list names, each once, as in {keyword}=["a", "b"].')
    return [str(name) for name in names]
