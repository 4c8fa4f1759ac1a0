"""The Prefect flows. They are imported on first use, so that `flows.server` can start before Prefect loads."""

from typing import TYPE_CHECKING

from posteval.core.lazy import lazy_exports

if TYPE_CHECKING:
    from posteval.flows.base import UnfinishedError
    from posteval.flows.pipeline import audit, backfill, evaluate, gpu_step, sweep

__all__ = ["UnfinishedError", "audit", "backfill", "evaluate", "gpu_step", "sweep"]

__getattr__ = lazy_exports(
    __name__, {"base": ["UnfinishedError"], "pipeline": ["audit", "backfill", "evaluate", "gpu_step", "sweep"]}
)


def __dir__() -> list[str]:
    return __all__
