"""Time the teacher and the student, eager and exported, from request to response. It needs no external data.

The models have the paper's sizes and random weights. The catalog and the requests are generated.
"""

import argparse
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import genrec_deploy
from benchmarks.common import REQUEST_POOL_SIZE, Row, compare_latencies, format_rows
from genrec_deploy import api
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.retrieval.catalog.tables import Catalog
from genrec_deploy.retrieval.checkpoint import write_model
from genrec_deploy.retrieval.config import RetrievalConfig
from genrec_deploy.retrieval.data.assets import RetrievalAssets
from genrec_deploy.retrieval.data.synthetic_data import generate_codes
from genrec_deploy.retrieval.data.vocabulary import Vocabulary
from genrec_deploy.retrieval.evaluation.parity_cases import generate_requests, generate_typical_requests
from genrec_deploy.retrieval.inference.predictor import Retriever
from genrec_deploy.retrieval.modeling.sid_mlp import build_student
from genrec_deploy.retrieval.modeling.tiger import Tiger
from genrec_deploy.retrieval.presets import read_student_preset, read_teacher_preset
from genrec_deploy.verify.timing import sample_batches

BASELINE_NAME = "student, eager"
TEACHER_PRESET = "tiger-base"
STUDENT_PRESET = "sid-mlp"
ITEM_STUDENT_PRESET = "sid-mlp-item"
DEFAULT_ITEM_COUNT = 10_000
CODEBOOK_SIZE = 256
QUANTIZER_LEVEL_COUNT = 3  # a further level resolves collisions


def build_random_teacher(item_count: int, max_history: int | None = None) -> tuple[Tiger, Catalog]:
    """Seed PyTorch, and return a teacher with random weights and its generated catalog."""
    torch.manual_seed(0)
    codes = generate_codes(item_count, (CODEBOOK_SIZE,) * QUANTIZER_LEVEL_COUNT, np.random.default_rng(0))
    catalog = Catalog.from_codes([str(item) for item in range(item_count)], codes)
    preset = read_teacher_preset(TEACHER_PRESET)
    codebook_sizes = tuple(max(CODEBOOK_SIZE, size) for size in catalog.min_codebook_sizes)
    vocabulary = Vocabulary.from_codebooks(codebook_sizes, max_history or preset.history)
    return Tiger(RetrievalConfig(vocabulary=vocabulary, t5=preset.model)), catalog


def write_random_checkpoints(
    output_directory: Path, item_count: int = DEFAULT_ITEM_COUNT, max_history: int | None = None
) -> dict[str, Path]:
    """Write the checkpoints "teacher", "student" and "item-student", with random weights. Return their paths."""
    teacher, catalog = build_random_teacher(item_count, max_history)
    student = build_student(teacher, read_student_preset(STUDENT_PRESET).model)
    item_student = build_student(teacher, read_student_preset(ITEM_STUDENT_PRESET).model)
    paths = {}
    for name, module in (("teacher", teacher), ("student", student), ("item-student", item_student)):
        paths[name] = output_directory / name
        write_model(module, RetrievalAssets(module.config, catalog), {}, ArtifactWriter(paths[name]))
    return paths


def build_retrievers(directory: Path, item_count: int, targets: list[str], threads: int) -> dict[str, Retriever]:
    """Write the checkpoints and the student's bundle for each target in `directory`, and load them all."""
    checkpoint_paths = write_random_checkpoints(directory, item_count)
    paths = {f"{name}, eager": path for name, path in checkpoint_paths.items()}
    for target in targets:
        bundle_path = directory / target
        api.export_bundle(checkpoint_paths["student"], target=target, output=bundle_path)
        paths[f"student, {target}"] = bundle_path
    return {name: genrec_deploy.load(path, threads=threads) for name, path in paths.items()}


def time_retrievers(
    models: Mapping[str, Any], batch_sizes: list[int], seconds: float, pool_names: Sequence[str] = ("mixed", "full")
) -> Iterator[Row]:
    """Yield each model's latency at each batch size, on histories of mixed lengths and of the maximum length.

    `models` must include `BASELINE_NAME`.
    """
    baseline_model = models[BASELINE_NAME]
    max_history = baseline_model.assets.config.vocabulary.history
    request_pools = {
        "mixed": generate_typical_requests(baseline_model, REQUEST_POOL_SIZE),
        "full": generate_requests(baseline_model, [max_history] * REQUEST_POOL_SIZE),
    }
    calls = {name: model.predict for name, model in models.items()}
    for pool_name in pool_names:
        for batch_size in batch_sizes:
            batches = sample_batches(request_pools[pool_name], batch_size)
            yield from compare_latencies(calls, BASELINE_NAME, batches, seconds, histories=pool_name, batch=batch_size)


def main() -> None:
    """Create and export the models in a temporary directory, and print their latencies."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--items", type=int, default=DEFAULT_ITEM_COUNT, help="items in the catalog")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32], help="requests per call")
    parser.add_argument("--target", nargs="+", default=["onnx", "aoti"], help="the student's export targets")
    parser.add_argument("--threads", type=int, default=2, help="the thread count of every model")
    parser.add_argument("--seconds", type=float, default=2, help="the timing duration per row")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        models = build_retrievers(Path(directory), args.items, args.target, args.threads)
        rows = list(time_retrievers(models, args.batch, args.seconds))
    print(format_rows(rows, args.json))


if __name__ == "__main__":
    main()
