"""How often an agreed job may ask for each thing."""

from pathlib import Path

from fedpareto.core.errors import NotAgreed
from fedpareto.core.protocol import digests, messages
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.work import MOST_PROBES
from fedpareto.core.storage import json_bytes, read_json, write_atomic
from fedpareto.training.state import ASKED

SPARE_ROUNDS, SPARE_EVALUATIONS = 10, 5
"""What a run may ask beyond its plan, as a resumed or stopped one does. A long run gets more."""


def spend(folder: Path, job: ClientJob, request: messages.Request, joined: str) -> None:
    """Count a request against its run, and raise if the run has had all that it agreed on.

    A request that is repeated exactly is free, since so is its answer. That holds only after the
    same `Join`, whose digest is `joined`. The count is kept on disk, for a site may restart.
    """
    if not isinstance(request, messages.AboutModel) or isinstance(request, messages.Finish):
        return
    kind, each, spare = type(request).__name__, 1, SPARE_EVALUATIONS
    due = request.round % job.evaluate_every == 0 or request.round == job.rounds
    if isinstance(request, messages.Train) and request.phase == "measure":
        kind = "measurement"
    elif isinstance(request, messages.Train | messages.Probe):
        each = MOST_PROBES if isinstance(request, messages.Probe) else 1
        kind = "weighing" if getattr(request, "returns", "") == "sketches" else kind
        due, spare = True, each * (SPARE_ROUNDS + job.rounds // 10)
    elif isinstance(request, messages.SumResiduals) or getattr(request, "closing", None):
        kind, due = f"closing {kind}", request.round == job.rounds
    if getattr(request, "thresholds", None):
        kind, due = "a count at the thresholds", request.round == job.rounds
    asked = read_json(folder / ASKED) if (folder / ASKED).exists() else {}
    last = asked.get(kind, {"round": -1, "times": 0, "extra": 0, "digest": ""})
    digest = joined + digests.of_request(request, "accepted", "keep", "participants")
    if digest == last["digest"]:
        return
    times = last["times"] + 1 if request.round <= last["round"] else 1
    extra = last["extra"] + (not due or request.round < last["round"] or times > each)
    if extra > spare:
        raise NotAgreed(
            f"The server has asked for {kind} more often than the agreed rounds and "
            "evaluate_every imply. To go on, start a new run with start_from."
        )
    round = max(request.round, last["round"])
    asked[kind] = {"round": round, "times": times, "extra": extra, "digest": digest}
    write_atomic(folder / ASKED, json_bytes(asked), sync=False)
