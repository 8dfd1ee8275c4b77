"""Sid-Mlp-Item's quality on public data sets: from a T5 or a language model, and on new items."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.common import Row
from benchmarks.sections import models
from benchmarks.sections.quality import evaluate_artifact, format_retrieval_row
from benchmarks.sections.speed import BATCH_SIZES, ArtifactPaths, compare_on_data
from benchmarks.workspace import REPOSITORY_ROOT, Workspace
from genrec_deploy.core.schema import Json

PRESET = "sid-mlp-item"
NEW_ITEM_FRACTION = 0.05
BEAUTY_TEACHER_EPOCH_COUNT = 14  # after the preset's 6, both students beat the teacher by over 10%
LANGUAGE_MODEL = "EleutherAI/pythia-14m"
TUNING_OPTIONS = ("--steps", 1500, "--batch", 32, "--learning-rate", 0.002)
# A language model's beam search is slow, so it is evaluated on a subset of the users.
LANGUAGE_VALIDATION_USER_COUNT = 500
LANGUAGE_TEST_USER_COUNT = 5000


def evaluate_instruments(workspace: Workspace) -> Iterator[Row]:
    """Distill the Instruments teacher with the defaults of `distill`, and yield the quality of the bundles."""
    log_path = workspace.get_data_path(models.INSTRUMENTS_LOG)
    teacher = models.train_instruments_teacher(workspace)
    workspace.build_artifact(PRESET, "distill", teacher, "--data", log_path, "--preset", PRESET)
    for precision in ("fp32", "int8"):
        metrics = evaluate_artifact(workspace, workspace.export_bundle(PRESET, "onnx", precision), log_path)
        yield format_retrieval_row(f"`{PRESET}`, {precision}", metrics)


def evaluate_beauty_with_new_items(workspace: Workspace) -> Iterator[Row]:
    """Train on Beauty without some of its items, add them with `catalog`, and yield NDCG@10 by group of users."""
    log_path = workspace.get_data_path("beauty/inter.json")
    catalog_path = workspace.get_data_path("beauty/index_rqvae.json")
    catalog = json.loads(catalog_path.read_bytes())
    is_new = np.random.default_rng(0).random(len(catalog)) < NEW_ITEM_FRACTION
    new_items = {item for item, is_new_item in zip(catalog, is_new, strict=True) if is_new_item}
    old_catalog = {item: codes for item, codes in catalog.items() if item not in new_items}
    old_catalog_path = _write_json(workspace, "beauty-old-items.json", old_catalog)

    data_options = ("--data", log_path)
    teacher_options = ("--catalog", old_catalog_path, "--epochs", BEAUTY_TEACHER_EPOCH_COUNT)
    workspace.build_artifact("beauty-small", "train", "tiger-small", *data_options, *teacher_options)
    distill_command = ("distill", "beauty-small", *data_options)
    short_run_options = ("--epochs", models.INSTRUMENTS_EPOCH_COUNT, *models.NO_QUALITY_GATE_OPTIONS)
    workspace.build_artifact("beauty-sid-mlp", *distill_command, *short_run_options)
    workspace.build_artifact("beauty-item", *distill_command, "--preset", PRESET)

    sequences = json.loads(log_path.read_bytes())
    log_paths = {"All users": log_path}
    for title, position in (("Newest history item is new", -2), ("Target is new", -1)):
        group = {user: items for user, items in sequences.items() if str(items[position]) in new_items}
        log_paths[f"{title} ({len(group):,})"] = _write_json(workspace, f"beauty{position}.json", group)

    checkpoints = {"`tiger-small` teacher": "beauty-small", "`sid-mlp`": "beauty-sid-mlp", f"`{PRESET}`": "beauty-item"}
    for label, checkpoint in checkpoints.items():
        updated_bundle = f"{checkpoint}-updated"
        bundle_path = workspace.export_bundle(checkpoint)
        workspace.build_artifact(updated_bundle, "catalog", bundle_path, "--catalog", catalog_path)
        metrics = {title: evaluate_artifact(workspace, updated_bundle, path) for title, path in log_paths.items()}
        yield {"Test NDCG@10": label} | {title: f"{values['ndcg@10']:.4f}" for title, values in metrics.items()}
    for label, key in (("co-visitation", "covisitation"), ("popularity", "popularity")):
        yield {"Test NDCG@10": label, "All users": f"{metrics['All users'][key]['ndcg@10']:.4f}"}


def evaluate_language_model_student(workspace: Workspace) -> Iterator[Row]:
    """Tune a small language model on Instruments, and yield its quality and its student's on a subset of the users."""
    log_path = workspace.get_data_path(models.INSTRUMENTS_LOG)
    teacher, student = _build_language_models(workspace)
    options = ("--sample", str(LANGUAGE_TEST_USER_COUNT))
    teacher_metrics = evaluate_artifact(workspace, teacher, log_path, *options)
    student_metrics = evaluate_artifact(workspace, workspace.export_bundle(student), log_path, *options)
    metrics_by_label = {"language model": teacher_metrics, f"`{PRESET}`": student_metrics}
    for label, metrics in (metrics_by_label | {"popularity": teacher_metrics["popularity"]}).items():
        retention = metrics["ndcg@10"] / teacher_metrics["ndcg@10"]
        yield format_retrieval_row(label, metrics) | {"NDCG@10 retention": f"{retention:.1%}"}


def time_language_model_students(workspace: Workspace) -> Iterator[Row]:
    """Yield the latencies of that language model's two students. Sid-Mlp is trained only briefly, on a few users."""
    teacher, item_student = _build_language_models(workspace)
    short_log_path = _write_instruments_subset(workspace, 200)
    distill_options = ("--data", short_log_path, "--epochs", 1, "--floor", 0, "--sample", 4)
    workspace.build_artifact("pythia-sid-mlp", "distill", teacher, *distill_options)
    paths: ArtifactPaths = {
        "`sid-mlp`": workspace.export_bundle("pythia-sid-mlp"),
        f"`{PRESET}`": workspace.export_bundle(item_student),
    }
    return compare_on_data(workspace, paths, workspace.get_data_path(models.INSTRUMENTS_LOG), BATCH_SIZES)


def _build_language_models(workspace: Workspace) -> tuple[str, str]:
    """Return the checkpoints of the tuned language model and of its Sid-Mlp-Item student."""
    teacher = _tune_language_model(workspace)
    options = ("--preset", PRESET, "--floor", 0, "--sample", LANGUAGE_VALIDATION_USER_COUNT)
    log_path = workspace.get_data_path(models.INSTRUMENTS_LOG)
    workspace.build_artifact("pythia-item", "distill", teacher, "--data", log_path, *options)
    return teacher, "pythia-item"


def _tune_language_model(workspace: Workspace) -> str:
    """Tune `LANGUAGE_MODEL` on Instruments with the example script, and return its imported checkpoint."""
    token_catalog = json.loads(workspace.get_data_path(models.INSTRUMENTS_CATALOG).read_bytes())
    # The script takes integer codes, and this catalog has tokens such as "<a_12>".
    catalog = {item: [int(token[3:-1]) for token in tokens] for item, tokens in token_catalog.items()}
    catalog_path = _write_json(workspace, "instruments-codes.json", catalog)
    if not (workspace.directory / "pythia-tuned/prompt.txt").exists():
        csv_path = workspace.directory / "instruments.csv"
        with csv_path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["user", "item", "time"])
            for user, items in json.loads(workspace.get_data_path(models.INSTRUMENTS_LOG).read_bytes()).items():
                writer.writerows((user, item, time) for time, item in enumerate(items))
        script_path = REPOSITORY_ROOT / "examples/tune_language_model.py"
        options = ("--model", LANGUAGE_MODEL, *TUNING_OPTIONS)
        workspace.run_python(script_path, csv_path, catalog_path, "pythia-tuned", *options)
    import_options = ("--catalog", catalog_path, "--prompt-file", "pythia-tuned/prompt.txt", "--separator", ",")
    workspace.build_artifact("pythia", "import", "pythia-tuned", *import_options)
    return "pythia"


def _write_instruments_subset(workspace: Workspace, user_count: int) -> Path:
    """Write the log of a seeded sample of Instruments' users, and return its path."""
    sequences = json.loads(workspace.get_data_path(models.INSTRUMENTS_LOG).read_bytes())
    users = np.random.default_rng(0).choice(list(sequences), user_count, replace=False).tolist()
    return _write_json(workspace, f"instruments-{user_count}.json", {user: sequences[user] for user in users})


def _write_json(workspace: Workspace, file_name: str, document: Json) -> Path:
    path = workspace.directory / file_name
    path.write_text(json.dumps(document))
    return path
