"""What the tests of Hugging Face weights share."""

import json

import numpy as np

from posteval.core.models.model import Export, model_at
from posteval.core.models.settings import Running
from posteval.core.store import Store
from posteval.core.store.sources import Digests


def planned(folder, **running):
    return model_at(Digests({}), str(folder), None, Running(**running))


def logprobs_in_torch(model, ids):
    import torch

    with torch.no_grad():
        logits = model(torch.tensor([ids])).logits[0, :-1].float()
    return -torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none").numpy()


def assert_logprobs_as_in_torch(opened, model, sequences, atol=1e-4):
    for ids, got in zip(sequences, opened.logprobs(sequences), strict=True):
        np.testing.assert_allclose(got, logprobs_in_torch(model, ids), atol=atol, rtol=0)


class _ExportInProcess(Export):
    def build(self, store, out):
        from posteval.core.models.export import FAILED, export, special_float

        out.facts.update(export(json.loads(json.dumps(self.config), object_hook=special_float), out.folder))
        assert FAILED not in out.facts


class StoreThatExportsInProcess(Store):
    """posteval starts a process for each export, and its imports take longer than tracing a tiny model does.

    Tracing patches torch for all threads, so don't use this store in a run. Call `export_ahead` before the run.
    """

    def make(self, job):
        return super().make(_ExportInProcess(job.config) if isinstance(job, Export) else job)


def export_ahead(model_folder, store):
    """Put the model's export, or its refusal, where a run will find it."""
    StoreThatExportsInProcess(str(store)).make(planned(model_folder).export)
