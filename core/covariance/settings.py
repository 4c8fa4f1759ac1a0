"""[covariance]: the endpoints, ART's modes, and further features for reward pressure."""

from dataclasses import fields
from typing import Literal, Self

from pydantic import Field, model_validator

from posteval.core.covariance.modes import DirectionMode, Modes, Reduction, ScaleMode, ZeroSignalMode
from posteval.core.inference.settings import InferenceConfig
from posteval.core.rewards.settings import RewardsConfig
from posteval.core.settings import Section


class Covariance(Section):
    endpoints: str | None = Field(default=None, min_length=1)
    tensor: str | None = None
    bfloat16_bits: bool = False
    features: tuple[str, ...] = ()
    method: Literal["scalar", "pairwise"] = "scalar"
    seed: int = 0
    reduction: Reduction = Modes.reduction
    direction_mode: DirectionMode = Modes.direction_mode
    scale_mode: ScaleMode = Modes.scale_mode
    guidance_gain: float = Modes.guidance_gain
    zero_signal_mode: ZeroSignalMode = Modes.zero_signal_mode
    zero_signal_atol: float = Modes.zero_signal_atol
    eps: float = Modes.eps
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:(0|[1-9][0-9]?))?)$")
    memory_mb: float = Field(default=512, gt=0)

    @property
    def modes(self) -> Modes:
        return Modes(**{field.name: getattr(self, field.name) for field in fields(Modes)})

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        modes = self.modes
        if not self.endpoints and not self.features:
            raise ValueError('give `endpoints`: files such as "endpoints_*.h5", or "inference:NAME"')
        if self.method == "pairwise" and (modes.scale_mode, modes.guidance_gain) != (Modes.scale_mode, 1):
            raise ValueError('method = "pairwise" has magnitudes of 1: remove scale_mode and guidance_gain')
        return self


class CovarianceConfig(InferenceConfig, RewardsConfig):
    covariance: Covariance | None = None
