"""Group covariance (ART, Aggregation-First Reward Tilting): Cov(reward, endpoint) in each prompt's group.

The two public functions need only torch. They load on first use, because planning and reward pressure
import this package too, and must not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from posteval.core.covariance.pairwise import art_pairwise_covariance
    from posteval.core.covariance.scalar import art_scalar_covariance

__all__ = ["art_pairwise_covariance", "art_scalar_covariance"]

_MODULES = {"art_pairwise_covariance": "pairwise", "art_scalar_covariance": "scalar"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
