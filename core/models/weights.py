"""A model's graph with its own weights. Safetensors are read where they lie, as the graph's external data."""

import json
import re
import shutil
import signal
import subprocess
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper
from safetensors import SafetensorError, safe_open

from posteval.core.errors import IncompleteError, InputError, PostevalError
from posteval.core.listing import first_few
from posteval.core.models.files import WEIGHTS, read_config
from posteval.core.models.graph import Graph, parse, point_at
from posteval.core.models.model import Export, Model, architecture
from posteval.core.store import Artifact, Draft, Store
from posteval.core.store.owners import owned_name

GRAPH = "graph.onnx"
PARAMETERS = "parameters.json"
REFUSED, FAILED = "refused", "failed"
"""Facts of an export: why the architecture can't be exported (PyTorch may still run it), and why the attempt broke."""
FLOATS = {"F32": TensorProto.FLOAT, "F16": TensorProto.FLOAT16, "BF16": TensorProto.BFLOAT16, "F64": TensorProto.DOUBLE}
# Constants that earlier releases of transformers saved among the weights.
OLD_BUFFERS = re.compile(r"(^|\.)(rotary_emb\.inv_freq|position_ids|(attn|attention)\.(masked_)?bias)$")


@dataclass(frozen=True)
class Saved:
    """Where a safetensors file keeps a tensor."""

    name: str
    path: Path
    dtype: str
    shape: list[int]
    offset: int
    length: int

    def content(self) -> np.memmap[Any, np.dtype[np.uint8]]:
        return np.memmap(self.path, np.uint8, "r", self.offset, self.length)


class NotExported(Exception):
    """The architecture has no graph. The message says why."""


def exported_graph(store: Store, model: Model) -> Graph:
    export = _graph_of(store, model.export or Export(architecture(read_config(model.graph))))
    if model.adapter:
        return _adapted_graph(store, model)
    return _bound(export, model.url, saved_in(file.local() for file in model.weights))


def _graph_of(store: Store, job: Export) -> Artifact:
    export = store.make(job)
    if refusal := export.facts.get(REFUSED):
        raise NotExported(f"{job.config['architectures'][0]} can't be exported to ONNX: {refusal}")
    return export


def _adapted_graph(store: Store, model: Model) -> Graph:
    """The weights that the adapter changes lie in a scratch file, which goes when the graph does."""
    from posteval.core.models.merging import write_merged

    scratch = store.scratch / owned_name()  # where `posteval gc` finds it, if this process is killed
    scratch.mkdir(parents=True)
    try:
        merged = write_merged(model, scratch / WEIGHTS)
        base = saved_in(file.local() for file in model.base_weights)
        kept = [tensor for tensor in base if tensor.name.removeprefix("_orig_mod.") in merged.unchanged]
        export = _graph_of(store, Export(architecture(merged.config)))
        graph = _bound(export, model.url, kept + saved_in([scratch / WEIGHTS]))
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    weakref.finalize(graph, shutil.rmtree, scratch, ignore_errors=True)
    return graph


def _bound(export: Artifact, url: str, tensors: Sequence[Saved]) -> Graph:
    graph = Graph(parse(export.path(GRAPH), export.url(GRAPH)), url)
    bind(graph, json.loads(export.path(PARAMETERS).read_bytes()), tensors)
    return graph


def export_architecture(config: Mapping[str, Any], out: Draft) -> None:
    """In a process of its own: tracing patches torch for all threads, and never gives its memory back."""
    if not (find_spec("transformers") and find_spec("onnxscript")):
        raise PostevalError("Hugging Face weights need transformers. Install posteval with its `hf` extra.")
    command = [sys.executable, "-P", "-m", "posteval.core.models.export", str(out.folder)]
    done = subprocess.run(command, input=json.dumps(config), capture_output=True, text=True, check=False)
    if done.returncode == -signal.SIGKILL:
        facts = {REFUSED: "the export was killed, probably for lack of memory"}
    elif done.returncode:
        facts = {FAILED: f"The export of {config['architectures'][0]} failed: {done.stderr.strip()[-500:]}"}
    else:
        facts = json.loads(done.stdout.splitlines()[-1])
    if FAILED in facts:
        raise InputError(facts[FAILED])
    if REFUSED in facts:
        shutil.rmtree(out.folder)
        out.folder.mkdir()
    out.facts.update(facts)


def bind(graph: Graph, parameters: Mapping[str, Any], tensors: Sequence[Saved]) -> None:
    """Give an exported graph a checkpoint's weights. Every one must be there, and no other."""
    saved: dict[str, Saved] = {}
    for tensor in tensors:
        if saved.setdefault(_plain_name(tensor.name, parameters["prefix"]), tensor) is not tensor:
            raise InputError(f"{graph.url} holds the weight {tensor.name} twice. Save it again, to an empty folder.")
    chosen, missing = {}, []
    for name, parameter in parameters["weights"].items():
        aliases = dict.fromkeys(_plain_name(alias, parameters["prefix"]) for alias in parameter["saved_as"])
        if copies := [saved.pop(alias) for alias in aliases if alias in saved]:
            chosen[name] = _checked(graph.url, copies, parameter["shape"])
        else:
            missing.append(parameter["saved_as"][0])
    unused = [
        t.name for t in saved.values() if not any(re.search(p, t.name) for p in (OLD_BUFFERS, *parameters["ignored"]))
    ]
    if missing or unused:
        raise misfit(graph.url, missing, unused)
    casts = []
    for initializer in graph.proto.graph.initializer:
        if initializer.name in chosen:
            tensor = chosen[initializer.name]
            point_at(initializer, str(tensor.path), tensor.offset, tensor.length)
            if initializer.data_type != FLOATS[tensor.dtype]:  # ONNX Runtime folds the cast as it loads
                name = initializer.name
                casts.append(helper.make_node("Cast", [f"{name}/saved"], [name], to=initializer.data_type))
                initializer.name, initializer.data_type = f"{name}/saved", FLOATS[tensor.dtype]
    for cast in casts:
        graph.proto.graph.node.insert(0, cast)
    graph.attach({str(tensor.path): tensor.path for tensor in tensors})


def misfit(url: str, missing: list[str], unused: list[str]) -> InputError:
    ways = {"lack": missing, "have left over": unused}
    faults = [f"{what} {first_few(names, 4)}" for what, names in ways.items() if names]
    return InputError(
        f"The weights in {url} don't fit its config.json: they {' and '.join(faults)}. "
        "Save the whole model, unwrapped and with any adapter merged, with save_pretrained()."
    )


def saved_in(files: Iterable[Path]) -> list[Saved]:
    return [tensor for file in files for tensor in _header(file)]


def _header(path: Path) -> list[Saved]:
    """The library checks the file, but doesn't tell where a tensor lies."""
    try:
        with safe_open(path, "numpy"), path.open("rb") as stream:
            size = int.from_bytes(stream.read(8), "little")
            entries = json.loads(stream.read(size))
    except SafetensorError as error:
        raise IncompleteError(f"{path} is not a whole safetensors file: {error}. Save it again.") from None
    entries.pop("__metadata__", None)
    return [
        Saved(name, path, entry["dtype"], entry["shape"], 8 + size + start, stop - start)
        for name, entry in entries.items()
        for start, stop in [entry["data_offsets"]]
    ]


def _plain_name(name: str, prefix: str) -> str:
    """Without what differs between ways of saving one model: torch.compile's wrapper, the base model's prefix."""
    name = name.removeprefix("_orig_mod.").removeprefix(f"{prefix}.")
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def _checked(url: str, copies: list[Saved], shape: list[int]) -> Saved:
    first = copies[0]
    if first.shape != shape:
        raise InputError(f"{url}: the weight {first.name} is {first.shape}, where its config.json calls for {shape}.")
    if first.dtype not in FLOATS:
        raise InputError(f"{url}: the weight {first.name} is {first.dtype}. Save it in bfloat16, float16 or float32.")
    for copy in copies[1:]:
        if not np.array_equal(first.content(), copy.content()):
            raise InputError(
                f"{url}: config.json ties {copy.name} to {first.name}, but they differ. "
                "If they were trained separately, set tie_word_embeddings to false there."
            )
    return first
