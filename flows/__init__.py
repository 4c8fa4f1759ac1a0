"""The Prefect flows. They are imported on first use, so that `flows.server` can start before Prefect loads."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from posteval.flows.base import UnfinishedError
    from posteval.flows.pipeline import audit, backfill, evaluate, gpu_step, sweep

__all__ = ["UnfinishedError", "audit", "backfill", "evaluate", "gpu_step", "sweep"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("posteval.flows.pipeline"), name)


def __dir__() -> list[str]:
    return __all__
