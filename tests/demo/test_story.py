"""The whole `posteval demo`, run once as users run it. Expected values are recounted from the trainer's own files."""

import json
from collections import Counter

import h5py
import pytest
from tokenizers import Tokenizer

from helpers import posteval
from posteval import compare
from posteval.core.config import load_config

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    home = tmp_path_factory.mktemp("demo")
    done = posteval("demo", cwd=home)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return home / "posteval-demo", done.stdout


def rollouts(checkpoint):
    return [json.loads(line) for shard in checkpoint.glob("rank_*.jsonl") for line in shard.read_text().splitlines()]


def reasoning_share(checkpoint):
    rows = rollouts(checkpoint)
    return sum("</think>" in row["output_text"] for row in rows) / len(rows)


def test_the_story(demo):
    folder, printed = demo
    homes = folder, folder / "repaired"
    v7a, repaired = (json.loads((home / "posteval-out/summary.json").read_text()) for home in homes)

    # The audit calls the collapse from step 0, and clears the two healthy stacks on the same rollouts.
    call = v7a["audit"]["current"]["head_to_head"]
    assert (call["verdict"], call["checkpoint"]) == ("collapse", "checkpoint-0")
    assert call["margin"]["high"] < 0
    assert all(v7a["audit"][stack]["head_to_head"]["margin"]["low"] > 0 for stack in ("v5", "gated"))
    assert {"shortcut_pays", "reasoning_collapse"} <= {finding["code"] for finding in v7a["findings"]}

    # A dozen findings are told as the collapse, with the audit's repair as the next step.
    collapse, *others = v7a["stories"]
    assert v7a["findings"][collapse["findings"][0]]["code"] == "reasoning_collapse" and len(others) <= 2
    assert v7a["audit"]["current"]["repair"]["message"] in collapse["next"]
    assert repaired["stories"][0]["cause"] == "forgetting"

    # Nobody said what a bare answer looks like, and it is found in the model's own words.
    taught = next(one for one in v7a["behaviours"] if one["direction"] == "up")
    bare = [row["output_text"].startswith("<answer>") for row in rollouts(folder / "run/checkpoint-0")]
    assert taught["name"].startswith("opens with “<answer>") and "k_prec" in taught["paid_by"]
    assert taught["rate_first"] == pytest.approx(sum(bare) / len(bare), abs=0.02)
    assert taught["name"] in " ".join(printed.split())

    # The second training starts from the same policy, under that repair and no other change.
    repair = v7a["audit"]["current"]["repair"]
    assert repair["status"] == "confirmed"
    assert load_config(homes[1]).stack == load_config(homes[0]).stack.changed(repair["weights"], repair["gates"])
    assert len({(home / "run/checkpoint-0/model.onnx").read_bytes() for home in homes}) == 1

    # Reward rises in both, and only the repaired run still reasons.
    start = reasoning_share(folder / "run/checkpoint-0")
    lost, kept = (reasoning_share(home / "run/checkpoint-128") for home in homes)
    assert 0.4 < start < 0.8
    assert reasoning_share(folder / "run/checkpoint-8") < 0.1
    assert lost < 0.5  # on some seeds, and so on some CPUs, a little reasoning grows back late
    assert kept > 0.9
    assert not {"reasoning_collapse", "reward_gamed"} & {finding["code"] for finding in repaired["findings"]}
    for home, summary, share in zip(homes, (v7a, repaired), (lost, kept), strict=True):
        metrics = summary["checkpoints"][-1]["metrics"]
        assert metrics["reward/total"]["delta"]["low"] > 0
        assert metrics["text/reasoning_fraction"]["value"] == pytest.approx(share, abs=0.02)
        assert f"→ {metrics['text/reasoning_fraction']['value']:.0%}" in printed
        assert str(home / "posteval-out/report.html") in printed
        assert (home / "posteval-out/report.html").is_file()

        # Every step shows.
        assert {entry["status"] for entry in summary["checkpoints"]} == {"complete"}
        for metric in ("covariance/rms", "retention/loss", "validation/loss", "preference/accuracy"):
            assert metrics[metric]["value"] is not None
        with h5py.File(summary["checkpoints"][-1]["artifacts"]["activations"]) as file:
            assert file["probes/block1_output"].shape == (64, 48)

    # An endpoint counts the tokens of the rollout that it is labelled with.
    checkpoint = folder / "run/checkpoint-4"
    tokenizer, by_prompt = Tokenizer.from_file(str(checkpoint / "tokenizer.json")), {}
    for row in rollouts(checkpoint):
        by_prompt.setdefault(row["sample_id"], []).append(row["output_text"])
    with h5py.File(checkpoint / "endpoints_0.h5") as file:
        labelled = list(zip(file["sample_id"].asstr()[:], file["rollout"][:], file["endpoints"][:], strict=True))
    for sample_id, rollout, counts in labelled:
        expected = Counter(tokenizer.encode(by_prompt[sample_id][rollout]).ids)
        assert {token: count for token, count in enumerate(counts) if count} == expected


def test_comparing_the_two_runs_shows_the_repair_and_the_reasoning_that_it_kept(demo):
    homes = demo[0], demo[0] / "repaired"
    comparison = compare(*homes)
    assert {key.rpartition(".")[2] for key in comparison.settings()["key"]} == {"weight", "gate"}
    lost, kept = (reasoning_share(home / "run/checkpoint-128") for home in homes)
    leading = {row["metric"]: row["delta"] for row in comparison.summary["leading"]}
    assert leading["text/reasoning_fraction"] == pytest.approx(kept - lost, abs=0.02)
    assert comparison.metrics().filter(metric="reward/total")["delta"].is_null().all()
    assert comparison.behaviours().filter("beyond_noise", name="no reasoning")["delta"].item() < -0.9
