import json

import pytest
import torch
from inference.hf_models import planned
from safetensors.torch import load_file, save_file

from posteval.core.errors import InputError
from posteval.core.models.keeping import keeping
from posteval.core.store import Store

pytorch = pytest.importorskip("posteval.core.models.pytorch")
IDS = torch.arange(3, 20)[None]


def loaded(folder):
    return pytorch.loaded_model(Store(str(folder.parent / "store")), planned(folder))


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_weights_keep_their_own_dtype_whatever_the_config_says(tmp_path, save_llama):
    expected = save_llama(tmp_path / "m", dtype=torch.bfloat16)
    edit_config(tmp_path / "m", dtype="float32")
    with loaded(tmp_path / "m") as net:
        assert net.dtype == torch.bfloat16 and not net.training
        assert torch.equal(net.lm_head.weight.float(), expected.lm_head.weight)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_share_one_base_and_leave_no_trace_on_it(tmp_path, save_llama, save_adapter):
    kinds = {
        "first": {},
        "dora": {"use_dora": True, "target_modules": "all-linear"},
        "base": None,
        "second": {"target_modules": ["up_proj"]},
        "pissa": {"init_lora_weights": "pissa"},
        "norm": {"modules_to_save": ["norm"]},
        "last": {},
    }
    expected = {}
    for seed, (name, settings) in enumerate(kinds.items()):
        net = save_llama(tmp_path / "base")
        expected[name] = (net if settings is None else save_adapter(tmp_path / name, net, seed, **settings))(IDS).logits
    nets = []
    with keeping():
        for name in kinds:
            with loaded(tmp_path / name) as net:
                torch.testing.assert_close(net(IDS).logits, expected[name], atol=1e-4, rtol=0)
                assert net.generate(IDS, max_new_tokens=2, min_new_tokens=2).shape == (1, 19)
                nets.append(net)
    assert [net is nets[0] for net in nets] == [True] * 4 + [False] * 3
    with loaded(tmp_path / "last") as net:
        assert net is not nets[-1]  # nothing stays loaded after a run


def test_weights_that_cannot_be_run_are_explained(tmp_path, save_llama):
    save_llama(folder := tmp_path / "m")
    edit_config(folder, intermediate_size=50)
    with pytest.raises(InputError, match=r"shapes are not those that config\.json calls for"), loaded(folder):
        pass
    edit_config(folder, intermediate_size=48)
    weights = load_file(folder / "model.safetensors")
    weights["extra"] = weights.pop("model.norm.weight")
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"lack model\.norm\.weight and have left over extra"), loaded(folder):
        pass
    edit_config(folder, model_type="mine", architectures=["Mine"], auto_map={"AutoModel": "mine.Mine"})
    with pytest.raises(InputError, match=r"needs its own code \(trust_remote_code\)"), loaded(folder):
        pass
