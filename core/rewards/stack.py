"""A reward stack: the weights and gates that turn raw scores into the one number a trainer maximises."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING

from posteval.core.errors import InputError, suggest

if TYPE_CHECKING:
    from posteval.core.arrays import Floats


@dataclass(frozen=True)
class Stack:
    """Raw scores come as one array per reward, with NaN where a score is missing."""

    weights: Mapping[str, float]
    gates: Mapping[str, str] = field(default_factory=dict)
    estimator: str = "trl"

    def __post_init__(self) -> None:
        self._require_known([*self.gates, *self.gates.values()])
        try:
            TopologicalSorter({name: [gate] for name, gate in self.gates.items()}).prepare()
        except CycleError as error:
            cycle = " → ".join(reversed(error.args[1]))
            raise InputError(f"the gates form a cycle: {cycle}. Remove one of them.") from None

    def changed(
        self,
        weights: Mapping[str, float] | None = None,
        gates: Mapping[str, str] | None = None,
        estimator: str | None = None,
    ) -> Stack:
        """This stack with some weights and gates replaced. An empty gate removes the present one."""
        self._require_known([*(weights or {}), *(gates or {})])
        return Stack(
            {**self.weights, **(weights or {})},
            {name: gate for name, gate in {**self.gates, **(gates or {})}.items() if gate},
            estimator or self.estimator,
        )

    def gated(self, raw: Mapping[str, Floats]) -> dict[str, Floats]:
        """Each reward before its weight: 0 where its gate's raw score isn't above 0, NaN where missing."""
        return {
            name: raw[name] * (raw[self.gates[name]] > 0) if name in self.gates else raw[name] for name in self.weights
        }

    def paid(self, raw: Mapping[str, Floats]) -> dict[str, Floats]:
        """What each reward adds to the total. A missing score adds 0."""
        import numpy as np  # planning makes stacks too, and needn't wait for it

        return {name: self.weights[name] * np.nan_to_num(scores) for name, scores in self.gated(raw).items()}

    def total(self, raw: Mapping[str, Floats]) -> Floats:
        """The weighted, gated sum; NaN on a row where every reward that has a weight is missing."""
        import numpy as np

        counted = [name for name, weight in self.weights.items() if weight] or list(self.weights)
        unscored = np.all([np.isnan(raw[name]) for name in counted], axis=0)
        return np.where(unscored, np.nan, sum(self.paid(raw).values()))

    def _require_known(self, names: list[str]) -> None:
        for name in names:
            if name not in self.weights:
                raise InputError(f"no reward is named {name!r}. {suggest(name, self.weights)}")
