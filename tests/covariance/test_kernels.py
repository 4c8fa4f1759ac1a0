import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from helpers import public_data
from posteval.core import covariance
from posteval.core.covariance import art_pairwise_covariance, art_scalar_covariance, tiles
from posteval.core.devices import choose_device, rounds_float32_products
from posteval.core.errors import InputError

SCALES = ["reward_mad", "raw_covariance", "reward_std_normalized_covariance", "unit_normalized_covariance"]
# One value takes the float64 path at once; 200 take float32 first.
WIDTHS = [1, 200]


def by_definition(x, r, groups, count, reduction, direction_mode, scale_mode, guidance_gain, zero_signal_atol, **_):
    """One group at a time, in float64."""
    results = []
    for group in range(count):
        xs, rs = x.cpu().double()[groups == group], r.double()[groups == group]
        n = len(rs)
        m = rs.mean() if n else torch.tensor(0.0)
        a, s = ((rs - m).abs().mean(), rs.std(correction=0)) if n else (0.0, 0.0)
        c = torch.zeros(x.shape[1:], dtype=torch.float64)
        if n > 1 and rs.max() > rs.min():
            c = sum((ri - m) * (xi - xs.mean(0)) for ri, xi in zip(rs, xs, strict=True))
            c = c / (n - 1 if reduction == "unbiased" else n)
        rho = c.square().mean().sqrt()
        magnitude = guidance_gain * dict(zip(SCALES, [a, rho, rho / (s + 1e-5), 1], strict=True))[scale_mode]
        active = bool(n > 1 and rs.max() - rs.min() > zero_signal_atol and rho > zero_signal_atol and magnitude > 0)
        direction = c * 0
        if active:
            direction = (c / a) / max(rho / a, 1e-5) if direction_mode == "historical" else c / rho
        results.append(
            {
                "group_counts": n,
                "group_reward_means": m,
                "group_reward_stds": s,
                "group_reward_abs_means": a,
                "group_covariance": c,
                "group_covariance_rms": rho,
                "group_guidance_magnitudes": magnitude * active,
                "group_active": active,
                "group_directions": direction,
            }
        )
    return {key: torch.stack([torch.as_tensor(one[key]).double() for one in results]) for key in results[0]}


def one_group(x, r, device, width=1, **modes):
    endpoints = torch.tensor(x, dtype=torch.float32, device=device)[:, None].repeat(1, width)
    return art_scalar_covariance(endpoints, torch.tensor(r), torch.zeros(len(r), dtype=torch.long), 1, **modes)


@pytest.mark.parametrize("copies", [1, 100])
def test_the_reference_implementations_cases(device, copies):
    lines = public_data("covariance-cases.jsonl").read_text().splitlines()
    assert len(lines) == 54
    for number, case in enumerate(map(json.loads, lines)):
        given = {k: torch.tensor(v, device=device) if isinstance(v, list) else v for k, v in case["arguments"].items()}
        # Copies side by side change no statistic, and take the same cases through the float32 path.
        given["endpoints"] = given["endpoints"].tile(copies)
        results = getattr(covariance, case["function"])(**given)
        assert results.keys() == case["expected"].keys()
        for key, values in case["expected"].items():
            expected = torch.tensor(values, device=device)
            if key in ("group_covariance", "group_directions"):
                expected = expected.tile(copies)
            torch.testing.assert_close(results[key], expected, rtol=1e-4, atol=1e-5, msg=f"case {number}: {key}")


@pytest.mark.parametrize("seed", range(120))
def test_random_problems_agree_with_a_float64_loop(device, small_tiles, seed):
    pick = random.Random(seed).choice
    own = {"generator": torch.Generator().manual_seed(seed)}
    count, rows, shape = pick([1, 3, 9]), pick([1, 7, 36]), pick([(1,), (5,), (131,), (3, 10, 11)])
    groups = pick(
        [torch.randint(count, (rows,), **own), torch.arange(rows) * count // rows, torch.arange(rows) % count]
    )
    offsets = torch.tensor([pick([0, 0, 30, 10_000]) for _ in range(count)])[groups].view(-1, *[1] * len(shape))
    x = (torch.randn(rows, *shape, **own) + offsets).to(
        device, pick([torch.float32, torch.float16, torch.bfloat16, torch.float64])
    )
    if len(shape) == 3 and pick([True, False]):
        x = x.contiguous(memory_format=torch.channels_last)
    r = pick([torch.randn(rows, **own), torch.randint(2, (rows,), **own) / 10, 1000 + torch.rand(rows, **own)])
    atol = pick([0.0, 0.0, 0.123])
    modes = {
        "reduction": pick(["unbiased", "population"]),
        "direction_mode": pick(["historical", "normalized_aggregate"]),
        "scale_mode": pick(SCALES),
        "guidance_gain": pick([0.0, 1.0, 1.0, 2.5]),
        "zero_signal_mode": "threshold" if atol else "exact",
        "zero_signal_atol": atol,
    }
    before = x.clone()
    results = art_scalar_covariance(x, r, groups, count, **modes)
    assert torch.equal(x, before)
    for key, expected in by_definition(x, r, groups, count, **modes).items():
        assert results[key].dtype == (torch.bool if key == "group_active" else torch.float32)
        assert results[key].device == x.device
        for got, wanted in zip(results[key].cpu().double(), expected, strict=True):
            torch.testing.assert_close(got, wanted, rtol=0, atol=2e-5 * float(wanted.abs().max()) + 1e-12)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    "modes", [{"zero_signal_mode": "exact"}, {"zero_signal_mode": "threshold", "zero_signal_atol": 1e-9}]
)
def test_cancellation(device, width, modes):
    same = one_group([1, 1, 1], [20.1, 20.2, 20.4], device, width, **modes)
    assert not same["group_active"] and not same["group_covariance"].any()
    far = one_group([10000, 10001, 10002], [1000.1, 1000.2, 1000.4], device, width, **modes)
    assert far["group_covariance"].flatten().tolist() == pytest.approx([0.15] * width, rel=1e-3)
    close = one_group([0, 1], [1000, 1000.1], device, width, **modes)
    assert float(close["group_reward_stds"]) == pytest.approx(0.05, rel=1e-3)


def test_cancellation_is_noticed_behind_a_small_first_row_with_the_mean_reward(device):
    x, groups = torch.randn(4, 200, generator=torch.Generator().manual_seed(0)), torch.zeros(4, dtype=torch.long)
    x[1:] += 1e6
    rewards = torch.tensor([1.0, 0, 0, 3])
    found = art_scalar_covariance(x.to(device), rewards, groups, 1, zero_signal_mode="exact")
    expected = (rewards.double() - 1) @ x.double() / 3
    torch.testing.assert_close(found["group_covariance"][0].cpu().double(), expected, rtol=1e-5, atol=1e-6)

    x[0], x[2:] = 1e-6, x[1]
    same = art_scalar_covariance(x.to(device), torch.tensor([4.0, 0, 1, 11]), groups, 1, zero_signal_mode="exact")
    assert not same["group_active"]


def test_the_same_holds_from_several_threads_at_once(device):
    checks = [(test_the_reference_implementations_cases, device, 100)] * 2
    checks += [(test_cancellation, device, 200, {"zero_signal_mode": "exact"})] * 2
    checks += [(test_random_problems_agree_with_a_float64_loop, device, None, seed) for seed in range(24)]
    public_data("covariance-cases.jsonl")  # skips here, and not in a thread
    with ThreadPoolExecutor(6) as pool:
        for check in [pool.submit(*check) for check in checks]:
            check.result(timeout=300)


@pytest.mark.parametrize("width", WIDTHS)
def test_historical_replays_the_round_off(device, width):
    assert one_group([1, 1, 1], [20.1, 20.2, 20.4], device, width)["group_active"]
    far = one_group([10000, 10001, 10002], [1000.1, 1000.2, 1000.4], device, width)
    assert float(far["group_covariance"][0, 0]) == pytest.approx(-0.77, abs=0.01)
    assert one_group([0, 1], [1000, 1000.1], device, width)["group_reward_stds"] == 0
    assert one_group(range(8), [0.1] * 8, device, width)["group_active"]
    assert not one_group(range(8), [0.1] * 8, device, width, zero_signal_mode="exact")["group_active"]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("x", [[0, 0.7, 0.3, 0, 0.7, 0.3], [0.7, 0.1, 0.3, 0.3, 0.7, 0.1]])
def test_endpoints_unrelated_to_the_reward_are_inactive(device, width, x):
    results = one_group(x, [1, 1, 1, 0.3, 0.3, 0.3], device, width, zero_signal_mode="exact")
    assert not results["group_active"] and not results["group_covariance"].any()


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_the_rms_survives_values_whose_squares_leave_float32(device, size):
    results = one_group([size, 3 * size], [0.0, 1.0], device, 200, direction_mode="normalized_aggregate")
    assert float(results["group_covariance_rms"]) == pytest.approx(size, rel=1e-6, abs=0)
    torch.testing.assert_close(results["group_directions"].cpu(), torch.ones(1, 200))


def test_wide_endpoints_keep_their_rms_accurate(device):
    x = torch.rand(4, 806_400, generator=torch.Generator().manual_seed(0)).bfloat16()
    results = art_scalar_covariance(x.to(device), torch.tensor([1.0, 0, 0, 1]), torch.tensor([0, 0, 1, 1]), 2)
    expected = (x[[0, 3]].double() - x[[1, 2]].double()) / 2
    torch.testing.assert_close(results["group_covariance"].cpu().double(), expected)
    torch.testing.assert_close(
        results["group_covariance_rms"].cpu().double(), expected.square().mean(1).sqrt(), rtol=1e-5, atol=0
    )


@pytest.mark.parametrize("width", [1, 200, 70_000])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("row", range(6))
def test_a_non_finite_endpoint_is_named_even_where_its_weight_is_zero(device, width, bad, row):
    x = torch.randn(6, width, device=device)
    x[row, -1] = bad
    with pytest.raises(ValueError, match=f"row {row} holds NaN or infinity"):
        art_scalar_covariance(x, torch.tensor([0.0, 1, 2, 5, 5, 7]), torch.tensor([0, 0, 0, 1, 1, 2]), 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"endpoints": torch.ones(2)}, "shaped"),
        ({"endpoints": torch.ones(0, 3)}, "not empty"),
        ({"endpoints": torch.ones(2, 0)}, "not empty"),
        ({"endpoints": torch.tensor([[3e38], [-3e38]]), "rewards": torch.tensor([0.0, 100])}, "overflows"),
        ({"rewards": torch.ones(3)}, "rewards must have one value"),
        ({"rewards": torch.tensor([0, torch.nan])}, "row 1"),
        ({"rewards": torch.tensor([1e30, 0])}, "overflow"),
        ({"row_group_indices": torch.tensor([0])}, "row_group_indices must have one value"),
        ({"row_group_indices": torch.zeros(2)}, "integers"),
        ({"row_group_indices": torch.tensor([False, False])}, "integers"),
        ({"row_group_indices": torch.tensor([0, 1])}, "row 1 is 1"),
        ({"row_group_indices": torch.tensor([-1, 0])}, "row 0 is -1"),
        *[({"group_count": count}, "positive int") for count in (0, 1.0, True)],
        *[({"eps": eps}, "eps") for eps in (0, -1, torch.nan)],
        *[({"guidance_gain": gain}, "guidance_gain") for gain in (-1, torch.inf)],
        *[({"zero_signal_atol": atol}, "zero_signal_atol") for atol in (-1, 0.1)],
        ({"zero_signal_mode": "threshold"}, "zero_signal_atol"),
        *[({mode: "other"}, mode) for mode in ("reduction", "direction_mode", "scale_mode", "zero_signal_mode")],
    ],
)
def test_refusals(change, message):
    good = {
        "endpoints": torch.eye(2),
        "rewards": torch.arange(2.0),
        "row_group_indices": torch.tensor([0, 0]),
        "group_count": 1,
    }
    with pytest.raises(ValueError, match=message):
        art_scalar_covariance(**good | change)


@pytest.mark.parametrize(("rows", "size"), [(6, 3), (6, 4), (16, 16), (4, 2.0)])
def test_pairwise_needs_complete_groups(rows, size):
    with pytest.raises(ValueError, match="group"):
        art_pairwise_covariance(torch.ones(rows, 2), torch.ones(rows), size)


@pytest.mark.parametrize("width", [3, 1000])
def test_pairwise_results_do_not_depend_on_the_division(device, width):
    torch.manual_seed(0)
    x, scores = torch.randn(40, width, device=device), torch.randint(3, (40,)).float()
    scores[:8] = 1  # the first worker sees only ties
    state = torch.get_rng_state()
    whole = art_pairwise_covariance(x, scores, seed=5, round_index=2)
    assert torch.equal(torch.get_rng_state(), state)
    parts = []
    for start, stop in (0, 8), (8, 32), (32, 40):
        settings = {"seed": 5, "round_index": 2, "group_offset": start // 8, "any_preference_active": True}
        part = art_pairwise_covariance(x[start:stop], scores[start:stop], **settings)
        parts.append(part | {"pair_rows": part["pair_rows"] + start})
    assert whole["row_restore_anchor"][:8].all()
    for key, expected in whole.items():
        torch.testing.assert_close(torch.cat([part[key] for part in parts]), expected, rtol=1e-6, atol=1e-6)


def test_a_trainers_tf32_and_autocast_change_nothing(device):
    torch.manual_seed(0)
    x, r = torch.randn(64, 4096, device=device, requires_grad=True), torch.randn(64)
    groups = torch.arange(64) // 32
    expected = art_scalar_covariance(x, r, groups, 2)["group_covariance"]
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(art_scalar_covariance(x, r, groups, 2)["group_covariance"], expected)
    assert not rounds_float32_products(device)
    torch.set_float32_matmul_precision("medium")
    try:
        assert rounds_float32_products(device) and rounds_float32_products(torch.device("cuda"))
        torch.testing.assert_close(art_scalar_covariance(x, r, groups, 2)["group_covariance"], expected)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_no_temporary_is_the_size_of_the_input(device, monkeypatch, offset, layout):
    from torch.utils._python_dispatch import TorchDispatchMode

    monkeypatch.setitem(tiles.TILE, device.type, 1 << 14)
    x = (torch.randn(256, 4, 32, 32) + offset).to(device, torch.float16, memory_format=layout)
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() != x.data_ptr():
                sizes.append(result.untyped_storage().nbytes())
            return result

    with Watch():
        art_scalar_covariance(x, torch.randn(256), torch.randperm(256) // 16, 16)
    assert 0 < max(sizes) <= x.nbytes / 8


def test_a_trainers_default_device_changes_nothing(device):
    x, scores = torch.randn(16, 100, device=device), torch.randn(16, device=device)
    expected = art_pairwise_covariance(x, scores)
    with torch.device("meta"):
        results = art_pairwise_covariance(x, scores)
    torch.testing.assert_close(results, expected)


def test_choosing_a_device():
    assert choose_device("auto").type == ("cuda" if torch.cuda.is_available() else "cpu")
    with pytest.raises(InputError, match='device = "cuda:99", but torch'):
        choose_device("cuda:99")


def test_the_kernels_and_the_stream_import_nothing_that_a_bare_machine_lacks():
    script = """
import sys
sys.modules.update(dict.fromkeys(["prefect", "pydantic", "pydantic_core", "polars", "scipy", "fsspec", "safetensors"]))
sys.modules.update(numba=None, llvmlite=None)
import posteval.core.covariance
assert "torch" not in sys.modules
from posteval.core.covariance import art_pairwise_covariance, art_scalar_covariance
assert not {"h5py", "pyarrow"} & sys.modules.keys()
from posteval.core.covariance import files, fused, matching, move, stream
import torch
fused.FROM_VALUES = 0  # so that it looks for Numba
x = torch.arange(2.0)[:, None].repeat(1, 100)
assert art_scalar_covariance(x, torch.arange(2.0), torch.tensor([0, 0]), 1)["group_covariance"].eq(0.5).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
