"""The paragraph at the end of each report, which a paper can quote."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedpareto.core.errors import listing
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.work import WorkPlan
from fedpareto.core.storage import read_json
from fedpareto.core.stored_settings import read_stored
from fedpareto.privacy.guarantee import guarantee_of
from fedpareto.privacy.words import in_words
from fedpareto.server.folder import SUMMARY, TASK
from fedpareto.training.state import SCORES

_MODELS = {
    "additive": "An additive model with a smooth curve for each feature",
    "tabular": "A neural network on piecewise-linear encodings of the features",
    "linear": "A linear model",
    "mlp": "A multilayer perceptron",
    "point": "A point estimate",
}
_PERSONAL = {
    "offsets": "Each site then shifted the predictions to its own level.",
    "refit": "Each site then refitted the model to its own rows.",
    "ditto": "Each site also trained a personal model by Ditto.",
}
_REGRESSIONS = {
    "odds ratio": "Odds ratios are from logistic regression, with an intercept for each site.",
    "difference": "Differences are from linear regression, with an intercept for each site.",
    "hazard ratio": "Hazard ratios are from Cox's model, stratified by site, with Efron's ties.",
}
_NO_GUARANTEE = "No differential privacy was applied."


def run_methods(folder: Path, summary: Mapping[str, Any]) -> str:
    settings = read_stored(folder)
    job = ClientJob.of(settings)
    recalibrated = "The outputs were recalibrated on the out-of-fold predictions."
    is_tested = any("test" in own for own in (summary["global"] or summary["personal"]).values())
    sentences = [
        *training_of_run(folder, summary),
        "It started from an earlier run's model." * bool(settings.start_from and job.rounds),
        _validation(job) if is_tested else "The run has no figures from unseen rows.",
        recalibrated * ("recalibration" in summary and is_tested),
        _comparison(job) * ("gains" in summary),
        _guarantee(summary.get("privacy")),
    ]
    return " ".join(filter(None, sentences))


def analysis_methods(folder: Path, summary: Mapping[str, Any]) -> str:
    job = ClientJob.of(read_stored(folder))
    results = summary["analysis"]
    sites = sum(bool(own["labelled"]) for own in read_json(folder / TASK)["clients"].values())
    measures = dict.fromkeys(effect["measure"] for effect in results.get("effects", ()))
    intervals = "The 95% intervals are Wald's."
    if job.analyses_with_noise:
        intervals = (
            "Rows with unusual terms had less weight, and a number's residuals were cut at two "
            "standard deviations of the label. The 95% intervals include the privacy noise."
        )
    elif job.data.group:
        intervals = f"The 95% intervals are cluster-robust, by {job.data.group}."
    sentences = [
        _when(summary.get("version"), summary.get("date")),
        f"The rows stayed at {_sites(sites)}, which sent sums over them.",
        *(_REGRESSIONS[measure] for measure in measures),
        f"Each fit used the complete rows of the sites that record its label. {intervals}"
        * bool(measures),
        "Survival is Kaplan and Meier's estimate, with times rounded up to the end of their "
        "period. Its intervals are Greenwood's, and take the rows to be independent."
        * ("survival" in results),
        _guarantee(summary.get("privacy")),
    ]
    return " ".join(filter(None, sentences))


def study_methods(runs: Iterable[Path]) -> str:
    """Describe the first of a study's runs that has finished."""
    for run in runs:
        if (run / SUMMARY).exists():
            methods = run_methods(run, read_json(run / SUMMARY))
            return f"{methods} This describes the study's first run. The others differ as listed."
    return ""


def site_methods(folder: Path, record: Mapping[str, Any], privacy: Mapping[str, Any] | None) -> str:
    job = _job_of(record)
    results = read_json(folder / SCORES) if (folder / SCORES).exists() else {}
    sentences = [
        *training_at_site(folder, record),
        _validation(job),
        "The figures are of this site's rows alone." * bool(results),
        _comparison(job) * bool(results.get("gains")),
        _guarantee(privacy),
    ]
    return " ".join(filter(None, sentences))


def evaluation_methods(folder: Path, record: Mapping[str, Any] | None, *, validation: str) -> str:
    """A state folder has a `record`. The `validation` says how the file was scored."""
    if record:
        job = _job_of(record)
        training = training_at_site(folder, record)
        privacy = (
            guarantee_of(job, simulated=not (folder / "privacy").exists()) if job.private else None
        )
    else:
        summary = read_json(folder / SUMMARY)
        training = training_of_run(folder, summary)
        privacy = summary.get("privacy")
    uncovered = "The scores of this file are exact, and outside that guarantee." * bool(privacy)
    return " ".join(filter(None, [*training, _guarantee(privacy), validation, uncovered]))


def training_of_run(folder: Path, summary: Mapping[str, Any]) -> list[str]:
    job = ClientJob.of(read_stored(folder))
    sites = [own["rows"] for own in read_json(folder / TASK)["clients"].values() if own["labelled"]]
    is_declared = bool(summary.get("privacy", {}).get("epsilon"))
    data = f"{'about ' * is_declared}{sum(sites):,} rows at {_sites(len(sites))}"
    algorithm = "federated learning"
    if summary["strategy"] not in ("additive", "scoring"):
        algorithm += f" ({summary['strategy']}, {summary['rounds']:,} rounds)"
    return [_when(summary.get("version"), summary.get("date")), *_training(job, data, algorithm)]


def training_at_site(folder: Path, record: Mapping[str, Any]) -> list[str]:
    job = _job_of(record)
    rows = read_json(folder / SCORES).get("rows") if (folder / SCORES).exists() else None
    data = f"the rows of {_sites(job.client_count)}"
    if rows is not None:
        data += f", with {rows:,} at {record['name']}"
    when = _when(record.get("version"), record.get("finished", "")[:10])
    return [when, *_training(job, data, "federated learning")]


def _job_of(record: Mapping[str, Any]) -> ClientJob:
    return ClientJob.decode(record["settings"], WorkPlan.model_validate(record["work"]))


def _sites(count: int | None) -> str:
    return "several sites" if count is None else f"{count:,} site{'s' * (count != 1)}"


def _when(version: str | None, date: str | None) -> str:
    release = f"fedpareto {version}" if version else "fedpareto"
    return f"The analysis used {release}" + (f", on {date}." if date else ".")


def _training(job: ClientJob, data: str, algorithm: str) -> list[str]:
    model = _MODELS.get(job.model.name, f"A convolutional network ({job.model.name})")
    if job.model.factory is not None:
        model = "The authors' own model"
    if job.data.is_table:
        model += (
            f", which predicts {listing(job.objectives, 8)} from {len(job.data.features)} features,"
        )
    if job.only_scores:
        return [f"{model} was taken from an earlier run, and scored on {data}."]
    personal = [_PERSONAL[job.personal.kind]] if job.personal else []
    return [f"{model} was trained by {algorithm} on {data}.", *personal]


def _validation(job: ClientJob) -> str:
    data = job.data
    together = f", with all rows of one {data.group} kept together" * bool(data.group)
    if job.only_scores:
        return "The model was not changed. Rows that were recognised from training were left out."
    if not data.is_table:
        return "It was scored on the sites' own test rows, where they had any."
    if data.test_fraction:
        return f"It was validated on {data.test_fraction:.0%} of the rows, held out{together}."
    if data.folds == "sites":
        own = " A left-out site's personal model was fitted on four fifths of its own rows."
        return "It was validated by leaving out one site at a time." + own * job.fits_at_close
    if data.folds:
        return f"It was validated by {data.folds}-fold cross-validation{together}."
    return "It was not validated: no row was held out."


def _comparison(job: ClientJob) -> str:
    intervals = "DeLong's for AUC, and from paired differences otherwise"
    widened = ", widened for the folds' overlap and fewer rows" * (job.cross_validated == "test")
    return (
        "It was compared with the better of a penalised linear and an additive model fitted at "
        f"each site alone. The 95% intervals of that gain are {intervals}{widened}."
    )


def _guarantee(privacy: Mapping[str, Any] | None) -> str:
    if not privacy:
        return _NO_GUARANTEE
    return " ".join(text for text in in_words(privacy) if not text.startswith("A smaller ε"))
