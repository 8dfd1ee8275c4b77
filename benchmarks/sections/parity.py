"""The mutation suite: `verify` must fail every mutant that changes an output, and pass every unaltered bundle."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.common import Row
from benchmarks.mutations import TARGET_BY_PRECISION, ParityRunner, compute_max_error_ratio, list_mutations
from benchmarks.workspace import REPOSITORY_ROOT, Workspace
from genrec_deploy import api
from genrec_deploy.artifacts.manifest import open_bundle, open_checkpoint
from genrec_deploy.artifacts.weights import WEIGHTS_FILENAME
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core.devices import Precision
from genrec_deploy.core.logging import suppress_logging
from genrec_deploy.ranking import checkpoint as ranking_checkpoint
from genrec_deploy.ranking.data.synthetic_data import write_synthetic_impressions
from genrec_deploy.ranking.modeling.sort import Sort
from genrec_deploy.retrieval import checkpoint as retrieval_checkpoint
from genrec_deploy.retrieval.data.synthetic_data import write_synthetic_log
from genrec_deploy.retrieval.modeling.sid_mlp import SidMlp

TEACHER_PRESET = REPOSITORY_ROOT / "benchmarks/presets/teacher.toml"
STUDENT_PRESET = REPOSITORY_ROOT / "benchmarks/presets/student.toml"
RANKER_PRESET = REPOSITORY_ROOT / "benchmarks/presets/ranker.toml"
SEED_COUNT = 20
PERTURBATION_STD = 0.3
EXPORT_LIMITS: dict[str, dict[str, Any]] = {
    "student": {"max_batch": 8},
    "ranker": {"max_batch": 8, "max_candidates": 32},
}


def _train_small_models(workspace: Workspace) -> dict[str, Path]:
    """Return the paths of a trained "student" and "ranker". They are small, for about a thousand parity checks."""
    data_directory = workspace.directory / "small-data"
    if not data_directory.exists():
        write_synthetic_log(data_directory, 1200, 700, seed=0)
        write_synthetic_impressions(data_directory / "impressions", 700, 60, seed=0)
    log_path = data_directory / "log.csv"
    catalog_path = data_directory / "catalog.json"
    impressions_path = data_directory / "impressions/impressions.toml"
    workspace.build_artifact("small-teacher", "train", TEACHER_PRESET, "--data", log_path, "--catalog", catalog_path)
    workspace.build_artifact(
        "small-student", "distill", "small-teacher", "--data", log_path, "--preset", STUDENT_PRESET
    )
    workspace.build_artifact("small-ranker", "train", RANKER_PRESET, "--data", impressions_path)
    return {"student": workspace.directory / "small-student", "ranker": workspace.directory / "small-ranker"}


def _load_parity_runner(checkpoint_path: Path, model_name: str, precision: Precision, threads: int) -> ParityRunner:
    """Export the checkpoint unless its bundle is already beside it, and load that bundle."""
    bundle_path = checkpoint_path.with_name(f"{checkpoint_path.name}-{precision}")
    if not bundle_path.exists():
        with suppress_logging():
            api.export_bundle(
                checkpoint_path,
                target=TARGET_BY_PRECISION[precision],
                output=bundle_path,
                device="cpu",
                precision=precision,
                **EXPORT_LIMITS[model_name],
            )
    return ParityRunner(open_bundle(bundle_path), threads)


def count_detected_mutants(workspace: Workspace) -> Iterator[Row]:
    """Yield how many mutants of each kind fail parity in each precision. Missed ones are listed on standard error."""
    for model_name, checkpoint_path in _train_small_models(workspace).items():
        checkpoint = open_checkpoint(checkpoint_path)
        # mutation kind -> precision -> outcome -> count
        outcome_counts: dict[str, dict[Precision, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        for precision in TARGET_BY_PRECISION:
            runner = _load_parity_runner(checkpoint_path, model_name, precision, workspace.threads)
            for mutation in list_mutations(checkpoint, precision):
                outcome = runner.check_mutation(checkpoint, mutation)
                outcome_counts[mutation.kind][precision][outcome] += 1
                if outcome == "missed":
                    print(f"missed in {precision}: {model_name}, {mutation.kind}: {mutation.location}", file=sys.stderr)
        for kind, counts_by_precision in outcome_counts.items():
            cells: Row = {precision: _format_outcomes(counts) for precision, counts in counts_by_precision.items()}
            yield {"Model": model_name, "Mutation": kind, **cells}


def _format_outcomes(counts: Counter[str]) -> str:
    text = f"{counts['found']} of {counts['found'] + counts['missed']}"
    if counts["no effect"]:
        text += f" ({counts['no effect']} with no effect)"
    return text


def _perturb_vectors(module: nn.Module) -> None:
    """Add noise to the norm weights and biases. Their initial ones and zeros would hide a fault in handling them."""
    for parameter in module.parameters():
        if parameter.ndim == 1:
            parameter.data += PERTURBATION_STD * torch.randn_like(parameter)


def _write_random_ranker(template_path: Path, seed: int, original_path: Path, copy_path: Path) -> None:
    """Write a random ranker with the template's sizes, and a copy that `import` makes from its weights."""
    template, feature_tables = ranking_checkpoint.read_model(open_checkpoint(template_path))
    ranker = Sort(template.config)
    _perturb_vectors(ranker)
    ranking_checkpoint.write_model(ranker, feature_tables, {"seed": seed}, ArtifactWriter(original_path, force=True))
    weights_path = original_path / WEIGHTS_FILENAME
    api.import_checkpoint(weights_path, output=copy_path, preset=RANKER_PRESET, features=original_path)


def _write_random_student(template_path: Path, seed: int, original_path: Path, copy_path: Path) -> None:
    """Write a random student with the template's sizes, and a copy that is read back and written again."""
    _, assets = retrieval_checkpoint.read_model(open_checkpoint(template_path))
    student = SidMlp(assets.config)
    _perturb_vectors(student)
    retrieval_checkpoint.write_model(student, assets, {"seed": seed}, ArtifactWriter(original_path, force=True))
    reloaded_student, reloaded_assets = retrieval_checkpoint.read_model(open_checkpoint(original_path))
    retrieval_checkpoint.write_model(reloaded_student, reloaded_assets, {}, ArtifactWriter(copy_path))


def _write_seeded_checkpoints(template_path: Path, model_name: str, seed: int) -> tuple[Path, Path]:
    """Return a checkpoint with random weights, and a copy with another manifest hash. Both are cached on disk."""
    original_path = template_path.with_name(f"{template_path.name}-seed{seed}")
    copy_path = template_path.with_name(f"{original_path.name}-copy")
    if not copy_path.exists():
        torch.manual_seed(seed)
        write_checkpoints = _write_random_ranker if model_name == "ranker" else _write_random_student
        write_checkpoints(template_path, seed, original_path, copy_path)
    return original_path, copy_path


def count_passing_seeds(workspace: Workspace) -> Iterator[Row]:
    """Yield how many unaltered random models pass parity in each precision, and how near they come to failing."""
    for model_name, template_path in _train_small_models(workspace).items():
        row: Row = {"Model": model_name}
        for precision in TARGET_BY_PRECISION:
            passed_count = 0
            error_ratios = []
            for seed in range(SEED_COUNT):
                original_path, copy_path = _write_seeded_checkpoints(template_path, model_name, seed)
                runner = _load_parity_runner(original_path, model_name, precision, workspace.threads)
                gates = [runner.check_checkpoint(open_checkpoint(path)) for path in (original_path, copy_path)]
                if all(gate.passed for gate in gates):
                    passed_count += 1
                error_ratios += [compute_max_error_ratio(gate) for gate in gates]
            row[precision] = f"{passed_count} of {SEED_COUNT}, max error {max(error_ratios):.0%} of its limit"
        yield row
