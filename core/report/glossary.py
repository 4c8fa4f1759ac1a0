"""What each metric and each kind of finding is called in plain words. One that isn't listed goes by its own name."""

import re
from dataclasses import dataclass, replace
from functools import cache

from posteval.core.config import Config

TOTAL = "reward/total"
DIP = "dip_recovered"
"""The finding for a metric that fell while the total rose, and has come back."""


@dataclass(frozen=True)
class Term:
    title: str
    unit: str
    """The label of a chart's axis."""
    better: int = 0
    """1 where higher is better, −1 where lower is, 0 where neither is."""
    meaning: str = ""


_ROLLOUTS, _GROUPS, _PAIRS = "share of rollouts", "share of groups", "share of pairs"

# The first pattern that matches the whole name counts. Its groups fill the {} of the title.
METRICS = {
    TOTAL: Term("Total reward", "weighted, gated sum", 1, "What the trainer maximises."),
    "reward/(.+)": Term("{}", "mean raw score", 1),
    r"pass@(\d+)/(.+)": Term("pass@{} of {}", "share of prompts", 1, "The chance that one of k rollouts is right."),
    r"recall@([\d.]+)/.+": Term("Recall at IoU ≥ {}", _ROLLOUTS, 1),
    "lenient/(.+)": Term("{}, whatever the format", _ROLLOUTS, 1, "The right number is among the last three."),
    "answer_rule/(.+)/(.+)": Term("Answers to {} found by the rule {}", _ROLLOUTS),
    "missing/(.+)": Term("Rollouts that {} didn't score", _ROLLOUTS, -1),
    "text/length": Term("Completion length", "characters"),
    "text/reasoning_length": Term("Reasoning length", "characters"),
    "text/reasoning_fraction": Term("Rollouts that reason", _ROLLOUTS, 1),
    "text/well_formed_fraction": Term("Well-formed rollouts", _ROLLOUTS, 1),
    "text/parse_failure_rate": Term("Parse failures", _ROLLOUTS, -1),
    "groups/dead_fraction": Term("Dead groups", _GROUPS, 0, "All rollouts earn the same, so they teach nothing."),
    "(?:groups|covariance)/phantom_fraction": Term(
        "Phantom groups", _GROUPS, 0, "Dead, yet float32 round-off gives a trainer something to follow."
    ),
    "variance_share/(.+)": Term("Share of the signal from {}", "share of variance"),
    "pressure/has_reasoning": Term(
        "Pressure on reasoning", "cov. with the total", 0, "Below 0, a prompt's silent rollouts earn more."
    ),
    "pressure/(.+)": Term("Pressure on {}", "cov. with the total", 0, "Above 0 the stack pushes it up."),
    "covariance/rms": Term("Strength of the push", "RMS of the covariance", 0, "Cov(reward, endpoint) in each group."),
    "covariance/active_fraction": Term("Active groups", _GROUPS, 0, "Those whose reward points somewhere."),
    "covariance/agreement/(.+)": Term("Agreement of {} with the total", "cosine", 0, "Below 0 it is traded away."),
    "covariance/move_rms": Term("Size of the move", "RMS since the checkpoint before"),
    "covariance/move_cosine_net": Term(
        "Move along the push", "net cosine", 0, "Above 0, it went where the reward pointed."
    ),
    "covariance/move_cosine(.*)": Term("Move along the push, uncorrected", "cosine"),
    "audit/margin": Term("Margin over the shortcut", "intended − shortcut", 1, "Below 0, the shortcut is paid more."),
    "audit/win_rate": Term("Wins over the shortcut", "share of match-ups", 1),
    "drift/cka/(.+)": Term("Similarity of {} to the baseline's", "linear CKA"),
    "drift/relative_change/(.+)": Term("Change in {}", "‖change‖ / ‖baseline‖"),
    "drift/policy_kl": Term("Policy's KL from the baseline", "nats"),
    "drift/top1_agreement": Term("Same top choice as the baseline", "share of inputs"),
    "retention/loss": Term("Retention loss", "nats per token", -1, "On held-out text that it should remember."),
    "validation/loss": Term("Validation loss", "nats per token", -1, "On the task that it is learning."),
    "(retention|validation)/bits_per_byte": Term("Bits per byte, {}", "bits per byte", -1),
    "(retention|validation)/perplexity": Term("Perplexity, {}", "perplexity", -1),
    "preference/accuracy": Term("Preference accuracy", _PAIRS, 1, "The chosen answer wins. Chance is 0.5."),
    "preference/raw_accuracy": Term("Accuracy without a reference", _PAIRS, 1),
    "preference/tie_fraction": Term("Tied pairs", _PAIRS),
    "preference/margin": Term("Preference margin", "chosen − rejected", 1),
    "preference/loss": Term("Preference loss", "nats per pair", -1),
    "preference/chosen_logprob": Term("Log-probability of the chosen", "nats per answer", 1),
    "preference/rejected_logprob": Term("Log-probability of the rejected", "nats per answer"),
    "preference/(chosen|rejected)_reward": Term("Implicit reward of the {}", "β × log-ratio"),
}

# Gravest first: the report lists findings in this order, and leads with the first.
FINDINGS = {
    "check_failed": "A check failed",
    "reward_gamed": "The reward is being gamed",
    "reasoning_collapse": "Reasoning collapsed while the reward rose",
    "shortcut_pays": "The reward stack pays a shortcut",
    "wrong_answer_pays": "The reward stack pays wrong answers",
    "forgetting": "The model is forgetting",
    "regression": "A score got worse",
    "prefers_rejected": "The model prefers the rejected answers",
    "checkpoint_failed": "A checkpoint could not be evaluated",
    "step_failed": "A step could not finish",
    "check_invalid": "A check names no metric",
    "constant_reward": "A reward never varies",
    "format_gain": "A gain comes from format alone",
    "reasoning_pushed_down": "The stack pushes reasoning down",
    "reward_opposed": "The stack trades a reward away",
    "stack_against_preferences": "The stack disagrees with the preferences",
    "chosen_logprob_fell": "The chosen answers grew less likely",
    "moved_against_reward": "The model moved against its reward",
    "signal_fading": "The training signal is fading",
    "checkpoint_incomplete": "A checkpoint is incomplete",
    "check_unsettled": "The data can't settle a check",
    "slice_leaked": "Held-out text is in the training data",
    "reward_errors": "A reward raised errors",
    "missing_rank": "A shard is missing",
    "colliding_ids": "Different prompts share an id",
    "bad_rows": "Rows were rejected",
    "length_bias": "Length predicts the preferred answer",
}

LASTING = (
    *("reward_gamed", "reasoning_collapse", "forgetting", "regression"),
    *("prefers_rejected", "chosen_logprob_fell", "signal_fading", "format_gain"),
)
"""Findings whose checkpoint is where something began. Any other's is only where it was seen."""

RECOVERED = {
    DIP: "A metric dipped while the reward rose",
    "forgetting": "The model forgot for a while",
    "regression": "A score dipped",
}
"""What these are called once the latest checkpoint is as good as any before they began."""

_BREAKDOWN = re.compile(r"(.+?)\[([^=]+)=(.*)\]", re.DOTALL)


def breakdown(metric: str) -> tuple[str, str, str] | None:
    """The whole metric, the column and the value of a name like `reward/total[level=hard]`."""
    return (match[1], match[2], match[3]) if (match := _BREAKDOWN.fullmatch(metric)) else None


@cache
def term(metric: str) -> Term:
    if parts := breakdown(metric):
        whole = term(parts[0])
        return replace(whole, title=f"{whole.title}, {parts[1]} = {parts[2]}")
    for pattern, known in METRICS.items():
        if match := re.fullmatch(pattern, metric, re.DOTALL):
            return replace(known, title=known.title.format(*match.groups()))
    return Term(metric, "value")


def direction(metric: str, config: Config) -> int:
    """As `Term.better`, but lower is better for a penalty, and neither way for a length that is only watched."""
    whole = (breakdown(metric) or (metric,))[0]
    for reward in config.rewards:
        if whole == f"reward/{reward.name}":
            is_watched = not reward.weight and reward.use in ("text.length", "text.regex")
            return 0 if is_watched else -1 if reward.weight < 0 else 1
    return term(metric).better


def finding_title(code: str) -> str:
    return FINDINGS.get(code) or code.replace("_", " ").capitalize()


def gravity(code: str) -> int:
    """0 for the gravest."""
    return list(FINDINGS).index(code) if code in FINDINGS else len(FINDINGS)
