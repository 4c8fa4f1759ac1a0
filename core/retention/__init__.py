"""Did the model forget? A seeded slice of a corpus is held out of training, and each checkpoint is scored on it.

The configuration imports this package, so what it exports needs only the standard library.
"""

from posteval.core.retention.rule import (
    build_retention_slice,
    content_id,
    require_fraction,
    retention_delta,
    section_rank,
    slice_size,
)

__all__ = ["build_retention_slice", "content_id", "require_fraction", "retention_delta", "section_rank", "slice_size"]
