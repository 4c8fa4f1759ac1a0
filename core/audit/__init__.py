"""The reward audit: does a stack pay a shortcut, through which reward, and what would fix it?

duel = Duel.within(raw, groups, has_reasoning)   # or Duel.between(raw_a, groups_a, raw_b, groups_b)
head_to_head(stack, duel).verdict
repair(stack, {"no reasoning": duel}, correct=["iou"]).applied_to(stack)
"""

from typing import TYPE_CHECKING

from posteval.core.lazy import lazy_exports

if TYPE_CHECKING:
    from posteval.core.audit.duel import Duel
    from posteval.core.audit.margins import Thresholds, head_to_head
    from posteval.core.audit.model import HeadToHead, Repair, StackAudit
    from posteval.core.audit.repairs import repair

__all__ = ["Duel", "HeadToHead", "Repair", "StackAudit", "Thresholds", "head_to_head", "repair"]

__getattr__ = lazy_exports(
    __name__,
    {
        "duel": ["Duel"],
        "margins": ["Thresholds", "head_to_head"],
        "model": ["HeadToHead", "Repair", "StackAudit"],
        "repairs": ["repair"],
    },
)
