"""A run, for a terminal. Users' text is printed as text: never as Rich's markup, nor as control codes."""

import json
import re
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from posteval.core.listing import first_few
from posteval.core.results.declarations import TOTAL
from posteval.core.results.run import Run
from posteval.core.results.telling import Telling, behaviour_facts
from posteval.core.results.words import count, dated, interval, is_clear, number

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

MOST_ROWS, MOST_OF_A_SORT = 24, 3
COLOURS = {"pass": "green", "warn": "yellow", "incomplete": "yellow", "pending": "dim"}
COLOURS |= dict.fromkeys(("fail", "failed", "error"), "red")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: object, style: str = "") -> Text:
    return Text(_CONTROL.sub("\ufffd", str(text)), style)


def say(text: object, style: str = "", console: Console = out) -> None:
    """A line that the terminal wraps, so that a path in it can be copied whole."""
    console.print(plain(text, style), soft_wrap=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False))


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        grid.add_column(plain(heading), justify="right" if index else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    out.print(grid)


def status_text(status: str) -> Text:
    return plain(status, COLOURS.get(status, ""))


def show_summary(run: Run) -> None:
    summary, telling = run.summary, Telling(run.catalogue, run.summary)
    _show_stories(telling)
    if keep := summary["recommended"]:
        _paragraph("", keep["message"])
        out.print()
    _show_series(run, "checkpoint", [e for e in summary["checkpoints"] if e["status"] != "pending" or e["metrics"]])
    if training := summary["training"]:
        _show_series(run, "training", [window | {"status": "complete"} for window in training["windows"]])
    for gain in telling.gains[:MOST_OF_A_SORT]:
        _paragraph("+", gain["message"], style="green")
    if more := telling.gains[MOST_OF_A_SORT:]:
        _paragraph("+", f"Also improved: {', '.join(dict.fromkeys(gain['metric'] for gain in more))}.", style="green")
    for way, behaviours in telling.behaviours.items():
        _paragraph(f"{way}:".ljust(8), *(f"{one['name']} ({behaviour_facts(one)})" for one in behaviours))
    for note in telling.gaps:
        _paragraph("Not checked:", note)
    for note in [*telling.remarks, *map(dated, telling.minor_findings[:MOST_OF_A_SORT])]:
        _paragraph("Note:", note)
    if more := telling.minor_findings[MOST_OF_A_SORT:]:
        _paragraph("Note:", f"The report has {count(len(more), 'more note')} like these.")
    verdict, colour = summary["verdict"], COLOURS[summary["verdict"]]
    if telling.has_failed_work:
        verdict, colour = f"{verdict}, with failed work", COLOURS["error"]
    # A long table may have pushed the stories out of sight.
    reminder = plain(f". {_titled(*telling.headline)}." if telling.stories else "")
    out.print(Text.assemble("Verdict: ", (verdict, f"bold {colour}"), reminder), soft_wrap=True)
    say(f"Report: {summary['report']}")


def show_findings(run: Run) -> None:
    if run.summary["stories"]:
        _show_stories(Telling(run.catalogue, run.summary))


def _show_stories(telling: Telling) -> None:
    out.print()
    if not telling.stories:
        say(_titled(*telling.headline), "bold")
        out.print()
    for story in telling.leading:
        say(f"! {_titled(story['title'], story['when'])}", f"bold {COLOURS[story['severity']]}")
        _paragraph(" ", story["what"])
        for one in story["evidence"]:
            _paragraph("  Why: " if one["is_reason"] else "  And: ", one["text"])
        if untold := telling.untold_kinds(story):
            _paragraph("  Also:", f"{untold}. The report has the details.", style="dim")
        _paragraph("  Next:", story["next"])
        out.print()
    for story in telling.lesser:
        _paragraph("Also:", f"{story['title']}. {story['what']}")
    if telling.lesser:
        out.print()


def _titled(title: str, when: str | None) -> str:
    return f"{title}, {when}" if when else title


def _paragraph(label: str, *lines: str, style: str = "") -> None:
    """In a terminal, wrapped to stand clear of its label. Into a pipe, each line is left whole for grep."""
    start = plain(f"{label} " if label else "", style or "bold")
    for line in lines:
        pieces = plain(line, style).wrap(out, max(20, out.width - len(start))) if out.is_terminal else [plain(line)]
        for piece in pieces:
            piece.rstrip()
            out.print(Text.assemble(start, piece), soft_wrap=True)
            start = plain(" " * len(start))


def show_errors(errors: Iterable[tuple[str | None, str]]) -> None:
    """Each cause once, with the first checkpoints that have it."""
    causes: dict[str, tuple[str, list[str]]] = {}
    for name, message in errors:
        cause = message.replace(name, "") if name else message  # each file of a log names itself
        causes.setdefault(cause, (message, []))[1].extend([name] if name else [])
    for message, names in list(causes.values())[:MOST_ROWS]:
        say(f"error: {first_few(names, 3)}: {message}" if names else f"error: {message}", "red", err)
    if len(causes) > MOST_ROWS:
        say(f"error: and {len(causes) - MOST_ROWS} more, which summary.json lists.", "red", err)


def show_comparison(comparison: dict[str, Any]) -> None:
    rows = []
    for metric, found in comparison["metrics"].items():
        delta = found["delta"]
        n = "–" if delta["n"] is None else f"{delta['n']:,}" + ("" if delta["paired"] else " unpaired")
        rows.append((metric, number(found["a"]["value"]), number(found["b"]["value"]), _delta(delta), n))
    table(("metric", comparison["a"], comparison["b"], "difference [95%]", "n"), rows)
    for metric, prompts in comparison["prompts"].items():
        say(
            f"{metric}: of {prompts['shared']:,} shared prompts, {prompts['rose']:,} rose and {prompts['fell']:,} "
            f"fell. Beyond sampling noise, {prompts['gained_count']:,} got better and {prompts['lost_count']:,} worse."
        )
        for prompt in prompts["lost"][:5] + prompts["gained"][:5]:
            say(f"  {prompt['sample_id']}: {number(prompt['before'])} → {number(prompt['after'])}")
    for check in comparison["checks"]:
        if check["result"] == "fail":
            say(f"! {check['message']}", "red")


def _most_changed(entries: list[dict[str, Any]]) -> list[str]:
    """For checkpoints that have none of the usual metrics, such as those that have only each layer's drift."""
    values: dict[str, list[float]] = {}
    for entry in entries:
        for metric, numbers in entry["metrics"].items():
            values.setdefault(metric, []).append(numbers["value"] or 0)
    return sorted(values, key=lambda metric: (min(values[metric]) - max(values[metric]), metric))[:3]


def _show_series(run: Run, what: str, entries: list[dict[str, Any]]) -> None:
    if not entries:
        return
    present = dict.fromkeys(metric for entry in entries for metric in entry["metrics"])
    main, *others = (
        [m for m in (TOTAL, *run.catalogue.headlines(present)) if m in present] or _most_changed(entries) or [""]
    )
    if what == "training":  # the log and the trainer's curves have windows of their own
        entries = [entry for entry in entries if main in entry["metrics"]]
        others = [metric for metric in others if all(metric in entry["metrics"] for entry in entries)]
    others = others[: max(1, (out.width - 64) // 15)]
    step = -(-len(entries) // MOST_ROWS)
    shown = [e for i, e in enumerate(entries) if i % step == 0 or e is entries[-1]]

    def row(entry: dict[str, Any]) -> list[object]:
        found = entry["metrics"].get(main)
        name = plain(entry["name"]) + (
            plain(" ") + status_text(entry["status"]) if entry["status"] != "complete" else ""
        )
        rest = (number(entry["metrics"].get(metric, {}).get("value")) for metric in others)
        return [name, interval(found) if found else "–", _delta(found and found["delta"]), *rest]

    table(
        (
            what,
            main if run.metric(main).interval == "none" else f"{main} [95%]",
            "against the baseline" if what == "checkpoint" else "against the start",
            *(m.replace("/", "/\n") for m in others),
        ),
        map(row, shown),
    )
    if len(shown) < len(entries):
        say(f"{len(shown)} of {len(entries):,} rows are shown.", "dim")


def _delta(delta: dict[str, Any] | None) -> Text:
    """Bold where the interval leaves out 0."""
    if not delta:
        return plain("–")
    return plain(interval(delta, signed=True), "bold" if is_clear(delta) else "")
