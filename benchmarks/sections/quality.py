"""Model quality on the test splits of public data sets. Nothing here is timed."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from benchmarks.common import Row
from benchmarks.sections import models
from benchmarks.workspace import Workspace
from genrec_deploy.core.schema import Json

BEAUTY_BEAM_WIDTH = 100
# The preset values that disable each technique of the SORT paper.
SORT_TECHNIQUES_DISABLED = {
    "special_tokens": "false",
    "qk_norm": "false",
    "gate": "false",
    "window": "0",
    "keep": "0",
    "experts": "0",
}


def evaluate_artifact(workspace: Workspace, model: str | Path, data_path: Path, *options: str) -> Json:
    """Return the result of `evaluate --json` for a checkpoint or a bundle."""
    return workspace.run_cli("evaluate", model, "--data", data_path, *options, "--threads", workspace.threads).result


def format_retrieval_row(label: str, metrics: Json) -> Row:
    """Return the table row of Recall@10 and NDCG@10."""
    return {"Model": label, "Recall@10": f"{metrics['recall@10']:.4f}", "NDCG@10": f"{metrics['ndcg@10']:.4f}"}


def _format_auc_row(model_label: str, auc_by_label: dict[str, float]) -> Row:
    return {"Test AUC": model_label} | {f"`{label}`": f"{auc:.4f}" for label, auc in auc_by_label.items()}


def evaluate_instruments(workspace: Workspace) -> Iterator[Row]:
    """Yield the quality of the Instruments teacher, of its Sid-Mlp bundles, and of both baselines."""
    return _evaluate_instruments_students(workspace, models.SID_MLP_VARIANTS)


def evaluate_instruments_pp(workspace: Workspace) -> Iterator[Row]:
    """Yield the quality of the Instruments teacher, of its Sid-Mlp++ bundles, and of both baselines."""
    return _evaluate_instruments_students(workspace, models.SID_MLP_PP_VARIANTS)


def _evaluate_instruments_students(workspace: Workspace, variants: Sequence[tuple[str, str]]) -> Iterator[Row]:
    log_path = workspace.get_data_path(models.INSTRUMENTS_LOG)
    teacher_metrics = evaluate_artifact(workspace, models.train_instruments_teacher(workspace), log_path)
    metrics_by_label = {"teacher": teacher_metrics}
    for preset, precision in variants:
        bundle_path = workspace.export_bundle(models.distill_instruments_student(workspace, preset), "onnx", precision)
        metrics_by_label[f"`{preset}`, {precision}"] = evaluate_artifact(workspace, bundle_path, log_path)
    metrics_by_label["co-visitation"] = teacher_metrics["covisitation"]
    metrics_by_label["popularity"] = teacher_metrics["popularity"]
    for label, metrics in metrics_by_label.items():
        retention = metrics["ndcg@10"] / teacher_metrics["ndcg@10"]
        yield format_retrieval_row(label, metrics) | {"NDCG@10 retention": f"{retention:.1%}"}


def evaluate_beauty(workspace: Workspace) -> Iterator[Row]:
    """Yield the quality of a teacher and a student on Beauty, with seen items excluded, and of popularity."""
    log_path = workspace.get_data_path("beauty/inter.json")
    catalog_path = workspace.get_data_path("beauty/index_rqvae.json")
    workspace.build_artifact("beauty", "train", "tiger-base", "--data", log_path, "--catalog", catalog_path)
    workspace.build_artifact("beauty-student", "distill", "beauty", "--data", log_path, *models.NO_QUALITY_GATE_OPTIONS)
    for label, checkpoint in (("`tiger-base` teacher", "beauty"), ("`sid-mlp` student", "beauty-student")):
        bundle_path = workspace.export_bundle(checkpoint, "onnx", "fp32", "--beam", BEAUTY_BEAM_WIDTH)
        metrics = evaluate_artifact(workspace, bundle_path, log_path, "--exclude-seen")
        yield format_retrieval_row(label, metrics)
    yield format_retrieval_row("popularity", metrics["popularity"])


def evaluate_kuairand(workspace: Workspace) -> Iterator[Row]:
    """Yield each label's AUC for sort-small with three seeds, its int8 bundles, two ablations, and both baselines."""
    spec_path = models.write_kuairand_spec(workspace)
    ranker = models.train_kuairand_ranker(workspace)
    first_metrics = evaluate_artifact(workspace, ranker, spec_path, "--boosted-trees")
    other_rankers = [models.train_kuairand_ranker(workspace, f"sort-small-{seed}", seed) for seed in (1, 2)]
    seed_aucs = [
        first_metrics["auc"],
        *(evaluate_artifact(workspace, name, spec_path)["auc"] for name in other_rankers),
    ]
    for seed, auc_by_label in enumerate(seed_aucs):
        yield _format_auc_row(f"`sort-small`, seed {seed}", auc_by_label)
    mean_auc = {label: fmean(auc_by_label[label] for auc_by_label in seed_aucs) for label in seed_aucs[0]}
    yield _format_auc_row("`sort-small`, mean", mean_auc)
    yield _format_auc_row("boosted trees", first_metrics["boosted_trees"])
    yield _format_auc_row("item rate baseline", first_metrics["item_rate"])

    workspace.build_artifact("int8-table", "export", ranker, "--target", "onnx", "--table-precision", "int8")
    variants: dict[str, str | Path] = {
        "int8 item tables": "int8-table",
        "int8 matmuls": workspace.export_bundle(ranker, "onnx", "int8"),
        "no pre-training": models.train_kuairand_ranker(workspace, "unprepared", use_pretraining=False),
        "all SORT techniques disabled": models.train_kuairand_ranker(
            workspace, "plain", 0, use_pretraining=False, **SORT_TECHNIQUES_DISABLED
        ),
    }
    for label, model in variants.items():
        yield _format_auc_row(f"seed 0, {label}", evaluate_artifact(workspace, model, spec_path)["auc"])
