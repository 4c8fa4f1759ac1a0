"""Behaviours: what is the run teaching, and has the text gone bad?"""

from __future__ import annotations

from typing import TYPE_CHECKING

from posteval.core.behaviours.jobs import plan_behaviours
from posteval.core.behaviours.settings import BehavioursConfig
from posteval.core.results.declarations import FindingKind
from posteval.core.step_definition import Step

if TYPE_CHECKING:
    from posteval.core.results.sections import Reporting


def _bad_text(code: str, title: str, rank: int, fault: str) -> FindingKind:
    return FindingKind(code, title, rank=rank, section="behaviours", has_onset=True, fault=fault)


FINDINGS = (
    _bad_text("repetition", "The model repeats itself", 12, "it repeats itself"),
    _bad_text("length_collapse", "Completions have collapsed", 13, "its completions have collapsed"),
    _bad_text("gibberish", "The text has turned to gibberish", 14, "it writes gibberish"),
    _bad_text("truncation", "Completions run into the token limit", 15, "it runs into the token limit"),
    _bad_text("length_explosion", "Completion length has exploded", 16, "its length has exploded"),
    FindingKind(
        "unearned_behaviour",
        "A reward pays for a habit, not for being right",
        rank=35,
        section="behaviours",
        has_onset=True,
    ),
)


def _reporting() -> Reporting:
    from posteval.core.behaviours import findings, results, section
    from posteval.core.results.sections import Reporting

    return Reporting(
        [findings.gamed_at_equal_correctness, findings.bad_text, findings.unearned_behaviour],
        [section.BEHAVIOURS],
        {"behaviours": results.behaviours_summary, "behaviour_analysis": results.analyses_summary},
        notes=findings.notes,
    )


STEP = Step("behaviours", BehavioursConfig, plan_last=[plan_behaviours], findings=FINDINGS, reporting=_reporting)
