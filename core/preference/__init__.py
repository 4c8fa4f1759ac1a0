"""Does the model prefer the right answers? Pairs of a chosen and a rejected answer, and the sums over them."""

from typing import TYPE_CHECKING

from posteval.core.lazy import lazy_exports

if TYPE_CHECKING:
    from posteval.core.preference.batches import PreferenceBatch, permutation
    from posteval.core.preference.dataset import DatasetStatistics, PreferenceDataset
    from posteval.core.preference.formulas import Comparison, bradley_terry, dpo, scores_to_rewards, sequence_log_probs
    from posteval.core.preference.health import Health, dataset_health
    from posteval.core.preference.pair import PreferencePair
    from posteval.core.preference.readers import read_pairs

__all__ = [
    "Comparison",
    "DatasetStatistics",
    "Health",
    "PreferenceBatch",
    "PreferenceDataset",
    "PreferencePair",
    "bradley_terry",
    "dataset_health",
    "dpo",
    "permutation",
    "read_pairs",
    "scores_to_rewards",
    "sequence_log_probs",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "batches": ["PreferenceBatch", "permutation"],
        "dataset": ["DatasetStatistics", "PreferenceDataset"],
        "formulas": ["Comparison", "bradley_terry", "dpo", "scores_to_rewards", "sequence_log_probs"],
        "health": ["Health", "dataset_health"],
        "pair": ["PreferencePair"],
        "readers": ["read_pairs"],
    },
)
