"""The page's sections: which metrics each holds, and which of them lead it as charts. The rest are folded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from posteval.core.config import Config
from posteval.core.report.glossary import TOTAL, breakdown, term
from posteval.core.report.overview import Overview

MOST_LINES = 7


@dataclass(frozen=True)
class Chart:
    metrics: Sequence[str]
    title: str
    labels: Sequence[str] = ()
    """For the legend, where there are several metrics."""
    meaning: str = ""
    change: bool = False
    """Draw each metric's change from the baseline, and not its level."""

    @classmethod
    def of(cls, metric: str) -> "Chart":
        return cls([metric], term(metric).title, meaning=term(metric).meaning)


@dataclass(frozen=True)
class Section:
    id: str
    title: str
    question: str
    charts: list[Chart]
    metrics: list[str]


# id: title, question, and the beginnings of its metrics' names. A metric that none claims goes with the rewards.
SECTIONS = {
    "rewards": ("Rewards", "Is it better, beyond noise?", ()),
    "signal": (
        "Signal",
        "Is there anything left to learn, and where does the reward push?",
        ("groups/", "variance_share/", "pressure/", "covariance/"),
    ),
    "audit": ("Audit", "Does the reward stack pay a shortcut, and what would fix it?", ("audit/",)),
    "drift": ("Drift", "What changed inside?", ("drift/",)),
    "retention": ("Retention", "Did it forget?", ("retention/", "validation/")),
    "preference": ("Preference", "Does it prefer the right answers?", ("preference/",)),
}


def section_of(metric: str) -> str:
    return next((name for name, (*_, starts) in SECTIONS.items() if metric.startswith(starts)), "rewards")


def sections(overview: Overview, config: Config) -> Iterator[Section]:
    """One for each step that is configured, even if it has no result yet."""
    held: dict[str, list[str]] = {name: [] for name in SECTIONS}
    for metric in sorted(overview.readings, key=lambda metric: not metric.startswith("reward/")):
        held[section_of(metric)].append(metric)
    configured = {
        "rewards": config.rewards and config.checkpoints,
        "signal": config.covariance,
        "audit": config.audit,
        "drift": config.inference and config.inference.inputs,
        "retention": config.retention,
        "preference": config.preference,
    }
    for name, (title, question, _) in SECTIONS.items():
        if held[name] or configured[name]:
            charts = [chart for chart in _LEADS[name](overview) if chart and _is_worth_a_chart(chart, overview)]
            yield Section(name, title, question, charts, _in_families(held[name]))


def _in_families(metrics: list[str]) -> list[str]:
    """Each breakdown straight after its whole."""
    places = {metric: place for place, metric in enumerate(metrics)}
    return sorted(metrics, key=lambda metric: places.get((breakdown(metric) or (metric,))[0], places[metric]))


def _is_worth_a_chart(chart: Chart, overview: Overview) -> bool:
    """A line that lies on 0 throughout says little, unless it is a reward's."""
    values = [numbers["value"] for m in chart.metrics for numbers in overview.readings.get(m, {}).values()]
    return any(values) or (bool(values) and chart.metrics[0].startswith("reward/"))


def _family(overview: Overview, start: str, title: str, meaning: str = "") -> Iterator[Chart]:
    """The metrics whose names begin so, as the lines of one chart."""
    metrics = [metric for metric in overview.readings if metric.startswith(start)]
    if 1 < len(metrics) <= MOST_LINES:
        yield Chart(metrics, title, [metric.removeprefix(start) for metric in metrics], meaning)


def _breakdowns(overview: Overview, whole: str) -> Iterator[Chart]:
    columns: dict[str, dict[str, str]] = {}
    for metric in overview.readings:
        if (parts := breakdown(metric)) and parts[0] == whole:
            columns.setdefault(parts[1], {})[metric] = parts[2]
    for column, values in columns.items():
        if 1 < len(values) <= MOST_LINES:
            by = "which answer is longer" if column == "longer" else column
            yield Chart(list(values), f"{term(whole).title}, by {by}", list(values.values()))


def _rewards(overview: Overview) -> Iterator[Chart]:
    main = overview.main_reward
    rewards = [m for m in overview.readings if m.startswith("reward/") and m != TOTAL and not breakdown(m)]
    yield from map(Chart.of, dict.fromkeys([main, *rewards]))
    yield from _breakdowns(overview, main)
    if len(rewards) == 1:
        passes = [metric for metric in overview.readings if metric.startswith("pass@")]
        if len(passes) > 1:
            labels = [metric.partition("/")[0] for metric in (passes[0], passes[-1])]
            meaning = "If only pass@1 rises, it learned reliability, not reach."
            yield Chart([passes[0], passes[-1]], "One try, and the best of all", labels, meaning)
    yield from map(Chart.of, ("text/reasoning_fraction", "text/length"))


def _signal(overview: Overview) -> Iterator[Chart]:
    yield from map(Chart.of, ("groups/dead_fraction", "pressure/has_reasoning", "pressure/length", "covariance/rms"))
    yield from _family(overview, "variance_share/", "Where the signal comes from", "What ranks a prompt's rollouts.")
    meaning = "Below 0, the total pulls against that reward."
    yield from _family(overview, "covariance/agreement/", "Agreement with the total", meaning)
    yield Chart.of("covariance/move_cosine_net")


def _audit(overview: Overview) -> Iterator[Chart]:
    margins = [metric for metric in overview.readings if metric.startswith("audit/margin")][:MOST_LINES]
    stacks = [parts[2] if (parts := breakdown(metric)) else "current" for metric in margins]
    yield Chart(margins, "The margin within each checkpoint", stacks, term("audit/margin").meaning)


def _drift(overview: Overview) -> Iterator[Chart]:
    yield from map(Chart.of, ("drift/policy_kl", "drift/top1_agreement"))


def _retention(overview: Overview) -> Iterator[Chart]:
    # Under another tokenizer a loss per token has no change from the baseline, and a loss per byte has.
    later = list(overview.readings.get("retention/loss", {}).values())[1:]
    measure = "loss" if all(numbers["delta"] for numbers in later) else "bits_per_byte"
    both = [f"retention/{measure}", f"validation/{measure}"]
    if all(metric in overview.readings and overview.window_of(metric) == 1 for metric in both):
        meaning = "Retention loss rising while validation loss falls is the mark of forgetting."
        yield Chart(both, "Retention against validation", ["retention", "validation"], meaning, change=True)
    yield from map(Chart.of, both)
    yield from _breakdowns(overview, both[0])


def _preference(overview: Overview) -> Iterator[Chart]:
    yield Chart.of("preference/accuracy")
    yield from _breakdowns(overview, "preference/accuracy")
    sides = ["preference/chosen_logprob", "preference/rejected_logprob"]
    meaning = "The margin can grow while both answers lose probability."
    if sides[0] in overview.readings and overview.window_of(sides[0]) == 1:
        yield Chart(sides, "Log-probability of the answers", ["chosen", "rejected"], meaning, change=True)


_LEADS = dict(zip(SECTIONS, (_rewards, _signal, _audit, _drift, _retention, _preference), strict=True))
