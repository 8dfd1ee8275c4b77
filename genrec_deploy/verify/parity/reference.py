"""PyTorch runners that substitute for a bundle's compiled graphs, and can follow the bundle's probe outputs."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from genrec_deploy.core import devices
from genrec_deploy.core.devices import Device, Precision
from genrec_deploy.core.errors import GateError
from genrec_deploy.core.graph import Runner, Signature
from genrec_deploy.core.probes import ProbeHandler, install_handler

ProbeValues = dict[str, Tensor]  # one call's probe outputs, by name
MATMULS = (F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)
TF32_MASK = -(1 << 13)  # keeps the 10 highest of fp32's 23 mantissa bits


class ProbeMismatchError(GateError):
    """A bundle's probe output is missing, or cannot replace the reference's value."""


class ProbeRecorder:
    """Implements `Runner` around a compiled graph's runner, and appends each call's probe outputs to `calls`."""

    def __init__(self, signature: Signature, runner: Runner, calls: list[ProbeValues]) -> None:
        self.signature = signature
        self.runner = runner
        self.calls = calls

    def to_device(self, array: np.ndarray) -> Any:
        return self.runner.to_device(array)

    def run(self, inputs: Sequence[Any], output_count: int | None = None) -> Sequence[Any]:
        results = self.runner.run(inputs)
        model_output_count = len(self.signature.model_outputs)
        probes = zip(self.signature.probe_names, results[model_output_count:], strict=True)
        self.calls.append({name: torch.from_dlpack(value) for name, value in probes})
        return results[: output_count or model_output_count]


@dataclass(frozen=True)
class StateRecord:
    """A state probe's values (valid tokens, width) in the bundle and in a reference run."""

    name: str
    bundle: Tensor
    reference: Tensor
    experts: Tensor | None  # (valid tokens, k), if a router ran in this sublayer


@dataclass(frozen=True)
class SelectionRecord:
    """A reference run's scores (valid rows, options), and the bundle's selection from them (valid rows, k)."""

    name: str
    scores: Tensor
    indices: Tensor


ProbeRecord = StateRecord | SelectionRecord


@dataclass
class ForcingSession:
    """The bundle's calls that a reference has yet to follow, and the reference's own values at each probe."""

    pending_calls: deque[ProbeValues] = field(default_factory=deque)
    records: list[ProbeRecord] = field(default_factory=list)


class _ForcingHandler(ProbeHandler):
    """Teacher forcing: records the reference's value at each probe, and continues from the bundle's."""

    def __init__(self, bundle_values: ProbeValues, records: list[ProbeRecord]) -> None:
        super().__init__()
        self.bundle_values = bundle_values
        self.records = records
        self.expert_indices: Tensor | None = None  # the last router's selection, for the state probe that follows it

    def _get_bundle_value(self, name: str, reference: Tensor) -> Tensor:
        """Return the bundle's value of the probe `name`, on the device of `reference`."""
        value = self.bundle_values.get(name)
        if value is None or value.shape != reference.shape:
            raise ProbeMismatchError(f"the bundle has no probe {name} of shape {tuple(reference.shape)}")
        return value.to(reference.device)

    def handle_state(self, name: str, states: Tensor, valid_mask: Tensor | None) -> Tensor:
        value = self._get_bundle_value(name, states)
        rows = slice(None) if valid_mask is None else valid_mask
        experts = None if self.expert_indices is None else self.expert_indices[: len(states)][rows]
        self.records.append(StateRecord(name, value[rows], states[rows], experts))
        self.expert_indices = None
        return value

    def handle_selection(self, name: str, scores: Tensor, indices: Tensor, valid_mask: Tensor | None) -> Tensor:
        value = self._get_bundle_value(name, indices)
        is_out_of_range = value.min() < 0 or value.max() >= scores.shape[1]
        if is_out_of_range or (value.sort().values.diff() == 0).any():
            raise ProbeMismatchError(f"the bundle's {name} has a repeated or out-of-range index")
        rows = slice(None) if valid_mask is None else valid_mask
        self.records.append(SelectionRecord(name, scores[rows], value[rows]))
        self.expert_indices = None if valid_mask is None else value  # only a router passes `valid_mask`
        return value


class _EmulatedMatmuls(TorchFunctionMode):
    """Accumulates each matmul in fp32 and rounds its result, at fp32's speed on a CPU without half precision.

    It rounds wherever any backend may: attention also rounds its scores and its weights, as an unfused one does.
    """

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self.precision = precision

    def _convert_operand(self, operand: Tensor | None) -> Tensor | None:
        """Return `operand` in fp32. In tf32, also truncate its mantissa."""
        if operand is None:
            return None
        if self.precision == "tf32":
            return (operand.view(torch.int32) & TF32_MASK).view(torch.float32)
        return operand.float()

    def _run_matmul(self, matmul: Any, *operands: Tensor) -> Tensor:
        return matmul(*map(self._convert_operand, operands)).to(operands[0].dtype)

    def _compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float | None = None
    ) -> Tensor:
        scores = self._run_matmul(torch.matmul, query, key.mT).float()
        if scale is None:
            scale = query.shape[-1] ** -0.5
        weights = (scores * scale + bias).softmax(-1)
        return self._run_matmul(torch.matmul, weights.to(value.dtype), value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.precision in ("tf32", "fp16", "bf16"):
            if func in MATMULS:
                return self._run_matmul(func, *args)
            if func is F.scaled_dot_product_attention:
                return self._compute_attention(*args, **kwargs)
        return func(*args, **kwargs)


class ReferenceRunner:
    """Implements `Runner` with an export module in eager PyTorch.

    While `session` has pending calls, each run takes the next one and continues from its probe values.
    """

    def __init__(
        self, module: nn.Module, signature: Signature, device: Device, precision: Precision, session: ForcingSession
    ) -> None:
        """Move `module` to `device` in place, and set it to evaluation mode."""
        self.module = module.to(device).eval()
        self.device = device
        self.precision = precision
        self.session = session
        self.resident_flags = [name in signature.resident_outputs for name in signature.model_outputs]

    def to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    @torch.inference_mode()
    def run(self, inputs: Sequence[Any], output_count: int | None = None) -> list[Any]:
        tensors = [self.to_device(value) if isinstance(value, np.ndarray) else value for value in inputs]
        handler = None
        if self.session.pending_calls:
            handler = _ForcingHandler(self.session.pending_calls.popleft(), self.session.records)
        with install_handler(handler), devices.configure_tf32(self.device, "fp32"), _EmulatedMatmuls(self.precision):
            results = self.module(*tensors)[:output_count]
        return [
            result if is_resident else result.cpu().numpy()
            for result, is_resident in zip(results, self.resident_flags, strict=False)
        ]
