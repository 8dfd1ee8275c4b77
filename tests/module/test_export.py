"""The export module's rewrites, index checks and refusals, in PyTorch. No test here runs a compiler."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from genrec_deploy import InputError, ModuleSpec
from genrec_deploy.module.export.graph import build_graph
from genrec_deploy.module.export.rewrites import DenseEmbeddingBags, compute_attention, divide_rounded
from genrec_deploy.targets.bucketing import BucketedRunner
from tests.module.factories import Function, build_function_spec, load_eager

TABLE = torch.arange(12.0).reshape(4, 3)
ATTENTION_MASK = torch.tensor([[False] * 5, [True, False] * 2 + [True], [True] * 5])  # the first query has no key


@pytest.mark.parametrize(
    ("query_shape", "key_shape", "options"),
    [
        ((2, 4, 3, 8), (2, 4, 5, 8), {}),
        ((2, 4, 3, 8), (2, 4, 5, 8), {"is_causal": True, "scale": 2.0}),
        ((2, 4, 3, 8), (2, 4, 5, 8), {"attn_mask": ATTENTION_MASK}),
        ((2, 4, 3, 8), (2, 2, 5, 8), {"enable_gqa": True}),
        ((2, 3, 8), (2, 5, 8), {"attn_mask": ATTENTION_MASK.float().log() + torch.arange(5)}),
    ],
)
def test_attention_rewrite_matches_pytorch(query_shape, key_shape, options):
    torch.manual_seed(0)
    operands = torch.randn(query_shape), torch.randn(key_shape), torch.randn(key_shape)
    expected = F.scaled_dot_product_attention(*operands, **options)
    torch.testing.assert_close(compute_attention(*operands, **options), expected)


@pytest.mark.parametrize("rounding_mode", ["floor", "trunc"])
@pytest.mark.parametrize("divisor", [3600, -7, 0.1, torch.tensor([3], dtype=torch.int32)])
def test_division_rewrite_matches_pytorch(divisor, rounding_mode):
    for dividend in (torch.tensor([1, -1, -7, 0, 1_700_002_799]), torch.tensor([1.0, -7.5])):
        expected = torch.div(dividend, divisor, rounding_mode=rounding_mode)
        torch.testing.assert_close(divide_rounded(dividend, divisor, rounding_mode=rounding_mode), expected)


@pytest.mark.parametrize("padding_idx", [None, 0, -1])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_rewrite_matches_pytorch(mode, padding_idx):
    bags = torch.tensor([[0, 0], [0, 2], [3, 1], [3, 3]])
    weights = bags + 0.5 if mode == "sum" else None
    options = {"mode": mode, "padding_idx": padding_idx, "per_sample_weights": weights}
    expected = F.embedding_bag(bags, TABLE - 20, **options)
    with DenseEmbeddingBags():
        torch.testing.assert_close(F.embedding_bag(bags, TABLE - 20, **options), expected)


def look_up_after_update(x):
    x[:1] *= 2
    return F.embedding(x, TABLE)


def look_up_without_autocast(x):
    with torch.autocast("cpu", enabled=False):
        return F.embedding(x + 1, TABLE)


@pytest.mark.parametrize(
    ("function", "valid_index", "invalid_index"),
    [
        (lambda x: F.embedding(x + 1, TABLE), 2, 3),
        (look_up_after_update, 1, 2),
        (look_up_without_autocast, 2, 3),
        (lambda x: TABLE[:, -2 * x], 1, 2),
        (lambda x: TABLE.index_select(1, x), 2, 3),
        (lambda x: TABLE[0].scatter(0, x, 9.0), 2, 3),
        (lambda x: TABLE.take(4 * x), 2, 3),
        (lambda x: F.one_hot(x, 3), 2, 3),
    ],
)
def test_graph_counts_indices_that_are_out_of_range(function, valid_index, invalid_index):
    spec = ModuleSpec(Function(function), [{"x": [0]}], value_bounds={"x": (0, 3)})
    module = build_graph(load_eager(spec), "fp32", data_dependent=False).module
    output, violation_count = module(torch.tensor([valid_index]))
    assert torch.equal(output, function(torch.tensor([valid_index])))
    assert violation_count.tolist() == [0]
    assert module(torch.tensor([invalid_index]))[1].tolist() == [1]


def test_graph_counts_invalid_offsets():
    spec = ModuleSpec(nn.EmbeddingBag(4, 2), [{"input": [0, 1, 3], "offsets": [0, 1, 3]}])
    module = build_graph(load_eager(spec), "fp32", data_dependent=False).module
    all_offsets = torch.tensor([[0, 2, 3], [1, 2, 3], [0, 2, 1], [0, 2, 4]])
    assert [module(torch.tensor([0, 1, 3]), offsets)[1].item() for offsets in all_offsets] == [0, 1, 1, 1]


@pytest.mark.parametrize(("max_value", "output_count"), [(3, 1), (4, 2)])
def test_lookup_is_checked_only_if_the_bounds_exceed_the_table(max_value, output_count):
    spec = ModuleSpec(nn.Embedding(4, 2), [{"items": [0]}], value_bounds={"items": (0, max_value)})
    assert len(build_graph(load_eager(spec), "fp32", data_dependent=False).signature.outputs) == output_count


class Projection(nn.Linear):
    def __init__(self, select):
        super().__init__(1, 8)
        self.select = select

    def forward(self, x):
        return self.select(super().forward(x[:, :1]))


@pytest.mark.parametrize(
    ("function", "precision", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "fp32", r"cannot trace the module: .*test_export.py, line"),
        (lambda x: x if x.shape[1] > 3 else -x, "fp32", "cannot trace the module: .*length"),
        (lambda x: -x if x.shape[1] == 5 else x, "fp32", "another branch with length 5"),
        (lambda x: x[x > 0], "fp32", "depends on a tensor's values"),
        (torch.sin, "int8", "int8 is not supported for this module: .*has none"),
        (Projection(lambda scores: scores.argmax(1)), "fp16", "rounding changes the result of argmax"),
        (Projection(lambda scores: scores.topk(2).indices), "bf16", "returns no scores"),
    ],
)
def test_module_that_a_graph_cannot_represent_is_rejected(function, precision, message):
    with pytest.raises(InputError, match=message):
        build_graph(load_eager(build_function_spec(function)), precision, data_dependent=False)


def test_gpu_runner_does_not_pad_a_module():
    class EchoRunner:
        def run(self, inputs, output_count):
            return inputs

    graph = build_graph(load_eager(build_function_spec(torch.sin)), "fp32", data_dependent=False)
    (received,) = BucketedRunner(graph.signature, EchoRunner()).run([np.ones((2, 3), np.float32)])
    assert received.shape == (2, 3)
