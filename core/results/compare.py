"""Two checkpoints: every metric's difference, and the prompts that changed by more than sampling would."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import gammaln, softmax, stdtr

from posteval.core.arrays import Floats, Groups, Ints, floats, ratio
from posteval.core.results.finished import Results
from posteval.core.results.run import Run
from posteval.core.results.statistics import ROUND_OFF, discoveries

MOST_LISTED = 100


def compare(run: Run, before: Results, after: Results) -> dict[str, Any]:
    """Differences are after − before."""
    metrics = {
        metric: {
            "a": before.estimates[metric].model_dump(),
            "b": after.estimates[metric].model_dump(),
            "delta": difference.model_dump(),
        }
        for metric in after.estimates
        if (difference := run.difference(metric, after, before))
    }
    prompts = {}
    if "scores" in before.artifacts and "scores" in after.artifacts:
        for reward in (*run.catalogue.rewards, "total"):
            sign = run.metric(f"reward/{reward}").sign or 1
            prompts[f"reward/{reward}"] = _gained_and_lost(prompt_changes(before, after, reward), sign)
    return {"a": before.name, "b": after.name, "metrics": metrics, "prompts": prompts}


def prompt_changes(before: Results, after: Results, reward: str = "total") -> pa.Table:
    """A row per prompt that both have, worst first: sample_id, before, after, change, p and beyond_noise.

    The test is Fisher's exact one for a reward of 0 or 1, and Welch's otherwise. `beyond_noise` holds the false
    discovery rate over prompts to 5%. With one rollout a prompt, no single prompt can be beyond noise.
    """
    tables = [results.table("scores", ["sample_id", reward]) for results in (before, after)]
    both = pa.concat_tables(tables)
    groups, scores = Groups.of(both["sample_id"]), floats(both[reward])
    is_after = np.arange(len(both)) >= len(tables[0])
    sides = [np.where(side, scores, np.nan) for side in (~is_after, is_after)]
    shared = (groups.count(sides[0]) > 0) & (groups.count(sides[1]) > 0)
    n0, n1 = (groups.count(side)[shared] for side in sides)
    m0, m1 = (groups.mean(side)[shared] for side in sides)
    if np.isin(scores[~np.isnan(scores)], (0, 1)).all():
        p = _fisher(np.rint(m0 * n0), n0, np.rint(m1 * n1), n1)
    else:
        v0, v1 = (ratio(groups.sum(groups.centred(s) ** 2), groups.count(s) - 1)[shared] for s in sides)
        p = _welch(m1 - m0, v0 / n0, n0, v1 / n1, n1)
    columns = {"sample_id": groups.names.filter(shared), "before": m0, "after": m1, "change": m1 - m0, "p": p}
    return pa.table(columns | {"beyond_noise": discoveries(p)}).sort_by([("change", "ascending")])


def _fisher(right0: Floats, n0: Ints, right1: Floats, n1: Ints) -> Floats:
    """Twice the smaller tail. Few tables are distinct, so each is worked out once."""
    tables, which = np.unique(np.column_stack([right1, right0 + right1, n0, n1]), axis=0, return_inverse=True)
    return np.array([_two_sided(*map(int, table)) for table in tables], np.float64)[which]


def _two_sided(right1: int, right: int, n0: int, n1: int) -> float:
    """From the hypergeometric distribution. scipy.stats has it too, but takes half a second to import."""
    k = np.arange(max(0, right - n0), min(right, n1) + 1)
    chances = softmax(-(gammaln(k + 1) + gammaln(n1 - k + 1) + gammaln(right - k + 1) + gammaln(n0 - right + k + 1)))
    return min(1.0, 2 * min(chances[k <= right1].sum(), chances[k >= right1].sum()))


def _welch(change: Floats, se0_squared: Floats, n0: Ints, se1_squared: Floats, n1: Ints) -> Floats:
    variance = se0_squared + se1_squared
    freedom = ratio(variance**2, ratio(se0_squared**2, n0 - 1) + ratio(se1_squared**2, n1 - 1), 1)
    p = 2 * stdtr(freedom, -ratio(np.abs(change), np.sqrt(variance), np.inf))
    # However far apart they are, two sets of rollouts separate completely by chance in 2 of C(n0 + n1, n0) deals.
    floor = 2 * np.exp(gammaln(n0 + 1) + gammaln(n1 + 1) - gammaln(n0 + n1 + 1))
    return np.where(np.isnan(p) | (np.abs(change) <= ROUND_OFF), 1, np.clip(p, np.minimum(floor, 1), 1))


def _gained_and_lost(table: pa.Table, sign: int) -> dict[str, Any]:
    """Where lower is better, a prompt is gained by falling."""
    up, down = pc.field("change") > ROUND_OFF, pc.field("change") < -ROUND_OFF
    sure = table.filter(pc.field("beyond_noise")).drop_columns("beyond_noise")
    risen, fallen = sure.filter(up).sort_by([("change", "descending")]), sure.filter(down)
    gained, lost = (risen, fallen) if sign > 0 else (fallen, risen)
    return {
        "shared": len(table),
        "rose": len(table.filter(up)),
        "fell": len(table.filter(down)),
        "gained_count": len(gained),
        "lost_count": len(lost),
        "gained": gained.slice(0, MOST_LISTED).to_pylist(),
        "lost": lost.slice(0, MOST_LISTED).to_pylist(),
    }
