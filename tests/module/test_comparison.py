"""What the parity check of a module detects and allows. A second eager module stands for the bundle."""

import pytest
import torch
from torch import nn

from genrec_deploy import InputError, ModuleSpec
from genrec_deploy.module.family import MODULE
from genrec_deploy.verify.parity.fp32 import compare_in_fp32
from tests.module.factories import Function, build_function_spec, load_eager


def list_parity_failures(actual_function, expected_function, **settings):
    eager = load_eager(build_function_spec(expected_function, **settings))
    model = load_eager(build_function_spec(actual_function, **settings))
    model.config = eager.config
    return compare_in_fp32(MODULE, model, eager, MODULE.verification.plan_parity(model, eager).cases).failures


def mask_most_values(x):
    return torch.cat([x, torch.full((2, 50), -1e9), torch.full((2, 1), -torch.inf)], 1)


def change_one_of_many_values(x):
    values = x[0, :1].repeat(5000)
    values[1] += 0.01
    return values


def break_ties_backward(x):
    return x.shape[1] - 1 - x.round().flip(1).argmax(1)


@pytest.mark.parametrize(
    ("actual_function", "expected_function", "message"),
    [
        (lambda x: 1.001e-9 * x, lambda x: 1e-9 * x, "a score is"),
        (lambda x: mask_most_values(x + 0.001), mask_most_values, "a score is"),
        (change_one_of_many_values, lambda x: x[0, :1].repeat(5000), "a score is"),
        (lambda x: x + (x.shape[1] == 5), lambda x: x + 0, "length 5, row 1"),
        (lambda x: x.masked_fill(x > 0, -torch.inf), lambda x: x + 0, "are NaN or infinite"),
        (lambda x: x[:, 1:], lambda x: x + 0, "has the shape"),
        (lambda x: x.topk(2).indices.flip(1), lambda x: x.topk(2).indices, "values of output differ from eager's"),
    ],
)
def test_fault_fails(actual_function, expected_function, message):
    assert message in list_parity_failures(actual_function, expected_function)[0]


@pytest.mark.parametrize(
    ("actual_function", "expected_function"),
    [
        (lambda x: 1e6 * x + 1, lambda x: 1e6 * x),
        (mask_most_values, mask_most_values),
        (break_ties_backward, lambda x: x.round().argmax(1)),
    ],
)
def test_rounding_masks_and_ties_pass(actual_function, expected_function):
    assert list_parity_failures(actual_function, expected_function) == []


def test_output_scale_of_the_spec_replaces_the_measured_one():
    assert list_parity_failures(lambda x: x + 0.001, lambda x: x + 0, output_scales={"output": 100}) == []


def test_weights_are_compared_by_content_including_rows_that_no_request_reaches():
    embedding = nn.Embedding(9, 2)
    model = load_eager(ModuleSpec(embedding, [{"items": [0, 1]}]))
    renamed = load_eager(ModuleSpec(nn.Sequential(embedding), [{"items": [0, 1]}]))
    assert MODULE.verification.diff_tables(model, renamed) == []
    embedding.weight.data[8, 0] += 1e-3
    (failure,) = MODULE.verification.diff_tables(model, load_eager(ModuleSpec(embedding, [{"items": [0, 1]}])))
    assert "1 of the bundle's 1 weight tensors are not the module's (weight)" in failure


def test_baseline_requests_are_within_the_bounds_of_both_models():
    def load_with_range(least, most):
        return load_eager(ModuleSpec(Function(torch.neg), [{"x": [least, most] * 50}]))

    requests = MODULE.verification.generate_shared_requests(load_with_range(0, 6), load_with_range(4, 9), 4)
    assert {value for request in requests for value in request["x"].tolist()} == {4, 5, 6}
    with pytest.raises(InputError, match="cannot run the same requests"):
        MODULE.verification.generate_shared_requests(load_with_range(0, 3), load_with_range(4, 9), 4)
