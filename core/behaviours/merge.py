"""Features that go together are one behaviour.

The strongest feature leads the first behaviour, and takes those that occur with it. Another feature then counts for
as much of its effect as no single leader explains, so that the next behaviour is a new one and not an echo.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from posteval.core.arrays import Flags, Floats, Ints, ratio
from posteval.core.behaviours.naming import Namer

MOST_CANDIDATES = 300
TOGETHER = 0.7
"""The correlation from which two features are one behaviour: each then accounts for half of the other's variance."""
RELATED = 0.3
"""The same for two phrases that share a token, and so are likely parts or variants of one."""
NESTED = 0.95
"""Such phrases are also one behaviour where this share of the rollouts that have the one have the other."""
ALIKE = 0.8
"""A feature may name the behaviour if it has this correlation with the leader, and this share of its strength."""
OWN_SHARE = 1 / 3
"""A feature starts a behaviour of its own only if each earlier one leaves it this share of its effect."""


@dataclass(frozen=True)
class Merged:
    feature: int
    """The one that names the behaviour, and whose numbers are reported."""
    members: list[int]
    """Strongest first."""


def merge(
    namer: Namer, chosen: Flags, effect: Floats, strength: Floats, within: Ints, earlier: Sequence[int] = ()
) -> Iterator[Merged]:
    """The `chosen` features, which all move one way, as behaviours, strongest first. Correlations are taken `within`
    these sets of the sample's rows. What belongs with an `earlier` behaviour's feature is left out."""
    candidates = np.flatnonzero(chosen)
    candidates = candidates[np.argsort(-strength[candidates], kind="stable")[:MOST_CANDIDATES]]
    if not len(candidates):
        return
    columns = np.concatenate([np.array(earlier, np.int64), candidates])
    has = namer.features.in_sample(columns)
    both = (has.T @ has).astype(np.float64)
    covariance = both - _between(has, within)
    correlation = ratio(covariance, np.sqrt(np.abs(np.outer(covariance.diagonal(), covariance.diagonal()))), 0)
    is_nested = both >= NESTED * np.minimum.outer(both.diagonal(), both.diagonal())
    parts = [namer.parts(column) for column in columns]
    readability = np.array([namer.readability(column) for column in columns])
    is_phrase = columns < len(namer.features.vocabulary)
    # Punctuation makes a poor name, so it leads only where no words come close.
    whole, strength = effect[columns], strength[columns] * np.where(readability > 0, 1, ALIKE)

    own, is_free = np.ones(len(columns)), np.ones(len(columns), bool)
    for turn in range(len(columns)):
        scores = np.where(is_free & (own >= OWN_SHARE), strength * np.sqrt(own), 0)
        if turn >= len(earlier) and not scores.any():
            return
        leader = turn if turn < len(earlier) else int(scores.argmax())
        shares_a_part = np.array([not parts[leader].isdisjoint(other) for other in parts])
        is_variant = shares_a_part & ((correlation[leader] >= RELATED) | is_nested[leader])
        members = np.flatnonzero(is_free & ((correlation[leader] >= TOGETHER) | is_variant))
        is_free[members] = is_free[leader] = False
        if turn >= len(earlier):
            is_alike = (correlation[leader, members] >= ALIKE) & (strength[members] >= ALIKE * strength[leader])
            # A phrase isn't named by the length that it adds, nor length by some word that long texts have.
            is_alike &= is_phrase[members] & is_phrase[leader]
            named = max([leader, *members[is_alike]], key=lambda member: readability[member])
            yield Merged(int(columns[named]), columns[members].tolist())
        explained = ratio(covariance[leader] * whole[leader], covariance[leader, leader] * whole, 0)
        own = np.clip(1 - explained, 0, own)


def _between(has: np.ndarray, within: Ints) -> Floats:
    """The part of the sums of products that the sets' means account for."""
    order = np.argsort(within, kind="stable")
    _, starts, sizes = np.unique(within[order], return_index=True, return_counts=True)
    sums = np.add.reduceat(has[order], starts).astype(np.float64)
    return (sums.T / sizes) @ sums
