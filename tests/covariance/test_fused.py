"""What is particular to the fused kernel. The tests that take `device` run on it too."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import posteval
from posteval.core.covariance import art_scalar_covariance, sums

pytest.importorskip("numba")

COMPILED_AND_LOADED = """
import sys, torch
from posteval.core.covariance import art_scalar_covariance, fused
def check():
    x = torch.arange(2.0)[:, None].repeat(1, 100).half()
    assert art_scalar_covariance(x, torch.arange(2.0), torch.tensor([0, 0]), 1)["group_covariance"].eq(0.5).all()
check()
assert "numba" not in sys.modules
fused.FROM_VALUES = 0
check()
from posteval.core.covariance.kernels import sum_groups
print(len(sum_groups.stats.cache_misses), len(sum_groups.stats.cache_hits))
"""
SMALLEST_KERNEL = """
import numpy as np
from posteval.core.covariance.kernels import add_weighted
total = np.zeros(1)
add_weighted(total, np.ones((2, 1, 1), "f4"), 0, np.array([2.0, 3]))
print(total[0], add_weighted.stats.cache_path)
"""
WIDENS_FLOAT16 = "from posteval.core.covariance import kernels; print(kernels.widens_float16())"


def printed_by(script, folder, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")} | variables
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True, timeout=300).split()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_finite_half_value_is_widened_exactly(fused_kernel, monkeypatch, dtype):
    monkeypatch.setattr(sums, "sum_tiles", None)
    values = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    values = values[values.float().abs() < 1e15]  # larger ones go on to float64, since their squares overflow
    x = torch.stack([values, torch.zeros_like(values)])
    results = art_scalar_covariance(x, torch.tensor([2.0, 0]), torch.tensor([0, 0]), 1)
    assert torch.equal(results["group_covariance"][0], values.float())


@pytest.mark.parametrize("count", [1, 2, 7])
def test_ordinary_groups_need_no_second_pass(fused_kernel, monkeypatch, count):
    monkeypatch.setattr(sums, "sum_tiles", None)
    torch.manual_seed(0)
    x, r, groups = torch.randn(45, 50_003).half(), torch.randn(45), torch.randperm(45) % count
    results = art_scalar_covariance(x, r, groups, count, zero_signal_mode="exact")
    for group in range(count):
        xs, rs = x[groups == group].double(), r[groups == group].double()
        expected = (rs - rs.mean()) @ xs / (len(rs) - 1)
        torch.testing.assert_close(results["group_covariance"][group], expected.float())
        torch.testing.assert_close(
            results["group_directions"][group], (expected / expected.square().mean().sqrt()).float()
        )
    x.untyped_storage().resize_(0)  # how FSDP frees a tensor; it raises if the kernel called `.numpy()`


def test_callers_in_several_threads_get_their_own_results(fused_kernel):
    def call(seed):
        generator = torch.Generator().manual_seed(seed)
        x = (torch.randn(64, 20_000, generator=generator) + 1000 * (seed % 2)).to(
            [torch.half, torch.float][seed % 3 > 0]
        )
        return art_scalar_covariance(x, torch.rand(64, generator=generator), torch.arange(64) % 8, 8)

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(call, range(12), timeout=300))
    torch.testing.assert_close(together, list(map(call, range(12))), rtol=0, atol=0)


@pytest.mark.slow
def test_a_read_only_install_compiles_once_and_small_inputs_never(tmp_path):
    package = Path(posteval.__file__).parent
    shutil.copytree(package, tmp_path / "posteval", ignore=shutil.ignore_patterns("__pycache__"))
    # A file in the folder's place stops even root from writing there.
    blocked = tmp_path / "posteval/core/covariance/__pycache__"
    blocked.touch()
    writable = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert printed_by(COMPILED_AND_LOADED, tmp_path, **writable) == ["1", "0"]
    assert printed_by(COMPILED_AND_LOADED, tmp_path, **writable) == ["0", "1"]
    assert printed_by(SMALLEST_KERNEL, tmp_path, HOME=str(blocked), XDG_CACHE_HOME=str(blocked)) == ["5.0", "None"]


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="other processors always widen float16")
def test_a_processor_that_cannot_widen_float16_is_recognised():
    assert printed_by(WIDENS_FLOAT16, Path(posteval.__file__).parents[1], NUMBA_CPU_NAME="generic") == ["False"]


def test_such_a_processor_leaves_float16_to_torch(fused_kernel, monkeypatch):
    monkeypatch.setattr("posteval.core.covariance.kernels.widens_float16", lambda: False)
    monkeypatch.setattr("posteval.core.covariance.kernels.sum_groups", None)
    x = torch.arange(2.0)[:, None].repeat(1, 100).half()
    assert art_scalar_covariance(x, torch.arange(2.0), torch.tensor([0, 0]), 1)["group_covariance"].eq(0.5).all()
