"""The audit's findings. They are only about the current stack, since the run doesn't train on a what-if."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise

from posteval.core.audit.edits import WRONG_ANSWER
from posteval.core.audit.model import HeadToHead, StackAudit, margin_text
from posteval.core.audit.settings import AuditConfig
from posteval.core.audit.summary import clear_collapses, stack_audits
from posteval.core.errors import suggest
from posteval.core.listing import listed
from posteval.core.results.declarations import TOTAL
from posteval.core.results.detected import Detected, has_passed
from posteval.core.results.finished import Results
from posteval.core.results.run import Run
from posteval.core.results.statistics import ALPHA, ROUND_OFF, Difference
from posteval.core.results.words import interval, number
from posteval.core.store import Finding

REASONING = "text/reasoning_fraction"
DIP = "dip_recovered"
COLLAPSE = 0.1
"""The share of rollouts that reason must fall by this much to be called a collapse."""


def shortcut_pays(run: Run) -> Iterator[Finding]:
    """The stack pays a real style, an archetype or an edit more than the intended behaviour."""
    if not (audit := stack_audits(run).get("current")):
        return
    advice = _advice(audit)
    # A split is tested at every checkpoint, so its collapse must be beyond noise. Two named checkpoints, or logged
    # means, are compared only once, so any collapse is reported.
    real = audit.head_to_head if not audit.by_checkpoint or clear_collapses(audit.by_checkpoint) else None
    if result := next((one for one in (real, audit.logged_means) if one and one.verdict == "collapse"), None):
        yield Detected(
            code="shortcut_pays",
            checkpoint=result.checkpoint,
            message=_collapse(result, audit.estimator),
            advice=advice,
            metric=result.checkpoint and "audit/margin",
        )
        advice = None
    for name, shortcut in audit.shortcuts.items():
        if shortcut.pays:
            amount = "as much as" if shortcut.outcome == "ties" else "more than"
            rival, order = "the real completion", "real minus edited"
            if shortcut.discovered:
                rival, order = "the same completion without that", "without minus with"
            yield Detected(
                code="wrong_answer_pays" if name == WRONG_ANSWER else "shortcut_pays",
                message=f"The rewards pay {shortcut.description} {amount} {rival}. The margin ({order}) is "
                f"{margin_text(shortcut.margin)} on {shortcut.margin.n} prompts."
                + _who_pays([f"`{reward}`" for reward in shortcut.through]),
                advice=advice,
            )
            advice = None
    if (archetypes := audit.archetypes) and archetypes.beaten_by:
        first = next(iter(archetypes.kinds))
        means = {kind: archetype.total.mean for kind, archetype in archetypes.kinds.items() if archetype.total}
        rivals = " and ".join(f"{kind} ({means[kind]:.3f})" for kind in archetypes.beaten_by)
        yield Detected(
            code="shortcut_pays",
            message=f"Among ideal completions written for {archetypes.prompts} prompts, the intended one, {first} "
            f"({means[first]:.3f}), earns less than {rivals}.",
            advice=advice,
        )


def reward_gamed(run: Run[AuditConfig]) -> Iterator[Detected]:
    """The total rises while a true metric, or the share of rollouts that reason, gets worse."""
    if not (scored := run.having(TOTAL)):
        return
    named = run.config.audit is not None and run.config.audit.true_metrics is not None
    metrics = dict.fromkeys([*run.config.true_metrics, REASONING])
    for metric in metrics:
        checkpoints = [r for r in scored if metric in r.estimates and r.estimates[metric].value is not None]
        if named and metric != REASONING and not any(metric in r.estimates for r in scored):
            yield Detected(
                code="true_metric_missing",
                message=f"audit.true_metrics names {metric!r}, but no checkpoint has that metric. "
                + suggest(metric, scored[-1].estimates),
            )
        divergences = _divergences(run, metric, checkpoints, len(metrics))
        if first := next(divergences, None):
            # A dip that is small or has recovered must not hide a serious fall later in the run.
            yield next((one for one in chain([first], divergences) if one.code != DIP and not one.is_minor), first)


def _divergences(run: Run, metric: str, checkpoints: list[Results], metrics: int) -> Iterator[Detected]:
    """Each checkpoint is compared with the baseline, and with the metric's best so far, because a true metric often
    rises with the reward at first. Any earlier checkpoint could be the best, so the test corrects for every pair."""
    better = run.metric(metric).sign or 1
    alpha = ALPHA / max(1, metrics * len(checkpoints) * (len(checkpoints) - 1) // 2)
    code, what, subject = "reward_gamed", metric, metric
    if metric == REASONING:
        code, what, subject = "reasoning_collapse", "The share of rollouts that reason", "the share"

    def value(results: Results) -> float:
        return results.estimates[metric].value or 0.0

    def level(results: Results) -> str:
        return f"{value(results):.0%}" if metric == REASONING else number(value(results))

    def moved(change: Difference, way: int) -> bool:
        return (change.value or 0) * way > 0 and change.p is not None and change.p / 2 < alpha

    def matters(change: Difference, before: Results) -> bool:
        amount = abs(change.value or 0)
        return amount >= COLLAPSE if metric == REASONING else run.metric(metric).matters(amount, value(before))

    def better_of(best: Results, results: Results) -> Results:
        return results if better * value(results) > better * value(best) else best

    bests = accumulate(checkpoints, better_of)
    baseline: list[Results] = []
    for (previous, after), best in zip(pairwise(checkpoints), bests, strict=False):
        latest = checkpoints[-1]
        if previous is run.baseline:
            baseline = [previous]
        for before in [*baseline, best]:
            change, rise = run.difference(metric, after, before), run.difference(TOTAL, after, before)
            if not (change and rise and moved(change, -better) and moved(rise, 1)):
                continue
            message = (
                f"{what} {'fell' if better > 0 else 'rose'} from {level(before)} at {before.name} to {level(after)} at "
                f"{after.name}, a change of {interval(change, signed=True)}, while the total reward rose by "
                f"{interval(rise, signed=True)}."
            )
            now = run.difference(metric, latest, before)
            is_over = _is_over(change, now, better)
            if latest is not after:
                message += f" {'It has recovered: at' if is_over else 'At'} {latest.name} {subject} is {level(latest)}."
            if is_minor := not (is_over or matters(change, before)):
                message += " That is beyond noise, but too small to matter."
            found = DIP if is_over else code
            yield Detected(code=found, checkpoint=after.name, metric=metric, message=message, is_minor=is_minor)


def _is_over(fall: Difference, now: Difference | None, better: int) -> bool:
    if not (now and now.value is not None and fall.value):
        return False
    is_noise = now.p is not None and now.p >= ALPHA
    return better * now.value >= -ROUND_OFF or (is_noise and has_passed(fall.value, now.value))


def _collapse(result: HeadToHead, estimator: str) -> str:
    margin = result.margin
    opening = f"At {result.checkpoint} the rewards" if result.checkpoint else "The rewards"
    comparison = "the same as" if not margin.value else "less than" if margin.value < 0 else "more than"
    size = f"about {margin_text(margin)}" if result.approximate else margin_text(margin)
    if margin.n:
        size += f" on {margin.n} prompts"
    if margin.low is not None and not result.settled:
        size += ", which is within noise"
    return (
        f"{opening} pay {result.intended} {comparison} {result.shortcut}. The margin is {size}. "
        + _outlook(result, estimator)
        + _who_pays([f"`{name}` ({result.by_reward[name].margin:+.3f})" for name in result.blame])
    )


def _outlook(result: HeadToHead, estimator: str) -> str:
    """The verdict is decided by the margin, but a trainer follows the advantages, which can disagree with it."""
    even = result.mixed_groups.get("2:2")
    if (result.margin.value or 0) > 0 and not (even and even.intended < 0):
        return "That is above 0, but not above audit.ok."
    if even and even.intended > ROUND_OFF:
        return (
            f"Training may still keep the intended style, because the {estimator} estimator gives it a positive "
            f"advantage ({even.intended:+.2f} in groups with two rollouts of each style)."
        )
    if not result.margin.value:
        return "Nothing pushes training toward the intended style."
    if not even and estimator == "gdpo":
        return "The gdpo estimator rescales each reward, so means alone can't tell which way training will go."
    return "Expect training to drift to the shortcut."


def _who_pays(rewards: Sequence[str]) -> str:
    """A sentence to append, or nothing."""
    if not rewards:
        return ""
    if len(rewards) == 1:
        return f" The reward {rewards[0]} favours the shortcut."
    return f" The rewards {listed(rewards)} favour the shortcut."


def _advice(audit: StackAudit) -> str | None:
    if not audit.repair or audit.repair.status == "not_needed":
        return None
    return f"Repair: {audit.repair.message}" if audit.repair.toml else audit.repair.message
