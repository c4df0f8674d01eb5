"""The protection that a job asks for."""

from fedpareto.core.protocol.job import ClientJob

from .dp.protection import Noise
from .protection import Protection


def protection_of(job: ClientJob) -> Protection:
    noise = Noise(job) if job.noisy else None
    if not job.masked:
        return noise or Protection(job)

    from .secure_sum.protection import Masks  # only a secure sum pays for its cryptography

    return Masks(job, noise)
