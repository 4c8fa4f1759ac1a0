"""From a configuration to the jobs that it calls for. Planning hashes inputs, and does no other work."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise

from posteval.core.checkpoints import BASE, Checkpoint, Checkpoints, discover
from posteval.core.config import Config
from posteval.core.engine.ledger import read_digests, read_log_records, read_records
from posteval.core.errors import InputError, PostevalError, suggest
from posteval.core.models.base_model import base_location, plan_base_note, with_base
from posteval.core.plan import CheckpointPlan, HasNoSuchFiles, Plan, Record, Slots
from posteval.core.rollouts.by_step import any_step, first_of_each_kind, with_evaluated_steps
from posteval.core.step_definition import Step
from posteval.core.steps import STEPS
from posteval.core.store import Store

Selection = Callable[[list[Checkpoint]], Collection[str]]
"""Picks names from the checkpoints found."""


def make_plan(config: Config, select: Selection | None = None, store: Store | None = None) -> Plan[Config]:
    """Plan the selected checkpoints (by default, all), the baseline, and those that the store has seen.

    Nothing is written. A problem with one checkpoint or step is kept in the plan, and stops no other.
    """
    store = store or Store(config.store)
    store.check()
    records, digests = read_records(store, config.checkpoints), read_digests(store)
    found = _checkpoints(config, records)
    if found and found[0].weights_only:
        records |= read_records(store, Checkpoints.model_construct(paths=(found[0].url,)))
    if pattern := any_step(config):
        records = read_records(store, Checkpoints.model_construct(glob=pattern)) | records
        found = with_evaluated_steps(found, config, digests, (record.checkpoint for record in records.values()))
    baseline = _baseline(config, found)
    selected = set(select(found) if select else (checkpoint.name for checkpoint in found))
    selected.update(checkpoint.name for checkpoint in first_of_each_kind(found, config, digests))
    wanted = {baseline, *records, *selected}
    if found and found[0].weights_only:  # what the base model lacks is measured against the checkpoint after it
        wanted.add(found[1].name)
    wanted.update(name for step in STEPS for name in step.checkpoints_named(config))
    checkpoints = {
        checkpoint.name: CheckpointPlan(checkpoint, store, digests, records.get(checkpoint.name))
        for checkpoint in found
        if checkpoint.name in wanted
    }
    for before, after in pairwise(checkpoints.values()):
        before.after, after.before = after, before
    plan = Plan(config, store, digests, found, checkpoints, checkpoints.get(baseline), selected)

    plan.log_records = read_log_records(store, config)
    plan_base_note(plan)
    with store.listed():  # planners look for earlier attempts, most of which aren't there
        for step in STEPS:
            _plan_step(step, plan)
    return plan


def _plan_step(step: Step[Config], plan: Plan[Config]) -> None:
    for first in step.plan_first:
        with _keeping_problems(plan):
            first(plan)
    for each in step.plan_each:
        for checkpoint in plan.checkpoints.values():
            with _keeping_problems(checkpoint):
                each(plan, checkpoint)
    for each in step.plan_log:
        for part in plan.log:
            with _keeping_problems(part):
                each(plan, part)
    for last in step.plan_last:
        with _keeping_problems(plan):
            last(plan)


def by_name(names: Collection[str] | None) -> Selection | None:
    """The checkpoints with these names; with none, all."""

    def select(found: list[Checkpoint]) -> Collection[str]:
        known = [checkpoint.name for checkpoint in found]
        for name in names or ():
            if name not in known:
                raise InputError(f"No checkpoint is named {name!r}. {suggest(name, known)}")
        return names or ()

    return select if names else None


def require_checkpoints(plan: Plan) -> None:
    """A glob that matches nothing is a mistake, except to a schedule that starts before the training does."""
    if plan.config.checkpoints and not plan.found:
        raise InputError(f"checkpoints.glob: nothing matches {plan.config.checkpoints.glob}. Check the pattern.")
    if plan.awaits and not any(slots.jobs for slots in plan.all_slots()):
        raise InputError(plan.awaits[0])
    if not any(slots.jobs or slots.problems for slots in plan.all_slots()):
        raise InputError(
            "The configuration asks for nothing. It needs [checkpoints] with [[rewards]], [inference] `inputs`, "
            "[retention] or [preference]; or [training]; or an [audit]."
        )


def _checkpoints(config: Config, records: dict[str, Record]) -> list[Checkpoint]:
    if not config.checkpoints:
        return []
    found = discover(config.checkpoints, (record.checkpoint for record in records.values()))
    has_a_use = config.checkpoints.baseline == BASE or any(step.uses_weights(config) for step in STEPS)
    return with_base(found, base_location(config, found, records.values()), add=has_a_use)


def _baseline(config: Config, found: list[Checkpoint]) -> str:
    """`checkpoints.baseline`, else the base model, else the first checkpoint."""
    names = [checkpoint.name for checkpoint in found]
    name = config.checkpoints and config.checkpoints.baseline
    if name in names:
        return str(name)
    base = next((checkpoint.name for checkpoint in found if checkpoint.is_base and checkpoint.base), None)
    if names and name and not (name == BASE and base):
        raise InputError(f"checkpoints.baseline: no checkpoint is named {name!r}. {suggest(name, names)}")
    return base or next(iter(names), "")


@contextmanager
def _keeping_problems(slots: Slots) -> Iterator[None]:
    try:
        yield
    except HasNoSuchFiles:
        pass
    except PostevalError as error:
        slots.problems.append(error)
