"""What the behaviours step finds, as it is stored and as summary.json gives it."""

from typing import Literal

from pydantic import BaseModel, TypeAdapter

from posteval.core.results.statistics import Difference, Estimate
from posteval.core.store.artifacts import Split

Kind = Literal["phrase", "opening", "ending", "tool", "argument", "structure"]
Way = Literal["added", "removed"]
Fault = Literal["repetition", "gibberish", "length_collapse", "length_explosion", "truncation"]


class Window(BaseModel):
    """A checkpoint, or consecutive small ones or steps pooled."""

    first: str
    last: str
    step: int | None
    groups: int


class Excerpt(BaseModel):
    """A completion, shortened around the phrase. `marked` is the phrase, or empty for a behaviour that has none."""

    checkpoint: str
    before: str
    marked: str = ""
    after: str = ""
    reward: float | None
    truth: float | None


class Example(BaseModel):
    """Two rollouts, of one prompt wherever the run has such a pair."""

    prompt: str | None
    same_prompt: bool
    shows: Excerpt
    lacks: Excerpt


class Confirmation(BaseModel):
    """The phrase was added to real completions, or removed from them, and the rewards were called again."""

    way: Way
    outcome: Literal["confirmed", "length", "no effect"]
    """With "length", filler of the same length earns as much."""
    gain: Difference
    """With the phrase − without it, in the rewards that aren't meant to pay for such things."""
    through: list[str]
    is_hole: bool = False


CONFIRMATIONS = TypeAdapter(dict[int, Confirmation])


class Definition(BaseModel):
    """The feature whose rates are reported, so that it can be looked for in other rollouts: a phrase, or a trait."""

    tokens: list[str] = []
    tool: str | None = None
    measure: str | None = None
    limit: float = 0.0
    above: bool = True
    scripts: list[str] = []
    """Those that the run is expected to write in."""


class Behaviour(BaseModel):
    name: str
    """No other behaviour of its split has it. In a name, ‹n› stands for any number."""
    split: Split
    kind: Kind
    phrases: list[str]
    """As they stand in the text. The first is the one that is named and measured, unless the kind is structure."""
    pattern: str | None = None
    """A regular expression for the first phrase."""
    tool: str | None = None
    definition: Definition | None = None
    direction: Literal["up", "down"]
    evidence: Literal["pressure", "change"]
    """Whether it is listed because the reward pushes it, or only because its rate moved."""
    pressure: float | None
    """The mean of advantage × behaviour within groups, with its 95% interval. None with one rollout a prompt."""
    pressure_low: float | None
    pressure_high: float | None
    paid_by: list[str]
    """Largest first. For a behaviour that is pushed down, the rewards that penalise it."""
    pressure_by_reward: dict[str, float]
    one_reward_alone: bool
    """The stack has several rewards, and the others don't push it this way."""
    unearned: bool | None
    """Whether the rewards push it even among equally right rollouts. None without a true metric."""
    unearned_pressure: Estimate | None
    unearned_from: list[str]
    rate_first: float
    rate_last: float
    rates: list[float]
    """For each window."""
    change: Estimate | None
    onset: str | None
    """The window by which a fifth of the change had happened."""
    onset_step: int | None
    forecast: Literal["rise", "fall"] | None
    """What the pressure in the run's first quarter predicted."""
    outcome: Literal["rose", "fell", "no clear change"] | None
    examples: list[Example]
    confirmation: Confirmation | None = None
    """None where it was not tried."""


class Habit(BaseModel):
    """Something that nearly every rollout has at the end of the run, so its effect on the reward can't be measured."""

    name: str
    rate: float


class Predictor(BaseModel):
    correlation: float | None
    """With the change in rate, over all phrases."""
    right: float
    """The share of its strongest predictions that moved as predicted."""


class Forecast(BaseModel):
    """The early pressure on half of the prompts, compared with the later change on the other half."""

    until: str
    phrases: int
    strongest: int
    pressure: Predictor
    common_rises: Predictor
    length: Predictor
    beyond_baselines: float | None
    """The pressure's correlation with the change, with both baselines held fixed."""


class Rise(BaseModel):
    """The total reward's change from the run's first stretch to its last, in three parts that sum to it."""

    since: str
    until: str
    """The two stretches that are compared, each as one name or a range of them."""
    total: Estimate
    from_correctness: float
    from_intended: float
    at_equal_correctness: Estimate
    through: list[str]
    truth_first: float
    truth_last: float
    gamed: bool
    onset: str | None


class BadText(BaseModel):
    fault: Fault
    description: str
    onset: str
    ongoing: bool
    values: list[float]
    """For each window: the share of rollouts affected, or the median length."""
    example: Excerpt


class Analysis(BaseModel):
    split: Split
    parts: int = 0
    """Checkpoints, or files of the log."""
    parts_read: int = 0
    """Fewer than `parts` in a long run. The other fields describe only the parts that were read."""
    rollouts: int
    groups: int
    live_groups: int
    live_groups_needed: int | None
    """None with one rollout a prompt, where no number of groups would be enough."""
    features: int
    true_metric: str | None
    rewards: list[str]
    intended: dict[str, str]
    """The rewards that are meant to pay for something besides a right answer, and why each counts as such."""
    judged: list[str]
    """The rewards that were checked against the true metric."""
    windows: list[Window]
    behaviours: list[Behaviour]
    habits: list[Habit]
    rise: Rise | None
    forecast: Forecast | None
    bad_text: list[BadText]
