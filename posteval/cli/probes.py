"""`posteval probes`: the names that `probes` and `outputs` take."""

from typing import Annotated

import typer


def probes(
    model: Annotated[str, typer.Argument(help="An ONNX file, a folder of Hugging Face weights, or a hub name.")],
    pattern: Annotated[str | None, typer.Argument(help="Only the names that this glob matches.")] = None,
    every: Annotated[
        bool, typer.Option("--all", help="For Hugging Face weights: every operator's result, not only each module's.")
    ] = False,
) -> None:
    """List a model's inputs, outputs and inner tensors, in graph order."""
    from posteval.core.models.listing import list_tensors

    rows = list_tensors(model, pattern, every)
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    for role, name, detail in rows:
        typer.echo(f"{role:<{widths[0]}}  {name:<{widths[1]}}  {detail}".rstrip())
