import json

import pytest

from helpers import write_config
from posteval.cli.demo import demo
from posteval.core.config import load_config
from posteval.core.errors import InputError
from posteval.core.retention import build_retention_slice
from posteval.demo import almanac
from posteval.demo.configuration import configuration
from posteval.demo.data import write_data
from posteval.demo.folder import claim, write_keeping
from posteval.demo.stacks import GATED, V5, V7A


def test_a_folder_with_other_files_is_refused_untouched(tmp_path):
    (tmp_path / "posteval.toml").write_text("mine")
    with pytest.raises(InputError, match="aren't the demo's"):
        demo(str(tmp_path))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"posteval.toml": "mine"}


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="can't write to"):
        demo(str(tmp_path / "notes"))
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_rerun_keeps_added_files_and_every_edited_configuration(tmp_path):
    folder = tmp_path / "new" / "demo"
    config = folder / "posteval.toml"
    claim(folder)
    (folder / "notes.txt").write_text("mine")
    for edit in ("first edit", "second edit", "the demo's"):
        config.write_text(edit)
        claim(folder)
        write_keeping(config, "the demo's")
    assert {path.name: path.read_text() for path in folder.glob("[!.]*")} == {
        "notes.txt": "mine",
        "posteval.toml": "the demo's",
        "posteval.1.toml": "first edit",
        "posteval.2.toml": "second edit",
    }


def test_the_configuration_holds_the_stack_and_the_same_what_ifs(tmp_path):
    repaired = V7A.changed({"format": 1.25}, {"iou": "format"}, "rloo")
    config = load_config(write_config(tmp_path, configuration("repaired", repaired, "../data")))
    assert config.all_stacks == {"current": repaired, "v7a": V7A, "v5": V5, "gated": GATED}


def test_the_slice_that_is_scored_is_the_one_left_out_of_training(tmp_path):
    write_data(tmp_path / "data")
    retention = load_config(write_config(tmp_path, configuration("v7a", V7A, "data"))).retention
    corpus = [json.loads(line) for line in (tmp_path / "data/almanac.jsonl").read_text().splitlines()]
    scored = [section["text"] for section in build_retention_slice(corpus, retention.frac, retention.seed)]
    assert len(scored) == 48
    assert not set(scored) & set(almanac.for_training())
    assert len(scored) + len(almanac.for_training()) == len(corpus)
