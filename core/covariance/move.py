"""Did the mean endpoint go where the covariance pointed? Compares two checkpoints' files of directions."""

from contextlib import ExitStack
from dataclasses import dataclass
from math import prod
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from posteval.core.arrays import Floats, Ints
from posteval.core.covariance.files import open_endpoints

BLOCK_VALUES = 1 << 22


@dataclass(frozen=True)
class Move:
    """A value for each prompt that both checkpoints scored."""

    sample_ids: pa.Array
    rms: Floats
    forward: Floats
    """The cosine of the earlier direction with the move. NaN without either."""
    backward: Floats
    """The same with time reversed: of the later direction with the move back."""
    pooled: float | None
    """The cosine of the earlier mean guidance with the move of the mean over all prompts."""

    @property
    def net(self) -> Floats:
        """A direction and the mean that the move starts from share their rollouts, so `forward` is biased:
        a group with a rare loser points away from it, and the next sample, having none, seems to follow. If
        nothing was learned, `backward` has the same expectation, and half their difference has none."""
        either = ~(np.isnan(self.forward) & np.isnan(self.backward))
        return np.where(either, (np.nan_to_num(self.forward) - np.nan_to_num(self.backward)) / 2, np.nan)


def realised_move(before: Path, after: Path, before_ids: pa.Array, after_ids: pa.Array) -> Move:
    """The ids name each file's groups, with null for one that has no scored rollout."""
    match = pc.index_in(before_ids, value_set=after_ids, skip_nulls=True).fill_null(-1).to_numpy()
    earlier = np.flatnonzero(match >= 0)
    rms, forward, backward = _per_prompt(before, after, earlier, match[earlier].astype(np.int64))
    with h5py.File(before) as old, h5py.File(after) as new:
        guidance, moved = old["pooled_guidance"][()], new["pooled_mean"][()] - old["pooled_mean"][()]
    pooled = _cosine(*(torch.from_numpy(vector).double().view(1, -1) for vector in (guidance, moved)))
    return Move(before_ids.take(earlier), rms, forward, backward, None if pooled.isnan() else float(pooled))


def _per_prompt(before: Path, after: Path, earlier: Ints, later: Ints) -> Floats:
    results = np.empty((3, len(earlier)))
    with ExitStack() as stack:
        sides = [
            (stack.enter_context(open_endpoints({str(path): path}, name)), groups)
            for path, groups in ((before, earlier), (after, later))
            for name in ("directions", "means")
        ]
        step = max(1, min(len(earlier), BLOCK_VALUES // prod(sides[0][0].shape)))
        buffer = sides[0][0].buffer(step)
        for start in range(0, len(earlier), step):
            part = slice(start, start + step)
            old_direction, old_mean, new_direction, new_mean = (
                file.read(groups[part], buffer).double() for file, groups in sides
            )
            moved = new_mean.sub_(old_mean)
            rms = moved.norm(dim=1) / moved.shape[1] ** 0.5
            results[:, part] = torch.stack([rms, _cosine(old_direction, moved), -_cosine(new_direction, moved)]).numpy()
    return results


def _cosine(a: Tensor, b: Tensor) -> Tensor:
    """Row by row; NaN where either is 0."""
    return (torch.linalg.vecdot(a, b) / (a.norm(dim=1) * b.norm(dim=1))).clamp(-1, 1)
