"""[[checks]] and [report]: what turns the verdict to `fail`, and what makes a checkpoint the one to keep."""

from typing import Literal, Self

from pydantic import Field, model_validator

from posteval.core.config.base import Section


class Check(Section):
    metric: str
    max_drop: float | None = Field(default=None, ge=0)
    max_rise: float | None = Field(default=None, ge=0)
    min: float | None = None
    max: float | None = None
    at: Literal["latest", "every"] = "latest"

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if (self.max_drop, self.max_rise, self.min, self.max) == (None,) * 4:
            raise ValueError(f"the check on {self.metric!r} needs `max_drop`, `max_rise`, `min` or `max`")
        return self


class Report(Section):
    keep_by: str | None = None
