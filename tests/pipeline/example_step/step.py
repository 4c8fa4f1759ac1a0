"""A whole small step: how often a checkpoint apologises. test_new_step.py copies this folder into core/."""

from dataclasses import dataclass

from posteval.core.results.declarations import ROLLOUTS, FindingKind, share
from posteval.core.rollouts.settings import RolloutsConfig
from posteval.core.settings import Section
from posteval.core.step_definition import Step
from posteval.core.store import Finding, Job

RATE = "apologies/rate"


class Apologies(Section):
    """Counts the rollouts that apologise."""

    word: str = "sorry"
    """The word that marks an apology."""


class ApologiesConfig(RolloutsConfig):
    apologies: Apologies | None = None


@dataclass(frozen=True, eq=False)
class CountApologies(Job):
    kind = "apologies"
    step = "count apologies"

    rollouts: Job
    word: str

    def build(self, store, out):
        import pyarrow.compute as pc

        from posteval.core.arrays import Groups, floats

        rows = store.open(self.rollouts).table("rollouts.parquet", ["sample_id", "completion"])
        groups, says_it = Groups.of(rows["sample_id"]), floats(pc.match_substring(rows["completion"], self.word))
        out.write_measures("apologies", groups.names, {RATE: groups.mean(says_it)})


def plan_apologies(plan, checkpoint):
    if plan.config.apologies and "rollouts" in checkpoint.jobs:
        checkpoint.add("apologies", CountApologies(checkpoint.jobs["rollouts"], plan.config.apologies.word))


def mostly_apologies(run):
    for results in run.having(RATE):
        if results.estimates[RATE].low > 0.5:
            message = f"{results.value(RATE):.0%} of the rollouts apologise."
            yield Finding(code="mostly_apologies", checkpoint=results.name, metric=RATE, message=message)


def reporting():
    from posteval.core.results.sections import Reporting, ReportSection, charts_of

    section = ReportSection(
        "apologies",
        "Apologies",
        "Does it say sorry too often?",
        charts=lambda overview: charts_of(overview, RATE),
        details="apologies/section.html",
    )
    return Reporting([mostly_apologies], [section])


STEP = Step(
    "apologies",
    ApologiesConfig,
    plan_each=[plan_apologies],
    metrics=[share(RATE, "Rollouts that apologise", ROLLOUTS, "lower", meaning="The share that hold the word.")],
    findings=[
        FindingKind(
            "mostly_apologies",
            "The model mostly apologises",
            section="apologies",
            meaning="The model apologises instead of answering.",
            rule="The whole interval of `apologies/rate` is above one half.",
            false_alarm="The prompts ask for an apology.",
            advice="Check whether a reward pays for apologies.",
        )
    ],
    watched=lambda config: [RATE] if config.apologies else [],
    reporting=reporting,
)
