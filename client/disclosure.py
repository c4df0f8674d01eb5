"""For a site's operator: what a job reads and sends, and the figures of a reply."""

from collections.abc import Iterator
from typing import Any

from fedpareto.core import registry
from fedpareto.core.errors import listing, printable
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.job import ClientJob

ERROR = ("error", "why a request failed or was refused; of an error in the data, only its kind")


def content_of(reply: messages.Reply) -> dict[str, Any]:
    """Return a reply's figures for the audit log. Vectors and histograms of scores are counted."""
    content = reply.model_dump(mode="json", exclude_defaults=True)
    for key, value in vars(reply).items():
        if hasattr(value, "numel") and value.numel():
            content[key] = f"{value.numel()} numbers"
    if isinstance(reply, messages.Ready) and reply.card:
        return {"blocks": len(reply.card.blocks), "key": reply.card.key}
    evaluations = content.get("points", [content])
    for by_objective in (own for each in evaluations for own in each.get("scores", {}).values()):
        for score in (score for by_split in by_objective.values() for score in by_split.values()):
            binned = score.keys() & {"negatives", "positives", "follow_up"}
            score |= {key: f"{len(score[key])} bins" for key in binned}
            if "by_time" in score:
                score["by_time"] = f"{sum(map(len, score['by_time']))} bins"
    return content


def disclose(job: ClientJob) -> Iterator[str]:
    """Yield sentences that tell a site's operator what this job does here."""
    data = job.data
    if data.is_table:
        labels = [table.column or name for name, table in job.objectives.items() if table.kind]
        labels += [*job.event_columns.values(), *job.start_columns.values()]
        keys = [column for column in (data.group, data.split_by) if column]
        keys += [column for column in job.grouping_columns if column not in data.features]
        yield f"It reads the columns {listing([*data.features, *keys], 500)}."
        yield f"It reads the labels {listing(labels, 500) or 'of no column'}."
        counts = job.model.is_tabular or job.model.is_additive
        moments = f"It sends each column's mean and spread{' and a histogram' * counts}"
        names = f"the names of the categories and classes that cover {data.min_count} rows or more"
        if job.only_scores:
            yield "It trains nothing, and scores the server's model on all rows."
        elif not job.noisy:
            yield f"{moments}, masked." if job.masked else f"{moments}, and {names}."
        elif job.model.is_additive:
            yield "It sends three histograms of each column."
    else:
        count = " and number" * (not job.noisy)
        yield f"It reads the data source {data.source}, and sends the rows' shape{count}."
    if code := list(map(str, job.client_code.values())):
        yield f"It runs this code here: {listing(code, 50)}."
    yield from _of_training(job) if job.analysis is None else _of_analysis(job)
    if job.noisy and job.privacy:
        noise = "its part of the sites' noise" if job.shares_noise else "noise"
        yield f"It adds {noise} to all of that, for ε = {job.privacy.epsilon:g} over the whole run."
    if job.masked:
        yield "It masks all of that, so that the server gets only sums over sites."
    if job.attack and job.attack.fraction:
        yield "It may have this site corrupt its own updates, as an experiment."


def _of_training(job: ClientJob) -> Iterator[str]:
    work = job.work
    if job.rounds:
        yield _each_round(job)
    if job.fold_count:
        yield f"It does so for {job.fold_count} more models, which each leave out one fold."
    for name in work.statistics:
        statistic = registry.TABLES["statistic"].get(name)
        holds = registry.load(statistic).holds if statistic else printable(name)
        yield f"Before training it sends {holds}."
    if work.weigh_every:
        yield f"Every {work.weigh_every} rounds it sends a sketch of each objective's gradient."
    if "single" in job.baselines:
        yield "It then plays the rounds again for each objective alone, and scores those models."
    when = "At the end" if job.noisy or job.only_scores else f"Every {job.evaluate_every} rounds"
    if work.front_points:
        when = f"At the end, for each of {work.front_points} models along the trade-off,"
    yield f"{when} it sends metrics, with counts by class and by risk."
    if job.subgroups and not job.private:
        yield f"At the end it sends the same for each subgroup by {listing(job.subgroups)}."
        yield "For those of them that are numbers, it first sends up to 40 quantiles."
    if job.fold_count:
        yield "At the end it sends a few sums over each fold's rows, to recalibrate the model."
    if job.event_columns:
        yield "For a time to an event, those count events and censored rows by risk and by period."


def _of_analysis(job: ClientJob) -> Iterator[str]:
    yield f"In each of up to {job.rounds} rounds it sends each label's score and information."
    yield "In the first it also sends the counts and sums of the cohort table."
    if job.event_columns:
        yield "For a time to an event, it counts events and censored rows by period."
    if not job.noisy:
        yield "Those sums are exact, however few rows they cover. The server hides small cells."


def _each_round(job: ClientJob) -> str:
    work = job.work
    start = f"In each of {job.rounds} rounds it sends"
    if work.returns == "sums":
        return f"{start} a sum over all rows: of clipped gradients, or at last of residuals."
    rows = f"at least {job.local.batch_size} rows, or all there are"
    if job.noisy and job.privacy:
        rows = f"a secret sample of {job.privacy.rate:.2%} of the rows"
    elif work.full_batch:
        rows = "all rows"
    if job.shares_noise:
        return f"{start} a sum of clipped gradients over {rows}."
    by_kind = {"gradients": "gradients", "nothing": "nothing" if job.noisy else "losses"}
    sent = by_kind.get(work.returns, "a change of the model")
    return f"{start} {sent}, from {work.steps} step{'s' * (work.steps > 1)} on {rows}."
