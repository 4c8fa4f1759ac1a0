"""Score rewards. Each reward's raw scores are an artifact of their own, which no weight, gate or name enters."""

from dataclasses import dataclass, field

from posteval.core.plan import CheckpointPlan, Plan
from posteval.core.rewards.calling import Call
from posteval.core.rewards.grading import IN_WORKERS, RawScores, plan_built_in
from posteval.core.rewards.model_reward import model_reward
from posteval.core.rewards.options import BUILT_IN
from posteval.core.rewards.settings import Reward, RewardsConfig
from posteval.core.rewards.stack import Stack
from posteval.core.rewards.text import plan_text
from posteval.core.store import Draft, Job, Store
from posteval.core.user_code import UserFunction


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


def plan_scores(plan: Plan[RewardsConfig], checkpoint: CheckpointPlan) -> None:
    config, rollouts = plan.config, checkpoint.jobs.get("rollouts")
    if rollouts is None:
        return
    features = checkpoint.add("features", plan_text(plan, rollouts))
    rewards = [(r.name, checkpoint.add(f"reward/{r.name}", _raw_scores(plan, r, rollouts))) for r in config.rewards]
    if rewards:
        breakdown = config.shards_of(checkpoint.split).breakdown
        checkpoint.add("scores", Scores(rollouts, features, tuple(rewards), config.stack, breakdown))


def plan_raw_scores(plan: Plan[RewardsConfig], rollouts: Job) -> dict[str, Job]:
    """Jobs that score any rollouts table, such as a made-up one. A logged column can't, and is left out."""
    return {reward.name: _raw_scores(plan, reward, rollouts) for reward in plan.config.rewards if not reward.column}


def _raw_scores(plan: Plan[RewardsConfig], reward: Reward, rollouts: Job) -> Job:
    use = reward.use
    if reward.column:
        return LoggedReward(rollouts, reward.column)
    if use is None:
        return model_reward(plan, reward, rollouts)
    if use in BUILT_IN and (graded := plan_built_in(plan, reward, rollouts)):
        return graded
    use = IN_WORKERS.get(use, use)
    call = Call(reward.convention, reward.messages, reward.component, reward.options)
    return FunctionReward(rollouts, plan.function(use), call, reward.timeout, plan.config.execution.workers)
