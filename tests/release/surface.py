"""Reading what users see of the installed posteval: its commands, configuration keys, functions and deployments."""

import inspect
import io
import pkgutil
import re
import sys
from contextlib import redirect_stdout, suppress
from importlib import resources
from unittest import mock

import yaml


def help_text(*command):
    from posteval.cli.main import main

    with (
        mock.patch.object(sys, "argv", ["posteval", *command, "--help"]),
        redirect_stdout(io.StringIO()) as printed,
        suppress(SystemExit),
    ):
        main()
    return printed.getvalue()


def flags(*command):
    options = help_text(*command).partition("\nOptions:\n")[2]
    columns = re.findall(r"(?m)^  (-\S+(?: \S+)*)", options)
    return sorted(flag for column in columns for flag in re.findall(r"(?<![\w-])--?\w[\w-]*", column))


def config_keys():
    """Each key, as in "audit.repair.margin", with the values that it may take where they are a fixed few."""
    from posteval.core.config import Config

    schema, keys = Config.model_json_schema(), {}

    def visit(node, key):
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]]
        keys.setdefault(key, []).extend(node.get("enum", ()))
        for name, child in node.get("properties", {}).items():
            visit(child, f"{key}.{name}".lstrip("."))
        for child in (*node.get("anyOf", ()), node.get("items"), node.get("additionalProperties")):
            if isinstance(child, dict):
                visit(child, key)

    visit(schema, "")
    return {key: choices for key, choices in keys.items() if key}


def parameters(path):
    """How the function or class at a path such as "package.module:Class.method" is called. None if it isn't."""
    found = pkgutil.resolve_name(path)
    found = getattr(found, "fn", found)  # a Prefect flow
    if not callable(found):
        return None
    described = {"positional": [], "keyword": [], "required": [], "defaults": {}}
    for name, parameter in inspect.signature(found).parameters.items():
        if name.startswith("_") or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        described["keyword" if parameter.kind is parameter.KEYWORD_ONLY else "positional"].append(name)
        if parameter.default is parameter.empty:
            described["required"].append(name)
        elif isinstance(parameter.default, str | int | float):
            described["defaults"][name] = parameter.default
    return described


def entrypoints():
    deployments = yaml.safe_load((resources.files("posteval.deployments") / "prefect.yaml").read_text())["deployments"]
    return [deployment["entrypoint"] for deployment in deployments]
