"""Only torch and pytest at the top: the kernels' tests run on a bare GPU machine."""

import pytest
import torch

from posteval.core.covariance.sums import TILE

NEEDS_CUDA = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def small_tiles(monkeypatch):
    """Make small inputs take several tiles each way."""
    for kind in ("cpu", "cuda"):
        monkeypatch.setitem(TILE, kind, 1000)
