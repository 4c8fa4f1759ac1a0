"""Which of a model's tensors are recorded, and under what names in the HDF5 file."""

import re
from collections.abc import Sequence

from posteval.core.errors import InputError
from posteval.core.inference.settings import LAYERS
from posteval.core.models.graph import LOGITS, LOGPROBS, Graph, select

LC0_INPUT = "/input/planes"
LC0_HEADS = {"/output/policy": "policy", "/output/wdl": "wdl", "/output/value": "value_head", "/output/mlh": "mlh"}


def lc0_heads(graph: Graph) -> dict[str, str]:
    """Dataset by output, for a Leela Chess Zero network; empty for any other."""
    if LC0_INPUT not in [value.name for value in graph.inputs]:
        return {}
    if "/output/policy" not in graph.outputs:
        raise InputError(
            f"{graph.url} takes {LC0_INPUT} as an lc0 network does, but has no /output/policy, only "
            f"{', '.join(graph.outputs)}. Convert it again with `lc0 leela2onnx`."
        )
    unused = "/output/value" if "/output/wdl" in graph.outputs else None
    return {output: name for output, name in LC0_HEADS.items() if output in graph.outputs and output != unused}


def datasets_for(graph: Graph, outputs: Sequence[str] | None, probes: Sequence[str]) -> dict[str, str]:
    """ONNX name by dataset, in graph order. `outputs` of None means all but a decoder's cache."""
    heads, tensors = lc0_heads(graph), list(graph.tensors())
    if outputs is None:
        kept = [name for name in graph.outputs if not name.startswith(("present.", "present_"))]
    else:
        aliases = {name: output for output, name in heads.items()}
        aliases |= {LOGITS: LOGPROBS} if LOGPROBS in graph.outputs else {}
        kept = select((aliases.get(name, name) for name in outputs), graph.outputs, "output", graph.url)
    if LAYERS in probes and LAYERS not in tensors:
        probes = [*(name for name in probes if name != LAYERS), *_layers(graph)]
    probed = [name for name in select(probes, tensors, "tensor", graph.url) if name in probes or name not in kept]
    wanted = [(heads.get(name) or _below("outputs", name), name) for name in kept]
    wanted += [(_below("probes", name), name) for name in probed]
    if not wanted:
        raise InputError("inference.outputs is empty and there are no probes, so there is nothing to record.")
    order = {name: place for place, name in enumerate(tensors)}
    groups = {path[:end] for path, _ in wanted for end, letter in enumerate(path) if letter == "/"}
    datasets: dict[str, str] = {}
    for path, name in sorted(wanted, key=lambda pair: order.get(pair[1], len(order))):
        # HDF5 can't have a dataset a/b beside a/b/c, and "/a" and "a" are two tensors.
        while path in groups or path in datasets:
            path += "_"
        datasets[path] = name
    return datasets


def _layers(graph: Graph) -> list[str]:
    """The modules of a list that is in no other list, as `model.layers.7` and `transformer.h.7` are."""
    if layers := [name for name in graph.modules or () if re.fullmatch(r"([^.0-9][^.]*\.)+[0-9]+", name)]:
        return layers
    raise InputError(
        f'{graph.url}: probes = "{LAYERS}" finds layers only in Hugging Face weights. Name the tensors, which '
        "`posteval probes` lists, or leave `probes` out."
    )


def _below(group: str, name: str) -> str:
    return "/".join([group, *([part for part in name.split("/") if part not in ("", ".")] or ["_"])])
