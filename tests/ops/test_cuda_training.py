"""The operators of a training step on a GPU. Without a GPU they run eagerly, or on tensors that have no values."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensorMode
from torch.nn.attention import flex_attention

import genrec_deploy
from genrec_deploy.core import devices
from genrec_deploy.data.source import DataSource
from genrec_deploy.ops import attention, compilation, experts
from genrec_deploy.ops.experts_grouped import run_experts_grouped_mm
from genrec_deploy.ranking.family import RANKING
from genrec_deploy.ranking.presets import InputConfig
from genrec_deploy.ranking.training.id_dropout import IdDropout
from tests.support import DEVICE, build_ranking_task

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


@pytest.fixture
def allow_cpu_backward(monkeypatch):
    """Without a GPU, run FlexAttention's reference implementation, which has a backward pass on any device."""
    if DEVICE == "cpu":
        monkeypatch.setattr(compilation, "compile_function", lambda function, **_: function)
        monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)


def compute_gradients(function, inputs, *options):
    """Return the output, and then the gradient of each floating-point input."""
    inputs = [tensor.detach().to(DEVICE).requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    output = function(*inputs, *options)
    output_gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return output, *torch.autograd.grad(output, [tensor for tensor in inputs if tensor.requires_grad], output_gradient)


@pytest.mark.usefixtures("allow_cpu_backward")
@pytest.mark.parametrize(("prefix_query_count", "candidate_count"), [(300, 0), (170, 5), (0, 140)])
def test_flex_attention_has_the_output_and_gradients_of_dense_attention(prefix_query_count, candidate_count):
    torch.manual_seed(0)
    token_counts = [prefix_query_count + candidate_count, 300, 300, candidate_count, candidate_count]
    inputs = [*(torch.randn(3, count, 2, 16) for count in token_counts), torch.tensor([400, 131, 1])]
    actual = compute_gradients(attention.compute_flex_attention, inputs, 20, 7)
    expected = compute_gradients(attention.compute_dense_attention, inputs, 20, 7)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_grouped_experts_have_the_output_and_gradients_of_dense_experts():
    torch.manual_seed(0)
    expert_indices = torch.rand(37, 4).topk(2).indices * 2  # odd experts get no token
    routing_weights = torch.rand(37, 2)
    expert_indices[::5] = 7  # padding
    routing_weights[::5] = 0
    inputs = [torch.randn(37, 16), expert_indices, routing_weights, torch.randn(7, 16, 16), torch.randn(7, 8, 16)]
    expected = compute_gradients(experts.run_experts_dense, inputs)
    actual = compute_gradients(torch.autocast(DEVICE, torch.bfloat16)(run_experts_grouped_mm), inputs)
    for tensors in (actual, expected):
        tensors[2][::5] = 0  # the model multiplies the routing weights of padding by 0, which discards their gradient
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            actual_tensor, expected_tensor, rtol=0, atol=0.02 * expected_tensor.abs().max().item()
        )


@pytest.mark.skipif(DEVICE != "cpu", reason="tests/gpu checks the real synchronizations")
@pytest.mark.usefixtures("allow_cpu_backward")
@pytest.mark.parametrize("uses_cuda_operators", [True, False])
def test_loss_and_gradients_read_no_tensor_value_on_the_host(
    pooled_ranker, pooled_impressions, monkeypatch, uses_cuda_operators
):
    """A fake tensor has no values, so whatever would wait for a GPU raises an error, as the CPU's operators do."""
    model = genrec_deploy.load(pooled_ranker)
    samples = RANKING.evaluation.load_eval_set(DataSource(pooled_impressions), model)
    task = build_ranking_task(model.module.train(), samples, frozen=False)
    task.id_dropout = IdDropout(samples, InputConfig())
    monkeypatch.setattr(compilation, "is_cuda_training", lambda _: uses_cuda_operators)
    expectation = nullcontext() if uses_cuda_operators else pytest.raises(DynamicOutputShapeException)
    with expectation, FakeTensorMode(allow_non_fake_inputs=True) as mode:
        monkeypatch.setattr(devices, "copy_to_device", lambda array, _: mode.from_tensor(torch.from_numpy(array)))
        with torch.autocast("cpu", torch.bfloat16):
            loss = task.compute_loss(np.arange(5))
        (gradient,) = torch.autograd.grad(loss, model.module.features)
        assert gradient.shape == model.module.features.shape
