"""Warnings about a finished run's results, each with its mend."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedpareto.core.callback import Callback, Line, Verdict
from fedpareto.core.errors import listing
from fedpareto.core.settings import Experiment
from fedpareto.core.storage import read_json
from fedpareto.core.task import Task
from fedpareto.data.policy import DataPolicy
from fedpareto.federation.evaluation import by_label
from fedpareto.objectives.doubts import doubts_in_words
from fedpareto.objectives.kinds import label_kind_of
from fedpareto.objectives.scores import beats_a_constant

TRIAL_ROUNDS = 10
"""A shorter run only tries the set-up, so it goes unjudged unless it has baselines."""
RISE, FALL = 0.03, 0.01
WORTH_MORE_ROUNDS = 0.01
"""A table's losses are on a scale of about 1, and so a smaller fall is not worth another run."""
JITTER = 0.1
"""A loss that is still improving may end this much above a lucky round just before."""
CLEAR_OF_NOISE, HARDLY = 5, 0.05
NEARLY_PERFECT = 0.999


@dataclass(frozen=True)
class ResultReview(Callback):
    """Judges a run's curves and, on tables, the counts of its last evaluation in `scores`."""

    experiment: Experiment
    task: Task
    scores: Path

    def on_end(self, history: Sequence[Line], summary: Mapping[str, Any]) -> Verdict:
        history = [by_label(line) for line in history]
        summary = by_label(summary)
        trial = len(history) < TRIAL_ROUNDS and not self.experiment.site_baselines
        attacked = self.experiment.attack and self.experiment.attack.fraction
        if (trial and not self.experiment.only_scores) or attacked:
            return Verdict()
        if not DataPolicy.of(self.experiment).tells_exact_figures:
            doubts = doubts_in_words(summary.get("doubts", {}))
            return Verdict(warnings=[*doubts, *self._hardly_predicted()])
        model = "global" if summary["global"] else "personal"
        warnings = list(self._trends(history, model, summary.get("kept_round")))
        if self.task.features is not None and self.scores.exists():
            curves = read_json(self.scores).get("curves", {}).get(model, {})
            warnings += self._uses(summary[model], curves, summary.get("starved", ()))
        return Verdict(warnings=warnings)

    def _hardly_predicted(self) -> Iterator[str]:
        """Name the classes that clearly have test rows, and next to no right answers."""
        stored = read_json(self.scores).get("curves", {}) if self.scores.exists() else {}
        missed = []
        for name, counts in stored.get("global", {}).items():
            classes = self.task.specs[name].classes
            for label, rows, hits in zip(classes, counts["totals"], counts["hits"], strict=True):
                if rows > CLEAR_OF_NOISE * counts.get("noise", 0) and hits < HARDLY * rows:
                    missed.append(f"{label!r} for {name}")
        if missed:
            yield (
                f"The shared model hardly ever predicts the class {listing(missed, 20)}. Go by the "
                "predicted probabilities, or give a binary objective a lower threshold."
            )

    def _trends(self, history: Sequence[Line], model: str, kept: int | None) -> Iterator[str]:
        """Keeping the best round mends a rise. If that is the last, more rounds may still help."""
        if kept not in (None, len(history)):
            return
        rising, unlearned, falling = dict[str, int](), dict[str, int](), []
        is_steered = bool(dict(self.experiment.strategy).get("preference"))
        for name in self.task.specs:
            train, test = (_losses(history, model, name, split) for split in ("train", "test"))
            curve = test or train
            earlier = [loss for round, loss in curve.items() if round <= 0.8 * len(history)]
            improving = bool(earlier) and _last(curve) < (1 - FALL) * min(earlier)
            most = 1 + (JITTER if improving else RISE)
            if test and _last(test) > most * test[best := min(test, key=test.__getitem__)] >= 0:
                both = best in train and _last(train) > (1 + RISE) * train[best] >= 0
                is_traded = is_steered and best in train and _last(train) > train[best]
                if not is_traded:
                    (unlearned if both else rising)[name] = best
            elif improving and min(earlier) - _last(curve) > WORTH_MORE_ROUNDS:
                falling.append(name)
        if rising and kept is None:
            yield (
                f"The test loss is rising for {_since(rising)}: the model is learning its training "
                'rows by heart. Set keep = "best" with data.validation_fraction = 0.15, or lower '
                "rounds."
            )
        if unlearned and kept is None:
            yield (
                f"The test loss is rising for {_since(unlearned)}, and so is the training loss: "
                "the model is losing what it had learned. Leave out any label that it cannot "
                'predict, lower the weight decay or the learning rate, or set keep = "best" with '
                "data.validation_fraction = 0.15."
            )
        can_go_on = self.task.features is not None and not self.experiment.model.is_additive
        if falling and can_go_on:
            yield f"The model is still improving at the end, for {listing(falling)}. Raise rounds."

    def _uses(
        self, figures: Mapping[str, Any], curves: Mapping[str, Any], starved: Sequence[str]
    ) -> Iterator[str]:
        useless = []
        perfect = []
        partial = []
        uncounted = []
        unpredicted_by_mend: dict[str, list[str]] = {}
        for name, counts in curves.items():
            spec = self.task.specs[name]
            kind = label_kind_of(spec)
            split = counts["split"]
            pooled = {metric: of["pooled"] for metric, of in figures[name][split].items()}
            if not beats_a_constant(spec, pooled, counts):
                useless.append(name)
            if (
                split == "test"
                and pooled.get(kind.headline, 0) > NEARLY_PERFECT
                and name not in useless
            ):
                perfect.append(name)
            if counts.get("withheld"):
                partial.append(f"{name} ({counts['withheld']:,} of {counts['rows']:,} rows)")
            told = counts["rows"] - counts.get("withheld", 0)
            if sum(counts["totals"]) < told and not all(counts["totals"]):
                uncounted.append(name)
            columns = map(sum, zip(*counts.get("confusion", ()), counts["hits"], strict=True))
            guesses = list(columns)
            for label, rows, guessed in zip(spec.classes, counts["totals"], guesses, strict=True):
                if rows and not guessed:
                    mend = kind.mend_for_unpredicted_class
                    unpredicted_by_mend.setdefault(mend, []).append(f"{label!r} for {name}")
        if perfect and not self.experiment.data.known_in_advance:
            yield (
                f"The model is nearly never wrong about {listing(perfect)}. Make sure that no "
                "feature is only known after the outcome. `fedpareto check` at each site looks "
                "for such a feature."
            )
        if partial:
            yield (
                "The figures that count classes or events leave out some sites for "
                f"{listing(partial)}. A site with fewer than data.min_count rows of a kind tells "
                "no counts."
            )
        if uncounted:
            yield (
                f"No site has enough rows to count some classes of {listing(uncounted)}. So there "
                "is no balanced accuracy, and the model may never predict those classes."
            )
        yield from _no_better_than_a_constant(
            [name for name in useless if name in starved],
            "The rule gave that label too little weight, so the data may not be at fault.",
        )
        yield from _no_better_than_a_constant(
            [name for name in useless if name not in starved],
            "Add features that bear on the label, or more rows, or leave it out.",
        )
        for mend, classes in unpredicted_by_mend.items():
            yield f"The model never predicts the class {listing(classes, 20)}. {mend}"


def _no_better_than_a_constant(labels: Sequence[str], cause: str) -> Iterator[str]:
    if labels:
        yield (
            f"The model is no better than a constant for {listing(labels, 50)}, as far as these "
            f"rows can show. Do not use those predictions. {cause}"
        )


def _losses(history: Sequence[Line], model: str, name: str, split: str) -> dict[int, float]:
    found = ((line["round"], line.get(model, {}).get(name, {}).get(split)) for line in history)
    return {round: figures["loss"]["pooled"] for round, figures in found if figures}


def _since(rounds: Mapping[str, int]) -> str:
    return listing(f"{name} (since round {round})" for name, round in rounds.items())


def _last(curve: Mapping[int, float]) -> float:
    return curve[max(curve)]
