"""The report's section on drift."""

from posteval.core.results.sections import ReportSection, charts_of

DRIFT = ReportSection(
    "drift",
    "Drift",
    "What changed inside?",
    place=50,
    is_configured=lambda config: config.inference and config.inference.inputs,
    charts=lambda overview: charts_of(overview, "drift/policy_kl", "drift/top1_agreement"),
    intro="inference/section.html",
)
