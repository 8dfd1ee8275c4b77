"""Compiles parts of a model with `torch.compile` while it trains on a GPU. Inference and the CPU run them eagerly."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# Every layer shares one function, which is compiled again for a size of 0 or 1 and for each model. Past Dynamo's
# default limit of 8 it would run eagerly, where FlexAttention computes every score.
RECOMPILE_LIMIT = 64


def is_cuda_training(x: Tensor) -> bool:
    """Return whether `x` is an activation on a GPU that a backward pass will reach."""
    return x.is_cuda and x.requires_grad and torch.is_grad_enabled()


@cache
def compile_function(function: Callable[..., T], dynamic: bool | None = True) -> Callable[..., T]:
    """Return `function` compiled for dynamic shapes, because each micro-batch has its own lengths.

    With `dynamic` as None, a size or an integer is a constant until it first changes, as a block size never does.
    """
    import torch._dynamo
    from torch.fx.experimental import _config as shape_config

    compiled_function = torch.compile(function, dynamic=dynamic)

    def call_compiled(*arguments: Any, **options: Any) -> T:
        # Without `use_duck_shape`, two sizes that happen to be equal in the first call remain independent.
        independent_sizes = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
        with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT), independent_sizes:
            return compiled_function(*arguments, **options)

    return call_compiled


def compile_for_training(function: Callable[..., T], x: Tensor) -> Callable[..., T]:
    """Return the compiled `function` if the activation `x` is part of a training step on a GPU, and else `function`."""
    return compile_function(function) if is_cuda_training(x) else function
