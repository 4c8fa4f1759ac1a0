"""What the page and the Markdown both lead with, worked out from a run's summary."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Any

import numpy as np

from posteval.core.results.changes import FEW_PROMPTS
from posteval.core.results.declarations import TOTAL, FindingKind
from posteval.core.results.run import Run
from posteval.core.results.statistics import mean, unpaired_difference
from posteval.core.results.words import count, interval
from posteval.core.store.artifacts import Split

Json = dict[str, Any]

MANY_CHECKPOINTS = 8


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
class FindingGroup:
    """The findings of one kind."""

    kind: FindingKind
    title: str
    when: str | None
    findings: list[Json]

    @property
    def code(self) -> str:
        return self.kind.code


@dataclass
class Overview:
    run: Run
    split: Split = "eval"

    @cached_property
    def summary(self) -> Json:
        """For the training log, the run's summary with the log's windows in the place of the checkpoints."""
        whole = self.run.summary
        if self.split == "eval":
            return whole
        windows = [{"status": "complete", "rows": None} | window for window in whole["training"]["windows"]]
        findings = [finding for finding in whole["findings"] if finding["split"] == "train"]
        own = {"checkpoints": windows, "baseline": windows[0]["name"], "changes": whole["training"]["changes"]}
        return whole | own | {"findings": findings, "recommended": None}

    @cached_property
    def training(self) -> "Overview | None":
        return Overview(self.run, "train") if self.split == "eval" and self.run.training else None

    @cached_property
    def lead(self) -> "Overview":
        """The split whose figures stand on the first screen: the evaluation, unless only the training has rewards."""
        return self.training if self.training and TOTAL not in self.readings else self

    def of(self, finding: Json) -> "Overview":
        """The split that a finding is about."""
        return self.training if self.training and finding.get("split") == "train" else self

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

    def baseline_of(self, metric: str) -> str:
        series = self.run.training if self.split == "train" else self.run
        return baseline.name if series and (baseline := series.baseline_for(metric)) else ""

    def ends(self, metric: str) -> Ends:
        readings, baseline = self.readings[metric], self.baseline_of(metric)
        if (window := self.window_of(metric)) > 1:
            values = np.array([numbers["value"] for numbers in readings.values()])
            first, last = values[:window], values[-window:]
            before, after, delta = (e.model_dump() for e in (mean(first), mean(last), unpaired_difference(last, first)))
            return Ends(before, after, delta, f"the first {window}", f"the last {window} checkpoints")
        place, latest = next(reversed(readings.items()))
        start = readings.get(self.places.get(baseline, -1))
        return Ends(start, latest, start and latest["delta"], baseline, self.entries[place]["name"])

    @cached_property
    def groups(self) -> list[FindingGroup]:
        """The findings by kind: gravest first, and those that are over last. Notes are no worries, and are left out."""
        groups: dict[tuple[bool, FindingKind], list[Json]] = {}
        for finding in self.summary["findings"]:
            if (kind := self.run.catalogue.finding(finding["code"])).severity != "note":
                groups.setdefault((self.of(finding)._is_over(kind, finding), kind), []).append(finding)
        ranked = sorted(groups, key=lambda group: (group[0], group[1].rank))
        return [self._group(kind, groups[is_over, kind], is_over) for is_over, kind in ranked]

    def _group(self, kind: FindingKind, findings: list[Json], is_over: bool) -> FindingGroup:
        names = list(dict.fromkeys(finding["checkpoint"] for finding in findings if finding["checkpoint"]))
        places = self.of(findings[0]).places
        names.sort(key=lambda name: places.get(name, len(places)))
        if is_over:
            return FindingGroup(
                kind, kind.recovered_title or kind.title, f"from {names[0]}, and has recovered", findings
            )
        when = f"{'since' if kind.has_onset else 'first at' if names[1:] else 'at'} {names[0]}" if names else None
        return FindingGroup(kind, kind.title, when, findings)

    def _is_over(self, kind: FindingKind, finding: Json) -> bool:
        if kind.is_past:
            return True
        metric = finding["metric"]
        if not kind.recovered_title or metric not in self.readings or self.window_of(metric) > 1:
            return False
        sign, onset = self.run.metric(metric).sign, self.places.get(finding["checkpoint"], 0)
        levels = {place: sign * numbers["value"] for place, numbers in self.readings[metric].items()}
        earlier = [level for place, level in levels.items() if place < onset]
        return bool(sign and earlier and levels[max(levels)] >= max(earlier))

    @cached_property
    def gains(self) -> list[Json]:
        """The rewards that improved beyond noise, the total first, each shaped like a finding."""
        gains = [c for c in self.summary["changes"] if c["better"] and self.run.metric(c["metric"]).counts != "pairs"]
        where = "In training: " if self.split == "train" else ""
        own = [
            {"code": "gain", "checkpoint": gain["began"], "metric": gain["metric"], "split": self.split}
            | {"message": where + gain_sentence(self.run, gain)}
            for gain in sorted(gains, key=lambda gain: gain["metric"] != TOTAL)
        ]
        return own + (self.training.gains if self.training else [])

    @cached_property
    def headline(self) -> tuple[str, str | None]:
        """What matters most, and since when."""
        if self.groups:
            return self.groups[0].title, self.groups[0].when
        if self.gains:
            gain = self.gains[0]
            return f"Nothing to worry about, and {gain['metric']} improved", f"since {gain['checkpoint']}"
        lead = self.lead
        if any(len(readings) > 1 for readings in lead.readings.values()):
            return "Nothing to worry about, and no gain beyond noise" if TOTAL in lead.readings else "No finding", None
        return "No finding so far" if lead.readings or self.summary["audit"] else "Nothing is evaluated yet", None

    @cached_property
    def statuses(self) -> Counter[str]:
        return Counter(entry["status"] for entry in self.entries)

    @cached_property
    def scope(self) -> list[str]:
        """What the report rests on, as short phrases."""
        phrases = []
        if self.entries:
            first, last = self.entries[0]["name"], self.entries[-1]["name"]
            phrases.append(count(len(self.entries), "checkpoint") + (f", {first} to {last}" if first != last else ""))
        if latest := next((entry for entry in reversed(self.entries) if entry["prompts"]), None):
            phrases.append(f"{count(latest['prompts'], 'prompt')} and {count(latest['rows'], 'rollout')} in the latest")
        if self.training:
            windows = self.training.entries
            phrases.append(f"training steps {min(w['first_step'] for w in windows):,} to {windows[-1]['step']:,}")
        return phrases

    @cached_property
    def rewards(self) -> list[str]:
        """The metric of each reward that has a value."""
        return [metric for name in self.run.catalogue.rewards if (metric := f"reward/{name}") in self.readings]

    @cached_property
    def main_reward(self) -> str:
        """The total; or the only reward, where the total is that reward under a duller name."""
        own = self.rewards
        return own[0] if len(own) == 1 and self.readings[own[0]] == self.readings.get(TOTAL) else TOTAL

    def key_metrics(self, most: int) -> list[str]:
        """The reward, what the gravest findings and the recommendation rest on, and then the usual ones."""
        grave = (group for group in self.groups if group.kind.has_onset or group.kind.severity == "fail")
        worrying = [group.findings[0]["metric"] for group in grave if not group.kind.is_past]
        best_of = [metric for metric in self.readings if metric.startswith("pass@") and self.main_reward != TOTAL]
        keep_by = (self.summary["recommended"] or {}).get("metric")
        usual = self.run.catalogue.headlines(self.readings)
        if TOTAL in self.readings:  # the trainer's curves have other windows, so beside the log's they would mislead
            usual.sort(key=lambda metric: self.run.metric(metric).is_logged)
        wanted = [TOTAL, *worrying[:1], keep_by, *worrying[1:], *usual, *best_of[-1:]]
        wanted = [self.main_reward if metric == TOTAL else metric for metric in wanted]
        return ([metric for metric in dict.fromkeys(wanted) if metric in self.readings] or list(self.readings))[:most]


def gain_sentence(run: Run, change: Json) -> str:
    difference = change["difference"]
    pairing = (
        f"{difference['n']:,} {'paired' if difference['paired'] else 'unpaired'} {run.metric(change['metric']).counts}"
    )
    basis = (
        "against all before it" if change["pooled"] else f"at {change['at']} against {change['since']}, on {pairing}"
    )
    return f"{change['metric']} improved from {change['began']} on: {interval(difference, signed=True)} {basis}."
