"""report.html"""

from typing import Any

from posteval.core.report.history import History


def page(summary: dict[str, Any], history: History) -> str:
    return "<!doctype html>"
