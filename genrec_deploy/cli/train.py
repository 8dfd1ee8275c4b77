"""The `train` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from genrec_deploy.cli import options
from genrec_deploy.cli.format_metrics import NO_VALIDATION_MESSAGE, format_training_stages
from genrec_deploy.cli.output import format_artifact, print_result
from genrec_deploy.core.text_blocks import Block

if TYPE_CHECKING:
    from genrec_deploy.runtime.describe import ArtifactSummary


def run_command(
    preset: Annotated[
        str, Argument(help="tiger-base, tiger-small, sort-small, sort-base, sort-large, or a TOML file like them.")
    ],
    data: options.Data,
    output: options.OutputPath,
    catalog: Annotated[Path | None, Option(help="For a teacher: the items' semantic IDs.")] = None,
    first_id: options.FirstId = None,
    max_history: options.MaxHistory = None,
    start_from: options.StartFrom = None,
    epochs: options.Epochs = None,
    minutes: options.Minutes = None,
    save_seconds: options.SaveSeconds = None,
    seed: options.Seed = 0,
    device: options.TrainingDevice = "cpu",
    columns: options.LogAndCatalogColumns = None,
    time_format: options.TimeFormat = None,
    split_at: options.SplitAt = None,
    encoding: options.Encoding = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Train a TIGER teacher or a SORT ranker on a log. If it is interrupted, the same command resumes."""
    from genrec_deploy import api

    summary = api.train_model(
        preset,
        data=data,
        output=output,
        catalog=catalog,
        first_id=first_id,
        max_history=max_history,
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
        print_result(summary.to_json(), _format_summary(summary), as_json)


def _format_summary(summary: "ArtifactSummary") -> Iterator[Block]:
    """Yield the checkpoint, its training stages and its validation quality."""
    from genrec_deploy.runtime.registry import get_family

    assert summary.manifest.kind == "checkpoint"
    origin = summary.manifest.origin
    yield from format_artifact(summary)
    yield from format_training_stages(origin)
    if origin["validation"]:
        yield from get_family(summary.manifest.family).evaluation.tabulate_evaluation(origin["validation"])
    else:
        yield NO_VALIDATION_MESSAGE
