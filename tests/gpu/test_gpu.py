"""Tests that need a GPU. `make gpu-check` runs them, and fails if there is none."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import genrec_deploy
from benchmarks.mutations import ParityRunner, compute_max_error_ratio
from benchmarks.ranker_training import build_ranking_task
from genrec_deploy.artifacts.manifest import open_bundle, open_checkpoint
from genrec_deploy.ranking.evaluation.parity_cases import generate_requests
from genrec_deploy.ranking.presets import read_ranker_preset
from genrec_deploy.targets import TARGETS
from genrec_deploy.training.optimizer import Optimizer
from tests.support import (
    DEVICE,
    POOLED_BUNDLE_OPTIONS,
    QUICK_VERIFY_OPTIONS,
    RANKER_LIMITS,
    get_score_matrix,
    run_cli,
    sample_mutations,
)

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="it needs a GPU")

PRECISION_BY_TARGET = {"aoti": "bf16", "tensorrt": "fp16", "tensorrt-rtx": "fp16", "onnx": "fp32"}
RANKER_OPTIONS = {"ranker": RANKER_LIMITS, "pooled_ranker": POOLED_BUNDLE_OPTIONS}
TARGET_CASES = [
    (target, precision, checkpoint_fixture)
    for target, precision in PRECISION_BY_TARGET.items()
    for checkpoint_fixture in (
        "student",
        "sid_mlp_pp_checkpoint",
        "item_student",
        "lm_student_checkpoint",
        *RANKER_OPTIONS,
    )
]
AOTI_PRECISION_CASES = [
    ("aoti", precision, checkpoint_fixture)
    for precision in ("fp32", "tf32", "fp16")
    for checkpoint_fixture in ("student", "ranker")
]


def skip_unless_target_runs(target):
    try:
        TARGETS[target].check_run("cuda")
    except genrec_deploy.MachineError as error:
        pytest.skip(str(error))


@pytest.fixture
def ranker_bundle(ranker, export_bundle):
    """A bf16 AOTInductor bundle of `ranker`."""
    return export_bundle(ranker, "aoti", "--device", "cuda", "--precision", "bf16", *RANKER_LIMITS)


@pytest.fixture
def compiled_ranker(ranker_bundle):
    """`ranker_bundle`, newly loaded with no warm-up."""
    return genrec_deploy.load(ranker_bundle, warm_up_seconds=0)


@pytest.mark.parametrize(("target", "precision", "checkpoint_fixture"), TARGET_CASES + AOTI_PRECISION_CASES)
def test_verify_passes_with_device_metrics_and_detects_mutations(
    request, export_bundle, checkpoint_fixture, target, precision
):
    skip_unless_target_runs(target)
    checkpoint_path = request.getfixturevalue(checkpoint_fixture)
    limits = RANKER_OPTIONS.get(checkpoint_fixture, ())
    bundle = export_bundle(checkpoint_path, target, "--device", "cuda", "--precision", precision, *limits)

    report = run_cli("verify", bundle, *QUICK_VERIFY_OPTIONS, "--json").json()
    latency = report["bundles"][0]["latency"]
    for model_name in ("bundle", "eager"):
        statistics = latency["batches"][0][model_name]
        assert statistics["device_ms"] > 0
        assert statistics["peak_memory_mb"] > 0
    assert [throughput["callers"] for throughput in latency["concurrency"]] == [1, 2, 4, 8]

    checkpoint = open_checkpoint(checkpoint_path)
    runner = ParityRunner(open_bundle(bundle))
    print(f"largest error: {compute_max_error_ratio(runner.check_checkpoint(checkpoint)):.0%} of its limit")
    mutations = sample_mutations(checkpoint, precision)
    missed_mutations = [mutation for mutation in mutations if runner.check_mutation(checkpoint, mutation) == "missed"]
    assert missed_mutations == []


def test_concurrent_calls_match_sequential_calls(compiled_ranker):
    distinct_batches = [
        generate_requests(compiled_ranker, [(5 * index, 1 + index)] * (1 + index), seed=index) for index in range(8)
    ]
    batches = distinct_batches * 8

    def compute_scores(requests):
        context = compiled_ranker.prefill(requests[0])
        cached_response = compiled_ranker.score(context, requests[0]["candidates"])
        responses = [*compiled_ranker.predict(requests), cached_response]
        return np.hstack([get_score_matrix(response) for response in responses])

    with ThreadPoolExecutor(8) as pool:
        concurrent_scores = list(pool.map(compute_scores, batches))
    for actual, requests in zip(concurrent_scores, batches, strict=True):
        np.testing.assert_allclose(actual, compute_scores(requests), atol=1e-6)


def test_load_captures_the_usual_shapes_on_every_stream(ranker_bundle, compiled_ranker):
    assert compiled_ranker.warm_up_shapes(batch_sizes=[8], history_lengths=[9]).graph_count > 0

    model = genrec_deploy.load(ranker_bundle, warm_up_seconds=600)
    result = model.warm_up_shapes()
    assert (result.complete, result.graph_count) == (True, 0)
    requests = generate_requests(model, [(40, 16), (3, 2)] * 9)  # three batches, so their encoding overlaps
    for actual, expected in zip(model.predict(requests), compiled_ranker.predict(requests), strict=True):
        np.testing.assert_allclose(get_score_matrix(actual), get_score_matrix(expected), atol=1e-6)


def test_kv_cache_stays_on_the_device_and_is_freed_with_its_context(compiled_ranker):
    (request,) = generate_requests(compiled_ranker, [(40, 3)])
    compiled_ranker.prefill(request)  # captures the CUDA graph, whose memory stays allocated
    initial_bytes = torch.cuda.memory_allocated()

    context = compiled_ranker.prefill(request)
    assert all(tensor.is_cuda for tensor in context.cache)
    assert torch.cuda.memory_allocated() > initial_bytes

    del context
    assert torch.cuda.memory_allocated() == initial_bytes


def test_out_of_memory_error_does_not_affect_later_requests(compiled_ranker):
    requests = generate_requests(compiled_ranker, [(40, 16)] * 8)
    cuda_runner = compiled_ranker.backend.runners["prefill"].runner
    cuda_runner.idle_contexts.get()  # discards the smoke test's stream context, whose memory pool has free blocks
    gc.collect()
    torch.cuda.empty_cache()

    torch.cuda.set_per_process_memory_fraction(1e-9)
    try:
        with pytest.raises(genrec_deploy.MachineError, match=r"could not run this batch .*Send a smaller one"):
            compiled_ranker.predict(requests)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

    batched_scores = get_score_matrix(compiled_ranker.predict(requests)[0])
    unbatched_scores = get_score_matrix(compiled_ranker.predict(requests[:1])[0])
    np.testing.assert_allclose(batched_scores, unbatched_scores, atol=0.02)


def test_ranker_trained_on_the_gpu_beats_the_item_rate(data_directory, impressions, tmp_path):
    options = ("--data", impressions, "--device", "cuda")
    checkpoint = tmp_path / "ranker"
    run_cli("train", data_directory / "ranker.toml", *options, "-o", checkpoint)

    metrics = run_cli("evaluate", checkpoint, *options, "--json").json()
    assert metrics["auc"]["click"] > metrics["item_rate"]["click"] + 0.05


def test_ranker_training_step_does_not_synchronize_with_the_host(tmp_path):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("PyTorch's grouped matmul reads its group sizes on the host on this GPU")
    preset = read_ranker_preset("sort-small")
    task, batch = build_ranking_task(tmp_path, preset, 16, 8, "cuda")
    task.item_table.frozen_row_count = 0
    optimizer = Optimizer(task.model.train(), task, preset.training, "cuda")
    first_loss = optimizer.step(batch, 0.1)  # compiles
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [optimizer.step(batch, 0.1) for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[-1] < first_loss


def test_student_distilled_on_the_gpu_beats_popularity(data_directory, log_path, tmp_path):
    options = ("--data", log_path, "--device", "cuda")
    catalog = data_directory / "catalog.json"
    student_preset = data_directory / "sid-mlp-pp.toml"
    teacher_checkpoint = tmp_path / "teacher"
    student_checkpoint = tmp_path / "student"
    run_cli("train", data_directory / "teacher.toml", *options, "--catalog", catalog, "-o", teacher_checkpoint)
    run_cli("distill", teacher_checkpoint, *options, "--preset", student_preset, "-o", student_checkpoint)

    metrics = run_cli("evaluate", student_checkpoint, *options, "--json").json()
    assert metrics["ndcg@10"] > 2 * metrics["popularity"]["ndcg@10"]
