"""Small modules for the tests of the module family, and helpers that open a spec without a file."""

from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

from genrec_deploy import ModuleSpec
from genrec_deploy.module.family import MODULE

ITEM_COUNT = 40


class Function(nn.Module):
    """A module whose `forward(x)` is `function(x)`."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class TwoTower(nn.Module):
    """Has what the SASRec lacks: lengths, an embedding bag, a float input, batch statistics, and a top-k."""

    def __init__(self):
        super().__init__()
        self.history_bag = nn.EmbeddingBag(ITEM_COUNT, 8, padding_idx=0)
        self.item_embedding = nn.Embedding(ITEM_COUNT, 8)
        self.user_tower = nn.Sequential(nn.Linear(8 + 2, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))

    def forward(self, history, lengths, k):
        last_items = history.gather(1, lengths[:, None] - 1)[:, 0]
        features = torch.cat([self.history_bag(history) + self.item_embedding(last_items), k], 1)
        users = self.user_tower(features)
        scores, items = (users @ self.item_embedding.weight.T).topk(3)
        return scores, items, users.mean()


def build_two_tower_spec(seed=0):
    torch.manual_seed(seed)
    generator = np.random.default_rng(0)
    examples = [
        {
            "history": generator.integers(ITEM_COUNT, size=(batch_size, length)),
            "lengths": np.full(batch_size, length),
            "k": generator.normal(size=(batch_size, 2)).astype(np.float32),
        }
        for batch_size, length in [(1, 1), (2, 3), (3, 5)]
    ]
    dynamic_axes = {"history": {0: "batch", 1: "length"}, "lengths": {0: "batch"}, "k": {0: "batch"}}
    return ModuleSpec(TwoTower(), examples, dynamic_axes, value_bounds={"history": (0, ITEM_COUNT - 1)})


def build_other_two_tower_spec():
    return build_two_tower_spec(seed=1)


def build_function_spec(function, **settings):
    """Return a spec for `function(x)`, where x is float (2, length), with a length from 2 to 6."""
    examples = [{"x": np.linspace(-1, 1, 2 * length, dtype=np.float32).reshape(2, length)} for length in (2, 4, 6)]
    module = function if isinstance(function, nn.Module) else Function(function)
    return ModuleSpec(module, **{"examples": examples, "dynamic_axes": {"x": {1: "length"}}} | settings)


def get_patched_spec():
    """The factory that `use_spec` replaces."""


def use_spec(spec):
    """Return a context in which `PATCHED_FACTORY` names a factory that returns `spec`."""
    return mock.patch(PATCHED_FACTORY.replace(":", "."), lambda: spec)


PATCHED_FACTORY = "tests.module.factories:get_patched_spec"


def load_eager(spec):
    with use_spec(spec):
        checkpoint = MODULE.factory.open_factory(Path(PATCHED_FACTORY))
    return MODULE.serving.load_eager_model(checkpoint, {}, "cpu", "fp32", None)
