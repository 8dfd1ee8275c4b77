"""Finds the output values that depend on how a module's selections, such as `topk`, resolve near-ties."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from genrec_deploy.core.schema import Json
from genrec_deploy.module.evaluation.comparison import TOLERANCES, compute_errors, compute_scaled_response
from genrec_deploy.module.inference.eager import EagerModule
from genrec_deploy.module.inference.requests import Arrays

SELECTION_NAMES = ("topk", "sort", "argsort", "argmax", "argmin", "max", "min")
SELECTIONS = {getattr(owner, name) for owner in (torch, Tensor) for name in SELECTION_NAMES}
NEAR_TIE = 1e-5  # the largest relative perturbation of a score
PERTURBED_RUN_COUNT = 16


class _PerturbedSelections(TorchFunctionMode):
    """Takes the indices of each selection from slightly perturbed scores. The selected values stay as they are."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)
        self.selection_count = 0
        self.noise_sign = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in SELECTIONS or not args or not args[0].is_floating_point():
            return result
        if isinstance(result, Tensor) and result.is_floating_point():  # a maximum or minimum without indices
            return result
        self.selection_count += 1
        perturbed_result = func(self._perturb_scores(args[0]), *args[1:], **(kwargs or {}))
        if isinstance(result, Tensor):
            return perturbed_result
        return type(result)((result.values, perturbed_result.indices))

    def _perturb_scores(self, scores: Tensor) -> Tensor:
        """Add noise that is relative to each score, or to the scores' median magnitude if that is larger."""
        limit = torch.finfo(torch.float32).max
        scores = scores.double().clamp(-limit, limit)  # so that infinite scores are perturbed too
        magnitudes = scores.abs()
        floor = magnitudes.unique().median().clamp(min=torch.finfo(torch.float32).tiny, max=1)
        noise = torch.rand(scores.shape, generator=self.generator, dtype=torch.float64) * 2 - 1
        return scores + self.noise_sign * NEAR_TIE * noise.to(scores.device) * magnitudes.maximum(floor)


def find_tied_values(eager: EagerModule, request: Json, expected: Arrays) -> Arrays:
    """Return a flat mask for each output: the values of `expected` that change if near-ties resolve differently."""
    masks = {name: np.zeros(array.size, bool) for name, array in expected.items()}
    mode = _PerturbedSelections()
    for run_index in range(PERTURBED_RUN_COUNT):
        # Two consecutive runs have opposite noise, so that one of them reverses any exact tie.
        mode.generator.manual_seed(run_index // 2)
        mode.noise_sign = -1 if run_index % 2 else 1
        with mode:
            response = compute_scaled_response(eager, request)
        if not mode.selection_count:
            break
        for name, array in response.items():
            if array.shape == expected[name].shape:
                masks[name] |= compute_errors(array, expected[name]) > TOLERANCES["fp32"].worst
    return masks
