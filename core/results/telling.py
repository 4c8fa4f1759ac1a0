"""What the terminal, the Markdown and the page lead with, picked from a run's summary.

A run with nothing new is shown in the terminal too, so this imports nothing heavy and reads no artifact.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from posteval.core.results.declarations import MOST_STORIES, TOTAL, Catalogue
from posteval.core.results.detected import has_passed
from posteval.core.results.words import interval, is_clear, uncapitalised

Json = dict[str, Any]

MOST_BEHAVIOURS = 3


@dataclass
class Telling:
    catalogue: Catalogue
    summary: Json

    @cached_property
    def stories(self) -> list[Json]:
        return self.summary["stories"]

    @property
    def headline(self) -> tuple[str, str | None]:
        return self.summary["headline"]["title"], self.summary["headline"]["when"]

    @property
    def leading(self) -> list[Json]:
        return self.stories[:MOST_STORIES]

    @property
    def lesser(self) -> list[Json]:
        return self.stories[MOST_STORIES:]

    def findings_of(self, story: Json) -> list[Json]:
        return [self.summary["findings"][index] for index in story["findings"]]

    def untold(self, story: Json) -> list[Json]:
        """A story's findings that it doesn't quote."""
        quoted = {one["finding"] for one in story["evidence"]}
        return [self.summary["findings"][index] for index in story["findings"][1:] if index not in quoted]

    def untold_kinds(self, story: Json) -> str:
        """As in "the same in training; a score got worse (3 times)"."""
        kinds = Counter(self._kind_in(story, finding) for finding in self.untold(story))
        return "; ".join(f"{kind} ({times:,} times)" if times > 1 else kind for kind, times in kinds.items())

    def _kind_in(self, story: Json, finding: Json) -> str:
        """Its kind's title, unless the story's title has said that already."""
        title = self.catalogue.finding(finding["code"]).title
        first = next(one for one in self.findings_of(story) if one["code"] == finding["code"])
        if first is finding or title.lower() not in story["title"].lower():
            return uncapitalised(title)
        if finding["split"] == first["split"]:
            return "another of the same kind"
        return "the same in training" if finding["split"] == "train" else "the same in the evaluation"

    @cached_property
    def worries(self) -> list[Json]:
        """The findings that are more than notes, story by story."""
        return [finding for story in self.stories for finding in self.findings_of(story)]

    @cached_property
    def minor_findings(self) -> list[Json]:
        """Those that leave the verdict alone."""
        return [finding for finding in self.summary["findings"] if finding["severity"] == "note"]

    @cached_property
    def gaps(self) -> list[str]:
        """What could not be looked at."""
        return [note["message"] for note in self.summary["notes"] if note["is_gap"]]

    @cached_property
    def remarks(self) -> list[str]:
        """What else the reader must know."""
        return [note["message"] for note in self.summary["notes"] if note["important"] and not note["is_gap"]]

    @cached_property
    def has_failed_work(self) -> bool:
        return any(story["severity"] == "error" for story in self.stories)

    @cached_property
    def gains(self) -> list[Json]:
        """The rewards that improved beyond noise, the total first, each shaped like a finding. There are none where
        a story casts doubt on the rewards, and a gain that was lost again or explained away is left out."""
        doubted = set()
        for finding in (*self.worries, *self.minor_findings):
            kind, is_note = self.catalogue.finding(finding["code"]), finding["severity"] == "note"
            if kind.cause and kind.cause.discredits_gains and not is_note:
                if not kind.is_reason:
                    return []
                # A flaw that has done no harm yet leaves the other rewards' gains standing.
                doubted |= {("eval", TOTAL), ("train", TOTAL)}
            if kind.against_total or not is_note:
                doubted.add((finding["split"], finding["metric"]))
        training = self.summary["training"]
        return [
            {"code": "gain", "checkpoint": gain["began"], "metric": gain["metric"], "split": split}
            | {"message": self._gain_sentence(gain, split)}
            for split, changes in (
                ("eval", self.summary["changes"]),
                ("train", training["changes"] if training else []),
            )
            for gain in sorted(changes, key=lambda change: change["metric"] != TOTAL)
            if gain["better"] and (split, gain["metric"]) not in doubted and not self._is_lost(gain, split)
            if self.catalogue.metric(gain["metric"]).counts != "pairs"
        ]

    def _is_lost(self, gain: Json, split: str) -> bool:
        entries = self.summary["checkpoints"] if split == "eval" else self.summary["training"]["windows"]
        deltas = ((entry["name"], entry["metrics"].get(gain["metric"], {}).get("delta")) for entry in reversed(entries))
        name, now = next(((name, d["value"]) for name, d in deltas if d and d["value"] is not None), (None, 0))
        return not gain["pooled"] and name not in (None, gain["at"]) and has_passed(gain["difference"]["value"], now)

    def _gain_sentence(self, gain: Json, split: str) -> str:
        difference, units = gain["difference"], self.catalogue.metric(gain["metric"]).counts
        pairing = f"{difference['n']:,} {'paired' if difference['paired'] else 'unpaired'} {units}"
        basis = (
            "against everything earlier" if gain["pooled"] else f"at {gain['at']} against {gain['since']}, on {pairing}"
        )
        where = "In training: " if split == "train" else ""
        return f"{where}{gain['metric']} improved from {gain['began']} on: {interval(difference, signed=True)} {basis}."

    @cached_property
    def behaviours(self) -> dict[str, list[Json]]:
        """The first few that are rising and falling. Where none clearly moves, those that the reward pushes."""
        headed: dict[str, dict[str, Json]] = {"Rising": {}, "Falling": {}, "Pushed up": {}, "Pushed down": {}}
        for one in sorted(self.summary["behaviours"], key=_moves_against_pressure):
            is_visible = f"{one['rate_first']:.0%}" != f"{one['rate_last']:.0%}"
            moved = is_visible and is_clear(one["change"]) and ("Rising" if one["change"]["value"] > 0 else "Falling")
            headed[moved or f"Pushed {one['direction']}"].setdefault(one["name"], one)  # both splits may show it
        shown = ("Rising", "Falling") if headed["Rising"] or headed["Falling"] else ("Pushed up", "Pushed down")
        return {heading: list(headed[heading].values())[:MOST_BEHAVIOURS] for heading in shown if headed[heading]}


def behaviour_facts(behaviour: Json) -> str:
    """As in "38% → 100% of rollouts, paid by iou and k_prec"."""
    rates = f"{behaviour['rate_last']:.0%} of rollouts"
    facts = [f"{behaviour['rate_first']:.0%} → {rates}" if behaviour["change"] else f"in {rates}"]
    if behaviour["evidence"] == "pressure" and behaviour["paid_by"]:
        although = "although " if _moves_against_pressure(behaviour) else ""
        verb = "paid" if behaviour["direction"] == "up" else "penalised"
        facts.append(f"{although}{verb} by {' and '.join(behaviour['paid_by'][:2])}")
    if behaviour["unearned"]:
        facts.append("even among equally right answers")
    return ", ".join(facts)


def _moves_against_pressure(behaviour: Json) -> bool:
    return is_clear(behaviour["change"]) and (behaviour["change"]["value"] > 0) != (behaviour["direction"] == "up")
