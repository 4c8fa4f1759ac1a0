"""Export one Hugging Face architecture to ONNX, and verify it against torch.

Run as a process, with config.json on standard input and a folder as its argument. The weights are random, so
no checkpoint's faults can fail the export that all of them share, and none stays in the graph.
"""

import json
import sys
import tempfile
from collections import Counter
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from onnxscript import ir
from transformers.core_model_loading import revert_weight_conversion

from posteval.core.errors import InputError
from posteval.core.models.graph import MODULES, Graph, parse
from posteval.core.models.session import Session
from posteval.core.models.settings import Running
from posteval.core.models.text import LONGEST_WINDOW
from posteval.core.models.weights import GRAPH, PARAMETERS, REFUSAL, bind, saved_in

HEADS = ("logits", "last_hidden_state", "pooler_output")
TOLERANCE = 1e-4
"""Of the largest value in an output."""
TRACED_SHAPE = (2, 13)
# Other than the traced one, since tracing can freeze an axis. An axis of 1 is a case of its own.
VERIFIED_SHAPES = ((1, 1), (1, 5), (3, 29))
VERIFIED_LENGTH = 272
"""Beyond the chunks of up to 256 tokens that recurrent layers loop over: tracing freezes their number."""


class Traced(torch.nn.Module):
    """Returns a model's heads, and each module's hidden states so that they get the module's name."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.net = model

    def named_results(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        seen: list[tuple[str, torch.Tensor | None]] = []
        hooks = [
            module.register_forward_hook(lambda _, __, result, name=name: seen.append((name, _hidden_states(result))))
            for name, module in self.net.named_modules()
            if name and not isinstance(module, torch.nn.Dropout) and module is not self.net.get_output_embeddings()
        ]
        try:
            output = self.net(**inputs)
        finally:
            for hook in hooks:
                hook.remove()
        results = {name: output[name] for name in HEADS if name in output}
        calls = Counter(name for name, _ in seen)
        for name, state in seen:
            if calls[name] == 1 and state is not None:
                results.setdefault(name, state)
        return results

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(self.named_results(inputs).values())


def _hidden_states(result: Any) -> torch.Tensor | None:
    """A copy: a tensor can have only one name, and the model may go on to change this one in place."""
    state = result[0] if isinstance(result, tuple) and result else result
    return state.clone() if isinstance(state, torch.Tensor) and state.ndim == 3 and state.is_floating_point() else None


def random_model(settings: dict[str, Any]) -> transformers.PreTrainedModel:
    name = settings["architectures"][0].removeprefix("FSDP")  # FSDP2 renames the class that it wraps
    if settings["model_type"] not in transformers.CONFIG_MAPPING or not hasattr(transformers, name):
        raise InputError(
            f"transformers {transformers.__version__} doesn't know it, and a model's own code is never run"
        )
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    if config.is_encoder_decoder:
        raise InputError("it is an encoder-decoder")
    config.use_cache = config.get_text_config().use_cache = False
    # A language model's own pad id is no part of its architecture, and its class's default can be out of range.
    if (getattr(config, "pad_token_id", None) or 0) >= settings.get("vocab_size", inf):
        config.pad_token_id = settings.get("pad_token_id", 0)
    torch.manual_seed(0)
    model = getattr(transformers, name)._from_config(config, attn_implementation="eager", dtype=torch.float32)
    if name.endswith("ForSequenceClassification") and getattr(config, "pad_token_id", None) is None:
        model.config.pad_token_id = -1  # without one, a decoder's classifier refuses batches
    for module in model.modules():
        # It changes only beyond max_position_embeddings, which no window passes, by a branch that can't be traced.
        if getattr(module, "rope_type", None) == "dynamic":
            module.rope_type = "default"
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
    if getattr(config, "type_vocab_size", 0) > 1:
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
            raise InputError(f"transformers rearranges weights such as {name} as it loads them")
        weights[same[0]]["saved_as"].insert(0, name)
    # Integer buffers are no weights: they stay in the graph.
    constants = [name for name in weights if not state[name].is_floating_point()]
    return {
        "prefix": model.base_model_prefix,
        "weights": {name: weight for name, weight in weights.items() if name not in constants},
        "ignored": [*sorted(model._keys_to_ignore_on_load_unexpected or ()), *constants],
    }


def trace(model: transformers.PreTrainedModel, parameters: dict[str, Any]) -> onnx.ModelProto:
    traced, inputs = Traced(model).eval(), example(model, *TRACED_SHAPE)
    names = list(traced.named_results(inputs))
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
        session = Session(graph, Running(device="cpu"))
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


def main(folder: Path) -> None:
    try:
        model = random_model(json.load(sys.stdin, object_hook=special_float))
        parameters = describe_parameters(model)
        onnx.save_model(trace(model, parameters), folder / GRAPH)
        (folder / PARAMETERS).write_text(json.dumps(parameters), encoding="utf-8")
        difference = verify(model, parameters, folder)
    except Exception as error:
        cause = error.__cause__ or error  # the exporter wraps what went wrong in pages of advice
        (folder / REFUSAL).write_text(str(cause).strip().partition("\n")[0] or repr(cause), encoding="utf-8")
        raise
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    print(json.dumps({"difference_from_torch": difference, **versions}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
