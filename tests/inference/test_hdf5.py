"""The file itself: its form, its size, and what an interruption leaves."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from helpers import write_config
from posteval.core.config import load_config
from posteval.core.engine.planning import make_plan
from posteval.core.errors import InputError, StoreError
from posteval.core.models.session import OnnxSession
from posteval.core.store import Store

X = np.random.default_rng(0).normal(size=(2000, 4)).astype("f4")
SETTINGS = 'inputs = "x.npy"\nprobes = ["hidden"]\nbatch_size = 50\n'
CONFIG = f'[checkpoints]\nglob = "run/*"\n[inference]\nmodel = "model.onnx"\n{SETTINGS}'
KILLED = """
import os, signal, sys
from posteval.core.config import load_config
from posteval.core.inference import hdf5
from posteval.core.engine.planning import make_plan

save = hdf5.Writer._save
def save_then_die(writer, rows):
    save(writer, rows)
    os.kill(os.getpid(), signal.SIGKILL)
hdf5.SAVE_EVERY_SECONDS, hdf5.Writer._save = 0, save_then_die
plan = make_plan(load_config(sys.argv[1]))
plan.store.make(plan.baseline.jobs["activations"])
"""


@pytest.fixture
def expected(tmp_path, step, save_mlp):
    np.save(tmp_path / "x.npy", X)
    return save_mlp(step / "model.onnx")(X).hidden


@pytest.mark.parametrize(("dtype", "compression"), [("float32", None), ("float16", "gzip"), ("float32", "lzf")])
def test_plain_h5py_reads_it_in_chunks_of_whole_rows(expected, infer, dtype, compression):
    got = infer(SETTINGS + f'dtype = "{dtype}"\n' + (f'compression = "{compression}"' if compression else ""))
    assert set(got.artifact.manifest.files) == {"activations.h5", "index.parquet"}
    with h5py.File(got.artifact.path("activations.h5")) as file:
        probe = file["probes/hidden"]
        assert (probe.dtype, probe.compression, probe.chunks[1:]) == (dtype, compression, (300,))
        assert probe.chunks[0] < len(probe)
        np.testing.assert_allclose(probe, expected, atol=1e-5, rtol=1e-3 if dtype == "float16" else 1e-5)


def test_float16_overflow_names_the_tensor(tmp_path, expected, infer):
    np.save(tmp_path / "x.npy", np.r_[X, X[:1] * 1e5])
    with pytest.raises(InputError, match=r"'hidden' is \S+ in row 2000 .* overflows float16"):
        infer(SETTINGS + 'dtype = "float16"')


def test_what_will_not_fit_is_refused_with_its_size(expected, infer, monkeypatch):
    size = f"{2000 * (300 + 5) * 4 / 1e9:.3g} GB"
    with pytest.raises(InputError, match=f"would take {size}, and inference.max_gb is 0.001.* probes/hidden"):
        infer(SETTINGS + "max_gb = 0.001")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1e6))
    with pytest.raises(StoreError, match=f"would take {size}, and .* has 0.001 GB free"):
        infer(SETTINGS)


def count_rows(monkeypatch, stop_after=None):
    run, seen = OnnxSession.run, []

    def counted(session, feed):
        if stop_after and sum(seen) > stop_after:
            raise KeyboardInterrupt
        seen.append(len(next(iter(feed.values()))))
        return run(session, feed)

    monkeypatch.setattr(OnnxSession, "run", counted)
    return seen


@pytest.mark.parametrize("extra", ["", 'compression = "lzf"'])
def test_an_interrupted_job_resumes_from_its_finished_rows(tmp_path, expected, infer, monkeypatch, extra):
    for _ in range(2):
        count_rows(monkeypatch, stop_after=600)
        with pytest.raises(KeyboardInterrupt):
            infer(SETTINGS + extra)
        monkeypatch.undo()
        assert [path.suffix for path in (tmp_path / "posteval-out/tmp").rglob("*.*")] == [".partial"]
    seen = count_rows(monkeypatch)
    got = infer(SETTINGS.replace("50", "64") + extra)
    np.testing.assert_allclose(got.tensors["probes/hidden"], expected, atol=1e-5)
    assert got.artifact.facts["resumed_rows"] >= 1000
    assert sum(seen) < 1020
    assert not list((tmp_path / "posteval-out/tmp").iterdir())


def test_resuming_texts_keeps_each_token_in_its_place(tmp_path, step, save_language_model, ids_of, infer, monkeypatch):
    model, texts = save_language_model(step), ["abc"[: 2 + n % 2] * (1 + n % 5) for n in range(60)]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    settings = 'inputs = "texts.txt"\nprobes = ["state"]\npooling = "tokens"'
    monkeypatch.setattr("posteval.core.inference.activations.BLOCK_TEXTS", 7)
    count_rows(monkeypatch, stop_after=45)
    with pytest.raises(KeyboardInterrupt):
        infer(settings)
    monkeypatch.undo()
    got = infer(settings)
    assert 0 < got.artifact.facts["resumed_rows"] < 60
    expected = np.concatenate([model.state(ids_of(text)) for text in texts])
    np.testing.assert_allclose(got.tensors["probes/state"], expected, atol=1e-5)


def test_kill_9_leaves_nothing_that_looks_complete_and_only_sound_rows_are_resumed(tmp_path, expected, infer):
    killed = subprocess.run([sys.executable, "-c", KILLED, write_config(tmp_path, CONFIG)], check=False, timeout=300)
    assert killed.returncode == -9
    assert not list(tmp_path.rglob("*.h5"))
    damaged = shutil.copytree(tmp_path / "posteval-out", tmp_path / "damaged")
    next(damaged.rglob("parts-*/*.partial")).write_bytes(b"\0" * 100)

    def resumed_rows():
        got = infer(SETTINGS)
        np.testing.assert_allclose(got.tensors["probes/hidden"], expected, atol=1e-5)
        return got.artifact.facts["resumed_rows"]

    assert resumed_rows() == 50
    shutil.rmtree(tmp_path / "posteval-out")
    damaged.rename(tmp_path / "posteval-out")
    assert resumed_rows() == 0


def test_two_writers_of_one_artifact_leave_one_whole_file(tmp_path, expected, monkeypatch):
    monkeypatch.setattr("posteval.core.inference.hdf5.SAVE_EVERY_SECONDS", 0)
    plan = make_plan(load_config(write_config(tmp_path, CONFIG)))
    with ThreadPoolExecutor(3) as pool:
        made = list(pool.map(lambda _: Store(plan.store.url).make(plan.baseline.jobs["activations"]), range(3)))
    assert len({artifact.path("activations.h5") for artifact in made}) == 1
    with h5py.File(made[0].path("activations.h5")) as file:
        np.testing.assert_allclose(file["probes/hidden"], expected, atol=1e-5)
