"""The training results that `train` and `distill` print, from the `origin` of a checkpoint's manifest."""

from collections.abc import Iterator, Mapping
from typing import Any

NO_VALIDATION_MESSAGE = "The log has no event after the split, so validation quality is not measured."
EPOCH_NAMES = {"pretraining": "pre-training epoch", "encoder_training": "encoder epoch", "training": "epoch"}
STOP_REASONS = {"epochs": "", "patience": "; stopped early", "time": "; stopped by the time budget"}


def format_training_stages(origin: Mapping[str, Any]) -> Iterator[str]:
    """Yield each stage's best epoch, time and throughput, then each layer's range of expert loads."""
    for stage, epoch_name in EPOCH_NAMES.items():
        result = origin.get(stage)
        if not result:
            continue
        yield (
            f"Kept the weights of {epoch_name} {result['best_epoch']}, of {len(result['training_loss'])} trained "
            f"({result['seconds']:.0f} s in {result['precision']}{STOP_REASONS[result['stopped_by']]})."
        )
        gflops = result["gflops_per_second"]
        if gflops:
            peak_gflops = result["matrix_rate"]
            yield (
                f"Training ran at {gflops:,.1f} GFLOP/s excluding padding: {gflops / peak_gflops:.0%} "
                f"of the measured matmul peak ({peak_gflops:,.0f} GFLOP/s)."
            )
    for layer, loads in enumerate(origin.get("expert_load", []), 1):
        yield f"Layer {layer}: each of {len(loads)} experts has {min(loads):.1%} to {max(loads):.1%} of the load."
