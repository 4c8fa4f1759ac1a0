"""[[rewards]], [advantage] and [stacks.*]: what is scored, and how the scores are summed."""

from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from posteval.core.config.base import Section, config_folder, locate
from posteval.core.config.built_in import BUILT_IN
from posteval.core.errors import suggest

Estimator = Literal["trl", "trl_batch", "population", "verl", "openrlhf", "dr_grpo", "rloo", "gdpo", "flow_grpo"]

SCORES_COLUMNS = ("sample_id", "rollout", "total", "advantage")


class Reward(Section):
    name: str = Field(min_length=1)
    use: str | None = None
    column: str | None = None
    model: str | None = None
    weight: float = 1.0
    gate: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    timeout: float = Field(default=60.0, gt=0)
    convention: Literal["trl", "verl"] | None = None
    messages: bool | None = None
    component: str = "score"

    @field_validator("name")
    @classmethod
    def _not_a_column_of_the_scores(cls, name: str) -> str:
        if name in SCORES_COLUMNS:
            raise ValueError(f"{name!r} is a column of the scores table; give the reward another name")
        return name

    @field_validator("use")
    @classmethod
    def _locate_the_file(cls, use: str | None, info: ValidationInfo) -> str | None:
        file, _, function = (use or "").rpartition(":")
        return f"{locate(file, config_folder(info))}:{function}" if file.endswith(".py") else use

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(source is not None for source in (self.use, self.column, self.model)) != 1:
            raise ValueError(f"reward {self.name!r} needs exactly one of `use`, `column` and `model`")
        if self.use and ":" not in self.use:
            if self.use not in BUILT_IN:
                own = "Your own is written 'file.py:function'."
                raise ValueError(f"no built-in reward is named {self.use!r}. {suggest(self.use, BUILT_IN)} {own}")
            BUILT_IN[self.use].model_validate(self.options)
        return self


class Advantage(Section):
    estimator: Estimator = "trl"


class WhatIf(Section):
    """Changes to the current stack. An empty gate removes the current one."""

    weights: dict[str, float] = Field(default_factory=dict)
    gates: dict[str, str] = Field(default_factory=dict)
    estimator: Estimator | None = None
