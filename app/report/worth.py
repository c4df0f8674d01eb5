"""Was it worth it? A finished run on tables, held against its baselines."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

from fedpareto.core.errors import listing
from fedpareto.core.schema import ObjectiveSpec
from fedpareto.core.storage import read_json
from fedpareto.core.stored_settings import read_stored
from fedpareto.core.task import Task
from fedpareto.federation.evaluation import by_label
from fedpareto.objectives.gains import HEADLINE
from fedpareto.objectives.scores import beats_a_constant
from fedpareto.server.folder import SCORES, TASK
from fedpareto.server.summary import absences_in_words

from .gains import (
    FEWEST_ROWS,
    MEANINGS,
    SMALL,
    Comparison,
    Finding,
    Gain,
    fixed,
    gain_text,
    metric_name,
)
from .outcome import has_site_baselines

MOST_SITES, FAR = 40, 0.15
GROUPS = {
    Finding.BETTER: "Better with the shared model",
    Finding.WORSE: "Worse with the shared model",
    Finding.NO_GAIN: "No gain on any label",
    Finding.UNCLEAR: "Can't tell: it could be better or worse",
    Finding.TOO_FEW: "Too few test rows to tell",
}


@dataclass(frozen=True)
class Answer:
    """The answer in a word or two, the reason for it, and what a site should do."""

    word: str
    tone: Finding
    reason: str
    advice: str


@dataclass(frozen=True)
class Worth:
    """The comparisons of a run, by label and by site.

    `together` has each label's figures over all sites' rows at once. `new` has, for each site,
    the useful labels that the global model predicts and that the site did not train on.
    `absences` says who missed how many rounds, and `unscored` lists the sites that missed the end.
    """

    split: str
    labels: list[Comparison]
    together: list[Comparison]
    sites: dict[str, list[Comparison]]
    new: dict[str, list[str]]
    absences: str = ""
    unscored: Sequence[str] = ()

    @property
    def answer(self) -> Answer:
        if self.unscored:
            reason = f"the figures leave out {listing(self.unscored)}. {self.absences}".strip()
            advice = "They hold for the other sites. To judge all, train again with every site."
            return Answer("Incomplete", Finding.UNCLEAR, reason, advice)
        if self.split != "test":
            reason = "there are no test rows, and training rows flatter every model."
            return Answer("Unknown", Finding.UNCLEAR, reason, "Set data.folds = 5.")
        if all(label.alone is None for label in self.labels):
            reason = "no site's own model was scored."
            return Answer("Unknown", Finding.UNCLEAR, reason, 'Add "alone" to baselines.')
        return answer_of(self.labels)

    @property
    def legend(self) -> str:
        metrics = {label.metric for label in self.labels}
        return " ".join(
            [
                "A constant gives every row the same answer. Alone is the better of a linear and",
                "an additive model of a site's own rows.",
                "The gain is shared minus alone, within each site; the truth is likely",
                f'to lie in its 95% interval. "No gain" means less than {SMALL}.',
                *(text for metric, text in MEANINGS.items() if metric in metrics),
            ]
        )

    def groups(self) -> Iterator[tuple[str, str, list[str]]]:
        """Sort the sites by what they found, into a kind, a title and lines of text.

        A site that wins on one label and loses on another is named twice.
        """
        named: dict[Finding, list[str]] = {finding: [] for finding in GROUPS}
        for site, comparisons in self.sites.items():
            found = {comparison.finding for comparison in comparisons}
            for clear in found & {Finding.BETTER, Finding.WORSE}:
                which = [c for c in comparisons if c.finding is clear]
                detail = f" {gain_text(which[0].gain)}" * (len(which) == 1)
                named[clear].append(f"{site} on {listing((c.label for c in which), 3)}{detail}")
            if not found & {Finding.BETTER, Finding.WORSE}:
                named[found.pop() if len(found) == 1 else Finding.UNCLEAR].append(site)
        for finding, sites in named.items() if self.sites else ():
            title = f"{GROUPS[finding]} ({len(sites)} of {len(self.sites)})"
            clear_cut = finding in (Finding.BETTER, Finding.WORSE)
            if sites:
                yield (
                    finding.name,
                    title,
                    _cut(sites) if clear_cut else [listing(sites, MOST_SITES)],
                )
            elif clear_cut:
                yield "NONE", f"No site is clearly {finding.value} off", []
        if self.unscored:
            title = f"Absent at the end, so not judged ({len(self.unscored)})"
            yield Finding.UNCLEAR.name, title, [listing(self.unscored, MOST_SITES)]
        alike: dict[tuple[str, ...], list[str]] = {}
        for site, labels in self.new.items():
            alike.setdefault(tuple(labels), []).append(site)
        if news := [f"{listing(sites)}: {listing(labels, 6)}" for labels, sites in alike.items()]:
            yield "NEW", f"Can now predict a label that it lacks ({len(self.new)})", _cut(news)

    def discrepancies(self) -> Iterator[str]:
        """Explain the averages that one site sways, or that all rows together do not bear out."""
        if swayed := [text for label in self.labels if (text := self._swayed(label))]:
            yield f"One site accounts for most of the gain on {listing(swayed, 3)}."
        apart = [
            f"{whole.label} has {fixed(whole.shared)} shared and {fixed(whole.alone)} alone"
            for whole, label in zip(self.together, self.labels, strict=True)
            if abs((whole.shared or 0) - (label.shared or 0)) > FAR
        ]
        if apart:
            yield (
                "These figures are averages over sites, and a site with few rows can sway them."
                f" On all sites' rows together, {listing(apart, 3)}."
            )

    def _swayed(self, label: Comparison) -> str | None:
        """Name the site without which a clear gain would be halved, and too small to count."""
        gains = {
            site: c.gain
            for site, found in self.sites.items()
            for c in found
            if c.label == label.label and c.gain
        }
        if not label.gain or label.finding is not Finding.BETTER or len(gains) < 2:
            return None
        weights = {site: _weight(gain) for site, gain in gains.items() if _weight(gain)}
        top = max(weights, key=lambda site: weights[site] * gains[site]["gain"])
        del weights[top]
        if not weights:
            return f"{label.label} (only {top} has enough rows of each class)"
        rest = fmean([gains[site]["gain"] for site in weights], list(weights.values()))
        small = rest < min(SMALL, label.gain["gain"] / 2)
        return f"{label.label} ({rest:+.3f} without {top})" if small else None

    @property
    def caution(self) -> str:
        return (
            "With no real difference, 1 interval in 20 would still look better or worse. "
            f"A finding needs {FEWEST_ROWS} test rows, and as many of each class."
        )

    def label_table(self) -> tuple[list[str], list[list[str]]]:
        header = ["label", "measure", *_TITLES]
        return header, [[c.label, metric_name(c.metric), *_cells(c)] for c in self.labels]

    def site_table(self) -> tuple[list[str], list[list[str]]]:
        rows = [[site, c.label, *_cells(c)] for site, found in self.sites.items() for c in found]
        return ["site", "label", *_TITLES], rows


_TITLES = ("constant", "alone", "shared", "gain (95% interval)", "finding")


def _weight(gain: Gain) -> float:
    """How much a site counts in a label's mean. A summary of format 1 does not say."""
    return float(gain.get("share", gain["rows"] * gain["variance"]))


def _cells(c: Comparison) -> list[str]:
    return [*map(fixed, (c.constant, c.alone, c.shared)), gain_text(c.gain), c.remark]


def _cut(entries: Sequence[str], most: int = 6) -> list[str]:
    rest = [f"and {len(entries) - most} more"] * (len(entries) > most)
    return [*entries[:most], *rest]


def answer_of(labels: Sequence[Comparison]) -> Answer:
    """Answer for one site's comparisons, or for those of a whole run."""

    def names(*findings: Finding) -> str:
        which = [label.label for label in labels if label.finding in findings]
        if len(labels) > 3 and which:
            return f"{len(which)} of {len(labels)} labels"
        if len(which) == 3:
            return f"{which[0]}, {which[1]} and {which[2]}"
        return " and ".join(which)

    better, worse = names(Finding.BETTER), names(Finding.WORSE)
    ahead = sum(own.gain["gain"] > 0 for own in labels if own.gain and not own.useless)
    lean = f"It scored higher on {ahead} of {len(labels)} labels. " * (len(labels) > 1)
    stay = "Stay, unless your site is listed as worse."
    if worse and better:
        reason = f"the shared model beats training alone on {better}, and is worse on {worse}."
        return Answer("In part", Finding.UNCLEAR, reason, "Stay for the labels that gain.")
    leave = "A site has reason to stay only if it is listed as better, or gets a new label."
    if worse:
        reason = f"the shared model is worse than training alone on {worse}, and better on none."
        return Answer("No", Finding.WORSE, reason, leave)
    wins = [label.gain for label in labels if label.gain and label.finding is Finding.BETTER]
    firm = any(_stands_out(gain, len(labels)) for gain in wins)
    if firm or (wins and ahead > 2 / 3 * len(labels)):
        reason = f"the shared model beats training alone on {better}."
        advice = f"That is on average over the sites. {lean}No label is clearly worse. {stay}"
        return Answer("Yes" if firm else "Probably", Finding.BETTER, reason, advice)
    if all(label.useless for label in labels):
        reason = "the shared model is no better than a constant, as far as these rows can show."
        return Answer("No", Finding.WORSE, reason, "Do not use its predictions.")
    if all(label.finding is Finding.NO_GAIN for label in labels):
        return Answer("No", Finding.NO_GAIN, "the sites do about as well alone.", leave)
    reason = "the rows are too few to tell the shared model from training alone."
    if wins:
        reason = f"the shared model looks better on {better}, which among so many may be chance."
    advice = f"{lean}There is no proof of a gain, and no reason to leave unless your site is "
    return Answer("Not proven", Finding.UNCLEAR, reason, advice + "listed as worse.")


def _stands_out(gain: Gain, labels: int) -> bool:
    """Say whether a gain is still clear once its interval allows for so many labels."""
    widening = NormalDist().inv_cdf(0.025 / labels) / NormalDist().inv_cdf(0.025)
    return bool(gain["gain"] > widening * (gain["gain"] - gain["low"]))


def read_worth(folder: Path, summary: Mapping[str, Any]) -> Worth | None:
    """Return None unless the run has a global model and has scored a baseline."""
    summary = by_label(summary)
    if not (has_site_baselines(summary) and summary["global"] and (folder / SCORES).exists()):
        return None
    stored, personal = read_json(folder / TASK), read_stored(folder).personal
    # Offsets alone beat a constant wherever the sites' levels differ, so they are not asked.
    is_own = personal is not None and personal.kind != "offsets" and bool(summary["personal"])
    judged = ["global", *["personal"] * is_own]
    figures = _Figures(summary, read_json(folder / SCORES), judged)
    specs = [
        spec
        for spec in Task.model_validate(stored["task"]).objectives
        if spec.kind in HEADLINE and spec.name in summary["global"]
    ]
    split = "test" if any("test" in summary["global"][spec.name] for spec in specs) else "train"
    held = {name: c["labelled"] for name, c in stored["clients"].items() if not c["corrupt"]}
    unscored = [name for name in held if held[name] and name not in figures.scores["clients"]]
    held = {name: labels for name, labels in held.items() if name not in unscored}
    unscored += [name for name in summary.get("absences", ()) if name not in stored["clients"]]
    together = [figures.together(spec, split) for spec in specs]
    useful = [spec.name for spec in specs if figures.beats_a_constant(spec, "global")]
    sites = {
        site: [figures.at_site(site, whole) for whole in together if whole.label in labels]
        for site, labels in held.items()
        if split == "test" and "alone" in summary["baselines"]
    }
    new = {site: [name for name in useful if name not in labels] for site, labels in held.items()}
    return Worth(
        split,
        [figures.over_sites(whole) for whole in together],
        together,
        {site: comparisons for site, comparisons in sites.items() if comparisons},
        {site: names for site, names in new.items() if names},
        absences_in_words(summary),
        unscored,
    )


@dataclass(frozen=True)
class _Figures:
    """The contents of summary.json and scores.json, and the models that must beat a constant."""

    summary: Mapping[str, Any]
    scores: Mapping[str, Any]
    judged: Sequence[str]

    def beats_a_constant(self, spec: ObjectiveSpec, model: str) -> bool:
        if not (counts := self.scores["curves"].get(model, {}).get(spec.name)):
            return True  # only tables are judged
        figures = self.summary[model][spec.name][counts["split"]]
        pooled = {metric: figure["pooled"] for metric, figure in figures.items()}
        return beats_a_constant(spec, pooled, counts)

    def together(self, spec: ObjectiveSpec, split: str) -> Comparison:
        metric, models = HEADLINE[spec.kind], {**self.summary, **self.summary["baselines"]}
        constant, alone, shared = (
            _dig(models, model, spec.name, split, metric, "pooled")
            for model in ("constant", "alone", shared_model(self.summary, spec.name))
        )
        useless = not any(self.beats_a_constant(spec, model) for model in self.judged)
        return Comparison(spec.name, metric, constant, alone, shared, None, useless)

    def at_site(self, site: str, whole: Comparison) -> Comparison:
        constant, alone, shared = (
            _dig(self.scores, "clients", site, model, whole.label, "test", whole.metric)
            for model in ("constant", "alone", shared_model(self.summary, whole.label))
        )
        if gain := _dig(self.summary, "gains", whole.label, "sites", site):
            alone, shared = gain["alone"], gain["shared"]
        return Comparison(whole.label, whole.metric, constant, alone, shared, gain, whole.useless)

    def over_sites(self, whole: Comparison) -> Comparison:
        if not (gains := _dig(self.summary, "gains", whole.label)):
            return whole
        known = [
            (constant, _weight(gain))
            for site, gain in gains["sites"].items()
            if _weight(gain) and (constant := self.at_site(site, whole).constant) is not None
        ]
        constant = fmean([c for c, _ in known], [w for _, w in known]) if known else None
        gain = gains["overall"]
        return Comparison(
            whole.label, whole.metric, constant, gain["alone"], gain["shared"], gain, whole.useless
        )


def shared_model(summary: Mapping[str, Any], label: str) -> str:
    """Name the model that the sites would use for a label, unless that has no test figures."""
    personal, overall = (summary[model].get(label, {}) for model in ("personal", "global"))
    return "personal" if personal and ("test" in personal or "test" not in overall) else "global"


def _dig(nested: Any, *keys: str) -> Any:
    for key in keys:
        nested = (nested or {}).get(key)
    return nested
