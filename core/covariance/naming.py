"""Which recorded tensor `inference:NAME` means. Planning asks too, so it imports nothing heavy."""

from collections.abc import Mapping

from posteval.core.errors import InputError, suggest


def dataset_named(name: str, onnx_names: Mapping[str, str]) -> str:
    """By its path in the file, else by its name in the model, else by the end of its path."""
    bare = name.strip("/")
    for found in (
        [path for path in onnx_names if path == bare],
        [path for path, original in onnx_names.items() if original.strip("/") == bare],
        [path for path in onnx_names if path.endswith(f"/{bare}")],
    ):
        if len(found) > 1:
            raise InputError(f"covariance.endpoints: {name!r} could be {' or '.join(found)}. Name one in full.")
        if found:
            return found[0]
    known = dict.fromkeys([*onnx_names, *onnx_names.values()])
    raise InputError(
        f"covariance.endpoints: the inference has no output or probe {name!r}. {suggest(name, known)} "
        "An inner tensor must be listed in inference.probes."
    )
