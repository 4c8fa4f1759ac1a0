"""[shards]: where a checkpoint's rollouts are, and how to read them."""

from typing import Literal, Self

from pydantic import Field

from posteval.core.base_config import BaseConfig
from posteval.core.settings import Location, Section

ShardFormat = Literal["auto", "ranks", "verl", "trl", "lm-eval", "inspect", "ms-swift", "verifiers", "traces", "openai"]
STEP = "{step}"


class Fields(Section):
    """Where a record keeps each of a rollout's fields: `a.b` nests, and `[]` makes one row per item."""

    sample_id: str | None = None
    prompt: str | None = None
    completion: str | None = None
    ground_truth: str | None = None
    parse_failed: str | None = None
    turns: str | None = None
    decoded: str | None = None
    step: str | None = None
    finish_reason: str | None = None
    completion_tokens: str | None = None
    error: str | None = None


class Join(Section):
    file: Location
    on: str


class Shards(Section):
    files: str = "rank_*.jsonl"
    format: ShardFormat = "auto"
    fields: Fields = Fields()
    join: Join | None = None
    filter: str | None = None
    on_bad_rows: Literal["fail", "skip"] = "fail"
    drop_parse_failed: bool = False
    ranks: int | None = Field(default=None, gt=0)
    breakdown: tuple[str, ...] = ()
    max_tokens: int | None = Field(default=None, gt=0)

    @property
    def are_by_step(self) -> bool:
        """Whether `files` is a place outside the checkpoints, with each one's step in it."""
        return STEP in self.files

    def for_reading(self) -> Self:
        """Only what changes the rows that are read from given files."""
        join = self.join and self.join.model_copy(update={"file": ""})
        unread = {"files": Shards().files, "ranks": None, "breakdown": (), "max_tokens": None}
        return self.model_copy(update=unread | {"join": join})


class RolloutsConfig(BaseConfig):
    shards: Shards | None = None

    @property
    def rollouts_wanted(self) -> Literal["required", "if present", "no"]:
        """Whether a checkpoint's rollouts are read. Later steps can call for them without a [shards] section."""
        return "required" if self.shards else "no"
