"""[preference]: pairs of a better and a worse answer, and what is judged by them."""

from typing import Literal, Self

from pydantic import Field, model_validator

from posteval.core.covariance.settings import CovarianceConfig
from posteval.core.settings import Location, Section


class PairFields(Section):
    """Where a record keeps each part of a pair, if not under one of the usual names."""

    prompt: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    chosen_score: str | None = None
    rejected_score: str | None = None
    annotator_id: str | None = None
    label: str | None = None


class Preference(Section):
    pairs: Location
    fields: PairFields = PairFields()
    chat: bool | None = None
    on_bad_rows: Literal["fail", "skip"] = "fail"
    limit: int | None = Field(default=None, gt=0)
    seed: int = 0
    beta: float = Field(default=0.1, gt=0)
    reference: str | Literal[False] | None = None
    reference_model: str | None = None
    checkpoints_are: Literal["policies", "reward_models"] = "policies"
    rewards: tuple[str, ...] | None = None

    @model_validator(mode="after")
    def _one_reference(self) -> Self:
        if self.reference is not None and self.reference_model:
            raise ValueError("give `reference` (a checkpoint) or `reference_model` (a path or a hub name), not both")
        return self


class PreferenceConfig(CovarianceConfig):
    preference: Preference | None = None

    @property
    def rollouts_wanted(self) -> Literal["required", "if present", "no"]:
        if self.preference and self.rewards and not self.shards and not self.covariance:
            return "if present"  # the rewards may be there only to judge the pairs
        return super().rollouts_wanted
