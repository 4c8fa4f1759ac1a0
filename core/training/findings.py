"""What the trainer's own curves show, and what the reader must know about the log."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from posteval.core.arrays import Floats, Ints
from posteval.core.results.changes import Change, changes
from posteval.core.results.run import Run
from posteval.core.results.words import interval, number
from posteval.core.store import Finding
from posteval.core.training.settings import TrainingConfig
from posteval.core.training.trainer_state import ENTROPY, KL

STRETCH = 10
"""A level is the median of this many logged steps, so that no single batch decides it."""
COLLAPSED_TO = 0.2
"""Entropy falls in most healthy runs, often by half. Under a fifth of its start, little is left to explore with."""
JUMP_FACTOR, JUMP_NATS = 5.0, 0.1
"""KL starts at 0 and multiplies in any run's first steps, so a jump must also be large in nats per token."""


@dataclass(frozen=True)
class Event:
    code: str
    metric: str
    step: int
    message: str


def harmful_events(run: Run) -> Iterator[Finding]:
    """An entropy collapse or a lasting jump in KL, where a score gets worse with it."""
    for event in _events(run):
        if (fall := _fall_after(run, event.step)) and run.training:
            window = next(w for w in run.training.checkpoints if (w.checkpoint.step or 0) >= event.step)
            change = interval(fall.difference, signed=True)
            message = (
                f"{event.message} {fall.metric} got worse with it: {change} from {fall.since.name} to {fall.at.name}."
            )
            yield Finding(code=event.code, checkpoint=window.name, metric=event.metric, message=message, split="train")


def several_steps(run: Run) -> Iterator[Finding]:
    """A whole log that was named as one checkpoint."""
    for results in run.checkpoints:
        steps = results.artifacts["rollouts"].facts.get("steps", []) if "rollouts" in results.artifacts else []
        if len(steps) > 1:
            message = (
                f"{results.name} holds rollouts of {len(steps):,} steps, from {steps[0]} to {steps[-1]}, and they are "
                "averaged together. To follow them step by step, name the file in `files` under [training]."
            )
            yield Finding(code="several_steps", checkpoint=results.name, message=message)


def notes(run: Run[TrainingConfig]) -> Iterator[str]:
    for event in _events(run):
        if not _fall_after(run, event.step):
            yield f"{event.message} No score got worse with it, as far as the data shows."
    if steps := sorted({*run.facts.get("overwritten_steps", ()), *(run.pooled.evaluation_steps if run.log else ())}):
        listed = ", ".join(map(str, steps)) if len(steps) <= 6 else f"{steps[0]}, {steps[1]} … {steps[-1]}"
        yield (
            f"TRL wrote evaluation rollouts over its log of {'step' if len(steps) == 1 else 'steps'} {listed}. The "
            "training rollouts of those steps are lost, and only the end of the eval set was kept, so these files are "
            "left out."
        )
    if run.training and not any("scores" in results.artifacts for results in run.checkpoints):
        yield (
            "There are no evaluation rollouts, so the rewards are those of training batches, whose prompts change from "
            "step to step. Rollouts of fixed prompts for each checkpoint would add paired comparisons and a checkpoint "
            "to keep."
        )


def _events(run: Run) -> Iterator[Event]:
    for metric, detect in ((ENTROPY, entropy_collapse), (KL, kl_jump)) if run.log else ():
        curve = run.pooled.curves.filter(split="train", metric=metric)
        if len(curve) >= 2 * STRETCH and (event := detect(curve["step"].to_numpy(), curve["value"].to_numpy())):
            yield event


def entropy_collapse(steps: Ints, entropy: Floats) -> Event | None:
    """From some step to the end, its level is under a fifth of what it was at the start."""
    levels = _levels(entropy)
    if levels[0] <= 0 or levels[-1] >= COLLAPSED_TO * levels[0]:
        return None
    step = int(steps[np.flatnonzero(levels >= COLLAPSED_TO * levels[0])[-1] + STRETCH // 2])
    message = f"Entropy collapsed by step {step}: from {number(levels[0])} at the start to {number(levels[-1])} now."
    return Event("entropy_collapse", ENTROPY, step, message)


def kl_jump(steps: Ints, kl: Floats) -> Event | None:
    """Its level multiplies from one stretch to the next, and never falls back. A spike, or a steady rise, is none."""
    levels = _levels(kl)
    before, after = levels[:-STRETCH], levels[STRETCH:]
    lowest_later = np.minimum.accumulate(after[::-1])[::-1]
    is_jump = (after >= JUMP_FACTOR * before) & (after - before >= JUMP_NATS) & (lowest_later >= (before + after) / 2)
    is_jump[:STRETCH] = False  # the rise from 0
    if not is_jump.any():
        return None
    first = int(is_jump.argmax())
    is_high = kl[first + STRETCH :] >= (before[first] + after[first]) / 2
    step = int(steps[first + STRETCH + is_high.argmax()])
    message = f"KL jumped at step {step}, from {number(before[first])} to {number(after[first])}, and stayed high."
    return Event("kl_jump", KL, step, message)


def _levels(values: Floats) -> Floats:
    return np.median(np.lib.stride_tricks.sliding_window_view(values, STRETCH), axis=1)


def _fall_after(run: Run, step: int) -> Change | None:
    """A score that is worse beyond noise at or after this step, in evaluation or else in training."""
    falls = (change for series in run.splits for change in changes(series) if not change.better)
    return next((fall for fall in falls if (fall.at.checkpoint.step or 0) >= step), None)
