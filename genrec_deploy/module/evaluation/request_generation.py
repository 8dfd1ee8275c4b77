"""Generates seeded requests from a module's bounds alone, so that they hold nothing of the user's examples."""

from collections.abc import Iterable, Mapping

import numpy as np

from genrec_deploy.core.errors import InputError, NonFiniteScoresError, RequestError
from genrec_deploy.module.config import InputConfig, ModuleConfig
from genrec_deploy.module.inference.predictor import ModulePredictor
from genrec_deploy.module.inference.requests import Arrays

MAX_ATTEMPTS = 48
MAX_TIMED_REQUESTS = 32  # they all have the same shapes, and each may be large

AxisSizes = dict[str, int]


class RequestGenerator:
    """Draws random requests that each of `models` accepts, within the bounds of `config` or else of the first model.

    Bounds cannot express that a length must fit its sequence, or that each column has its own vocabulary. After a
    rejection, the next attempt therefore draws some of the integer inputs from the low end of their range.

    Attributes:
        last_error: The reason for the last rejection.
    """

    def __init__(self, *models: ModulePredictor, config: ModuleConfig | None = None) -> None:
        self.models = models
        self.config = config or models[0].config
        self.random = np.random.default_rng(0)
        self.last_error = ""

    def draw_request(self, axis_sizes: AxisSizes, fixed_inputs: Mapping[str, np.ndarray] = {}) -> Arrays | None:
        """Return an accepted request with `axis_sizes` and `fixed_inputs`, or None if every attempt is rejected."""
        drawn_inputs = {name: spec for name, spec in self.config.inputs.items() if name not in fixed_inputs}
        for attempt in range(MAX_ATTEMPTS if drawn_inputs else 1):
            request = dict(fixed_inputs)
            for name, spec in drawn_inputs.items():
                request[name] = self._draw_input(spec, spec.resolve_shape(axis_sizes), attempt)
            if self.is_accepted(request):
                return request
        return None

    def require_request(self, axis_sizes: AxisSizes) -> Arrays:
        """Return the result of `draw_request`. Raise InputError if there is none."""
        request = self.draw_request(axis_sizes)
        if request is None:
            raise InputError(
                f"no generated request works with {format_axis_sizes(axis_sizes)}: {self.last_error} "
                "Correct axis_bounds or dynamic_axes, or make the module accept such requests."
            )
        return request

    def draw_typical_requests(self, count: int) -> list[Arrays]:
        """Return up to `count` requests with each axis at its median size in the examples."""
        axis_sizes = self.config.get_axis_sizes("typical")
        return [self.require_request(axis_sizes) for _ in range(min(count, MAX_TIMED_REQUESTS))]

    def is_accepted(self, request: Arrays) -> bool:
        """Return whether every model runs `request` without an error or a NaN."""
        try:
            for model in self.models:
                model.predict([request])
        except (RequestError, NonFiniteScoresError) as error:
            self.last_error = str(error).removeprefix("request 0: ")
            return False
        return True

    def _draw_input(self, spec: InputConfig, shape: tuple[int, ...], attempt: int) -> np.ndarray:
        if spec.dtype == "bool":
            return np.asarray(self.random.random(shape) < (0.5 if attempt == 0 else self.random.random()))
        if not spec.is_integer:
            return np.asarray(self.random.uniform(spec.least, spec.most, shape), spec.dtype)
        span = int(spec.most - spec.least)
        if attempt == MAX_ATTEMPTS - 1:
            span = 0
        elif attempt and self.random.random() < 0.5:
            span >>= int(self.random.integers(span.bit_length() + 1))
        least = int(spec.least)
        array = np.asarray(self.random.integers(least, least + span, shape, endpoint=True), spec.dtype)
        if spec.ascending and attempt:
            array[..., 0] = least
        return sort_if_ascending(spec, array)


def sort_if_ascending(spec: InputConfig, array: np.ndarray) -> np.ndarray:
    """Return `array`, sorted along its last dimension if the examples are. PyTorch does not validate offsets."""
    return np.sort(array) if spec.ascending else array


def list_boundary_sizes(config: ModuleConfig) -> list[AxisSizes]:
    """Return the typical sizes, the minimum sizes, and each axis at its maximum with the others at their minimum."""
    min_sizes = config.get_axis_sizes("least")
    max_variants = [min_sizes | {name: axis.most} for name, axis in config.axes.items()]
    return remove_duplicate_sizes([config.get_axis_sizes("typical"), min_sizes, *max_variants])


def remove_duplicate_sizes(variants: Iterable[AxisSizes]) -> list[AxisSizes]:
    """Return the distinct elements of `variants`, in order."""
    return list({tuple(sorted(sizes.items())): sizes for sizes in variants}.values())


def format_axis_sizes(axis_sizes: AxisSizes) -> str:
    """Return text such as "batch 1, length 50"."""
    return ", ".join(f"{name} {size}" for name, size in axis_sizes.items()) or "the fixed shapes"


def generate_requests(model: ModulePredictor, count: int) -> list[Arrays]:
    """Return up to `count` requests of typical size."""
    return RequestGenerator(model).draw_typical_requests(count)


def generate_shared_requests(model: ModulePredictor, other_model: ModulePredictor, count: int) -> list[Arrays]:
    """Return up to `count` requests within the bounds of both models. Raise InputError if there are none."""
    config = _intersect_bounds(model.config, other_model.config)
    generator = RequestGenerator(model, other_model, config=config) if config else None
    if generator is None or generator.draw_request(generator.config.get_axis_sizes("typical")) is None:
        raise InputError(
            "the baseline has other inputs or bounds than the bundle, so they cannot run the same requests. "
            "Verify the bundle with no baseline."
        )
    return generator.draw_typical_requests(count)


def _intersect_bounds(config: ModuleConfig, other: ModuleConfig) -> ModuleConfig | None:
    """Return `config` narrowed to the bounds of the inputs and axes that `other` also has, or None if one is empty."""
    inputs = dict(config.inputs)
    for name in inputs.keys() & other.inputs.keys():
        if inputs[name].is_integer and other.inputs[name].is_integer:
            least = max(inputs[name].least, other.inputs[name].least)
            most = min(inputs[name].most, other.inputs[name].most)
            inputs[name] = inputs[name].model_copy(update={"least": least, "most": most})
    axes = dict(config.axes)
    for name in axes.keys() & other.axes.keys():
        least = max(axes[name].least, other.axes[name].least)
        most = min(axes[name].most, other.axes[name].most)
        typical = min(max(axes[name].typical, least), most)
        axes[name] = axes[name].model_copy(update={"least": least, "typical": typical, "most": most})
    if any(spec.least > spec.most for spec in inputs.values()):
        return None
    return config.model_copy(update={"inputs": inputs, "axes": axes})
