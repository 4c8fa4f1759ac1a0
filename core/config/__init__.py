"""posteval.toml, validated. A step runs when its section is there."""

import tomllib
from pathlib import Path
from typing import Self

from pydantic import Field, ValidationError, model_validator

from posteval.core.config.audit import Audit
from posteval.core.config.base import Location, Section, locate
from posteval.core.config.checks import Check, Report
from posteval.core.config.covariance import Covariance
from posteval.core.config.execution import Execution
from posteval.core.config.inference import Inference
from posteval.core.config.inputs import Checkpoints, Shards
from posteval.core.config.preference import Preference
from posteval.core.config.retention import Retention
from posteval.core.config.rewards import Advantage, Reward, WhatIf
from posteval.core.errors import InputError
from posteval.core.rewards.stack import Stack

__all__ = ["Config", "load_config"]


class Config(Section):
    name: str = "run"
    store: Location = Field(default="posteval-out", validate_default=True)
    checkpoints: Checkpoints | None = None
    shards: Shards | None = None
    rewards: tuple[Reward, ...] = ()
    advantage: Advantage = Advantage()
    stacks: dict[str, WhatIf] = Field(default_factory=dict)
    audit: Audit | None = None
    inference: Inference | None = None
    covariance: Covariance | None = None
    retention: Retention | None = None
    preference: Preference | None = None
    checks: tuple[Check, ...] = ()
    report: Report = Report()
    execution: Execution = Execution()
    # Where paths start that may also be hub names, and so can't be located on sight.
    folder: Location = Field(default=".", validate_default=True)

    @property
    def stack(self) -> Stack:
        """The stack that the run trains on, named "current"."""
        return Stack(
            weights={reward.name: reward.weight for reward in self.rewards},
            gates={reward.name: reward.gate for reward in self.rewards if reward.gate},
            estimator=self.advantage.estimator,
        )

    @property
    def all_stacks(self) -> dict[str, Stack]:
        """The current stack, then each what-if."""
        stacks = {"current": self.stack}
        for name, change in self.stacks.items():
            try:
                stacks[name] = self.stack.changed(change.weights, change.gates, change.estimator)
            except InputError as error:
                raise InputError(f"stacks.{name}: {error}") from None
        return stacks

    @model_validator(mode="after")
    def _stacks_are_sound(self) -> Self:
        names = [reward.name for reward in self.rewards]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two rewards are named {twice!r}; rename one")
        if "current" in self.stacks:
            raise ValueError("stacks.current: that name is taken by the stack under [[rewards]]")
        self.all_stacks  # noqa: B018  (a Stack checks itself when it is built)
        return self


def load_config(path: str | Path) -> Config:
    """Read a configuration file, or the posteval.toml in a folder."""
    file = Path(locate(str(path), None))
    if file.is_dir():
        file /= "posteval.toml"
    try:
        given = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}. `posteval init FOLDER` writes a configuration.") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{file} is not valid TOML: {error}") from None
    folder = locate(str(given.get("folder", ".")), str(file.parent))
    try:
        return Config.model_validate(given | {"folder": folder}, context={"folder": folder})
    except ValidationError as error:
        raise InputError("\n".join(f"{file}: {line}" for line in explain(error))) from None


def explain(error: ValidationError) -> list[str]:
    """One line a problem, led by the key that has it, as in `rewards[0].weight`."""
    lines = []
    for problem in error.errors():
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] not in ("missing", "value_error"):
            message += f", not {problem['input']!r}"
        lines.append(f"{key[1:]}: {message}" if key else message)
    return lines
