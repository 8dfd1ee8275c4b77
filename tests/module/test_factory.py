"""Importing a factory, validating its spec, and validating requests against the result."""

import collections
import dataclasses
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from genrec_deploy import GateError, InputError, ModuleSpec
from genrec_deploy.core.errors import RequestError
from tests.module.factories import Function, build_function_spec, build_two_tower_spec, load_eager
from tests.support import run_cli_expecting_error

Pair = collections.namedtuple("Pair", ["left", "right"])
Result = dataclasses.make_dataclass("Result", ["loss", "logits"])
VALID_REQUEST = {"history": [[5, 6]], "lengths": [2], "k": [[0.5, 1]]}


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("", "absent_module:build", "No module named 'absent_module'"),
        ("", "absent.py:build", "absent.py does not exist"),
        ("", "__main__:build", "Name its file"),
        ("def build_spec(): pass", "models.py:build_spce", 'Did you mean "build_spec"?'),
        ("def build(): return 7", "models.py:build", "it returns a int. Return a genrec_deploy.ModuleSpec"),
        ("def build():\n    return {}['key']", "models.py:build", "raises KeyError: 'key' (models.py, line 2)"),
        ("import sys; sys.exit(0)", "models.py:build", "importing models.py raises SystemExit"),
    ],
)
def test_unusable_factory_is_an_input_error(tmp_path, monkeypatch, source, name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models.py").write_text(source)
    assert message in run_cli_expecting_error("export", name, "--target", "onnx", "-o", "bundle")
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"examples": []}, "at least one request"),
        ({"examples": [np.ones(2)]}, "example 0 must be a dictionary"),
        ({"examples": [{"x": [["a"]]}]}, "x of example 0 has the dtype str"),
        ({"examples": [{"x": [[1.0]]}, {"x": [1.0]}]}, "example 1 have the ranks"),
        ({"examples": [{"x": [[1.0]], "y": [1]}]}, r"keys \(x, y\), and Function.forward takes \(x\)"),
        ({"dynamic_axes": {}}, "dimension 1 of x varies between the examples"),
        ({"dynamic_axes": {"xs": {1: "length"}}}, "'xs', which is not an input"),
        ({"dynamic_axes": {"x": {2: "length"}}}, "dimension 2 of x, which has 2"),
        ({"dynamic_axes": {"x": {0: "length", 1: "length"}}}, "example 1: x has size 4 on the axis length"),
        ({"dynamic_axes": {"x": [0, 1]}}, "invalid ModuleSpec: dynamic_axes.x"),
        ({"axis_bounds": {"length": (3, 9)}}, "must include the examples' range, 2 to 6"),
        ({"axis_bounds": {"length": (0, 9)}}, "The minimum size is 1"),
        ({"axis_bounds": {"lenght": (1, 9)}}, 'Did you mean "length"'),
        ({"value_bounds": {"x": (0, 9)}}, "not an integer input"),
        ({"output_names": ["a", "b"]}, "returns 1 tensors"),
        ({"output_scales": {"scores": 1}}, "not a float output"),
    ],
)
def test_invalid_spec_is_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        load_eager(build_function_spec(torch.sin, **settings))


def make_counting_function():
    counter = itertools.count()
    return lambda x: x + next(counter)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.dropout(x, 1e-9), "draws random numbers in evaluation mode"),
        (make_counting_function(), "differs between two calls"),
        (lambda x: x.log(), "the output output contains NaN"),
        (lambda x: x.shape[0], "returns a int as output"),
        (lambda x: x.half(), "has the dtype float16"),
        (lambda x: x @ x.new_ones(2), r"no generated request works with length 4: the module raises RuntimeError"),
        (nn.Linear(2, 2).bfloat16(), r"Call module.float\(\)"),
    ],
)
def test_module_that_is_no_pure_fp32_function_is_rejected(function, message):
    with pytest.raises(InputError, match=message):
        load_eager(build_function_spec(function))


def test_module_that_updates_its_weights_is_rejected():
    spec = ModuleSpec(nn.Embedding(9, 4, max_norm=0.1), [{"items": [0, 8]}])
    with pytest.raises(InputError, match="modifies weight as it runs"):
        load_eager(spec)


def test_module_in_training_mode_runs_in_evaluation_mode():
    (response,) = load_eager(build_function_spec(nn.Dropout(0.9).train())).predict([{"x": np.ones((2, 3))}])
    assert response["output"].tolist() == [[1, 1, 1]] * 2


@pytest.mark.parametrize(
    ("function", "output_names", "expected_names"),
    [
        (lambda x: x, (), ["output"]),
        (lambda x: (x, 2 * x), (), ["output_0", "output_1"]),
        (lambda x: (x, 2 * x), ("a", "b"), ["a", "b"]),
        (lambda x: Pair(x, 2 * x), (), ["left", "right"]),
        (lambda x: Result(None, x), (), ["logits"]),
        (lambda x: {"x": x, "heads": [2 * x, 3 * x]}, (), ["x", "heads_0", "heads_1"]),
    ],
)
def test_outputs_are_named(function, output_names, expected_names):
    (response,) = load_eager(build_function_spec(function, output_names=output_names)).predict([{"x": np.ones((2, 2))}])
    values = {name: array.mean() for name, array in response.items()}
    assert values == {name: factor for factor, name in enumerate(expected_names, 1)}


def test_bounds_default_to_the_ranges_of_the_examples():
    examples = [{"x": torch.tensor([[3, 4]])}, {"x": [[9, 5, 5, 5]]}]
    config = load_eager(ModuleSpec(Function(torch.neg), examples, {"x": {-1: "length"}})).config
    spec = config.inputs["x"]
    assert (spec.dtype, spec.shape, spec.least, spec.most) == ("int64", (1, "length"), 3, 9)
    assert (config.axes["length"].least, config.axes["length"].most) == (2, 4)


@pytest.fixture(scope="module")
def two_tower():
    return load_eager(build_two_tower_spec())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"history": [[5, 40]]}, "history has the value 40, and its bounds are 0 to 39"),
        ({"history": [[-1, 6]]}, "history has the value -1"),
        ({"history": np.array([[2**64 - 1, 6]], np.uint64)}, "history has the value 18446744073709551615"),
        ({"history": [[2**70, 6]]}, "Pass integers"),
        ({"history": [[5.0, 6.0]]}, "Pass integers"),
        ({"history": [["5", "6"]]}, "Pass integers"),
        ({"history": [[5], [6, 7]]}, "not a rectangular array"),
        ({"history": [5, 6]}, r"shape \(2\), and the module takes \(batch, length\)"),
        ({"history": [[5] * 6]}, "size 6 on the axis length, whose bounds are 1 to 5"),
        ({"history": [[]]}, "size 0 on the axis length"),
        ({"lengths": [2, 2]}, "size 2 on the axis batch, which has size 1 elsewhere"),
        ({"k": [[1, 2, 3]]}, r"the module takes \(batch, 2\)"),
        ({"k": [[1e39, 0]]}, "NaN or infinite in float32"),
        ({"histroy": [[5]]}, "unknown input 'histroy'. Did you mean \"history\""),
    ],
)
def test_invalid_request_is_rejected_with_its_index(two_tower, overrides, message):
    with pytest.raises(RequestError, match=f"request 1: .*{message}"):
        two_tower.predict([VALID_REQUEST, VALID_REQUEST | overrides])


def test_invalid_call_is_rejected(two_tower):
    with pytest.raises(InputError, match="missing input: lengths, k"):
        two_tower.predict([{"history": [[5]]}])
    with pytest.raises(InputError, match="takes a list of requests"):
        two_tower.predict(VALID_REQUEST)
    with pytest.raises(InputError, match=r"takes no options\. Remove exclude_seen"):
        two_tower.predict([], exclude_seen=True)


def test_nan_output_raises_and_infinity_does_not():
    model = load_eager(build_function_spec(lambda x: (x + 1).log()))
    assert model.predict([{"x": -np.ones((2, 2))}])[0]["output"].max() == -np.inf
    with pytest.raises(GateError, match="request 0: the output output contains NaN"):
        model.predict([{"x": np.full((2, 2), -2)}])
