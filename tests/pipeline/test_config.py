from importlib.resources import files

import pytest

from helpers import write_config
from posteval.core.config import load_config
from posteval.core.errors import InputError

REWARD = '[[rewards]]\nname = "a"\nuse = "math.numeric"\n'


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('stor = "x"', "unknown key 'stor'. Did you mean 'store'"),
        (REWARD + "wieght = 2", r"rewards\[0\]: unknown key 'wieght'. Did you mean 'weight'"),
        (REWARD + "options = { tolerence = 1 }", "Did you mean 'tolerance'"),
        (REWARD + "weight = nan", r"rewards\[0\]\.weight: .*finite"),
        (REWARD + 'model = "m"', "exactly one of"),
        (REWARD + REWARD, "two rewards are named 'a'"),
        (REWARD + 'gate = "a"', "cycle"),
        (REWARD + "[stacks.s]\nweights = { b = 1 }", "stacks.s: no reward is named 'b'"),
        (REWARD.replace("numeric", "numerik"), "Did you mean 'math.numeric'"),
        (REWARD.replace('"a"', '"total"'), "another name"),
        ('[advantage]\nestimator = "grpo"', "advantage.estimator: .*'trl'.*not 'grpo'"),
        ("[checkpoints]", "either `glob` or `paths`"),
        ('[[checks]]\nmetric = "m"', "needs `max_drop`"),
        ("name = ", "not valid TOML"),
    ],
)
def test_a_mistake_is_named_with_its_fix(tmp_path, text, reason):
    with pytest.raises(InputError, match=f"posteval.toml.*{reason}"):
        load_config(write_config(tmp_path, text))


def test_paths_start_at_the_file_as_windows_saves_it(tmp_path):
    (tmp_path / "posteval.toml").write_bytes('\ufeff[checkpoints]\r\nglob = "../run/*"\r\n'.encode())
    config = load_config(tmp_path)
    assert (config.store, config.checkpoints.glob) == (f"{tmp_path}/posteval-out", f"{tmp_path.parent}/run/*")


@pytest.mark.parametrize("name", ["trl", "verl", "diffusion", "lc0"])
def test_the_example_configurations_load(name):
    assert load_config(str(files("posteval.deployments") / f"examples/{name}.toml")).name == name
