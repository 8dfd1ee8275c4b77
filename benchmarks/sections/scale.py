"""Time and peak memory on large generated inputs."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import genrec_deploy
from benchmarks import build_samples
from benchmarks.common import REQUEST_POOL_SIZE, Row, compare_latencies, generate_mixed_requests
from benchmarks.sections.models import write_impression_log
from benchmarks.workspace import JobResult, Workspace
from genrec_deploy.artifacts.manifest import open_checkpoint
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.data.ids import IdIndex
from genrec_deploy.data.io.tables import open_database
from genrec_deploy.ranking import checkpoint as ranking_checkpoint
from genrec_deploy.ranking.catalog.tables import FeatureTables
from genrec_deploy.ranking.config import RankingConfig
from genrec_deploy.ranking.data.features import Vocabularies, build_schema
from genrec_deploy.ranking.modeling.sort import Sort
from genrec_deploy.ranking.presets import read_ranker_preset
from genrec_deploy.retrieval import checkpoint as retrieval_checkpoint
from genrec_deploy.retrieval.modeling.sid_mlp import build_student
from genrec_deploy.retrieval.presets import read_student_preset
from genrec_deploy.verify.timing import sample_batches

SMALL_ITEM_COUNT = 10_000
LARGE_ITEM_COUNT = 10_000_000
LOG_ROW_COUNTS = (2_000_000, 20_000_000)
LOG_ROWS_PER_ITEM = 100
LOG_ROWS_PER_USER = 40
TIMING_SECONDS = 2
ITEM_EMBEDDING_WIDTH = 64  # as in sort-base
LOAD_SCRIPT = "import sys, genrec_deploy; genrec_deploy.load(sys.argv[1])"


def _write_catalog(path: Path, item_count: int, first_item: int = 0) -> None:
    """Write a Parquet catalog of consecutive item IDs. An item's codes depend on its ID alone.

    The codes are skewed, like those of `retrieval.data.synthetic_data`.
    """
    code_columns = ", ".join(
        f"floor(256 * pow(hash('{level}' || i) % 65536 / 65536, 2))::INT AS code_{level}" for level in (1, 2, 3)
    )
    item_range = f"range({first_item}, {first_item + item_count})"
    with open_database() as database:
        rows = database.sql(f"SELECT i AS item, {code_columns}, i % 4 AS code_4 FROM {item_range} t(i)")
        rows.write_parquet(str(path))


def _write_external_teacher(path: Path) -> None:
    """Write the state dict of a random Hugging Face T5 with tiger-base's sizes, as input for `import`."""
    from transformers import T5Config, T5ForConditionalGeneration

    sizes: dict[str, Any] = {"vocab_size": 1027, "d_model": 128, "d_ff": 1024, "num_heads": 6, "num_layers": 4}
    torch.manual_seed(0)
    weights = T5ForConditionalGeneration(T5Config(**sizes)).state_dict()
    torch.save({f"t5.{name}": tensor for name, tensor in weights.items()}, path)


def _build_student_bundle(workspace: Workspace, item_count: int) -> dict[str, JobResult]:
    """Import teacher.pth with `item_count` items, and export an untrained student to a bundle named after that count.

    Returns:
        The two jobs, by row label.
    """
    _write_catalog(workspace.directory / "items.parquet", item_count)
    import_options = ("--catalog", "items.parquet", "--no-check-catalog", "--force")
    import_job = workspace.run_cli("import", "teacher.pth", *import_options, "-o", "imported")

    teacher, assets = retrieval_checkpoint.read_teacher(open_checkpoint(workspace.directory / "imported"))
    student = build_student(teacher, read_student_preset("sid-mlp").model)
    student_assets = dataclasses.replace(assets, config=student.config)
    student_path = workspace.directory / f"items-{item_count}"
    retrieval_checkpoint.write_model(student, student_assets, {}, ArtifactWriter(student_path, force=True))
    export_job = workspace.run_cli("export", student_path, "--target", "onnx", "-o", item_count, "--force")
    return {"`import`": import_job, "`export` of a student": export_job}


def get_student_bundle(workspace: Workspace, item_count: int) -> Path:
    """Return the bundle of `_build_student_bundle`, which is built unless the workspace has it."""
    bundle_path = workspace.directory / str(item_count)
    if not bundle_path.exists():
        _write_external_teacher(workspace.directory / "teacher.pth")
        _build_student_bundle(workspace, item_count)
    return bundle_path


def measure_large_catalog(workspace: Workspace) -> Iterator[Row]:
    """Yield the cost of each command on a large catalog, and the latency relative to that with a small one."""
    _write_external_teacher(workspace.directory / "teacher.pth")
    _build_student_bundle(workspace, SMALL_ITEM_COUNT)
    jobs = _build_student_bundle(workspace, LARGE_ITEM_COUNT)
    small_bundle_path = workspace.directory / str(SMALL_ITEM_COUNT)
    large_bundle_path = workspace.directory / str(LARGE_ITEM_COUNT)

    _write_catalog(workspace.directory / "items.parquet", LARGE_ITEM_COUNT, first_item=LARGE_ITEM_COUNT // 100)
    update_options = ("--catalog", "items.parquet", "-o", "today", "--force")
    jobs["`catalog`, with 1% new items"] = workspace.run_cli("catalog", large_bundle_path, *update_options)
    jobs["`load`"] = workspace.run_python("-c", LOAD_SCRIPT, "today")
    label_column = f"{LARGE_ITEM_COUNT:,} items"
    for label, job in jobs.items():
        yield {label_column: label, **job.format_cost()}

    small_model = genrec_deploy.load(small_bundle_path, workspace.threads)
    large_model = genrec_deploy.load(large_bundle_path, workspace.threads)
    calls = {"small": small_model.predict, "large": large_model.predict}
    requests = generate_mixed_requests(small_model, REQUEST_POOL_SIZE)
    for batch_size in (1, 32):
        _, large_row = compare_latencies(calls, "small", sample_batches(requests, batch_size), TIMING_SECONDS)
        yield {
            label_column: f"`predict`, batch size {batch_size}",
            "Time": f"{1 / large_row['speedup']:.2f}x the time with {SMALL_ITEM_COUNT:,} items",
        }


def measure_large_logs(workspace: Workspace) -> Iterator[Row]:
    """Yield the cost of reading a large CSV log into each family's training samples."""
    log_directory = workspace.directory / "log"
    for row_count in LOG_ROW_COUNTS:
        item_count = row_count // LOG_ROWS_PER_ITEM
        user_count = row_count // LOG_ROWS_PER_USER
        select_list = (
            f"'u' || hash(i) % {user_count} AS user, hash(i + 1) % {item_count} AS item, "
            "1700000000 + i AS time, hash(i + 2) % 2 AS click"
        )
        write_impression_log(log_directory, select_list, row_count)
        _write_catalog(log_directory / "items.parquet", item_count)
        for family in build_samples.SAMPLE_BUILDERS:
            job = workspace.run_python(build_samples.__file__, family, log_directory)
            yield {"CSV rows": f"{row_count:,}", "Family": family, **job.format_cost()}


def _write_large_ranker(output_path: Path) -> None:
    """Write a random ranker with sort-small's blocks and `LARGE_ITEM_COUNT` item embeddings of sort-base's width."""
    sort_config = read_ranker_preset("sort-small").model.model_copy(update={"item_width": ITEM_EMBEDDING_WIDTH})
    vocabularies = Vocabularies(build_schema(LARGE_ITEM_COUNT, ["click"], []), {})
    item_ids = IdIndex.from_strings([str(item) for item in range(LARGE_ITEM_COUNT)], "the items")
    embedding_rows = np.arange(1, LARGE_ITEM_COUNT + 1)  # row 0 is for unknown items
    tables = FeatureTables.from_columns(vocabularies, item_ids, [embedding_rows])
    ranker = Sort(RankingConfig(sort=sort_config, inputs=tables.schema))
    ranking_checkpoint.write_model(ranker, tables, {}, ArtifactWriter(output_path, force=True))


def measure_large_item_table(workspace: Workspace) -> Iterator[Row]:
    """Yield the cost of exporting and of loading a ranker with a large item embedding table."""
    _write_large_ranker(workspace.directory / "wide")
    table_gigabytes = LARGE_ITEM_COUNT * ITEM_EMBEDDING_WIDTH * torch.float32.itemsize / 1e9
    label_column = f"Ranker with {LARGE_ITEM_COUNT:,} item embeddings ({table_gigabytes:.1f} GB)"
    for precision in ("fp32", "fp16", "int8"):
        options = ("--target", "onnx", "--table-precision", precision, "-o", "wide-onnx", "--force")
        export_job = workspace.run_cli("export", "wide", *options)
        size = f"{export_job.result['megabytes'] / 1000:.2f} GB"
        yield {label_column: f"`export`, {precision} table", **export_job.format_cost(), "Bundle": size}
        load_job = workspace.run_python("-c", LOAD_SCRIPT, "wide-onnx")
        yield {label_column: f"`load`, {precision} table", **load_job.format_cost()}
