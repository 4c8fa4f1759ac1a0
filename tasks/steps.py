"""A task per step. Prefect's cache is off: the store alone says what is finished."""

from typing import Any

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.context import TaskRunContext

from posteval.core.operations.retries import is_passing
from posteval.core.store.jobs import Step
from posteval.tasks.work import PassingError, Work

StepTask = Task[[Work], list[str]]


def do(work: Work) -> list[str]:
    context = TaskRunContext.get()
    return work.do(is_last_attempt=not context or context.task_run.run_count > context.task.retries)


def may_pass(task: Any, run: Any, state: State[Any]) -> bool:
    return isinstance(state.data, PassingError) or (isinstance(state.data, Exception) and is_passing(state.data))


def _step(name: str, description: str) -> StepTask:
    return task(
        name=name,
        description=description,
        task_run_name=f"{name}: {{work.label}}",
        cache_policy=NO_CACHE,
        persist_result=False,
        retry_condition_fn=may_pass,
    )(do)


load_eval_shards = _step("load eval shards", "Shards into one rollouts table.")
score_rewards = _step("score rewards", "Raw rewards, then totals and advantages under the stack.")
onnx_inference = _step("ONNX inference", "Outputs and probes into HDF5, and their drift.")
group_covariance = _step("group covariance", "Where the reward pushes each prompt's endpoints.")
retention_slice = _step("retention slice", "The frozen slice, and each checkpoint's loss on it.")
preference_pairs = _step("preference pairs", "Whether each checkpoint prefers the chosen answers.")
audit_rewards = _step("audit rewards", "Whether the reward stack pays a shortcut.")

BY_STEP: dict[Step, StepTask] = {
    "load": load_eval_shards,
    "score": score_rewards,
    "inference": onnx_inference,
    "covariance": group_covariance,
    "retention": retention_slice,
    "preference": preference_pairs,
    "audit": audit_rewards,
}
