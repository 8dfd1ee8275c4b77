"""Reading the weights in files as training loops save them."""

import argparse
import collections
import enum
import functools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from genrec_deploy.artifacts.external_weights import ExternalStateDict, read_weights
from genrec_deploy.core.errors import InputError

STATE_DICT = collections.OrderedDict(
    {"layer.weight": torch.arange(6.0).view(2, 3).bfloat16(), "layer.bias": nn.Parameter(torch.ones(2))}
)


class Hyperparameters(dict):
    """A dict subclass, as Lightning's AttributeDict is."""


class Milestones(list):
    pass


class Stage(enum.Enum):
    FIT = "fit"


METADATA = {
    "epoch": 3,
    "args": argparse.Namespace(learning_rate=0.1, output_directory=Path("runs")),
    "best_ndcg": np.float64(0.1),
    "rng_state": np.random.RandomState(0).get_state(),
    "hyper_parameters": Hyperparameters(optimizer=functools.partial(torch.optim.Adam), milestones=Milestones([1, 2])),
    "callbacks": collections.defaultdict(list, {Stage.FIT: [{1, 2}, b"bytes", torch.float16]}),
    "optimizer": {"state": {0: {"exp_avg": torch.zeros(2)}}},
}


def read_saved_weights(directory, contents, **save_options):
    path = directory / "last.ckpt"
    torch.save(contents, path, **save_options)
    return ExternalStateDict(path, read_weights(path), "a model")


def rename_keys(key_format):
    return {key_format.format(*key.split(".")): tensor for key, tensor in STATE_DICT.items()}


@pytest.mark.parametrize("pickle_protocol", [2, 4, 5])
@pytest.mark.parametrize("key", ["state_dict", "model", "network", None])
def test_metadata_beside_the_weights_is_ignored(tmp_path, key, pickle_protocol):
    contents = METADATA | ({key: STATE_DICT} if key else STATE_DICT)
    weights = read_saved_weights(tmp_path, contents, pickle_protocol=pickle_protocol)
    torch.testing.assert_close(weights.state_dict, dict(STATE_DICT), rtol=0, atol=0)


@pytest.mark.parametrize(
    "key_format",
    [
        "module._orig_mod.{}.{}",
        "{}._orig_mod.{}",
        "_forward_module.net.module.{}._fsdp_wrapped_module._checkpoint_wrapped_module.{}",
        "lightning_module.model.{}.{}",
    ],
)
def test_wrapper_and_parent_prefixes_are_removed(tmp_path, key_format):
    weights = read_saved_weights(tmp_path, rename_keys(key_format))
    weights.strip_parent_prefix("layer.weight")
    torch.testing.assert_close(weights.state_dict, dict(STATE_DICT), rtol=0, atol=0)


def test_prefix_may_name_a_wrapper(tmp_path):
    weights = read_saved_weights(tmp_path, rename_keys("net._orig_mod.{}.{}"))
    weights.strip_prefix("net._orig_mod.")
    assert weights.state_dict.keys() == STATE_DICT.keys()


@pytest.mark.parametrize(
    ("contents", "expected_message"),
    [
        (STATE_DICT | rename_keys("module.{}.{}"), "both layer.weight and module.layer.weight"),
        ({"online": STATE_DICT, "ema": STATE_DICT}, "several state dicts: 'online', 'ema'"),
        (nn.Linear(2, 2), "holds code .*Linear"),
        ({"model": nn.Linear(2, 2), "epoch": 3}, "holds code .*Linear"),
    ],
)
def test_ambiguous_or_pickled_model_is_rejected(tmp_path, contents, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_saved_weights(tmp_path, contents)


@pytest.mark.parametrize("pickle_protocol", [2, 4])
def test_code_beside_the_weights_is_not_run(tmp_path, pickle_protocol):
    marker_path = tmp_path / "executed"

    class DirectoryCallback:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    contents = {"state_dict": STATE_DICT, "callback": DirectoryCallback()}
    weights = read_saved_weights(tmp_path, contents, pickle_protocol=pickle_protocol)
    assert weights.state_dict.keys() == STATE_DICT.keys()
    assert not marker_path.exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_archive_is_rejected(tmp_path):
    torch.jit.trace(nn.Linear(2, 2), torch.zeros(2)).save(tmp_path / "model.pt")
    with pytest.raises(InputError, match=r"holds code .*TorchScript"):
        read_weights(tmp_path / "model.pt")
