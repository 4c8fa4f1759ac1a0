"""Score rewards. Each reward's raw scores are an artifact of their own, which no weight, gate or name enters."""

from dataclasses import dataclass, field
from importlib import metadata

from posteval.core.config.base import Section
from posteval.core.config.built_in import BUILT_IN, Anchors
from posteval.core.config.rewards import Reward
from posteval.core.errors import InputError
from posteval.core.plan.model import CheckpointPlan, Plan
from posteval.core.rewards.calling import Call
from posteval.core.rewards.stack import Stack
from posteval.core.store import Draft, Job, Store
from posteval.core.user_code import UserFunction


@dataclass(frozen=True, eq=False)
class ReadText(Job):
    kind = "text"
    step = "score"

    rollouts: Job
    anchors: tuple[str, ...] | None
    """None where no temporal reward is wanted."""
    threads: int = field(compare=False)

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.rewards.raw import read_text

        read_text(store.open(self.rollouts), self.anchors, self.threads, out)


@dataclass(frozen=True, eq=False)
class RawScores(Job):
    kind = "reward"
    step = "score"

    rollouts: Job


@dataclass(frozen=True, eq=False)
class TemporalReward(RawScores):
    text: ReadText
    temporal: str

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.rewards.raw import pick_temporal

        pick_temporal(store.open(self.rollouts), store.open(self.text), self.temporal, out)


@dataclass(frozen=True, eq=False)
class BuiltInReward(RawScores):
    use: str
    options: Section

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.rewards.raw import score_built_in

        score_built_in(store.open(self.rollouts), self.use, self.options, out)


@dataclass(frozen=True, eq=False)
class LoggedReward(RawScores):
    column: str

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.rewards.raw import read_logged

        read_logged(store.open(self.rollouts), self.column, out)


@dataclass(frozen=True, eq=False)
class FunctionReward(RawScores):
    function: UserFunction
    call: Call
    timeout: float
    workers: int = field(compare=False)

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.rewards.raw import score_function

        score_function(store.open(self.rollouts), self.function, self.call, self.timeout, self.workers, out)


@dataclass(frozen=True, eq=False)
class Scores(Job):
    kind = "scores"
    step = "score"
    shows = {"scores": "scores.parquet"}

    rollouts: Job
    features: Job
    rewards: tuple[tuple[str, Job], ...]
    stack: Stack
    breakdown: tuple[str, ...]

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.rewards.scores import write_scores

        rewards = {name: store.open(job) for name, job in self.rewards}
        write_scores(store.open(self.rollouts), store.open(self.features), rewards, self.stack, self.breakdown, out)


def plan_scores(plan: Plan, checkpoint: CheckpointPlan) -> None:
    config, rollouts = plan.config, checkpoint.jobs.get("rollouts")
    if rollouts is None:
        return
    features = checkpoint.add("features", plan_text(plan, rollouts))
    rewards = [(r.name, checkpoint.add(f"reward/{r.name}", _raw_scores(plan, r, rollouts))) for r in config.rewards]
    if rewards:
        breakdown = config.shards.breakdown if config.shards else ()
        checkpoint.add("scores", Scores(rollouts, features, tuple(rewards), config.stack, breakdown))


def plan_raw_scores(plan: Plan, rollouts: Job) -> dict[str, Job]:
    """Jobs that score any rollouts table, such as a made-up one. A logged column can't, and is left out."""
    return {reward.name: _raw_scores(plan, reward, rollouts) for reward in plan.config.rewards if not reward.column}


def plan_text(plan: Plan, rollouts: Job, anchors: tuple[str, ...] | None = None) -> ReadText:
    """The one reading of the completions that their features and the temporal rewards share."""
    temporal = [reward for reward in plan.config.rewards if _temporal(reward)]
    if temporal and anchors is None:
        anchors = Anchors.model_validate(next((r.options for r in temporal if r.options), {})).anchors
    return ReadText(rollouts, anchors, plan.config.execution.workers)


def _temporal(reward: Reward) -> str | None:
    family, _, name = (reward.use or "").partition(".")
    return name if family == "temporal" and ":" not in name else None


def _raw_scores(plan: Plan, reward: Reward, rollouts: Job) -> Job:
    use = reward.use
    if reward.column:
        return LoggedReward(rollouts, reward.column)
    if use is None:
        from posteval.core.plan.inference import model_reward

        return model_reward(plan, reward, rollouts)
    if name := _temporal(reward):
        anchors = Anchors.model_validate(reward.options).anchors if name == "format" else None
        return TemporalReward(rollouts, plan_text(plan, rollouts, anchors), name)
    if use == "math.symbolic":
        _require_math_verify()
        use = "posteval.core.rewards.symbolic:equivalent"
    if use in BUILT_IN:
        return BuiltInReward(rollouts, use, BUILT_IN[use].model_validate(reward.options))
    call = Call(reward.convention, reward.messages, reward.component, reward.options)
    return FunctionReward(rollouts, plan.function(use), call, reward.timeout, plan.config.execution.workers)


def _require_math_verify() -> None:
    try:
        metadata.version("math-verify")
    except metadata.PackageNotFoundError:
        raise InputError("math.symbolic needs math-verify. Install posteval with its `math` extra.") from None
