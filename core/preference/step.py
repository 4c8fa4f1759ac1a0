"""Preference pairs: does it prefer the right answers?"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from posteval.core.preference.jobs import checkpoints_named, plan_pairs, plan_preference, runs_policies
from posteval.core.preference.settings import PreferenceConfig
from posteval.core.results.declarations import FindingKind, Metric, relative, share
from posteval.core.step_definition import Step

if TYPE_CHECKING:
    from posteval.core.results.sections import Reporting

_share = partial(share, unit="share of pairs", counts="pairs", always_paired=True)
_mean = partial(Metric, smallest_change=relative(0.05), counts="pairs", always_paired=True)
_finding = partial(FindingKind, section="preference")

METRICS = (
    _share(
        "preference/accuracy",
        "Preference accuracy",
        better="higher",
        meaning="The chosen answer wins. Chance is 0.5.",
        headline=20,
    ),
    _share("preference/raw_accuracy", "Accuracy without a reference", better="higher"),
    _share("preference/tie_fraction", "Tied pairs", better="neither"),
    _mean("preference/margin", "Preference margin", "chosen − rejected", "higher"),
    _mean("preference/loss", "Preference loss", "nats per pair", "lower"),
    _mean("preference/chosen_logprob", "Log-probability of the chosen", "nats per answer", "higher"),
    _mean("preference/rejected_logprob", "Log-probability of the rejected", "nats per answer", "neither"),
    _mean("preference/chosen_reward", "Implicit reward of the chosen", "β × log-ratio", "neither"),
    _mean("preference/rejected_reward", "Implicit reward of the rejected", "β × log-ratio", "neither"),
)

FINDINGS = (
    FindingKind("prefers_rejected", "The model prefers the rejected answers", rank=70, has_onset=True),
    _finding("stack_against_preferences", "The stack disagrees with the preferences", rank=150),
    FindingKind(
        "chosen_logprob_fell",
        "The chosen answers grew less likely",
        rank=160,
        has_onset=True,
        fault="it finds the chosen answers less likely",
    ),
    _finding("length_bias", "Length predicts the preferred answer", rank=510),
    _finding("prompts_missing", "Most pairs have no prompt"),
    _finding("identical_answers", "Some pairs have the same answer twice"),
    _finding("scores_contradict_label", "Some pairs' scores contradict their label"),
    _finding("annotators_disagree", "The annotators disagree"),
    _finding("tokenizers_differ", "The tokenizers differ"),
)


def _reporting() -> Reporting:
    from posteval.core.preference import findings, section
    from posteval.core.results.sections import Reporting

    return Reporting([findings.prefers_rejected, findings.chosen_fell], [section.PREFERENCE])


STEP = Step(
    "preference",
    PreferenceConfig,
    plan_first=[plan_pairs],
    plan_each=[plan_preference],
    checkpoints_named=checkpoints_named,
    uses_weights=runs_policies,
    metrics=METRICS,
    findings=FINDINGS,
    watched=lambda config: ["preference/accuracy"] if config.preference else [],
    reporting=_reporting,
)
