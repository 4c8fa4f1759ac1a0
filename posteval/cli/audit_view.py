"""The audit in a terminal. Everything is printed as `Text`, so that no name of the user's is read as markup."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from posteval.core.audit.model import AUDITS, BreakEven, HeadToHead, Repair, StackAudit, margin_text

Audits = dict[str, StackAudit]
Cell = str | Text

STYLES = {
    "strong": "green",
    "ok": "yellow",
    "collapse": "bold red",
    "confirmed": "green",
    "unconfirmed": "yellow",
    "impossible": "bold red",
}
STACKS_A_TABLE = 4


def show_audit(audit: dict[str, Any], console: Console) -> None:
    """Print the summary's "audit": the stacks side by side, then what to change."""
    audits = AUDITS.validate_python(audit)
    for part in (_head_to_head, _by_checkpoint, _logged_means, _archetypes, _shortcuts):
        for table in part(audits):
            console.print(table)
    for name, one in audits.items():
        if lines := list(_advice(one)):
            console.print(Text(name, "bold"), *lines, sep="\n", end="\n\n")
        if one.repair and one.repair.toml:
            console.print(Text(one.repair.toml, "cyan"), soft_wrap=True)  # unwrapped, so that it can be pasted


def _head_to_head(audits: Audits) -> Iterator[RenderableType]:
    results = {name: audit.head_to_head for name, audit in audits.items() if audit.head_to_head}
    if not (first := next(iter(results.values()), None)):
        return
    title = f"Head to head: {first.intended} against {first.shortcut}"
    title += f", at {first.checkpoint}" if first.checkpoint else ""
    if all(result.verdict == "unknown" for result in results.values()):
        yield Text(f"{title}\nUnknown: no prompt has rollouts of both styles. The shortcut may still earn more.\n")
        return
    yield from _side_by_side(title, {name: _margin_column(result) for name, result in results.items()})
    legend = "The margin is the intended style's mean total reward minus the shortcut's."
    if first.mixed_groups:
        legend += " Advantages are intended / shortcut, in groups of four with the styles mixed as shown."
    yield Text(f"{legend} {first.tested}\n")


def _margin_column(result: HeadToHead) -> dict[str, Cell]:
    margin = result.margin
    column: dict[str, Cell] = {
        "verdict": _verdict(result),
        "margin": ("≈ " if result.approximate else "") + _signed(margin.value),
    }
    if margin.low is not None:
        column["95% interval"] = f"{_signed(margin.low)} to {_signed(margin.high)}"
    for name, part in result.by_reward.items():
        column[f"  from {name}"] = Text(_signed(part.margin), "red" if part.margin < 0 else "")
    if result.win_rate is not None:
        column |= {"win rate": f"{result.win_rate:.0%}", "prompts": f"{margin.n:,}"}
    for mix, group in result.mixed_groups.items():
        column[f"advantages at {mix}"] = f"{group.intended:+.2f} / {group.shortcut:+.2f}"
    return column


def _verdict(result: HeadToHead) -> Text:
    in_noise = result.margin.low is not None and not result.settled and bool(result.margin.se)
    return Text(f"{result.verdict} (within noise)" if in_noise else result.verdict, STYLES.get(result.verdict, ""))


def _by_checkpoint(audits: Audits) -> Iterator[RenderableType]:
    if any(sum(r.verdict != "unknown" for r in audit.by_checkpoint.values()) > 1 for audit in audits.values()):
        columns: dict[str, dict[str, Cell]] = {
            name: {
                checkpoint: Text(_signed(result.margin.value), STYLES.get(result.verdict, ""))
                for checkpoint, result in audit.by_checkpoint.items()
            }
            for name, audit in audits.items()
        }
        yield from _side_by_side("The margin within each checkpoint", columns)


def _logged_means(audits: Audits) -> Iterator[RenderableType]:
    beside = {name: a.logged_means for name, a in audits.items() if a.logged_means and a.logged_means != a.head_to_head}
    yield from _side_by_side("From logged means", {name: _margin_column(result) for name, result in beside.items()})


def _archetypes(audits: Audits) -> Iterator[RenderableType]:
    columns: dict[str, dict[str, Cell]] = {}
    title = ""
    for name, audit in audits.items():
        if made := audit.archetypes:
            title = f"Archetypes (ideal completions) for {made.prompts:,} prompts: mean total reward (advantage)"
            title += f"; {made.skipped:,} more had no usable ground truth" if made.skipped else ""
            columns[name] = {
                kind: Text(f"{one.total.mean:.3f} ({one.advantage:+.2f})", "red" if kind in made.beaten_by else "")
                for kind, one in made.kinds.items()
                if one.total
            }
            columns[name][f"lead of the first over {made.rival}"] = _signed(made.gap.value)
            if made.gap_not_positive is not None:
                columns[name]["prompts with no lead"] = f"{made.gap_not_positive:.0%}"
    yield from _side_by_side(title, columns)


def _shortcuts(audits: Audits) -> Iterator[RenderableType]:
    columns: dict[str, dict[str, Cell]] = {name: {} for name, audit in audits.items() if audit.shortcuts}
    for name, column in columns.items():
        for edit, shortcut in audits[name].shortcuts.items():
            cell = f"{shortcut.outcome} {_signed(shortcut.margin.value)}"
            if shortcut.outcome == "beats" and not shortcut.pays:
                cell += " (may be noise)"
            payers = f"paid by {', '.join(shortcut.through)}" if shortcut.through else "pays"
            label = f"discovered: {edit}" if shortcut.discovered else edit
            column[label] = Text(f"{cell}: {payers}", "bold red") if shortcut.pays else cell
    title = "Edited completions against the real ones (margin: real minus edited). Other shortcuts may still pay."
    yield from _side_by_side(title, columns)


def _advice(audit: StackAudit) -> Iterator[Text]:
    yield from map(Text, audit.notes)
    if audit.break_even and audit.break_even.skill != 0:
        yield Text(_break_even(audit.break_even))
    if audit.repair and audit.repair.status != "not_needed":
        yield from _repair(audit.repair)


def _break_even(point: BreakEven) -> str:
    if point.skill is None:
        text = f"Break-even: never. The shortcut earns at least as much as a perfect completion ({point.perfect})."
    else:
        rising = (name for name, now in point.now.items() if point.needed[name] != now)
        scores = ", ".join(f"{name} {point.now[name]:.2f} → {point.needed[name]:.2f}" for name in rising)
        text = (
            f"Break-even: the intended style catches up with the shortcut once it has closed {point.skill:.0%} of its "
            f"gap to a perfect completion ({point.perfect}). Its scores would have to move like this: {scores}."
        )
    weights = ", ".join(f"{name} = {weight:.3g}" for name, weight in point.weights.items())
    return text + (f" Any one of these weights would bring the margin to 0: {weights}." if weights else "")


def _repair(repair: Repair) -> Iterator[Text]:
    yield Text.assemble((f"Repair ({repair.status}): ", STYLES[repair.status]), repair.message)
    for check in repair.confirmations:
        if check.passed is False:
            yield Text(f"  On held-out prompts, the margin over {check.name} is {margin_text(check.after)}.", "yellow")


def _side_by_side(title: str, columns: dict[str, dict[str, Cell]]) -> Iterator[RenderableType]:
    """A column per stack, in as many tables as it takes to keep them readable."""
    names = list(columns)
    for start in range(0, len(names), STACKS_A_TABLE):
        shown = names[start : start + STACKS_A_TABLE]
        labels = dict.fromkeys(label for name in shown for label in columns[name])
        yield Text(title, "bold")
        yield _table(shown, ([label, *(columns[name].get(label, "–") for name in shown)] for label in labels))


def _table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column(overflow="fold")
    for heading in headings:
        table.add_column(Text(heading), justify="right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return table


def _signed(value: float | None) -> str:
    return "–" if value is None else f"{value:+.3f}"
