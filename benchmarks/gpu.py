"""Time the attention kernel and both model families on a GPU, and write one report. Without a GPU, exit with 3."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import genrec_deploy
from benchmarks import engines, ranking, retrieval
from benchmarks.common import REQUEST_POOL_SIZE, Row, compare_latencies, format_rows
from benchmarks.ranker_training import measure_peak_fraction
from genrec_deploy import api
from genrec_deploy.core import devices
from genrec_deploy.ops.attention import compute_attention_mask, compute_dense_attention
from genrec_deploy.ranking.inference.predictor import Ranker
from genrec_deploy.ranking.presets import read_ranker_preset
from genrec_deploy.retrieval.evaluation.parity_cases import generate_typical_requests
from genrec_deploy.retrieval.inference.predictor import Retriever
from genrec_deploy.targets import TARGETS
from genrec_deploy.verify.timing import TimedCall, sample_batches

# The attention sizes of sort-base.
HEAD_COUNT = 8
HEAD_DIM = 64
WINDOW = 256
TAIL = 128
CANDIDATE_COUNT = 128

PRECISION: devices.Precision = "fp16"
ATTENTION_BASELINE_NAME = "masked SDPA"
ATTENTION_SHAPES = ((1024, 32), (4096, 1), (4096, 8))  # (events, batch size)
ATTENTION_TOLERANCE = 1e-2
LAUNCHES_PER_CALL = 20  # kernel launches for each synchronization
MODEL_BATCH_SIZES = [1, 32]
OPTIONAL_TARGETS = ("tensorrt", "tensorrt-rtx", "onnx")

AttentionCall = Callable[[], Tensor]  # returns (batch, heads, tokens, head_dim)


def build_attention_calls(
    event_count: int, batch_size: int, device: devices.Device, dtype: torch.dtype
) -> dict[str, AttentionCall]:
    """Return each attention implementation by name, bound to the same random inputs.

    The masks and the memory layouts of PyTorch's implementations are prepared here, so that they are not timed.

    Raises:
        AssertionError: An implementation's output differs from that of `compute_dense_attention`.
    """
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    from genrec_deploy.ops.triton.attention_kernel import plan_attention

    token_count = event_count + CANDIDATE_COUNT
    q, k, v = torch.randn(3, batch_size, token_count, HEAD_COUNT, HEAD_DIM, device=device, dtype=dtype)
    prefix_k = k[:, :event_count].contiguous()
    prefix_v = v[:, :event_count].contiguous()
    candidate_k = k[:, event_count:].contiguous()
    candidate_v = v[:, event_count:].contiguous()
    prefix_lengths = torch.full((batch_size,), event_count, device=device)
    kernel_inputs = (q, prefix_k, prefix_v, candidate_k, candidate_v, prefix_lengths)
    launch = plan_attention(
        kernel_inputs, is_plugin=False, window=WINDOW, tail=TAIL, head_count=HEAD_COUNT, head_dim=HEAD_DIM
    )

    def run_triton_kernel() -> Tensor:
        return launch.run(kernel_inputs).transpose(1, 2)

    prefix_length = prefix_lengths[0].clone()

    def compute_flex_mask(_batch: Tensor, _head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        return compute_attention_mask(query_index - event_count, key_index - event_count, prefix_length, WINDOW, TAIL)

    positions = torch.arange(-event_count, CANDIDATE_COUNT, device=device)
    dense_mask = compute_attention_mask(positions[:, None], positions, prefix_length, WINDOW, TAIL)
    block_mask = create_block_mask(compute_flex_mask, None, None, token_count, token_count, device)
    heads_first_qkv = (q.transpose(1, 2).contiguous(), k.transpose(1, 2).contiguous(), v.transpose(1, 2).contiguous())
    compiled_flex_attention = torch.compile(flex_attention, dynamic=False)
    calls: dict[str, AttentionCall] = {
        ATTENTION_BASELINE_NAME: partial(F.scaled_dot_product_attention, *heads_first_qkv, attn_mask=dense_mask),
        "FlexAttention": partial(compiled_flex_attention, *heads_first_qkv, block_mask=block_mask),
        "Triton kernel": run_triton_kernel,
    }

    # This also compiles each kernel, which must happen before a CUDA graph captures it.
    expected = compute_dense_attention(*kernel_inputs, WINDOW, TAIL).transpose(1, 2)
    for call in calls.values():
        torch.testing.assert_close(call(), expected, atol=ATTENTION_TOLERANCE, rtol=ATTENTION_TOLERANCE)
    return calls


def capture_cuda_graph(call: AttentionCall) -> TimedCall:
    """Return a call that replays `LAUNCHES_PER_CALL` launches of `call`, so that Python's overhead is not timed.

    The graph does not own the tensors that it reads, so the caller must keep `call` alive.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(LAUNCHES_PER_CALL):
            call()

    def replay_graph(_input: object) -> None:
        graph.replay()
        torch.cuda.synchronize()

    return replay_graph


def time_attention(seconds: float) -> Iterator[Row]:
    """Yield the latency of each attention implementation at each of `ATTENTION_SHAPES`."""
    for event_count, batch_size in ATTENTION_SHAPES:
        calls = build_attention_calls(event_count, batch_size, "cuda", devices.get_weight_dtype(PRECISION))
        graph_calls = {name: capture_cuda_graph(call) for name, call in calls.items()}
        columns = {"events": event_count, "batch": batch_size, "launches": LAUNCHES_PER_CALL}
        yield from compare_latencies(graph_calls, ATTENTION_BASELINE_NAME, [None], seconds, **columns)


def load_models(checkpoint_path: Path, targets: list[str]) -> dict[str, Any]:
    """Return the two baselines of a checkpoint, and its bundle for each of `targets`, by name."""
    models = {
        "eager": engines.load_eager_model(checkpoint_path, "cuda", PRECISION, None),
        "torch.compile": engines.load_torch_compile_model(checkpoint_path, "cuda", PRECISION, None),
    }
    for target in targets:
        models[target] = genrec_deploy.load(_get_bundle_path(checkpoint_path, target), prefix_cache_mb=0)
    return models


def time_students(models: Mapping[str, Retriever], batch_sizes: list[int], seconds: float) -> Iterator[Row]:
    """Yield each student's latency at each batch size, on histories of mixed lengths."""
    requests = generate_typical_requests(models["eager"], REQUEST_POOL_SIZE)
    calls = {name: model.predict for name, model in models.items()}
    for batch_size in batch_sizes:
        yield from compare_latencies(calls, "eager", sample_batches(requests, batch_size), seconds, batch=batch_size)


def time_rankers(models: Mapping[str, Ranker], batch_sizes: list[int], seconds: float) -> Iterator[Row]:
    """Yield each ranker's latency at each batch size, on histories of the maximum length."""
    max_history = models["eager"].config.sort.history
    return ranking.time_rankers(models, [max_history], CANDIDATE_COUNT, batch_sizes, seconds)


def _get_bundle_path(checkpoint_path: Path, target: str) -> Path:
    return Path(f"{checkpoint_path}-{target}")


def export_bundles(checkpoint_paths: list[Path], targets: list[str]) -> None:
    """Export each checkpoint to each target, in parallel processes, because compilation is most of the run time.

    If any export fails, exit with the status of the first that did, after all have finished.
    """
    processes = []
    for checkpoint_path in checkpoint_paths:
        for target in targets:
            command = [sys.executable, "-m", "genrec_deploy", "export", str(checkpoint_path), "--target", target]
            command += ["-o", str(_get_bundle_path(checkpoint_path, target))]
            command += ["--device", "cuda", "--precision", PRECISION]
            processes.append(subprocess.Popen(command, stdout=sys.stderr))
    exit_codes = [process.wait() for process in processes]
    failure_codes = [code for code in exit_codes if code]
    if failure_codes:
        sys.exit(failure_codes[0])


def select_targets() -> tuple[list[str], dict[str, str]]:
    """Return the targets that can run on this GPU, and for each other target the reason that it cannot."""
    targets = ["aoti"]
    skip_reasons = {}
    for name in OPTIONAL_TARGETS:
        try:
            TARGETS[name].check_run("cuda")
        except genrec_deploy.MachineError as error:
            skip_reasons[name] = str(error)
        else:
            targets.append(name)
    return targets, skip_reasons


def measure_tables(targets: list[str], seconds: float) -> dict[str, list[Row]]:
    """Create and export both models in a temporary directory, and return the report's tables by key."""
    with tempfile.TemporaryDirectory() as directory:
        student_path = retrieval.write_random_checkpoints(Path(directory))["student"]
        ranker_path = Path(directory, "sort")
        api.init_ranker("sort-base", output=ranker_path)
        export_bundles([student_path, ranker_path], targets)
        students = load_models(student_path, targets)
        rankers = load_models(ranker_path, targets)
        return {
            "attention": list(time_attention(seconds)),
            "student": list(time_students(students, MODEL_BATCH_SIZES, seconds)),
            "sort": list(time_rankers(rankers, MODEL_BATCH_SIZES, seconds)),
            "sort_training": [measure_peak_fraction(Path(directory, "log"), read_ranker_preset("sort-base"), "cuda")],
        }


def main() -> None:
    """Measure the tables, write them to the JSON report, and print them."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--report", type=Path, default=Path("runs/gpu-report.json"), help="the JSON file to write")
    parser.add_argument("--seconds", type=float, default=1, help="the timing duration per row")
    args = parser.parse_args()
    devices.require_device("cuda")
    targets, skip_reasons = select_targets()
    tables = measure_tables(targets, args.seconds)

    report = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "precision": PRECISION,
        "not_run": skip_reasons,
        **tables,
    }
    args.report.parent.mkdir(parents=True, exist_ok=True)
    args.report.write_text(json.dumps(report, indent=1) + "\n")

    for name, rows in tables.items():
        print(f"{name}\n{format_rows(rows)}\n")
    for target, reason in skip_reasons.items():
        print(f"not run: {target}: {reason}")
    print(f"The report is {args.report}.")


if __name__ == "__main__":
    try:
        main()
    except genrec_deploy.Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
