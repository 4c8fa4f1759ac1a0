"""The summary as Markdown."""

from typing import Any


def markdown(summary: dict[str, Any]) -> str:
    return f"# {summary['verdict']}"
