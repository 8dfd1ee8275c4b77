"""The options of `verify`, in a module that is quick to import."""

from dataclasses import dataclass


@dataclass(frozen=True)
class VerifyOptions:
    """What to measure, and the thresholds. Each latency threshold applies at every batch size.

    Attributes:
        batches: The batch sizes to time. Empty selects the family's defaults.
        seconds: The timing duration for each model and batch size.
        concurrency: The numbers of concurrent callers to time. Empty selects `latency.DEFAULT_GPU_CALLER_COUNTS` on a
            GPU, and none on a CPU.
        min_speedup: The minimum speed-up over eager PyTorch, or None for no gate.
        max_p99_ms: The maximum 99th percentile of a call's time, or None for no gate.
        max_slowdown: The margin for a slowdown against a baseline bundle, as a fraction of the baseline's time.
        max_quality_loss: The margin for a loss of quality against a baseline bundle. None selects the family's.
        exclude_seen: Whether retrieval quality is measured without the items in each user's history.
    """

    batches: tuple[int, ...] = ()
    seconds: float = 1.5
    concurrency: tuple[int, ...] = ()
    min_speedup: float | None = None
    max_p99_ms: float | None = None
    max_slowdown: float = 0.1
    max_quality_loss: float | None = None
    exclude_seen: bool = False
