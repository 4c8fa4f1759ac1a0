"""Which sections are held out: the rule, the streaming scan, the frozen state and the command."""

import gzip
import hashlib
import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import build, public_data, write_config, write_jsonl
from posteval.cli.slice import slice_command
from posteval.core import records
from posteval.core.config import load_config
from posteval.core.engine.planning import make_plan
from posteval.core.errors import InputError
from posteval.core.records import Batch
from posteval.core.retention import build_retention_slice, content_id, retention_delta, section_rank
from posteval.core.retention.corpus import Sections, read_sections
from posteval.core.retention.jobs import slice_job
from posteval.core.retention.scan import first_slice, frozen_slice
from posteval.core.retention.settings import CorpusFields
from posteval.core.store import Store
from posteval.core.store.sources import Digests

FIRST = ["s49", "s29", "s1", "s87", "s53"]
CONFIG = '[retention]\ncorpus = "corpus.jsonl"\n'


def rank(section_id, seed=0):
    return hashlib.sha256(str(seed).encode() + b"\x00" + section_id.encode()).hexdigest()


def by_definition(ids, frac=0.05, seed=0):
    return sorted(set(ids), key=partial(rank, seed=seed))[: max(1, int(len(set(ids)) * frac + 0.999))]


def rows(count):
    return [{"section_id": f"s{i}", "text": f"text {i}"} for i in range(count)]


def batches(ids, size=7):
    for start in range(0, len(ids), size):
        part = ids[start : start + size]
        yield Sections(Batch("", "row", range(len(part)), [{} for _ in part]), part, [], "section_id", None)


def members(scan):
    return scan.members["section_id"].to_pylist()


def findings(plan, slot="slice"):
    return {finding.code: finding.message for finding in plan.store.open(plan.jobs[slot]).manifest.findings}


@pytest.fixture
def printed(capsys):
    def run(path, **options):
        slice_command(str(path), **options)
        return capsys.readouterr().out.splitlines()

    return run


def test_the_known_slice_from_ids_records_and_objects():
    assert build_retention_slice(f"s{i}" for i in range(100)) == FIRST
    assert [row["section_id"] for row in build_retention_slice(rows(100), frac=0.05, seed=0)] == FIRST
    assert [s.section_id for s in build_retention_slice([SimpleNamespace(**row) for row in rows(100)])] == FIRST


@pytest.mark.parametrize(("count", "frac", "size"), [(1, 0.05, 1), (20, 0.05, 1), (21, 0.05, 2), (100, 0.07, 7)])
def test_the_size_rounds_up(count, frac, size):
    assert len(build_retention_slice(range(count), frac)) == size


@pytest.mark.parametrize("frac", [0, 1, -0.1, 5, float("nan")])
def test_a_bad_fraction_is_refused(frac):
    with pytest.raises(ValueError, match="above 0 and below 1"):
        build_retention_slice(["a"], frac)


def test_no_sections_or_no_id_is_refused():
    with pytest.raises(ValueError, match="empty"):
        build_retention_slice([])
    with pytest.raises(ValueError, match="Section 2 has no id"):
        build_retention_slice([{"section_id": "a"}, {"text": "b"}])


@pytest.mark.parametrize(
    ("current", "previous", "delta"),
    [(2.5, 2, 0.5), (0, 1, -1), (None, 2, None), (2, None, None), (2, float("nan"), None)],
)
def test_retention_delta(current, previous, delta):
    assert retention_delta(current_retention_loss=current, previous_retention_loss=previous) == delta


IDS = st.lists(st.text(min_size=1, max_size=4), min_size=1, max_size=120)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(IDS, IDS, st.floats(0.001, 0.999), st.integers(-5, 5), st.randoms(use_true_random=True))
def test_growing_or_reordering_never_evicts_a_member(ids, more, frac, seed, shuffler):
    first = first_slice(lambda: batches(ids), frac, seed)
    assert members(first) == by_definition(ids, frac, seed)
    assert members(first_slice(lambda: batches(ids[::-1]), frac, seed)) == members(first)

    grown = ids + more
    shuffler.shuffle(grown)
    later = members(frozen_slice(batches(grown), first.threshold, seed))
    assert set(later) >= set(members(first))
    assert set(later) == {i for i in grown if rank(i, seed) <= rank(members(first)[-1], seed)}
    threshold = section_rank(members(first)[-1], seed)
    assert list(dict.fromkeys(build_retention_slice(grown, frac, seed, threshold=threshold))) == later


def test_a_large_corpus_is_read_once_unless_its_ranks_are_skewed():
    ids, readings = [f"s{i}" for i in range(20_000)], []

    def read(chosen):
        readings.append(1)
        return batches(chosen, 1000)

    assert members(first_slice(partial(read, ids), 0.05, 0)) == by_definition(ids)
    assert len(readings) == 1
    rest = sorted(set(ids) - set(by_definition(ids)))
    assert members(first_slice(partial(read, rest), 0.05, 0)) == by_definition(rest)


def test_every_format_gives_the_same_slice(tmp_path, printed):
    write_jsonl(tmp_path / "c.jsonl", rows(100))
    write_jsonl(tmp_path / "part-1.jsonl", rows(100)[:40])
    write_jsonl(tmp_path / "part-2.jsonl", rows(100)[40:])
    write_jsonl(tmp_path / "ids.jsonl", [{"ID": row["section_id"]} for row in rows(100)])
    pq.write_table(pa.Table.from_pylist(rows(100)), tmp_path / "c.parquet")
    (tmp_path / "c.json.gz").write_bytes(gzip.compress(json.dumps(rows(100)).encode()))
    lines = ["Replay corpus", "", "Section ID;Text", *(f" {r['section_id']};{r['text']}" for r in rows(100))]
    (tmp_path / "c.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    for name in ("c.jsonl", "part-*.jsonl", "ids.jsonl", "c.parquet", "c.json.gz", "c.csv"):
        assert printed(tmp_path / name) == FIRST, name


def test_options_and_numeric_ids(tmp_path, printed):
    corpus = write_jsonl(tmp_path / "c.jsonl", [{"n": i if i % 2 else float(i), "body": "x"} for i in range(50)])
    assert printed(corpus, frac=0.1, seed=7, id_field="n") == by_definition(list(map(str, range(50))), 0.1, 7)
    assert printed(corpus, text_field="body") == [content_id("x")]


def test_plain_text_takes_ids_from_content(tmp_path, printed):
    texts = [f"line {i}\u2028goes on" for i in range(60)]
    expected = by_definition([hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts])
    (tmp_path / "c.txt").write_bytes("\r\n \r\n".join([*texts, texts[0]]).encode("utf-8-sig"))
    write_jsonl(tmp_path / "c.jsonl", [{"text": text} for text in ["", *reversed(texts)]])
    assert printed(tmp_path / "c.txt") == printed(tmp_path / "c.jsonl") == expected


def test_wikitext(printed):
    path = public_data("text/wikitext-2-valid.txt")
    lines = [line.strip() for line in path.read_text(encoding="utf-8").split("\n") if line.strip()]
    assert len(lines) == 2461
    assert printed(path) == by_definition([hashlib.sha256(line.encode()).hexdigest()[:16] for line in lines])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([], r"corpus.jsonl is empty"),
        ([{"text": " "}], r"corpus.jsonl is empty"),
        ([*rows(2), {"text": "x"}], r"line 3: `section_id` is missing"),
        ([{"text": "x"}, *rows(2)], r"line 1: `section_id` is missing"),
        ([*rows(1), {"section_id": "a\nb", "text": "x"}], r"line 2: `section_id` is 'a\\nb'"),
        ([*rows(1), {"section_id": 1.5, "text": "x"}], r"line 2: `section_id` is 1.5"),
        ([*rows(3), {"section_id": "x"}], r"line 4: `text` is missing"),
        ([{"section_id": "x", "txt": "y"}], r"line 1 has no `text`.*Did you mean 'txt'"),
    ],
)
def test_a_bad_corpus_names_its_row_and_freezes_nothing(tmp_path, printed, content, message):
    write_jsonl(tmp_path / "corpus.jsonl", content)
    with pytest.raises(InputError, match=message):
        build(tmp_path, CONFIG)
    write_jsonl(tmp_path / "corpus.jsonl", rows(100))
    assert printed(tmp_path) == FIRST


def test_ids_that_start_in_a_later_batch_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "BATCH_BYTES", 1)
    corpus = write_jsonl(tmp_path / "c.jsonl", [{"text": "x"}, *rows(2)])
    with pytest.raises(InputError, match="line 2 onwards has `section_id`"):
        list(read_sections([Digests({}).file(str(corpus))], CorpusFields()))


def test_bad_settings(tmp_path):
    with pytest.raises(InputError, match=r"retention.frac: frac must be above 0 and below 1, not 5"):
        load_config(write_config(tmp_path, CONFIG + "frac = 5"))
    with pytest.raises(InputError, match="Leave out the options"):
        slice_command(str(tmp_path), seed=0)
    with pytest.raises(InputError, match=r"no \[retention\]"):
        slice_command(str(write_config(tmp_path, "")))


def test_the_slice_is_frozen_at_first_use_and_only_grows(tmp_path, printed):
    config = write_config(tmp_path, CONFIG)
    write_jsonl(tmp_path / "corpus.jsonl", rows(100))
    assert printed(config) == FIRST
    for count in (120, 400, 1000):
        grown = rows(count)
        random.Random(count).shuffle(grown)
        write_jsonl(tmp_path / "corpus.jsonl", grown)
        assert printed(config) == sorted((f"s{i}" for i in range(count) if rank(f"s{i}") <= rank("s53")), key=rank)
    assert printed(config) != printed(tmp_path / "corpus.jsonl")
    assert not findings(build(tmp_path, CONFIG))

    write_config(tmp_path, CONFIG + "edition = 2")
    assert printed(config) == printed(tmp_path / "corpus.jsonl")


def test_a_second_run_finds_every_key_finished(tmp_path):
    for count in (100, 300):
        write_jsonl(tmp_path / "corpus.jsonl", rows(count))
        build(tmp_path, CONFIG)
        again = make_plan(load_config(tmp_path))
        assert "slice" in again.jobs
        assert all(map(again.store.find, again.jobs.values()))


def test_runs_that_start_at_once_agree_on_one_slice(tmp_path):
    def start(count):
        write_jsonl(tmp_path / f"{count}" / "corpus.jsonl", rows(count))
        config = load_config(write_config(tmp_path / f"{count}", CONFIG))
        return Store(str(tmp_path / "store")).make(slice_job(config.retention, Digests({}))).facts["threshold"]

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(start, (1000, 1500, 2000, 2500)))) == 1


def test_members_that_changed_or_vanished_are_reported_even_if_they_joined_later(tmp_path):
    for count in (100, 400):
        write_jsonl(tmp_path / "corpus.jsonl", rows(count))
        build(tmp_path, CONFIG)
    late = [f"s{i}" for i in range(100, 400) if rank(f"s{i}") <= rank("s53")]
    edited = [
        row | {"text": "other"} if row["section_id"] in ("s49", late[0], "s2") else row
        for row in rows(400)
        if row["section_id"] not in ("s1", late[1], "s3")
    ]
    write_jsonl(tmp_path / "corpus.jsonl", edited)
    plan = build(tmp_path, CONFIG)

    changes = plan.store.open(plan.jobs["slice"]).table("changes.parquet").to_pylist()
    assert {c["section_id"] for c in changes if c["change"] == "changed"} == {"s49", late[0]}
    assert {c["section_id"] for c in changes if c["change"] == "vanished"} == {"s1", late[1]}
    assert "'s49'" in findings(plan)["slice_text_changed"]
    assert "'s1'" in findings(plan)["slice_members_vanished"]

    write_jsonl(tmp_path / "corpus.jsonl", [{"section_id": "s2", "text": "alone"}])
    with pytest.raises(InputError, match="holds none of the sections"):
        build(tmp_path, CONFIG)


def test_duplicate_ids_count_once_and_are_reported(tmp_path, capsys):
    extra = [{"section_id": "s49", "text": "text 49"}, {"section_id": "s1", "text": "another"}, *rows(100)[2:4]]
    write_jsonl(tmp_path / "corpus.jsonl", rows(100) + extra)
    plan = build(tmp_path, CONFIG)
    assert "(4 in all)" in findings(plan)["duplicate_section_ids"]
    table = plan.store.open(plan.jobs["slice"]).table("sections.parquet")
    assert table["section_id"].to_pylist() == ["s49", "s29", "s1", "s1", "s87", "s53"]
    for source in (tmp_path, tmp_path / "corpus.jsonl"):
        slice_command(str(source))
        out, err = capsys.readouterr()
        assert out == "\n".join(FIRST) + "\n"
        assert "Duplicate ids" in err


def test_leaks_are_found_by_id_and_by_content(tmp_path):
    def text(i):
        return " ".join(f"w{i}x{word}" for word in range(52)) + "."

    corpus = [{"section_id": f"s{i}", "text": "Short one." if i == 87 else text(i)} for i in range(100)]
    write_jsonl(tmp_path / "corpus.jsonl", corpus)
    clean = [row for row in corpus if row["section_id"] not in FIRST]
    near_misses = [{"text": text(53)[:120]}, {"text": "A short one, but inside a longer sentence."}]
    write_jsonl(tmp_path / "train-1.jsonl", clean + near_misses)
    config = CONFIG + 'training = "train-*.jsonl"'
    assert not findings(build(tmp_path, config), "leaks")

    chat = [{"role": "user", "content": "Continue:\n" + text(29).upper().replace(" ", "  ") + " Thanks!"}]
    leaked = [{"section_id": "s49", "text": "rewritten"}, {"messages": chat}, corpus[1], {"text": "short  one"}]
    write_jsonl(tmp_path / "train-2.jsonl", leaked)
    plan = build(tmp_path, config)
    leaks = plan.store.open(plan.jobs["leaks"]).table("leaks.parquet").to_pylist()
    assert [(row["section_id"], row["by_id"], row["by_content"], row["where"][-21:]) for row in leaks] == [
        ("s49", True, False, "train-2.jsonl, line 1"),
        ("s29", False, True, "train-2.jsonl, line 2"),
        ("s1", True, True, "train-2.jsonl, line 3"),
        ("s87", False, True, "train-2.jsonl, line 4"),
    ]
    assert "4 of the slice's 5 sections" in findings(plan, "leaks")["slice_leaked"]


def test_training_data_that_cannot_be_searched_is_no_all_clear(tmp_path):
    write_jsonl(tmp_path / "corpus.jsonl", [{"section_id": f"s{i}", "text": f"text {i}"} for i in range(100)])
    write_jsonl(tmp_path / "train.jsonl", [{"doc": "s49", "source": "wiki", "input_ids": [5, 49]}])
    config = CONFIG + 'training = "train.jsonl"\n'
    with pytest.raises(InputError, match=r"train\.jsonl has neither `section_id` nor text"):
        build(tmp_path, config)
    assert "'s49'" in findings(build(tmp_path, config + 'training_id = "doc"'), "leaks")["slice_leaked"]
