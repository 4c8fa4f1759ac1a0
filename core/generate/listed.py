"""Which of a server's models is the checkpoint. A server may answer under any name with whatever weights it has, so
only what it lists counts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any
from uuid import uuid4

from posteval.core.checkpoints import BASE
from posteval.core.errors import PostevalError
from posteval.core.generate.jobs import Completions
from posteval.core.generate.served_adapters import require_applied, require_servable
from posteval.core.listing import first_few
from posteval.core.models.files import ADAPTER_CONFIG
from posteval.core.models.hub import on_hand
from posteval.core.models.openai_server import RequestError, Server

Entry = dict[str, Any]


@dataclass(frozen=True)
class Served:
    name: str
    """The `model` of a request."""
    context: int | None
    software: str | None
    """As the server names itself: "vllm", "sglang" or anything else."""

    @classmethod
    def of(cls, entry: Entry) -> "Served":
        return cls(entry["id"], entry.get("max_model_len"), entry.get("owned_by"))

    @property
    def is_sglang(self) -> bool:
        return self.software == "sglang"

    def with_adapter(self, name: str) -> "Served":
        """Asked for an adapter by its name alone, SGLang answers with the base model."""
        return replace(self, name=f"{self.name}:{name}" if self.is_sglang else name)


def only_model(server: Server, folder: Path) -> Served:
    """Of a server that was started on this folder, and may call it anything."""
    whole = [entry for entry in server.models() if not entry.get("parent")]
    found = [entry for entry in whole if _is_at(entry, str(folder), "/")] or whole
    if len({_source(entry) for entry in found}) != 1:
        raise PostevalError(f"The server was started on {folder}, but doesn't list it. {_it_lists(whole)}")
    return Served.of(found[0])


@contextmanager
def checkpoint_on(server: Server, job: Completions, base: Served | None = None) -> Iterator[Served]:
    """An adapter that isn't listed is loaded, and unloaded afterwards. `base` is given where it is already known."""
    entries, place = server.models(), job.place
    own = next((entry for entry in entries if _is_the_checkpoint(entry, job)), None)
    if own and not own.get("parent"):
        yield Served.of(own)
        return
    if not job.model.adapter:
        raise PostevalError(
            f"{server.url} doesn't list {job.model.url}, so it may hold other weights. {_it_lists(entries)} "
            "If it holds this checkpoint under another name, give that in generate.served_name. Or use "
            "generate.command, which starts a server for each checkpoint."
        )
    bases = (Served.of(entry) for entry in entries if not entry.get("parent") and _is_the_base(entry, job))
    if not (base := base or next(bases, None)):
        raise PostevalError(
            f"{server.url} doesn't list {_base_of(job)}, the model that "
            f"{place.name} is an adapter of. {_it_lists(entries)} Start it on that model, by its path or its hub name."
        )
    require_servable(job.model, is_sglang=base.is_sglang)
    with nullcontext(base.with_adapter(own["id"])) if own else _loaded(server, job, base) as served:
        require_applied(server, job.model, served.name, base.name)
        yield served


@contextmanager
def _loaded(server: Server, job: Completions, base: Served) -> Iterator[Served]:
    """Under a new name, since a server caches by name, and another run may be loading the same adapter."""
    name, root = f"posteval-{uuid4().hex[:12]}", server.url.removesuffix("/v1") if base.is_sglang else ""
    folder = {name: file.local() for name, file in job.model.adapter.items()}[ADAPTER_CONFIG].parent
    try:
        server.post(f"{root}/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
    except RequestError as error:
        raise PostevalError(
            f"The server doesn't list the adapter {job.model.url}, and didn't load it. {error} It must be able to read "
            "that path, and vLLM needs --enable-lora, VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, and a --max-lora-rank "
            "that is at least the adapter's."
        ) from None
    try:
        if not any(entry["id"] == name for entry in server.models()):
            raise PostevalError(f"{server.url} was asked to load the adapter {job.model.url}, but doesn't list it.")
        yield base.with_adapter(name)
    finally:
        with suppress(RequestError):
            server.post(f"{root}/unload_lora_adapter", {"lora_name": name})


def _is_the_checkpoint(entry: Entry, job: Completions) -> bool:
    place, url = job.place, job.model.url
    if (named := job.settings.served_name) and entry["id"] == _filled_in(named, place.name, place.step):
        return True
    # A relative path starts wherever the server was started, so it must have the checkpoint's folder and one above:
    # "actor/huggingface" would fit every checkpoint, and "checkpoint-100" every run.
    listed, parts = PurePosixPath(_source(entry)).parts, PurePosixPath(url).parts
    is_its_end = place.name in listed[1:] and parts[-len(listed) :] == listed
    return is_its_end or _is_at(entry, url, place.folder)


def _is_the_base(entry: Entry, job: Completions) -> bool:
    if (named := job.settings.served_name) and entry["id"] == _filled_in(named, BASE, 0):
        return True
    return _is_at(entry, _base_of(job), job.place.folder)


def _base_of(job: Completions) -> str:
    return job.model.graph.url.rpartition("/")[0]


def _filled_in(pattern: str, name: str, step: int | None) -> str:
    return pattern.replace("{step}", str(step)).replace("{name}", name)


def _source(entry: Entry) -> str:
    """Where its weights came from. An `id` may be any name, where there is a `root` that says."""
    return str(entry.get("root") or entry["id"])


def _is_at(entry: Entry, url: str, folder: str) -> bool:
    """By its path, or by a hub name that leads there."""
    if "://" in (source := _source(entry)) or "://" in url:
        return source.rstrip("/") == url
    found = on_hand(source, folder)
    return found is not None and os.path.realpath(found) == os.path.realpath(url)


def _it_lists(entries: list[Entry]) -> str:
    names = [repr(e["id"]) if _source(e) == e["id"] else f"{e['id']!r} (from {_source(e)})" for e in entries]
    return f"It lists {first_few(names, 6) or 'no model'}."
