"""The slice in the store: frozen once, then read against the corpus as it is now, with what has changed."""

import shutil
import time
from collections.abc import Collection, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from posteval.core.errors import InputError
from posteval.core.listing import first_few
from posteval.core.retention.rule import section_rank
from posteval.core.retention.scan import Scan, text_digest
from posteval.core.store import Artifact, Draft, Job, Store, Stored
from posteval.core.store.artifacts import MANIFEST
from posteval.core.store.damage import irreplaceable_error
from posteval.core.store.files import is_remote, unique_name

SECTIONS = "sections.parquet"
REPEATED = "repeated.parquet"
REPEATED_SCHEMA = pa.schema([("section_id", pa.large_string()), ("count", pa.int64())])
CHANGES = "changes.parquet"
CHANGES_SCHEMA = pa.schema(
    [
        ("section_id", pa.large_string()),
        ("change", pa.large_string()),  # joined, changed, vanished or duplicate
    ]
)

Texts = dict[str, list[str]]
"""The digests of each member's text: one, unless the corpus repeats its id."""


def require_never_frozen(store: Store, job: Job, slice_kind: str) -> None:
    """A slice that was frozen and then lost must not be frozen again: the corpus may have changed, and the trainer
    may have seen the new slice's sections."""
    root = f"{store.url}/artifacts/{job.id}"
    slices = (store.find(Stored(f"{slice_kind}/{key}")) for key in store.names(f"artifacts/{slice_kind}"))
    was_frozen = any(members and members.manifest.inputs["frozen"] == job.id for members in slices)
    # On an object store, files without a manifest are an upload that has not finished.
    was_frozen |= not is_remote(root) and bool(store.names(f"artifacts/{job.id}"))
    if was_frozen and not store.find(job):  # asked last, since another run may have frozen it just now
        raise irreplaceable_error(f"{root}/{MANIFEST} is missing.", root, job.irreplaceable)


def require_consistent(frozen: Artifact, job: Job) -> None:
    """Earlier releases wrote no checksums, but each member's rank and digest are hashes of its id and its text."""
    if SECTIONS in frozen.manifest.checksums:
        return
    members, seed = frozen.table(SECTIONS).to_pydict(), frozen.manifest.inputs["seed"]
    if members["rank"] != [section_rank(section_id, seed) for section_id in members["section_id"]]:
        problem = f"{frozen.url(SECTIONS)} is damaged: its ids and ranks disagree."
    elif members["digest"] != list(map(text_digest, members["text"])):
        problem = f"{frozen.url(SECTIONS)} is damaged: its texts and digests disagree."
    elif members["rank"][-1] != frozen.facts["threshold"]:
        problem = f"{frozen.root}/{MANIFEST} is damaged: its threshold is not the last member's rank."
    else:
        return
    frozen.checked.clear()  # or the store would give the damaged file a checksum
    raise irreplaceable_error(problem, frozen.root, job.irreplaceable)


def write_frozen(out: Draft, scan: Scan) -> None:
    out.write_table(SECTIONS, scan.members)
    out.write_table(REPEATED, pa.table([list(scan.repeated), list(scan.repeated.values())], schema=REPEATED_SCHEMA))
    out.facts |= _facts(scan)


def write_first_slice(out: Draft, frozen: Artifact, corpus: str) -> None:
    """The corpus is still the one that was frozen, so it needn't be read again."""
    shutil.copyfile(frozen.path(SECTIONS), out.path(SECTIONS))
    facts, repeated = frozen.facts, dict(zip(*frozen.table(REPEATED).to_pydict().values(), strict=True))
    scan = Scan(
        frozen.table(SECTIONS, ["section_id"]), facts["threshold"], facts["sections"], repeated, facts["id_field"]
    )
    _report(out, frozen, scan, corpus, {"joined": [], "changed": [], "vanished": []})


def write_later_slice(store: Store, out: Draft, frozen: Artifact, scan: Scan, corpus: str) -> None:
    """Write the members, and how they differ from what each was when it joined."""
    if not len(scan.members):
        raise InputError(
            f"{corpus} holds none of the sections of the slice that was frozen on {frozen.manifest.created[:10]}. "
            "If it is meant to be another corpus, raise retention.edition to freeze a new slice."
        )
    out.write_table(SECTIONS, scan.members)
    _report(out, frozen, scan, corpus, _changes(store, frozen, scan))


def describe_repeats(scan: Scan, corpus: str) -> str | None:
    if not scan.repeated:
        return None
    if not scan.id_field:
        return f"{len(scan.repeated):,} texts occur more than once in {corpus}. Each counts as one section."
    return (
        f"Duplicate ids in {corpus}: {some(scan.repeated)} ({len(scan.repeated):,} in all). Each counts once towards "
        "the slice's size, and all of its texts are held out together. Give every section its own id."
    )


def some(ids: Collection[str], most: int = 3) -> str:
    return first_few(list(map(repr, ids)), most)


def _facts(scan: Scan) -> dict[str, Any]:
    return {"sections": scan.sections, "threshold": scan.threshold, "id_field": scan.id_field}


def _report(out: Draft, frozen: Artifact, scan: Scan, corpus: str, changes: dict[str, list[str]]) -> None:
    changes["duplicate"] = list(scan.repeated) if scan.id_field else []
    ids, kinds = [i for found in changes.values() for i in found], [k for k, found in changes.items() for _ in found]
    out.write_table(CHANGES, pa.table([ids, kinds], schema=CHANGES_SCHEMA))
    out.facts |= _facts(scan) | {kind: len(found) for kind, found in changes.items()}
    out.facts |= {"members": len(pc.unique(scan.members["section_id"])), "frozen": frozen.manifest.created}

    if repeats := describe_repeats(scan, corpus):
        if scan.id_field:
            out.find("duplicate_section_ids", repeats)
        else:
            out.notes.append(repeats)
    if changed := changes["changed"]:
        out.find(
            "slice_text_changed",
            f"The text of {len(changed):,} of the slice's sections changed after they joined it: {some(changed)}. "
            "A loss on the new text is never compared with one on the old.",
        )
    if vanished := changes["vanished"]:
        out.find(
            "slice_members_vanished",
            f"{len(vanished):,} of the slice's sections are no longer in {corpus}: {some(vanished)}. They are left "
            "out of every checkpoint's loss. Put them back, or raise retention.edition to freeze a new slice.",
        )
    if joined := changes["joined"]:
        out.notes.append(
            f"{len(joined):,} sections have joined the slice since it was frozen. The trainer must exclude them too: "
            "`posteval slice` prints the list as it is now."
        )


def _changes(store: Store, frozen: Artifact, scan: Scan) -> dict[str, list[str]]:
    first, now = _texts(frozen.table(SECTIONS, ["section_id", "digest"])), _texts(scan.members)
    # Those that joined later are in a log beside the artifacts, which may be collected. Each writer adds a file
    # of its own, so runs side by side lose nothing, and the earliest entry for an id counts.
    log = f"slices/{frozen.manifest.key}"
    known: Texts = {}
    for name in reversed(store.names(log)):
        known |= store.read_json(f"{log}/{name}")
    known |= first
    if new := {section_id: texts for section_id, texts in now.items() if section_id not in known}:
        store.write_json(f"{log}/{time.time_ns()}-{unique_name()}.json", new)
    return {
        "joined": [section_id for section_id in now if section_id not in first],
        "changed": [section_id for section_id, texts in now.items() if known.get(section_id, texts) != texts],
        "vanished": sorted(known.keys() - now.keys()),
    }


def _texts(members: pa.Table) -> Texts:
    texts: Texts = {}
    rows: Iterable[tuple[str, str]] = zip(members["section_id"].to_pylist(), members["digest"].to_pylist(), strict=True)
    for section_id, digest in rows:
        texts.setdefault(section_id, []).append(digest)
    return texts
