"""Which files make up a model. Planning calls this on every run, so it imports nothing heavy."""

import json
from collections.abc import Iterable
from fnmatch import filter as matching
from pathlib import PurePosixPath
from typing import Any

from posteval.core.errors import IncompleteError, InputError
from posteval.core.store.files import exists, isdir, isfile, names_below, remembered
from posteval.core.store.sources import Digests, Source

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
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
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# Where a checkpoint keeps its adapter: PEFT's place, then verl's. Never in ref/, which is TRL's copy of the adapter
# that training started from.
ADAPTER_FOLDERS = ("", "/lora_adapter", "/actor/lora_adapter")

CONTEXT_SETTINGS = ("max_position_embeddings", "n_positions", "n_ctx", "max_seq_len", "seq_length")
"""The keys of config.json that may hold the longest text in tokens."""

MODEL, BASE_MODEL = "model", "base model"
"""The roles under which a checkpoint remembers its model's files."""

CHECK_THE_PATH = "Check the model's path in the configuration."

# What a folder may hold in place of weights that can be read, and the command that merges them.
UNUSABLE = {
    "model_world_size_*_rank_*.pt": (
        "verl's FSDP shards",
        "python -m verl.model_merger merge --backend fsdp --local_dir {shards} --target_dir {{output}}",
    ),
    "dist_ckpt": (
        "verl's Megatron shards",
        "python -m verl.model_merger merge --backend megatron --local_dir {shards} --target_dir {{output}}",
    ),
    "pytorch_model_fsdp*": ("FSDP shards", "accelerate merge-weights {shards}/pytorch_model_fsdp_0 {{output}}"),
    "*.distcp": ("FSDP shards", "accelerate merge-weights {shards} {{output}}"),
    "zero_to_fp32.py": ("DeepSpeed shards", "python {shards}/zero_to_fp32.py {shards} {{output}} --safe_serialization"),
}


def model_files(digests: Digests, url: str) -> tuple[Source, ...]:
    """The graph (an ONNX file, or config.json for Hugging Face weights), then its weights and tokenizer.

    An adapter has adapter_config.json in the graph's place. Its base model's files are not among these.
    """
    if not exists(url):
        raise InputError(f"{url} does not exist. {CHECK_THE_PATH}")
    if isfile(url):
        folder, _, name = url.rpartition("/")
        if name in (WEIGHTS, INDEX):
            return _safetensors_files(digests, folder, _listing(folder))
        if name == ADAPTER_WEIGHTS:
            return _adapter_files(digests, folder)
        return _onnx_files(digests, url)
    held = _listing(url)
    if WEIGHTS in held or INDEX in held:
        _require_no_adapter(url, held)
        return _safetensors_files(digests, url, held)
    usual = [name for name in USUAL_GRAPHS if isfile(f"{url}/{name}")]
    graphs = usual[:1] or matching(held, "*.onnx")
    if len(graphs) == 1:
        return _onnx_files(digests, f"{url}/{graphs[0]}")
    if graphs:
        raise InputError(f"{url} holds several models: {', '.join(graphs)}. Name one in the configuration.")
    if adapter := adapter_folder(url):
        return _adapter_files(digests, adapter)
    raise _no_model(url, held)


def holds_a_model(url: str) -> bool:
    """Whether there is one that `model_files` can read, or the start of one."""
    names = [url] if isfile(url) else [f"/{name}" for name in _listing(url)]
    patterns = ("*.onnx", "*/onnx", f"*/{WEIGHTS}", f"*/{INDEX}", "*/model-*-of-*.safetensors", f"*/{ADAPTER_WEIGHTS}")
    return any(matching(names, pattern) for pattern in patterns) or adapter_folder(url) is not None


def path_in(folder: str, inside: str) -> str:
    inside = inside.removeprefix("./").rstrip("/")
    return folder if inside in ("", ".") else f"{folder}/{inside}"


def adapter_folder(url: str) -> str | None:
    """The folder of the adapter at `url` or in it, if there is one."""
    folders = (url.removesuffix(f"/{ADAPTER_WEIGHTS}") + inside for inside in ADAPTER_FOLDERS)
    return next((folder for folder in folders if isfile(f"{folder}/{ADAPTER_CONFIG}")), None)


def tokenizer_files(digests: Digests, folder: str) -> tuple[Source, ...]:
    held = _listing(folder)
    return tuple(digests.file(f"{folder}/{name}") for name in TOKENIZER_FILES if name in held and TOKENIZER in held)


def generation_configs(digests: Digests, folders: Iterable[str]) -> tuple[Source, ...]:
    urls = (f"{folder}/{GENERATION_CONFIG}" for folder in dict.fromkeys(folders))
    return tuple(digests.file(url) for url in urls if isfile(url))


def read_json(source: Source) -> dict[str, Any]:
    try:
        content = json.loads(source.local().read_bytes())
    except ValueError as error:
        raise InputError(f"{source.url} is not valid JSON: {error}. Save the model again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{source.url} is not a JSON object. Save the model again.")
    return content


def read_config(source: Source) -> dict[str, Any]:
    """The config.json of Hugging Face weights that can be run."""
    config = read_json(source)
    if "quantization_config" in config:
        raise InputError(f"{source.url}: the weights are quantised. Save them in bfloat16, float16 or float32.")
    if not config.get("architectures") or not config.get("model_type"):
        raise InputError(f"{source.url} lacks `architectures` or `model_type`. Save it with save_pretrained().")
    return config


def _listing(folder: str) -> list[str]:
    return names_below(folder) if isdir(folder) else []


def _require_no_adapter(folder: str, held: list[str]) -> None:
    """verl's merger leaves a LoRA run's base weights as they were, and other tools merge the adapter in. Guessing
    wrong would make every checkpoint the base model, or apply the adapter twice."""
    if adapter := next((name for name in (ADAPTER_CONFIG, "lora_adapter") if name in held), None):
        choice = ADAPTER_WEIGHTS if adapter == ADAPTER_CONFIG else adapter
        raise InputError(
            f"{folder} holds an adapter ({adapter}) beside its weights, which may not include it. To evaluate the "
            f"adapter on its base model, name {choice} as the model. If the adapter is already merged into the "
            f"weights, name {WEIGHTS if WEIGHTS in held else INDEX} as the model."
        )


def _adapter_files(digests: Digests, folder: str) -> tuple[Source, ...]:
    held = _listing(folder)
    if ADAPTER_WEIGHTS not in held and "adapter_model.bin" in held:
        raise InputError(
            f"{folder} holds a pickled adapter, which posteval never loads. If you trust it, convert it: "
            f'`safetensors.torch.save_file(torch.load("adapter_model.bin"), "{ADAPTER_WEIGHTS}")`.'
        )
    names = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
    if absent := [name for name in names if name not in held]:
        raise IncompleteError(f"{folder} lacks {', '.join(absent)}. If it is not still being written, save it again.")
    return *(digests.file(f"{folder}/{name}") for name in names), *tokenizer_files(digests, folder)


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
        if not isfile(f"{folder}/{location}"):
            raise IncompleteError(f"{url} keeps weights in {location}, which is not beside it. Copy both.")
        files.append(digests.file(f"{folder}/{location}", location))
    for home in dict.fromkeys((folder, folder.removesuffix("/onnx"))):
        if tokenizer := tokenizer_files(digests, home):
            config = [digests.file(f"{home}/{CONFIG}")] if CONFIG in _listing(home) else []
            return *files, *tokenizer, *config
    return tuple(files)


def _external_files(graph: Source) -> list[str]:
    return remembered(f"graphs/{graph.digest}", lambda: _read_external_files(graph))


def _read_external_files(graph: Source) -> list[str]:
    from posteval.core.models.graph import external_files, parse

    locations = external_files(parse(graph.local(), graph.url))
    for location in locations:
        if PurePosixPath(location).is_absolute() or ".." in PurePosixPath(location).parts:
            raise InputError(f"{graph.url} takes weights from {location}, outside its folder. Export it again.")
    return locations


def _no_model(folder: str, held: list[str]) -> InputError:
    # verl puts shards in actor/, and a huggingface/ without weights beside them.
    nearby = {"{checkpoint}": held, "{checkpoint}/actor": _listing(f"{folder}/actor")}
    if folder.endswith("/huggingface"):
        above = folder.removesuffix("/huggingface")
        nearby["{checkpoint}/actor" if above.endswith("/actor") else "{checkpoint}"] = _listing(above)
    for shards, names in nearby.items():
        for pattern, (what, command) in UNUSABLE.items():
            if matching(names, pattern):
                return InputError(
                    f"{folder} holds {what}. Merge them, or have posteval do it for each checkpoint: under "
                    f'[checkpoints], set convert = "{command.format(shards=shards)}"'
                )
    if matching(held, "pytorch_model*.bin"):
        return InputError(
            f"{folder} holds pickled weights, which posteval never loads. If you trust them, convert them: "
            "`transformers.AutoModelForCausalLM.from_pretrained(FOLDER).save_pretrained(OUT)`, and evaluate OUT."
        )
    if CONFIG in held or matching(held, "model-*.safetensors"):
        return IncompleteError(f"{folder} lacks {WEIGHTS} or {INDEX}. If it is not still being written, save it again.")
    rest = ", …" if len(held) > 8 else ""
    there = f"It holds {', '.join(held[:8])}{rest}." if held else "It is empty."
    return InputError(f"No model in {folder}: neither an .onnx file nor {WEIGHTS}. {there}")
