"""From a run's rollouts to its named behaviours."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import compress, islice
from math import ceil
from typing import Literal

import numpy as np

from posteval.core.arrays import Flags, Floats, Ints
from posteval.core.behaviours import earned
from posteval.core.behaviours.bad_text import find_bad_text
from posteval.core.behaviours.examples import example
from posteval.core.behaviours.features import Features
from posteval.core.behaviours.forecast import onset, score_forecast
from posteval.core.behaviours.intended import intended_rewards
from posteval.core.behaviours.merge import Merged, merge
from posteval.core.behaviours.model import Analysis, Behaviour, Habit, Window
from posteval.core.behaviours.naming import Namer
from posteval.core.behaviours.pressure import Sums, Tested
from posteval.core.behaviours.timeline import Timeline
from posteval.core.behaviours.tokens import NUMBER
from posteval.core.results.statistics import ALPHA, discoveries
from posteval.core.store.artifacts import Split

MOST_EACH_WAY = 8
MOST_PHRASES_SHOWN = 4
SMALLEST_CHANGE = 0.1
"""How far a behaviour's rate must move for it to be listed only because it changed."""
UNEARNED_SHARE = 0.25
"""The share of a behaviour's pressure that must be unearned. With enough rollouts any reward shows a trace of bias,
which isn't worth a warning."""
NEARLY_ALL = 0.95
COMPARISONS_NEEDED = 600
"""Rollouts in live groups, less one a group. A correlation of 0.2 with the advantage then gives z = 4.9, which
clears the bar for one feature among a thousand (z = 4.06) four times in five."""

TOTAL, UNEARNED = 0, 1


def analyse(
    timeline: Timeline, *, split: Split = "eval", true_metric: str | None = None, intended: Collection[str] = ()
) -> Analysis:
    """`intended` names the rewards that are meant to pay for something besides a right answer."""
    search = Search(timeline, split, intended)
    behaviours = search.behaviours()
    group_size = int(np.median(timeline.groups.sizes))
    return Analysis(
        split=split,
        rollouts=len(timeline),
        groups=len(timeline.groups),
        live_groups=int(timeline.is_live.sum()),
        live_groups_needed=ceil(COMPARISONS_NEEDED / (group_size - 1)) if group_size > 1 else None,
        features=len(search.features),
        true_metric=true_metric,
        rewards=list(timeline.paid),
        intended=search.intended,
        judged=search.judged,
        windows=[
            Window(first=first.name, last=last.name, step=first.step, groups=size)
            for window, size in enumerate(timeline.window_sizes)
            for first, last in [timeline.bounds(window)]
        ],
        behaviours=behaviours,
        habits=list(search.habits(behaviours)),
        rise=None if timeline.truth is None else earned.split_rise(timeline, timeline.truth, search.intended),
        forecast=score_forecast(search.sums, len(search.features.vocabulary)),
        bad_text=list(find_bad_text(search.sums)),
    )


class Search:
    def __init__(self, timeline: Timeline, split: Split, declared: Collection[str]) -> None:
        self.timeline, self.split = timeline, split
        self.features = Features(timeline)
        self.namer = Namer(self.features)
        self.intended = intended_rewards(self.namer, declared)

        shares = earned.shares_of_advantage(timeline)
        unearned: dict[str, Floats] = {}
        if timeline.truth is not None:
            for name in shares.keys() - self.intended.keys():
                if (left := earned.at_equal_correctness(timeline, timeline.truth, shares[name])).any():
                    unearned[name] = left
        self.judged = [name for name in shares if name in unearned]
        pushes: dict[object, Floats] = {
            TOTAL: timeline.groups.centred(timeline.advantage),
            UNEARNED: sum((unearned[name] for name in self.judged), np.zeros(len(timeline))),
            **{(TOTAL, name): share for name, share in shares.items()},
            **{(UNEARNED, name): unearned[name] for name in self.judged},
        }
        self.sums = Sums(self.features, pushes, tested=(TOTAL, UNEARNED))
        self.total, self.unearned = self.sums.pressure(TOTAL), self.sums.pressure(UNEARNED)
        self.by_reward = {name: self.sums.pressure((TOTAL, name)) for name in shares}
        self.unearned_by_reward = {name: self.sums.pressure((UNEARNED, name)) for name in self.judged}
        self.change = self.sums.change() if timeline.windows > 1 else None

        # A hole often shows first at equal correctness, where the noise of right and wrong answers is gone.
        self.is_pushed, is_unearned = discoveries(np.stack([self.total.p, self.unearned.p]))
        agreement = self.unearned.value * self.total.value
        self.is_unearned = is_unearned & (agreement > UNEARNED_SHARE * self.total.value**2) & (agreement > 0)

    def behaviours(self) -> list[Behaviour]:
        """Most important first: the unearned, then the rest that the reward pushes, then those that only changed.
        Within each, those that go up come first, and of those the ones that have really risen."""
        groups = self.timeline.groups.index[self.features.rows]
        pushed: list[tuple[Merged, int]] = []
        pushed += self._merged(self.is_unearned, self.unearned.value, self.sums.strength(UNEARNED), groups, pushed)
        is_earned = self.is_pushed & ~self.is_unearned
        pushed += self._merged(is_earned, self.total.value, self.sums.strength(TOTAL), groups, pushed)
        pushed = _still_discoveries(pushed, np.stack([self.total.p, self.unearned.p]))

        changed: list[tuple[Merged, int]] = []
        if self.change:
            size = np.abs(self.change.value)
            chosen = discoveries(self.change.p) & (size >= SMALLEST_CHANGE)
            chosen[[one.feature for one, _ in pushed]] = False
            changed = self._merged(chosen, self.change.value, size, np.zeros_like(groups), pushed)
            changed = _still_discoveries(changed, self.change.p[None])
        described = [self._describe(one, sign, "pressure") for one, sign in pushed]
        described.sort(key=lambda one: (not one.unearned, one.direction != "up", not _has_followed(one)))
        described += [self._describe(one, sign, "change") for one, sign in changed]
        # Only features that go one way are merged. So a phrase that is pushed up and yet falls is found twice, through
        # two of its parts, and both are named after the whole of it.
        by_name: dict[str, Behaviour] = {}
        for behaviour in described:
            by_name.setdefault(behaviour.name, behaviour)
        return list(by_name.values())

    def _merged(
        self, chosen: Flags, effect: Floats, strength: Floats, within: Ints, listed: list[tuple[Merged, int]]
    ) -> list[tuple[Merged, int]]:
        found = []
        for sign in (1, -1):
            earlier = [one.feature for one, way in listed if way == sign]
            merged = merge(self.namer, chosen & (sign * effect > 0), effect, strength, within, earlier)
            # Each kind of evidence keeps a few places, however many the stronger kinds took.
            found += [(one, sign) for one in islice(merged, max(3, MOST_EACH_WAY - len(earlier)))]
        return found

    def habits(self, listed: Sequence[Behaviour]) -> Iterator[Habit]:
        """Openings, endings and phrases of more than one word that nearly every late rollout has, and aren't listed."""
        last = self._ends()[1]
        rates = np.average(self.sums.rates[last], axis=0, weights=self.timeline.window_sizes[last])
        common = np.flatnonzero(rates[: len(self.features.vocabulary)] >= NEARLY_ALL).tolist()
        named = [phrase for one in listed for phrase in one.phrases[:1]]
        for feature in sorted(common, key=self.namer.readability, reverse=True)[:MOST_EACH_WAY]:
            wording = self.namer.wording(feature)
            if not wording.phrase or len(wording.phrase) < 5 or (wording.kind == "phrase" and wording.phrase.isalpha()):
                continue
            if not any(_overlap(wording.phrase, phrase) for phrase in named):
                named.append(wording.phrase)
                yield Habit(name=wording.name, rate=min(1.0, rates[feature]))

    def _describe(self, merged: Merged, sign: int, evidence: Literal["pressure", "change"]) -> Behaviour:
        timeline, feature = self.timeline, merged.feature
        wording, rates = self.namer.wording(feature), np.clip(self.sums.rates[:, feature], 0, 1)
        has_pressure = bool(timeline.is_live.any())
        pressure = self.total.estimate(feature)
        is_unearned = evidence == "pressure" and bool(self.is_unearned[feature])
        paid_by = _payers(self.by_reward, feature, sign, at_least_one=evidence == "pressure")

        outcome: Literal["rose", "fell", "no clear change"] | None = None
        began = None
        if self.change:
            outcome = "no clear change"
            if self.change.p[feature] < ALPHA:
                outcome = "rose" if self.change.value[feature] > 0 else "fell"
                if sign * self.change.value[feature] > 0:
                    began = timeline.bounds(onset(timeline, sign * rates))[0]
        early = self.sums.early[feature].sum()
        pair = example(self.features, feature, wording, sign, is_unearned)
        ends = [np.average(rates[end], weights=timeline.window_sizes[end]) for end in self._ends()]
        return Behaviour(
            name=wording.name,
            split=self.split,
            kind=wording.kind,
            phrases=self._phrases(merged, wording.phrase),
            pattern=wording.pattern,
            tool=wording.tool,
            definition=self.namer.definition(feature),
            direction="up" if sign > 0 else "down",
            evidence=evidence,
            pressure=pressure.value if has_pressure else None,
            pressure_low=pressure.low if has_pressure else None,
            pressure_high=pressure.high if has_pressure else None,
            paid_by=paid_by,
            pressure_by_reward={name: one.value[feature] for name, one in self.by_reward.items() if has_pressure},
            one_reward_alone=len(paid_by) == 1 and len(self.by_reward) > 1,
            unearned=is_unearned if has_pressure and timeline.truth is not None else None,
            unearned_pressure=self.unearned.estimate(feature) if self.judged else None,
            unearned_from=_payers(self.unearned_by_reward, feature, sign, at_least_one=True) if is_unearned else [],
            rate_first=ends[0],
            rate_last=ends[1],
            rates=rates.round(4).tolist(),
            change=self.change.estimate(feature) if self.change else None,
            onset=began.name if began else None,
            onset_step=began.step if began else None,
            forecast=("rise" if early > 0 else "fall") if evidence == "pressure" and abs(early) > 1e-9 else None,
            outcome=outcome,
            examples=[pair] if pair else [],
        )

    def _ends(self) -> tuple[slice, slice]:
        return slice(self.timeline.stretch), slice(-self.timeline.stretch, None)

    def _phrases(self, merged: Merged, named: str | None) -> list[str]:
        """The named phrase, and the most readable of its strongest companions that aren't part of it."""
        phrases = [named] if named else []
        for feature in sorted(merged.members[:12], key=self.namer.readability, reverse=True):
            phrase = self.namer.phrase(feature) if self.namer.readability(feature) > 2 else None
            if phrase and not any(_overlap(phrase, other) for other in phrases):
                phrases.append(phrase)
        return phrases[:MOST_PHRASES_SHOWN]


def _has_followed(behaviour: Behaviour) -> bool:
    return behaviour.outcome == ("rose" if behaviour.direction == "up" else "fell")


def _overlap(one: str, other: str) -> bool:
    """Whether one phrase is part of the other, spaces and numbers aside."""
    one, other = (re.sub(NUMBER, "0", "".join(phrase.split())) for phrase in (one, other))
    return one in other or other in one


def _payers(by_reward: dict[str, Tested], feature: int, sign: int, *, at_least_one: bool) -> list[str]:
    """The rewards that push this way beyond their own noise, with a twentieth or more of the largest push."""
    pushes = {name: sign * one.value[feature] for name, one in by_reward.items()}
    ordered = sorted((name for name in pushes if pushes[name] > 0), key=lambda name: -pushes[name])
    clear = [name for name in ordered if abs(by_reward[name].z[feature]) > 2 and 20 * pushes[name] > pushes[ordered[0]]]
    return clear or (ordered[:1] if at_least_one else [])


def _still_discoveries(found: list[tuple[Merged, int]], p: Floats) -> list[tuple[Merged, int]]:
    """A real behaviour is many features and a false one is few, so merging would raise the share of false ones. The
    procedure is therefore run again, with each behaviour as one discovery among all the tests, p [tests, features]."""
    best = np.array([np.nanmin(p[:, [one.feature, *one.members]]) for one, _ in found])
    return list(compress(found, discoveries(best, int(np.count_nonzero(~np.isnan(p))))))
