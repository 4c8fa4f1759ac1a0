"""[inference]: what a model is run on, and which of its tensors are kept."""

from typing import Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from posteval.core.models.settings import Models, ModelsConfig, Pooling
from posteval.core.settings import config_folder, locate

COMPLETIONS, PROMPTS = "completions", "prompts"
"""What `inputs` may be in place of a file."""
LAYERS = "layers"
"""The probe that stands for each layer's output."""


class Inference(Models):
    inputs: str | None = Field(default=None, min_length=1)
    columns: dict[str, str] = Field(default_factory=dict)
    outputs: tuple[str, ...] | None = None
    probes: tuple[str, ...] = ()
    pooling: Pooling = "mean"
    dtype: Literal["float32", "float16"] = "float32"
    compression: Literal["gzip", "lzf"] | None = None
    max_gb: float | None = Field(default=None, gt=0)
    policy_head: str | None = None
    cka_rows: int = Field(default=4096, ge=2)

    @field_validator("inputs")
    @classmethod
    def _locate_a_file(cls, inputs: str | None, info: ValidationInfo) -> str | None:
        return inputs if inputs is None or inputs in (COMPLETIONS, PROMPTS) else locate(inputs, config_folder(info))

    @field_validator("probes", mode="before")
    @classmethod
    def _one_or_a_list(cls, probes: object) -> object:
        return (probes,) if isinstance(probes, str) else probes

    @model_validator(mode="after")
    def _has_what_it_needs(self) -> Self:
        if self.inputs and not (self.model or self.fixed_model):
            raise ValueError("`inputs` needs a `model` inside each checkpoint, or one `fixed_model` for all")
        if self.probes and not self.inputs:
            raise ValueError(f'`probes` needs `inputs` to run the model on: a file, "{PROMPTS}" or "{COMPLETIONS}"')
        if self.inputs == PROMPTS and self.fixed_model:
            raise ValueError(f'`inputs = "{PROMPTS}"` is for drift, and a `fixed_model` has none. Give `model` alone')
        return self


class InferenceConfig(ModelsConfig):
    inference: Inference | None = None

    @property
    def models(self) -> Models | None:
        return self.inference
