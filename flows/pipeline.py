"""The flows. All but the GPU step are one sweep, asked for in different ways, and return the summary."""

from typing import Any

from prefect import get_run_logger

from posteval.core.operations.backfill import Steps
from posteval.core.operations.sweep import Request, Sweep
from posteval.flows.base import UnfinishedError, posteval_flow, prepared
from posteval.flows.dispatch import tasks_of
from posteval.flows.server import is_embedded
from posteval.tasks import steps
from posteval.tasks.report import announce, write_report


def run_sweep(request: Request, gpu_deployment: str | None) -> dict[str, Any]:
    sweep = prepared(request)
    for name, reason in sweep.waiting.items():
        get_run_logger().info("Waiting for %s: %s.", name, reason)
    with tasks_of(sweep, gpu_deployment) as tasks:
        for wave in sweep.waves(tasks.runner.width):
            tasks.add(steps.load_eval_shards, wave["load"])
            tasks.add(steps.score_rewards, wave["score"])
            tasks.add(steps.onnx_inference, wave["inference"])
            tasks.add(steps.group_covariance, wave["covariance"])
            tasks.add(steps.retention_slice, wave["retention"])
            tasks.add(steps.preference_pairs, wave["preference"])
            tasks.add(steps.audit_rewards, wave["audit"])
            tasks.finish()
            if not wave.is_last:
                write_report(sweep, is_final=False)
    write_report(sweep, is_final=True)
    if not is_embedded():  # nobody listens there, and the news would be spent
        announce(sweep)
    if errors := sweep.errors():
        raise UnfinishedError(errors, sweep.summary)
    return sweep.summary


@posteval_flow("evaluate")
def evaluate(config: str, checkpoints: list[str] | None = None, gpu_deployment: str | None = None) -> dict[str, Any]:
    """Evaluate what is new: every checkpoint, or those named and the baseline."""
    return run_sweep(Request(config, tuple(checkpoints or ())), gpu_deployment)


@posteval_flow("backfill")
def backfill(
    config: str,
    from_step: int | None = None,
    to_step: int | None = None,
    every: int = 1,
    gpu_deployment: str | None = None,
) -> dict[str, Any]:
    """Evaluate the steps in a range that are multiples of `every`, coarse to fine."""
    return run_sweep(Request(config, backfill=Steps(from_step, to_step, every)), gpu_deployment)


@posteval_flow("sweep")
def sweep(config: str, gpu_deployment: str | None = None) -> dict[str, Any]:
    """Evaluate each new checkpoint that is completely written. For a schedule."""
    return run_sweep(Request(config, scheduled=True), gpu_deployment)


@posteval_flow("audit")
def audit(config: str, checkpoints: list[str] | None = None, gpu_deployment: str | None = None) -> dict[str, Any]:
    """The reward audit, and no more than it needs."""
    return run_sweep(Request(config, tuple(checkpoints or ()), audit_only=True), gpu_deployment)


@posteval_flow("gpu-step")
def gpu_step(config: str, artifacts: list[str], checkpoints: list[str]) -> list[str]:
    """Make these artifacts of these checkpoints on this machine, for a sweep that runs on another."""
    parents = Sweep(Request(config, tuple(checkpoints)))
    with tasks_of(parents, here=True) as tasks:
        for step, task in steps.BY_STEP.items():
            tasks.add(task, [job for job in parents.jobs if job.step == step and job.id in artifacts])
        tasks.finish()
    parents.require(artifacts)
    return artifacts
