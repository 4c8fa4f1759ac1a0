"""Scoring text with SmolLM2-135M, against transformers; and what a second checkpoint costs.

The text is the first paragraphs of WikiText-2's validation set, with their headings. The transformers loop is the
usual one: batches of 8 in file order, padded to the longest, in float32 under inference mode, with a log-softmax
and a gather. The same loop over texts sorted by length stands beside it. All three start from text and end with
per-token log-probabilities, which are checked against each other. Loading is in none of them.

"Ready" runs from a folder of safetensors to a model that can score, with an empty store: for SmolLM2-135M the export
and its verification too, for SmolLM2-135M-Instruct only its own weights. Hashing the files is in both.
"""

import tempfile
import time
from functools import partial

import numpy as np

from benchmarks.harness import DATA, best_of, report
from posteval.core.config.inference import Running
from posteval.core.errors import InputError
from posteval.core.inference.files import path_or_hub
from posteval.core.inference.language import LanguageModel, open_language_model
from posteval.core.plan.models import model_at
from posteval.core.store import Store
from posteval.core.store.sources import Digests

CORPUS = DATA / "text" / "wikitext-2-valid.txt"
MODELS = ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
TEXTS = 48


def ready(store: Store, folder: str) -> tuple[float, LanguageModel]:
    started = time.perf_counter()
    model = open_language_model(store, model_at(Digests({}), folder, None, Running(device="cpu")))
    return time.perf_counter() - started, model


def against_transformers(ours: LanguageModel, folder: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    texts = [line.strip() for line in CORPUS.read_text(encoding="utf-8").splitlines() if line.strip()][:TEXTS]
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>", padding_side="right")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    totals: dict[str, float] = {}

    @torch.inference_mode()
    def loop(name: str, order: list[str]) -> None:
        totals[name] = 0.0
        for start in range(0, len(order), 8):
            batch = tokenizer(order[start : start + 8], padding=True, return_tensors="pt")
            logprobs = model(**batch, use_cache=False).logits[:, :-1].log_softmax(-1)
            picked = logprobs.gather(-1, batch["input_ids"][:, 1:, None])[..., 0]
            totals[name] += float((picked * batch["attention_mask"][:, 1:]).sum())

    def score() -> None:
        totals["posteval"] = float(np.concatenate(ours.logprobs(ours.encode(texts))).sum())

    lengths = dict(zip(texts, map(len, ours.encode(texts)), strict=True))
    tokens = sum(lengths[text] for text in texts)
    speed = tokens / best_of(2, score)
    plain = tokens / best_of(2, partial(loop, "plain", texts))
    by_length = tokens / best_of(2, partial(loop, "sorted", sorted(texts, key=lengths.__getitem__)))
    if np.ptp(list(totals.values())) / tokens > 1e-3:
        raise RuntimeError(f"the three disagree: {totals}")
    detail = f"{speed:,.0f} tokens/s against {{:,.0f}}"
    report("language-model scoring, over a transformers loop", speed / plain, detail.format(plain), at_least=3)
    report("language-model scoring, over that loop sorted by length", speed / by_length, detail.format(by_length))


def main() -> None:
    try:
        base, instruct = (path_or_hub(name, None) for name in MODELS)
    except InputError as error:
        print(f"skipped: {error}")
        return
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder)
        first = ready(store, base)[0]
        second, model = ready(store, instruct)
    detail = f"{second:.1f} s, after {first:.1f} s"
    report("a second checkpoint ready, over the first one's time", second / first, detail, at_most=0.2)
    if CORPUS.exists():
        against_transformers(model, instruct)
    else:
        print("skipped: WikiText-2 is not beside the checkout")


if __name__ == "__main__":
    main()
