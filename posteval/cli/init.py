"""posteval init"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from posteval.cli.terminal import say
from posteval.core.errors import InputError, suggest
from posteval.core.rollouts.settings import Fields
from posteval.core.settings import locate


def init(
    folder: Annotated[Path, typer.Argument(help="Where the trainer or the eval script writes.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("posteval.toml"),
    field: Annotated[
        list[str] | None, typer.Option(metavar="NAME=FIELD", help="Say which field is which. Repeatable.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it is there.")] = False,
) -> None:
    """Look at a run, and write a commented configuration for it."""
    from posteval.core.starter.survey import survey
    from posteval.core.starter.template import configuration, describe

    if output.exists() and not force:
        raise InputError(f"{output} is there already. Name another with --output, or replace it with --force.")
    fields = {name: path for name, _, path in (given.partition("=") for given in field or ())}
    for name, path in fields.items():
        if name not in Fields.model_fields or not path:
            raise InputError(f"--field takes NAME=FIELD, not {name!r}. {suggest(name, Fields.model_fields)}")
    run, file = Path(locate(str(folder), None)), Path(locate(str(output), None))
    found = survey(run, fields)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(configuration(found, run.stem if run.is_file() else run.name, file.parent), encoding="utf-8")

    say(f"Found {describe(found)}, and wrote {output}.")
    for other in found.others[:5]:
        say(f"Left out: files like {other}, which hold completions too.")
    if found.shards:
        say(f"Rewards: {', '.join(reward['name'] for reward in found.shards.rewards)}.")
    else:
        say("To have something to evaluate, fill in `inputs`, [retention] or [preference] there.")
    say(f"Next: posteval run {shlex.quote(str(output))}")
