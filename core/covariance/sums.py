"""Σ w·x over each group's rows, in one read of the endpoints. Every statistic here comes down to this.

The sums are made in float32: by a fused kernel for large inputs on a CPU (fused.py), and else by torch (tiles.py).
Float32 fails where a sum is tiny beside its terms, so those groups are noticed and done again, centred, in
float64. A non-finite input is noticed in the sums too, since even 0 × inf is NaN.
"""

from dataclasses import dataclass
from math import sqrt
from typing import Self

import torch
from torch import Tensor

from posteval.core.covariance import fused
from posteval.core.covariance.layout import Layout
from posteval.core.covariance.tiles import sum_tiles
from posteval.core.devices import CPU, allocate, rounds_float32_products

# Endpoints with no more values than this go straight to float64, where one row says little of the others' size.
NARROW = 64
# A float32 sum that is at least this share of its terms' size is right to about 1e-5.
TRUSTED_SHARE = 2.0**-8
# Below this, squares underflow in float32.
SMALLEST_RMS = 1e-15


class NonFiniteEndpointError(ValueError):
    def __init__(self, row: int) -> None:
        super().__init__(row)
        self.row = row

    def __str__(self) -> str:
        return f"endpoints must be finite, and row {self.row} holds NaN or infinity"


@dataclass(frozen=True)
class Sums:
    """Room for the results. Vectors are in float32 on the endpoints' device, and the rest in float64 on the CPU."""

    vectors_GMD: Tensor
    unit_GD: Tensor
    """The first sum, divided by its RMS or by `least_G`, whichever is larger. 0 where both are."""
    rms_GM: Tensor
    cosines_GM: Tensor
    """Of each later sum with the first. NaN where either is 0, and in the first column."""

    @classmethod
    def empty(cls, groups: int, sets: int, width: int, device: torch.device) -> Self:
        rms, cosines = torch.empty(2, groups, sets, dtype=torch.float64, device=CPU)
        vectors, unit = allocate((groups, sets, width), device=device), allocate((groups, width), device=device)
        return cls(vectors, unit, rms, cosines)

    def of_groups(self, groups: slice) -> Self:
        return type(self)(self.vectors_GMD[groups], self.unit_GD[groups], self.rms_GM[groups], self.cosines_GM[groups])


def weighted_sums(
    endpoints: Tensor, layout: Layout, weights_NM: Tensor, totals_GM: Tensor, least_G: Tensor, out: Sums, threads: int
) -> None:
    """`totals_GM` is what each group's float64 weights add up to, free of round-off: 0 for centred rewards.

    `threads` is for the fused kernel, and 0 leaves all of the work to torch: see `fused.threads_for`.
    """
    mass_GM = layout.sum(weights_NM.abs())
    layout, weights_NM = _heaviest_first(layout, weights_NM)
    sums_GMD, rms_GM, filled_G = out.vectors_GMD, out.rms_GM, layout.counts_G > 0
    size_G, unfinished_G = None, torch.ones_like(filled_G)
    is_wide = sums_GMD.shape[2] > NARROW
    if is_wide and threads:
        rms_GM[:], out.cosines_GM[:], size_G, has_unit = fused.sum_groups(
            endpoints, layout, weights_NM, least_G, sums_GMD, out.unit_GD, threads
        )
        unfinished_G.fill_(not has_unit)
    else:
        sums_GMD[(~filled_G).nonzero()[:, 0]] = 0
        rms_GM.zero_()
        # Torch's precision switch belongs to the whole process, so it is left as it is. Float64 ignores it.
        if is_wide and not rounds_float32_products(endpoints.device):
            rms_GM[:], size_G = sum_tiles(endpoints, layout, weights_NM, None, filled_G, sums_GMD)
    doubtful_G = filled_G if size_G is None else _doubtful(rms_GM, size_G, mass_GM)
    if doubtful_G.any():
        rms_GM[doubtful_G] = sum_tiles(endpoints, layout, weights_NM, totals_GM, doubtful_G, sums_GMD)[0][doubtful_G]
        _require_finite(endpoints, layout, rms_GM, sums_GMD)
    if len(left := (unfinished_G | doubtful_G).nonzero()):
        groups = slice(int(left[0]), int(left[-1]) + 1)
        _compare_and_divide(out.of_groups(groups), least_G[groups])


def _heaviest_first(layout: Layout, weights_NM: Tensor) -> tuple[Layout, Tensor]:
    """Each group's first row stands for the size of its terms, and is what the others are centred on. A row with
    little weight could be far from the rest without showing in the sum, so the heaviest takes that place."""
    mass_N, filled_G = weights_NM[:, 0].abs(), layout.counts_G > 0
    order_N = torch.arange(len(mass_N), device=CPU)
    is_heaviest_N = mass_N == layout.reduce(mass_N, "amax")[layout.groups_N]
    heaviest = layout.reduce(order_N.where(is_heaviest_N, len(order_N)), "amin")[filled_G]
    first = layout.starts_G[filled_G]
    order_N[first], order_N[heaviest] = heaviest, first
    return Layout(layout.rows_N[order_N], layout.counts_G), weights_NM[order_N]


def _compare_and_divide(sums: Sums, least_G: Tensor) -> None:
    """The cosines and the unit vectors, from the sums and their RMS."""
    first_GD, *others = sums.vectors_GMD.unbind(1)
    rms_G = sums.rms_GM[:, 0].float()
    sums.cosines_GM.fill_(torch.nan)
    if others:
        torch.div(first_GD, rms_G[:, None].to(first_GD.device), out=sums.unit_GD)
        products = torch.empty_like(sums.unit_GD)
        for column, other_GD in zip(sums.cosines_GM.T[1:], others, strict=True):
            column.copy_(torch.mul(other_GD, sums.unit_GD, out=products).mean(1))
        sums.cosines_GM.div_(sums.rms_GM).clamp_(-1, 1)
    divisors = rms_G.maximum(least_G)
    torch.div(first_GD, divisors.where(divisors > 0, torch.inf)[:, None].to(first_GD.device), out=sums.unit_GD)


def _doubtful(rms_GM: Tensor, size_G: Tensor, mass_GM: Tensor) -> Tensor:
    """The groups that float32 may have got wrong. Sums cancel where rows share an offset, so the first row's
    RMS stands for the size of all; a first row of zeros stands for nothing."""
    floor_GM = (TRUSTED_SHARE * mass_GM * size_G[:, None]).clamp_min(SMALLEST_RMS)
    cancelled_GM = (mass_GM > 0) & ((rms_GM < floor_GM) | (size_G == 0)[:, None])
    return (cancelled_GM | ~rms_GM.isfinite()).any(1)


def _require_finite(endpoints: Tensor, layout: Layout, rms_GM: Tensor, sums_GMD: Tensor) -> None:
    # No value exceeds its vector's RMS times √D, so only these groups can have overflowed.
    safe_G = (rms_GM * sqrt(sums_GMD.shape[2]) < torch.finfo(torch.float32).max).all(1)
    for group in (~safe_G).nonzero()[:, 0].tolist():
        for row in layout.rows_N[layout.groups_N == group].tolist():
            if not endpoints[row].isfinite().all():
                raise NonFiniteEndpointError(row)
        if not sums_GMD[group].isfinite().all():
            raise ValueError("a group's covariance overflows float32; scale the endpoints or the rewards down")
