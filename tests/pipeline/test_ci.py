"""In CI, a test that is skipped fails the run, unless it needs a GPU."""

import shutil
import subprocess
import sys
from pathlib import Path

SKIPPING = """
import pytest

def test_lacks_a_program():
    pytest.skip("no chromium")

@pytest.mark.cuda
@pytest.mark.skipif(True, reason="no GPU")
def test_lacks_a_gpu(): ...
"""


def test_only_a_test_that_needs_a_gpu_may_be_skipped(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "conftest.py", tmp_path)
    (tmp_path / "test_some.py").write_text(SKIPPING)
    (tmp_path / "test_whole.py").write_text("import pytest\npytest.importorskip('no_such_package')")

    def last_line(*flags):
        command = [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload", "-W", "ignore", *flags]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        return done.stdout.splitlines()[-1]

    assert last_line().startswith("3 skipped")
    assert last_line("--no-skips", "--continue-on-collection-errors").startswith("1 failed, 1 skipped, 1 error")
