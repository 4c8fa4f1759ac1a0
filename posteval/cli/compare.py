"""`posteval compare`: two runs, or two checkpoints of one."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from posteval.cli import running, terminal
from posteval.cli.options import InProcess
from posteval.cli.terminal import plain, say, table
from posteval.core.config import Config
from posteval.core.engine.opening import is_configuration, open_store
from posteval.core.engine.planning import make_plan
from posteval.core.engine.publishing import publish
from posteval.core.engine.requests import Request
from posteval.core.errors import InputError
from posteval.core.listing import first_few
from posteval.core.report.files import SUMMARY
from posteval.core.results.run import Run
from posteval.core.results.words import count, interval, number
from posteval.core.settings import locate

PAGE = "posteval-comparison.html"
MOST_SETTINGS, MOST_BEHAVIOURS = 12, 8
FORMS = "Give two runs, as in `compare A.toml B.toml`, or one run and two checkpoints, as in `compare CONFIG A B`."

Json = dict[str, Any]


def compare(
    arguments: Annotated[list[str], typer.Argument(metavar="RUN_A RUN_B | CONFIG A B", show_default=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")] = False,
    in_process: InProcess = False,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help=f"Where to write the page that compares two runs. Default: {PAGE}."),
    ] = None,
) -> None:
    """Compare two runs, or two checkpoints of one run, paired by prompt. Differences are B − A.

    A run is a posteval.toml, its folder, or a store. Given a configuration, posteval first evaluates whatever is
    new. The runs' own reports and verdicts don't change.
    """
    if len(arguments) == 2:
        raise typer.Exit(_compare_runs(arguments, as_json, in_process, html))
    if len(arguments) != 3 or html:
        raise InputError(f"--html is for two runs. {FORMS}" if html else FORMS)
    config, a, b = arguments
    raise typer.Exit(_compare_checkpoints(Path(config), a, b, as_json, in_process))


def _compare_checkpoints(config: Path, a: str, b: str, as_json: bool, in_process: bool) -> int:
    asked = running.carry_out(config, Request((a, b)), in_process=in_process, writes_report=False)
    # The summary is that of the whole run, as `posteval report` would write it.
    plan = make_plan(asked.config, lambda found: [results.name for results in asked.checkpoints if results.artifacts])
    run = publish(plan, write=plan.store.read_json(SUMMARY) is None)
    comparison = run.compare(a, b) | {"checks": asked.summary["checks"]}
    if as_json:
        terminal.print_json(run.summary | {"comparison": comparison})
    else:
        terminal.show_comparison(comparison)
    return running.exit_code(asked)


def _compare_runs(given: list[str], as_json: bool, in_process: bool, html: Path | None) -> int:
    """2 if part of a run could not be evaluated. A run's failed check doesn't change the exit code."""
    from posteval.core.comparison.comparison import Comparison
    from posteval.core.comparison.summary import summarise

    urls = [locate(name, None) for name in given]
    for name, url in zip(given, urls, strict=True):
        if "://" not in url and not Path(url).exists():
            raise InputError(f"{name} does not exist. {FORMS}")
    a, b = (_run_at(url, in_process) for url in urls)
    comparison = Comparison(summarise(a, b))
    page = comparison.write_html(html or PAGE) if html or not as_json else None
    if as_json:
        terminal.print_json(comparison.summary)
    else:
        _show(comparison.summary)
        say(f"Page: {page}")
    errors = [
        (f"{side}, {name}" if name else side, why) for side, run in (("A", a), ("B", b)) for name, why in run.failures()
    ]
    terminal.show_errors(errors)
    return 2 if errors else 0


def _run_at(url: str, in_process: bool) -> Run[Config]:
    if is_configuration(url):
        return running.carry_out(Path(url), Request(), in_process=in_process, writes_report=False)
    return open_store(url)


def _show(summary: Json) -> None:
    from posteval.core.comparison import wording

    for side in "ab":
        say(f"{side.upper()}: {summary[side]['name']} ({summary[side]['verdict']}), from {summary[side]['store']}")
    if settings := summary["settings"]:
        rows = ((row["key"], *(wording.setting(row[side]) for side in "ab")) for row in settings[:MOST_SETTINGS])
        table(("setting", "A", "B"), rows)
        _say_more(len(settings) - MOST_SETTINGS, "more setting")
    else:
        say(f"Settings that differ: {wording.about_settings(summary)}")
    for block in summary["latest"]:
        shown, others = wording.shown_and_others(block, summary)
        cells = ((row["metric"], number(row["a"]), number(row["b"]), _delta(row), wording.basis(row)) for row in shown)
        table((wording.block_title(block), "A", "B", "B − A [95%]", "n"), cells)
        _say_more(sum(row["beyond_noise"] and row["matters"] for row in others), "more difference")
    if differing := [row for row in summary["behaviours"] if row["beyond_noise"] and row["matters"]]:
        behaviours = (
            (f"{row['name']} ({row['split']})", *(wording.share(row, side) for side in "ab"), _delta(row))
            for row in differing[:MOST_BEHAVIOURS]
        )
        table(("behaviour", "A", "B", "B − A [95%]"), behaviours)
        _say_more(len(differing) - MOST_BEHAVIOURS, "more behaviour")
    for side, other in (("a", "b"), ("b", "a")):
        if titles := dict.fromkeys(kind["title"] for kind in summary["findings"] if kind[side] and not kind[other]):
            say(f"Only {side.upper()}'s report warns: {'; '.join(titles)}.")
    for reason, metrics in wording.not_comparable(summary).items():
        say(f"Not comparable, because {reason}: {first_few(metrics, 4)}.", "yellow")
    for caveat in summary["caveats"]:
        say(f"Note: {caveat}")
    say(f"\n{wording.headline(summary)}.", "bold")
    for row in summary["leading"]:
        say(wording.sentence(row))
    say(summary["one_seed"])


def _say_more(amount: int, noun: str) -> None:
    if amount > 0:
        say(f"The page has {count(amount, noun)}.", "dim")


def _delta(row: Json) -> Text:
    from posteval.core.comparison.wording import delta_of

    if not (delta := delta_of(row)):
        return plain("not comparable", "yellow")
    return plain(interval(delta, signed=True), "bold" if row["beyond_noise"] else "")
