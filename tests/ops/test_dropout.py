"""The dropout function that the models use in training."""

import pytest
import torch

from genrec_deploy.ops.dropout import dropout


def test_dropout_zeroes_its_rate_and_preserves_the_mean():
    torch.manual_seed(0)
    outputs = dropout(torch.ones(999, 1001), 0.2, True)
    assert (outputs == 0).float().mean() == pytest.approx(0.2, abs=2e-3)
    assert outputs.mean() == pytest.approx(1, abs=3e-3)


def test_dropout_returns_its_input_outside_training():
    inputs = torch.ones(999, 1001)
    assert dropout(inputs, 0.2, False) is inputs
