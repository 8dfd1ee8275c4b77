"""The terminal summary of a recipe run."""

from pathlib import Path

from genrec_deploy.core.family import MetricSummary
from genrec_deploy.core.schema import Json
from genrec_deploy.core.text_blocks import TextTable, format_metric, format_speedup
from genrec_deploy.pipeline.catalog import format_catalog_diff
from genrec_deploy.pipeline.recipe.result import RecipeResult
from genrec_deploy.pipeline.recipe.schema import TEACHER_NAME
from genrec_deploy.runtime.registry import get_family
from genrec_deploy.verify.reports.gates import format_status
from genrec_deploy.verify.reports.sections import build_sections
from genrec_deploy.verify.schema import BundleResult


def format_run_summary(result: RecipeResult) -> list[str]:
    """Return the lines that `run` prints: a table for each model, then notes on the checks and the outputs."""
    lines = []
    for model_name, bundle_results in _group_bundles_by_model(result).items():
        model_metrics = _summarize_model_metrics(result, model_name, bundle_results)
        lines.append("")
        lines += _build_table(model_metrics, bundle_results).format_lines()
        for table in _list_breakdown_tables(result, model_name, bundle_results):
            lines += ["", *table.format_lines()]
    lines.append("")

    for bundle_name, diff in result.catalog.items():
        lines.append(f"{bundle_name} has {format_catalog_diff(diff)}")
    if result.verify.bundles:
        lines.append("Parity is the worst score error, and each speed-up is over the same model in eager PyTorch.")
    for leaderboard in result.verify.rankings:
        if leaderboard.fastest:
            lines.append(f"The fastest that passes is {leaderboard.fastest}, among the bundles of its model.")
    for bundle_result in result.verify.bundles:
        lines += _describe_skipped_checks(bundle_result)
    if result.generated_data:
        lines.append("The data is generated, so these figures say nothing about a real log.")

    lines.append(f"The checkpoints, the bundles and report.html are in {result.folder}.")
    if result.release and result.release.new:
        lines.append(f"Released as {result.release.path}.")
    elif result.release:
        lines.append(f"{result.release.path} has these bundles already.")
    return lines


def _group_bundles_by_model(result: RecipeResult) -> dict[str, list[BundleResult]]:
    """Return the bundle results of each model that gets a table.

    The teacher is a row of its students' tables. It gets a table only if it is exported or is the only model evaluated.
    """
    groups: dict[str, list[BundleResult]] = {
        name: [] for name in result.quality if name != TEACHER_NAME or len(result.quality) == 1
    }
    for bundle_result in result.verify.bundles:
        groups.setdefault(Path(bundle_result.checkpoint).name, []).append(bundle_result)
    return groups


def _summarize_model_metrics(
    result: RecipeResult, model_name: str, bundle_results: list[BundleResult]
) -> MetricSummary:
    """Return the rows above the bundles: the baselines, the teacher and the model, where they were measured."""
    family_name = result.model_families.get(model_name) or bundle_results[0].family
    evaluation = get_family(family_name).evaluation

    # A model that the run did not evaluate takes the baselines from a bundle's quality gate.
    metrics = result.quality.get(model_name) or _find_gate_metrics(bundle_results)
    if not metrics:
        return {}

    summary = evaluation.summarize_metrics(metrics)
    rows = {name: values for name, values in summary.items() if name not in ("model", "bundle")}
    for name in (TEACHER_NAME, model_name):
        if name in result.quality and result.model_families[name] == family_name:
            rows[name] = evaluation.summarize_metrics(result.quality[name])["model"]
    return rows


def _find_gate_metrics(bundle_results: list[BundleResult]) -> Json | None:
    """Return the metrics of the first bundle that has a quality gate, or None."""
    return next((bundle_result.quality.figures for bundle_result in bundle_results if bundle_result.quality), None)


def _list_breakdown_tables(
    result: RecipeResult, model_name: str, bundle_results: list[BundleResult]
) -> list[TextTable]:
    """Return the tables of the model's evaluation after the overall one, such as the results by history length."""
    if model_name in result.quality:
        evaluation = get_family(result.model_families[model_name]).evaluation
        blocks = evaluation.tabulate_evaluation(result.quality[model_name])
    elif metrics := _find_gate_metrics(bundle_results):
        blocks = get_family(bundle_results[0].family).evaluation.tabulate_comparison(metrics)
    else:
        return []
    return [block for block in blocks if isinstance(block, TextTable)][1:]


def _build_table(model_metrics: MetricSummary, bundle_results: list[BundleResult]) -> TextTable:
    """Return a table with a row for each entry of `model_metrics`, then a row for each bundle."""
    metric_names = list(next(iter(model_metrics.values()), {}))
    latency_cells = [_format_latencies(bundle_result) for bundle_result in bundle_results]
    batch_sizes = sorted({batch_size for cells in latency_cells for batch_size in cells})
    bundle_columns = ["parity", *(f"batch {batch_size}" for batch_size in batch_sizes), "verify"]

    rows = []
    for name, metrics in model_metrics.items():
        metric_cells = [format_metric(metrics[metric_name]) for metric_name in metric_names]
        rows.append([name, *metric_cells, *("" for _ in bundle_columns)])
    for bundle_result, cells_by_batch_size in zip(bundle_results, latency_cells, strict=True):
        metrics = _summarize_bundle_metrics(bundle_result)
        rows.append(
            [
                Path(bundle_result.bundle).name,
                *(format_metric(metrics.get(metric_name)) for metric_name in metric_names),
                f"{bundle_result.parity.worst_error:.1e}",
                *(cells_by_batch_size.get(batch_size, "-") for batch_size in batch_sizes),
                format_status(bundle_result.passed),
            ]
        )
    return TextTable(["", *metric_names, *bundle_columns], rows)


def _summarize_bundle_metrics(bundle_result: BundleResult) -> dict[str, float | None]:
    """Return the bundle's headline metrics by column title, or an empty dictionary if it has none."""
    if not bundle_result.quality or not bundle_result.quality.figures:
        return {}
    return get_family(bundle_result.family).evaluation.summarize_metrics(bundle_result.quality.figures)["bundle"]


def _format_latencies(bundle_result: BundleResult) -> dict[int, str]:
    """Return the median latency and the speedup over eager, by batch size."""
    if not bundle_result.latency:
        return {}
    return {
        comparison.batch: f"{comparison.bundle.p50_ms:.2f} ms, {format_speedup(comparison.speedup)}"
        for comparison in bundle_result.latency.batches
    }


def _describe_skipped_checks(bundle_result: BundleResult) -> list[str]:
    """Return a line for each check that did not run, had no gate, or was carried from a release."""
    name = Path(bundle_result.bundle).name
    lines = [
        f"{name}, {section.heading}."
        for section in build_sections(bundle_result)
        if section.state in ("not run", "measured")
    ]
    if bundle_result.quality and bundle_result.quality.carried_from:
        lines.append(f"{name}, quality: not measured now, and carried from {bundle_result.quality.carried_from}.")
    return lines
