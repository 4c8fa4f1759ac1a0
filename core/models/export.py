"""Export one Hugging Face architecture to ONNX, and verify it against torch.

Run as a process, with config.json on standard input and a folder as its argument. The weights are random, so
no checkpoint's faults can fail the export that all of them share, and none stays in the graph.
"""

import json
import sys
import tempfile
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from onnxscript import ir
from safetensors import SafetensorError
from transformers.core_model_loading import revert_weight_conversion

from posteval.core import gpus
from posteval.core.errors import InputError
from posteval.core.memory import machine_bytes
from posteval.core.models.graph import MODULES, Graph, parse
from posteval.core.models.pretrained import model_class
from posteval.core.models.session import OnnxSession
from posteval.core.models.settings import Running
from posteval.core.models.states import HEADS, allow_batches, input_names, named_results
from posteval.core.models.text import LONGEST_WINDOW
from posteval.core.models.weights import FAILED, GRAPH, PARAMETERS, REFUSED, bind, saved_in

TOLERANCE = 1e-4
"""Of the largest value in an output."""
TRACED_SHAPE = (2, 13)
# Other than the traced one, since tracing can freeze an axis. An axis of 1 is a case of its own.
VERIFIED_SHAPES = ((1, 1), (1, 5), (3, 29))
VERIFIED_LENGTH = 272
"""Beyond the chunks of up to 256 tokens that recurrent layers loop over: tracing freezes their number."""
LOADING_PEAK = 2.5
"""Times the weights' size in float32, in main memory."""
MOST_OF_A_GPU = 0.75


class Traced(torch.nn.Module):
    """Returns a model's heads, and each module's hidden states so that they get the module's name."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.net = model

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(named_results(self.net, inputs).values())


def _built(settings: dict[str, Any]) -> transformers.PreTrainedModel:
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    if config.is_encoder_decoder:
        raise InputError("it is an encoder-decoder")
    config.use_cache = config.get_text_config().use_cache = False
    # A language model's own pad id is no part of its architecture, and its class's default can be out of range.
    if (getattr(config, "pad_token_id", None) or 0) >= settings.get("vocab_size", inf):
        config.pad_token_id = settings.get("pad_token_id", 0)
    return model_class(settings)._from_config(config, attn_implementation="eager", dtype=torch.float32)


def require_worth_trying(settings: dict[str, Any]) -> None:
    """Refuse a model that clearly won't export, before any memory is spent on its weights."""
    with torch.device("meta"):
        model = _built(settings)
    size = 4 * model.num_parameters()
    if LOADING_PEAK * size > machine_bytes():
        raise InputError(f"it takes {size / 1e9:.1f} GB in float32, too much for this machine's memory")
    if size > MOST_OF_A_GPU * max((gpu.memory or inf for gpu in gpus.present()), default=inf):
        raise InputError(f"it takes {size / 1e9:.1f} GB in float32, too much for this machine's GPU")
    # `verify` would find this too, but only after minutes of tracing.
    if any(type(module).__name__.endswith("GatedDeltaNet") for module in model.modules()):
        raise InputError(
            "its linear attention loops over chunks of tokens, and an export would work for only one number of chunks"
        )
    shapes = {tensor.shape for tensor in model.state_dict().values()}
    for name, tensor in revert_weight_conversion(model, dict(model.state_dict())).items():
        if tensor.shape not in shapes:
            raise _rearranged(name)


def _rearranged(name: str) -> InputError:
    return InputError(f"transformers rearranges weights such as {name} as it loads them")


def random_model(settings: dict[str, Any]) -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    model = _built(settings)
    allow_batches(model)
    for module in model.modules():
        # It changes only beyond max_position_embeddings, which no window passes, by a branch that can't be traced.
        if getattr(module, "rope_type", None) == "dynamic":
            vars(module)["rope_type"] = "default"
    for parameter in model.eval().requires_grad_(False).parameters():
        if parameter.ndim == 1:  # norms and biases start all alike, which would hide a mix-up
            parameter += 0.1 * torch.randn_like(parameter)
        parameter.copy_(parameter.bfloat16())
    return model


def example(model: transformers.PreTrainedModel, rows: int, length: int) -> dict[str, torch.Tensor]:
    """The last of several rows is padded."""
    config = model.config.get_text_config()
    length = min(length, getattr(config, "max_position_embeddings", length + 2) - 2)
    ids = torch.randint(config.vocab_size, (rows, length))
    mask = torch.ones_like(ids)
    if rows > 1:
        mask[-1, length // 2 :] = 0
    inputs = {"input_ids": ids, "attention_mask": mask}
    if "token_type_ids" in input_names(model):
        inputs["token_type_ids"] = torch.randint_like(ids, 2)
    return inputs


def describe_parameters(model: transformers.PreTrainedModel) -> dict[str, Any]:
    """Each weight's shape, and the names that a checkpoint may save it under: tied weights have several."""
    state = model.state_dict()
    names: dict[int, list[str]] = {}
    for name, tensor in state.items():
        names.setdefault(tensor.data_ptr(), []).append(name)
    weights = {same[0]: {"shape": list(state[same[0]].shape), "saved_as": list(same)} for same in names.values()}
    for name, tensor in revert_weight_conversion(model, dict(state)).items():
        same = names.get(tensor.data_ptr())
        if not same or tensor.shape != state[same[0]].shape or not tensor.is_contiguous():
            raise _rearranged(name)
        weights[same[0]]["saved_as"].insert(0, name)
    # Integer buffers are not weights: they stay in the graph.
    constants = [name for name in weights if not state[name].is_floating_point()]
    return {
        "prefix": model.base_model_prefix,
        "weights": {name: weight for name, weight in weights.items() if name not in constants},
        "ignored": [*sorted(model._keys_to_ignore_on_load_unexpected or ()), *constants],
    }


def trace(model: transformers.PreTrainedModel, parameters: dict[str, Any]) -> onnx.ModelProto:
    traced, inputs = Traced(model).eval(), example(model, *TRACED_SHAPE)
    names = list(named_results(model, inputs))
    free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    program = torch.onnx.export(
        traced,
        kwargs={"inputs": inputs},
        input_names=list(inputs),
        output_names=names,
        dynamic_shapes={"inputs": dict.fromkeys(inputs, free)},
        optimize=False,  # which would fold weights into nameless constants
        verbose=False,
    )
    assert program is not None
    graph = program.model.graph
    owners = {alias: name for name, weight in parameters["weights"].items() for alias in weight["saved_as"]}
    kept: dict[str, ir.Value] = {}
    for value in list(graph.initializers.values()):
        if owner := owners.get(str(value.name).removeprefix("net.")):
            graph.initializers.pop(str(value.name))
            if kept.setdefault(owner, value) is not value:
                value.replace_all_uses_with(kept[owner])
    for name, value in kept.items():
        shape = ir.Shape(parameters["weights"][name]["shape"])
        value.name = name
        value.const_value = ir.ExternalTensor("unbound", 0, 0, ir.DataType.FLOAT, shape=shape, name=name)
        graph.register_initializer(value)
    proto = ir.to_proto(program.model)
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, most of the file
    del proto.graph.value_info[:]
    heads = [value for value in proto.graph.output if value.name in HEADS]
    if not heads:
        raise InputError(f"it gives none of {', '.join(HEADS)}")
    del proto.graph.output[len(heads) :]
    proto.metadata_props.add(key=MODULES, value=json.dumps(names[len(heads) :]))
    return proto


def verify(model: transformers.PreTrainedModel, parameters: dict[str, Any], folder: Path) -> float:
    """The largest relative difference from torch, with the weights saved and read as a checkpoint's are."""
    # A sliding window shows only in a text that is longer than it.
    window = getattr(model.config.get_text_config(), "sliding_window", None) or 0
    longest = max(VERIFIED_LENGTH, window + 16 if window < LONGEST_WINDOW else 0)
    examples = [example(model, *shape) for shape in (*VERIFIED_SHAPES, (1, longest))]
    graph = Graph(parse(folder / GRAPH, GRAPH), "the exported graph")
    expected = [{name: output[name].numpy() for name in graph.outputs} for output in (model(**e) for e in examples)]
    worst = 0.0
    with tempfile.TemporaryDirectory(dir=folder) as saved:
        model.to(torch.bfloat16).save_pretrained(saved)
        model.to("meta")  # makes room for ONNX Runtime's copy
        bind(graph, parameters, saved_in(sorted(Path(saved).glob("*.safetensors"))))
        graph.keep(graph.outputs)
        session = OnnxSession(graph, Running(device="cpu"))
        for inputs, wanted in zip(examples, expected, strict=True):
            for name, got in session.run({name: tensor.numpy() for name, tensor in inputs.items()}).items():
                difference = float(np.abs(got - wanted[name]).max() / np.abs(wanted[name]).max())
                if not difference <= TOLERANCE:
                    raise InputError(
                        f"on {inputs['input_ids'].shape[1]} tokens, the graph's {name} differs from torch's by "
                        f"{difference:.1e} of its range"
                    )
                worst = max(worst, difference)
    return worst


def special_float(entry: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    return float(entry["__float__"]) if set(entry) == {"__float__"} else entry


def export(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The facts of the export. A refusal is stored permanently, so a broken installation or disk must not cause one."""
    try:
        model_class(settings)
    except InputError as error:
        return {FAILED: str(error)}
    try:
        require_worth_trying(settings)
        model = random_model(settings)
        parameters = describe_parameters(model)
        onnx.save_model(trace(model, parameters), folder / GRAPH)
        (folder / PARAMETERS).write_text(json.dumps(parameters), encoding="utf-8")
        return {"difference_from_torch": verify(model, parameters, folder)}
    except Exception as error:
        cause = error.__cause__ or error  # the exporter wraps what went wrong in pages of advice
        if isinstance(cause, OSError | ImportError | SafetensorError):
            raise
        return {REFUSED: str(cause).strip().partition("\n")[0].rstrip(".")[:300] or repr(cause)}


if __name__ == "__main__":
    facts = export(json.load(sys.stdin, object_hook=special_float), Path(sys.argv[1]))
    print(json.dumps(facts | {"torch": torch.__version__, "transformers": transformers.__version__}))
