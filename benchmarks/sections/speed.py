"""Latency from request to response. The models that a ratio compares are timed interleaved in one run."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import genrec_deploy
from benchmarks import compare, engines, ranking, retrieval
from benchmarks.common import Row, compare_latencies
from benchmarks.sections import models
from benchmarks.workspace import REPOSITORY_ROOT, MissingInputError, Workspace
from genrec_deploy.ranking.evaluation.parity_cases import generate_requests
from genrec_deploy.retrieval.data.synthetic_data import write_synthetic_log

TIMING_SECONDS = 2
BATCH_SIZES = [1, 32]
CANDIDATE_COUNT = 128
LARGER_LIMITS = ((200, 50), (20, 200))  # (history length, beam width)
LARGER_LIMIT_BATCH_SIZES = [1, 8]

BundleVariants = dict[str, tuple[str, str]]  # label -> (target, precision)
ArtifactPaths = dict[str, str | Path]  # label -> path, absolute or relative to the workspace directory

ONNX_VARIANTS: BundleVariants = {"`onnx`": ("onnx", "fp32"), "`onnx`, int8": ("onnx", "int8")}
RANKER_VARIANTS: BundleVariants = ONNX_VARIANTS | {"`aoti`": ("aoti", "fp32")}
STUDENT_VARIANTS: BundleVariants = RANKER_VARIANTS | {"`aoti`, int8": ("aoti", "int8")}


def _format_latency(row: Row) -> str:
    """Return the median time of a `compare_latencies` row, followed by its speedup unless that is 1."""
    p50_ms = row["p50_ms"]
    if p50_ms < 10:
        text = f"{p50_ms:.2f} ms"
    elif p50_ms < 100:
        text = f"{p50_ms:.1f} ms"
    else:
        text = f"{p50_ms:,.0f} ms"
    speedup = row["speedup"]
    if speedup == 1:
        return text
    speedup_decimals = 2 if speedup < 2 else 1
    return f"{text}, {speedup:.{speedup_decimals}f}x"


def _pivot_by_model(rows: Iterable[Row], *keys: str) -> list[Row]:
    """Return one row for each combination of values of `keys`, with a latency column for each model."""
    pivoted_rows: dict[tuple[Any, ...], Row] = {}
    for row in rows:
        key_cells = {key.capitalize(): row[key] for key in keys}
        pivoted_row = pivoted_rows.setdefault(tuple(key_cells.values()), key_cells)
        pivoted_row[row["model"]] = _format_latency(row)
    return list(pivoted_rows.values())


def _export_variants(workspace: Workspace, checkpoint: str, variants: BundleVariants) -> ArtifactPaths:
    return {
        label: workspace.export_bundle(checkpoint, target, precision) for label, (target, precision) in variants.items()
    }


def _load_models(workspace: Workspace, paths: ArtifactPaths) -> dict[str, Any]:
    return {
        label: genrec_deploy.load(workspace.directory / path, workspace.threads, prefix_cache_mb=0)
        for label, path in paths.items()
    }


def compare_on_data(
    workspace: Workspace, paths: ArtifactPaths, data_path: Path, batch_sizes: list[int]
) -> Iterator[Row]:
    """Yield each artifact's latencies, and its peak memory at the last batch size. The first is the baseline."""
    absolute_paths = {label: workspace.directory / path for label, path in paths.items()}
    rows = compare.compare_artifacts(absolute_paths, data_path, batch_sizes, workspace.threads, TIMING_SECONDS)
    for label in paths:
        model_rows = [row for row in rows if row["model"] == label]
        latency_cells = {f"Batch {row['batch']}": _format_latency(row) for row in model_rows}
        yield {"Model": label, **latency_cells, "Peak memory": f"{model_rows[-1]['peak_mb']:,.0f} MB"}


def time_random_student(workspace: Workspace) -> list[Row]:
    """Return the latencies of a random teacher, its student, and the student's bundles."""
    student = models.init_random_student(workspace)
    paths: ArtifactPaths = {"teacher, eager": Path(student).with_name("teacher"), retrieval.BASELINE_NAME: student}
    paths |= _export_variants(workspace, student, STUDENT_VARIANTS)
    rows = retrieval.time_retrievers(_load_models(workspace, paths), BATCH_SIZES, TIMING_SECONDS)
    return _pivot_by_model(rows, "histories", "batch")


def time_engines(workspace: Workspace) -> list[Row]:
    """Return the latencies of other engines, and of the bundles of the teacher and both students."""
    if not find_spec("ctranslate2"):
        raise MissingInputError("the package ctranslate2")
    student = Path(models.init_random_student(workspace))
    teacher = student.with_name("teacher")
    item_student = student.with_name("item-student")
    eager_teacher = genrec_deploy.load(workspace.directory / teacher)
    retrievers = _load_models(workspace, {retrieval.BASELINE_NAME: student}) | {
        "student, `torch.compile`": engines.load_torch_compile_model(
            workspace.directory / student, "cpu", "fp32", workspace.threads
        ),
        "teacher, CTranslate2, int8": engines.CTranslate2Teacher(eager_teacher, workspace.threads),
    }
    bundle_paths: ArtifactPaths = {
        "teacher": workspace.export_bundle(str(teacher)),  # with random weights, int8 fails its smoke test
        "`sid-mlp`": workspace.export_bundle(str(student)),
        "`sid-mlp-item`": workspace.export_bundle(str(item_student)),
        "`sid-mlp-item`, int8": workspace.export_bundle(str(item_student), "onnx", "int8"),
    }
    rows = retrieval.time_retrievers(retrievers | _load_models(workspace, bundle_paths), BATCH_SIZES, TIMING_SECONDS)
    return _pivot_by_model(rows, "histories", "batch")


def time_larger_limits(workspace: Workspace) -> Iterator[Row]:
    """Yield the latencies of both students with longer histories, and with a wider beam."""
    for max_history, beam_width in LARGER_LIMITS:
        student = Path(models.init_random_student(workspace, max_history))
        eager = genrec_deploy.load(workspace.directory / student, workspace.threads, beam=beam_width)
        paths: ArtifactPaths = {
            label: workspace.export_bundle(str(student.with_name(name)), "onnx", "fp32", "--beam", beam_width)
            for label, name in (("`sid-mlp`", "student"), ("`sid-mlp-item`", "item-student"))
        }
        retrievers = {retrieval.BASELINE_NAME: eager} | _load_models(workspace, paths)
        rows = retrieval.time_retrievers(retrievers, LARGER_LIMIT_BATCH_SIZES, TIMING_SECONDS, ["full"])
        for row in _pivot_by_model(rows, "batch"):
            yield {"History": max_history, "Beam width": beam_width} | row


def time_sort_base(workspace: Workspace) -> Iterator[Row]:
    """Yield the latencies of `predict` and `score` for a random sort-base, at three history lengths."""
    for event_counts, variants in (([64, 1024], RANKER_VARIANTS), ([4096], ONNX_VARIANTS)):
        checkpoint = models.init_random_ranker(workspace, "sort-base", max(event_counts))
        paths: ArtifactPaths = {ranking.BASELINE_NAME: checkpoint}
        paths |= _export_variants(workspace, checkpoint, variants)
        # The models are not bound to a variable, so that they are freed before the next ones are exported.
        rows = list(
            ranking.time_rankers(_load_models(workspace, paths), event_counts, CANDIDATE_COUNT, [1], TIMING_SECONDS)
        )
        for row in rows:
            row["call"] = "`score`" if row["model"].endswith(ranking.PREFILLED_SUFFIX) else "`predict`"
            row["model"] = row["model"].removesuffix(ranking.PREFILLED_SUFFIX)
        yield from _pivot_by_model(rows, "events", "call")


def time_instruments_students(workspace: Workspace) -> Iterator[Row]:
    """Yield the latency and the memory of the Instruments teacher and of each student's bundle."""
    paths: ArtifactPaths = {"teacher, eager": models.train_instruments_teacher(workspace)}
    for preset, precision in models.STUDENT_VARIANTS:
        student = models.distill_instruments_student(workspace, preset)
        paths[f"`{preset}`, {precision}"] = workspace.export_bundle(student, "onnx", precision)
    return compare_on_data(workspace, paths, workspace.get_data_path(models.INSTRUMENTS_LOG), BATCH_SIZES)


def time_sort_small(workspace: Workspace) -> Iterator[Row]:
    """Yield the latency and the memory of sort-small and of its bundles, on KuaiRand's requests."""
    checkpoint = models.train_kuairand_ranker(workspace)
    paths: ArtifactPaths = {"eager": checkpoint}
    paths |= _export_variants(workspace, checkpoint, RANKER_VARIANTS)
    return compare_on_data(workspace, paths, models.write_kuairand_spec(workspace), BATCH_SIZES)


def time_prefix_cache(workspace: Workspace) -> Iterator[Row]:
    """Yield the latencies of a miss and of a hit in sort-base's prefix cache, beside those of no cache and `score`."""
    for event_count in (1024, 4096):
        bundle_path = workspace.export_bundle(models.init_random_ranker(workspace, "sort-base", event_count))
        yield from _pivot_by_model(_time_cache_outcomes(bundle_path, workspace.threads, event_count), "events")


def _time_cache_outcomes(bundle_path: Path, threads: int, event_count: int) -> Iterator[Row]:
    model = genrec_deploy.load(bundle_path, threads)
    uncached_model = copy.copy(model)
    uncached_model.prefix_cache = None
    (request,) = generate_requests(model, [(event_count, CANDIDATE_COUNT)])
    context = model.prefill(request)
    miss_model = copy.copy(model)
    miss_model.enable_prefix_cache(model.prefix_cache.max_bytes)
    new_items = map(str, itertools.count())

    def predict_new_prefix(_: object) -> object:
        history = request["history"] | {"item": [next(new_items), *request["history"]["item"][1:]]}
        return miss_model.predict([request | {"history": history}])

    calls = {
        "No cache": lambda _: uncached_model.predict([request]),
        "Miss": predict_new_prefix,
        "Hit": lambda _: model.predict([request]),
        "`score`": lambda _: model.score(context, request["candidates"]),
    }
    return compare_latencies(calls, "No cache", [None], 2 * TIMING_SECONDS, events=event_count)


def time_language_model(workspace: Workspace) -> Iterator[Row]:
    """Yield the latency and the memory of a language-model teacher and of its student.

    Both are trained only briefly, because their speed does not depend on their quality.
    """
    log_path, catalog_path = write_synthetic_log(workspace.directory / "prompts", 100, 2000, seed=0)
    if not (workspace.directory / "tuned").exists():
        script_path = REPOSITORY_ROOT / "examples/tune_language_model.py"
        workspace.run_python(script_path, log_path, catalog_path, "tuned", "--steps", 2)
    import_options = ("--catalog", catalog_path, "--prompt-file", "tuned/prompt.txt", "--separator", ",")
    workspace.build_artifact("language", "import", "tuned", *import_options, "--no-check-catalog")
    distill_options = ("--data", log_path, "--epochs", 1, "--floor", 0, "--sample", 4)
    workspace.build_artifact("language-student", "distill", "language", *distill_options)
    paths: ArtifactPaths = {
        "teacher, eager": "language",
        "student, `onnx`": workspace.export_bundle("language-student"),
    }
    return compare_on_data(workspace, paths, log_path, [1])
