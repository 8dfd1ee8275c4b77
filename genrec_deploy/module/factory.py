"""Imports and calls the factory that the user named, and checks that its module is a pure function of its inputs."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from genrec_deploy.artifacts.config_files import validate_config
from genrec_deploy.artifacts.manifest import Checkpoint, CheckpointManifest
from genrec_deploy.artifacts.snapshot import Snapshot
from genrec_deploy.core.errors import InputError, suggest_choices
from genrec_deploy.module.bounds import (
    SpecSettings,
    check_known_keys,
    convert_examples,
    derive_input_config,
    round_significant,
)
from genrec_deploy.module.config import DTYPES, FAMILY_NAME, ModuleConfig, OutputConfig
from genrec_deploy.module.evaluation.request_generation import RequestGenerator
from genrec_deploy.module.inference.eager import EagerModule, NamedOutputModule, describe_exception
from genrec_deploy.module.inference.requests import Arrays
from genrec_deploy.module.spec import ModuleSpec

SCALE_REQUEST_COUNT = 8  # the number of examples, and of generated requests, on which output scales are measured
SCALE_VALUES_PER_REQUEST = 4096


@dataclass(frozen=True)
class FactoryCheckpoint(Checkpoint):
    """The result of a factory. It has no files, and its manifest's hash covers only the weights."""

    module: NamedOutputModule
    examples: list[Arrays]


def open_factory(name: Path, module_name: str, function_name: str) -> FactoryCheckpoint:
    """Call the factory `name`, whose `module_name` is a dotted name or a Python file, and validate its spec.

    Raises:
        InputError: The factory cannot be imported, raises, or returns an invalid spec.
    """
    try:
        with redirect_stdout(sys.stderr):  # standard output holds only the command's result
            return _build_checkpoint(name, _call_factory(module_name, function_name))
    except InputError as error:
        raise InputError(f"{name}: {error}") from error.__cause__


def _call_factory(module_name: str, function_name: str) -> ModuleSpec:
    is_file = module_name.endswith(".py")
    if module_name == "__main__":
        raise InputError("verify imports the factory in another process. Name its file, as FILE.py:FUNCTION.")
    if is_file and not Path(module_name).is_file():
        raise InputError(f"{module_name} does not exist.")
    search_directory = Path(module_name).resolve().parent if is_file else Path.cwd()
    with _prepend_import_path(search_directory):
        with _convert_user_errors(f"importing {module_name}"):
            python_module = _import_file(Path(module_name)) if is_file else importlib.import_module(module_name)
        try:
            factory = attrgetter(function_name)(python_module)
        except AttributeError:
            names = [name for name, value in vars(python_module).items() if callable(value)]
            hint = suggest_choices(function_name, names)
            raise InputError(f"{module_name} has no function {function_name}. {hint}") from None
        with _convert_user_errors(f"calling {function_name}()"):
            spec = factory()
    if not isinstance(spec, ModuleSpec):
        raise InputError(f"it returns a {type(spec).__name__}. Return a genrec_deploy.ModuleSpec.")
    return spec


@contextmanager
def _prepend_import_path(directory: Path) -> Iterator[None]:
    sys.path.insert(0, str(directory))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(directory))


@contextmanager
def _convert_user_errors(action: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # a script that exits with code 0 must not end `verify` as a success
        raise InputError(f"{action} raises {describe_exception(error)}.") from error


def _import_file(path: Path) -> ModuleType:
    """Run the file at `path` as a module with a private name, so that it cannot shadow a module of the same name."""
    import_spec = importlib.util.spec_from_file_location(f"_genrec_deploy_factory_{path.stem}", path.resolve())
    assert import_spec and import_spec.loader
    python_module = importlib.util.module_from_spec(import_spec)
    sys.modules[import_spec.name] = python_module
    import_spec.loader.exec_module(python_module)
    return python_module


def _build_checkpoint(name: Path, spec: ModuleSpec) -> FactoryCheckpoint:
    _check_module(spec.module)
    setting_values = {field: getattr(spec, field) for field in SpecSettings.model_fields}
    settings = validate_config(SpecSettings, setting_values, "invalid ModuleSpec")
    examples = convert_examples(spec.examples)
    config = derive_input_config(examples, settings)
    module = NamedOutputModule(spec.module, list(config.inputs), settings.output_names)

    config = config.model_copy(update={"outputs": _describe_outputs(EagerModule(module, config), examples[0])})
    weights = _hash_weights(spec.module)
    eager = EagerModule(module, config)
    outputs = _measure_output_scales(eager, examples)
    float_names = [output_name for output_name, output in outputs.items() if output.is_float]
    check_known_keys("output_scales", settings.output_scales, "a float output", float_names)
    for output_name, scale in settings.output_scales.items():
        outputs[output_name] = outputs[output_name].model_copy(update={"scale": scale})
    _check_purity(eager, examples[0], weights)

    config = config.model_copy(update={"outputs": outputs, "weights": weights})
    manifest = CheckpointManifest(
        family=FAMILY_NAME,
        model=type(spec.module).__name__,
        config=config.model_dump(),
        sha256=hashlib.sha256("".join(sorted(weights.values())).encode()).hexdigest(),
        origin={},
    )
    return FactoryCheckpoint(name, manifest, Snapshot.from_path(Path.cwd()), module, examples)


def _check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise InputError(f"the spec's module is a {type(module).__name__}. Pass a torch.nn.Module.")
    for key, tensor in (*module.named_parameters(), *module.named_buffers()):
        if tensor.is_meta:
            raise InputError(f"{key} is on the meta device. Load the module's weights in the factory.")
        if tensor.dtype in (torch.float16, torch.bfloat16):
            raise InputError(f"{key} is {tensor.dtype}. Call module.float(), and select a precision with --precision.")


def _describe_outputs(eager: EagerModule, example: Arrays) -> dict[str, OutputConfig]:
    with _label_example_errors(0):
        tensors = eager.run_module(eager.encoder.encode_request(example))
    outputs = {}
    for name, tensor in tensors.items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype not in DTYPES:
            raise InputError(f"the output {name} has the dtype {dtype}. Return one of: {', '.join(DTYPES)}.")
        outputs[name] = OutputConfig.model_validate({"dtype": dtype, "rank": tensor.ndim})
    return outputs


@contextmanager
def _label_example_errors(index: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"example {index}: {error}") from error.__cause__


def _measure_output_scales(eager: EagerModule, examples: list[Arrays]) -> dict[str, OutputConfig]:
    """Return the outputs with their scales: the median of the distinct magnitudes, which ignores masks such as -1e9."""
    generated_requests = RequestGenerator(eager).draw_typical_requests(SCALE_REQUEST_COUNT)
    requests = [*examples[:SCALE_REQUEST_COUNT], *generated_requests]
    magnitudes: dict[str, list[np.ndarray]] = {name: [] for name in eager.config.outputs}
    for index, request in enumerate(requests):
        with _label_example_errors(index):
            response = eager.run_inputs(eager.encoder.encode_request(request))
        for name, array in response.items():
            if np.isnan(array).any():
                raise InputError(f"example {index}: the output {name} contains NaN. Check the module's weights.")
            values = np.unique(np.abs(array[np.isfinite(array) & (array != 0)]))
            magnitudes[name].append(values[:: max(1, len(values) // SCALE_VALUES_PER_REQUEST)])

    outputs = dict(eager.config.outputs)
    for name, spec in outputs.items():
        values = np.unique(np.concatenate(magnitudes[name]))
        if spec.is_float and values.size:
            scale = round_significant(float(np.quantile(values, 0.5, method="lower")))
            outputs[name] = spec.model_copy(update={"scale": scale})
    return outputs


def _check_purity(eager: EagerModule, example: Arrays, earlier_weights: dict[str, str]) -> None:
    """Raise InputError if the module uses randomness, or has changed its state since `earlier_weights` were hashed."""
    inputs = eager.encoder.encode_request(example)
    generator_state = torch.get_rng_state()
    first_response = {name: array.copy() for name, array in eager.run_inputs(inputs).items()}
    if not torch.equal(generator_state, torch.get_rng_state()):
        raise InputError(
            "the module draws random numbers in evaluation mode, so its outputs cannot be verified. "
            "Pass training=self.training to functional dropout, and set dropout_p to 0 unless self.training."
        )
    second_response = eager.run_inputs(inputs)
    weights = _hash_weights(eager.module.module)
    changed_keys = [key for key, digest in weights.items() if earlier_weights.get(key) != digest]
    if changed_keys:
        raise InputError(
            f"the module modifies {changed_keys[0]} as it runs, so a response would depend on earlier requests. "
            "Remove the update from forward. In an nn.Embedding, max_norm is such an update."
        )
    for name, array in first_response.items():
        if not np.array_equal(array, second_response[name]):
            raise InputError(
                f"the output {name} differs between two calls on example 0. Remove the module's state or randomness."
            )


def _hash_weights(module: nn.Module) -> dict[str, str]:
    """Return the SHA-256 of the bytes of each dense tensor in the state dict."""
    return {
        key: hashlib.sha256(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data).hexdigest()
        for key, tensor in module.state_dict().items()
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_quantized
    }


def adopt_bundle_bounds(config: ModuleConfig, bundle_config: ModuleConfig, name: Path) -> ModuleConfig:
    """Return the bundle's configuration with the weights of `config`, which is that of the factory `name`.

    The factory's examples may have changed since the export, and with them its default bounds.

    Raises:
        InputError: The two have different inputs or outputs.
    """
    if config.format_interface() != bundle_config.format_interface():
        raise InputError(
            f"{name} has the interface {config.format_interface()}, and the bundle has "
            f"{bundle_config.format_interface()}. Pass the factory that the bundle was exported from."
        )
    return bundle_config.model_copy(update={"weights": config.weights})
