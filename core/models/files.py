"""Which files make up a model. Planning calls this on every run, so it imports nothing heavy."""

import json
import re
from contextlib import suppress
from fnmatch import filter as matching
from pathlib import Path, PurePosixPath
from typing import Any

from posteval.core.errors import IncompleteError, InputError
from posteval.core.settings import locate
from posteval.core.store.files import cache_folder, filesystem, write_atomically
from posteval.core.store.sources import Digests, Source

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_FILES = (
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
USUAL_GRAPHS = ("model.onnx", "onnx/model.onnx")
# verl's merger leaves a LoRA run's base weights as they were, and saves what was learned in lora_adapter/.
ADAPTERS = ("adapter_config.json", "lora_adapter")

# What a folder may hold in place of weights that can be read, and the way from there.
UNUSABLE = {
    "adapter_config.json": (
        "a PEFT adapter without its base model. Merge it: "
        "`peft.AutoPeftModelForCausalLM.from_pretrained(FOLDER).merge_and_unload().save_pretrained(OUT)`"
    ),
    "model_world_size_*_rank_*.pt": (
        "verl's FSDP shards. Merge them: "
        "`python -m verl.model_merger merge --backend fsdp --local_dir FOLDER --target_dir OUT`"
    ),
    "pytorch_model_fsdp*": "FSDP shards. Merge them: `accelerate merge-weights FOLDER/pytorch_model_fsdp_0 OUT`",
    "*.distcp": "FSDP shards. Merge them: `accelerate merge-weights FOLDER OUT`",
    "zero_to_fp32.py": "DeepSpeed shards. Merge them: `python zero_to_fp32.py FOLDER OUT --safe_serialization`",
    "pytorch_model*.bin": (
        "pickled weights, which posteval never loads. If you trust them, convert them: "
        "`transformers.AutoModelForCausalLM.from_pretrained(FOLDER).save_pretrained(OUT)`"
    ),
}


def model_files(digests: Digests, url: str) -> tuple[Source, ...]:
    """The graph (an ONNX file, or config.json for Hugging Face weights), then its weights and tokenizer."""
    if not filesystem(url).exists(url):
        raise InputError(f"{url} does not exist. Check the model's path in the configuration.")
    if filesystem(url).isfile(url):
        folder, _, name = url.rpartition("/")
        if name in (WEIGHTS, INDEX):
            return _safetensors_files(digests, folder, _listing(folder))
        return _onnx_files(digests, url)
    held = _listing(url)
    if WEIGHTS in held or INDEX in held:
        _require_no_adapter(url, held)
        return _safetensors_files(digests, url, held)
    usual = [name for name in USUAL_GRAPHS if filesystem(url).isfile(f"{url}/{name}")]
    graphs = usual[:1] or matching(held, "*.onnx")
    if len(graphs) == 1:
        return _onnx_files(digests, f"{url}/{graphs[0]}")
    if graphs:
        raise InputError(f"{url} holds several models: {', '.join(graphs)}. Name one in the configuration.")
    raise _no_model(url, held)


def tokenizer_files(digests: Digests, folder: str) -> tuple[Source, ...]:
    held = _listing(folder)
    return tuple(digests.file(f"{folder}/{name}") for name in TOKENIZER_FILES if name in held and TOKENIZER in held)


def read_json(source: Source) -> dict[str, Any]:
    try:
        content = json.loads(source.local().read_bytes())
    except ValueError as error:
        raise InputError(f"{source.url} is not valid JSON: {error}. Save the model again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{source.url} is not a JSON object. Save the model again.")
    return content


def path_or_hub(name: str, folder: str | None, *, weights: bool = True) -> str:
    """Where a model (or only its tokenizer) is: at that path, or else in the Hugging Face cache.

    A cached model is taken as it is, so the network is used once, and a new upload changes no result.
    """
    url = locate(name, folder)
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not name.endswith((".onnx", ".safetensors"))
    if not is_hub_name or filesystem(url).exists(url):
        return url
    if cached := _cached(name, weights):
        return str(cached)
    # Inside a folder that exists, it is a mistyped path, and no business of the hub's.
    return url if filesystem(url).isdir(url.rpartition("/")[0]) else str(_download(name, url, weights))


def _cached(name: str, weights: bool) -> Path | None:
    from huggingface_hub.constants import HF_HUB_CACHE  # the library's own look-up imports its HTTP client

    repository = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    with suppress(OSError, ValueError):
        snapshot = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
        if weights and (snapshot / INDEX).exists():
            shards = json.loads((snapshot / INDEX).read_bytes())["weight_map"].values()
            return snapshot if all((snapshot / shard).exists() for shard in set(shards)) else None
        if any((snapshot / file).exists() for file in ((WEIGHTS, *USUAL_GRAPHS) if weights else (TOKENIZER,))):
            return snapshot
    return None


def _download(name: str, tried: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    # Weights come last, so a snapshot that has them is whole.
    rounds = [[CONFIG, *TOKENIZER_FILES], [WEIGHTS, INDEX, "model-*-of-*.safetensors"]]
    rounds += [[pattern] for graph in USUAL_GRAPHS for pattern in (f"{graph}?*", graph)]
    try:
        for patterns in rounds if weights else rounds[:1]:
            snapshot = Path(snapshot_download(name, allow_patterns=patterns))
            if patterns is not rounds[0] and _cached(name, weights):
                break
    except Exception as error:  # the hub's errors, its HTTP client's and the disk's share no other base
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{tried} does not exist, and {name!r} can't be fetched from Hugging Face: {reason}") from None
    return snapshot


def _listing(folder: str) -> list[str]:
    if not filesystem(folder).isdir(folder):
        return []
    return sorted(PurePosixPath(path).name for path in filesystem(folder).ls(folder, detail=False))


def _require_no_adapter(folder: str, held: list[str]) -> None:
    """Scored without it, every checkpoint would be the base model, and nothing would seem to have changed."""
    if adapter := next((name for name in ADAPTERS if name in held), None):
        raise InputError(
            f"{folder} holds an adapter ({adapter}) beside its weights, which may not include it. Merge it with "
            "PEFT's merge_and_unload(), and evaluate the result. If they do include it, name the file in place of "
            f"the folder: {WEIGHTS if WEIGHTS in held else INDEX}."
        )


def _safetensors_files(digests: Digests, folder: str, held: list[str]) -> tuple[Source, ...]:
    names = [WEIGHTS]
    if WEIGHTS not in held:
        names = sorted(set(read_json(digests.file(f"{folder}/{INDEX}")).get("weight_map", {}).values()))
    if absent := [name for name in (CONFIG, *names) if name not in held]:
        raise IncompleteError(f"{folder} lacks {', '.join(absent)}. If it is not still being written, save it again.")
    return *(digests.file(f"{folder}/{name}") for name in (CONFIG, *names)), *tokenizer_files(digests, folder)


def _onnx_files(digests: Digests, url: str) -> tuple[Source, ...]:
    graph, folder = digests.file(url), url.rpartition("/")[0]
    files = [graph]
    for location in _external_files(graph):
        if not filesystem(url).isfile(f"{folder}/{location}"):
            raise IncompleteError(f"{url} keeps weights in {location}, which is not beside it. Copy both.")
        files.append(digests.file(f"{folder}/{location}", location))
    for home in dict.fromkeys((folder, folder.removesuffix("/onnx"))):
        if tokenizer := tokenizer_files(digests, home):
            config = [digests.file(f"{home}/{CONFIG}")] if CONFIG in _listing(home) else []
            return *files, *tokenizer, *config
    return tuple(files)


def _external_files(graph: Source) -> list[str]:
    """Only the graph can tell, and parsing it is slow, so this machine remembers the answer."""
    memo = cache_folder() / "graphs" / f"{graph.digest}.json"
    with suppress(OSError, ValueError):
        return json.loads(memo.read_bytes())
    from posteval.core.models.graph import external_files, parse

    locations = external_files(parse(graph.local(), graph.url))
    for location in locations:
        if PurePosixPath(location).is_absolute() or ".." in PurePosixPath(location).parts:
            raise InputError(f"{graph.url} takes weights from {location}, outside its folder. Export it again.")
    with suppress(OSError):
        write_atomically(str(memo), json.dumps(locations).encode())
    return locations


def _no_model(folder: str, held: list[str]) -> InputError:
    # verl puts shards in actor/, and a huggingface/ without weights beside them.
    nearby = held + _listing(f"{folder}/actor")
    nearby += _listing(folder.removesuffix("/huggingface")) if folder.endswith("/huggingface") else []
    for pattern, advice in UNUSABLE.items():
        if matching(nearby, pattern):
            return InputError(f"{folder} holds {advice}, and evaluate OUT.")
    if CONFIG in held or matching(held, "model-*.safetensors"):
        return IncompleteError(f"{folder} lacks {WEIGHTS} or {INDEX}. If it is not still being written, save it again.")
    there = f"It holds {', '.join(held[:8])}{', …' * (len(held) > 8)}." if held else "It is empty."
    return InputError(f"No model in {folder}: neither an .onnx file nor {WEIGHTS}. {there}")
