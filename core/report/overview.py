"""What the page and the Markdown both lead with, worked out from the summary alone."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Any

import numpy as np

from posteval.core.report.changes import FEW_PROMPTS
from posteval.core.report.glossary import DIP, LASTING, RECOVERED, TOTAL, finding_title, gravity, term
from posteval.core.report.words import interval, units_of
from posteval.core.statistics import mean, unpaired_difference

Json = dict[str, Any]

MANY_CHECKPOINTS = 8
USUAL_KEY_METRICS = (
    *("retention/loss", "preference/accuracy", "groups/dead_fraction", "validation/loss", "text/length"),
    *("drift/policy_kl", "drift/top1_agreement", "covariance/rms"),
)


@dataclass(frozen=True)
class Ends:
    """A metric at the run's start and now."""

    before: Json | None
    after: Json
    delta: Json | None
    since: str
    at: str
    """What `before` and `after` were measured on, in words."""


@dataclass(frozen=True)
class Worry:
    """The findings of one kind."""

    code: str
    title: str
    when: str | None
    findings: list[Json]


@dataclass
class Overview:
    summary: Json

    @cached_property
    def entries(self) -> list[Json]:
        return self.summary["checkpoints"]

    @cached_property
    def readings(self) -> dict[str, dict[int, Json]]:
        """By metric, then by the checkpoint's place in the run: the numbers of those that have a value."""
        readings: dict[str, dict[int, Json]] = {}
        for place, entry in enumerate(self.entries):
            # The reference policy ties with itself on every pair, and an accuracy of 0 would read as its score.
            is_reference = entry["metrics"].get("preference/tie_fraction", {}).get("value") == 1
            for metric, numbers in entry["metrics"].items():
                if numbers["value"] is not None and not (is_reference and metric.startswith("preference/accuracy")):
                    readings.setdefault(metric, {})[place] = numbers
        return readings

    @cached_property
    def places(self) -> dict[str, int]:
        return {entry["name"]: place for place, entry in enumerate(self.entries)}

    @cached_property
    def window(self) -> int:
        """How many checkpoints are taken together: 1, unless each has too few prompts to say anything alone."""
        prompts = [entry["prompts"] for entry in self.entries if entry["prompts"]]
        return max(3, len(prompts) // 10) if len(prompts) >= MANY_CHECKPOINTS and median(prompts) < FEW_PROMPTS else 1

    def window_of(self, metric: str) -> int:
        """Losses and drift don't rest on the rollouts, and may have many units where those have few."""
        counts = [numbers["n"] for numbers in self.readings[metric].values() if numbers["n"]]
        is_noisy = self.window > 1 and len(counts) >= 2 * self.window and median(counts) < FEW_PROMPTS
        return self.window if is_noisy else 1

    def ends(self, metric: str) -> Ends:
        readings, baseline = self.readings[metric], self.summary["baseline"]
        if (window := self.window_of(metric)) > 1:
            values = np.array([numbers["value"] for numbers in readings.values()])
            first, last = values[:window], values[-window:]
            before, after, delta = (e.model_dump() for e in (mean(first), mean(last), unpaired_difference(last, first)))
            return Ends(before, after, delta, f"the first {window}", f"the last {window} checkpoints")
        place, latest = next(reversed(readings.items()))
        start = readings.get(self.places.get(baseline, -1))
        return Ends(start, latest, start and latest["delta"], baseline, self.entries[place]["name"])

    @cached_property
    def worries(self) -> list[Worry]:
        """Gravest first, and those that are over last."""
        kinds: dict[tuple[bool, str], list[Json]] = {}
        for finding in self.summary["findings"]:
            kinds.setdefault((self._is_over(finding), finding["code"]), []).append(finding)
        ranked = sorted(kinds, key=lambda kind: (kind[0], gravity(kind[1])))
        return [self._worry(code, kinds[is_over, code], is_over) for is_over, code in ranked]

    def _worry(self, code: str, findings: list[Json], is_over: bool) -> Worry:
        names = sorted({f["checkpoint"] for f in findings if f["checkpoint"]}, key=self.places.__getitem__)
        if is_over:
            return Worry(code, RECOVERED[code], f"from {names[0]}, and has recovered", findings)
        when = f"{'since' if code in LASTING else 'first at' if names[1:] else 'at'} {names[0]}" if names else None
        return Worry(code, finding_title(code), when, findings)

    def _is_over(self, finding: Json) -> bool:
        if finding["code"] == DIP:
            return True
        metric = finding["metric"]
        if finding["code"] not in RECOVERED or metric not in self.readings or self.window_of(metric) > 1:
            return False
        # A penalty regresses by rising, which its name doesn't tell.
        falls = [c["difference"]["value"] for c in self.summary["changes"] if c["metric"] == metric and not c["better"]]
        sign = -np.sign(falls[0]) if falls else term(metric).better or 1
        levels = {place: sign * numbers["value"] for place, numbers in self.readings[metric].items()}
        earlier = [level for place, level in levels.items() if place < self.places[finding["checkpoint"]]]
        return bool(earlier) and bool(levels[max(levels)] >= max(earlier))

    @cached_property
    def gains(self) -> list[Json]:
        """The rewards that improved beyond noise, the total first, each shaped like a finding."""
        gains = [c for c in self.summary["changes"] if c["better"] and c["metric"].startswith("reward/")]
        return [
            {"code": "gain", "checkpoint": gain["began"], "message": _gain(gain), "metric": gain["metric"]}
            for gain in sorted(gains, key=lambda gain: gain["metric"] != TOTAL)
        ]

    @cached_property
    def headline(self) -> tuple[str, str | None]:
        """What matters most, and since when."""
        if self.worries:
            return self.worries[0].title, self.worries[0].when
        if self.gains:
            gain = self.gains[0]
            return f"Nothing to worry about, and {gain['metric']} improved", f"since {gain['checkpoint']}"
        if any(entry["metrics"] for entry in self.entries[1:]):
            return "Nothing to worry about, and no gain beyond noise" if TOTAL in self.readings else "No finding", None
        return "No finding so far" if self.readings or self.summary["audit"] else "Nothing is evaluated yet", None

    @cached_property
    def statuses(self) -> Counter[str]:
        return Counter(entry["status"] for entry in self.entries)

    @cached_property
    def scope(self) -> list[str]:
        """What the report rests on, as short phrases."""
        if not self.entries:
            return []
        first, last = self.entries[0]["name"], self.entries[-1]["name"]
        phrases = [count(len(self.entries), "checkpoint") + f", {first} to {last}" * (first != last)]
        if latest := next((entry for entry in reversed(self.entries) if entry["prompts"]), None):
            phrases.append(f"{count(latest['prompts'], 'prompt')} and {count(latest['rows'], 'rollout')} in the latest")
        return phrases

    @cached_property
    def main_reward(self) -> str:
        """The total; or the only reward, where the total is that reward under a duller name."""
        own = [m for m in self.readings if m.startswith("reward/") and m != TOTAL and not m.endswith("]")]
        return own[0] if len(own) == 1 and self.readings[own[0]] == self.readings.get(TOTAL) else TOTAL

    def key_metrics(self, most: int) -> list[str]:
        """The reward, what the gravest findings and the recommendation rest on, and then the usual ones."""
        worrying = [worry.findings[0]["metric"] for worry in self.worries if worry.code in (*LASTING, "check_failed")]
        best_of = [metric for metric in self.readings if metric.startswith("pass@") and self.main_reward != TOTAL]
        keep_by = (self.summary["recommended"] or {}).get("metric")
        wanted = [TOTAL, *worrying[:1], keep_by, *worrying[1:], *USUAL_KEY_METRICS, *best_of[-1:]]
        wanted = [self.main_reward if metric == TOTAL else metric for metric in wanted]
        return ([metric for metric in dict.fromkeys(wanted) if metric in self.readings] or list(self.readings))[:most]


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def is_clear(delta: Json | None) -> bool:
    """Whether the interval leaves out 0."""
    return bool(delta and delta["low"] is not None and (delta["low"] > 0 or delta["high"] < 0))


def _gain(change: Json) -> str:
    difference = change["difference"]
    pairing = f"{difference['n']:,} {'paired' if difference['paired'] else 'unpaired'} {units_of(change['metric'])}"
    basis = (
        "against all before it" if change["pooled"] else f"at {change['at']} against {change['since']}, on {pairing}"
    )
    return f"{change['metric']} improved from {change['began']} on: {interval(difference, signed=True)} {basis}."
