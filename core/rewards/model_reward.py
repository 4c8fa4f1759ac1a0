"""The job of a reward that is a model."""

from dataclasses import dataclass

from posteval.core.models.model import Model, reward_model, reward_options
from posteval.core.models.settings import RewardOptions, Running
from posteval.core.plan import Plan
from posteval.core.rewards.settings import Reward
from posteval.core.store import Draft, Job, Store


@dataclass(frozen=True, eq=False)
class ModelReward(Job):
    kind = "model-reward"
    step = "score"
    version = 2
    gpu = True

    model: Model
    rollouts: Job
    options: RewardOptions

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.rewards.model_scores import write_model_reward

        write_model_reward(store, self.model, store.open(self.rollouts), self.options, out)


def model_reward(plan: Plan, reward: Reward, rollouts: Job) -> Job:
    """The raw scores of a [[rewards]] entry that has `model`, for any job that writes rollouts."""
    location = str(reward.model)
    options = reward_options(location, reward.options)
    # How it runs goes with the model, which keeps what it should out of the key.
    scoring = RewardOptions(**options.model_dump(exclude=set(Running.model_fields)))
    return ModelReward(reward_model(plan, location, reward.options), rollouts, scoring)
