"""Forgetting: the loss on the held-out slice rising beyond noise."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import comb

import numpy as np
import pyarrow.compute as pc

from posteval.core.report.history import History, Results
from posteval.core.retention.frozen import SECTIONS, some
from posteval.core.retention.losses import unit_names
from posteval.core.statistics import ALPHA, Difference, common
from posteval.core.store import Finding

# The same weights, run in other batches, differ by float32's round-off. That is no change, however regular.
ROUND_OFF = 1e-5
UNITS = {"loss": "nats per token", "bits_per_byte": "bits per byte"}


@dataclass(frozen=True)
class Forgotten:
    section_id: str
    text: str
    metric: str
    """What `before` and `after` are: retention/loss, or retention/bits_per_byte where the tokenizers differ."""
    before: float
    after: float
    size: int
    """In tokens, or in bytes."""
    contribution: float
    """What the section adds to the checkpoint's rise in that metric."""


def forgetting(history: History) -> Iterator[Finding]:
    """Against the baseline. Where the loss never passes that, against its lowest: it fell, and came back."""
    scored = after_baseline(history, "retention/loss")
    if history.baseline and "retention/loss" in history.baseline.samples:
        scored.insert(0, history.baseline)
    if len(scored) < 2:
        return
    # Only rises count, so each of the two searches spends half of the two-sided ALPHA.
    lowest = min(range(len(scored)), key=lambda index: _rise(history, scored[index], scored[0]))
    searches = [(0, len(scored) - 1)] + [(lowest, comb(len(scored), 2))] * (lowest > 0)
    for start, comparisons in searches:
        before = scored[start]
        if run := last_run(scored[start + 1 :], partial(_rose, history, before, ALPHA / comparisons)):
            yield _finding(history, before, run, is_over=run[-1] is not scored[-1])
            return


def after_baseline(history: History, metric: str) -> list[Results]:
    """The later checkpoints that have this metric."""
    places = {results.name: place for place, results in enumerate(history.checkpoints)}
    start = places[history.baseline.name] if history.baseline else -1
    return [results for results in history.having(metric) if places[results.name] > start]


def last_run(checkpoints: Sequence[Results], holds: Callable[[Results], bool]) -> list[Results]:
    """The last unbroken run of checkpoints of which something holds. Its first is where that began."""
    run: list[Results] = []
    for results in reversed(checkpoints):
        if holds(results):
            run.insert(0, results)
        elif run:
            break
    return run


def loss_metric(part: str, after: Results, before: Results) -> str:
    """A loss per token means another thing under another tokenizer. A loss per byte doesn't."""
    loss = f"{part}/loss"
    return loss if after.scales.get(loss) == before.scales.get(loss) else f"{part}/bits_per_byte"


def most_forgotten(history: History, after: Results, before: Results | None = None, count: int = 10) -> list[Forgotten]:
    """The sections that add most to the rise since `before` (by default, the baseline).

    Ranked by the rise per token alone, the list would be of the shortest sections.
    """
    before = before or history.baseline
    if before is None or "slice" not in history.artifacts:
        return []
    metric = loss_metric("retention", after, before)
    if metric not in after.samples or metric not in before.samples:
        return []
    now, then = common(after.samples[metric], before.samples[metric])
    if now.weights is None or not len(now):
        return []
    shares = (now.values - then.values) * now.weights / now.weights.sum()
    worst = np.argsort(-shares, kind="stable")[: min(count, np.count_nonzero(shares > 0))]
    sections = history.artifacts["slice"].table(SECTIONS, ["section_id", "digest", "text"])
    rows = sections.take(pc.index_in(now.units.take(worst), value_set=unit_names(sections).combine_chunks()))
    numbers = zip(*(array[worst].tolist() for array in (then.values, now.values, now.weights, shares)), strict=True)
    return [
        Forgotten(row["section_id"], row["text"], metric, old, new, int(size), share)
        for row, (old, new, size, share) in zip(rows.to_pylist(), numbers, strict=True)
    ]


def _change(history: History, part: str, after: Results, before: Results) -> Difference | None:
    """Only on sections that both were scored on."""
    change = history.difference(loss_metric(part, after, before), after, before)
    return change if change and change.paired else None


def _rise(history: History, after: Results, before: Results) -> float:
    """As a share of the loss, which means the same per token and per byte."""
    change = _change(history, "retention", after, before)
    if not (change and change.value):
        return 0.0
    return change.value / (before.estimates[loss_metric("retention", after, before)].value or 1.0)


def _rose(history: History, before: Results, alpha: float, after: Results) -> bool:
    change = _change(history, "retention", after, before)
    tolerance = max(ROUND_OFF, history.config.retention.tolerance if history.config.retention else 0)
    return bool(change and change.p is not None and change.p < alpha and _rise(history, after, before) > tolerance)


def _finding(history: History, before: Results, run: list[Results], *, is_over: bool) -> Finding:
    began = run[0]
    last = max(run, key=lambda results: _rise(history, results, before)) if is_over else run[-1]
    metric = loss_metric("retention", last, before)
    sentences = [
        f"Forgetting began at {began.name}: by {last.name}, retention loss had risen from {before.name}'s by "
        f"{_amount(history, 'retention', last, before)}."
    ]
    if metric != "retention/loss":
        sentences.append("The two are compared in bits per byte, since their tokenizers differ.")
    sentences.append(_meanwhile(history, last, before))
    if is_over:
        sentences.append(f"After {run[-1].name} the rise is no longer clear of noise.")
    if worst := [section.section_id for section in most_forgotten(history, last, before, 3)]:
        sentences.append(f"Forgotten most: {some(worst)}.")
    return Finding(code="forgetting", checkpoint=began.name, metric=metric, message=" ".join(sentences))


def _meanwhile(history: History, after: Results, before: Results) -> str:
    change = _change(history, "validation", after, before)
    if not change or change.value is None:
        return "There is no validation loss to set beside it."
    amount = _amount(history, "validation", after, before)
    if change.high is not None and change.high < 0:
        return f"Validation loss fell meanwhile, a change of {amount}: the new is displacing the old."
    if change.low is not None and change.low > 0:
        return f"Validation loss did not fall: it rose too, by {amount}."
    return f"Validation loss did not clearly fall meanwhile: it changed by {amount}."


def _amount(history: History, part: str, after: Results, before: Results) -> str:
    change, unit = _change(history, part, after, before), UNITS[loss_metric(part, after, before).partition("/")[2]]
    assert change and change.value is not None
    interval = "" if change.low is None else f"95% interval {change.low:+.3g} to {change.high:+.3g}, "
    return f"{change.value:+.3g} {unit} ({interval}{change.n:,} sections)"
