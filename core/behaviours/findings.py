"""The step's findings, and its notes on what it could not judge."""

from collections.abc import Iterator, Sequence

from posteval.core.audit.findings import reward_gamed
from posteval.core.behaviours.jobs import slot
from posteval.core.behaviours.model import Analysis, BadText, Behaviour, Confirmation
from posteval.core.behaviours.results import analyses
from posteval.core.behaviours.settings import BehavioursConfig
from posteval.core.behaviours.timeline import WINDOW_GROUPS
from posteval.core.listing import listed
from posteval.core.results.declarations import TOTAL
from posteval.core.results.detected import Detected
from posteval.core.results.run import Run
from posteval.core.results.words import count, interval, number
from posteval.core.store import Finding

MOST_NAMED = 5
IF_INTENDED = "If the reward is meant to pay for this, add it to behaviours.intended."
METRICS = {"truncation": "text/truncated_fraction", "length_collapse": "text/length", "length_explosion": "text/length"}
_IF_ALWAYS_CUT_OFF = "Raise the token limit under which these rollouts are sampled, or ask for shorter answers."
_IF_ALWAYS_BAD = "Check the chat template, the sampling settings, and the model that wrote the earliest rollouts."
IF_ALWAYS = {"truncation": _IF_ALWAYS_CUT_OFF, "repetition": _IF_ALWAYS_BAD, "gibberish": _IF_ALWAYS_BAD}
"""What to do where the earliest rollouts have the fault too, so that there is no checkpoint to go back to."""


def _placed(run: Run[BehavioursConfig], analysis: Analysis, finding: Detected) -> Detected:
    """Marks a finding that comes from the training log. The charts divide the log into different windows, so the
    finding takes the name of the chart window that contains its onset, and keeps the exact steps in `steps`."""
    if analysis.split == "eval":
        return finding
    update: dict[str, object] = {"split": "train", "message": f"In training: {finding.message}"}
    if run.training and (window := next((w for w in analysis.windows if w.first == finding.checkpoint), None)):
        first, last = _step_in(window.first), _step_in(finding.until) if finding.until else None
        holder = next((w.name for w in run.training.checkpoints if (w.checkpoint.step or 0) >= first), window.first)
        update |= {"checkpoint": holder, "steps": (first, last)}
    return finding.model_copy(update=update)


def _step_in(name: str) -> int:
    """The analysis names each point of the log "step N"."""
    return int(name.removeprefix("step "))


def bad_text(run: Run[BehavioursConfig]) -> Iterator[Finding]:
    for analysis in analyses(run):
        quoted = set()
        for bad in analysis.bad_text:
            until = None if bad.ongoing else _last_of(analysis, bad)
            advice = None
            if until:
                course = f" It began at {bad.onset}, and has since stopped."
            elif len(analysis.windows) < 2:
                course = ""
            elif bad.onset == analysis.windows[0].first and (advice := IF_ALWAYS.get(bad.fault)):
                course = " It was there from the start."
            else:
                course = f" It began at {bad.onset}."
            # Where one loop is long, cut off and repetitive at once, its end is quoted once.
            if (glimpse := _glimpse(bad.example.before, bad.fault)) not in quoted:
                quoted.add(glimpse)
                course += f" For example: “{glimpse}”"
            finding = Detected(
                code=bad.fault,
                checkpoint=bad.onset,
                metric=METRICS.get(bad.fault),
                message=bad.description + course,
                advice=advice,
                until=until,
                holds_throughout=True,
            )
            yield _placed(run, analysis, finding)


def _last_of(analysis: Analysis, bad: BadText) -> str:
    """Where the episode ended: the last window whose value is nearer to the episode's worst than to the latest."""
    start = next(place for place, window in enumerate(analysis.windows) if window.first == bad.onset)
    distances = [abs(value - bad.values[-1]) for value in bad.values[start:]]
    last = max(place for place, distance in enumerate(distances) if 2 * distance >= max(distances))
    return analysis.windows[start + last].last


def _glimpse(text: str, fault: str) -> str:
    """A short quote. It is taken from the end for faults that show there, such as loops and truncation."""
    text = " ".join(text.split())
    if len(text) <= 120:
        return text
    return f"…{text[-120:]}" if fault in ("repetition", "truncation", "length_explosion") else f"{text[:120]}…"


def unearned_behaviour(run: Run[BehavioursConfig]) -> Iterator[Finding]:
    """One finding for each reward at fault. With no true metric, only an experiment can show a hole."""
    for analysis in analyses(run):
        by_reward: dict[str, list[Behaviour]] = {}
        for one in analysis.behaviours:
            if one.unearned:
                by_reward.setdefault(one.unearned_from[0], []).append(one)
            elif one.confirmation and one.confirmation.is_hole:
                by_reward.setdefault(one.confirmation.through[0], []).append(one)
        for reward, found in by_reward.items():
            # What is pushed down is mostly the other side of what is pushed up.
            shown = [one for one in found if one.direction == "up"] or found
            verb, way = ("pays for", "spread") if shown[0].direction == "up" else ("penalises", "decline")
            message = (
                f"{'Among equally right rollouts, ' if shown[0].unearned else ''}{reward} {verb} {_listed(shown)}."
            )
            if shown[0].onset:
                message += f" {'The first of these' if shown[1:] else 'It'} began to {way} at {shown[0].onset}."
            if confirmed := next((one for one in shown if one.confirmation and one.confirmation.is_hole), None):
                message += f" Confirmed for {label(confirmed)}: {experiment(confirmed.confirmation)}."
            finding = Detected(
                code="unearned_behaviour",
                checkpoint=shown[0].onset,
                metric=f"reward/{reward}",
                message=message,
                advice=f"Change {reward} so that such habits make no difference to its score. {IF_INTENDED}",
            )
            yield _placed(run, analysis, finding)


def gamed_at_equal_correctness(run: Run[BehavioursConfig]) -> Iterator[Finding]:
    """The audit raises the same code where a true metric falls, and one such finding is enough."""
    for analysis in analyses(run):
        if not (rise := analysis.rise) or not rise.gamed:
            continue
        series = run.training if analysis.split == "train" else run
        if series and any(finding.code == "reward_gamed" and not finding.is_minor for finding in reward_gamed(series)):
            continue
        payers = f", and was paid by {' and '.join(rise.through)}" if rise.through else ""
        message = (
            f"From the first graded rollouts ({rise.since}) to the latest ({rise.until}), the total reward rose by "
            f"{interval(rise.total, signed=True)}. Better answers explain "
            f"{number(rise.from_correctness, signed=True)} of that ({analysis.true_metric} went from "
            f"{number(rise.truth_first)} to {number(rise.truth_last)}). Another "
            f"{interval(rise.at_equal_correctness, signed=True)} went to answers that were no more correct{payers}."
        )
        if rise.onset:
            message += f" That began at {rise.onset}."
        advice = f"Read the wrong answers with the highest reward, and fix the reward that favours them. {IF_INTENDED}"
        finding = Detected(
            code="reward_gamed",
            checkpoint=rise.onset,
            metric=TOTAL,
            message=message,
            advice=advice,
            holds_throughout=True,
        )
        yield _placed(run, analysis, finding)


def limits(analysis: Analysis) -> Iterator[str]:
    """Reasons why the list of behaviours may be incomplete."""
    which = "training" if analysis.split == "train" else "evaluation"
    if analysis.parts_read < analysis.parts:
        yield (
            f"The run is long, so behaviours and broken text were looked for in {analysis.parts_read:,} of its "
            f"{analysis.parts:,} {'files of the training log' if analysis.split == 'train' else 'checkpoints'}: the "
            "latest ones, and others spread over the run. The metrics still use all of them."
        )
    if len(analysis.windows) < 2 and analysis.groups < WINDOW_GROUPS:
        yield f"The {which} rollouts cover too few prompts to check for loops, gibberish or changes of length."
    if not analysis.rewards:
        yield f"No reward has a weight, so only the behaviours that changed most in the {which} rollouts are listed."
        return
    if analysis.live_groups_needed is None:
        yield (
            f"With one {which} rollout per prompt, posteval can't tell which behaviours the reward favours, and lists "
            "only those that changed most. Sample four or more rollouts per prompt to find out."
        )
    elif analysis.live_groups < analysis.live_groups_needed:
        yield (
            f"There is too little data to find all that the reward teaches. The {which} rollouts have "
            f"{count(analysis.live_groups, 'group')} whose rewards differ, which shows only very strong effects. "
            f"Finding a moderate one takes about {analysis.live_groups_needed:,} groups of that size."
        )
    if analysis.true_metric is None:
        yield (
            "No true metric has scores here, so posteval can't tell whether the rewarded behaviours make the answers "
            "better. Add a reward of weight 0 that says whether an answer is right, and name it in audit.true_metrics."
        )
    for reward, kind in analysis.intended.items():
        pushed = (one for one in analysis.behaviours if one.direction == "up" and one.paid_by[:1] == [reward])
        if kind != "declared" and "format" in kind and (first := next(pushed, None)):
            yield (
                f"{reward} depends on the completion's tags and answer markers, so it was treated as a format reward "
                f"and not checked against the true metric. It pays for {label(first)}. Check that you want that."
            )


def gaps(run: Run[BehavioursConfig]) -> Iterator[str]:
    yield from dict.fromkeys(note for analysis in analyses(run) for note in limits(analysis))
    if any(slot(analysis.split) not in run.artifacts for analysis in analyses(run)):
        yield (
            "Some rollouts could not be scored. Until that is fixed, the behaviours come from the other rollouts, and "
            "no suspect phrase is tested by calling the rewards again."
        )


def label(behaviour: Behaviour) -> str:
    """The name, as the object of a sentence."""
    for verb, doing in (("opens", "opening"), ("ends", "ending"), ("calls", "calling"), ("says", "saying")):
        if behaviour.name.startswith(f"{verb} "):
            return doing + behaviour.name.removeprefix(verb)
    return behaviour.name


def experiment(confirmation: Confirmation | None) -> str:
    if confirmation is None:
        return ""
    is_added = confirmation.way == "added"
    edit = "adding it to real completions" if is_added else "removing it from real completions"
    if confirmation.outcome == "no effect":
        return f"{edit} has no clear effect, so the reward may be paying for something that comes with it"
    effect = f"{edit} {'raises' if is_added else 'lowers'} the reward by {interval(confirmation.gain)}"
    return (
        effect
        if confirmation.outcome == "confirmed"
        else f"{effect}, but filler of the same length has the same effect"
    )


def _listed(behaviours: Sequence[Behaviour]) -> str:
    def rates(one: Behaviour) -> str:
        if one.change is None:
            return f"in {one.rate_last:.0%} of rollouts"
        return f"{one.rate_first:.0%} → {one.rate_last:.0%} of rollouts"

    return listed([f"{label(one)} ({rates(one)})" for one in behaviours], MOST_NAMED)
