"""The time and memory of the commands that create models."""

import json
import shutil
from collections.abc import Iterator

from benchmarks.common import Row
from benchmarks.sections import models
from benchmarks.workspace import Workspace
from genrec_deploy.ranking.data.synthetic_data import write_synthetic_impressions
from genrec_deploy.retrieval.data.synthetic_data import write_synthetic_log

WITHDRAWN_ITEM_COUNT = 100  # in the catalog update of the demo's bundle


def measure_training(workspace: Workspace) -> Iterator[Row]:
    """Yield each training command's throughput on a generated log, beside the machine's matmul peak."""
    data_directory = workspace.directory / "rates"
    log_path, catalog_path = write_synthetic_log(data_directory, 4000, 2000, seed=0)
    short_history_log = write_synthetic_impressions(data_directory, 4000, 500, seed=0)
    # Most of these requests have sort-base's full history of 1,024 events.
    long_history_log = models.write_long_history_log(
        data_directory / "long", user_count=6, request_count=48, candidate_count=128
    )
    small_preset = models.write_ranker_preset(workspace, "sort-small", "short", use_pretraining=False)
    base_preset = models.write_ranker_preset(workspace, "sort-base", "long", use_pretraining=False, epochs="1")

    teacher = "rates/0"
    discarded_output = "rates/1"
    teacher_options = ("--data", log_path, "--catalog", catalog_path, "--epochs", 1)
    student_options = ("--data", log_path, "--epochs", 3, *models.NO_QUALITY_GATE_OPTIONS)
    commands = {
        "`train tiger-base`": ("train", "tiger-base", *teacher_options, "-o", teacher),
        "`distill`": ("distill", teacher, *student_options, "-o", discarded_output),
        "`train sort-small`": ("train", small_preset, "--data", short_history_log, "-o", discarded_output),
        "`train sort-base`": ("train", base_preset, "--data", long_history_log, "-o", discarded_output),
    }
    for label, arguments in commands.items():
        job = workspace.run_cli(*arguments, "--force")
        training_result = job.result["origin"]["training"]
        achieved_gflops = training_result["gflops_per_second"]
        peak_gflops = training_result["matrix_rate"]
        yield {
            "Command": label,
            "GFLOP/s": f"{achieved_gflops:.0f}",
            "Matmul peak, GFLOP/s": f"{peak_gflops:.0f}",
            "Fraction of peak": f"{achieved_gflops / peak_gflops:.0%}",
            **job.format_cost(),
        }


def measure_tokenization(workspace: Workspace) -> Iterator[Row]:
    """Yield the time of `tokenize` on public data, and the quality of its semantic IDs."""
    embeddings_file = "instruments/Instruments-32d-sasrec.npy"
    text_file = "office/Office_Products.item.json"
    for label, file_name, method in (
        ("Instruments embeddings", embeddings_file, "rq-kmeans"),
        ("Instruments embeddings", embeddings_file, "rq-vae"),
        ("Office Products text", text_file, "rq-kmeans"),
    ):
        input_path = workspace.get_data_path(file_name)
        job = workspace.run_cli("tokenize", input_path, "--method", method, "-o", "tokenized.json", "--force")
        cosine = job.result["cosine"]
        yield {
            "Items": f"{label} ({job.result['new_items']:,})",
            "Method": f"`{method}`",
            "Time": job.format_cost()["Time"],
            "Colliding items": job.result["colliding_items"],
            "Mean cosine: same first code; other pairs": f"{cosine['same_first_code']:.3f}; {cosine['other']:.3f}",
        }


def measure_export(workspace: Workspace) -> Iterator[Row]:
    """Yield the cost of `export` and the bundle's size, for several models, targets and precisions."""
    student = models.init_random_student(workspace)
    sort_base = models.init_random_ranker(workspace, "sort-base")
    sort_large = models.init_random_ranker(workspace, "sort-large")
    for label, checkpoint, target, precision in (
        ("student", student, "onnx", "fp32"),
        ("student", student, "aoti", "fp32"),
        ("`sort-base`", sort_base, "onnx", "fp32"),
        ("`sort-base`", sort_base, "onnx", "int8"),
        ("`sort-base`", sort_base, "aoti", "fp32"),
        ("`sort-base`", sort_base, "tensorrt-rtx", "fp16"),
        ("`sort-large`", sort_large, "onnx", "fp32"),
    ):
        job = workspace.measure_export(checkpoint, target, precision)
        yield {
            "Model": label,
            "Target": f"`{target}`, {precision}",
            **job.format_cost(),
            "Bundle size": f"{job.result['megabytes']:,.0f} MB",
        }


def measure_recipes(workspace: Workspace) -> Iterator[Row]:
    """Yield the cost of the demo recipe with an empty and a full step cache, and of a catalog update."""
    shutil.rmtree(workspace.directory / "demo", ignore_errors=True)
    for label in ("`run demo`", "second run, with every step but `verify` cached"):
        job = workspace.run_cli("run", "demo", "-o", "demo")
        yield {"Job": label, **job.format_cost()}

    catalog = json.loads((workspace.directory / "demo/data/catalog.json").read_bytes())
    remaining_items = list(catalog.items())[WITHDRAWN_ITEM_COUNT:]
    updated_catalog_path = workspace.directory / "today.json"
    updated_catalog_path.write_text(json.dumps(dict(remaining_items)))
    options = ("--catalog", updated_catalog_path, "-o", "demo-today", "--force")
    job = workspace.run_cli("catalog", "demo/student-aoti", *options)
    yield {"Job": "`catalog` on the demo's `aoti` bundle", **job.format_cost()}
