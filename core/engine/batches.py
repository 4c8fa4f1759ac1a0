"""Jobs into tasks. A task costs more than a small job does, so small jobs share one, and large ones fan out."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from posteval.core.store import Job

MOST_JOBS = 500
MOST_BYTES = 16 << 20


def batches(jobs: Sequence[Job], width: int, gpu_width: int, *, most_gpu_bytes: float = MOST_BYTES) -> list[list[Job]]:
    """Split jobs, given after their needs, so that `width` workers have some each. A batch needs only
    earlier batches, and is all for a GPU or not at all."""
    depths = depths_of(jobs)

    def level(job: Job) -> tuple[int, bool]:
        return depths[job.id], job.gpu

    return [
        batch
        for (_, gpu), alike in groupby(sorted(jobs, key=level), level)
        for batch in (_split(list(alike), gpu_width, most_gpu_bytes) if gpu else _split(list(alike), width, MOST_BYTES))
    ]


def depths_of(jobs: Sequence[Job]) -> dict[str, int]:
    """By id, the longest chain of these jobs that each one waits for. They are given after their needs."""
    depths: dict[str, int] = {}
    for job in jobs:
        depths[job.id] = max((depths[need.id] + 1 for need in job.needs if need.id in depths), default=0)
    return depths


def _split(jobs: list[Job], width: int, most_bytes: float) -> Iterator[list[Job]]:
    most_jobs = min(MOST_JOBS, -(-len(jobs) // width))
    batch: list[Job] = []
    size = 0
    for job in jobs:
        if batch and (len(batch) == most_jobs or size + job.input_bytes > most_bytes):
            yield batch
            batch, size = [], 0
        batch.append(job)
        size += job.input_bytes
    yield batch
