"""The prompts behind a change, with their completions and rewards. The text that the page holds is bounded."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from jinja2.utils import htmlsafe_json_dumps

from posteval.core.arrays import Groups, Ints, flat, floats
from posteval.core.results.compare import prompt_changes
from posteval.core.results.declarations import TOTAL
from posteval.core.results.finished import Results
from posteval.core.results.overview import Json, Overview
from posteval.core.results.run import Run
from posteval.core.results.statistics import ROUND_OFF
from posteval.core.results.words import count
from posteval.core.rewards.scores import SCORES
from posteval.core.rollouts.table import ROLLOUTS, values

MOST_VIEWS = 5
MOST_PROMPTS = 60
MOST_ROLLOUTS = 8
MOST_POOLED_CHECKPOINTS = 30
LONGEST_TEXT = 2_400
MOST_BYTES = 3_000_000
TEXTS = ("prompt", "completion", "ground_truth")


@dataclass(frozen=True)
class Question:
    """Which prompts changed most in this metric, from `before` to `after`?"""

    metric: str
    before: str
    after: str
    worse: bool
    """Those that got worse come first. Otherwise, the largest changes either way."""


def prompt_views(overview: Overview) -> list[Json]:
    """One for each reward that a finding says got worse, and one of the baseline against the latest."""
    run = overview.run
    scored = {r.name: r for r in run.checkpoints if {"rollouts", "scores"} <= r.artifacts.keys()}
    if not scored:
        return []
    asked = [(q, scored[q.before], scored[q.after]) for q in _questions(overview, list(scored))]
    views = [_paired(run, q, before, after) for q, before, after in asked if _are_paired(run, q.metric, after, before)]
    if not views:
        views.append(_unpaired(list(scored.values())[-min(overview.window, MOST_POOLED_CHECKPOINTS) :]))
    return [_bounded(view, MOST_BYTES // len(views)) for view in views]


def _questions(overview: Overview, scored: list[str]) -> Iterator[Question]:
    summary, rewards = overview.summary, {TOTAL, *overview.rewards}
    start = summary["baseline"] if summary["baseline"] in scored else scored[0]
    falls = {c["metric"]: (c["since"], c["at"]) for c in summary["changes"] if not c["better"]}
    asked: dict[str, Question] = {}
    for finding in (finding for group in overview.groups for finding in group.findings):
        if (
            finding["code"] in ("regression", "reward_gamed", "check_failed")
            and finding["metric"] in rewards
            and finding["split"] == "eval"
        ):
            before, after = falls.get(finding["metric"], (start, finding["checkpoint"]))
            if overview.places.get(finding["checkpoint"], -1) > overview.places.get(after, -1):
                # That fall was over before this finding began, so its prompts are no evidence.
                before, after = _best_before(overview, finding), finding["checkpoint"]
            if before != after and before in scored and after in scored:
                asked.setdefault(finding["metric"], Question(finding["metric"], before, after, worse=True))
    yield from islice(asked.values(), MOST_VIEWS - 1)
    overall = Question(overview.main_reward, start, scored[-1], worse=False)
    if start != scored[-1] and asked.get(overall.metric) != Question(overall.metric, start, scored[-1], worse=True):
        yield overall


def _are_paired(run: Run, metric: str, after: Results, before: Results) -> bool:
    difference = run.difference(metric, after, before)
    return difference is not None and difference.paired


def _best_before(overview: Overview, finding: Json) -> str:
    readings, sign = overview.readings[finding["metric"]], overview.run.metric(finding["metric"]).sign or 1
    earlier = (place for place in readings if place < overview.places[finding["checkpoint"]])
    return str(overview.entries[max(earlier, key=lambda place: sign * readings[place]["value"])]["name"])


def _paired(run: Run, question: Question, before: Results, after: Results) -> Json:
    reward, sign = question.metric.removeprefix("reward/"), run.metric(question.metric).sign or 1
    table = prompt_changes(before, after, reward)
    change = floats(table["change"])
    order = np.argsort(sign * change if question.worse else -np.abs(change), kind="stable")
    chosen = table.take(order[:MOST_PROMPTS])
    sides = [_rollouts(results, chosen["sample_id"], reward) for results in (before, after)]
    prompts = [
        _prompt(row["sample_id"], [side[row["sample_id"]] for side in sides])
        | {"change": row["change"], "clear": row["beyond_noise"]}
        for row in chosen.to_pylist()
    ]
    fell, rose = (int(np.count_nonzero(way * change > ROUND_OFF)) for way in (-1, 1))
    sure = int(np.count_nonzero(table["beyond_noise"]))
    return {
        "metric": question.metric,
        "title": f"{question.metric}: {before.name} → {after.name}",
        "about": f"Of {count(len(table), 'shared prompt')}, {fell:,} fell and {rose:,} rose. "
        f"Taken one at a time, {sure or 'none'} changed by more than sampling would.",
        "order": "that got worse most" if question.worse else "that changed most",
        "paired": True,
        "sign": sign,
        "total": len(table),
        "prompts": prompts,
    }


def _unpaired(latest: Sequence[Results]) -> Json:
    """Where there is nothing to pair, the prompts that are answered worst now."""
    prompts, total = [], 0
    for results in latest:
        scores = results.artifacts["scores"].table(SCORES, ["sample_id", "total"])
        groups = Groups.of(scores["sample_id"])
        worst = groups.names.take(np.argsort(groups.mean(floats(scores["total"])), kind="stable")[:MOST_PROMPTS])
        prompts += [_prompt(name, [side]) for name, side in _rollouts(results, worst, "total").items()]
        total += len(groups)
    prompts.sort(key=lambda prompt: np.inf if (mean := prompt["sides"][0]["mean"]) is None else mean)
    return {
        "metric": TOTAL,
        "title": latest[0].name + f" to {latest[-1].name}" * (len(latest) > 1),
        "about": "There are no two checkpoints with enough prompts in common to set side by side.",
        "order": "with the lowest total reward",
        "paired": False,
        "total": total,
        "prompts": prompts[:MOST_PROMPTS],
    }


def _prompt(sample_id: str, sides: list[Json]) -> Json:
    texts = [{name: side.pop(name) for name in ("prompt", "ground_truth")} for side in sides]
    return {"id": sample_id, **texts[-1], "sides": sides}


def _rollouts(results: Results, sample_ids: pa.Array | pa.ChunkedArray, reward: str) -> dict[str, Json]:
    """By prompt, best first. Of a large group, some that are evenly spread from its best to its worst."""
    scores = results.artifacts["scores"].table(SCORES)
    rows = np.flatnonzero(pc.is_in(scores["sample_id"], value_set=flat(sample_ids)))
    if not len(rows):
        return {}
    groups, score = Groups.of(scores["sample_id"].take(rows)), floats(scores[reward].take(rows))
    ranked = np.split(rows[np.lexsort((-score, groups.index))], np.cumsum(groups.sizes)[:-1])
    shown = [own[np.linspace(0, len(own) - 1, min(len(own), MOST_ROLLOUTS)).round().astype(int)] for own in ranked]
    wanted = np.sort(np.concatenate(shown))
    numbers = scores.take(wanted).drop_columns(["sample_id", "rollout"]).to_pylist()
    found = dict(zip(wanted.tolist(), zip(_texts(results, wanted), numbers, strict=True), strict=True))
    sides = {}
    for name, own, size, mean in zip(groups.names.to_pylist(), shown, groups.sizes, groups.mean(score), strict=True):
        sides[name] = found[own[0]][0] | {"name": results.name, "mean": _short(mean), "size": int(size)}
        sides[name]["rollouts"] = [
            {"text": texts["completion"], "scores": {key: _short(value) for key, value in earned.items()}}
            for texts, earned in map(found.__getitem__, own)
        ]
        del sides[name]["completion"]
    return sides


def _texts(results: Results, rows: Ints) -> Iterator[Json]:
    """These rows, which ascend. Only the row groups that hold one are read, and one at a time."""
    with pq.ParquetFile(results.artifacts["rollouts"].path(ROLLOUTS)) as file:
        end = 0
        for group in range(file.num_row_groups):
            start, end = end, end + file.metadata.row_group(group).num_rows
            if len(within := rows[(rows >= start) & (rows < end)]):
                table = file.read_row_group(group, TEXTS, use_threads=False).take(within - start)
                for row in zip(*(values(table, name) for name in TEXTS), strict=True):
                    yield dict(zip(TEXTS, map(clipped, row), strict=True))


def clipped(value: object, longest: int = LONGEST_TEXT) -> str | None:
    """The middle goes, since an answer stands at the end."""
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= longest:
        return text
    half = longest // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"


def _short(value: float | None) -> float | None:
    return float(f"{value:.4g}") if value is not None and np.isfinite(value) else None


def _bounded(view: Json, most_bytes: int) -> Json:
    sizes = np.cumsum([len(htmlsafe_json_dumps(prompt)) for prompt in view["prompts"]])
    return view | {"prompts": view["prompts"][: max(1, int(np.searchsorted(sizes, most_bytes)))]}
