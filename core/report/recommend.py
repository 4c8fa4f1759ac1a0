"""Which checkpoint to keep."""

from typing import Any

from posteval.core.report.history import History
from posteval.core.store import Finding


def recommend(history: History, findings: list[Finding]) -> dict[str, Any] | None:
    return None
