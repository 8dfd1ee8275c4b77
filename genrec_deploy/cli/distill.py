"""The `distill` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from genrec_deploy.cli import options
from genrec_deploy.cli.format_metrics import NO_VALIDATION_MESSAGE, format_training_stages
from genrec_deploy.cli.output import format_artifact, print_report_on_failure, print_result
from genrec_deploy.core.text_blocks import Block

if TYPE_CHECKING:
    from genrec_deploy.runtime.describe import ArtifactSummary


def run_command(
    teacher: Annotated[Path, Argument(help="The checkpoint of a TIGER or language-model teacher.")],
    data: options.Data,
    output: options.OutputPath,
    preset: Annotated[
        str, Option(help="sid-mlp, sid-mlp-item, sid-mlp-pp, sid-mlp-pp-small, or a TOML file like them.")
    ] = "sid-mlp",
    floor: Annotated[
        float | None,
        Option(min=0, max=2, help="The minimum fraction of the teacher's validation NDCG@10.  [default: the preset's]"),
    ] = None,
    sample: Annotated[
        int | None, Option(min=1, help="Maximum users on which to compare the models.  [default: 30000]")
    ] = None,
    cache: Annotated[Path | None, Option(help="A directory that keeps the teacher's outputs for later runs.")] = None,
    start_from: options.StartFrom = None,
    epochs: options.Epochs = None,
    minutes: options.Minutes = None,
    save_seconds: options.SaveSeconds = None,
    seed: options.Seed = 0,
    device: options.TrainingDevice = "cpu",
    columns: options.Columns = None,
    time_format: options.TimeFormat = None,
    split_at: options.SplitAt = None,
    encoding: options.Encoding = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Distill a teacher into a Sid-Mlp student. Below the quality floor, it keeps the checkpoint and exits 4."""
    from genrec_deploy import api

    def print_summary(summary: "ArtifactSummary") -> None:
        print_result(summary.to_json(), _format_summary(summary), as_json)

    with print_report_on_failure(print_summary):
        summary = api.distill_student(
            teacher,
            data=data,
            output=output,
            preset=preset,
            floor=floor,
            sample=sample,
            cache=cache,
            start_from=start_from,
            epochs=epochs,
            minutes=minutes,
            save_seconds=save_seconds,
            seed=seed,
            device=device,
            columns=options.parse_columns(columns),
            time_format=time_format,
            split_at=split_at,
            encoding=encoding,
            force=force,
        )
    if summary:
        print_summary(summary)


def _format_summary(summary: "ArtifactSummary") -> Iterator[Block]:
    """Yield the checkpoint, its training stages, and its validation quality beside the teacher's."""
    from genrec_deploy.runtime.registry import get_family

    assert summary.manifest.kind == "checkpoint"
    origin = summary.manifest.origin
    yield from format_artifact(summary)
    yield from format_training_stages(origin)
    if not origin["validation"]:
        yield NO_VALIDATION_MESSAGE
        return
    yield from get_family(summary.manifest.family).evaluation.tabulate_comparison(origin["validation"])
    retention = origin["kept"]
    if retention is not None:
        half_width = origin["kept_give_or_take"]
        yield (
            f"The student retains {retention:.1%} of the teacher's NDCG@10 "
            f"(95% confidence interval: +/-{half_width:.1%})."
        )
        if retention - half_width > 1:
            yield "The student also trains on the log's items, so it can outperform an undertrained teacher."
