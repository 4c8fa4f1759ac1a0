"""The report's section on preference pairs."""

from collections.abc import Iterator

from posteval.core.results.overview import Overview
from posteval.core.results.sections import Chart, ReportSection, breakdown_charts, charts_of


def _charts(overview: Overview) -> Iterator[Chart]:
    yield from charts_of(overview, "preference/accuracy")
    yield from breakdown_charts(overview, "preference/accuracy", {"longer": "which answer is longer"})
    sides = ["preference/chosen_logprob", "preference/rejected_logprob"]
    meaning = "The margin can grow while both answers lose probability."
    if sides[0] in overview.readings and overview.window_of(sides[0]) == 1:
        yield Chart(sides, "Log-probability of the answers", ["chosen", "rejected"], meaning, change=True)


PREFERENCE = ReportSection(
    "preference",
    "Preference",
    "Does it prefer the right answers?",
    place=70,
    is_configured=lambda config: config.preference,
    charts=_charts,
    details="preference/section.html",
)
