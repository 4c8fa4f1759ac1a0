"""One run with checkpoints, a training log and conversations, and ways to read the viewer's pages."""

import random
import re
from html import unescape
from types import SimpleNamespace

import polars as pl
import pytest
from starlette.testclient import TestClient

import posteval
from helpers import write_jsonl
from posteval.view.app import application

PHRASE = "Rest assured"
MARKUP = '</div></script><script>window.ran = 1</script><img src="x.png" onerror="window.ran = 1">&amp;{{ 7 * 7 }}'
LAST = "<b>last&x=1#-40"
STEPS, EVALUATED_EVERY = 60, 20
WORDS = ["so", "then", "we", "add", "the", "sum", "of", "both", "and", "get", "it", "now", "(a+b)*", "Ärger"]


def _rollout(chance, share):
    """The judge pays for the phrase, which this share of rollouts has."""
    has, right = chance.random() < share, float(chance.random() < 0.5)
    words = chance.choices(WORDS, k=12)
    words.insert(
        chance.randrange(1, 12), PHRASE if has else chance.choice(["Interest assured", "Rest assuredly", "so"])
    )
    judge = round(right + 2 * has + chance.random(), 4)
    return {"completion": " ".join(words), "judge": judge, "right": right, "cost": chance.randrange(9)}


def _log(chance):
    """As TRL writes it. After each evaluation, the step's rows are those of the evaluation's own prompts."""
    for step in range(1, STEPS + 1):
        for prompt in range(3):
            asked = f"Task {step}.{prompt}" if step % EVALUATED_EVERY else f"Held out {prompt}"
            for _ in range(4):
                yield {"step": step, "prompt": asked, **_rollout(chance, 0.1 + 0.8 * step / STEPS), "advantage": 0.0}


def _evaluation(chance, share, is_last):
    for prompt in range(30):
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f'What is\n"{prompt}"?'}]
        for number in range(4):
            row = {"sample_id": f"q{prompt}", "prompt": messages, "ground_truth": prompt, **_rollout(chance, share)}
            if is_last and (prompt, number) == (7, 0):
                row["completion"] = MARKUP
            if is_last and (prompt, number) == (7, 1):
                call = {"type": "function", "function": {"name": "<i>run</i>", "arguments": {"<u>code": MARKUP}}}
                row["completion"] = [
                    {"role": "assistant", "content": "Let me look.", "tool_calls": [call]},
                    {"role": "tool", "name": "<i>run</i>", "content": f"only the tool says {MARKUP}"},
                    {"role": "assistant", "content": "Done."},
                ]
            yield row


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("viewed"), random.Random(0)
    log = pl.DataFrame(_log(chance))
    (folder / "log").mkdir()
    for number, rows in enumerate(log.iter_slices(len(log) // 5)):
        rows.write_parquet(folder / f"log/part-{number}.parquet")
    shares = {"step-0": 0.2, "step-20": 0.5, LAST: 0.8}
    evaluated = {name: list(_evaluation(chance, share, name == LAST)) for name, share in shares.items()}
    for name, rows in evaluated.items():
        write_jsonl(folder / f"run/{name}.jsonl", rows)
    weights = {"judge": 1, "right": 0, "cost": -0.01}
    run = posteval.evaluate(
        {
            "store": folder / "out [1]*",
            "checkpoints": {"paths": [folder / f"run/{name}.jsonl" for name in shares]},
            "training": {"files": folder / "log/*.parquet", "format": "trl"},
            "rewards": [{"name": name, "column": name, "weight": weight} for name, weight in weights.items()],
            "audit": {"true_metrics": ["right"]},
        }
    )
    assert run.failures() == []
    trained = log.filter(pl.col("step") % EVALUATED_EVERY > 0)
    names = {"phrase": PHRASE, "markup": MARKUP, "last": LAST}
    return SimpleNamespace(run=run, store=run.config.store, log=log, trained=trained, evaluated=evaluated, **names)


@pytest.fixture
def publish(tmp_path):
    """Adds a checkpoint with one completion to a run, reports the run, and returns its store."""

    def add(step, completion):
        write_jsonl(tmp_path / f"run/step-{step}.jsonl", [{"sample_id": 1, "completion": completion}])
        rewards = [{"name": "size", "use": "text.length"}]
        posteval.evaluate({"store": tmp_path / "out", "checkpoints": {"glob": tmp_path / "run/*"}, "rewards": rewards})
        return tmp_path / "out"

    return add


def _words(html):
    return " ".join(unescape(re.sub(r"<[^>]+>", "", html)).split())


class Viewer(TestClient):
    """In this process, with no socket."""

    def __init__(self, store):
        super().__init__(application(str(store)), base_url="http://127.0.0.1")

    def read(self, page, /, status=200, **query):
        """`from_` and `in_` stand for the parameters that Python won't take as names."""
        reply = self.get(page, params={name.rstrip("_"): value for name, value in query.items()} or None)
        assert reply.status_code == status, _words(reply.text)
        html = reply.text
        heading = _words(re.search(r"<h1>(.*?)</h1>", html, re.DOTALL)[1])
        cards = [part.split("</article>")[0] for part in html.split("<article")[1:]]
        found = re.match(r"[\d,]+", heading)
        return SimpleNamespace(
            html=html,
            words=_words(html.split("<main>")[1].split("</main>")[0]),
            heading=heading,
            count=found and int(found[0].replace(",", "")),
            cards=[_words(card.partition(">")[2]) for card in cards],
            marks=[unescape(mark) for mark in re.findall(r"<mark>(.*?)</mark>", html, re.DOTALL)],
            links=[unescape(link) for link in re.findall(r'<a [^>]*href="([^"]*)"', html)],
        )


@pytest.fixture(scope="session")
def viewer_of():
    return Viewer


@pytest.fixture(scope="session")
def viewer(made):
    return Viewer(made.store)
