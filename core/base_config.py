"""The keys of posteval.toml that belong to no step. Each step's settings.py adds its own by inheriting from these."""

import os
from typing import Literal, Self

from pydantic import Field, model_validator
from typing_extensions import TypeVar

from posteval.core.checkpoints import Checkpoints
from posteval.core.settings import Better, Location, Section


class Check(Section):
    """[[checks]]: what turns the verdict to `fail`."""

    metric: str
    max_drop: float | None = Field(default=None, ge=0)
    max_rise: float | None = Field(default=None, ge=0)
    min: float | None = None
    max: float | None = None
    at: Literal["latest", "every"] = "latest"
    unsettled: Literal["warn", "fail"] = "warn"
    """What it does to the verdict when the data can't settle it."""

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if (self.max_drop, self.max_rise, self.min, self.max) == (None,) * 4:
            raise ValueError(f"the check on {self.metric!r} needs `max_drop`, `max_rise`, `min` or `max`")
        return self


class Report(Section):
    """[report]: what makes a checkpoint the one to keep."""

    keep_by: str | None = None


class Execution(Section):
    """[execution]: where and when the work runs. Nothing here changes a result."""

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


class BaseConfig(Section):
    name: str = "run"
    store: Location = Field(default="posteval-out", validate_default=True)
    checkpoints: Checkpoints | None = None
    checks: tuple[Check, ...] = ()
    report: Report = Report()
    execution: Execution = Execution()
    # Where paths start that may also be hub names, and so can't be located on sight.
    folder: Location = Field(default=".", validate_default=True)

    @property
    def reward_directions(self) -> dict[str, Better]:
        """Each reward's name, and which way is better for it."""
        return {}


ConfigT = TypeVar("ConfigT", bound=BaseConfig, covariant=True, default=BaseConfig)
"""The part of the configuration that some code reads. At run time it is always the whole."""
