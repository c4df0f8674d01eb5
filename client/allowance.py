"""Counting a run's requests against what the agreed job implies."""

from pathlib import Path

from fedpareto.core.errors import NotAgreed
from fedpareto.core.protocol import digests
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Request, fold_of
from fedpareto.core.storage import json_bytes, read_json, write_atomic
from fedpareto.federation.queries.table import query_of
from fedpareto.privacy.answers import round_of
from fedpareto.training.state import ASKED

_NEVER_ASKED = {"round": -1, "times": 0, "extra": 0, "digest": ""}


def spend(folder: Path, job: ClientJob, request: Request, joined: str) -> None:
    """Count a request against its query's quota, and raise if the run has used that up.

    A request that is repeated exactly is free, since so is its answer. That holds only after the
    same `Join`, whose digest is `joined`. The count is kept on disk, for a site may restart.
    """
    quota = query_of(request).quota(request, job)
    if quota is None:
        return
    asked = read_json(folder / ASKED) if (folder / ASKED).exists() else {}
    kind = f"{quota.kind} in fold {fold_of(request)}" if fold_of(request) else quota.kind
    last = asked.get(kind, _NEVER_ASKED)
    ignored = ["keep", "participants"]
    if job.work.update is None:  # else the answer may follow from the state of that round
        ignored.append("accepted")
    digest = joined + digests.of_request(request, *ignored)
    if digest == last["digest"]:
        return

    round = round_of(request)
    times = last["times"] + 1 if round <= last["round"] else 1
    is_planned = quota.due and round >= last["round"] and times <= quota.each
    extra = last["extra"] if is_planned else last["extra"] + 1
    if extra > quota.spare:
        raise NotAgreed(
            f"The server has asked for {kind} more often than the agreed rounds and "
            "evaluate_every imply. To go on, start a new run with start_from."
        )
    latest = max(round, last["round"])
    asked[kind] = {"round": latest, "times": times, "extra": extra, "digest": digest}
    write_atomic(folder / ASKED, json_bytes(asked), sync=False)
