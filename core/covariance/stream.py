"""The covariance of endpoints that needn't fit in memory: whole groups at a time, with the next ones being
read meanwhile. One pass gives the total reward's covariance, each reward's, and the mean endpoint."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from math import ceil, prod
from pathlib import Path

import h5py
import torch
from torch import Tensor

from posteval.core.covariance.files import Endpoints
from posteval.core.covariance.modes import Modes
from posteval.core.covariance.scalar import CentredRewards, directions, group_figures
from posteval.core.covariance.sums import Layout, NonFiniteEndpointError, weighted_sums
from posteval.core.errors import InputError

MB = 1_000_000
# A row this long is worth a read of its own, straight to its place in its group. Shorter ones are read in runs.
WIDE_BYTES = 1 << 16
# The sets of weights, before one for each component.
TOTAL, MEAN, COMPONENTS = 0, 1, 2


@dataclass(frozen=True)
class Streamed:
    """What is small enough to keep: a value per group."""

    figures: dict[str, Tensor]
    """As `art_scalar_covariance` names them."""
    agreement: dict[str, Tensor]
    """By component: the cosine between its covariance and the total's. NaN where either has no direction."""
    phantom_G: Tensor
    """Equal rewards, which a float32 trainer takes for a signal."""
    mean_rms_G: Tensor


def stream_covariance(
    endpoints: Endpoints,
    layout: Layout,
    rewards_N: Tensor,
    components: Mapping[str, Tensor],
    modes: Modes,
    target: Path,
    *,
    device: torch.device,
    memory_mb: float,
) -> Streamed:
    """Write each group's direction and mean endpoint to an HDF5 file. Rewards are in the layout's order."""
    total = CentredRewards.of(rewards_N, layout, modes)
    exact = Modes(reduction=modes.reduction)
    parts = [CentredRewards.of(values, layout, exact) for values in components.values()]
    shares = 1 / layout.counts_G[layout.groups_N].double()
    weights_NM = torch.stack([total.weights_N, shares, *(part.weights_N for part in parts)], 1)
    totals_GM = torch.zeros(len(layout.counts_G), weights_NM.shape[1], dtype=torch.float64)
    totals_GM[:, TOTAL], totals_GM[:, MEAN] = total.totals_G, layout.counts_G > 0
    rms_GM, cosines_GK = torch.empty_like(totals_GM), torch.empty_like(totals_GM[:, COMPONENTS:])
    chunks = _divide(layout, endpoints, weights_NM.shape[1], memory_mb)

    with h5py.File(target, "w") as file:
        results = _Results(file, len(layout.counts_G), endpoints.shape)

        def compute(groups: slice, rows: slice, block: Tensor, stored: Tensor, places: Tensor) -> None:
            within = Layout(places, layout.counts_G[groups])
            try:
                sums, rms = weighted_sums(
                    block.to(device, non_blocking=True), within, weights_NM[rows], totals_GM[groups]
                )
            except NonFiniteEndpointError as error:
                raise InputError(
                    f"{endpoints.where(int(stored[error.row]))} holds NaN or infinity, so its group has no "
                    "covariance. Mend that rollout's endpoint; if float16 overflowed, save bfloat16 or float32."
                ) from None
            figures = group_figures(total.of_groups(groups), rms[:, TOTAL], modes)
            pointing = directions(sums[:, TOTAL], figures, modes)
            rms_GM[groups], cosines_GK[groups] = rms, _cosines(sums, rms)
            results.write(groups, pointing, sums[:, MEAN], figures["group_guidance_magnitudes"])

        for chunk in _read_ahead(endpoints, layout, chunks, pinned=device.type == "cuda"):
            compute(*chunk)
        results.finish(int((layout.counts_G > 0).sum()))

    figures = group_figures(total, rms_GM[:, TOTAL], modes)
    cosines_GK[~figures["group_active"]] = torch.nan
    replayed = CentredRewards.of(rewards_N, layout, replace(exact, zero_signal_mode="historical"))
    # With equal rewards, the replayed covariance is their round-off times the mean endpoint.
    phantom = (replayed.spreads_G == 0) & (replayed.totals_G != 0) & (rms_GM[:, MEAN] > 0)
    return Streamed(figures, dict(zip(components, cosines_GK.T, strict=True)), phantom, rms_GM[:, MEAN])


def _divide(layout: Layout, endpoints: Endpoints, sets: int, memory_mb: float) -> list[tuple[slice, slice]]:
    """Runs of groups that fit the budget, each with its part of the layout's rows."""
    # A group needs its rows in both buffers, its sums, its direction, and two vectors to work in.
    costs = prod(endpoints.shape) * (2 * endpoints.dtype.itemsize * layout.counts_G + 4 * (sets + 3))
    budget = int(memory_mb * MB)
    if costs.max() > budget:
        raise InputError(
            f"One group of these endpoints needs more memory than covariance.memory_mb = {memory_mb:g}. "
            f"Set it to {ceil(int(costs.max()) / MB)} or more."
        )
    spent, ends = costs.cumsum(0), layout.counts_G.cumsum(0)
    chunks, start = [], 0
    while start < len(costs):
        stop = int(torch.searchsorted(spent, spent[start] - costs[start] + budget, right=True))
        chunks.append((slice(start, stop), slice(int(layout.starts_G[start]), int(ends[stop - 1]))))
        start = stop
    return chunks


def _read_ahead(
    endpoints: Endpoints, layout: Layout, chunks: list[tuple[slice, slice]], *, pinned: bool
) -> Iterator[tuple[slice, slice, Tensor, Tensor, Tensor]]:
    """Each chunk with its endpoints, their row numbers, and each layout row's place there.

    A thread fills one buffer while the caller uses the other. The caller must be done with a buffer when it
    asks for the next chunk; on a GPU it is, having waited for the results.
    """
    most = max(rows.stop - rows.start for _, rows in chunks)
    buffers = [endpoints.buffer(most, pinned=pinned) for _ in chunks[:2]]
    is_wide = prod(endpoints.shape) * endpoints.dtype.itemsize >= WIDE_BYTES

    def read(number: int) -> tuple[slice, slice, Tensor, Tensor, Tensor]:
        groups, rows = chunks[number]
        stored = layout.rows_N[rows]
        stored, order = (stored, torch.arange(len(stored))) if is_wide else stored.sort()
        return groups, rows, endpoints.read(stored.numpy(), buffers[number % 2]), stored, order.argsort()

    with ThreadPoolExecutor(1, "endpoints") as reader:
        coming = reader.submit(read, 0)
        for number in range(1, len(chunks) + 1):
            ready = coming.result()
            if number < len(chunks):
                coming = reader.submit(read, number)
            yield ready


def _cosines(sums_GMD: Tensor, rms_GM: Tensor) -> Tensor:
    """Of each component's covariance with the total's. NaN where either is 0."""
    cosines = torch.empty_like(rms_GM[:, COMPONENTS:])
    if cosines.numel():
        unit = sums_GMD[:, TOTAL] / rms_GM[:, TOTAL, None].to(sums_GMD)
        products = torch.empty_like(unit)
        for column, component in zip(cosines.T, sums_GMD.unbind(1)[COMPONENTS:], strict=True):
            column.copy_(torch.mul(component, unit, out=products).mean(1))
    return (cosines / rms_GM[:, COMPONENTS:]).clamp(-1, 1)


class _Results:
    """The datasets of the HDF5 file."""

    def __init__(self, file: h5py.File, group_count: int, shape: tuple[int, ...]) -> None:
        self.file, self.shape = file, shape
        self.pooled = torch.zeros(2, prod(shape), dtype=torch.float64)
        for name in ("directions", "means"):
            file.create_dataset(name, (group_count, *shape), "float32")

    def write(self, groups: slice, directions_GD: Tensor, means_GD: Tensor, magnitudes_G: Tensor) -> None:
        directions_GD, means_GD = directions_GD.cpu(), means_GD.cpu()
        self.file["directions"][groups] = directions_GD.unflatten(1, self.shape).numpy()
        self.file["means"][groups] = means_GD.unflatten(1, self.shape).numpy()
        self.pooled[0] += directions_GD.T @ magnitudes_G
        self.pooled[1] += means_GD.sum(0)

    def finish(self, group_count: int) -> None:
        pooled = (self.pooled / max(1, group_count)).float().unflatten(1, self.shape).numpy()
        self.file["pooled_guidance"], self.file["pooled_mean"] = pooled
