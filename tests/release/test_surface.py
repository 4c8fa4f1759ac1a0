"""The commands, flags, configuration keys and documented functions of release a490007 are all still there.

The fields of the summary and the columns of the tables are checked in test_old_store.py.
"""

import json
import pkgutil
from pathlib import Path

import pytest
from release import surface

from helpers import write_config
from posteval.core.config import load_config

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())
CHOICES = {key: choices for key, choices in RELEASED["config_keys"].items() if choices}

# A table's header, with the keys that it can't do without.
TABLES = {
    "checks": '[[checks]]\nmetric = "reward/total"\nmin = 0',
    "covariance": '[covariance]\nendpoints = "endpoints.h5"',
    "preference": '[preference]\npairs = "pairs.jsonl"',
    "rewards": '[[rewards]]\nname = "own"\nuse = "own.py:score"',
    "stacks": "[stacks.other]",
}


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags(command):
    assert set(RELEASED["flags"][command]) - set(surface.flags(*command.split())) == set()


def test_every_configuration_key_is_still_known():
    assert RELEASED["config_keys"].keys() - surface.config_keys().keys() == set()


@pytest.mark.parametrize("key", CHOICES)
def test_a_setting_keeps_its_choices(key, tmp_path):
    table, _, name = key.partition(".")
    for choice in CHOICES[key]:
        value = [choice] if key == "audit.shortcuts" else choice
        lines = [TABLES.get(table, f"[{table}]"), f"{name} = {json.dumps(value)}"]
        if choice == "threshold":
            lines.append("zero_signal_atol = 0.1")
        config = load_config(write_config(tmp_path, "\n".join(lines)))
        assert json.dumps(choice) in config.model_dump_json(exclude_unset=True)


@pytest.mark.parametrize("use", RELEASED["rewards"])
def test_a_built_in_reward_keeps_its_name_and_options(use, tmp_path):
    options = RELEASED["rewards"][use]
    lines = ["[[rewards]]", 'name = "one"', f'use = "{use}"']
    lines += [f"options.{name} = {json.dumps(value)}" for name, value in options.items()]
    (reward,) = load_config(write_config(tmp_path, "\n".join(lines))).rewards
    assert (reward.use, reward.options) == (use, options)


@pytest.mark.parametrize("path", RELEASED["python"])
def test_a_documented_name_is_called_as_before(path):
    released, now = RELEASED["python"][path], surface.parameters(path)
    if released is None:  # a property
        assert now is None
        return
    assert now["positional"][: len(released["positional"])] == released["positional"]
    assert set(released["keyword"]) <= {*now["positional"], *now["keyword"]}
    assert set(now["required"]) <= set(released["required"])
    assert released["defaults"].items() <= now["defaults"].items()


@pytest.mark.parametrize("entrypoint", RELEASED["entrypoints"])
def test_a_deployment_keeps_its_flow(entrypoint):
    from prefect import Flow

    assert entrypoint in surface.entrypoints()
    assert isinstance(pkgutil.resolve_name(entrypoint), Flow)
