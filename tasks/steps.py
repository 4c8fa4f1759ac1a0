"""A task per step. Prefect's cache is off: the store alone says what is finished."""

from collections.abc import Callable

from prefect import Task, task
from prefect.cache_policies import NO_CACHE

from posteval.core.store.jobs import Step
from posteval.tasks.work import Work

StepTask = Task[[Work], list[str]]


def _step(name: str, description: str) -> StepTask:
    do: Callable[[Work], list[str]] = lambda work: work.do()  # noqa: E731
    return task(
        name=name,
        description=description,
        task_run_name=f"{name}: {{work.label}}",
        cache_policy=NO_CACHE,
        persist_result=False,
    )(do)


TASKS: dict[Step, StepTask] = {
    "load": _step("load eval shards", "Shards into one rollouts table."),
    "score": _step("score rewards", "Raw rewards, then totals and advantages under the stack."),
    "inference": _step("ONNX inference", "Outputs and probes into HDF5, and their drift."),
    "covariance": _step("group covariance", "Where the reward pushes each prompt's endpoints."),
    "retention": _step("retention slice", "The frozen slice, and each checkpoint's loss on it."),
    "preference": _step("preference pairs", "Whether each checkpoint prefers the chosen answers."),
    "audit": _step("audit", "Whether the reward stack pays a shortcut."),
}
