"""Plans the parity check of a module: its examples, sizes across each axis, extreme values, and each integer value."""

import math

import numpy as np

from genrec_deploy.core.parity_plan import Coverage, ParityCase, ParityPlan
from genrec_deploy.module.config import ModuleConfig
from genrec_deploy.module.evaluation.comparison import sample_indices
from genrec_deploy.module.evaluation.request_generation import (
    AxisSizes,
    RequestGenerator,
    format_axis_sizes,
    list_boundary_sizes,
    remove_duplicate_sizes,
    sort_if_ascending,
)
from genrec_deploy.module.inference.eager import EagerModule
from genrec_deploy.module.inference.requests import Arrays

MAX_EXAMPLES = 1000
MAX_SIZES_PER_AXIS = 32  # evenly spaced; the sizes around each power of two are added
MAX_SWEEP_REQUESTS = 32  # for each integer input


def plan_parity(eager: EagerModule) -> ParityPlan:
    """Return the cases within the bundle's bounds, which `eager` has adopted. Each request is one that `eager` runs.

    The bundle has no part in that choice, so it cannot avoid a request on which it would fail.
    """
    config = eager.config
    generator = RequestGenerator(eager)
    with eager.move_to_cpu():
        size_cases, size_coverage = _generate_size_cases(generator)
        cases = [*size_cases, *_generate_extreme_cases(generator), *_generate_sweep_cases(generator)]
        example_indices = sample_indices(len(eager.examples), MAX_EXAMPLES).tolist()
        example_cases = [
            ParityCase("the examples", [eager.examples[index]], first_row=index + 1)
            for index in example_indices
            if generator.is_accepted(eager.examples[index])
        ]

    requests = [request for case in cases for request in case.requests]
    coverage = [size_coverage, Coverage("examples", len(example_cases), len(example_indices), "direct comparison")]
    for name, spec in config.inputs.items():
        if spec.is_integer:
            values = {value for request in requests for value in np.unique(request[name]).tolist()}
            coverage.append(Coverage(f"values of {name}", len(values), int(spec.most - spec.least) + 1))
    return ParityPlan(cases, coverage, example_cases)


def _generate_size_cases(generator: RequestGenerator) -> tuple[list[ParityCase], Coverage]:
    """Return a random request for each planned combination of sizes, and how many of those the module accepts."""
    variants = _list_size_variants(generator.config)
    cases = []
    for axis_sizes in variants:
        request = generator.draw_request(axis_sizes)
        if request is not None:
            cases.append(ParityCase(format_axis_sizes(axis_sizes), [request]))
    return cases, Coverage("planned shapes", len(cases), len(variants))


def _list_size_variants(config: ModuleConfig) -> list[AxisSizes]:
    """Return the boundary sizes, the maximum of all axes together, and a sweep of each axis at typical other sizes."""
    variants = [*list_boundary_sizes(config), config.get_axis_sizes("most")]
    typical_sizes = config.get_axis_sizes("typical")
    for name, axis in config.axes.items():
        sizes = set((axis.least + sample_indices(axis.most - axis.least + 1, MAX_SIZES_PER_AXIS)).tolist())
        sizes |= {2**exponent + offset for exponent in range(axis.most.bit_length()) for offset in (-1, 0, 1)}
        variants += [typical_sizes | {name: size} for size in sorted(sizes) if axis.least <= size <= axis.most]
    return remove_duplicate_sizes(variants)


def _generate_extreme_cases(generator: RequestGenerator) -> list[ParityCase]:
    """Return requests in which an input has its minimum or maximum everywhere, or at either end as padding does."""
    axis_sizes = generator.config.get_axis_sizes("typical")
    random_request = generator.draw_request(axis_sizes)
    if random_request is None:
        return []
    cases = []
    for name, spec in generator.config.inputs.items():
        array = random_request[name]
        fill_masks = {"everywhere": np.ones(array.shape, bool)}
        if array.ndim and array.shape[-1] > 1:
            is_first_half = np.arange(array.shape[-1]) < array.shape[-1] // 2
            fill_masks |= {"at the start": is_first_half, "at the end": ~is_first_half}
        for bound_name, value in (("minimum", spec.least), ("maximum", spec.most)):
            for location, fill_mask in fill_masks.items():
                filled_array = np.where(fill_mask, np.array(value, spec.dtype), array)
                request = random_request | {name: sort_if_ascending(spec, filled_array)}
                if generator.is_accepted(request):
                    cases.append(ParityCase(f"the {bound_name} of {name} {location}", [request]))
    return cases


def _generate_sweep_cases(generator: RequestGenerator) -> list[ParityCase]:
    """Return requests that together hold each value of each integer input, or evenly spaced values if too many."""
    config = generator.config
    cases = []
    for name, spec in config.inputs.items():
        if not spec.is_integer:
            continue
        value_count = int(spec.most - spec.least) + 1
        axis_sizes = config.get_axis_sizes("typical")
        if math.prod(spec.resolve_shape(axis_sizes)) * MAX_SWEEP_REQUESTS < value_count:
            axis_sizes |= {axis: config.axes[axis].most for axis in spec.shape if isinstance(axis, str)}
        shape = spec.resolve_shape(axis_sizes)
        stride = -(-value_count // (math.prod(shape) * MAX_SWEEP_REQUESTS))
        values = np.array(range(int(spec.least), int(spec.most) + 1, stride), spec.dtype)
        request_count = math.ceil(len(values) / math.prod(shape))
        requests: list[Arrays] = []
        for array in np.resize(values, (request_count, *shape)):
            request = generator.draw_request(axis_sizes, {name: sort_if_ascending(spec, np.asarray(array))})
            if request is not None:
                requests.append(request)
        cases += [
            ParityCase(f"the values of {name}", [request], first_row=row) for row, request in enumerate(requests, 1)
        ]
    return cases
