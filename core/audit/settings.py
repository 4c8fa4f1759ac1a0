"""[audit]: what the reward audit compares, and what its repair may change."""

from typing import Literal, Self, get_args

from pydantic import Field, ValidationInfo, field_validator, model_validator

from posteval.core.errors import suggest
from posteval.core.rewards.settings import RewardsConfig
from posteval.core.settings import Location, Section, config_folder, locate

Edit = Literal["no_reasoning", "filler", "padding", "empty_answer", "prompt_echo", "many_answers", "whole_interval"]
BUILT_IN_ARCHETYPES = ("temporal", "math")


class Sides(Section):
    """Two checkpoints, or a feature that splits each checkpoint's rollouts into two styles."""

    intended: str | None = None
    shortcut: str | None = None
    split: str | None = None
    above: float | None = None
    below: float | None = None
    equals: str | None = None

    @model_validator(mode="after")
    def _one_way_to_compare(self) -> Self:
        tests = sum(test is not None for test in (self.above, self.below, self.equals))
        if bool(self.split) == bool(self.intended or self.shortcut) or bool(self.intended) != bool(self.shortcut):
            raise ValueError("give either the checkpoints `intended` and `shortcut`, or a feature to `split` by")
        if tests > bool(self.split):
            raise ValueError("`above`, `below` and `equals` go with `split`, one at a time")
        if self.intended and self.intended == self.shortcut:
            raise ValueError("`intended` and `shortcut` are one checkpoint; use `split` to compare within it")
        return self


class LoggedMeans(Section):
    """Each reward's mean raw score in each style, and for a gate, the share of rollouts where it is above 0."""

    intended: dict[str, float]
    shortcut: dict[str, float]
    intended_pass_rates: dict[str, float] = Field(default_factory=dict)
    shortcut_pass_rates: dict[str, float] = Field(default_factory=dict)

    @field_validator("intended_pass_rates", "shortcut_pass_rates")
    @classmethod
    def _are_shares(cls, rates: dict[str, float]) -> dict[str, float]:
        for name, rate in rates.items():
            if not 0 <= rate <= 1:
                raise ValueError(f"a pass rate is a share from 0 to 1, but {name!r} has {rate:g}")
        return rates


class RepairLimits(Section):
    margin: float | None = Field(default=None, gt=0)
    gates: bool = True
    fixed: tuple[str, ...] = ()


class TruthFields(Section):
    """Where a record of the ground-truth file keeps each field; `a.b` nests."""

    sample_id: str | None = None
    prompt: str | None = None
    ground_truth: str | None = None


class Audit(Section):
    head_to_head: Sides | None = None
    archetypes: str | dict[str, str] | None = None
    shortcuts: tuple[Edit, ...] = get_args(Edit)
    checkpoint: str | None = None
    ground_truth: Location | None = None
    fields: TruthFields = TruthFields()
    logged_means: LoggedMeans | None = None
    true_metrics: tuple[str, ...] | None = None
    strong: float = 0.4
    ok: float = 0.0
    repair: RepairLimits = RepairLimits()
    max_prompts: int = Field(default=256, gt=0)
    seed: int = 0

    @field_validator("shortcuts", mode="before")
    @classmethod
    def _all_or_none(cls, given: object) -> object:
        return (get_args(Edit) if given else ()) if isinstance(given, bool) else given

    @field_validator("archetypes")
    @classmethod
    def _locate_the_files(cls, given: str | dict[str, str] | None, info: ValidationInfo) -> str | dict[str, str] | None:
        def located(use: str) -> str:
            file, _, function = use.rpartition(":")
            return f"{locate(file, config_folder(info))}:{function}" if file.endswith(".py") else use

        if isinstance(given, dict):
            if len(given) < 2:
                raise ValueError("name at least two: the intended behaviour first, then what it should beat")
            return {name: located(use) for name, use in given.items()}
        if given is not None and ":" not in given and given not in BUILT_IN_ARCHETYPES:
            raise ValueError(
                f"there are no archetypes named {given!r}. {suggest(given, BUILT_IN_ARCHETYPES)} "
                "For your own, write 'my_file.py:function'."
            )
        return given and located(given)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.strong < self.ok:
            raise ValueError(f"`strong` ({self.strong:g}) must be at least `ok` ({self.ok:g})")
        if self.repair.margin is None and self.strong <= 0:
            raise ValueError("with `strong` at 0 or less, set `repair.margin` to a margin above 0")
        if self.ground_truth and not self.archetypes:
            raise ValueError('`ground_truth` is there to build archetypes from: set `archetypes`, say to "math"')
        return self


class AuditConfig(RewardsConfig):
    audit: Audit | None = None

    @property
    def true_metrics(self) -> list[str]:
        """A reward's name stands for its metric."""
        if self.audit and self.audit.true_metrics is not None:
            return [f"reward/{name}" if name in self.stack.weights else name for name in self.audit.true_metrics]
        return super().true_metrics
