"""Hashes of what the server has chosen, by which a site holds it to those choices.

Each covers every field but those that it names, so a new field is bound without further thought.
"""

import hashlib
import json

from torch import Tensor

from fedpareto.core.settings.export import remove
from fedpareto.core.settings.variation import free_on_resume

from .job import ClientJob
from .messages import Join, Request

FOR_ONE_SITE = ("accepted", "keep", "participants", "batch_size")
"""The fields of a round's request that differ between sites."""
_ROLE = ("assigned", "corrupt")


def of_request(request: Request, *left_out: str) -> str:
    digest = hashlib.sha256(type(request).__name__.encode())
    digest.update(request.model_dump_json(exclude=set(left_out)).encode())
    for key, value in vars(request).items():
        if isinstance(value, Tensor) and key not in left_out:
            digest.update(f"{key} {value.dtype} {tuple(value.shape)}".encode())
            digest.update(value.contiguous().numpy().data)
    return digest.hexdigest()


def of_job(job: ClientJob) -> str:
    tables = job.encode()
    for key in free_on_resume(job):
        remove(tables, key)
    work = job.work.model_dump(exclude={"true_stationarity"})
    return hashlib.sha256(json.dumps([tables, work], sort_keys=True).encode()).hexdigest()


def of_start(join: Join) -> str:
    """Hash what all sites of a run must have in common beside the job: the task and the model."""
    return of_request(join, "settings", "work", *_ROLE)


def of_role(join: Join) -> str:
    return hashlib.sha256(join.model_dump_json(include=set(_ROLE)).encode()).hexdigest()
