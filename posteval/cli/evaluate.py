"""The commands that evaluate a run, or show what the store has of it."""

from collections import Counter
from typing import Annotated

import typer

from posteval.cli import running, terminal
from posteval.cli.options import AsJson, ConfigPath
from posteval.core.config import load_config
from posteval.core.errors import InputError
from posteval.core.plan import Plan, make_plan, require_checkpoints
from posteval.core.plan.progress import standing
from posteval.core.report.publish import publish


def run(
    config: ConfigPath,
    checkpoint: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this one and the baseline. Repeatable.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Evaluate what is new, and write the report."""
    plan, summary = running.evaluate(config, checkpoint)
    (terminal.print_json if as_json else terminal.show_summary)(summary)
    raise typer.Exit(running.exit_code(plan, summary))


def audit(config: ConfigPath, as_json: AsJson = False) -> None:
    """Say whether the reward stack pays a shortcut, and what would fix it."""
    from posteval.cli.audit_view import show_audit

    if load_config(config).audit is None:
        raise InputError(
            f'{config} has no [audit] section. Add one, as in `head_to_head = {{ split = "has_reasoning" }}`.'
        )
    plan, summary = running.evaluate(config, audit_only=True)
    if as_json:
        terminal.print_json(summary)
    else:
        show_audit(summary["audit"] or {}, terminal.out)
        terminal.show_findings(summary["findings"])
        terminal.say(f"Report: {summary['report']}")
    raise typer.Exit(running.exit_code(plan, summary))


def compare(
    config: ConfigPath,
    a: Annotated[str, typer.Argument(metavar="A", help="The checkpoint to compare against.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Differences are B − A.")],
    as_json: AsJson = False,
) -> None:
    """Compare two checkpoints, paired by prompt."""
    from posteval.core.report.compare import compare as compared
    from posteval.core.report.history import History

    plan, summary = running.evaluate(config, [a, b])
    history = History.of(plan)
    results = {results.name: results for results in history.checkpoints}
    comparison = compared(history, results[a], results[b])
    if as_json:
        terminal.print_json(summary | {"comparison": comparison})
    else:
        terminal.show_comparison(comparison)
    raise typer.Exit(running.exit_code(plan, summary))


def status(config: ConfigPath) -> None:
    """Show what is finished, what is left and what failed. Changes nothing."""
    plan = _plan(config)
    standings = {name: standing(plan, planned) for name, planned in plan.checkpoints.items()}
    rows = [
        (name, terminal.status_text(stands.status), _listed(stands.unfinished))
        for name, stands in standings.items()
        if stands.status != "complete" or len(standings) <= 50
    ]
    if rows:
        terminal.table(("checkpoint", "status", "left to do"), rows)
    counts = Counter(stands.status for stands in standings.values())
    terminal.say(", ".join(f"{count:,} {status}" for status, count in counts.items()) or "No checkpoints.")
    own = standing(plan, plan)
    if own.unfinished:
        terminal.say(f"Left to do for the whole run: {_listed(own.unfinished)}")
    errors = [(name, error) for name, stands in standings.items() for error in stands.errors]
    terminal.show_errors([*errors, *((None, error) for error in own.errors)])


def report(config: ConfigPath) -> None:
    """Write the report again from the store, evaluating nothing."""
    plan = _plan(config)
    if not any(plan.store.find(job) for slots in plan.all_slots() for job in slots.jobs.values()):
        raise InputError(f"{plan.store.url} holds no results for this configuration yet. Use `posteval run` first.")
    summary = publish(plan, force=True)
    terminal.show_summary(summary)
    raise typer.Exit(running.exit_code(plan, summary))


def _plan(config: ConfigPath) -> Plan:
    plan = make_plan(load_config(config))
    require_checkpoints(plan)
    return plan


def _listed(slots: list[str]) -> str:
    return ", ".join(dict.fromkeys(slot.partition("/")[0] for slot in slots))
