"""A model as a job's field: its files, known by content, and the export that Hugging Face weights run in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from pydantic import ValidationError

from posteval.core.errors import InputError
from posteval.core.models.files import CONFIG, TOKENIZER, TOKENIZER_FILES, model_files, path_or_hub, read_json
from posteval.core.models.files import tokenizer_files as find_tokenizer
from posteval.core.models.settings import ModelsConfig, RewardOptions, Running
from posteval.core.plan import CheckpointPlan, Plan
from posteval.core.settings import explain
from posteval.core.store import Draft, Job, Source, Store
from posteval.core.store.files import filesystem
from posteval.core.store.sources import Digests

# What trainers rewrite in config.json, though the graph stays the same.
INCIDENTAL = {
    *("_name_or_path", "transformers_version", "transformers.js_config", "torch_dtype", "dtype", "use_cache"),
    *("initializer_range", "is_llama_config", "task_specific_params"),
}
TOKEN_IDS = {"bos_token_id", "eos_token_id", "pad_token_id"}
# Decoders that count positions from the pad id, as RoBERTa does.
PADS_COUNT = ("roberta", "camembert", "data2vec", "xmod")

# Settings that later releases of transformers spell out, at the value that their absence means.
LATE_DEFAULTS = {"llama": {"mlp_bias": False, "attention_bias": False, "attention_dropout": 0.0, "pretraining_tp": 1}}


@dataclass(frozen=True, eq=False)
class Export(Job):
    """An architecture's ONNX graph, without weights: one for all the checkpoints of a run."""

    kind = "export"
    step = "export"
    version = 3

    config: dict[str, Any]

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.models.weights import export_architecture

        export_architecture(self.config, out)


@dataclass(frozen=True)
class Model:
    graph: Source
    """An ONNX file, or the config.json of Hugging Face weights."""
    weights: tuple[Source, ...]
    """External data, or safetensors."""
    text_files: tuple[Source, ...]
    """The tokenizer's files and config.json, where there are any."""
    context: int | None
    running: Running = field(compare=False)
    # config.json stands for it in the key, which must still be known after the trainer deletes that file.
    export: Export | None = field(compare=False)

    def text_file(self, name: str) -> Source | None:
        return next((file for file in self.text_files if file.name == name), None)

    def settings(self, name: str) -> dict[str, Any]:
        """One of its JSON files; empty where there is none."""
        file = self.text_file(name)
        return read_json(file) if file else {}


def language_model(plan: Plan[ModelsConfig], checkpoint: CheckpointPlan) -> Model | None:
    """The checkpoint's own model, or else the fixed one. None where [inference] names neither."""
    settings = plan.config.models
    if settings and settings.model:
        files = checkpoint.sources.get("model") or _checkpoint_files(checkpoint, settings.model)
        tokenizer = _chosen_tokenizer(plan.digests, settings.tokenizer, plan.config.folder)
        return _model(files, tokenizer, settings, gone=files[0] in checkpoint.gone)
    return fixed_model(plan)


def fixed_model(plan: Plan[ModelsConfig]) -> Model | None:
    settings = plan.config.models
    if not (settings and settings.fixed_model):
        return None
    if settings.model:  # the tokenizer and the context are then those of the checkpoints
        settings = settings.model_copy(update={"tokenizer": None, "context": None})
    return model_at(plan.digests, str(settings.fixed_model), plan.config.folder, settings)


def reward_model(plan: Plan, location: str, options: Mapping[str, Any] | None = None) -> Model:
    """The model at a path or under a hub name, with the `options` of a [[rewards]] entry."""
    return model_at(plan.digests, location, plan.config.folder, reward_options(location, options or {}))


def reward_options(location: str, options: Mapping[str, Any]) -> RewardOptions:
    try:
        return RewardOptions.model_validate(dict(options))
    except ValidationError as error:
        raise InputError(f"The options of the reward model {location}: {'; '.join(explain(error))}") from None


@lru_cache(maxsize=16)  # each plan has its own `digests`, and asks once per checkpoint
def _fixed_files(digests: Digests, location: str, folder: str | None) -> tuple[Source, ...] | InputError:
    try:
        return model_files(digests, path_or_hub(location, folder))
    except InputError as error:
        return error  # remembered too, or a hub that is down would be waited for once per checkpoint


def model_at(digests: Digests, location: str, folder: str | None, running: Running) -> Model:
    files = _fixed_files(digests, location, folder)
    if isinstance(files, InputError):
        raise files.with_traceback(None)
    return _model(files, _chosen_tokenizer(digests, running.tokenizer, folder), running)


@lru_cache(maxsize=16)
def _chosen_tokenizer(digests: Digests, location: str | None, folder: str | None) -> tuple[Source, ...]:
    if location is None:
        return ()
    url = path_or_hub(location, folder, weights=False).removesuffix(f"/{TOKENIZER}")
    if files := find_tokenizer(digests, url):
        return files
    raise InputError(f"tokenizer: there is no {TOKENIZER} in {url}.")


def _checkpoint_files(checkpoint: CheckpointPlan, inside: str) -> tuple[Source, ...]:
    """As they are now, or else as they were before the trainer deleted them."""
    url, inside = checkpoint.checkpoint.url, inside.removeprefix("./").rstrip("/")
    if not checkpoint.checkpoint.is_file and inside not in ("", "."):
        url = f"{url}/{inside}"
    try:
        files = model_files(checkpoint.digests, url)
    except InputError:
        files = checkpoint.record.sources.get("model", ()) if checkpoint.record else ()
        if all(filesystem(file.url).exists(file.url) for file in files):
            raise
        checkpoint.gone.update(files)
    checkpoint.sources["model"] = files
    return files


def _model(files: tuple[Source, ...], tokenizer: tuple[Source, ...], running: Running, gone: bool = False) -> Model:
    graph = files[0]
    own_tokenizer = tuple(file for file in files if file.name in TOKENIZER_FILES)
    config = tuple(file for file in files if file.name == CONFIG)
    weights = tuple(file for file in files[1:] if file not in own_tokenizer + config)
    export = Export(_architecture(graph)) if graph.name == CONFIG and not gone else None
    return Model(graph, weights, (tokenizer or own_tokenizer) + config, running.context, running, export)


def _architecture(source: Source) -> dict[str, Any]:
    config = read_json(source)
    if "quantization_config" in config:
        raise InputError(f"{source.url}: the weights are quantised. Save them in bfloat16, float16 or float32.")
    if not config.get("architectures") or not config.get("model_type"):
        raise InputError(f"{source.url} lacks `architectures` or `model_type`. Save it with save_pretrained().")
    # Other heads find the token that they pool by its id: a classifier by the pad id, CLIP's by the end token's.
    is_generator = config["architectures"][0].endswith(("ForCausalLM", "GPT2LMHeadModel"))
    pads_count = any(family in config["model_type"] for family in PADS_COUNT)
    ignored = INCIDENTAL | (TOKEN_IDS if is_generator and not pads_count else set())
    defaults = LATE_DEFAULTS.get(config["model_type"], {})
    ignored |= {name for name, value in defaults.items() if config.get(name) == value}
    return {name: value for name, value in config.items() if name not in ignored}
