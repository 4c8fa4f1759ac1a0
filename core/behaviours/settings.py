"""[behaviours]: the step runs by default, and needs no section."""

from typing import Self

from pydantic import model_validator

from posteval.core.audit.settings import AuditConfig
from posteval.core.errors import suggest
from posteval.core.settings import Section

INTENDED_BUILT_INS = ("text.format", "temporal.format", "temporal.cot_align", "temporal.cot_consis")
"""They are there to pay for the format or the reasoning, whatever the answer."""


class Behaviours(Section):
    enabled: bool = True
    intended: tuple[str, ...] = ()
    """Rewards that are meant to pay for something besides a right answer, such as a judge of tone."""
    confirm: bool = True
    """Whether to call the rewards again on edited completions."""


class BehavioursConfig(AuditConfig):
    behaviours: Behaviours = Behaviours()

    @property
    def true_rewards(self) -> list[str]:
        """The true metrics that have a score for each rollout. Those that aren't trained on come first."""
        weights = self.stack.weights
        names = [name for metric in self.true_metrics if (name := metric.removeprefix("reward/")) in weights]
        return sorted(names, key=lambda name: weights[name] != 0)

    @property
    def intended_rewards(self) -> list[str]:
        built_in = [reward.name for reward in self.rewards if reward.use in INTENDED_BUILT_INS]
        return sorted({*self.behaviours.intended, *built_in, *self.true_rewards[1:]})

    @model_validator(mode="after")
    def _intended_rewards_exist(self) -> Self:
        names = [reward.name for reward in self.rewards]
        for name in self.behaviours.intended:
            if name not in names:
                raise ValueError(f"behaviours.intended: no reward is named {name!r}. {suggest(name, names)}")
        return self
