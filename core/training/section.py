"""The report's section on the training log."""

from collections.abc import Iterator

from posteval.core.results.overview import Overview
from posteval.core.results.sections import Chart, ReportSection, charts_of, family_chart


def _charts(overview: Overview) -> Iterator[Chart]:
    """The log's own figure where there is one, and otherwise the trainer's."""

    def first_of(*names: str) -> Iterator[Chart]:
        yield from charts_of(overview, *[name for name in names if name in overview.readings][:1])

    if overview.rewards:
        yield from charts_of(overview, *dict.fromkeys([overview.main_reward, *overview.rewards]))
    else:
        yield from charts_of(overview, "trainer/reward")
        yield from family_chart(overview, "trainer/rewards/", "Each reward, as the trainer logged it")
    yield from first_of("trainer/length", "text/length")
    yield from first_of("trainer/truncated_fraction", "text/truncated_fraction")
    yield from first_of("groups/dead_fraction", "trainer/dead_fraction")
    yield from charts_of(overview, "text/reasoning_fraction", "trainer/entropy", "trainer/kl")
    yield from charts_of(overview, "trainer/clip_ratio", "trainer/grad_norm")


TRAINING = ReportSection(
    "training",
    "Training",
    "What happened while it trained, and when?",
    place=20,
    split="train",
    is_configured=lambda config: config.training,
    charts=_charts,
    intro="training/section.html",
)
