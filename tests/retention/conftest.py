"""Tiny real language models, for the two steps that rest on log-probabilities."""

import json
from dataclasses import dataclass
from string import ascii_letters

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from scipy.special import log_softmax
from tokenizers import Tokenizer, models

from posteval.core.models.language import LanguageModel

LETTERS = ascii_letters + " \n:<>é"


@dataclass
class Bigram:
    """The next token's logits are a table's row for the last token, so the right answer is a look-up."""

    logits: np.ndarray
    merges: tuple = ()
    template: str | None = None

    @classmethod
    def random(cls, seed, merges=(), template=None):
        size = len(LETTERS) + len(merges)
        return cls(np.random.default_rng(seed).normal(size=(size, size)).astype(np.float32), merges, template)

    def favouring(self, letters, by):
        logits = self.logits.copy()
        logits[:, [LETTERS.index(letter) for letter in letters]] += by
        return Bigram(logits, self.merges, self.template)

    @property
    def tokenizer(self):
        tokens = [*LETTERS, *map("".join, self.merges)]
        return Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, list(self.merges)))

    def ids(self, text):
        return self.tokenizer.encode(text).ids

    def logprobs(self, text):
        ids = self.ids(text)
        return log_softmax(self.logits.astype(np.float64), axis=1)[ids[:-1], ids[1:]]

    def save(self, folder, output="logits", width=None):
        """Under another output's name it is an embedder, and with a width of 1 a reward model."""
        table = self.logits[:, :width]
        graph = helper.make_graph(
            [helper.make_node("Gather", ["table", "input_ids"], [output])],
            "bigram",
            [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "tokens"])],
            [helper.make_tensor_value_info(output, TensorProto.FLOAT, ["batch", "tokens", table.shape[1]])],
            [numpy_helper.from_array(table, "table")],
        )
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), folder / "model.onnx"
        )
        self.tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": self.template}))
        return self


@pytest.fixture
def bigram():
    return Bigram.random


@pytest.fixture
def inferred(monkeypatch):
    """Every sequence that reaches a model."""
    seen, real = [], LanguageModel.logprobs

    def logprobs(self, sequences):
        seen.extend(sequences)
        return real(self, sequences)

    monkeypatch.setattr(LanguageModel, "logprobs", logprobs)
    return seen
