"""Points in a model at which a reduced-precision bundle exposes intermediate values to `verify`.

A model calls `probe_state` after each sublayer, and `select_top_k` for each discrete choice. With no handler
installed they are the identity and `torch.topk`. `export` installs a handler that turns the values into extra graph
outputs, and `verify` installs one that substitutes a bundle's values into a reference run.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling


class ProbeHandler:
    """Receives the probes of one forward pass. The nth probe with a label has the name `LABEL_n`."""

    def __init__(self) -> None:
        self._label_counts: Counter[str] = Counter()

    def assign_name(self, label: str) -> str:
        """Count a probe with `label`, and return its unique name."""
        self._label_counts[label] += 1
        return f"{label}_{self._label_counts[label]}"

    def handle_state(self, name: str, states: Tensor, valid_mask: Tensor | None) -> Tensor | None:
        """Return a replacement for `states` (tokens, width), or None to keep them."""
        raise NotImplementedError

    def handle_selection(self, name: str, scores: Tensor, indices: Tensor, valid_mask: Tensor | None) -> Tensor | None:
        """Return a replacement for `indices` (rows, k), or None to keep them."""
        raise NotImplementedError


_handler: ContextVar[ProbeHandler | None] = ContextVar("probe_handler", default=None)


@contextmanager
def install_handler(handler: ProbeHandler | None) -> Iterator[None]:
    """Send this thread's probes to `handler` within the block. None disables probing."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def is_probing() -> bool:
    """Return whether this thread has a handler. Without one, a model may skip the work of preparing a probe."""
    return _handler.get() is not None


def probe_state(label: str, states: Tensor, valid_mask: Tensor | None = None, batch_size: Any = None) -> Tensor:
    """Expose the residual stream of the batch's first sequence, so that the cost does not grow with the batch.

    Args:
        label: The sublayer that produced `states`.
        states: (batch, tokens, width), or (batch * tokens, width) with `batch_size`.
        valid_mask: (batch, tokens), False for padding whose values may differ between backends.
        batch_size: The number of sequences in a flattened `states`.

    Returns:
        `states`, or a copy with the handler's replacement as its first sequence.
    """
    handler = _handler.get()
    if handler is None:
        return states
    sequences = states if batch_size is None else states.unflatten(0, (batch_size, -1))
    first_mask = None if valid_mask is None else valid_mask[0]
    replacement = handler.handle_state(handler.assign_name(label), sequences[0].float(), first_mask)
    if replacement is None:
        return states
    sequences = sequences.clone()
    sequences[0] = replacement
    return sequences.reshape(states.shape)


def select_top_k(label: str, scores: Tensor, k: int, valid_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the `k` highest of each row of `scores` (rows, options) and their indices, and expose the indices.

    A router passes `valid_mask` (rows), and has a row for each token. `verify` then also compares the next state
    probe on each option's tokens alone, so that a fault in one expert is not diluted by the others.
    """
    values, indices = scores.topk(k)
    # Dynamo cannot trace a context variable. Export does not use Dynamo, and a training step has no handler.
    handler = None if is_dynamo_compiling() else _handler.get()
    if handler is None:
        return values, indices
    replacement = handler.handle_selection(handler.assign_name(label), scores, indices, valid_mask)
    if replacement is None:
        return values, indices
    return scores.gather(1, replacement), replacement


class _ProbeCollector(ProbeHandler):
    """Records each probe's value by name, and replaces none."""

    def __init__(self) -> None:
        super().__init__()
        self.outputs: dict[str, Tensor] = {}

    def handle_state(self, name: str, states: Tensor, valid_mask: Tensor | None) -> None:
        self.outputs[name] = states.clone()  # a view would keep the whole batch's buffer alive

    def handle_selection(self, name: str, scores: Tensor, indices: Tensor, valid_mask: Tensor | None) -> None:
        self.outputs[name] = indices


def record_selection(label: str, indices: Tensor) -> None:
    """Expose the `indices` that a fused operator, which only a trace has, selected in place of `select_top_k`."""
    handler = _handler.get()
    if handler is not None:
        assert isinstance(handler, _ProbeCollector)
        handler.outputs[handler.assign_name(label)] = indices


def append_probe_outputs(module: nn.Module, names: list[str]) -> nn.Module:
    """Wrap `module` so that its probes follow its outputs. Each forward pass writes their names to `names`."""

    class ProbedModule(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module = module

        def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
            collector = _ProbeCollector()
            with install_handler(collector):
                outputs = self.module(*inputs)
            names[:] = collector.outputs
            return *outputs, *collector.outputs.values()

    return ProbedModule()
