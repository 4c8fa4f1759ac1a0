"""[execution]: where and when the work runs. Nothing here changes a result."""

import os

from pydantic import Field

from posteval.core.config.base import Section


class Execution(Section):
    workers: int = Field(default=min(8, os.cpu_count() or 1), gt=0)
    """Tasks at once on this machine, and processes for each of the user's reward functions."""
    gpu_workers: int = Field(default=1, gt=0)
    """Tasks at once that run a model or the covariance: each takes a whole device, or all the cores."""
    dask: str | None = Field(default=None, min_length=1)
    """A Dask scheduler's address."""
    worker_wait_seconds: float = Field(default=60.0, ge=0)
    """How long work waits on a cluster or a work pool that has no worker for it."""
    retries: int = Field(default=3, ge=0, le=10)
    retry_seconds: float = Field(default=2.0, ge=0)
    quiet_seconds: float = Field(default=60.0, ge=0)
    """A schedule takes a checkpoint only once none of its files has changed for this long."""
    ready_file: str | None = Field(default=None, min_length=1)
    """Or else once it holds this file."""
    stuck_seconds: float = Field(default=7200.0, ge=0)
    """A checkpoint that stays incomplete and untouched for this long is reported."""

    @property
    def retry_delays(self) -> list[float]:
        return [self.retry_seconds * 4**attempt for attempt in range(self.retries)]
