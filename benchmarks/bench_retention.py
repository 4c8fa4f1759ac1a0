"""Slicing a million sections, against the least that any slice must do: read the ids and hash them.

The corpus is JSONL, with about 600 bytes of text and one more field to a section. The floor reads it with
posteval's own record reader and takes each id's SHA-256; a json.loads loop, which is slower, is shown beside it.
The first slice is timed as a run makes it, from the reading to both published artifacts, and so is a later
slice of the frozen one. The file's own digest belongs to planning, and is in none of the timings. Each is the
best of three, in one process, with the file in the page cache.

Memory is the peak of a fresh process that makes the first slice, less that of one that slices a hundred sections.
"""

import json
import random
import sys
import tempfile
import uuid
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from benchmarks.harness import best_of, measured, report
from posteval.core.records import read_records
from posteval.core.retention.jobs import Slice, slice_job
from posteval.core.retention.settings import Retention
from posteval.core.store import Source, Store
from posteval.core.store.sources import Digests

SECTIONS = 1_000_000


def write_corpus(path: Path, sections: int) -> Path:
    chooser = random.Random(0)
    words = ["".join(chooser.choices("etaoinshrdlu", k=chooser.randint(2, 8))) for _ in range(5000)]
    texts = [" ".join(chooser.choices(words, k=chooser.randint(40, 160))) for _ in range(1000)]
    with path.open("w", encoding="utf-8") as file:
        for i in range(sections):
            row = {"section_id": f"doc-{i // 10}/{i % 10}", "source": f"s{i % 7}", "text": f"{i} {texts[i % 1000]}"}
            file.write(json.dumps(row) + "\n")
    return path


def hash_ids(source: Source) -> None:
    for batch in read_records(source):
        [sha256(b"0\0" + record["section_id"].encode()).digest() for record in batch.records]


def hash_ids_plainly(path: Path) -> None:
    with path.open("rb") as file:
        for line in file:
            sha256(b"0\0" + json.loads(line)["section_id"].encode()).digest()


def job_for(path: Path) -> Slice:
    return slice_job(Retention(corpus=str(path)), Digests({}))


def new_store(corpus: Path) -> Store:
    return Store(str(corpus.parent / uuid.uuid4().hex))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        small = write_corpus(Path(folder, "small.jsonl"), 100)
        corpus = write_corpus(Path(folder, "corpus.jsonl"), SECTIONS)
        # First, while this process is small: a child's peak starts from its parent's.
        idle, peak = (measured("-m", "benchmarks.bench_retention", str(path))[1] for path in (small, corpus))

        job = job_for(corpus)
        [source] = job.corpus.files
        floor = best_of(3, lambda: hash_ids(source))
        plain = best_of(3, lambda: hash_ids_plainly(corpus))
        first = best_of(3, lambda: new_store(corpus).make(job))

        store = new_store(corpus)
        store.make(job)

        def slice_again() -> None:
            as_if_edited = replace(job.corpus, files=(replace(source, digest=uuid.uuid4().hex),))
            store.make(Slice(job.frozen, as_if_edited))

        later = best_of(3, slice_again)

    detail = f"{first:.2f} s; floor {floor:.2f} s; json.loads loop {plain:.2f} s"
    report("retention: first slice of a million sections, times the floor", first / floor, detail, at_most=2)
    report("retention: a later slice, times the floor", later / floor, f"{later:.2f} s", at_most=2)
    detail = f"{peak - idle:.2f} GB for a corpus of {source.size / 1e9:.2f} GB"
    report("retention: memory for the first slice, over the corpus's size", (peak - idle) * 1e9 / source.size, detail)


if __name__ == "__main__":
    if sys.argv[1:]:
        new_store(Path(sys.argv[1])).make(job_for(Path(sys.argv[1])))
    else:
        main()
