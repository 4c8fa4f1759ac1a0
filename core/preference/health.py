"""What is wrong with a set of pairs, before any model is judged by it."""

from collections import defaultdict
from dataclasses import dataclass
from math import comb

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from posteval.core.arrays import Groups, Ints
from posteval.core.preference.dataset import PreferenceDataset
from posteval.core.results.statistics import Estimate, mean
from posteval.core.rollouts.table import TEXT

ANNOTATORS = pa.schema(
    [
        ("annotator_id", TEXT),
        ("pairs", pa.int64()),
        ("shared", pa.int64()),  # those that someone else judged too
        ("agreement", pa.float64()),  # on those, the share of the others who chose the same answer
    ]
)


@dataclass(frozen=True, eq=False)
class Health:
    """Faults are given as the rows that have them, counted from 0."""

    duplicates: Ints
    """The prompt, both answers and the annotator are an earlier row's."""
    reversed: Ints
    """Another row has the same two answers the other way round."""
    identical: Ints
    """The two answers are the same, but for white space at their ends."""
    contradicted: Ints
    """The rejected answer has the higher score."""
    tied_scores: Ints
    no_prompt: Ints
    chosen_longer: int
    rejected_longer: int
    length_bias: Estimate
    """The share in which the chosen answer is the longer, among distinct pairs whose lengths differ."""
    agreement: Estimate
    """The chance that two annotators of one pair chose the same answer. Guessing gives 0.5."""
    annotators: pa.Table


def dataset_health(dataset: PreferenceDataset) -> Health:
    table, pair_ids = dataset.table, dataset.pair_ids
    judgements = pc.binary_join_element_wise(pair_ids, table["annotator_id"].fill_null(""), pa.scalar("", TEXT))
    other_way = pc.binary_join_element_wise(table["rejected_id"], table["chosen_id"], pa.scalar(">", TEXT))
    if dataset.is_tokenized:
        same = pc.equal(table["chosen_id"], table["rejected_id"]).to_numpy()
    else:
        same = pc.equal(*(pc.utf8_trim_whitespace(table[side]) for side in ("chosen", "rejected"))).to_numpy()
    chosen, rejected = dataset.scores()
    longer = np.sign(dataset.lengths("chosen") - dataset.lengths("rejected"))
    distinct = longer[Groups.of(pair_ids).position() == 0]
    agreement, annotators = _agreement(table)
    return Health(
        duplicates=np.flatnonzero(Groups.of(judgements).position()),
        reversed=np.flatnonzero(pc.is_in(other_way, value_set=pair_ids.combine_chunks()).to_numpy() & ~same),
        identical=np.flatnonzero(same),
        contradicted=np.flatnonzero(chosen < rejected),
        tied_scores=np.flatnonzero(chosen == rejected),
        no_prompt=np.flatnonzero(dataset.lengths("prompt") == 0),
        chosen_longer=int(np.count_nonzero(longer > 0)),
        rejected_longer=int(np.count_nonzero(longer < 0)),
        length_bias=mean((distinct[distinct != 0] > 0).astype(np.float64), share=True),
        agreement=agreement,
        annotators=annotators,
    )


def _agreement(table: pa.Table) -> tuple[Estimate, pa.Table]:
    judged = table.select(["annotator_id", "chosen_id", "rejected_id"]).drop_null()
    # Two answers, in either order → each annotator's first pick between them.
    votes: dict[frozenset[str], dict[str, str]] = defaultdict(dict)
    for annotator, chosen, rejected in zip(*judged.to_pydict().values(), strict=True):
        if chosen != rejected:
            votes[frozenset((chosen, rejected))].setdefault(annotator, chosen)

    by_pair: list[float] = []
    by_annotator: dict[str, list[float | None]] = defaultdict(list)
    for answers, picks in votes.items():
        backers = {answer: list(picks.values()).count(answer) for answer in answers}
        if others := len(picks) - 1:
            by_pair.append(sum(comb(count, 2) for count in backers.values()) / comb(len(picks), 2))
        for annotator, pick in picks.items():
            by_annotator[annotator].append((backers[pick] - 1) / others if others else None)

    rows = []
    for annotator, own in sorted(by_annotator.items()):
        shared = [share for share in own if share is not None]
        row = (annotator, len(own), len(shared), sum(shared) / len(shared) if shared else None)
        rows.append(dict(zip(ANNOTATORS.names, row, strict=True)))
    return mean(np.array(by_pair), share=True), pa.Table.from_pylist(rows, ANNOTATORS)
