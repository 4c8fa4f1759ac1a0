"""The summary as Markdown, for a Prefect artifact or a pull request. Users' text stays text."""

import re
from collections.abc import Iterable, Iterator, Sequence

from posteval.core.results.overview import Json, Overview
from posteval.core.results.run import Run
from posteval.core.results.words import interval, is_clear, number

MOST_ITEMS = 12
LONGEST_TEXT = 600
MARKS = {"pass": "✅", "warn": "⚠️", "fail": "❌"}

# Markup, and what turns text into a link or an emoji. Brackets are harmless without the parenthesis that makes
# them a link, and so is an underscore inside a word.
_SPECIAL = re.compile(r"[\\`*~|$#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(|(?<=:)/|(?<=www)\.|:(?=\w+:)", re.IGNORECASE)
# GitHub finds mentions and issue numbers after it has read the escapes, so an invisible joiner breaks them.
_MENTION = re.compile(r"((?<!\w)@|#)(?=\w)")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def markdown(run: Run) -> str:
    overview = Overview(run)
    parts = (_verdict, _findings, _gains, _notes, _metrics, _audit, _checks)
    blocks = [block for part in parts for block in part(overview)]
    if report := run.summary.get("report"):
        blocks.append(f"Charts and evidence: {text(report)}")
    return "\n\n".join(blocks) + "\n"


def text(value: object) -> str:
    """Anything as one line of plain text. It must not start a line, where more characters are special."""
    line = " ".join(_CONTROL.sub(" ", str(value)).split())
    line = line[:LONGEST_TEXT] + " …" * (len(line) > LONGEST_TEXT)
    line = _MENTION.sub("\\1\u2060", line).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _SPECIAL.sub(r"\\\g<0>", line)


def _verdict(overview: Overview) -> Iterator[str]:
    summary, (title, when) = overview.summary, overview.headline
    yield f"## {MARKS[summary['verdict']]} {text(summary['name'])}: {summary['verdict']}"
    unfinished = [f"{number:,} {status}" for status, number in overview.statuses.items() if status != "complete"]
    scope = "; ".join([*overview.scope, *unfinished])
    yield f"**{text(title + (f', {when}' if when else ''))}.** {text(scope)}{'.' * bool(scope)}"
    if keep := summary["recommended"]:
        yield f"> {text(keep['message'])}"


def _findings(overview: Overview) -> Iterator[str]:
    items = [
        f"**{text(group.title)}**{text(f', {name}') if (name := _unnamed_checkpoint(finding)) else ''}: "
        + text(finding["message"])
        for group in overview.groups
        for finding in group.findings
    ]
    yield from _listing("Findings", items)


def _unnamed_checkpoint(finding: Json) -> str | None:
    return finding["checkpoint"] if (finding["checkpoint"] or "") not in finding["message"] else None


def _gains(overview: Overview) -> Iterator[str]:
    yield from _listing("Gains", [text(gain["message"]) for gain in overview.gains])


def _notes(overview: Overview) -> Iterator[str]:
    yield from _listing("Notes", [text(note["message"]) for note in overview.summary["notes"] if note["important"]])


def _metrics(whole: Overview) -> Iterator[str]:
    for overview in filter(None, (whole, whole.training)):
        yield from _metrics_of(overview)


def _metrics_of(overview: Overview) -> Iterator[str]:
    if not (metrics := overview.key_metrics(MOST_ITEMS)):
        return
    ends = {metric: overview.ends(metric) for metric in metrics}
    first, rows = ends[metrics[0]], []
    for metric, end in ends.items():
        change = interval(end.delta, signed=True) if end.delta else "–"
        label = text(metric) + ("" if end.at == first.at else f", at {text(end.at)}")
        before = number(end.before["value"] if end.before else None)
        rows.append([label, before, interval(end.after), f"**{change}**" if is_clear(end.delta) else change])
    yield "### Metrics" if overview.split == "eval" else "### Metrics in training"
    yield _table(["metric", text(first.since), text(first.at), "change"], rows)
    yield "Intervals are 95%. A change is bold where its interval leaves out 0."


def _audit(overview: Overview) -> Iterator[str]:
    audits = overview.summary["audit"] or {}
    rows = [
        [text(stack), duel["verdict"], "≈ " * duel["approximate"] + interval(duel["margin"], signed=True)]
        for stack, audit in audits.items()
        if (duel := audit["head_to_head"])
    ]
    repair = (audits.get("current", {}).get("repair") or {}).get("toml")
    if rows or repair:
        yield "### Audit"
    if rows:
        yield _table(["stack", "verdict", "margin over the shortcut"], rows[:MOST_ITEMS])
        yield text(next(duel for audit in audits.values() if (duel := audit["head_to_head"]))["tested"])
    if repair:
        fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", repair)))
        yield f"The repair, as a what-if to paste into the configuration:\n\n{fence}toml\n{repair.strip()}\n{fence}"


def _checks(overview: Overview) -> Iterator[str]:
    """The others are among the findings."""
    passed = [text(check["message"]) for check in overview.summary["checks"] if check["result"] == "pass"]
    yield from _listing("Checks passed", passed)


def _listing(title: str, items: Sequence[str]) -> Iterator[str]:
    if items:
        yield f"### {title}"
        rest = [f"And {len(items) - MOST_ITEMS:,} more, in the report."] * (len(items) > MOST_ITEMS)
        yield "\n".join(f"- {item}" for item in [*items[:MOST_ITEMS], *rest])


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(headings) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, rule, *rows))
